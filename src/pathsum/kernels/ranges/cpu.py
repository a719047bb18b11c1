"""Ranges of positions on the CPU."""

import math

import torch
from torch import Tensor

from pathsum.kernels.common.cpu.launch import Array, array, int64_array, kernel, parallel_for, step
from pathsum.kernels.common.layout import working_dtype


@step
def _best_start(occupancy: Array, b: int, t: int, last: int, width: int) -> int:
    """The first start up to `last` with the most blanks inside, less the label that enters."""
    most, best = -math.inf, 0
    for start in range(last + 1):
        inside = occupancy[b, t, start, 0]
        for r in range(1, width):
            inside += occupancy[b, t, start + r, 0]
        if start > 0:
            inside -= occupancy[b, t, start - 1, 1]
        if inside > most:
            most, best = inside, start
    return best


@kernel
def _ranges_kernel(
    begin: int, end: int, occupancy: Array, input_lengths: Array, target_lengths: Array, ranges: Array, needs: Array
) -> None:
    """It goes from the last frame to the first, so that no start is above a later one or out of its reach."""
    max_frames, nodes, width = occupancy.shape[1], occupancy.shape[2], ranges.shape[2]
    for b in range(begin, end):
        frames, labels = input_lengths[b], target_lengths[b]
        need = max(labels - 1, 0) // frames + 2 if frames >= 1 and 0 <= labels < nodes else 0
        needs[b] = need if 0 <= frames <= max_frames and 0 <= labels < nodes else -1 - need
        last = min(max(labels - width + 1, 0), nodes - width)
        ceiling, slack = last, (width - 1) * max_frames
        for t in range(max_frames - 1, -1, -1):
            if t < frames - 1:
                ceiling = min(ceiling, _best_start(occupancy, b, t, last, width))
            slack = min(slack, (width - 1) * t - ceiling)
            for r in range(width):
                ranges[b, t, r] = (width - 1) * t - max(slack, 0) + r


@kernel
def _nodes_kernel(
    ranges: Array, input_lengths: Array, target_lengths: Array, node_ids: Array, checked: Array, nodes: int,
    must_fit: bool,
) -> None:  # fmt: skip
    batch, max_frames, width = ranges.shape
    for b in range(batch):
        frames, labels = input_lengths[b], target_lengths[b]
        is_bad = must_fit and frames > 0 and labels > (width - 1) * frames
        for t in range(max_frames):
            first = ranges[b, t, 0]
            for r in range(width):
                is_bad |= t < frames and (first < 0 or ranges[b, t, r] != first + r)
                is_node = t < frames and 0 <= first <= min(labels, nodes - 1) - r
                node_ids[b, t, r] = (b * max_frames + t) * nodes + first + r if is_node else -1
        checked[b] = -1 if is_bad else labels


def best_ranges(occupancy: Tensor, input_lengths: Tensor, target_lengths: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """B×T×width positions, and the width that each utterance needs. If a length is bad, that is −1 − the need."""
    ranges = occupancy.new_empty((*occupancy.shape[:2], width), dtype=torch.int64)
    needs = ranges.new_empty(len(ranges))
    parallel_for(
        _ranges_kernel, len(ranges), occupancy.numel() * width, array(occupancy.to(working_dtype(occupancy))),
        int64_array(input_lengths), int64_array(target_lengths), array(ranges), array(needs),
    )  # fmt: skip
    return ranges, needs


def nodes_in_ranges(
    ranges: Tensor, input_lengths: Tensor, target_lengths: Tensor, nodes: int, must_fit: bool
) -> tuple[Tensor, Tensor]:
    """Each position's node id, or −1 for padding. Then the target lengths, with −1 where the ranges are bad."""
    node_ids, checked = torch.empty_like(ranges, dtype=torch.int32), ranges.new_empty(len(ranges))
    lengths = int64_array(input_lengths), int64_array(target_lengths)
    _nodes_kernel(array(ranges), *lengths, array(node_ids), array(checked), nodes, must_fit)
    return node_ids, checked.to(target_lengths.dtype)
