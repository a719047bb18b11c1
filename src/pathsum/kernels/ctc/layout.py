"""A CTC call as both back ends see it, and the layout of what its forward pass leaves for the gradient.

That *state* is one flat tensor of the working type, because on a small problem each allocation and each argument costs
more than the arithmetic. It holds B scales, a counter, and a record for each utterance. A scale is the utterance's
share of the reduction: 0 if it has no path, NaN if it is bad. An utterance has S + 1 columns: the blank, then its
labels. Padding is left unwritten. A record holds, as int32:
    sizes      2: the frames and the labels, made safe to index with.
    tokens     S+1: the token that each column reads.
    order      S+1: on a GPU, the columns, stably sorted by token.
and then, as floats:
    norms      T×2: for logits, each row's maximum, and the base-2 log of its shifted sum.
    masses     T: each frame's sum of occupancies, 1 but for rounding. Dividing by it cancels the error that a frame's
               states share, which would otherwise swamp the small gradient of a confident model.
    occupancy  T×(S+1), if they are kept: each column's alpha × beta over the total.
"""

from typing import NamedTuple

from torch import Tensor

from pathsum.kernels.common.layout import working_dtype

FRAMES, LABELS, TOKENS = range(3)
"""Among a record's integers."""


class CtcConfig(NamedTuple):
    """A call's sizes and options."""

    batch: int
    frames: int
    vocabulary: int
    columns: int
    blank: int
    from_logits: bool
    batch_first: bool
    reduction: str
    zero_infinity: bool
    needs_grad: bool
    """Whether to find occupancies."""

    def offsets(self) -> tuple[int, int, int, int]:
        """Where a record's norms, masses and occupancy begin, and its length."""
        _, frames, _, columns = self[:4]
        norms = 2 + 2 * columns
        occupancy = norms + 3 * frames
        return norms, norms + 2 * frames, occupancy, occupancy + frames * columns if self.needs_grad else occupancy

    def new_state(self, scores: Tensor) -> Tensor:
        return scores.new_empty(self.batch * (self.offsets()[3] + 1) + 1, dtype=working_dtype(scores))

    def batch_major(self, strides: tuple[int, ...]) -> tuple[int, ...]:
        """From the caller's layout to B, T and the rest."""
        return strides if self.batch_first else (strides[1], strides[0], *strides[2:])
