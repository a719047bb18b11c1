"""A joiner's hidden rows for a list of nodes, and their gradient summed back to the frames and the positions."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from pathsum.kernels.common.gpu.launch import Kernel, ceil_div
from pathsum.kernels.common.gpu.rows import LOG2_E, block_pointers, real
from pathsum.kernels.joiner import layout
from pathsum.kernels.joiner.gpu_nodes import live_nodes, needed_nodes, nodes_among
from pathsum.kernels.joiner.gpu_product import arc_logprobs, logit_gradient
from pathsum.kernels.joiner.layout import Chunk, Joiner, JoinerConfig

__all__ = [
    "add_gradients",
    "arc_logprobs",
    "hidden_rows",
    "live_nodes",
    "logit_gradient",
    "needed_nodes",
    "nodes_among",
]

TANH, RELU, SIGMOID, DROPOUT_BITS = map(tl.constexpr, (layout.TANH, layout.RELU, layout.SIGMOID, layout.DROPOUT_BITS))
SCAN = tl.constexpr(256)
HIDDEN_TILE = 2048, 128, 4
"""A program's elements at a time, the most columns among them, and its warps."""
SUMS_TILE = 512, 128, 1
SUMMING_PROGRAMS = 32768


@triton.jit
def _tile(table: tl.tensor, rows: tl.tensor, width: tl.tensor, first: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    ALIGN: tl.constexpr = 128 // table.dtype.element_ty.primitive_bitwidth
    return block_pointers(table + rows.to(tl.int64) * width, first, width, 1, BLOCK, ALIGN)[0]


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The value and the slope."""
    if ACTIVATION == TANH:
        small = tl.exp2(tl.abs(x) * (LOG2_E * -2))
        inverse = 1 / (1 + small)
        return tl.where(x < 0, small - 1, 1 - small) * inverse, 4 * small * inverse * inverse
    elif ACTIVATION == SIGMOID:
        small = tl.exp2(tl.abs(x) * -LOG2_E)
        inverse = 1 / (1 + small)
        return tl.where(x < 0, small, 1.0) * inverse, small * inverse * inverse
    elif ACTIVATION == RELU:
        return tl.where(x <= 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0).to(x.dtype)
    else:
        return x, tl.full(x.shape, 1.0, x.dtype)


@triton.jit
def _hash(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x5BD1E995
    return x ^ (x >> 16)


@triton.jit
def _is_kept(
    seed: tl.tensor, node: tl.tensor, first: tl.tensor, threshold: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    keys = _hash(node.to(tl.uint32) ^ tl.load(seed).to(tl.uint32)) + tl.load(seed + 1).to(tl.uint32)
    hashes = _hash(keys[:, None] + (first + tl.arange(0, BLOCK)).to(tl.uint32)[None, :] * 0x61C88647)
    return (hashes >> (32 - DROPOUT_BITS)).to(tl.int32) >= threshold


@Kernel
def hidden_kernel(
    encoder: tl.tensor, predictor: tl.tensor, node_ids: tl.tensor, seed: tl.tensor, hidden: tl.tensor,
    fills: tl.int32, start: tl.int32, count: tl.int32, max_frames: tl.int32, nodes: tl.int32, width: tl.int32,
    threshold: tl.int32, scale: tl.float64,
    ACTIVATION: tl.constexpr, DROPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns ROWS rows. Its inputs are small and stay in the cache, so it runs at the speed of its stores."""
    REAL: tl.constexpr = tl.float64 if hidden.dtype.element_ty == tl.float64 else tl.float32
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    node = tl.load(node_ids + start + row, row < count, -1)
    frame = tl.maximum(node, 0) // nodes
    position = frame // max_frames * nodes + tl.maximum(node, 0) % nodes
    for first in range(0, tl.where((fills != 0) | (tl.max(node) >= 0), width, 0), BLOCK):
        x = tl.load(_tile(encoder, frame, width, first, BLOCK)).to(REAL)
        value, _ = activate(x + tl.load(_tile(predictor, position, width, first, BLOCK)).to(REAL), ACTIVATION)
        if DROPS:
            value *= tl.where(_is_kept(seed, node, first, threshold, BLOCK), real(scale, REAL), 0.0)
        tl.store(
            _tile(hidden, row, width, first, BLOCK), tl.where(node[:, None] >= 0, value, 0.0), row[:, None] < count
        )


@triton.jit
def _rows_of(
    spans: tl.tensor, frame: tl.tensor, u: tl.tensor, wanted: tl.tensor, start: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The nodes' rows in the chunk, and which of them it holds."""
    own = spans + frame.to(tl.int64) * 3
    first, end = tl.load(own, wanted, 0), tl.load(own + 1, wanted, 0)
    row = tl.load(own + 2, wanted, 0) - start + (u - first)
    return row, (u >= first) & (u < end) & (row >= 0) & (row < count)


@triton.jit
def _frames_with(
    spans: tl.tensor, u: tl.tensor, lowest: tl.tensor, end: tl.tensor, start: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Narrow a range of frames to those whose node at position `u` is in the chunk."""
    least, most = tl.zeros([SCAN], tl.int32) + end, tl.zeros([SCAN], tl.int32)
    for at in range(lowest, end, SCAN):
        frame = at + tl.arange(0, SCAN)
        _, is_held = _rows_of(spans, frame, u, frame < end, start, count)
        least, most = tl.minimum(least, tl.where(is_held, frame, end)), tl.where(is_held, frame + 1, most)
    return tl.min(least), tl.max(most)


@triton.jit
def _sum_line(
    own: tl.tensor, others: tl.tensor, seed: tl.tensor, gradient: tl.tensor, spans: tl.tensor, sums: tl.tensor,
    line: tl.tensor, lowest: tl.tensor, end: tl.tensor, first: tl.tensor, adds: tl.tensor, start: tl.tensor,
    count: tl.tensor, max_frames: tl.tensor, nodes: tl.tensor, width: tl.tensor, threshold: tl.tensor, scale: tl.tensor,
    IS_FRAME: tl.constexpr, ACTIVATION: tl.constexpr, DROPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Take BLOCK columns back through the activation, and sum them over a frame's positions or a position's frames."""
    REAL: tl.constexpr = tl.float64 if gradient.dtype.element_ty == tl.float64 else tl.float32
    lines = line + tl.zeros([ROWS], tl.int32)
    x, tile = tl.load(_tile(own, lines, width, first, BLOCK)).to(REAL), tl.zeros([ROWS, BLOCK], REAL)
    for at in range(lowest, end, ROWS):
        along = at + tl.arange(0, ROWS)
        if IS_FRAME:
            frame, u, other = lines, along, line // max_frames * nodes + along
        else:
            frame, u, other = along, lines % nodes, along
        row, is_held = _rows_of(spans, frame, u, along < end, start, count)
        value = tl.load(_tile(gradient, row, width, first, BLOCK), is_held[:, None], 0.0)
        y = tl.load(_tile(others, other, width, first, BLOCK), along[:, None] < end, 0.0)
        _, slope = activate(x + y.to(REAL), ACTIVATION)
        if DROPS:
            slope *= tl.where(_is_kept(seed, frame * nodes + u, first, threshold, BLOCK), real(scale, REAL), 0.0)
        tile += tl.where(is_held[:, None], value.to(REAL) * slope, 0.0)
    pointers = sums + line.to(tl.int64) * width + first + tl.arange(0, BLOCK)
    total = tl.load(pointers, adds != 0, 0.0).to(REAL) + tl.sum(tile, 0)
    tl.debug_barrier()  # Threads may share an element.
    tl.store(pointers, total)


@Kernel
def sums_kernel(
    encoder: tl.tensor, predictor: tl.tensor, node_ids: tl.tensor, seed: tl.tensor, gradient: tl.tensor,
    listed: tl.tensor, spans: tl.tensor, encoder_sums: tl.tensor, predictor_sums: tl.tensor,
    batch: tl.int32, adds: tl.int32, start: tl.int32, count: tl.int32, max_frames: tl.int32, nodes: tl.int32,
    width: tl.int32, threshold: tl.int32, scale: tl.float64,
    ACTIVATION: tl.constexpr, DROPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program sums BLOCK columns of one position, or of one frame, in order: no atomics, so the same bits.

    If it adds to the sums, only the chunk's frames and their utterances' positions are visited.
    """
    lowest, end = batch * 0, batch * max_frames
    if adds != 0:
        held = tl.minimum(count, tl.load(listed) - start)
        lowest = tl.load(node_ids + start, held > 0, 0) // nodes
        end = (tl.load(node_ids + start + held - 1, held > 0, -1) + nodes) // nodes
    first_position, blocks = lowest // max_frames * nodes, width // BLOCK
    positions = tl.cdiv(end, max_frames) * nodes - first_position
    for item in range(tl.program_id(0), (positions + end - lowest) * blocks, tl.num_programs(0)):
        line, first = item // blocks, item % blocks * BLOCK
        if line < positions:
            position = first_position + line
            own = position // nodes * max_frames
            least, most = _frames_with(spans, position % nodes, own, own + max_frames, start, count)
            _sum_line(
                predictor, encoder, seed, gradient, spans, predictor_sums, position, least, most, first, adds, start,
                count, max_frames, nodes, width, threshold, scale, False, ACTIVATION, DROPS, ROWS, BLOCK,
            )  # fmt: skip
        else:
            frame = lowest + line - positions
            span = spans + frame.to(tl.int64) * 3
            _sum_line(
                encoder, predictor, seed, gradient, spans, encoder_sums, frame, tl.load(span), tl.load(span + 1), first,
                adds, start, count, max_frames, nodes, width, threshold, scale, True, ACTIVATION, DROPS, ROWS, BLOCK,
            )  # fmt: skip


def _sizes(joiner: Joiner, chunk: Chunk, config: JoinerConfig, elements: int, columns: int) -> tuple[Any, ...]:
    """What both kernels' arguments end with."""
    (count, width), max_frames, nodes = chunk.hidden.shape, joiner.encoder.shape[1], joiner.predictor.shape[1]
    block = min(width & -width, columns)
    constants = config.activation, config.dropout > 0, elements // block, block
    return chunk.start, count, max_frames, nodes, width, *config.dropout_terms, *constants


def hidden_rows(joiner: Joiner, chunk: Chunk, seed: Tensor, config: JoinerConfig, fills: bool) -> None:
    """Write the chunk's hidden rows. With `fills`, those of no node are zeros; otherwise they hold anything."""
    elements, columns, warps = HIDDEN_TILE
    sizes = _sizes(joiner, chunk, config, elements, columns)
    hidden_kernel(
        ceil_div(sizes[1], sizes[-2]), warps, joiner.encoder, joiner.predictor, chunk.nodes.node_ids, seed,
        chunk.hidden, int(fills), *sizes,
    )  # fmt: skip


def add_gradients(
    joiner: Joiner, chunk: Chunk, seed: Tensor, config: JoinerConfig, encoder_sums: Tensor, predictor_sums: Tensor,
    adds: bool,
) -> None:  # fmt: skip
    """Sum the gradient that has replaced the chunk's hidden rows. Unless it `adds`, it overwrites the sums."""
    (elements, columns, warps), (batch, max_frames, width) = SUMS_TILE, joiner.encoder.shape
    sizes, (node_ids, count, spans) = _sizes(joiner, chunk, config, elements, columns), chunk.nodes
    items = batch * (max_frames + joiner.predictor.shape[1]) * (width // sizes[-1])
    sums_kernel(
        min(items, SUMMING_PROGRAMS), warps, joiner.encoder, joiner.predictor, node_ids, seed, chunk.hidden,
        count, spans, encoder_sums, predictor_sums, batch, int(adds), *sizes,
    )  # fmt: skip
