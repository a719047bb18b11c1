"""Checking and normalising arguments. An error names the argument, its value and what would be right."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

IntsLike = Tensor | Sequence[int] | Sequence[Sequence[int]] | int

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
REDUCTIONS = ("none", "sum", "mean")
MAX_AXIS = 2**30
INDICES = (torch.int64, torch.int32)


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


def check_transducer_logits(logits: Tensor) -> None:
    check_scores("logits", logits, (4,), "B×T×(U+1)×V")
    if logits.shape[2] == 0:
        raise ValueError(f"logits must be B×T×(U+1)×V, with U+1 at least 1, but has shape {tuple(logits.shape)}")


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
    if values.dtype not in INDICES and (values.dtype == torch.bool or values.is_complex()):
        raise TypeError(f"{name} must hold whole numbers, not {values.dtype}")
    return values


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


def to_host(*tensors: Tensor) -> list[NDArray[np.float64]]:
    """Copy to the host with one sync."""
    flat = [tensor.detach().reshape(-1) for tensor in tensors]
    if any(tensor.is_cuda for tensor in flat):
        device = next(tensor.device for tensor in flat if tensor.is_cuda)
        joined = torch.cat([tensor.to(device, torch.float64, non_blocking=True) for tensor in flat])
        flat = list(joined.cpu().split([len(tensor) for tensor in flat]))
    return [part.cpu().double().numpy().reshape(tensor.shape) for part, tensor in zip(flat, tensors, strict=True)]


def check_lengths(name: str, lengths: NDArray[np.float64], most: int, why_not_more: str) -> None:
    for b in np.flatnonzero(~((lengths >= 0) & (lengths <= most) & (lengths == np.round(lengths)))):
        reason = why_not_more if lengths[b] > most else "a length must be a whole number, 0 or more"
        raise ValueError(f"{name}[{b}] is {lengths[b]:.15g}, but {reason}")


def lengths_on_host(name: str, values: IntsLike, batch: int, frames: int) -> NDArray[np.int64]:
    (lengths,) = to_host(as_lengths(name, values, batch))
    check_lengths(name, lengths, frames, f"the scores have {frames} frames")
    return lengths.astype(np.int64)
