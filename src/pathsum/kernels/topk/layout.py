"""What both back ends' top-k and beam step share."""

from typing import NamedTuple

import torch
from torch import Tensor

RANKED = 256
"""The kernels put this many winners in order themselves. More are left by position, for a stable sort."""


def key_dtype(values: torch.dtype) -> torch.dtype:
    return torch.int64 if values.itemsize == 8 else torch.int32


def sort_by_keys(keys: Tensor, *results: Tensor) -> list[Tensor]:
    """Sort results that a kernel left by position. torch's gather would change the bits of a NaN in bfloat16."""
    order = keys.sort(descending=True, stable=True).indices
    bits = (each.view(torch.int16) if each.dtype == torch.bfloat16 else each for each in results)
    return [each.gather(1, order).view(result.dtype) for each, result in zip(bits, results, strict=True)]


class Successors(NamedTuple):
    """The best continuations of each sentence, best first. Each is B×k."""

    scores: Tensor
    beams: Tensor
    """The beam that each continues."""
    tokens: Tensor
