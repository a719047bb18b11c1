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
from pathsum.kernels.common.gpu.rows import INF, LOG2_E, block_pointers, log2_softmax, normalisers, real
from pathsum.kernels.common.gpu.scaled import ZERO
from pathsum.kernels.common.gpu.targets import inspect_utterance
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


@Kernel
def sizes_kernel(
    targets: tl.tensor, input_lengths: tl.tensor, target_lengths: tl.tensor, sizes: tl.tensor, scales: tl.tensor,
    max_frames: tl.int32, max_labels: tl.int32, width: tl.int32, vocabulary: tl.int32,
    blank: tl.int32, big_blanks: tl.int32, share: tl.float64,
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
def _pick(pointers: tl.tensor, live: tl.tensor, peak: tl.tensor, log_total: tl.tensor) -> tl.tensor:
    return (tl.load(pointers, live, 0.0).to(peak.dtype) - peak) * LOG2_E - log_total


@Kernel
def logprobs_kernel(
    logits: tl.tensor, targets: tl.tensor, sizes: tl.tensor, scales: tl.tensor, norms: tl.tensor, arcs: tl.tensor,
    node_ids: tl.tensor, stride_b: tl.int64, stride_t: tl.int64, stride_u: tl.int64, stride_v: tl.int64,
    count: tl.int32,
    max_frames: tl.int32, nodes: tl.int32, area: tl.int64, width: tl.int32, vocabulary: tl.int32, blank: tl.int32,
    sigma: tl.float64, delay_penalty: tl.float64,
    TABLE: tl.constexpr, DURATIONS: tl.constexpr, SOFTMAX: tl.constexpr, HAS_NODE_IDS: tl.constexpr,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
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
        starts = logits + b * stride_b + t.to(tl.int64) * stride_t + slot.to(tl.int64) * stride_u
        peak, log_total = tl.zeros([ROWS], REAL), tl.zeros([ROWS], REAL)
        if SOFTMAX:
            peak, log_total = normalisers(starts, live, vocabulary, stride_v, REAL, BLOCK, ALIGN)
            row = (b * max_frames + t) * nodes + u
            tl.store(norms + 2 * row, peak, live)
            tl.store(norms + 2 * row + 1, log_total, live)
        is_valid = log_total < INF
        if DURATIONS > 0:
            lengths = starts + vocabulary.to(tl.int64) * stride_v
            WIDE: tl.constexpr = triton.next_power_of_2(DURATIONS)
            length_peak, length_total = normalisers(lengths, live, DURATIONS, stride_v, REAL, WIDE, 0)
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
                weight += _pick(lengths + TABLE[k][3] * stride_v, live, length_peak, length_total)
            is_valid &= (weight < INF) | ~exists
            tl.store(own_arcs + k * SKEW, tl.where(exists & (weight > ZERO), weight, ZERO), live)
        tl.store(scales + b + u * 0, float("nan"), live & ~is_valid)


@Kernel
def gradient_kernel(
    logits: tl.tensor, gradient: tl.tensor, grad_output: tl.tensor, targets: tl.tensor,
    sizes: tl.tensor, scales: tl.tensor, norms: tl.tensor, arcs: tl.tensor,
    node_ids: tl.tensor, stride_b: tl.int64, stride_t: tl.int64, stride_u: tl.int64, stride_v: tl.int64,
    out_b: tl.int64, out_t: tl.int64, out_u: tl.int64, out_v: tl.int64, grad_output_b: tl.int64,
    count: tl.int32,
    max_frames: tl.int32, nodes: tl.int32, area: tl.int64, width: tl.int32, vocabulary: tl.int32, blank: tl.int32,
    fastemit: tl.float64, clamp: tl.float64, negligible: tl.float64,
    TABLE: tl.constexpr, DURATIONS: tl.constexpr, SOFTMAX: tl.constexpr, HAS_NODE_IDS: tl.constexpr,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns ROWS nodes, and writes each element once, after its only read.

    So `gradient` may be the logits. A node of negligible occupancy is not read: its softmax counts as 0.
    """
    REAL: tl.constexpr = norms.dtype.element_ty
    b, t, u, slot, _ = _own_nodes(node_ids, count, max_frames, nodes, ROWS, HAS_NODE_IDS)
    scale, labels = tl.load(scales + b), tl.load(sizes + 2 * b + 1)
    live = (t < tl.where(scale == 0, 0, tl.load(sizes + 2 * b))) & (u <= labels)
    factor = tl.where(live, scale * tl.load(grad_output + b * grad_output_b), 0.0)[:, None]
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
    read = in_all > real(negligible, REAL)
    boost, bound = real(fastemit, REAL) * in_label, real(clamp, REAL)
    starts = logits + b * stride_b + t.to(tl.int64) * stride_t + slot.to(tl.int64) * stride_u
    outs = gradient + b * out_b + t.to(tl.int64) * out_t + slot.to(tl.int64) * out_u
    if SOFTMAX:
        row = (b * max_frames + t) * nodes + u
        peak, log_total = tl.load(norms + 2 * row, live, 0.0), tl.load(norms + 2 * row + 1, live, 0.0)
        in_label, in_blank = tl.where(read, in_label + boost, 0.0), tl.where(read, in_blank, 0.0)
    else:
        in_label += boost
    for start in range(0, vocabulary, BLOCK):
        column = (start + tl.arange(0, BLOCK))[None, :]
        value = tl.where(
            column == blank, -in_blank[:, None], tl.where(column == token[:, None], -in_label[:, None], 0.0)
        )
        for k in tl.static_range(len(TABLE)):
            if TABLE[k][2] > 0:
                value = tl.where(column == blank - TABLE[k][2], -tl.where(read, occupancies[k], 0.0)[:, None], value)
        if SOFTMAX:
            pointers, exists = block_pointers(starts, start, vocabulary, stride_v, BLOCK, ALIGN)
            x = tl.load(pointers, read[:, None] & exists, -INF)
            value += tl.exp2(log2_softmax(x, peak, log_total)) * (in_all + boost)[:, None]
        pointers, exists = block_pointers(outs, start, vocabulary, out_v, BLOCK, ALIGN)
        if BLOCK * ROWS < 1024:  # Threads may share elements of a small tile.
            tl.debug_barrier()
        tl.store(pointers, tl.minimum(tl.maximum(value, -bound), bound) * factor, (slot < count)[:, None] & exists)
    if DURATIONS > 0:
        WIDE: tl.constexpr = triton.next_power_of_2(DURATIONS)
        lengths = starts + vocabulary.to(tl.int64) * stride_v
        peak, log_total = normalisers(lengths, read, DURATIONS, stride_v, REAL, WIDE, 0)
        pointers, exists = block_pointers(lengths, 0, DURATIONS, stride_v, WIDE, 0)
        spent = (
            tl.exp2(log2_softmax(tl.load(pointers, read[:, None] & exists, -INF), peak, log_total)) * in_all[:, None]
        )
        for k in tl.static_range(len(TABLE)):
            spent -= tl.where(
                read[:, None] & (tl.arange(0, WIDE) == TABLE[k][3])[None, :], occupancies[k][:, None], 0.0
            )
        pointers, exists = block_pointers(outs + vocabulary.to(tl.int64) * out_v, 0, DURATIONS, out_v, WIDE, 0)
        tl.debug_barrier()
        tl.store(pointers, spent * factor, (slot < count)[:, None] & exists)


MAX_LANES = 512
OCCUPANCY_ROWS = 32


def logprobs_tile(vocabulary: int) -> tuple[int, int, int]:
    """A program's nodes, its tokens at a time, and its warps. One warp reduces without barriers."""
    block = power_of_two(vocabulary, 32, 2048)
    return min(2048 // block, 16), block, 1


def gradient_tile(vocabulary: int, element_size: int) -> tuple[int, int, int]:
    if vocabulary > 1024:
        return (4, 1024, 4) if element_size == 2 else (1, 2048, 1)
    block = power_of_two(vocabulary, 32, 1024)
    return min((2048 if element_size == 2 else 1024) // block, 32), block, 1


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
    targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, state: TransducerState, config: TransducerConfig
) -> None:
    """Fill the state's sizes and scales. A bad utterance's scale is NaN."""
    batch, max_frames, nodes, _ = state.norms.shape
    width = targets.shape[1]
    sizes_kernel(
        batch, 4, targets, input_lengths, target_lengths, state.sizes, state.scales,
        max_frames, min(width, nodes - 1), width, config.vocabulary, config.blank, len(config.big_blanks),
        config.share(batch),
    )  # fmt: skip


def arc_logprobs(
    logits: Tensor, targets: Tensor, state: TransducerState, config: TransducerConfig, node_ids: Tensor | None = None
) -> None:
    """Fill a prepared state's norms, and its arcs with weights: all of them, or those of `node_ids`."""
    (batch, max_frames, nodes, _), vocabulary = logits.shape, config.vocabulary
    rows, block, warps = logprobs_tile(vocabulary if config.softmax else 0)
    logprobs_kernel(
        batch * max_frames * ceil_div(nodes, rows), warps, logits, targets, *state,
        state.sizes if node_ids is None else node_ids, *logits.stride(),
        *_sizes(logits, targets, state, config), config.sigma, config.delay_penalty,
        _table(config.steps), len(config.durations), config.softmax, node_ids is not None,
        row_alignment(vocabulary, logits), rows, block,
    )  # fmt: skip


def _recurse(state: TransducerState, config: TransducerConfig, best: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return the losses, the nodes' alpha (and beta), and the inverse totals."""
    steps, directions, max_frames = config.steps, 1 + config.needs_grad, state.norms.shape[1]
    sizes, scales, _, arcs = state
    batch, cells = arcs.shape[:2]
    lanes = power_of_two(cells * layout.SKEW, min(32, MAX_LANES), MAX_LANES)
    strips = cells * layout.SKEW > lanes
    nodes = arcs.new_empty((directions * batch, _area(arcs), 2))
    edges = arcs.new_empty((directions * batch, max_frames + 1, 2)) if strips else nodes
    totals, losses = arcs.new_empty((batch, 2)), scales.new_empty((batch,))
    chunk = 8 if len(steps) == 2 else 4 if len(steps) <= 9 else 1
    recursion_kernel(
        directions * batch, max(lanes // 32, 1), arcs, sizes, scales, nodes, edges, totals, losses,
        batch, max_frames, _area(arcs), 1 + config.fastemit, int(config.zero_infinity),
        *_queues(steps), lanes, chunk, strips, best,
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
    config: TransducerConfig, node_ids: Tensor | None = None,
) -> None:  # fmt: skip
    """Write the gradient into `result`, which may be the logits."""
    (batch, max_frames, nodes, _), vocabulary = logits.shape, config.vocabulary
    rows, block, warps = gradient_tile(vocabulary, logits.element_size())
    gradient_kernel(
        batch * max_frames * ceil_div(nodes, rows), warps, logits, result, grad_output, targets, *state,
        state.sizes if node_ids is None else node_ids,
        *logits.stride(), *result.stride(), grad_output.stride(0), *_sizes(logits, targets, state, config),
        config.fastemit, config.clamp, negligible_occupancy(logits),
        _table(config.steps), len(config.durations), config.softmax, node_ids is not None,
        row_alignment(vocabulary, logits, result), rows, block,
    )  # fmt: skip
