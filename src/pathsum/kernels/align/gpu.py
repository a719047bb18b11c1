"""Forced alignment on the GPU: scratch, and the order in which tiles run."""

import math

import torch
from torch import Tensor

from pathsum.kernels.align.gpu_tiles import tile_kernel, trace_kernel
from pathsum.kernels.align.gpu_walk import CHUNK
from pathsum.kernels.align.layout import BestPaths
from pathsum.kernels.common.gpu.launch import ceil_div, power_of_two

MAX_LANES = 512
"""A target shorter than this is one tile."""
TILE_LANES = 256
TILE_FRAMES = 512
RUN = 2
WALKED_ROWS = 16
"""Tile rows whose steps are held at a time."""
BOUNDARY_BYTES = 640 << 20
"""Past this, only some tile boundaries are kept, and the others are computed again."""


def strip_shape(lanes: int) -> tuple[int, int]:
    """The lanes of a thread, and the warps."""
    run = min(max(lanes // 32, 1), RUN)
    return run, max(lanes // run // 32, 1)


def best_paths(scores: Tensor, targets: Tensor, frames: Tensor | None, labels: Tensor | None, blank: int) -> BestPaths:
    """Align B×T×V scores with B×S targets. Lengths that are None are the full ones."""
    batch, max_frames, vocabulary = scores.shape
    width = targets.shape[1]
    paths = BestPaths.allocate(scores, targets)
    inputs = (scores, targets, targets if frames is None else frames, targets if labels is None else labels)
    given = (frames is not None) + 2 * (labels is not None)
    problem = (*scores.stride(), given, max_frames, width, vocabulary, blank)
    if width >= MAX_LANES:
        _in_tiles(inputs, problem, paths)
        return paths
    lanes = power_of_two(width + 1, min(64, MAX_LANES), MAX_LANES)
    chunks = max_frames // CHUNK.value + 1
    steps = paths.states.new_empty((batch, chunks, lanes))
    run, warps = strip_shape(lanes)
    trace_kernel(
        batch, warps, *inputs, steps, steps, *paths, *problem, 0, chunks * CHUNK.value, 1, lanes, run, False,
    )  # fmt: skip
    return paths


def _in_tiles(inputs: tuple[Tensor, ...], problem: tuple[int, ...], paths: BestPaths) -> None:
    """Sweep forward to find the tiles' boundaries, then record steps and walk, from the last rows to the first."""
    batch, max_frames = paths.states.shape
    lanes, span, (run, warps) = TILE_LANES, TILE_FRAMES, strip_shape(TILE_LANES)
    strips, height = inputs[1].shape[1] // lanes + 1, max_frames // span + 1
    row_bytes = 8 * batch * (strips + 1) * (2 * lanes + span)
    group = height if height * row_bytes <= BOUNDARY_BYTES else max(math.isqrt(height // 2), 2)
    groups = ceil_div(height, group)

    def reach_of(count: int) -> int:
        return min(ceil_div(count * span, lanes) + 2, strips)

    def boundaries(count: int) -> Tensor:
        return failed.new_empty((batch, count + 1, strips, 2, lanes), dtype=torch.float64)

    def launch(tiles: int, kept: Tensor, *place: int, record: bool) -> None:
        tile_kernel(
            batch * tiles, warps, *inputs, kept, edges, steps, cursors, failed, *problem,
            batch, span, group, kept.shape[1], *place, lanes, run, record,
        )  # fmt: skip

    def sweep(kept: Tensor, spacing: int, top: int, count: int, reach: int) -> None:
        across = reach or strips
        for diagonal in range(count + across - 1):
            low, high = max(diagonal - count + 1, 0), min(diagonal + 1, across)
            launch(high - low, kept, spacing, top, count, reach, diagonal, low, record=False)

    failed = paths.failed.zero_()
    cursors = torch.zeros_like(failed)
    rows = boundaries(group)
    edges = rows.new_empty((batch, group, strips + 1, span))
    walked = min(WALKED_ROWS, group)
    steps = failed.new_empty((batch, walked * span // CHUNK.value, reach_of(walked) * lanes))
    if groups > 1:
        starts = boundaries(groups)
        sweep(starts, group, 0, height, 0)
    for top in reversed(range(0, height, group)):
        bottom = min(top + group, height)
        if top > 0:
            rows[:, 0] = starts[:, top // group]
        sweep(rows, 1, top, bottom - top, reach_of(group) if groups > 1 else 0)
        for first in reversed(range(top, bottom, walked)):
            count = min(walked, bottom - first)
            reach = reach_of(count)
            launch(count * reach, rows, 1, first, count, reach, 0, 0, record=True)
            trace_kernel(
                batch, 8, *inputs, steps, cursors, *paths, *problem,
                first * span, (first + count) * span, reach, lanes, 1, True,
            )  # fmt: skip
