"""Transducers as tables of steps. Every variant runs on the one recursion that reads such a table."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from pathsum.kernels.common.layout import working_dtype

SKEW = 16
"""Node (t, u) is stored in cell u // SKEW, row t + u % SKEW, lane u % SKEW. A row of a cell is then a
piece of an anti-diagonal: nodes that the recursion handles at once lie side by side."""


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
