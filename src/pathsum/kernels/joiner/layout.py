"""A joiner as both back ends see it."""

from typing import NamedTuple

from torch import Tensor

ACTIVATIONS = ("none", "tanh", "relu", "sigmoid")
NO_ACTIVATION, TANH, RELU, SIGMOID = range(4)
HIDDEN_MULTIPLE = 64
"""A joiner's kernels take a hidden size that is a multiple of this."""
COLUMN_MULTIPLE = 8
"""Unless a layer's outputs are a multiple of this, torch's products are several times slower."""
TILE = 128
"""The nodes, and the columns, of one program of a GPU's product."""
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


class Joiner(NamedTuple):
    """Contiguous and aligned to 16 bytes, with a width that is a multiple of `HIDDEN_MULTIPLE`."""

    encoder: Tensor
    predictor: Tensor
    weight: Tensor
    bias: Tensor | None = None


class NodeList(NamedTuple):
    """The nodes that a pass visits, in rising order."""

    node_ids: Tensor
    """The int32 (b·T + t)·(U+1) + u of each. A GPU's list is sized before its nodes are counted, and ends in −1s."""
    size: Tensor | None = None
    """How many come before those −1s, where that may be far fewer than the list's length."""
    spans: Tensor | None = None
    """B·T×3, for a GPU's sums: each frame's first position, the one after its last, and the first one's row."""


class Chunk(NamedTuple):
    """So many rows of a list from `start` on, and the buffer that holds their hidden rows."""

    nodes: NodeList
    start: int
    hidden: Tensor

    @property
    def node_ids(self) -> Tensor:
        return self.nodes.node_ids[self.start : self.start + self.hidden.shape[0]]
