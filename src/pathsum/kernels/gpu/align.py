"""Forced alignment on the GPU: scratch, and the order in which tiles run."""

import math

import torch
from torch import Tensor

from pathsum.kernels.buffers import BestPaths
from pathsum.kernels.gpu.align_tiles import CHUNK, sweep_kernel, trace_kernel
from pathsum.kernels.gpu.launch import ceil_div, power_of_two

MOST_LANES = 1024
"""A target shorter than this is one tile."""
TILE_LANES = 256
TILE_FRAMES = 512
BOUNDARY_BYTES = 640 << 20
"""Past this, only some tile boundaries are kept, and the others are computed again."""


def best_paths(scores: Tensor, targets: Tensor, frames: Tensor, labels: Tensor, blank: int) -> BestPaths:
    """Align B×T×V scores with B×S targets."""
    batch, max_frames, vocabulary = scores.shape
    width = targets.shape[1]
    paths = BestPaths.allocate(scores, targets)
    if width >= MOST_LANES and batch > 0:
        _in_tiles(scores, targets, frames, labels, blank, paths)
        return paths
    lanes = power_of_two(width + 1, min(64, MOST_LANES), MOST_LANES)
    chunks = max_frames // CHUNK.value + 1
    steps = paths.states.new_empty((batch, chunks, lanes))
    unused = paths.totals
    trace_kernel(
        batch, power_of_two(lanes // 32, 1, 16), scores, targets, frames, labels, unused, unused, steps, steps,
        *paths, *scores.stride(), max_frames, width, vocabulary, blank, chunks * CHUNK.value, 1, 0, lanes, False,
    )  # fmt: skip
    return paths


def _in_tiles(
    scores: Tensor, targets: Tensor, frames: Tensor, labels: Tensor, blank: int, paths: BestPaths
) -> None:
    """Sweep forward over all tiles, then walk back through groups of tile rows, last to first."""
    batch, max_frames, vocabulary = scores.shape
    width = targets.shape[1]
    lanes, span, warps = TILE_LANES, TILE_FRAMES, max(TILE_LANES // 32, 1)
    strips, height = width // lanes + 1, max_frames // span + 1
    row_bytes = 8 * batch * (strips + 1) * (2 * lanes + span)
    group = height if height * row_bytes <= BOUNDARY_BYTES else max(math.isqrt(height // 2), 2)
    groups = ceil_div(height, group)

    totals = paths.totals.zero_()
    rows = totals.new_empty((batch, group + 1, strips, 2, lanes))
    edges = totals.new_empty((batch, group, strips + 1, span))
    cursors = torch.zeros_like(totals, dtype=torch.int32)
    steps = cursors.new_empty((batch, span // CHUNK.value, lanes))
    inputs = (scores, targets, frames, labels)
    problem = (max_frames, width, vocabulary, blank, span, group)

    def sweep(kept: Tensor, top: int, count: int, spacing: int, replay: bool) -> None:
        for diagonal in range(count + strips - 1):
            low, high = max(diagonal - count + 1, 0), min(diagonal + 1, strips)
            sweep_kernel(
                batch * (high - low), warps, *inputs, kept, edges, cursors, totals, *scores.stride(), batch,
                *problem, kept.shape[1], top, spacing, int(replay), diagonal, low, lanes,
            )  # fmt: skip

    if groups > 1:
        starts = totals.new_empty((batch, groups + 1, strips, 2, lanes))
        sweep(starts, 0, height, group, replay=False)
    for top in reversed(range(0, height, group)):
        if top > 0:
            rows[:, 0] = starts[:, top // group]
        sweep(rows, top, min(group, height - top), 1, replay=groups > 1)
        trace_kernel(
            batch, warps, *inputs, rows, edges, cursors, steps, *paths, *scores.stride(), *problem, top, lanes, True
        )
