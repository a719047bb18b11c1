"""What forced alignment hands back, on both back ends and for tracing."""

from typing import NamedTuple

import torch
from torch import Tensor


class BestPaths(NamedTuple):
    """The best CTC path of each utterance. Padding holds −1, and a score of 0."""

    states: Tensor
    """B×T: each frame's position in the target; 2u + 1 is label u, and 2u the blank before it."""
    labels: Tensor
    """B×T: the token of that position."""
    scores: Tensor
    """B×T: that token's score."""
    failed: Tensor
    """B: 1 for an utterance that is bad, cannot fit or has NaN scores. Its labels are −1, its scores NaN."""

    @staticmethod
    def allocate(scores: Tensor, targets: Tensor) -> "BestPaths":
        batch, frames, _ = scores.shape
        return BestPaths(
            scores.new_empty((batch, frames), dtype=torch.int32),
            targets.new_empty((batch, frames)),
            scores.new_empty((batch, frames)),
            scores.new_empty((batch,), dtype=torch.int32),
        )
