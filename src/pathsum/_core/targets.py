"""A batch's targets and lengths, checked once and packed once for the kernels.

Shapes and types are checked at once. Values are checked by a call's first kernel, which answers a bad utterance with
NaN; only then does the host fetch them, to say what was wrong. It asks after the other kernels are queued, because in
training the first one runs only once the whole encoder has. Values that the host holds are checked there, with no wait.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from pathsum._core import checks, dispatch
from pathsum._core.alarm import Alarm
from pathsum._core.checks import IntsLike

Result = TypeVar("Result")


class TargetLimits(NamedTuple):
    """What the scores allow of targets and lengths."""

    batch: int
    max_frames: int
    vocabulary: int
    blank: int
    big_blanks: int = 0
    """How many tokens just below the blank are blanks too."""
    max_labels: int | None = None
    lengths_name: str = "input_lengths"


class TargetBatch(NamedTuple):
    """Targets and their lengths: contiguous int32 or int64, on the scores' device. Only CTC's may be concatenated."""

    targets: Tensor
    input_lengths: Tensor
    target_lengths: Tensor
    check: Callable[[], object] | None = None
    """Raises for the first bad value that the caller gave. It is None where no check is due."""
    given_on_host: bool = False
    """The kernels run on a GPU, but `check` reads only the host's memory."""

    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.targets, self.input_lengths, self.target_lengths

    @contextmanager
    def validating(self, prepare: Callable[..., Result], *arguments: object) -> Iterator[Result]:
        """Run a back end's `prepare`, and name a bad value after the block. That waits for none of the block's work."""
        alarm = None if self.check is None or self.given_on_host else Alarm.of(self.targets.device)
        prepared = prepare(self.targets, self.input_lengths, self.target_lengths, *arguments, alarm and alarm.word)
        if alarm:
            alarm.mark()
        yield prepared
        if self.check is not None and (alarm is None or alarm.has_rung()):
            self.check()


def as_padded_targets(values: IntsLike, batch: int) -> Tensor:
    targets = checks.as_tensor("targets", values)
    if targets.dim() != 2 or targets.shape[0] != batch:
        raise ValueError(f"targets must be {batch}×S, but has shape {tuple(targets.shape)}")
    return targets


def as_indices(name: str, values: Tensor, device: torch.device) -> Tensor:
    """Contiguous int32 or int64 on a device. A float that is not whole becomes −1, which is bad."""
    if values.dtype not in checks.INDICES:
        if values.is_floating_point():
            values = torch.where((values == values.round()) & (values.abs() < 2**62), values, -1)
        values = values.long()
    if values.device != device:
        if dispatch.is_capturing(device):
            raise ValueError(f"{name} must be a tensor on {device} while a CUDA graph is being captured")
        if device.type == "cuda" and values.is_cpu and not torch.compiler.is_compiling():
            # Pageable memory is staged at once. Pinned memory is read later, when the caller may have changed it.
            values = (values.clone() if values.is_pinned() else values).to(device, non_blocking=True)
        else:
            values = values.to(device)
    return values.contiguous()


def pack_targets(
    targets: Tensor,
    input_lengths: IntsLike,
    target_lengths: IntsLike,
    limits: TargetLimits,
    scores: Tensor,
    validate: bool,
) -> TargetBatch:
    """From targets that are padded, or concatenated into one axis."""
    input_lengths = checks.as_lengths(limits.lengths_name, input_lengths, limits.batch)
    target_lengths = checks.as_lengths("target_lengths", target_lengths, limits.batch)
    device, validate = scores.device, dispatch.may_sync(scores, validate)
    return TargetBatch(
        as_indices("targets", targets, device),
        as_indices(limits.lengths_name, input_lengths, device),
        as_indices("target_lengths", target_lengths, device),
        partial(check_targets, targets, input_lengths, target_lengths, limits) if validate else None,
        scores.is_cuda and targets.is_cpu and input_lengths.is_cpu and target_lengths.is_cpu,
    )


def _are_plainly_good(targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, limits: TargetLimits) -> bool:
    """A quick test, which passes only integers on the host."""
    if not all(each.is_cpu and each.dtype in checks.INDICES for each in (targets, input_lengths, target_lengths)):
        return False
    tokens, frames, labels = targets.numpy(), [0, *input_lengths.tolist()], [0, *target_lengths.tolist()]
    width = tokens.shape[-1]
    room = width if limits.max_labels is None else min(width, limits.max_labels)
    if min(frames + labels) < 0 or max(frames) > limits.max_frames or max(labels) > room:
        return False
    if tokens.ndim == 2:
        tokens = tokens[np.arange(width) < target_lengths.numpy()[:, None]]
    elif sum(labels) != width:
        return False
    is_blank = (tokens >= limits.blank - limits.big_blanks) & (tokens <= limits.blank)
    return not (is_blank | (tokens < 0) | (tokens >= limits.vocabulary)).any()


def check_targets(
    given: Tensor, input_lengths: Tensor, target_lengths: Tensor, limits: TargetLimits, *, must_fit: bool = False
) -> None:
    """Raise for the first bad value. `must_fit` is by CTC's rule."""
    if not must_fit and _are_plainly_good(given, input_lengths, target_lengths, limits):
        return
    targets, frames, labels = checks.to_host(given, input_lengths, target_lengths)
    (_, max_frames, vocabulary, blank, big_blanks, max_labels, lengths_name), width = limits, targets.shape[-1]
    checks.check_lengths(lengths_name, frames, max_frames, f"the scores have {max_frames} frames")
    checks.check_lengths("target_lengths", labels, width, f"targets has room for {width} labels")
    if max_labels is not None:
        reason = f"the third axis of logits (U+1 = {max_labels + 1}) has room for {max_labels} labels"
        checks.check_lengths("target_lengths", labels, max_labels, reason)
    if targets.ndim == 1 and labels.sum() != width:
        raise ValueError(f"target_lengths add up to {labels.sum():.0f}, but targets holds {width} labels")
    live = np.arange(width) < (labels[:, None] if targets.ndim == 2 else width)
    is_token = (targets >= 0) & (targets < vocabulary) & (targets == np.round(targets))
    is_blank = (targets >= blank - big_blanks) & (targets <= blank)
    for index in map(tuple, np.argwhere(live & (is_blank | ~is_token))):
        where = f"targets[{', '.join(map(str, index))}]"
        if targets.ndim == 1:
            where += f" (in utterance {np.searchsorted(labels.cumsum(), index[0], 'right')})"
        if is_token[index]:
            raise ValueError(f"{where} is {targets[index]:.0f}, which is a blank: a target holds labels only")
        raise ValueError(
            f"{where} is {targets[index]:.15g}, but the vocabulary has {vocabulary} entries (0 to {vocabulary - 1})"
        )
    if must_fit:
        repeats = ((targets[:, 1:] == targets[:, :-1]) & live[:, 1:]).sum(1)
        for b in np.flatnonzero(labels + repeats > frames):
            raise ValueError(
                f"utterance {b} has {frames[b]:.0f} frames, but needs {labels[b] + repeats[b]:.0f}: one for each of "
                f"its {labels[b]:.0f} labels, and one between each of {repeats[b]} pairs of equal neighbours"
            )
