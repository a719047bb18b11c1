"""A CTC call as both back ends see it, and the layout of what its forward pass leaves for the gradient.

That *state* is one flat tensor of the working type, because on a small problem each allocation and each argument costs
more than the arithmetic. An utterance of L labels has L + 1 *columns*: the blank, then its labels. The columns of all
utterances are numbered in one run, so concatenated targets need no more room than they fill, and the host need not
know the longest. Padding is left unwritten. In order, the state holds:
    sizes      B×3 int64: the frames and the labels, made safe to index with, and the number of the first column.
    scales     B: the utterance's share of the reduction; 0 if it has no path, NaN if it is bad.
    counter    one int32: on a GPU, how many utterances have their loss.
    norms      B×T×2: for logits, each row's maximum, and the base-2 log of its shifted sum.
    masses     B×T: each frame's sum of occupancies, 1 but for rounding. Dividing by it cancels the error that a frame's
               states share, which would otherwise swamp the small gradient of a confident model.
    tokens     an int32 for each column: the token that it reads.
    order      an int32 for each column: on a GPU, each utterance's columns, stably sorted by token.
    occupancy  T×(L+1) for each utterance, if they are kept: each column's alpha × beta over the total.
"""

from typing import NamedTuple

from torch import Tensor

from pathsum.kernels.common.layout import working_dtype

FRAMES, LABELS, FIRST_COLUMN = range(3)
"""Among an utterance's sizes."""
SIZE_WORDS = 6
"""The room of an utterance's sizes, in elements of the state."""


class CtcConfig(NamedTuple):
    """A call's sizes and options."""

    batch: int
    frames: int
    vocabulary: int
    max_labels: int
    """No target is longer, once it is cut to T + 1 labels. That cut leaves it as it was: without a path."""
    capacity: int
    """The batch has no more columns."""
    blank: int
    from_logits: bool
    batch_first: bool
    reduction: str
    zero_infinity: bool
    needs_grad: bool
    """Whether to find occupancies."""

    def offsets(self) -> tuple[int, int, int, int, int]:
        """Where the scales, norms, masses, tokens and occupancy begin."""
        scales, rows = SIZE_WORDS * self.batch, self.batch * self.frames
        norms = scales + self.batch + 1
        return scales, norms, norms + 2 * rows, norms + 3 * rows, norms + 3 * rows + 2 * self.capacity

    def new_state(self, scores: Tensor) -> Tensor:
        occupancies = self.frames * self.capacity if self.needs_grad else 0
        return scores.new_empty(self.offsets()[-1] + occupancies, dtype=working_dtype(scores))

    def batch_major(self, strides: tuple[int, ...]) -> tuple[int, ...]:
        """From the caller's layout to B, T and the rest."""
        return strides if self.batch_first else (strides[1], strides[0], *strides[2:])
