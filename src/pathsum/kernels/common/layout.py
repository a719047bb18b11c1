"""The types, constants and allocations that every family shares."""

import torch
from torch import Tensor

NO_ARC = -(2.0**127)
"""The weight of an arc that does not exist, and the exponent of a probability of 0."""


def working_dtype(scores: Tensor) -> torch.dtype:
    """The type of sums, losses and occupancies."""
    return torch.float64 if scores.dtype == torch.float64 else torch.float32


def negligible_occupancy(scores: Tensor) -> float:
    """Behind a softmax, a transducer's node with no more than this gets a zero gradient, and is not read again."""
    return 2.0**-900 if scores.dtype == torch.float64 else 2.0**-80


def gradient_like(scores: Tensor) -> Tensor:
    """Allocate a gradient with contiguous rows, otherwise in the scores' own order."""
    if scores.stride(-1) == 1:
        return torch.empty_like(scores)
    return torch.empty_like(scores, memory_format=torch.contiguous_format)
