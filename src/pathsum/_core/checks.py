"""Checking and normalising the arguments that losses and alignment share.

Shapes and types are checked at once. Values are checked by the kernels, which answer a bad utterance
with NaN; only then does the host fetch them, to say what was wrong. A good call costs one sync.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pathsum._core import dispatch

IntsLike = Tensor | Sequence[int] | Sequence[Sequence[int]] | int

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
REDUCTIONS = ("none", "sum", "mean")
MAX_AXIS = 2**30
_INDICES = (torch.int64, torch.int32)


def check_float(name: str, scores: Tensor) -> None:
    if not isinstance(scores, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(scores).__name__}")
    if scores.dtype not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {scores.dtype}")


def check_scores(name: str, scores: Tensor, dimensions: tuple[int, ...], layout: str) -> None:
    check_float(name, scores)
    shape = scores.shape
    if len(shape) not in dimensions:
        raise ValueError(f"{name} must be {layout}, but has shape {tuple(shape)}")
    for size in shape:
        if size > MAX_AXIS:
            raise ValueError(f"{name} has shape {tuple(shape)}, but an axis may hold at most 2**30 entries")


def check_reduction(reduction: str) -> None:
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean', not {reduction!r}")


def as_int(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}") from None


def int_in_range(name: str, value: int, least: int, most: float = math.inf) -> int:
    value = as_int(name, value)
    if not least <= value <= most:
        raise ValueError(
            f"{name} is {value}, but must be {f'from {least} to {most}' if most < math.inf else f'{least} or more'}"
        )
    return value


def as_float(name: str, value: float, least: float = 0.0) -> float:
    try:
        amount = float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number, not {value!r}") from None
    if not (least <= amount < math.inf and amount > -math.inf):
        raise ValueError(f"{name} is {value}, but must be finite{', and 0 or more' if least == 0 else ''}")
    return amount


def axis(dim: int, dimensions: int) -> int:
    dim = as_int("dim", dim)
    if not -dimensions <= dim < dimensions:
        raise IndexError(f"dim is {dim}, but must be from {-dimensions} to {dimensions - 1}")
    return dim % dimensions


def blank_index(blank: int, vocabulary: int) -> int:
    """Resolve a blank that may count from the end."""
    blank = as_int("blank", blank)
    if not -vocabulary <= blank < vocabulary:
        raise ValueError(f"blank is {blank}, but the vocabulary has {vocabulary} entries")
    return blank + vocabulary if blank < 0 else blank


def as_tensor(name: str, values: IntsLike) -> Tensor:
    """Targets or lengths as a tensor, on the host if they came as a list."""
    if not isinstance(values, Tensor):
        try:
            values = torch.tensor(values, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} must be a tensor, or a regular list of whole numbers: {error}") from None
    if values.dtype not in _INDICES and (values.dtype == torch.bool or values.is_complex()):
        raise TypeError(f"{name} must hold whole numbers, not {values.dtype}")
    return values


def as_padded_targets(values: IntsLike, batch: int) -> Tensor:
    targets = as_tensor("targets", values)
    if targets.dim() != 2 or targets.shape[0] != batch:
        raise ValueError(f"targets must be {batch}×S, but has shape {tuple(targets.shape)}")
    return targets


def as_lengths(name: str, values: IntsLike, batch: int) -> Tensor:
    lengths = as_tensor(name, values)
    if lengths.numel() != batch:
        raise ValueError(f"{name} has {lengths.numel()} entries, but the batch has {batch} utterances")
    return lengths if lengths.dim() == 1 else lengths.reshape(batch)


def choose_device(name: str | torch.device | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.ones(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError):
        raise ValueError(f"device {str(name)!r} is not available: `pathsum info` lists those that are") from None
    return torch.device(name)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()


def may_sync(scores: Tensor, validate: bool) -> bool:
    """Whether values are to be checked: asked for, and neither traced nor captured."""
    return validate and not dispatch.is_traced(scores) and (scores.is_cpu or not is_capturing(scores.device))


def for_kernels(name: str, values: Tensor, device: torch.device) -> Tensor:
    """Contiguous int32 or int64 on the scores' device. A float that is not whole becomes −1, which is bad."""
    if values.dtype not in _INDICES:
        if values.is_floating_point():
            values = torch.where((values == values.round()) & (values.abs() < 2**62), values, -1)
        values = values.long()
    if values.device != device:
        if is_capturing(device):
            raise ValueError(f"{name} must be a tensor on {device} while a CUDA graph is being captured")
        # Pageable memory is staged before the call returns, so that copy needs no sync.
        staged = device.type == "cuda" and values.is_cpu and not torch.compiler.is_compiling()
        values = values.to(device, non_blocking=staged and not values.is_pinned())
    return values.contiguous()


def fetch(*tensors: Tensor) -> list[NDArray[np.float64]]:
    """Copy to the host with one sync."""
    flat = [tensor.detach().reshape(-1) for tensor in tensors]
    if any(tensor.is_cuda for tensor in flat):
        device = next(tensor.device for tensor in flat if tensor.is_cuda)
        joined = torch.cat([tensor.to(device, torch.float64, non_blocking=True) for tensor in flat])
        flat = list(joined.cpu().split([len(tensor) for tensor in flat]))
    return [part.cpu().double().numpy().reshape(tensor.shape) for part, tensor in zip(flat, tensors, strict=True)]


def _show(value: float) -> str:
    return f"{value:.15g}"


def check_lengths(name: str, lengths: NDArray[np.float64], most: int, room: str) -> None:
    for b in np.flatnonzero(~((lengths >= 0) & (lengths <= most) & (lengths == np.round(lengths)))):
        reason = room if lengths[b] > most else "a length must be a whole number, 0 or more"
        raise ValueError(f"{name}[{b}] is {_show(lengths[b])}, but {reason}")


def lengths_on_host(name: str, values: IntsLike, batch: int, frames: int) -> NDArray[np.int64]:
    (lengths,) = fetch(as_lengths(name, values, batch))
    check_lengths(name, lengths, frames, f"the scores have {frames} frames")
    return lengths.astype(np.int64)


class Transcripts(NamedTuple):
    """A batch's targets, padded (B×S) or concatenated, with its lengths, as the caller gave them."""

    targets: Tensor
    frames: Tensor
    labels: Tensor
    frames_name: str = "input_lengths"

    def on(self, device: torch.device, validate: bool) -> "Ready":
        return Ready(
            for_kernels("targets", self.targets, device),
            for_kernels(self.frames_name, self.frames, device),
            for_kernels("target_lengths", self.labels, device),
            self if validate else None,
        )

    def check(
        self,
        max_frames: int,
        vocabulary: int,
        blanks: Sequence[int],
        max_labels: int | None = None,
        *,
        must_fit: bool = False,
    ) -> int:
        """Raise for the first bad value; return the longest target's length. `must_fit` is by CTC's rule."""
        targets, frames, labels = fetch(self.targets, self.frames, self.labels)
        width = targets.shape[-1]
        check_lengths(self.frames_name, frames, max_frames, f"the scores have {max_frames} frames")
        check_lengths("target_lengths", labels, width, f"targets has room for {width} labels")
        if max_labels is not None:
            room = f"the third axis of logits (U+1 = {max_labels + 1}) has room for {max_labels} labels"
            check_lengths("target_lengths", labels, max_labels, room)
        if targets.ndim == 1 and labels.sum() != width:
            raise ValueError(f"target_lengths add up to {_show(labels.sum())}, but targets holds {width} labels")
        live = np.arange(width) < (labels[:, None] if targets.ndim == 2 else width)
        good = (targets >= 0) & (targets < vocabulary) & (targets == np.round(targets)) & ~np.isin(targets, blanks)
        for place in np.argwhere(live & ~good):
            value = targets[tuple(place)]
            where = f"targets[{', '.join(map(str, place))}]"
            if targets.ndim == 1:
                where += f" (in utterance {np.searchsorted(labels.cumsum(), place[0], 'right')})"
            if value in blanks:
                raise ValueError(f"{where} is {_show(value)}, which is a blank: a target holds labels only")
            raise ValueError(
                f"{where} is {_show(value)}, but the vocabulary has {vocabulary} entries (0 to {vocabulary - 1})"
            )
        if must_fit:
            repeats = ((targets[:, 1:] == targets[:, :-1]) & live[:, 1:]).sum(1)
            for b in np.flatnonzero(labels + repeats > frames):
                raise ValueError(
                    f"utterance {b} has {_show(frames[b])} frames, but needs {_show(labels[b] + repeats[b])}: "
                    f"one for each of its {_show(labels[b])} labels, and one between each of "
                    f"{repeats[b]} pairs of equal neighbours"
                )
        return int(labels.max(initial=0))


class Ready(NamedTuple):
    """Transcripts as the kernels take them. `unchecked` holds the caller's while their check is due."""

    targets: Tensor
    frames: Tensor
    labels: Tensor
    unchecked: Transcripts | None = None

    @staticmethod
    def packed(targets: Tensor, frames: Tensor, labels: Tensor) -> "Ready":
        """From an operator's inputs, whose strides a compiler may have changed."""
        return Ready(targets.contiguous(), frames.contiguous(), labels.contiguous())

    def explain(
        self, flags: Tensor | NDArray[Any], max_frames: int, vocabulary: int, blanks: Sequence[int],
        max_labels: int | None = None,
    ) -> None:  # fmt: skip
        """Raise if a kernel has marked an utterance with NaN.

        This is a validated call's one sync. It comes before the heavy stages, which then overlap the host.
        """
        if self.unchecked is not None and math.isnan(sum(flags.tolist())):
            self.unchecked.check(max_frames, vocabulary, blanks, max_labels)
