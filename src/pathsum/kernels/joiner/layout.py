"""A joiner as both back ends see it."""

from typing import NamedTuple

ACTIVATIONS = ("none", "tanh", "relu", "sigmoid")
NO_ACTIVATION, TANH, RELU, SIGMOID = range(4)
HIDDEN_MULTIPLE = 64
"""A joiner's kernels take a hidden size that is a multiple of this."""
DROPOUT_BITS = 24


class JoinerConfig(NamedTuple):
    """What comes between the sum of two outputs and the linear layer.

    Dropout keeps an element by a hash of the seed, its node and its column, so any chunk can replay it.
    """

    activation: int
    dropout: float

    @property
    def dropout_terms(self) -> tuple[int, float]:
        """A hash below the first is dropped; the second scales the rest."""
        return round(self.dropout * 2**DROPOUT_BITS), 1 / (1 - self.dropout) if self.dropout < 1 else 0.0
