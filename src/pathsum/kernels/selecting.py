"""What both back ends' top-k and beam step share."""

from typing import NamedTuple

import torch
from torch import Tensor

RANKED = 256
"""The kernels put this many winners in order themselves. More are left by position, for a stable sort."""


def key_dtype(values: Tensor) -> torch.dtype:
    return torch.int64 if values.element_size() == 8 else torch.int32


class Plan(NamedTuple):
    """A row is cut into groups of 2**shift neighbours, at least k of them."""

    groups: int
    shift: int
    k: int

    @property
    def scratch(self) -> int:
        """A row's keys of scratch: the groups' best, the winners, and the candidates' keys and places."""
        return self.groups + self.k + 2 * (self.k << self.shift)


class Successors(NamedTuple):
    """The best continuations of each sentence, best first. Each is B×k."""

    scores: Tensor
    beams: Tensor
    """The beam that each continues."""
    tokens: Tensor
