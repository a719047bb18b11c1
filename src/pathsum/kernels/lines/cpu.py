"""The tiles of `layout.py` on the CPU. A tile's states stay in the first-level cache throughout."""

import numpy as np
from torch import Tensor

from pathsum.kernels.common.cpu.launch import Array, array, kernel, parallel_for, step
from pathsum.kernels.common.cpu.memory import gather, load, store
from pathsum.kernels.common.cpu.simd import WIDTH, maximum, movemask, shift_up, splat, to_float64, where
from pathsum.kernels.lines.layout import BLANK, JUMP, KIND, LINE_GAP, MAY_SKIP, TOKEN, WORD_GAP, Block, Trellis

TILE_FRAMES = 1024
TILE_LANES = 512
"""A multiple of the vectors' width."""
BORDER_BYTES = 32 << 20


@step
def _run_tile(
    scores: Array, fillers: Array, lanes: Array, start: int, end: int, first: int, last: int,
    entering: Array, row: Array, edge: Array, leaving: Array, gaps: Array, backptrs: Array, record: bool,
) -> None:  # fmt: skip
    """Advance `row` from `entering`. With `record`, each frame and vector gets three masks: blanks entered, labels
    entered and gaps skipped into. Without it, `leaving` gets the edge."""
    width, count = row.shape[1], 0
    for u in range(width):
        row[0, u], row[1, u], gaps[count] = entering[0, u], entering[1, u], u
        count += first + u < last and lanes[JUMP, first + u] >= 0
    pitch = lanes.shape[1]
    tokens, may_skip, kinds = TOKEN * pitch + first, MAY_SKIP * pitch + first, KIND * pitch + first
    for t in range(start, end):
        i, at = t - start, min(t, len(scores) - 1) * scores.shape[1]
        previous, best_gap = splat(edge[i, 0], row), edge[i, 1]
        plain, word_gap, line_gap = splat(fillers[t, BLANK], row), fillers[t, WORD_GAP], fillers[t, LINE_GAP]
        if not record:
            leaving[i, 0] = row[1, width - 1]
        for u in range(0, last - first, WIDTH):
            blank, label, kind = load(row, u), load(row, width + u), load(lanes, kinds + u)
            before = shift_up(previous, label)
            either = maximum(before, blank)
            best = where(load(lanes, may_skip + u) > 0, either, blank)
            store(row, u, either + where(kind == LINE_GAP, line_gap, where(kind == WORD_GAP, word_gap, plain)))
            store(row, width + u, maximum(best, label) + to_float64(gather(scores, at, lanes, tokens + u)))
            if record:
                backptrs[i, u // WIDTH] = (
                    np.int64(movemask(before >= blank)) | np.int64(movemask(best >= label)) << WIDTH
                )
            previous = label
        for k in range(count):
            u = gaps[k]
            if record and best_gap > row[0, u]:
                backptrs[i, u // WIDTH] |= 1 << (2 * WIDTH + u % WIDTH)
            row[0, u] = best_gap = max(best_gap, row[0, u])
        if not record:
            leaving[i, 1] = best_gap


@kernel
def sweep_kernel(
    begin: int, stop: int, scores: Array, fillers: Array, lanes: Array, bounds: tuple[int, int, int, int, int, int],
    rows: Array, edges: Array, span: int, diagonal: int, lowest: int,
) -> None:  # fmt: skip
    """Run some tiles of an anti-diagonal, and store their borders."""
    (start, end, first, last, down, across), width = bounds, rows.shape[3]
    gaps, backptrs = np.empty(width + 1, np.int64), np.empty((0, 0), np.int64)
    for strip in range(lowest + begin, lowest + stop):
        level = diagonal - strip
        top, left = level * span, first + strip * width
        _run_tile(
            scores, fillers, lanes, start + top, min(start + top + span, end), left, min(left + width, last),
            rows[-(-level // down), strip], rows[level // down + 1, strip],
            edges[-(-strip // across), top:], edges[strip // across + 1, top:], gaps, backptrs, False,
        )  # fmt: skip


@kernel
def backtrace_kernel(
    scores: Array, fillers: Array, lanes: Array, start: int, first: int,
    rows: Array, edges: Array, span: int, cursor: Array, states: Array,
) -> None:  # fmt: skip
    """Replay the cursor's tile and follow the path out of it, until the path leaves the block."""
    width, t, state = rows.shape[3], np.int64(cursor[0]), np.int64(cursor[1])
    row, gaps = np.empty((2, width), np.float64), np.empty(width + 1, np.int64)
    backptrs = np.empty((span, width // WIDTH), np.int64)
    while t >= start and state >= 2 * first:
        level, strip = (t - start) // span, (state // 2 - first) // width
        top, left, edge = start + level * span, first + strip * width, edges[strip, level * span :]
        entering = rows[level, strip]
        _run_tile(
            scores, fillers, lanes, top, t + 1, left, state // 2 + 1, entering, row, edge, edge, gaps, backptrs, True
        )
        while t >= top and state >= 2 * left:
            u = state >> 1
            word = backptrs[t - top, (u - left) // WIDTH] >> u % WIDTH
            leaves, enters = word & 1, word >> WIDTH & 1
            if state & 1 == 0 and word >> 2 * WIDTH & 1:
                state = 2 * lanes[JUMP, u]
            else:
                states[t] = state
                t -= 1
                back = enters + (enters & leaves & lanes[MAY_SKIP, u]) if state & 1 else leaves
                state -= min(back, state)
    cursor[0], cursor[1] = t, state


def sweep(trellis: Trellis, block: Block) -> None:
    """Fill a block's borders."""
    arguments = (*map(array, trellis), block[:6], array(block.rows), array(block.edges), TILE_FRAMES)
    for diagonal, lowest, count in block.diagonals(TILE_FRAMES):
        parallel_for(sweep_kernel, count, count * TILE_FRAMES * TILE_LANES, *arguments, diagonal, lowest)


def backtrace(trellis: Trellis, block: Block, cursor: Tensor, states: Tensor) -> None:
    """Write the states of the path through a block that has every border, and move the cursor."""
    borders = (array(block.rows), array(block.edges), TILE_FRAMES)
    backtrace_kernel(*map(array, trellis), block.start, block.first, *borders, array(cursor), array(states))
