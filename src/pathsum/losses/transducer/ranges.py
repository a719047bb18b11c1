"""The pruned recipe's ranges of positions: choosing them, and checking those that a loss is given."""

import math
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from pathsum._core import checks, dispatch
from pathsum._core.checks import IntsLike
from pathsum._core.targets import TargetBatch, as_indices

_COMPILES_DYNAMIC_SIZES = torch.__version__ >= "2.10"
"""Whether `fullgraph=True` takes an operator whose result's size depends on values."""


def _from_the_end(values: Tensor, accumulate: str) -> Tensor:
    result: Tensor = getattr(values.flip(1), accumulate)(1).values.flip(1)
    return result


def _best_ranges(occupancy: Tensor, logit_lengths: Tensor, target_lengths: Tensor, width: int) -> Tensor:
    (_, max_frames, nodes, _), device = occupancy.shape, occupancy.device
    frames, labels = logit_lengths.long()[:, None], target_lengths.long()[:, None]
    t = torch.arange(max_frames, device=device)
    last, (blanks, emissions) = (labels - width + 1).clamp(0, nodes - width), occupancy.unbind(3)
    inside = blanks.unfold(2, width, 1).sum(3) - torch.nn.functional.pad(emissions[:, :, : nodes - width], (1, 0))
    allowed = torch.arange(nodes - width + 1, device=device) <= last[:, None]
    starts = torch.where(t >= frames - 1, last, torch.where(allowed, inside, -torch.inf).argmax(2))
    reach = (width - 1) * t
    starts = (_from_the_end(_from_the_end(starts, "cummin") - reach, "cummax") + reach).minimum(reach)
    return starts[..., None] + torch.arange(width, device=device)


def _widened(width: int, nodes: int, logit_lengths: NDArray[Any], target_lengths: NDArray[Any]) -> int:
    """A range of R lets a frame emit R − 1 labels."""
    pairs = zip(logit_lengths.tolist(), target_lengths.tolist(), strict=True)
    needs = [math.ceil(labels / frames) + 1 for frames, labels in pairs if frames >= 1 and 0 <= labels < nodes]
    return max([width, *needs])


@dispatch.operator("prune_ranges")
def ranges_operator(occupancy: Tensor, logit_lengths: Tensor, target_lengths: Tensor, width: int) -> Tensor:
    """For compiled code, which learns the width only as it runs."""
    if not dispatch.is_capturing(occupancy.device):
        width = _widened(width, occupancy.shape[2], *checks.to_host(logit_lengths, target_lengths))
    return _best_ranges(occupancy, logit_lengths, target_lengths, width)


@ranges_operator.register_fake
def _(occupancy: Tensor, logit_lengths: Tensor, target_lengths: Tensor, width: int) -> Tensor:
    widened = torch.library.get_ctx().new_dynamic_size(min=2, max=checks.MAX_AXIS)
    return occupancy.new_empty((*occupancy.shape[:2], widened), dtype=torch.int64)


def prune_ranges(
    occupancy: Tensor, logit_lengths: IntsLike, target_lengths: IntsLike, width: int, *, validate: bool = True
) -> Tensor:
    """For each frame, `width` neighbouring positions that hold most of `simple_rnnt_loss`'s occupancy.

    The ranges start at 0, never fall, overlap from frame to frame, and end on the last label.

    Args:
        width: grows, for the whole batch, to what its densest utterance needs: ⌈U / T⌉ + 1.
        validate: raise on a bad length, for one host sync. Without it, lengths on a GPU are not read, and the width
            cannot grow: an utterance that needs more gets a pruned loss of NaN.

    Returns:
        B×T×R int64 positions, where R is that width, or U + 1 if that is less.

    >>> prune_ranges(torch.zeros(1, 2, 3, 2), [2], [2], 2).tolist()
    [[[0, 1], [1, 2]]]
    """
    checks.check_scores("occupancy", occupancy, (4,), "B×T×(U+1)×2")
    (batch, max_frames, nodes, kinds), device = occupancy.shape, occupancy.device
    if kinds != 2 or nodes == 0:
        raise ValueError(f"occupancy must be B×T×(U+1)×2, but has shape {tuple(occupancy.shape)}")
    if (width := checks.as_int("width", width)) < 2:
        raise ValueError(f"width is {width}, but must be 2 or more, or no label could be emitted")
    frames = checks.as_lengths("logit_lengths", logit_lengths, batch)
    labels = checks.as_lengths("target_lengths", target_lengths, batch)
    may_read = validate or (frames.is_cpu and labels.is_cpu)
    if dispatch.may_sync(occupancy, may_read):
        on_host = checks.to_host(frames, labels)
        if validate:
            checks.check_lengths("logit_lengths", on_host[0], max_frames, f"occupancy has room for {max_frames}")
            checks.check_lengths("target_lengths", on_host[1], nodes - 1, f"occupancy has room for {nodes - 1}")
        width = _widened(width, nodes, *on_host)
    lengths = as_indices("logit_lengths", frames, device), as_indices("target_lengths", labels, device)
    if may_read and torch.compiler.is_compiling() and _COMPILES_DYNAMIC_SIZES and width < nodes:
        return ranges_operator(occupancy.detach(), *lengths, width)
    return _best_ranges(occupancy.detach(), *lengths, min(width, nodes))


def as_ranges(values: IntsLike, by_frame: Tensor, width: int | None = None) -> Tensor:
    """B×T×R int64, on the device of `by_frame`."""
    ranges, (batch, frames) = checks.as_tensor("ranges", values), by_frame.shape[:2]
    shape = tuple(ranges.shape)
    if len(shape) != 3 or shape[:2] != (batch, frames) or shape[2] == 0 or (width is not None and shape[2] != width):
        raise ValueError(f"ranges must be {batch}×{frames}×{width or 'R'}, with R at least 1, but has shape {shape}")
    return as_indices("ranges", ranges, by_frame.device).long()


def within_ranges(batch: TargetBatch, ranges: Tensor, zero_infinity: bool) -> TargetBatch:
    """The batch, in which an utterance is also bad if its ranges do not count up by 1, or are too narrow for it."""
    (_, frames, labels, check_targets, _), (_, max_frames, width) = batch, ranges.shape
    is_bad = (ranges.diff(dim=2) != 1).any(2) | (ranges[..., 0] < 0)
    if not zero_infinity:
        is_bad |= (labels > (width - 1) * frames)[:, None]
    is_bad &= torch.arange(max_frames, device=ranges.device) < frames[:, None]

    def check() -> None:
        assert check_targets is not None
        check_targets()
        for b, t in is_bad.nonzero()[:1].tolist():
            if zero_infinity or labels[b] <= (width - 1) * frames[b]:
                raise ValueError(f"ranges[{b}, {t}] is {ranges[b, t].tolist()}, but must count up by 1 from 0 or more")
            raise ValueError(
                f"ranges has a width of {width}, but utterance {b} has {labels[b]} labels in {frames[b]} frames, "
                f"and needs {math.ceil(int(labels[b]) / int(frames[b])) + 1}: prune_ranges makes them wide enough"
            )

    return TargetBatch(batch.targets, frames, labels.masked_fill(is_bad.any(1), -1), check_targets and check)
