"""The best CTC path through lines of text that may be skipped: its definition, and the blocks that both back ends run.

Lane u holds the blank before label u and that label, in float64; state 2u is the blank and 2u + 1 the label. The blank
of a lane may be a gap, which reads another column of `fillers`. After each frame, a gap between lines takes the score
of an earlier such gap if that is strictly higher: the lines between them are skipped. Other ties go to the earlier
state. One more frame follows the last, with fillers of 0, so the path always ends in the last blank.

A skip can cross any number of lanes in one frame, so no band bounds the path. Yet all that crosses a lane's edge at a
frame is two numbers: the label before it, and the best gap so far. A tile thus depends only on the row above it and the
edge to its left. A block keeps the borders of its tiles, or, if they are too many, those of a coarser grid, and is then
solved again in just the parts that the path crosses. Memory grows with frames plus labels.
"""

import math
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

BLANK, WORD_GAP, LINE_GAP = range(3)
"""A lane's kind of blank, and its column of `fillers`."""
TOKEN, MAY_SKIP, KIND, JUMP = range(4)
"""The rows of `lanes`. MAY_SKIP is 1 if the label may follow the one before it at once. JUMP is the lane of the gap
before, for a gap that lines may be skipped into (the first has its own), and otherwise −1."""
PARTS = 16
"""How many parts a coarse grid has each way."""


class Trellis(NamedTuple):
    scores: Tensor
    """T×V, float32 or float64, contiguous, with T ≥ 1."""
    fillers: Tensor
    """(T+1)×3, float64."""
    lanes: Tensor
    """4×(a multiple of a tile's lanes), int32."""


class Block(NamedTuple):
    """The frames from `start` up to `end`, and the lanes from `first` up to `last`. It begins on a tile's corner."""

    start: int
    end: int
    first: int
    last: int
    down: int
    """`rows` has the border above every `down`-th row of tiles. Those between pass through the next slot."""
    across: int
    rows: Tensor
    """slots×strips×2×lanes: the blanks, then the labels."""
    edges: Tensor
    """slots×frames×2: at each frame, the last label before it, and the best gap after it."""

    def diagonals(self, tile_frames: int) -> list[tuple[int, int, int]]:
        """Each anti-diagonal of tiles, its first strip and its number of tiles. No tile depends on the last one."""
        levels, strips = -(-self.edges.shape[1] // tile_frames), self.rows.shape[1]
        lows = (max(diagonal - levels + 1, 0) for diagonal in range(levels + strips - 2))
        return [(diagonal, low, min(diagonal + 1, strips) - low) for diagonal, low in enumerate(lows)]


def best_states(backend: ModuleType, trellis: Trellis, labels: int) -> Tensor:
    """Each frame's state."""
    frames, span, width = len(trellis.scores), backend.TILE_FRAMES, backend.TILE_LANES
    states = trellis.lanes.new_empty(frames + 1)
    cursor = trellis.lanes.new_tensor([frames, 2 * labels])

    def solve(start: int, frame: int, first: int, lane: int, row: Tensor, edge: Tensor) -> None:
        """Follow the path from the cursor, which is at `frame` and `lane`, until it leaves this block."""
        height, strips = frame + 1 - start, (lane - first) // width + 1
        levels = -(-height // span)
        is_coarse = 16 * strips * (levels * width + height) > backend.BORDER_BYTES
        down, across = (-(-count // PARTS) if is_coarse else 1 for count in (levels, strips))
        rows = row.new_empty((-(-levels // down) + 1, strips, 2, width))
        edges = row.new_empty((-(-strips // across) + 1, height, 2))
        rows[0], edges[0] = row[:strips], edge[:height]
        block = Block(start, frame + 1, first, lane + 1, down, across, rows, edges)
        backend.sweep(trellis, block)
        while frame >= start and lane >= first:
            if down == across == 1:
                backend.backtrace(trellis, block, cursor, states)
            else:
                i, j = (frame - start) // (down * span), (lane - first) // (across * width)
                top, left = i * down * span, j * across
                solve(start + top, frame, first + left * width, lane, rows[i, left:], edges[j, top:])
            frame, state = cursor.tolist()
            lane = state // 2

    row = trellis.fillers.new_full((2, trellis.lanes.shape[1]), -math.inf)
    row[0] = torch.where(trellis.lanes[JUMP] >= 0, 0.0, -math.inf)
    row[0, 0] = 0.0
    solve(0, frames, 0, labels, row.view(2, -1, width).transpose(0, 1), row.new_full((frames + 1, 2), -math.inf))
    return states[:frames]
