"""The pruned recipe's ranges of positions: choosing them, and checking those that a loss is given."""

import math
from functools import partial

import torch
from torch import Tensor

from pathsum import kernels
from pathsum._core import checks, dispatch
from pathsum._core.checks import IntsLike
from pathsum._core.targets import TargetBatch, as_indices
from pathsum.kernels.transducer.layout import TransducerConfig

_COMPILES_DYNAMIC_SIZES = torch.__version__ >= "2.10"
"""Whether `fullgraph=True` takes an operator whose result's size depends on values."""


def _best_ranges(occupancy: Tensor, frames: Tensor, labels: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The ranges, and the width that each utterance needs. If a length is bad, that is −1 − the need."""
    backend = kernels.load("ranges", occupancy.device)
    ranges, needs = backend.best_ranges(occupancy.contiguous(), frames.contiguous(), labels.contiguous(), width)
    return ranges, needs


def _widened_ranges(occupancy: Tensor, frames: Tensor, labels: Tensor, width: int) -> tuple[Tensor, bool]:
    """The ranges, and whether all lengths are valid. The host asks after the kernel, which is seldom run again."""
    ranges, needs = _best_ranges(occupancy, frames, labels, width)
    on_host = needs.tolist()
    needed = min(max((max(need, -1 - need) for need in on_host), default=0), occupancy.shape[2])
    if needed > width:
        ranges, _ = _best_ranges(occupancy, frames, labels, needed)
    return ranges, min(on_host, default=0) >= 0


def _needed_width(frames: Tensor, labels: Tensor, nodes: int) -> int:
    """From lengths that the host holds. A range of R lets a frame emit R − 1 labels."""
    pairs = zip(frames.tolist(), labels.tolist(), strict=True)
    return max((math.ceil(u / t) + 1 for t, u in pairs if t >= 1 and 0 <= u < nodes), default=0)


def _check_lengths(frames: Tensor, labels: Tensor, max_frames: int, nodes: int) -> None:
    on_host = checks.to_host(frames, labels)
    checks.check_lengths("logit_lengths", on_host[0], max_frames, f"occupancy has room for {max_frames}")
    checks.check_lengths("target_lengths", on_host[1], nodes - 1, f"occupancy has room for {nodes - 1}")


@dispatch.operator("prune_ranges")
def widening_operator(occupancy: Tensor, logit_lengths: Tensor, target_lengths: Tensor, width: int) -> Tensor:
    """For compiled code, which learns the width only as it runs."""
    choose = _best_ranges if dispatch.is_capturing(occupancy.device) else _widened_ranges
    return choose(occupancy, logit_lengths, target_lengths, width)[0]


@widening_operator.register_fake
def _(occupancy: Tensor, logit_lengths: Tensor, target_lengths: Tensor, width: int) -> Tensor:
    widened = torch.library.get_ctx().new_dynamic_size(min=2, max=checks.MAX_AXIS)
    return occupancy.new_empty((*occupancy.shape[:2], widened), dtype=torch.int64)


@dispatch.operator("ranges_of_width")
def fixed_operator(occupancy: Tensor, logit_lengths: Tensor, target_lengths: Tensor, width: int) -> Tensor:
    return _best_ranges(occupancy, logit_lengths, target_lengths, width)[0]


@fixed_operator.register_fake
def _(occupancy: Tensor, logit_lengths: Tensor, target_lengths: Tensor, width: int) -> Tensor:
    return occupancy.new_empty((*occupancy.shape[:2], width), dtype=torch.int64)


def prune_ranges(
    occupancy: Tensor, logit_lengths: IntsLike, target_lengths: IntsLike, width: int, *, validate: bool = True
) -> Tensor:
    """For each frame, `width` neighbouring positions that hold most of `simple_rnnt_loss`'s occupancy.

    The ranges start at 0, never fall, overlap from frame to frame, and end on the last label.

    Args:
        width: grows, for the whole batch, to what its densest utterance needs: ⌈U / T⌉ + 1.
        validate: raise on a bad length. Without it, the host does not wait for lengths on a GPU, and the width
            cannot grow: an utterance that needs more gets a pruned loss of NaN.

    Returns:
        B×T×R int64 positions, where R is that width, or U + 1 if that is less.

    >>> prune_ranges(torch.zeros(1, 2, 3, 2), [2], [2], 2).tolist()
    [[[0, 1], [1, 2]]]
    """
    checks.check_scores("occupancy", occupancy, (4,), "B×T×(U+1)×2")
    batch, max_frames, nodes, kinds = occupancy.shape
    if kinds != 2 or nodes == 0:
        raise ValueError(f"occupancy must be B×T×(U+1)×2, but has shape {tuple(occupancy.shape)}")
    if (width := checks.as_int("width", width)) < 2:
        raise ValueError(f"width is {width}, but must be 2 or more, or no label could be emitted")
    frames = checks.as_lengths("logit_lengths", logit_lengths, batch)
    labels = checks.as_lengths("target_lengths", target_lengths, batch)
    scores, width = dispatch.to_backend(occupancy.detach()), min(width, nodes)
    lengths = as_indices("logit_lengths", frames, scores.device), as_indices("target_lengths", labels, scores.device)
    given_on_host = frames.is_cpu and labels.is_cpu
    if not dispatch.may_sync(scores, validate or given_on_host):
        widens = (validate or given_on_host) and torch.compiler.is_compiling() and _COMPILES_DYNAMIC_SIZES
        ranges = (widening_operator if widens and width < nodes else fixed_operator)(scores, *lengths, width)
    elif given_on_host:
        if validate:
            _check_lengths(frames, labels, max_frames, nodes)
        ranges, _ = _best_ranges(scores, *lengths, min(max(width, _needed_width(frames, labels, nodes)), nodes))
    else:
        ranges, are_valid = _widened_ranges(scores, *lengths, width)
        if not are_valid:
            _check_lengths(frames, labels, max_frames, nodes)
    return dispatch.to_input_device(ranges, occupancy)


def as_ranges(values: IntsLike, by_frame: Tensor, width: int | None = None) -> Tensor:
    """B×T×R int64, on the device of `by_frame`."""
    ranges, (batch, frames) = checks.as_tensor("ranges", values), by_frame.shape[:2]
    shape = tuple(ranges.shape)
    if len(shape) != 3 or shape[:2] != (batch, frames) or shape[2] == 0 or (width is not None and shape[2] != width):
        raise ValueError(f"ranges must be {batch}×{frames}×{width or 'R'}, with R at least 1, but has shape {shape}")
    return as_indices("ranges", ranges, by_frame.device).long()


@dispatch.operator("nodes_in_ranges")
def nodes_operator(ranges: Tensor, frames: Tensor, labels: Tensor, nodes: int, must_fit: bool) -> tuple[Tensor, Tensor]:
    tables = ranges.contiguous(), frames.contiguous(), labels.contiguous()
    node_ids, checked = kernels.load("ranges", ranges.device).nodes_in_ranges(*tables, nodes, must_fit)
    return node_ids, checked


@nodes_operator.register_fake
def _(ranges: Tensor, frames: Tensor, labels: Tensor, nodes: int, must_fit: bool) -> tuple[Tensor, Tensor]:
    return ranges.new_empty(ranges.shape, dtype=torch.int32), labels.new_empty(labels.shape)


def _check_ranges(batch: TargetBatch, ranges: Tensor, zero_infinity: bool) -> None:
    """Raise for the batch's first bad value, or else for its first bad range."""
    assert batch.check is not None
    batch.check()
    (_, frames, labels), (_, max_frames, width) = batch.tensors(), ranges.shape
    is_narrow = (labels > (width - 1) * frames) & (not zero_infinity)
    is_bad = (ranges.diff(dim=2) != 1).any(2) | (ranges[..., 0] < 0) | is_narrow[:, None]
    for b, t in (is_bad & (torch.arange(max_frames, device=ranges.device) < frames[:, None])).nonzero()[:1].tolist():
        if not is_narrow[b]:
            raise ValueError(f"ranges[{b}, {t}] is {ranges[b, t].tolist()}, but must count up by 1 from 0 or more")
        raise ValueError(
            f"ranges has a width of {width}, but utterance {b} has {labels[b]} labels in {frames[b]} frames, "
            f"and needs {math.ceil(int(labels[b]) / int(frames[b])) + 1}: prune_ranges makes them wide enough"
        )


def within_ranges(batch: TargetBatch, ranges: Tensor, config: TransducerConfig) -> tuple[TargetBatch, Tensor]:
    """The batch, in which an utterance is also bad if its ranges do not count up by 1, or are too narrow for it.

    Then B×T×R: the id of each position's node, or −1 for padding.
    """
    targets, frames, labels = batch.tensors()
    node_ids, labels = nodes_operator(ranges, frames, labels, config.nodes, not config.zero_infinity)
    check = None if batch.check is None else partial(_check_ranges, batch, ranges, config.zero_infinity)
    return TargetBatch(targets, frames, labels, check), node_ids
