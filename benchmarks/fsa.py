"""Sums over graphs, forward and backward from float32 log-probabilities, beside `ctc_loss`, plain torch and k2."""

import sys
from functools import partial

import torch

import pathsum
from benchmarks import k2_peer
from benchmarks.measure import ragged, relative_error, require
from pathsum import fsa

SHAPE = "B, T, V, states, arcs"
CASES = ["CTC, building included", "bigram", "sparse", "mmi_loss", "otc_loss"]
NONE = -1e30
"""Plain torch's log of 0: −inf would make its gradients NaN."""


def bigram(vocabulary):
    """An acceptor of all tokens but 0, the blank. A state is the last token."""
    sources, tokens = torch.cartesian_prod(torch.arange(vocabulary), torch.arange(1, vocabulary)).T
    weights = torch.randn(vocabulary, vocabulary - 1).log_softmax(1).flatten()
    return fsa.Fsa.from_arcs(sources, tokens, tokens, weights, torch.zeros(vocabulary))


def sparse(states, arcs, vocabulary):
    """As in a hybrid model's denominator, a state has a loop, and another label on its way in. Arcs join random states.

    Degrees are very uneven: at 25,000 states, one takes 3 % of the arcs, and half take three or fewer.
    """
    every, count = torch.arange(states), arcs - 2 * states
    sources, destinations = (torch.randperm(states)[(torch.rand(count) ** power * states).long()] for power in (1.5, 3))
    sources, destinations = torch.cat([every, every, sources]), torch.cat([every, every.roll(-1), destinations])
    labels = torch.randint(vocabulary, (2, states))[(torch.arange(arcs) >= states).long(), destinations]
    weights = torch.randn(arcs) - sources.bincount()[sources].log()
    return fsa.Fsa.from_arcs(sources, destinations, labels, weights, torch.zeros(states))


def log_sum_step(alpha, scores, live, sources, destinations, labels, weights):
    """The batch is the last axis, and `index_select` has the quickest gradient of torch's ways to index."""
    terms = alpha.index_select(0, sources) + scores.index_select(0, labels) + weights[:, None]
    index = destinations[:, None].expand_as(terms)
    top = torch.full_like(alpha, NONE).scatter_reduce(0, index, terms.detach(), "amax")
    sums = torch.zeros_like(alpha).index_add(0, destinations, (terms - top.index_select(0, destinations)).exp())
    return torch.where(live, (sums + 1e-30).log() + top, alpha)


def plain_torch(frame, graph, lengths):
    arcs = graph.sources, graph.destinations, graph.labels, graph.weights
    start = torch.where(torch.arange(graph.num_states, device=graph.device) == 0, 0.0, NONE)[:, None]

    def totals(scores):
        alpha = start.to(scores.dtype).repeat(1, len(scores)).requires_grad_()
        live = torch.arange(scores.shape[1], device=scores.device)[:, None] < lengths
        for row, is_live in zip(scores.permute(1, 2, 0).contiguous(), live, strict=True):
            alpha = frame(alpha, row, is_live, *arcs)
        return (alpha + graph.finals[:, None]).logsumexp(0)

    return totals


def matrix_products(graph, lengths):
    """For a dense graph whose states each have one label. It has one scale a frame, so it can lose paths."""
    matrix = graph.weights.new_zeros(graph.num_states, graph.num_states, dtype=torch.float32)
    matrix[graph.sources, graph.destinations] = graph.weights.float().exp()
    labels = torch.zeros_like(matrix[0], dtype=torch.long).scatter(0, graph.destinations, graph.labels)

    def totals(scores):
        alpha, masses = torch.eye(1, len(matrix), device=scores.device).repeat(len(scores), 1), []
        for row in scores.exp().index_select(2, labels).unbind(1):
            alpha = alpha @ matrix * row
            masses.append(alpha.sum(1, keepdim=True))
            alpha = alpha / masses[-1]
        live = torch.arange(scores.shape[1], device=scores.device) < lengths[:, None]
        return (torch.cat(masses, 1).log() * live).sum(1)  # Every final weight is 0.

    return totals


def step(totals_of, scores):
    leaf = scores.detach().requires_grad_()
    totals = totals_of(leaf)
    return totals.detach(), torch.autograd.grad(totals.sum(), leaf)[0]


def captured(totals_of, scores):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(totals_of, scores[:, :2])
    with torch.cuda.graph(graph):
        results = step(totals_of, scores)
    return lambda: graph.replay() or (totals_of, results)[1]  # The graph reads tensors that `totals_of` holds.


def _errors(case, calls, true):
    """`true` is float64's result for the first few utterances."""
    errors = {}
    for name, call in calls.items():
        totals, gradient = (each[: len(true[0])] for each in call())
        errors[name] = relative_error(gradient, true[1])
        require(relative_error(totals, true[0]) < 1e-5, f"{name}'s totals on {case}")
        require(errors[name] < (2e-5 if name == "pathsum" else 5e-2), f"{name}'s gradient on {case}")
    return errors


def _add_k2(row, scores, lengths, true, **graphs):
    if k2_peer.python() is None:
        return print("k2 is left out: name a Python that has it in PATHSUM_K2_PYTHON", file=sys.stderr)
    found = k2_peer.run(scores, lengths.tolist(), timed=True, **graphs)
    error = _errors(row["case"], {"k2": lambda: (found["totals"], found["gradient"])}, true)["k2"]
    row["results"]["k2"] = {"wall_seconds": found["seconds"], "gpu_seconds": None, "peak_bytes": None, "error": error}


def inputs(frames, vocabulary, device):
    scores = torch.randn(32, frames, vocabulary, device=device).log_softmax(-1)
    return scores, ragged(32, frames, device).sort(descending=True).values


def _ctc(meter, case):
    (scores, lengths), labels = inputs(400, 500, meter.device), ragged(32, 80, meter.device)
    targets = torch.randint(1, 500, (32, 80), device=meter.device)
    sides = {
        "pathsum": lambda x: fsa.total_score(x, lengths, fsa.ctc_graphs(targets, labels)),
        "ctc_loss": lambda x: -pathsum.ctc_loss(x, targets, lengths, labels, reduction="none", batch_first=True),
    }
    calls, true = (
        {name: partial(step, side, scores) for name, side in sides.items()},
        step(sides["ctc_loss"], scores.double()),
    )
    graphs = fsa.ctc_graphs(targets, labels)
    largest = graphs[0].num_states, graphs[0].num_arcs
    row = meter.row(case, (*scores.shape, *largest), scores.nbytes, calls, _errors(case, calls, true))
    if not meter.on_gpu and torch.get_num_threads() == 1:
        _add_k2(
            row, scores, lengths, true, targets=[target[:n].tolist() for target, n in zip(targets, labels, strict=True)]
        )
    return row | {"arcs": sum(graph.num_arcs * n for graph, n in zip(graphs, lengths.tolist(), strict=True))}


def _loss(meter, case):
    """A whole loss, with a label for every five frames. It has no peer."""
    frames, vocabulary = (400, 501) if meter.on_gpu else (50, 101)
    (scores, lengths), labels = inputs(frames, vocabulary, meter.device), ragged(32, frames // 5, meter.device)
    arguments = [torch.randint(1, vocabulary, (32, frames // 5), device=meter.device), lengths, labels]
    if case == "mmi_loss":
        arguments.append(bigram(vocabulary).to(meter.device))
    call = partial(step, lambda x: getattr(pathsum, case)(x, *arguments, reduction="none"))
    calls = {"pathsum": partial(call, scores)}
    return meter.row(case, scores.shape, None, calls, _errors(case, calls, call(scores.double())))


def denominator(case, device):
    """On the CPU it is smaller."""
    on_gpu = device.type == "cuda"
    if case == "bigram":
        graph = fsa.compose_ctc(bigram(vocabulary := 501 if on_gpu else 101))
    else:
        graph = sparse(*((25_000, 220_000) if on_gpu else (2_500, 22_000)), vocabulary := 2000 if on_gpu else 200)
    graph = graph.with_weights(graph.weights.float(), graph.finals.float()).to(device)
    return graph, *inputs(400 if on_gpu else 50, vocabulary, device)


def run(meter, case):
    if case == CASES[0]:
        return _ctc(meter, case)
    if case.endswith("_loss"):
        return _loss(meter, case)
    graph, scores, lengths = denominator(case, meter.device)
    calls, eager = (
        {"pathsum": partial(step, lambda x: fsa.total_score(x, lengths, graph), scores)},
        plain_torch(log_sum_step, graph, lengths),
    )
    if meter.on_gpu:
        torch.compiler.reset()
        calls["torch.compile"] = partial(
            step, plain_torch(torch.compile(log_sum_step, dynamic=False), graph, lengths), scores
        )
        calls["torch, CUDA graph"] = captured(eager, scores)
        if case == "bigram":
            calls["matrix products, CUDA graph"] = captured(matrix_products(graph, lengths), scores)
    else:
        calls["torch"] = partial(step, eager, scores)
    true = step(plain_torch(log_sum_step, graph, lengths[:2]), scores[:2].double())
    frames = lengths.sum().item()
    floor = frames * (2 * 4 * scores.shape[2] + 2 * 8 * graph.num_states) + scores.nbytes + 2 * 12 * graph.num_arcs
    shape, peers = (*scores.shape, graph.num_states, graph.num_arcs), list(calls)[1:]
    row = meter.row(case, shape, floor, calls, _errors(case, calls, true), unprofiled=peers)
    for name in peers:
        if name.endswith("CUDA graph"):  # Its memory was taken during the capture.
            row["results"][name]["peak_bytes"] = None
    if not meter.on_gpu and torch.get_num_threads() == 1:
        _add_k2(row, scores, lengths, true, text=graph.to_text("k2"))
    return row | {"arcs": frames * graph.num_arcs}
