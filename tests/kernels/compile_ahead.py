"""Compile, without a GPU, each kernel that some calls would launch. Run with a target's name and a share."""

import copy
import importlib
import pkgutil
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import pathsum
from pathsum.kernels.common.gpu.launch import Kernel
from pathsum.kernels.lines import layout
from pathsum.kernels.wfst.layout import STREAM

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
SHARES = {"all": slice(None), "first": slice(0, None, 3), "second": slice(1, None, 3)}


def pretend_gpu(name):
    """Enough of a driver for Triton's own launch path to bind arguments and compile."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: TARGETS[name]
        )
    )


def compile_launch(kernel, warps, arguments):
    return kernel.jit.run(*arguments, grid=(1,), warmup=True, **kernel.options_for(warps))


def loss_calls():
    for dtype, vocabulary, labels, from_logits in [
        (torch.float32, 32, 200, True),
        (torch.bfloat16, 5001, 1500, True),
        (torch.float64, 500, 20, False),
    ]:
        scores = torch.zeros(1, labels + 1, vocabulary, dtype=dtype, requires_grad=True)
        call = (scores, torch.ones(1, labels, dtype=torch.long), [16], [labels])
        pathsum.ctc_loss(*call, from_logits=from_logits, batch_first=True, validate=False).backward()
        pathsum.ctc_loss(scores, call[1][0], *call[2:], from_logits=from_logits, batch_first=True, validate=False)
        pathsum.forced_align(*call, validate=False)
        pathsum.logsumexp(scores, -1 if from_logits else 1).sum().backward()
        logits = torch.zeros(1, 1, labels + 1, vocabulary, dtype=dtype, requires_grad=True)
        call = (logits, call[1], [1], [labels])
        if dtype == torch.float32:
            pathsum.rnnt_loss(*call, validate=False).backward()
            pathsum.rnnt_align(*call, 0, validate=False)
        else:
            variant = pathsum.tdt_loss if from_logits else pathsum.multiblank_rnnt_loss
            variant(*call, [0, 1, 3] if from_logits else [4], validate=False).backward()
    narrow = torch.zeros(1, 1, 2, 8, dtype=torch.float64, requires_grad=True)
    pathsum.multiblank_rnnt_loss(narrow, [[1]], [1], [1], [2, 3], validate=False).backward()


def line_calls():
    kernels, scores = pathsum.kernels.load("lines", torch.device("cuda")), torch.zeros(2000, 4)
    lanes = torch.zeros(4, kernels.TILE_LANES, dtype=torch.int32)
    borders = scores.new_empty(2, 1, 2, kernels.TILE_LANES).double(), scores.new_empty(2, 2000, 2).double()
    call = layout.Trellis(scores, scores.double(), lanes), layout.Block(0, 2000, 0, 1, 1, 1, *borders)
    kernels.sweep(*call)
    kernels.backtrace(*call, lanes[0], lanes[0])


def joiner_calls():
    call = [[1]], [2], [1], 0
    for dtype, options in [
        (torch.bfloat16, {"dropout": 0.1}),
        (torch.float16, {"activation": "relu", "durations": [0, 1, 2], "clamp": 1.0}),
        (torch.float64, {"activation": "sigmoid"}),
    ]:
        encoder, predictor, weight = (
            torch.zeros(*shape, 128, dtype=dtype, requires_grad=True) for shape in [(1, 2), (1, 2), (8,)]
        )
        pathsum.joint_rnnt_loss(encoder, predictor, weight, None, *call, validate=False, **options).backward()
        if dtype != torch.float16:
            loss, occupancy = pathsum.simple_rnnt_loss(encoder, predictor, *call, return_occupancy=True, validate=False)
            loss.backward()
            pathsum.prune_ranges(occupancy, [2], [1], 2)
    pathsum.pruned_rnnt_loss(encoder[:, None].float(), [[1]], [[[0, 1]]], [1], [1], 0, validate=False).backward()


def search_calls():
    for dtype, columns, largest in [(torch.float32, 20, True), (torch.int8, 1000, False), (torch.bfloat16, 9001, True)]:
        pathsum.topk(torch.zeros(2, columns, dtype=dtype), 8, largest=largest)
    pathsum.topk(torch.empty(4096, 9000), 8)
    for dtype, count in (torch.float32, 2**21), (torch.int8, 9000), (torch.float64, 9000):
        pathsum.topk(torch.zeros(2, count, dtype=dtype), 2000)
    pathsum.topk(torch.zeros(20, 16).T, 8)
    for dtype, bias in [(torch.float16, None), (torch.float64, torch.zeros(5000))]:
        pathsum.beam_step(torch.zeros(2, 4, 5000, dtype=dtype), torch.zeros(2, 4), 8, bias=bias)


def decoding_calls():
    kernels = pathsum.kernels.load("wfst", torch.device("cuda"))
    tables = pathsum.wfst.Graph.from_arcs([0], [0], [1], [0], [0], [0]).tensors
    streams = torch.zeros(1, len(STREAM), dtype=torch.long)
    for arcs_a_frame in (0, 10**5):  # The wide form is second, so that AMD's share has its compare-and-swap.
        kernels.advance(streams, tables, torch.zeros(1, 1, 1), 1024, arcs_a_frame)
        kernels.prune_links(streams, tables, 1024, arcs_a_frame)
    kernels.traceback(streams, tables, tables.arcs)


def ngram_calls():
    ids = torch.zeros(1, dtype=torch.long)
    pathsum.kernels.load("ngram", torch.device("cuda")).advance(ids, ids, ids)


def transducer_search_calls():
    from pathsum.kernels.transducer_search.layout import Beams, SearchConfig
    from pathsum.search import LinearJoiner, LSTMPredictor, TransducerDecoder

    embedding, joiner = torch.nn.Embedding(3, 16), LinearJoiner(torch.nn.Linear(16, 3))
    frames, predictor = torch.zeros(1, 1, 16), LSTMPredictor(torch.nn.Embedding(3, 16), torch.nn.LSTM(16, 16))
    TransducerDecoder(embedding, joiner, blank=0, tokens=["", "a"], durations=[1]).decode(frames, boost=["a"])
    TransducerDecoder(predictor.bfloat16(), copy.deepcopy(joiner).bfloat16(), blank=0, beam_size=2).decode(frames)
    beams = Beams(1, torch.zeros(1, dtype=torch.long), torch.zeros(1, 1, 1, dtype=torch.int32), 0, None)
    config = SearchConfig(2, 0, (), (1,), 1, 1, 1)
    pathsum.kernels.load("transducer_search", torch.device("cuda")).select(beams, frames[0], None, config)


def prefix_search_calls():
    from pathsum.kernels.fusion import layout as fusion
    from pathsum.kernels.prefix.layout import SearchConfig

    longs, ints = torch.zeros(1, 32, 9, dtype=torch.long), torch.zeros(1, dtype=torch.int32)
    for dtype, beam_size, mode in [
        (torch.bfloat16, 16, fusion.WORD_LM | fusion.WORDS | fusion.PHRASES),
        (torch.float64, 16, fusion.TOKEN_LM),
        (torch.float32, 32, 0),
    ]:
        tables, scores = fusion.FusionTables(longs, ints, ints, ints, mode), torch.zeros(1, 0, 4, dtype=dtype)
        kernels = pathsum.kernels.load("prefix", torch.device("cuda"))
        kernels.launch(scores, longs, longs[:, :beam_size], tables, SearchConfig(0, 4, 1.0, 1.0), 1)


def fsa_calls():
    small, large = (pathsum.fsa.Fsa.from_arcs(*torch.zeros(4, arcs), torch.zeros(9)) for arcs in (1, 50_000))
    dense = pathsum.fsa.Fsa.from_arcs(
        *torch.cartesian_prod(*[torch.arange(150)] * 2).T, *torch.zeros(2, 150**2), {0: 0}
    )
    learnable = large.with_weights(large.weights.clone().requires_grad_())
    for dtype, batch, graphs in [
        (torch.float32, 8, large),
        (torch.float16, 8, dense),
        (torch.bfloat16, 1, pathsum.fsa.ctc_graphs([[1]])),
        (torch.float64, 1, learnable),
        (torch.float64, 1, pathsum.fsa.wildcard_graphs([[1]], wildcard=2)),
        (torch.float16, 8, learnable),
        (torch.float32, 1, small),
    ]:
        scores = torch.zeros(batch, 2, 3, dtype=dtype, requires_grad=True)
        pathsum.fsa.total_score(scores, [2] * batch, graphs, validate=False).sum().backward()
        if dtype == torch.float32:
            pathsum.fsa.best_path(scores, [2] * batch, graphs, validate=False)


def launches():
    """For each kernel, the warps and arguments of one launch for each of its types and constants."""
    names = [found.name for found in pkgutil.walk_packages(pathsum.kernels.__path__, "pathsum.kernels.")]
    modules = [importlib.import_module(name) for name in names if ".gpu" in name]
    found = {value: {} for module in modules for value in vars(module).values() if isinstance(value, Kernel)}

    def record(kernel, programs, warps, *arguments):
        key = warps, *[each.dtype for each in arguments[: kernel.pointers]], *arguments[kernel.first_constant :]
        found[kernel][key] = warps, arguments

    Kernel.__call__, pathsum.kernels.backend = record, lambda device: "gpu"
    for calls in (loss_calls, line_calls, joiner_calls, search_calls, ngram_calls, decoding_calls, fsa_calls):
        calls()
    transducer_search_calls()
    prefix_search_calls()
    return {kernel: list(forms.values()) for kernel, forms in found.items()}


def swaps_a_thread(compiled):
    """The most elements that a thread has in one compare-and-swap."""
    sizes = re.findall(r"tt\.atomic_cas .*-> tensor<(\d+)x", compiled.asm["ttir"])
    return max(map(int, sizes), default=0) / (compiled.metadata.num_warps * compiled.metadata.warp_size)


def main(name, share):
    """Compile that share of each kernel's forms, and one at least."""
    torch.version.hip = "7" if TARGETS[name].backend == "hip" else None
    pretend_gpu(name)
    for kernel, forms in launches().items():
        assert forms, f"no call launches {kernel.jit.__name__}"
        for warps, arguments in forms[SHARES[share]] or forms[:1]:
            compiled = compile_launch(kernel, warps, arguments)
            assert compiled.kernel
            assert not torch.version.hip or swaps_a_thread(compiled) <= 1, "Triton 3.6 cannot compile this for AMD"


if __name__ == "__main__":
    main(*sys.argv[1:])
