"""A joiner's hidden rows for a list of nodes, and their gradient summed back to the frames and the positions.

The encoder's and the predictor's outputs are contiguous, with a width that is a multiple of `HIDDEN_MULTIPLE`.
"""

import triton
import triton.language as tl
from torch import Tensor

from pathsum.kernels.common.gpu.launch import Kernel, ceil_div
from pathsum.kernels.common.gpu.rows import LOG2_E, block_pointers, real
from pathsum.kernels.joiner import layout
from pathsum.kernels.joiner.layout import JoinerConfig

TANH, RELU, SIGMOID, DROPOUT_BITS = map(tl.constexpr, (layout.TANH, layout.RELU, layout.SIGMOID, layout.DROPOUT_BITS))
SUMMING_PROGRAMS = 4096


@triton.jit
def _tile(table: tl.tensor, rows: tl.tensor, width: tl.tensor, first: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    ALIGN: tl.constexpr = 128 // table.dtype.element_ty.primitive_bitwidth
    return block_pointers(table + rows.to(tl.int64) * width, first, width, 1, BLOCK, ALIGN)[0]


@triton.jit
def _activation(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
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
    count: tl.int32, max_frames: tl.int32, nodes: tl.int32, width: tl.int32, threshold: tl.int32, scale: tl.float64,
    ACTIVATION: tl.constexpr, DROPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns ROWS rows. Its inputs are small and stay in the cache, so it runs at the speed of its stores."""
    REAL: tl.constexpr = tl.float64 if hidden.dtype.element_ty == tl.float64 else tl.float32
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    node = tl.load(node_ids + row, row < count, -1)
    frame = tl.maximum(node, 0) // nodes
    position = frame // max_frames * nodes + tl.maximum(node, 0) % nodes
    for first in range(0, width, BLOCK):
        x = tl.load(_tile(encoder, frame, width, first, BLOCK)).to(REAL)
        value, _ = _activation(x + tl.load(_tile(predictor, position, width, first, BLOCK)).to(REAL), ACTIVATION)
        if DROPS:
            value *= tl.where(_is_kept(seed, node, first, threshold, BLOCK), real(scale, REAL), 0.0)
        tl.store(
            _tile(hidden, row, width, first, BLOCK), tl.where(node[:, None] >= 0, value, 0.0), row[:, None] < count
        )


@triton.jit
def _frames_of(
    node_ids: tl.tensor, offsets: tl.tensor, start: tl.tensor, count: tl.tensor, total: tl.tensor, nodes: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The range of the B·T frames that a chunk's nodes lie in."""
    count = tl.minimum(count, tl.load(offsets + total) - start)
    return tl.load(node_ids, count > 0, 0) // nodes, (tl.load(node_ids + count - 1, count > 0, -1) + nodes) // nodes


@triton.jit
def _add_to(sums: tl.tensor, tile: tl.tensor, BLOCK: tl.constexpr) -> None:
    pointers = sums + tl.arange(0, BLOCK)
    before = tl.load(pointers)
    total = tl.sum(tile, 0)
    tl.debug_barrier()  # Threads may share an element.
    tl.store(pointers, before + total)


@Kernel
def frame_sums_kernel(
    encoder: tl.tensor, predictor: tl.tensor, node_ids: tl.tensor, seed: tl.tensor, gradient: tl.tensor,
    offsets: tl.tensor, sums: tl.tensor, start: tl.int32, total: tl.int32,
    count: tl.int32, max_frames: tl.int32, nodes: tl.int32, width: tl.int32, threshold: tl.int32, scale: tl.float64,
    ACTIVATION: tl.constexpr, DROPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Take the gradient back through the activation in place. One program sums BLOCK columns of a frame's rows."""
    REAL: tl.constexpr = sums.dtype.element_ty
    lowest, end = _frames_of(node_ids, offsets, start, count, total, nodes)
    blocks = width // BLOCK
    for item in range(tl.program_id(0), (end - lowest) * blocks, tl.num_programs(0)):
        frame, first = lowest + item // blocks, item % blocks * BLOCK
        last = tl.minimum(tl.load(offsets + (frame + 1) * nodes) - start, count)
        x = tl.load(_tile(encoder, frame + tl.zeros([ROWS], tl.int32), width, first, BLOCK)).to(REAL)
        tile = tl.zeros([ROWS, BLOCK], REAL)
        for at in range(tl.maximum(tl.load(offsets + frame * nodes) - start, 0), last, ROWS):
            row = at + tl.arange(0, ROWS)
            node, live = tl.load(node_ids + row, row < last, frame * nodes), row[:, None] < last
            position = node + (frame // max_frames - frame) * nodes
            _, slope = _activation(x + tl.load(_tile(predictor, position, width, first, BLOCK)).to(REAL), ACTIVATION)
            if DROPS:
                slope *= tl.where(_is_kept(seed, node, first, threshold, BLOCK), real(scale, REAL), 0.0)
            pointers = _tile(gradient, row, width, first, BLOCK)
            value = tl.where(live, tl.load(pointers, live, 0.0).to(REAL) * slope, 0.0)
            tl.store(pointers, value, live)
            tile += value
        _add_to(sums + frame.to(tl.int64) * width + first, tile, BLOCK)


@Kernel
def position_sums_kernel(
    node_ids: tl.tensor, gradient: tl.tensor, offsets: tl.tensor, sums: tl.tensor, start: tl.int32, total: tl.int32,
    count: tl.int32, max_frames: tl.int32, nodes: tl.int32, width: tl.int32, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program sums BLOCK columns of a position's rows, frame by frame: no atomics, so the same bits."""
    lowest, end = _frames_of(node_ids, offsets, start, count, total, nodes)
    blocks, first_position = width // BLOCK, lowest // max_frames * nodes
    for item in range(
        tl.program_id(0), (tl.cdiv(end, max_frames) * nodes - first_position) * blocks, tl.num_programs(0)
    ):
        position, first = first_position + item // blocks, item % blocks * BLOCK
        own = position // nodes * max_frames
        tile, last = tl.zeros([ROWS, BLOCK], sums.dtype.element_ty), tl.minimum(end, own + max_frames)
        for at in range(tl.maximum(lowest, own), last, ROWS):
            frame = at + tl.arange(0, ROWS)
            offset = offsets + frame * nodes + position % nodes
            row = tl.load(offset, frame < last, 0) - start
            live = (tl.load(offset + 1, frame < last, 0) - start > row) & (row >= 0) & (row < count)
            tile += tl.load(_tile(gradient, row, width, first, BLOCK), live[:, None], 0.0).to(tile.dtype)
        _add_to(sums + position.to(tl.int64) * width + first, tile, BLOCK)


def _sizes(encoder: Tensor, predictor: Tensor, node_ids: Tensor) -> tuple[int, int, int, int]:
    return len(node_ids), encoder.shape[1], predictor.shape[1], predictor.shape[2]


def _block(width: int, most: int) -> int:
    return min(width & -width, most)


def hidden_rows(
    encoder: Tensor, predictor: Tensor, node_ids: Tensor, seed: Tensor, config: JoinerConfig, hidden: Tensor
) -> None:
    """Fill a row of `hidden` for each of `node_ids`, with zeros for −1."""
    block = _block(hidden.shape[1], 256)
    hidden_kernel(
        ceil_div(len(node_ids), 4096 // block), 4, encoder, predictor, node_ids, seed, hidden,
        *_sizes(encoder, predictor, node_ids), *config.dropout_terms, config.activation, config.dropout > 0,
        4096 // block, block,
    )  # fmt: skip


def add_gradients(
    encoder: Tensor, predictor: Tensor, node_ids: Tensor, seed: Tensor, config: JoinerConfig, gradient: Tensor,
    offsets: Tensor, start: int, encoder_sums: Tensor, predictor_sums: Tensor,
) -> None:  # fmt: skip
    """Add the hidden rows' gradient, which this destroys, to the sums.

    The chunk begins at row `start` of a rising list, and `offsets` says how many of that list lie before each node.
    """
    sizes, total, block = _sizes(encoder, predictor, node_ids), len(offsets) - 1, _block(gradient.shape[1], 128)
    programs = min(SUMMING_PROGRAMS, len(node_ids))
    frame_sums_kernel(
        programs, 2, encoder, predictor, node_ids, seed, gradient, offsets, encoder_sums, start, total,
        *sizes, *config.dropout_terms, config.activation, config.dropout > 0, 1024 // block, block,
    )  # fmt: skip
    position_sums_kernel(
        programs, 4, node_ids, gradient, offsets, predictor_sums, start, total, *sizes, 4096 // block, block
    )
