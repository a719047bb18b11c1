"""Graphs and searches by wall time, along each axis of their size. A time that outgrows its size is a cliff."""

import functools
import statistics
import time

import torch

import pathsum
from benchmarks import fsa as graphs
from benchmarks import scripted, transducer_search
from benchmarks.measure import relative_error, require
from benchmarks.peers import transformers
from pathsum import fsa
from pathsum.search import CTCDecoder

CASES = {
    "CTC graphs, labels": [8, 80, 255, 256, 1023, 1024],
    "sparse graph, states": [100, 1800, 1900, 25_000, 250_000],
    "sparse graph, batch": [1, 3, 4, 16, 17, 64, 320],
    "bigram, tokens": [30, 90, 92, 250, 500, 1500],
    "CTC search, tokens": [32, 128, 1024, 10_000, 50_000],
    "CTC search, beam_size": [1, 16, 17, 64, 128],
    "CTC search, frames": [20, 200, 2000, 20_000],
    "CTC search, batch": [1, 16, 160, 1600],
    "TDT search, beam_size": [1, 2, 4, 16, 64],
    "TDT search, frames": [20, 200, 2000],
    "TDT search, batch": [1, 16, 33, 160, 1600],
}
SECONDS, MAX_REPEATS = 1.0, 5


def ctc_graphs(device, labels):
    scores = torch.randn(16, 3 * labels, 32, device=device).log_softmax(-1)
    targets, lengths = torch.randint(1, 32, (16, labels), device=device), [3 * labels] * 16
    call = functools.partial(graphs.step, lambda x: fsa.total_score(x, lengths, fsa.ctc_graphs(targets)), scores)
    losses = pathsum.ctc_loss(scores, targets, lengths, [labels] * 16, reduction="none", batch_first=True)
    return call, relative_error(call()[0], -losses) < 1e-5


def _shared(graph, batch, vocabulary, device):
    """The first utterance is checked against plain torch."""
    graph, scores = graph.to(device), torch.randn(batch, 50, vocabulary, device=device).log_softmax(-1)
    lengths = torch.full((batch,), 50, device=device)
    call = functools.partial(graphs.step, lambda x: fsa.total_score(x, lengths, graph), scores)
    with torch.no_grad():
        true = graphs.plain_torch(graphs.log_sum_step, graph, lengths[:1])(scores[:1].double())
    return call, relative_error(call()[0][:1], true) < 1e-5


def sparse_graph(device, states=25_000, batch=16):
    return _shared(graphs.sparse(states, 9 * states, 2000), batch, 2000, device)


def bigram(device, tokens):
    return _shared(fsa.compose_ctc(graphs.bigram(tokens)), 16, tokens, device)


def ctc_search(device, tokens=1024, beam_size=16, frames=200, batch=16):
    """Every third frame has a label, and a rival that is a fifth as likely."""
    best, rivals = torch.randint(1, tokens, (2, batch, frames, 1), device=device)
    is_label = (torch.arange(frames, device=device) % 3 == 0)[:, None]
    scores = torch.randn(batch, frames, tokens, device=device).scatter_(2, rivals * is_label, 13.4)
    scores = scores.scatter_(2, best * is_label, 15.0).log_softmax(-1)
    decoder = CTCDecoder(["", *(f"▁w{i}" for i in range(1, tokens))], beam_size=beam_size)
    call = functools.partial(decoder.decode, scores)
    return call, list(call()[-1][0].tokens) == best[-1, ::3, 0].tolist()


@torch.no_grad()
def tdt_search(device, beam_size=1, frames=200, batch=16):
    """The last utterance is checked against a search of it alone."""
    from pathsum.integrations.parakeet import decoder_for

    model, codes = transducer_search.scripted_model("TDT", device)
    with device:
        encoded = scripted.frames_for(codes, batch, frames).to(model.dtype)
    decoder = decoder_for(model, beam_size=beam_size)
    call = functools.partial(decoder.decode, encoded)
    found, alone = call()[-1][0], decoder.decode(encoded[-1:])[0][0]
    return call, bool(found.tokens) and found.tokens == alone.tokens


def _wall_seconds(call, device):
    times = []
    while len(times) < MAX_REPEATS and sum(times) < SECONDS:
        start = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return float(f"{statistics.median(times):.3g}")


def rows(device, cases):
    found = []
    for case in (case for case in cases if "TDT" not in case or transformers()):
        (name, axis), seconds = case.split(", "), []
        for size in CASES[case]:
            call, is_right = globals()[name.lower().replace(" ", "_")](device, **{axis: size})
            require(is_right, f"{case} {size}")
            seconds.append(_wall_seconds(call, device))
        found.append({"case": case, "sizes": CASES[case], "seconds": seconds})
    return found
