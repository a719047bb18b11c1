"""Transducers as tables of steps. Every variant runs on the one recursion that reads such a table."""

import functools
from typing import NamedTuple

SKEW = 16
"""Node (t, u) is stored in cell u // SKEW, row t + u % SKEW, lane u % SKEW. A row of a cell is then a
piece of an anti-diagonal: nodes that the recursion handles at once lie side by side."""

NO_ARC = -(2.0**127)
"""The weight of an arc that does not exist, and the exponent of a probability of 0."""


class Step(NamedTuple):
    """The arc (t, u) → (t + frames, u + labels), and the columns of its row that weigh it."""

    frames: int
    labels: int
    below_blank: int
    """A blank step reads the token `blank − below_blank`."""
    duration: int
    """Which duration column it also reads, or −1."""


@functools.cache
def steps_of(big_blanks: tuple[int, ...], durations: tuple[int, ...]) -> tuple[Step, ...]:
    """TDT if there are durations; otherwise RNN-T, with any big blanks."""
    if durations:
        return tuple(Step(d, e, 0, j) for e in (0, 1) for j, d in enumerate(durations) if d + e > 0)
    return Step(1, 0, 0, -1), Step(0, 1, 0, -1), *(Step(d, 0, i + 1, -1) for i, d in enumerate(big_blanks))


class Transducer(NamedTuple):
    """How a row of logits weighs its arcs, and what is done to its gradient."""

    blank: int
    big_blanks: tuple[int, ...] = ()
    durations: tuple[int, ...] = ()
    softmax: bool = True
    sigma: float = 0.0
    delay_penalty: float = 0.0
    fastemit: float = 0.0
    clamp: float = float("inf")

    @property
    def steps(self) -> tuple[Step, ...]:
        return steps_of(self.big_blanks, self.durations)


ACTIVATIONS = ("none", "tanh", "relu", "sigmoid")
NO_ACTIVATION, TANH, RELU, SIGMOID = range(4)
HIDDEN_MULTIPLE = 64
"""A joiner's kernels take a hidden size that is a multiple of this."""
DROPOUT_BITS = 24


class Joiner(NamedTuple):
    """What comes between the sum of two outputs and the linear layer.

    Dropout keeps an element by a hash of the seed, its node and its column, so any chunk can replay it.
    """

    activation: int
    dropout: float

    @property
    def dropping(self) -> tuple[int, float]:
        """A hash below the first is dropped; the second scales the rest."""
        return round(self.dropout * 2**DROPOUT_BITS), 1 / (1 - self.dropout) if self.dropout < 1 else 0.0
