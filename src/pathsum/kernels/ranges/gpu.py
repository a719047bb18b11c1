"""Ranges of positions on the GPU. A program owns one utterance."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pathsum.kernels.common.gpu.launch import Kernel
from pathsum.kernels.common.gpu.rows import INF

FRAMES, STARTS, SLOTS = map(tl.constexpr, (128, 32, 1024))


@triton.jit
def _best_starts(rows: tl.tensor, live: tl.tensor, last: tl.tensor, width: tl.tensor) -> tl.tensor:
    """For each frame, the first start up to `last` with the most blanks inside, less the label that enters."""
    REAL: tl.constexpr = tl.float64 if rows.dtype.element_ty == tl.float64 else tl.float32
    most, best = tl.full([FRAMES, STARTS], -INF, REAL), tl.zeros([FRAMES, STARTS], tl.int32)
    for at in range(0, last + 1, STARTS):
        start = at + tl.arange(0, STARTS)[None, :]
        own, allowed = rows[:, None] + 2 * start, live[:, None] & (start <= last)
        inside = tl.zeros([FRAMES, STARTS], REAL)
        for r in range(width):
            inside += tl.load(own + 2 * r, allowed, 0.0).to(REAL)
        inside -= tl.load(own - 1, allowed & (start > 0), 0.0).to(REAL)
        is_better = allowed & (inside > most)
        most, best = tl.where(is_better, inside, most), tl.where(is_better, start, best)
    return tl.min(tl.where(most == tl.max(most, 1)[:, None], best, last), 1)


@triton.jit
def _lower(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b)


@Kernel
def ranges_kernel(
    occupancy: tl.tensor, input_lengths: tl.tensor, target_lengths: tl.tensor, ranges: tl.tensor, needs: tl.tensor,
    max_frames: tl.int32, nodes: tl.int32, width: tl.int32,
) -> None:  # fmt: skip
    """It goes from the last frame to the first, so that no start is above a later one or out of its reach.

    A frame's slack is how far its start lies below the highest that the frames before it can reach.
    """
    b, lane = tl.program_id(0).to(tl.int64), tl.arange(0, FRAMES)
    frames, labels = tl.load(input_lengths + b).to(tl.int64), tl.load(target_lengths + b).to(tl.int64)
    is_valid = (frames >= 0) & (frames <= max_frames) & (labels >= 0) & (labels < nodes)
    need = tl.where(
        (frames >= 1) & (labels >= 0) & (labels < nodes), tl.maximum(labels - 1, 0) // tl.maximum(frames, 1) + 2, 0
    )
    tl.store(needs + b, tl.where(is_valid, need, -1 - need))
    last = tl.minimum(tl.maximum(labels - width + 1, 0), nodes - width).to(tl.int32)
    ceiling, slack = last, (width - 1).to(tl.int64) * max_frames
    for done in range(0, max_frames, FRAMES):
        t = max_frames - 1 - done - lane
        is_free = (t >= 0) & (t < frames - 1)
        starts = _best_starts(occupancy + (b * max_frames + t) * nodes * 2, is_free, last, width)
        starts = tl.minimum(tl.associative_scan(tl.where(is_free, starts, last), 0, _lower), ceiling)
        reach = (width - 1).to(tl.int64) * t
        slacks = tl.minimum(tl.associative_scan(reach - starts, 0, _lower), slack)
        ceiling, slack = tl.min(starts), tl.min(slacks)
        for r in range(width):
            tl.store(ranges + (b * max_frames + t) * width + r, reach - tl.maximum(slacks, 0) + r, t >= 0)


@Kernel
def nodes_kernel(
    ranges: tl.tensor, input_lengths: tl.tensor, target_lengths: tl.tensor, node_ids: tl.tensor, checked: tl.tensor,
    max_frames: tl.int32, nodes: tl.int32, width: tl.int32, must_fit: tl.int32,
) -> None:  # fmt: skip
    """It names the nodes from each frame's first position alone, so they are distinct even if the ranges are bad."""
    b = tl.program_id(0).to(tl.int64)
    frames, labels = tl.load(input_lengths + b).to(tl.int64), tl.load(target_lengths + b).to(tl.int64)
    size = max_frames.to(tl.int64) * width
    wrong = tl.zeros([SLOTS], tl.int32)
    for at in range(0, size, SLOTS):
        slot = at + tl.arange(0, SLOTS).to(tl.int64)
        t, r = slot // width, slot % width
        live = (slot < size) & (t < frames)
        first = tl.load(ranges + b * size + slot - r, live, 0)
        wrong |= (live & ((first < 0) | (tl.load(ranges + b * size + slot, live, 0) != first + r))).to(tl.int32)
        is_node = live & (first >= 0) & (first <= tl.minimum(labels, nodes - 1) - r)
        tl.store(
            node_ids + b * size + slot, tl.where(is_node, (b * max_frames + t) * nodes + first + r, -1), slot < size
        )
    is_narrow = (must_fit != 0) & (frames > 0) & (labels > (width - 1) * frames)
    tl.store(checked + b, tl.where(is_narrow | (tl.max(wrong) > 0), -1, labels))


def best_ranges(occupancy: Tensor, input_lengths: Tensor, target_lengths: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """B×T×width positions, and the width that each utterance needs. If a length is bad, that is −1 − the need."""
    batch, max_frames, nodes, _ = occupancy.shape
    ranges = occupancy.new_empty((batch, max_frames, width), dtype=torch.int64)
    needs = ranges.new_empty(batch)
    ranges_kernel(batch, 16, occupancy, input_lengths, target_lengths, ranges, needs, max_frames, nodes, width)
    return ranges, needs


def nodes_in_ranges(
    ranges: Tensor, input_lengths: Tensor, target_lengths: Tensor, nodes: int, must_fit: bool
) -> tuple[Tensor, Tensor]:
    """Each position's node id, or −1 for padding. Then the target lengths, with −1 where the ranges are bad."""
    batch, max_frames, width = ranges.shape
    node_ids, checked = torch.empty_like(ranges, dtype=torch.int32), torch.empty_like(target_lengths)
    nodes_kernel(
        batch, 8, ranges, input_lengths, target_lengths, node_ids, checked, max_frames, nodes, width, int(must_fit)
    )
    return node_ids, checked
