"""Graphs and their recursions as both back ends see them.

Row t of a recursion holds two numbers for each state: a mantissa and an exponent, or a best score and the entry of its
first arc. Beta's row t sums over the frames from t on, and alpha's over those before t. Rows live in a ring: row t is
at t modulo the ring's length.

A *team* of `lanes` utterances walks one graph together, with the utterances as the contiguous axis. Arcs are stored
twice, by source for beta and by destination for alpha, in the sliced ELLPACK format of sparse matrices. A *tile* has
`slots` columns, and each step down a column is an *entry*: an arc, or padding with a weight of −inf. A state has one
slot, or a *group* of neighbouring slots if it has many arcs.
"""

from typing import NamedTuple

from torch import Tensor

LEAVING, ENTERING = range(2)
"""The two orders of the arcs."""
FIRST_ENTRY, STEPS, GROUP, NEXT, UNIFORM, HEADER = range(6)
"""A tile's fields. After this header comes each slot's state, or −1. Part p of a row begins with tile p, and goes on to
each one's NEXT, until that is 0. In the first UNIFORM steps, no slot's entering arcs change their label."""
NEIGHBOUR, LABEL, ARC = range(3)
"""An entry's fields: the state at its other end, its column of the scores, and its number."""
MAX_EXPONENT = 2.0**100
"""A score of NaN or +inf gets this exponent, so that it prevails in every sum."""
MATRIX_PITCH, MAX_MATRIX_WEIGHT = 512, 16.0
"""A larger weight stands in a matrix as +inf, and its states are summed over their entries."""


class Tiling(NamedTuple):
    """How a back end cuts up the work."""

    lanes: int
    slots: int
    groups: tuple[int, ...]
    """The sizes that a state's group may have, from 1 up."""
    parts: int = 1
    """How many programs share a team's tiles at each frame."""


class Tables(NamedTuple):
    """G graphs, padded to one size. G is 1, or the batch."""

    tiles: Tensor
    """G×2×tiles×(HEADER + slots), int32."""
    entries: Tensor
    """G×2×3×E, int32."""
    weights: Tensor
    """G×(2E + S): the entries' weights in both orders, then the final weights."""

    @property
    def num_states(self) -> int:
        return self.weights.shape[1] - 2 * self.entries.shape[3]


class Matrix(NamedTuple):
    """A dense graph once more, where all arcs into a state have one label."""

    weights: Tensor
    """2×S×(S, up to a multiple of MATRIX_PITCH): the probability from each state to each, and its transpose."""
    labels: Tensor
    """S, int32."""


class Chain(NamedTuple):
    """The graph of a target, as a rule that kernels expand.

    Position u lies before label u, and owns `period` states: a blank, a wildcard for missing text, the label, and a
    wildcard in the label's place; or without wildcards, the first and third. The first half end at position u, and the
    others at u + 1. A state has a loop, and an arc to each state of the position at which it ends. All arcs into a
    state read its token.
    """

    blank: int
    wildcard: int
    """A column, or −1."""
    compact: int
    """If 0, only a loop repeats a token. Only a loop ever repeats the blank."""
    missing_weight: float
    wrong_weight: float

    @property
    def period(self) -> int:
        return 2 if self.wildcard < 0 else 4

    def num_states(self, labels: int) -> int:
        return self.period * labels + self.period // 2


class Trellis(NamedTuple):
    """A batch's frames and graphs."""

    scores: Tensor
    """teams×T×(V·lanes), with a contiguous last axis."""
    lengths: Tensor
    tables: Tables
    tiling: Tiling
    matrix: Matrix | None
    chain: Chain | None
    """The rule of the graphs, if the back end has a `chain_tiling` for them."""


class Posteriors(NamedTuple):
    """What the alpha recursion needs beside the trellis, and what it fills."""

    origin: Tensor
    """Rows of beta, of which the first is row 0."""
    totals: Tensor
    grad_output: Tensor
    weight_grads: Tensor
    """teams×(E + S) float64 zeros, for the entering arcs and the final weights; or empty."""
