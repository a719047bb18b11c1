"""A joiner's product in half precision, with the loss's first and last stage as its epilogue.

Logits exist only as a tile of float32 registers. Two programs fit a multiprocessor, so one's epilogue overlaps the
other's product. Neighbouring programs share their hidden rows, which therefore come from the cache.

A row of the state's norms holds the base-2 log-sums of the tokens and of the durations. TABLE is a tuple of steps:
(frames, labels, below_blank, duration).
"""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pathsum.kernels.common.gpu.launch import Kernel, ceil_div
from pathsum.kernels.common.gpu.rows import INF, LOG2_E, real
from pathsum.kernels.common.gpu.scaled import ZERO
from pathsum.kernels.joiner import layout
from pathsum.kernels.joiner.layout import Chunk, Joiner
from pathsum.kernels.transducer.gpu_recursion import SKEW, arcs_of, offset_of
from pathsum.kernels.transducer.layout import Step, TransducerConfig, TransducerState

TILE, DEPTH, ALIGN = map(tl.constexpr, (layout.TILE, layout.HIDDEN_MULTIPLE, layout.COLUMN_MULTIPLE))
ARC_ROWS, ARC_TILES = tl.constexpr(128), tl.constexpr(16)
LABELS, BELOW_BLANK, DURATION = map(tl.constexpr, (1, 2, 3))
"""A step's fields."""


@triton.jit
def _logits(
    hidden: tl.tensor, weight: tl.tensor, bias: tl.tensor, has_bias: tl.tensor, first_row: tl.tensor, first: tl.tensor,
    count: tl.tensor, columns: tl.tensor, width: tl.tensor, depth: tl.tensor, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Rows and columns past the end repeat the last, so no load needs a mask. Those columns get a bias of −inf."""
    lane, k = tl.arange(0, TILE), tl.arange(0, DEPTH)
    left = tl.minimum(lane, count - 1 - first_row)[:, None] * width + k[None, :]
    right = tl.minimum(lane, columns - 1 - first)[None, :] * width + k[:, None]
    hidden, weight = hidden + first_row.to(tl.int64) * width, weight + first.to(tl.int64) * width
    exists = first + lane < columns
    offset = tl.where(exists, tl.load(bias + first + lane, exists & (has_bias != 0), 0.0).to(tl.float32), -INF)
    total = tl.broadcast_to(offset[None, :], [TILE, TILE])
    for at in tl.range(0, depth, DEPTH, num_stages=STAGES):
        rows, tokens = tl.multiple_of(hidden + at + left, [16, 16]), tl.multiple_of(weight + at + right, [16, 16])
        total = tl.dot(tl.load(rows), tl.load(tokens), total)
    return total


@triton.jit
def _locate(node: tl.tensor, max_frames: tl.tensor, nodes: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    frame = tl.maximum(node, 0) // nodes
    return (frame // max_frames).to(tl.int64), frame % max_frames, tl.maximum(node, 0) - frame * nodes


@triton.jit
def _shift(peak: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(peak) == INF, 0.0, peak)


@Kernel
def scores_kernel(
    hidden: tl.tensor, weight: tl.tensor, bias: tl.tensor, node_ids: tl.tensor, targets: tl.tensor, scores: tl.tensor,
    has_bias: tl.int32, width: tl.int32, start: tl.int32, count: tl.int32,
    max_frames: tl.int32, nodes: tl.int32, max_labels: tl.int32, vocabulary: tl.int32, blank: tl.int32,
    BLANKS: tl.constexpr, DURATIONS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns TILE nodes by TILE columns, and leaves a few numbers in base 2 for each node.

    `scores` has a row for the label's logit, each blank's and each duration's, and then for each tile's log-sum.
    """
    columns, lane = vocabulary + DURATIONS, tl.arange(0, TILE)
    first_row, tile = tl.program_id(0) // tl.cdiv(columns, TILE) * TILE, tl.program_id(0) % tl.cdiv(columns, TILE)
    first, row = tile * TILE, first_row + lane
    node = tl.load(node_ids + start + row, row < count, -1)
    if tl.max(node) >= 0:
        b, _, u = _locate(node, max_frames, nodes)
        token = tl.load(targets + b * max_labels + u, u < max_labels, -1)
        x = _logits(hidden, weight, bias, has_bias, first_row, first, count, columns, width, width, STAGES)
        own = token.to(tl.int32) - first
        label = tl.sum(tl.where(lane[None, :] == own[:, None], x, 0.0), 1)
        tl.store(scores + row, label * LOG2_E, (row < count) & (own >= 0) & (own < TILE))
        for k in tl.static_range(BLANKS + DURATIONS):
            special = (blank - k if k < BLANKS else vocabulary + k - BLANKS) - first
            if (special >= 0) & (special < TILE):
                picked = tl.sum(tl.where(lane[None, :] == special, x, 0.0), 1)
                tl.store(scores + (1 + k) * count + row, picked * LOG2_E, row < count)
        if DURATIONS > 0:
            x = tl.where(lane[None, :] < vocabulary - first, x, -INF)
        shift = _shift(tl.max(x, 1) * LOG2_E)
        log_sum = shift + tl.log2(tl.sum(tl.exp2(x * LOG2_E - shift[:, None]), 1))
        tl.store(scores + (1 + BLANKS + DURATIONS + tile) * count + row, log_sum, row < count)


@triton.jit
def _log2_sum(scores: tl.tensor, live: tl.tensor, terms: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Over so many rows of `scores`. It is 0 if all are −inf, and NaN if any is NaN or +inf."""
    peak, total = tl.full([ARC_ROWS], -INF, tl.float32), tl.zeros([ARC_ROWS], tl.float32)
    for at in range(0, terms, ARC_TILES):
        term = at + tl.arange(0, ARC_TILES)[None, :]
        x = tl.load(scores[:, None] + term * count, live[:, None] & (term < terms), -INF)
        higher = tl.maximum(peak, tl.max(x, 1))
        total = total * tl.exp2(peak - _shift(higher)) + tl.sum(tl.exp2(x - _shift(higher)[:, None]), 1)
        peak = higher
    return tl.where(total < INF, _shift(peak) + tl.log2(tl.where(total == 0, 1.0, total)), float("nan"))


@Kernel
def arcs_kernel(
    scores: tl.tensor, node_ids: tl.tensor, sizes: tl.tensor, scales: tl.tensor, norms: tl.tensor, arcs: tl.tensor,
    start: tl.int32, count: tl.int32, max_frames: tl.int32, nodes: tl.int32, tiles: tl.int32,
    sigma: tl.float64, delay_penalty: tl.float64, TABLE: tl.constexpr, BLANKS: tl.constexpr, DURATIONS: tl.constexpr,
) -> None:  # fmt: skip
    """A program turns the scores of ARC_ROWS nodes into their norms, and their arcs' weights in base 2."""
    row = tl.program_id(0) * ARC_ROWS + tl.arange(0, ARC_ROWS)
    node = tl.load(node_ids + start + row, row < count, -1)
    live, own_scores = node >= 0, scores + row
    b, t, u = _locate(node, max_frames, nodes)
    frames, labels = tl.load(sizes + 2 * b), tl.load(sizes + 2 * b + 1)
    lengths = own_scores + (1 + BLANKS) * count
    norm = _log2_sum(lengths + DURATIONS * count, live, tiles, count)
    length_norm = _log2_sum(lengths, live, DURATIONS, count)
    tl.store(norms + 2 * node.to(tl.int64), norm, live)
    tl.store(norms + 2 * node.to(tl.int64) + 1, length_norm, live)

    is_valid = norm + length_norm < INF
    own_arcs = arcs_of(arcs, b, max_frames, nodes, len(TABLE)) + offset_of(t, u, max_frames, len(TABLE))
    delay = real(delay_penalty, tl.float32) * (frames - 1 - 2 * t).to(tl.float32) * (LOG2_E / 2)
    for k in tl.static_range(len(TABLE)):
        if TABLE[k][LABELS] == 1:
            exists = (u < labels) & (t + TABLE[k][0] < frames)
            weight = tl.load(own_scores, live & exists, 0.0) - norm + delay
        else:
            exists = t + TABLE[k][0] < frames + (u == labels).to(tl.int32)
            weight = tl.load(own_scores + (1 + TABLE[k][BELOW_BLANK]) * count, live, 0.0) - norm
        if DURATIONS > 0:
            weight += tl.load(lengths + TABLE[k][DURATION] * count, live, 0.0) - length_norm
        weight -= real(sigma, tl.float32) * LOG2_E
        is_valid &= (weight < INF) | ~exists
        tl.store(own_arcs + k * SKEW, tl.where(exists & (weight > ZERO), weight, ZERO), live)
    tl.store(scales + b, float("nan"), live & ~is_valid)


@triton.jit
def _summed(
    occupancies: "tuple[tl.tensor, ...]", TABLE: tl.constexpr, FIELD: tl.constexpr, VALUE: tl.constexpr
) -> tl.tensor:
    """Over the steps that have VALUE in FIELD."""
    total = tl.zeros([TILE], tl.float32)
    for k in tl.static_range(len(TABLE)):
        if TABLE[k][FIELD] == VALUE:
            total += occupancies[k]
    return total


@triton.jit
def _subtract(x: tl.tensor, column: tl.tensor, amount: tl.tensor) -> tl.tensor:
    """Each row's amount, in a column that may lie outside the tile."""
    return tl.where(tl.arange(0, TILE)[None, :] == column, x - amount[:, None], x)


@Kernel
def gradient_kernel(
    hidden: tl.tensor, weight: tl.tensor, bias: tl.tensor, node_ids: tl.tensor, targets: tl.tensor,
    grad_output: tl.tensor, scales: tl.tensor, norms: tl.tensor, arcs: tl.tensor,
    gradient: tl.tensor, bias_sums: tl.tensor,
    has_bias: tl.int32, width: tl.int32, start: tl.int32, count: tl.int32,
    max_frames: tl.int32, nodes: tl.int32, max_labels: tl.int32, vocabulary: tl.int32, blank: tl.int32,
    stride: tl.int32, grad_output_b: tl.int64, fastemit: tl.float64, clamp: tl.float64,
    TABLE: tl.constexpr, SOFTMAX: tl.constexpr, CLAMPS: tl.constexpr,
    BLANKS: tl.constexpr, DURATIONS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns TILE nodes by TILE columns: it makes their logits again, and stores only their gradient.

    It also adds the columns' sums to its own part of `bias_sums`, which the list's first chunk overwrites.
    """
    columns, lane, stride = vocabulary + DURATIONS, tl.arange(0, TILE), stride // ALIGN * ALIGN
    block, first = tl.program_id(0) // tl.cdiv(columns, TILE), tl.program_id(0) % tl.cdiv(columns, TILE) * TILE
    row, column = block * TILE + lane, first + lane
    node = tl.load(node_ids + start + row, row < count, -1)
    depth = tl.where(SOFTMAX & (tl.load(node_ids + start + block * TILE) >= 0), width, 0)
    # These loads are not used until after the product, which so hides their latency.
    live, sums = node >= 0, bias_sums + block.to(tl.int64) * columns + column
    b, t, u = _locate(node, max_frames, nodes)
    own_arcs = arcs_of(arcs, b, max_frames, nodes, len(TABLE)) + offset_of(t, u, max_frames, len(TABLE))
    own_norms = norms + 2 * node.to(tl.int64)
    scale, incoming = tl.load(scales + b, live, 0.0), tl.load(grad_output + b * grad_output_b, live, 0.0)
    token, norm = tl.load(targets + b * max_labels + u, u < max_labels, -1), tl.load(own_norms, live, INF)
    before = tl.load(sums, (column < columns) & (start > 0), 0.0)
    occupancies: "tuple[tl.tensor, ...]" = ()
    for k in tl.static_range(len(TABLE)):
        occupancies = occupancies + (tl.load(own_arcs + k * SKEW, live, 0.0),)
    x = _logits(hidden, weight, bias, has_bias, block * TILE, first, count, columns, width, depth, STAGES)

    factor = scale * incoming
    in_label, in_blanks = (
        _summed(occupancies, TABLE, LABELS, 1) * factor,
        _summed(occupancies, TABLE, LABELS, 0) * factor,
    )
    boosted = in_label * (1 + real(fastemit, tl.float32))
    if DURATIONS > 0 and first + TILE > vocabulary:
        is_length = (column >= vocabulary)[None, :]
        x = tl.exp2(x * LOG2_E - tl.where(is_length, tl.load(own_norms + 1, live, INF)[:, None], norm[:, None]))
        x *= tl.where(is_length, (in_label + in_blanks)[:, None], (boosted + in_blanks)[:, None])
        for j in tl.static_range(DURATIONS):
            x = _subtract(x, vocabulary + j - first, _summed(occupancies, TABLE, DURATION, j) * factor)
    elif SOFTMAX:
        x = tl.exp2(x * LOG2_E - norm[:, None]) * (boosted + in_blanks)[:, None]
    else:
        x = tl.zeros([TILE, TILE], tl.float32) * factor[:, None]
    x = _subtract(x, (token.to(tl.int32) - first)[:, None], boosted)
    if (blank >= first) & (blank - BLANKS < first + TILE):
        x = _subtract(x, blank - first, in_blanks if BLANKS == 1 else occupancies[0] * factor)
        for j in tl.static_range(1, BLANKS):
            x = _subtract(x, blank - j - first, _summed(occupancies, TABLE, BELOW_BLANK, j) * factor)
    if CLAMPS:
        bound = (real(clamp, tl.float32) * tl.abs(factor))[:, None]
        x = tl.where((column < vocabulary)[None, :], tl.minimum(tl.maximum(x, -bound), bound), x)
    pointers = tl.multiple_of(gradient + row.to(tl.int64)[:, None] * stride + column[None, :], [16, 16])
    tl.store(pointers, x, (row < count)[:, None] & (column < stride)[None, :])
    total = before + tl.sum(x, 0)
    tl.debug_barrier()  # Threads may share an element.
    tl.store(sums, total, column < columns)


@functools.cache
def _table(steps: tuple[Step, ...]) -> tuple[tuple[int, ...], ...]:
    return tuple(map(tuple, steps))


def _tiles(config: TransducerConfig) -> int:
    return ceil_div(config.vocabulary + len(config.durations), layout.TILE)


def _operands(joiner: Joiner, chunk: Chunk) -> tuple[Tensor, ...]:
    return chunk.hidden, joiner.weight, joiner.weight if joiner.bias is None else joiner.bias, chunk.nodes.node_ids


def _sizes(joiner: Joiner, chunk: Chunk, targets: Tensor, config: TransducerConfig) -> tuple[int, ...]:
    (count, width), lattice = chunk.hidden.shape, (joiner.encoder.shape[1], config.nodes, targets.shape[1])
    return int(joiner.bias is not None), width, chunk.start, count, *lattice, config.vocabulary, config.blank


def _constants(config: TransducerConfig) -> tuple[int, int, int]:
    """BLANKS, DURATIONS and STAGES. Three stages take 96 kB of shared memory, which AMD's GPUs lack."""
    return 1 + len(config.big_blanks), len(config.durations), 2 if torch.version.hip else 3


def arc_logprobs(
    joiner: Joiner, chunk: Chunk, targets: Tensor, state: TransducerState, config: TransducerConfig
) -> None:
    """Fill the norms of a chunk's nodes, and their arcs with weights."""
    count, tiles, (blanks, durations, stages) = chunk.hidden.shape[0], _tiles(config), _constants(config)
    scores = state.scales.new_empty((1 + blanks + durations + tiles, count))
    scores_kernel(
        ceil_div(count, layout.TILE) * tiles, 4, *_operands(joiner, chunk), targets, scores,
        *_sizes(joiner, chunk, targets, config), blanks, durations, stages,
    )  # fmt: skip
    arcs_kernel(
        ceil_div(count, ARC_ROWS.value), 4, scores, chunk.nodes.node_ids, *state,
        chunk.start, count, joiner.encoder.shape[1], config.nodes, tiles if config.softmax else 0,
        config.sigma, config.delay_penalty, _table(config.steps), blanks, durations,
    )  # fmt: skip


def logit_gradient(
    joiner: Joiner, chunk: Chunk, grad_output: Tensor, targets: Tensor, state: TransducerState,
    config: TransducerConfig, gradient: Tensor, bias_sums: Tensor | None,
) -> Tensor:  # fmt: skip
    """Write the gradient of a chunk's logits, with zeros in the columns that pad them.

    Return `bias_sums`, which is None for a list's first chunk. The bias's gradient is the sum of its rows.
    """
    blocks = ceil_div(chunk.hidden.shape[0], layout.TILE)
    if bias_sums is None:
        bias_sums = state.scales.new_empty((blocks, config.vocabulary + len(config.durations)))
    gradient_kernel(
        blocks * _tiles(config), 4, *_operands(joiner, chunk), targets, grad_output, *state[1:], gradient, bias_sums,
        *_sizes(joiner, chunk, targets, config), gradient.stride(0), grad_output.stride(0), config.fastemit,
        config.clamp, _table(config.steps), config.softmax, config.clamp < math.inf, *_constants(config),
    )  # fmt: skip
    return bias_sums
