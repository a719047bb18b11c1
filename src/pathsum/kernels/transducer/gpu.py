"""Transducers on the GPU: the kernels that read targets and logits, then launch shapes and the order of the stages.

TABLE is a tuple of `layout.Step`s as plain tuples: (frames, labels, below_blank, duration).
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pathsum.kernels.common.gpu.launch import Kernel, ceil_div, power_of_two, row_alignment
from pathsum.kernels.common.gpu.rows import (
    INF,
    LOG2_E,
    block_pointers,
    load_slices,
    log2_softmax,
    normalisers,
    peel,
    real,
)
from pathsum.kernels.common.gpu.scaled import ZERO
from pathsum.kernels.common.gpu.targets import alarm_address, inspect_utterance, ring_if
from pathsum.kernels.common.layout import negligible_occupancy
from pathsum.kernels.transducer import layout
from pathsum.kernels.transducer.gpu_recursion import (
    SKEW,
    backtrack_kernel,
    occupancy_kernel,
    offset_of,
    recursion_kernel,
)
from pathsum.kernels.transducer.layout import Step, TransducerConfig, TransducerState

Spike = tuple[tl.tensor, tl.tensor]
"""A column that arcs read, and each row's occupancy of those arcs."""


@Kernel
def sizes_kernel(
    targets: tl.tensor, input_lengths: tl.tensor, target_lengths: tl.tensor, sizes: tl.tensor, scales: tl.tensor,
    max_frames: tl.int32, max_labels: tl.int32, width: tl.int32, vocabulary: tl.int32,
    blank: tl.int32, big_blanks: tl.int32, share: tl.float64, alarm: tl.int64,
) -> None:  # fmt: skip
    """A program checks one utterance."""
    b = tl.program_id(0).to(tl.int64)
    frames, labels, _, bad = inspect_utterance(
        targets + b * width, tl.load(input_lengths + b), tl.load(target_lengths + b),
        max_frames, max_labels, vocabulary, blank, big_blanks, 256,
    )  # fmt: skip
    tl.store(sizes + 2 * b, frames)
    tl.store(sizes + 2 * b + 1, labels)
    tl.store(scales + b, tl.where(bad, float("nan"), real(share, tl.float64)))
    ring_if(bad, alarm)


@triton.jit
def _own_nodes(
    node_ids: tl.tensor,
    count: tl.tensor,
    max_frames: tl.tensor,
    nodes: tl.tensor,
    ROWS: tl.constexpr,
    HAS_NODE_IDS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The utterance, frame and position of this program's ROWS nodes, their rows, and the first of those.

    They are nodes of one frame, or those that `node_ids` names. A row that is no node gets a frame past the end.
    """
    if HAS_NODE_IDS:
        first = tl.program_id(0) * ROWS
        slot = first + tl.arange(0, ROWS)
        node = tl.load(node_ids + slot, slot < count, -1)
        frame = tl.maximum(node, 0) // nodes
        t = tl.where(node < 0, max_frames, frame % max_frames)
        return (frame // max_frames).to(tl.int64), t, tl.maximum(node, 0) - frame * nodes, slot, first
    else:
        blocks = tl.cdiv(nodes, ROWS).to(tl.uint32)
        row = tl.program_id(0).to(tl.uint32) // blocks
        first = (tl.program_id(0).to(tl.uint32) - row * blocks).to(tl.int32) * ROWS
        u, t = first + tl.arange(0, ROWS), (row % max_frames.to(tl.uint32)).to(tl.int32)
        return (row // max_frames.to(tl.uint32)).to(tl.int64), t, u, u, first


@triton.jit
def _rows_at(
    base: tl.tensor, b: tl.tensor, t: tl.tensor, slot: tl.tensor, stride_b: tl.tensor, stride_t: tl.tensor,
    stride_u: tl.tensor,
) -> tl.tensor:  # fmt: skip
    return base + b * stride_b + t.to(tl.int64) * stride_t + slot.to(tl.int64) * stride_u


@triton.jit
def _pick(pointers: tl.tensor, live: tl.tensor, peak: tl.tensor, log_total: tl.tensor) -> tl.tensor:
    return (tl.load(pointers, live, 0.0).to(peak.dtype) - peak) * LOG2_E - log_total


@Kernel
def logprobs_kernel(
    logits: tl.tensor, duration_logits: tl.tensor, targets: tl.tensor,
    sizes: tl.tensor, scales: tl.tensor, norms: tl.tensor, arcs: tl.tensor, node_ids: tl.tensor,
    stride_b: tl.int64, stride_t: tl.int64, stride_u: tl.int64, stride_v: tl.int64,
    duration_b: tl.int64, duration_t: tl.int64, duration_u: tl.int64, duration_v: tl.int64, count: tl.int32,
    max_frames: tl.int32, nodes: tl.int32, area: tl.int64, width: tl.int32, vocabulary: tl.int32, blank: tl.int32,
    sigma: tl.float64, delay_penalty: tl.float64,
    TABLE: tl.constexpr, DURATIONS: tl.constexpr, SOFTMAX: tl.constexpr, HAS_NODE_IDS: tl.constexpr,
    ALIGN: tl.constexpr, PEEL: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, SLICES: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns ROWS nodes: it reads their logits once and weighs their arcs in base 2.

    An arc that does not exist weighs ZERO. NaN goes no further than the utterance's scale.
    """
    REAL: tl.constexpr = norms.dtype.element_ty
    b, t, u, slot, first = _own_nodes(node_ids, count, max_frames, nodes, ROWS, HAS_NODE_IDS)
    frames, labels = tl.load(sizes + 2 * b), tl.load(sizes + 2 * b + 1)
    has_work = first < count if HAS_NODE_IDS else (t < frames) & (first <= labels)
    if has_work:
        live = (t < frames) & (u <= labels)
        token = tl.load(targets + b * width + u, live & (u < labels), 0)
        starts = _rows_at(logits, b, t, slot, stride_b, stride_t, stride_u)
        peak, log_total = tl.zeros([ROWS], REAL), tl.zeros([ROWS], REAL)
        if SOFTMAX:
            peak, log_total = normalisers(starts, live, vocabulary, stride_v, REAL, BLOCK, ALIGN, SLICES, PEEL)
            row = (b * max_frames + t) * nodes + u
            tl.store(norms + 2 * row, peak, live)
            tl.store(norms + 2 * row + 1, log_total, live)
        is_valid = log_total < INF
        if DURATIONS > 0:
            lengths = _rows_at(duration_logits, b, t, slot, duration_b, duration_t, duration_u)
            WIDE: tl.constexpr = triton.next_power_of_2(DURATIONS)
            length_peak, length_total = normalisers(lengths, live, DURATIONS, duration_v, REAL, WIDE, 0)
            is_valid &= length_total < INF
        log_total += real(sigma, REAL) * LOG2_E
        delay = real(delay_penalty, REAL) * (frames - 1 - 2 * t).to(REAL) * (LOG2_E / 2)
        by_label = _pick(starts + token.to(tl.int64) * stride_v, live & (u < labels), peak, log_total) + delay
        by_blank = _pick(starts + blank.to(tl.int64) * stride_v, live, peak, log_total)
        own_arcs = arcs + b * area * len(TABLE) + offset_of(t, u, max_frames, len(TABLE))
        for k in tl.static_range(len(TABLE)):
            if TABLE[k][1] == 1:
                weight, exists = by_label, (u < labels) & (t + TABLE[k][0] < frames)
            else:
                weight, exists = by_blank, t + TABLE[k][0] < frames + (u == labels).to(tl.int32)
            if TABLE[k][2] > 0:
                weight = _pick(starts + (blank - TABLE[k][2]).to(tl.int64) * stride_v, live, peak, log_total)
            if DURATIONS > 0:
                weight += _pick(lengths + TABLE[k][3] * duration_v, live, length_peak, length_total)
            is_valid &= (weight < INF) | ~exists
            tl.store(own_arcs + k * SKEW, tl.where(exists & (weight > ZERO), weight, ZERO), live)
        tl.store(scales + b + u * 0, float("nan"), live & ~is_valid)


@triton.jit
def _token_gradient(
    x: tl.tensor, column: tl.tensor, origin: tl.tensor, node: "tuple[tl.tensor, ...]", spikes: "tuple[Spike, ...]",
    bound: tl.tensor, SOFTMAX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """factor × clip(total × softmax − occupancy), for a tile whose columns count from each row's `origin`."""
    peak, log_total, total, factor = node
    value = tl.zeros(x.shape, peak.dtype)
    for k in tl.static_range(len(spikes)):
        value = tl.where(column == (spikes[k][0] - origin)[:, None], -spikes[k][1][:, None], value)
    if SOFTMAX:
        value += tl.exp2(log2_softmax(x, peak, log_total)) * total[:, None]
    return tl.minimum(tl.maximum(value, -bound), bound) * factor[:, None]


@Kernel
def gradient_kernel(
    logits: tl.tensor, gradient: tl.tensor, duration_logits: tl.tensor, duration_gradient: tl.tensor,
    grad_output: tl.tensor, targets: tl.tensor,
    sizes: tl.tensor, scales: tl.tensor, norms: tl.tensor, arcs: tl.tensor, node_ids: tl.tensor,
    stride_b: tl.int64, stride_t: tl.int64, stride_u: tl.int64, stride_v: tl.int64,
    out_b: tl.int64, out_t: tl.int64, out_u: tl.int64, out_v: tl.int64,
    duration_b: tl.int64, duration_t: tl.int64, duration_u: tl.int64, duration_v: tl.int64,
    duration_out_b: tl.int64, duration_out_t: tl.int64, duration_out_u: tl.int64, duration_out_v: tl.int64,
    grad_output_b: tl.int64, count: tl.int32,
    max_frames: tl.int32, nodes: tl.int32, area: tl.int64, width: tl.int32, vocabulary: tl.int32, blank: tl.int32,
    fastemit: tl.float64, clamp: tl.float64, negligible: tl.float64,
    TABLE: tl.constexpr, DURATIONS: tl.constexpr, SOFTMAX: tl.constexpr, HAS_NODE_IDS: tl.constexpr,
    ALIGN: tl.constexpr, OUT_ALIGN: tl.constexpr, PEEL: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns ROWS nodes, and writes each element once, after its only read.

    So `gradient` may be the logits. A node of negligible occupancy is not read: its softmax counts as 0.
    With PEEL, the rows are cut where the gradient's are aligned.
    """
    REAL: tl.constexpr = norms.dtype.element_ty
    b, t, u, slot, _ = _own_nodes(node_ids, count, max_frames, nodes, ROWS, HAS_NODE_IDS)
    scale, labels = tl.load(scales + b), tl.load(sizes + 2 * b + 1)
    live, written = (t < tl.where(scale == 0, 0, tl.load(sizes + 2 * b))) & (u <= labels), (slot < count)[:, None]
    factor = tl.where(live, scale * tl.load(grad_output + b * grad_output_b), 0.0)
    token = tl.load(targets + b * width + u, live & (u < labels), -1).to(tl.int32)
    own_arcs = arcs + b * area * len(TABLE) + offset_of(t, u, max_frames, len(TABLE))
    occupancies: "tuple[tl.tensor, ...]" = ()
    in_label, in_blank, in_all = tl.zeros([ROWS], REAL), tl.zeros([ROWS], REAL), tl.zeros([ROWS], REAL)
    for k in tl.static_range(len(TABLE)):
        occupancies = occupancies + (tl.load(own_arcs + k * SKEW, live, 0.0),)
        in_all += occupancies[k]
        if TABLE[k][1] == 1:
            in_label += occupancies[k]
        elif TABLE[k][2] == 0:
            in_blank += occupancies[k]
    boost, bound = real(fastemit, REAL) * in_label, real(clamp, REAL)
    peak, log_total, counts = tl.zeros([ROWS], REAL), tl.zeros([ROWS], REAL), live
    if SOFTMAX:
        row, counts = (b * max_frames + t) * nodes + u, in_all > real(negligible, REAL)
        peak, log_total = tl.load(norms + 2 * row, live, 0.0), tl.load(norms + 2 * row + 1, live, 0.0)
    read, node = counts[:, None] & SOFTMAX, (peak, log_total, in_all + boost, factor)
    kept = counts.to(REAL)  # With `where`, Triton 3.6 fails to lay out some narrow tiles.
    spikes: "tuple[Spike, ...]" = ((token, kept * (in_label + boost)), (blank, kept * in_blank))
    for k in tl.static_range(len(TABLE)):
        if TABLE[k][2] > 0:
            spikes = spikes + ((blank - TABLE[k][2], kept * occupancies[k]),)

    starts = _rows_at(logits, b, t, slot, stride_b, stride_t, stride_u)
    outs = _rows_at(gradient, b, t, slot, out_b, out_t, out_u)
    head, body, longest = tl.zeros([ROWS], tl.int32), vocabulary, vocabulary
    if PEEL:
        head, body, edges = peel(outs, vocabulary, OUT_ALIGN)
        at_edges = tl.load(starts[:, None] + edges * stride_v, read & (edges < vocabulary), -INF)
        starts, longest = starts + head * stride_v, vocabulary // OUT_ALIGN * OUT_ALIGN
    if tl.max(counts.to(tl.int32)) != 0:
        for first in range(0, longest, BLOCK * SLICES):
            slices = load_slices(starts, counts & SOFTMAX, first, body, stride_v, BLOCK, ALIGN, SLICES)
            tl.debug_barrier()  # Threads may share elements of a small tile.
            for i in tl.static_range(SLICES):
                column = i * BLOCK + tl.arange(0, BLOCK)[None, :]
                value = _token_gradient(slices[i], column, head + first, node, spikes, bound, SOFTMAX)
                pointers, exists = block_pointers(outs + head, first + i * BLOCK, body, out_v, BLOCK, OUT_ALIGN)
                tl.store(pointers, value, written & exists)
    else:
        for first in range(0, longest, BLOCK):
            pointers, exists = block_pointers(outs + head, first, body, out_v, BLOCK, OUT_ALIGN)
            tl.store(pointers, (0.0 * factor)[:, None], written & exists)
    if PEEL:
        at_edges = _token_gradient(at_edges, edges, tl.zeros([ROWS], tl.int32), node, spikes, bound, SOFTMAX)
        tl.debug_barrier()
        tl.store(outs[:, None] + edges, at_edges, written & (edges < vocabulary))

    if DURATIONS > 0:
        WIDE: tl.constexpr = triton.next_power_of_2(DURATIONS)
        lengths = _rows_at(duration_logits, b, t, slot, duration_b, duration_t, duration_u)
        peak, log_total = normalisers(lengths, counts, DURATIONS, duration_v, REAL, WIDE, 0)
        pointers, exists = block_pointers(lengths, 0, DURATIONS, duration_v, WIDE, 0)
        spent = tl.exp2(log2_softmax(tl.load(pointers, read & exists, -INF), peak, log_total)) * in_all[:, None]
        for k in tl.static_range(len(TABLE)):
            spent -= tl.where(read & (tl.arange(0, WIDE) == TABLE[k][3])[None, :], occupancies[k][:, None], 0.0)
        outs = _rows_at(duration_gradient, b, t, slot, duration_out_b, duration_out_t, duration_out_u)
        pointers, exists = block_pointers(outs, 0, DURATIONS, duration_out_v, WIDE, 0)
        tl.debug_barrier()
        tl.store(pointers, spent * factor[:, None], written & exists)


MAX_LANES = 512
WARP, HALO = 32, 4
OCCUPANCY_ROWS = 32
MIN_PEELED = 64
"""Shorter rows are mostly edges."""


def recursion_shape(nodes: int, steps: int) -> tuple[int, int]:
    """The recursion's lanes, and how many make a group. Halos pay only for RNN-T, whose queues are short."""
    haloed = ceil_div(nodes - HALO, WARP - HALO) * WARP
    if steps == 2 and haloed <= MAX_LANES:
        return power_of_two(haloed, WARP, MAX_LANES), WARP
    lanes = power_of_two(nodes, min(WARP, MAX_LANES), MAX_LANES)
    return lanes, lanes


def logprobs_tile(columns: int, element_size: int, peels: bool) -> tuple[int, int, int, int]:
    """A program's nodes, the tokens in a block, its blocks at a time, and its warps. One warp needs no barriers.

    Narrow blocks give a row few threads, so that few repeat the work on its edges and its sums.
    """
    if peels or 64 < columns <= 256:
        vector = 16 // element_size
        block = power_of_two(ceil_div(columns, 8), 2 * vector, 32 * vector)
        return 32 * vector // block, block, 8, 1
    block = power_of_two(columns, 32, 2048)
    return min(2048 // block, 16), block, 1, 1


def gradient_tile(columns: int, element_size: int) -> tuple[int, int, int, int]:
    """Like `logprobs_tile`. A thread has four vectors of one row."""
    vector = 16 // element_size
    block = power_of_two(ceil_div(columns, 4), 2 * vector, 128 * vector)
    return max(32 * vector // block, 1), block, 4, max(block // (32 * vector), 1)


def _access(vocabulary: int, rows: Tensor) -> tuple[int, bool, int]:
    """How rows are best read or written: ALIGN, PEEL, and the most columns that a row's blocks must cover."""
    align, vector = row_alignment(vocabulary, rows), 16 // rows.element_size()
    if 0 < align < vector // 2 and vocabulary >= MIN_PEELED:
        return vector, True, vocabulary // vector * vector
    return align, False, vocabulary


def _in_phase(logits: Tensor, result: Tensor, vector: int) -> bool:
    """Whether each row of the logits is as far from a whole vector's start as the result's row is."""
    gaps = [(logits.data_ptr() - result.data_ptr()) // logits.element_size()]
    gaps += [ours - theirs for ours, theirs in zip(logits.stride(), result.stride(), strict=True)]
    return logits.dtype == result.dtype and logits.stride(3) == 1 and not any(gap % vector for gap in gaps)


def _duration_columns(rows: Tensor, config: TransducerConfig) -> Tensor:
    return rows[..., config.vocabulary :] if config.durations else rows


@functools.cache
def _table(steps: tuple[Step, ...]) -> tuple[tuple[int, ...], ...]:
    return tuple(map(tuple, steps))


@functools.cache
def _queues(steps: tuple[Step, ...]) -> tuple[Any, ...]:
    """The recursion's STAY, MOVE and STEPS."""
    landings = [{s.frames + s.labels - 1: k for k, s in enumerate(steps) if s.labels == labels} for labels in (0, 1)]
    return *(tuple(slots.get(j, -1) for j in range(max(slots) + 1)) for slots in landings), len(steps)


def _area(arcs: Tensor) -> int:
    """The slots that an utterance has for nodes."""
    return arcs.shape[1] * arcs.shape[2] * layout.SKEW


def _sizes(logits: Tensor, targets: Tensor, state: TransducerState, config: TransducerConfig) -> tuple[int, ...]:
    _, max_frames, nodes, _ = state.norms.shape
    return logits.shape[2], max_frames, nodes, _area(state.arcs), targets.shape[1], config.vocabulary, config.blank


def prepare(
    targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, state: TransducerState, config: TransducerConfig,
    alarm: Tensor | None,
) -> None:  # fmt: skip
    """Fill the state's sizes and scales. A bad utterance gets a NaN scale, and sets `alarm`."""
    batch, max_frames, nodes, _ = state.norms.shape
    width = targets.shape[1]
    sizes_kernel(
        batch, 4, targets, input_lengths, target_lengths, state.sizes, state.scales,
        max_frames, min(width, nodes - 1), width, config.vocabulary, config.blank, len(config.big_blanks),
        config.share(batch), alarm_address(alarm),
    )  # fmt: skip


def arc_logprobs(
    logits: Tensor, targets: Tensor, state: TransducerState, config: TransducerConfig, node_ids: Tensor | None = None,
    duration_logits: Tensor | None = None,
) -> None:  # fmt: skip
    """Fill a prepared state's norms, and its arcs with weights: all of them, or those of `node_ids`.

    Without `duration_logits`, any durations' columns follow the tokens'.
    """
    batch, max_frames, nodes, _ = logits.shape
    durations = _duration_columns(logits, config) if duration_logits is None else duration_logits
    align, peels, columns = _access(config.vocabulary, logits) if config.softmax else (0, False, 0)
    rows, block, slices, warps = logprobs_tile(columns, logits.element_size(), peels)
    logprobs_kernel(
        batch * max_frames * ceil_div(nodes, rows), warps, logits, durations, targets, *state,
        state.sizes if node_ids is None else node_ids, *logits.stride(), *durations.stride(),
        *_sizes(logits, targets, state, config), config.sigma, config.delay_penalty,
        _table(config.steps), len(config.durations), config.softmax, node_ids is not None,
        align, peels, rows, block, slices,
    )  # fmt: skip


def _recurse(state: TransducerState, config: TransducerConfig, best: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return the losses, the nodes' alpha (and beta), and the inverse totals."""
    steps, directions, (batch, max_frames, positions, _) = config.steps, 1 + config.needs_grad, state.norms.shape
    sizes, scales, _, arcs = state
    lanes, group = recursion_shape(positions, len(steps))
    strips = positions > lanes
    nodes = arcs.new_empty((directions * batch, _area(arcs), 2))
    edges = arcs.new_empty((directions * batch, max_frames + 1, 2)) if strips else nodes
    totals, losses = arcs.new_empty((batch, 2)), scales.new_empty((batch,))
    chunk = 8 if len(steps) == 2 else 4 if len(steps) <= 9 else 1
    recursion_kernel(
        directions * batch, max(lanes // 32, 1), arcs, sizes, scales, nodes, edges, totals, losses,
        batch, max_frames, _area(arcs), 1 + config.fastemit, int(config.zero_infinity),
        *_queues(steps), lanes, group, HALO, chunk, strips, best,
    )  # fmt: skip
    return losses, nodes, totals


def sum_paths(state: TransducerState, config: TransducerConfig) -> Tensor:
    """Each utterance's share of the loss. With `needs_grad`, the arcs become occupancies."""
    losses, nodes, totals = _recurse(state, config, best=False)
    if config.needs_grad:
        batch, cells, height = state.arcs.shape[:3]
        occupancy_kernel(
            batch * cells * ceil_div(height, OCCUPANCY_ROWS), 4, state.arcs, state.sizes, state.scales, nodes, totals,
            batch, state.norms.shape[1], _area(state.arcs), cells, *_queues(config.steps), OCCUPANCY_ROWS,
        )  # fmt: skip
    return losses


def best_path(state: TransducerState, config: TransducerConfig, width: int) -> Tensor:
    """For RNN-T's float64 weights: B×width, the frame of each label on the best path, or −1."""
    (_, nodes, _), (batch, max_frames, _, _) = _recurse(state, config, best=True), state.norms.shape
    emitted = state.sizes.new_full((batch, width), -1, dtype=torch.int64)
    backtrack_kernel(
        batch, 1, state.arcs, state.sizes, state.scales, nodes, emitted, max_frames, _area(state.arcs), width
    )
    return emitted


def gradient(
    logits: Tensor, result: Tensor, grad_output: Tensor, targets: Tensor, state: TransducerState,
    config: TransducerConfig, node_ids: Tensor | None = None, durations: tuple[Tensor, Tensor] | None = None,
) -> None:  # fmt: skip
    """Write the gradient into `result`, which may be the logits. `durations` are the same pair for duration logits."""
    batch, max_frames, nodes, _ = logits.shape
    durations = durations or (_duration_columns(logits, config), _duration_columns(result, config))
    out_align, peels, columns = _access(config.vocabulary, result)
    if peels:
        align = out_align if _in_phase(logits, result, out_align) else int(logits.stride(3) == 1)
    else:
        align = out_align = row_alignment(config.vocabulary, logits, result)
    rows, block, slices, warps = gradient_tile(columns, logits.element_size())
    gradient_kernel(
        batch * max_frames * ceil_div(nodes, rows), warps, logits, result, *durations, grad_output, targets, *state,
        state.sizes if node_ids is None else node_ids,
        *logits.stride(), *result.stride(), *durations[0].stride(), *durations[1].stride(), grad_output.stride(0),
        *_sizes(logits, targets, state, config), config.fastemit, config.clamp, negligible_occupancy(logits),
        _table(config.steps), len(config.durations), config.softmax, node_ids is not None,
        align, out_align, peels, rows, block, slices,
    )  # fmt: skip
