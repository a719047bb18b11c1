"""What both back ends' top-k and beam step share."""

from typing import NamedTuple

import torch
from torch import Tensor

RANKED = 256
"""The kernels put this many winners in order themselves. More are left by position, for a stable sort."""


def key_dtype(values: torch.dtype) -> torch.dtype:
    return torch.int64 if values.itemsize == 8 else torch.int32


class Successors(NamedTuple):
    """The best continuations of each sentence, best first. Each is B×k."""

    scores: Tensor
    beams: Tensor
    """The beam that each continues."""
    tokens: Tensor
