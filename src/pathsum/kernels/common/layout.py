"""What the kernels hand back: one definition of each shape, for both back ends and for tracing."""

from typing import NamedTuple

import torch
from torch import Tensor

from pathsum.kernels.transducer.layout import SKEW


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


class TransducerState(NamedTuple):
    """What a transducer's forward pass leaves for the gradient. Padding is left unwritten."""

    sizes: Tensor
    """B×2: the frames and the labels, made safe to index with."""
    scales: Tensor
    """B: the utterance's share of the reduction; 0 if it has no path, NaN if it is bad."""
    norms: Tensor
    """B×T×(U+1)×2: each row's maximum, and the base-2 log of its shifted sum."""
    arcs: Tensor
    """B×cells×(T+SKEW)×steps×SKEW: each arc's weight in base 2, and then its occupancy."""

    @staticmethod
    def allocate(logits: Tensor, steps: int, arc_dtype: torch.dtype | None = None) -> "TransducerState":
        batch, frames, nodes, _ = logits.shape
        real = working_dtype(logits)
        return TransducerState(
            logits.new_empty((batch, 2), dtype=torch.int32),
            logits.new_empty((batch,), dtype=real),
            logits.new_empty((batch, frames, nodes, 2), dtype=real),
            logits.new_empty((batch, (nodes + SKEW - 1) // SKEW, frames + SKEW, steps, SKEW), dtype=arc_dtype or real),
        )

    def arcs_by_node(self) -> Tensor:
        """B×T×(U+1)×steps."""
        (batch, cells, height, steps, _), (_, frames, nodes, _) = self.arcs.shape, self.norms.shape
        row = steps * SKEW
        shape, strides = (batch, frames, cells, SKEW, steps), (cells * height * row, row, height * row, row + 1, SKEW)
        return self.arcs.as_strided(shape, strides).flatten(2, 3)[:, :, :nodes]

    def live_nodes(self) -> Tensor:
        """B×T×(U+1): which are not padding."""
        frames, positions = (torch.arange(size, device=self.sizes.device) for size in self.norms.shape[1:3])
        return (frames[:, None] < self.sizes[:, None, :1]) & (positions <= self.sizes[:, None, 1:])


def as_listed(rows: Tensor) -> Tensor:
    """N×V rows as the logits that go with a list of nodes: the int32 (b·T + t)·(U+1) + u of each row, or −1."""
    return rows.as_strided((1, 1, *rows.shape), (0, 0, *rows.stride()))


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
