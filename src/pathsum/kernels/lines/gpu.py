"""The tiles of `layout.py` on the GPU. A program keeps a tile's states in registers for all its frames."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pathsum.kernels.common.gpu.launch import Kernel, ceil_div
from pathsum.kernels.common.gpu.rows import INF
from pathsum.kernels.lines import layout
from pathsum.kernels.lines.layout import Block, Trellis

TILE_FRAMES = 256
TILE_LANES = 256
WARPS = 4
WINDOW = 32, 16
"""So many tiles above and to the left of the cursor are replayed at once. The path needs only a few of them."""
BORDER_BYTES = 2 << 30

TOKEN = tl.constexpr(layout.TOKEN)
MAY_SKIP = tl.constexpr(layout.MAY_SKIP)
KIND = tl.constexpr(layout.KIND)
JUMP = tl.constexpr(layout.JUMP)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """No score is NaN, and a maximum of float64 that minds NaN takes several instructions."""
    return tl.where(a > b, a, b)


@triton.jit
def _load_frame(
    picks: tl.tensor, fills: tl.tensor, edge: tl.tensor, t: tl.tensor, end: tl.tensor,
    frames: tl.tensor, vocabulary: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The labels' scores, the blanks' scores and the edge. `edge` points at where frame 0 would be."""
    t = tl.minimum(t, end - 1).to(tl.int64)
    scores = tl.load(picks + tl.minimum(t, frames - 1) * vocabulary)
    return scores, tl.load(fills + 3 * t), tl.load(edge + 2 * t), tl.load(edge + 2 * t + 1)


@triton.jit
def _run_tile(
    scores: tl.tensor, fillers: tl.tensor, lanes: tl.tensor, entering: tl.tensor, edge: tl.tensor, out: tl.tensor,
    frames: tl.tensor, vocabulary: tl.tensor, pitch: tl.tensor, start: tl.tensor, end: tl.tensor, span: tl.tensor,
    LANES: tl.constexpr, RECORD: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Advance a strip, whose part of the table is at `lanes`. Loads run two frames ahead.

    Without RECORD `out` takes the edge, and may be `edge` itself. With it, `out` has `span` bytes for each lane:
    two bits for how far back the blank came from, or 3 for a skip, and two for the label.
    """
    lane = tl.arange(0, LANES)
    picks, fills = scores + tl.load(lanes + pitch * TOKEN + lane), fillers + tl.load(lanes + pitch * KIND + lane)
    may_skip, is_gap = tl.load(lanes + pitch * MAY_SKIP + lane) > 0, tl.load(lanes + pitch * JUMP + lane) >= 0
    blank, label = tl.load(entering + lane), tl.load(entering + LANES + lane)
    edge -= 2 * start.to(tl.int64)
    now = _load_frame(picks, fills, edge, start, end, frames, vocabulary)
    soon = _load_frame(picks, fills, edge, start + 1, end, frames, vocabulary)
    for i in range(end - start):
        label_scores, blank_scores, boundary, best_gap = now
        now = soon
        soon = _load_frame(picks, fills, edge, start + i + 2, end, frames, vocabulary)
        old_label = label
        before = tl.where(lane == 0, boundary, tl.gather(label, tl.maximum(lane - 1, 0), 0))
        leaves = before >= blank
        best = tl.where(leaves & may_skip, before, blank)
        enters = best >= label
        blank = tl.where(leaves, before, blank) + blank_scores
        label = tl.where(enters, best, label) + label_scores.to(tl.float64)
        best_gaps = _larger(tl.associative_scan(tl.where(is_gap, blank, -INF), 0, _larger), best_gap)
        jumps = is_gap & (best_gaps > blank)
        blank = tl.where(jumps, best_gaps, blank)
        if RECORD:
            backptrs = tl.where(jumps, 3, leaves.to(tl.int32)) | tl.where(enters, tl.where(leaves & may_skip, 8, 4), 0)
            tl.store(out + lane * span + i, backptrs.to(tl.int8))
        else:
            tl.store(out + 2 * i + lane * 0, old_label, lane == LANES - 1)
            tl.store(out + 2 * i + 1 + lane * 0, best_gaps, lane == LANES - 1)
    return blank, label


@Kernel
def sweep_kernel(
    scores: tl.tensor, fillers: tl.tensor, lanes: tl.tensor, rows: tl.tensor, edges: tl.tensor,
    frames: tl.int32, vocabulary: tl.int32, pitch: tl.int64, start: tl.int32, end: tl.int32, first: tl.int32,
    strips: tl.int64, span: tl.int32, down: tl.int32, across: tl.int32, diagonal: tl.int32, lowest: tl.int32,
    LANES: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns one tile of an anti-diagonal, and stores its borders."""
    strip = lowest + tl.program_id(0)
    level, height = diagonal - strip, (end - start).to(tl.int64)
    top = start + level * span
    rows += strip * 2 * LANES
    edges += 2 * (level * span).to(tl.int64)
    blank, label = _run_tile(
        scores, fillers, lanes + first + strip * LANES, rows + tl.cdiv(level, down) * strips * 2 * LANES,
        edges + tl.cdiv(strip, across) * height * 2, edges + (strip // across + 1) * height * 2,
        frames, vocabulary, pitch, top, tl.minimum(top + span, end), span, LANES, False,
    )  # fmt: skip
    leaving = rows + (level // down + 1) * strips * 2 * LANES + tl.arange(0, LANES)
    tl.store(leaving, blank)
    tl.store(leaving + LANES, label)


@Kernel
def replay_kernel(
    scores: tl.tensor, fillers: tl.tensor, lanes: tl.tensor, rows: tl.tensor, edges: tl.tensor,
    backptrs: tl.tensor, cursor: tl.tensor,
    frames: tl.int32, vocabulary: tl.int32, pitch: tl.int64, start: tl.int32, end: tl.int32, first: tl.int32,
    strips: tl.int64, span: tl.int32, across: tl.int32, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """A program records the backpointers of one tile of the window, which ends with the cursor's."""
    t, tile, height = tl.load(cursor), tl.program_id(0), (end - start).to(tl.int64)
    level, strip = (t - start) // span - tile // across, (tl.load(cursor + 1) // 2 - first) // LANES - tile % across
    if (level >= 0) & (strip >= 0):
        top = start + level * span
        _run_tile(
            scores, fillers, lanes + first + strip * LANES, rows + (level * strips + strip) * 2 * LANES,
            edges + (strip * height + level * span) * 2, backptrs + tile * LANES * span, frames, vocabulary, pitch,
            top, tl.minimum(top + span, t + 1), span, LANES, True,
        )  # fmt: skip


@Kernel
def backtrace_kernel(
    jumps: tl.tensor, backptrs: tl.tensor, cursor: tl.tensor, states: tl.tensor,
    start: tl.int32, first: tl.int32, span: tl.int32, down: tl.int32, across: tl.int32, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """One program follows the path from the cursor, until it leaves the window."""
    t, state = tl.load(cursor), tl.load(cursor + 1)
    last_level, last_strip = (t - start) // span, (state // 2 - first) // LANES
    earliest = start + tl.maximum(last_level + 1 - down, 0) * span
    lowest = first + tl.maximum(last_strip + 1 - across, 0) * LANES
    while (t >= earliest) & (state >= 2 * lowest):
        level, strip = (t - start) // span, (state // 2 - first) // LANES
        top, left = start + level * span, first + strip * LANES
        tile = backptrs + ((last_level - level) * across + last_strip - strip) * LANES * span
        while (t >= top) & (state >= 2 * left):
            back = (tl.load(tile + ((state >> 1) - left) * span + (t - top)).to(tl.int32) >> 2 * (state & 1)) & 3
            if back == 3:
                state = 2 * tl.load(jumps + (state >> 1))
            else:
                tl.store(states + t, state)
                t -= 1
                state = tl.maximum(state - back, 0)
    tl.store(cursor, t)
    tl.store(cursor + 1, state)


def _sizes(trellis: Trellis, block: Block) -> tuple[int, ...]:
    return (*trellis.scores.shape, trellis.lanes.shape[1], *block[:3], block.rows.shape[1], TILE_FRAMES)


def sweep(trellis: Trellis, block: Block) -> None:
    """Fill a block's borders."""
    arguments = (*trellis, block.rows, block.edges, *_sizes(trellis, block), block.down, block.across)
    for diagonal, lowest, count in block.diagonals(TILE_FRAMES):
        sweep_kernel(count, WARPS, *arguments, diagonal, lowest, TILE_LANES)


def backtrace(trellis: Trellis, block: Block, cursor: Tensor, states: Tensor) -> None:
    """Write some more states of the path through a block that has every border, and move the cursor."""
    down, across = map(min, WINDOW, (ceil_div(block.end - block.start, TILE_FRAMES), block.rows.shape[1]))
    backptrs = cursor.new_empty(down * across * TILE_FRAMES * TILE_LANES, dtype=torch.int8)
    borders, sizes = (block.rows, block.edges), _sizes(trellis, block)
    replay_kernel(down * across, WARPS, *trellis, *borders, backptrs, cursor, *sizes, across, TILE_LANES)
    backtrace_kernel(
        1, 1, trellis.lanes[layout.JUMP], backptrs, cursor, states, block.start, block.first, TILE_FRAMES, down, across,
        TILE_LANES,
    )  # fmt: skip
