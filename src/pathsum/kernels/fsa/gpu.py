"""Graphs on the GPU: the kernels before and after the recursions, and launch shapes."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from pathsum.kernels.common.gpu.launch import Kernel, ceil_div, power_of_two, processors
from pathsum.kernels.common.gpu.rows import INF
from pathsum.kernels.common.gpu.targets import alarm_address
from pathsum.kernels.common.gpu.turns import COUNTER
from pathsum.kernels.common.layout import working_dtype
from pathsum.kernels.fsa import layout
from pathsum.kernels.fsa.gpu_chain import chain_backward_kernel, chain_forward_kernel, chain_kernel
from pathsum.kernels.fsa.gpu_recursion import (
    BY_PRODUCTS,
    MAXIMUM,
    PLAIN,
    WITH_WEIGHTS,
    backward_kernel,
    forward_kernel,
)
from pathsum.kernels.fsa.gpu_sums import RADIX, VECTOR, count_place, frames_of, scale_of
from pathsum.kernels.fsa.layout import Chain, Posteriors, Tables, Tiling, Trellis


@Kernel
def gradient_kernel(
    counts: tl.tensor, lengths: tl.tensor, totals: tl.tensor, grad_output: tl.tensor, gradient: tl.tensor,
    out_b: tl.int64, out_t: tl.int64, batch: tl.int32, max_frames: tl.int32, vocabulary: tl.int32,
    begin: tl.int32, span: tl.int32, LANES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns one frame of one team, and writes each count's share of their sum, times the utterance's factor.

    The sum is 1 but for rounding. Dividing by it cancels the error that a frame's occupancies share.
    """
    REAL: tl.constexpr = tl.float64 if gradient.dtype.element_ty == tl.float64 else tl.float32
    team, t = (tl.program_id(0) // span).to(tl.int64), begin + tl.program_id(0) % span
    lane, column = tl.arange(0, LANES)[None, :], tl.arange(0, BLOCK)[:, None]
    b, live = team * LANES + lane, t < frames_of(lengths, team, batch, max_frames, LANES)
    counts += tl.program_id(0).to(tl.int64) * vocabulary * LANES + count_place(lane, LANES)
    mass = tl.zeros([BLOCK, LANES], tl.int64)
    for first in range(0, vocabulary, BLOCK):
        mass += tl.load(counts + (first + column) * LANES, live & (first + column < vocabulary), 0)
    whole = tl.maximum(tl.sum(mass, 0, keep_dims=True), 1).to(REAL)
    factor = tl.where(live, scale_of(totals, grad_output, b, batch), 0.0).to(REAL)
    for first in range(0, vocabulary, BLOCK):
        exists = first + column < vocabulary
        share = tl.load(counts + (first + column) * LANES, live & exists, 0).to(REAL) * (1 / whole)
        tl.store(gradient + b * out_b + t * out_t + first + column, share * factor, exists & (b < batch))


@Kernel
def trace_kernel(
    lengths: tl.tensor, entries: tl.tensor, rows: tl.tensor, totals: tl.tensor, path: tl.tensor,
    batch: tl.int32, max_frames: tl.int32, graphs: tl.int32, width: tl.int64, row_size: tl.int64, ring: tl.int32,
    lanes: tl.int32, begin: tl.int32, end: tl.int32,
) -> None:  # fmt: skip
    """A program follows one utterance's best arcs."""
    b, field = tl.program_id(0).to(tl.int64), tl.arange(0, 4).to(tl.int64)
    entries += tl.where(graphs > 1, b, 0) * 6 * width
    end = tl.where(tl.load(totals + b) > -INF, tl.minimum(end, tl.load(lengths + b)), 0).to(tl.int32)
    state = tl.load(path + b * max_frames + begin - 1, (begin > 0) & (begin < end), 0)
    for t in range(begin, end):
        row = rows + (tl.cast(t % ring, tl.int64) * tl.cdiv(batch, lanes) + b // lanes) * row_size
        entry = tl.load(row + (2 * state + 1) * lanes + b % lanes).to(tl.int32)
        fields = tl.load(entries + field * width + entry, field < 3)
        tl.store(path + (field * batch + b) * max_frames + t, fields, field < 3)
        state = tl.load(entries + entry).to(tl.int64)


class Shape(NamedTuple):
    """A program's block, the elements of a thread, the steps in flight, and how many such programs a processor runs."""

    lanes: int
    slots: int
    per_thread: int
    unroll: int
    resident: int


ALONE = Shape(1, 512, 1, 4, 2)
SHARING = Shape(16, 128, VECTOR.value, 2, 1)
DENSE = Shape(16, 128, 2 * VECTOR.value, 2, 1)
"""A tile of 16 states and 16 lanes is the least that tensor cores multiply."""
MAX_ARCS_ALONE = 16_384
"""A larger graph is split among programs."""
MAX_CHAIN_STATES, CHAIN_WARPS = 2048, 16
"""A target's graph of up to so many states is summed as one tile, in registers."""
MIN_SHARING = 4
"""Fewer utterances than this walk a shared graph one by one."""


def team_size(batch: int, graphs: int, arcs: int, vocabulary: int) -> int:
    """For `graphs` graphs, of which the largest has `arcs` arcs."""
    shares = graphs == 1 and arcs > MAX_ARCS_ALONE and batch >= MIN_SHARING and vocabulary < 2**26
    return SHARING.lanes if shares else 1


def takes_matrix(lanes: int, scores: Tensor) -> bool:
    """Before Ampere, a product needs more shared memory than there is."""
    suits = lanes == DENSE.lanes and working_dtype(scores) == torch.float32
    return suits and (not scores.is_cuda or torch.cuda.get_device_capability(scores.device) >= (8, 0))


def _shape(lanes: int, is_dense: bool) -> Shape:
    return DENSE if is_dense else SHARING if lanes > 1 else ALONE


def chain_tiling(states: int) -> Tiling | None:
    return Tiling(1, power_of_two(states, 128, MAX_CHAIN_STATES), (1,)) if states <= MAX_CHAIN_STATES else None


def tiling(lanes: int, batch: int, arcs: int, device: torch.device, is_dense: bool) -> Tiling:
    """In a dense graph, the states with groups are summed by products."""
    shape, slots, parts = _shape(lanes, is_dense), power_of_two(ceil_div(arcs, 3), 128, ALONE.slots), 1
    if arcs > MAX_ARCS_ALONE:
        # The teams' parts fill the GPU. Rounding keeps changing batches to a few layouts of a graph.
        share = processors(device) * shape.resident // power_of_two(ceil_div(batch, lanes) // 2 + 1, 1, 64)
        slots, parts = shape.slots, max(min(share, ceil_div(arcs, 8 * shape.slots)), 2)
    groups = *(size for size in (1, RADIX.value, RADIX.value**2) if size < slots), slots
    return Tiling(lanes, slots, groups[:2] if is_dense else groups, parts)


def readable(scores: Tensor) -> Tensor:
    """Scores as these kernels take them."""
    return scores if scores.stride(2) == 1 else scores.contiguous()


def chain_tables(
    scores: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor, chain: Chain, tiling: Tiling,
    alarm: Tensor | None,
) -> Tables:  # fmt: skip
    """The graphs of B×L targets. A bad one sets `alarm`, and is an empty target whose weights are NaN."""
    (batch, max_frames, vocabulary), max_labels, slots = scores.shape, targets.shape[1], tiling.slots
    count = ceil_div(states := chain.num_states(max_labels), slots)
    width = count * slots * (chain.period + 1)
    tables = Tables(
        scores.new_empty((batch, 2, count, layout.HEADER + slots), dtype=torch.int32),
        scores.new_empty((batch, 2, 3, width), dtype=torch.int32),
        scores.new_empty((batch, 2 * width + states), dtype=working_dtype(scores)),
    )
    chain_kernel(
        batch * count, 4 if slots <= 512 else CHAIN_WARPS, targets, target_lengths, lengths, *tables, max_labels,
        max_frames, vocabulary, count, tiling.parts, *chain, alarm_address(alarm), chain.period, slots,
    )  # fmt: skip
    return tables


def _launch(
    kernel: Kernel, trellis: Trellis, tensors: tuple[Tensor, ...], sizes: tuple[int, ...], mode: tl.constexpr
) -> None:
    scores, lengths, (tiles, entries, weights), (lanes, slots, _, parts), matrix, _ = trellis
    shape, (teams, max_frames, _) = _shape(lanes, matrix is not None), scores.shape
    programs, counters = teams, tiles
    if parts > 1:
        programs = min(processors(scores.device) * shape.resident, 2 * teams * parts)
        counters = tiles.new_zeros((teams + 1) * COUNTER.value)
    (graphs, _, tile_count, _), width = tiles.shape, entries.shape[3]
    arguments: tuple[Any, ...] = (
        scores, lengths, tiles, entries, weights, *(matrix or (weights, entries)), counters, *tensors,
        *scores.stride()[:2], lengths.shape[0], max_frames, graphs, trellis.tables.num_states, tile_count, width,
        parts, *sizes,
    )  # fmt: skip
    warps = slots * lanes // shape.per_thread // 32
    kernel(programs, warps, *arguments, lanes, slots, shape.unroll, parts > 1, (BY_PRODUCTS if matrix else mode).value)


def _launch_chain(kernel: Kernel, trellis: Trellis, tensors: tuple[Tensor, ...], sizes: tuple[int, ...]) -> None:
    scores, lengths, tables, tiling, _, chain = trellis
    assert chain is not None
    kernel(
        len(scores), min(tiling.slots // 32, CHAIN_WARPS), scores, lengths, tables.entries, tables.weights, *tensors,
        *scores.stride()[:2], scores.shape[1], tables.num_states, *sizes, chain.period, tiling.slots,
    )  # fmt: skip


def sum_backward(trellis: Trellis, betas: Tensor, totals: Tensor, first: int, last: int) -> None:
    """Fill beta's rows from `last` down to `first`. Row 0 gives the totals."""
    if trellis.chain:
        _launch_chain(chain_backward_kernel, trellis, (betas, totals), (first, last, betas.shape[0]))
    else:
        _launch(backward_kernel, trellis, (betas, totals), (first, last, betas.shape[0]), PLAIN)


def max_backward(trellis: Trellis, rows: Tensor, totals: Tensor, first: int, last: int) -> None:
    """The same for the best path, in float64 rows."""
    _launch(backward_kernel, trellis, (rows, totals), (first, last, rows.shape[0]), MAXIMUM)


def trace(trellis: Trellis, rows: Tensor, totals: Tensor, path: Tensor, begin: int, end: int) -> None:
    """Follow the best arcs through some frames. `path` is 3×B×T, with the fields of an entry."""
    (_, batch, max_frames), entries, (ring, _, row_size) = path.shape, trellis.tables.entries, rows.shape
    trace_kernel(
        batch, 1, trellis.lengths, entries, rows, totals, path,
        batch, max_frames, entries.shape[0], entries.shape[3], row_size, ring, trellis.tiling.lanes, begin, end,
    )  # fmt: skip


def sum_forward(
    trellis: Trellis, alphas: Tensor, betas: Tensor, posteriors: Posteriors, gradient: Tensor, begin: int, end: int
) -> None:
    """Advance alpha through some frames, and write their part of the B×T×V gradient."""
    (batch, max_frames, vocabulary), lanes, teams = gradient.shape, trellis.tiling.lanes, trellis.scores.shape[0]
    counts = gradient.new_zeros((teams, end - begin, vocabulary * lanes), dtype=torch.int64)
    sizes = begin, end, betas.shape[0], vocabulary
    if trellis.chain:
        _launch_chain(chain_forward_kernel, trellis, (alphas, betas, posteriors.origin, counts), sizes)
    else:
        mode = WITH_WEIGHTS if posteriors.weight_grads.numel() else PLAIN
        _launch(forward_kernel, trellis, (alphas, betas, *posteriors, counts), sizes, mode)
    block = power_of_two(vocabulary, 64, 1024) if lanes == 1 else 64
    gradient_kernel(
        teams * (end - begin), 1 if block * lanes <= 256 else 4, counts, trellis.lengths, posteriors.totals,
        posteriors.grad_output, gradient, *gradient.stride()[:2], batch, max_frames, vocabulary, begin, end - begin,
        lanes, block,
    )  # fmt: skip
