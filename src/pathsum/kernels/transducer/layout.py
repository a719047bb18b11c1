"""Transducers as tables of steps. Every variant runs on the one recursion that reads such a table."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from pathsum.kernels.common.layout import NO_ARC, working_dtype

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


class TransducerConfig(NamedTuple):
    """How a row of logits weighs its arcs, where the rows come from, and what is done to the loss and its gradient."""

    nodes: int
    """U + 1: the nodes of a frame."""
    vocabulary: int
    """The tokens' columns. Those of the durations follow them."""
    blank: int
    big_blanks: tuple[int, ...] = ()
    durations: tuple[int, ...] = ()
    softmax: bool = True
    sigma: float = 0.0
    delay_penalty: float = 0.0
    fastemit: float = 0.0
    clamp: float = float("inf")
    reduction: str = "none"
    zero_infinity: bool = False
    needs_grad: bool = False
    """Whether to find occupancies."""
    source: str = "full"
    """Of the rows: "full" or "pruned" logits, or a "joiner"."""
    inplace: bool = False
    """For full logits: the gradient is written over them."""
    activation: int = 0
    """For a joiner, as are the fields below."""
    dropout: float = 0.0
    skip_negligible: bool = False
    may_sync: bool = False
    lm_only_scale: float = 0.0
    """For the simple loss, as is the next."""
    am_only_scale: float = 0.0

    @property
    def steps(self) -> tuple[Step, ...]:
        return steps_of(self.big_blanks, self.durations)

    def share(self, batch: int) -> float:
        """An utterance's weight in the reduction."""
        return 1 / max(batch, 1) if self.reduction == "mean" else 1.0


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
    def allocate(like: Tensor, config: TransducerConfig, arc_dtype: torch.dtype | None = None) -> "TransducerState":
        """`like` is B×T×…: the logits, or the encoder's output."""
        (batch, frames), nodes, real = like.shape[:2], config.nodes, working_dtype(like)
        cells, steps = (nodes + SKEW - 1) // SKEW, len(config.steps)
        return TransducerState(
            like.new_empty((batch, 2), dtype=torch.int32),
            like.new_empty((batch,), dtype=real),
            like.new_empty((batch, frames, nodes, 2), dtype=real),
            like.new_empty((batch, cells, frames + SKEW, steps, SKEW), dtype=arc_dtype or real),
        )

    def clear_arcs(self) -> None:
        """Before only some nodes get their weights: the others have no arcs."""
        self.arcs.fill_(NO_ARC)

    def live_nodes(self) -> Tensor:
        """B×T×(U+1): which are not padding."""
        frames, positions = (torch.arange(size, device=self.sizes.device) for size in self.norms.shape[1:3])
        return (frames[:, None] < self.sizes[:, None, :1]) & (positions <= self.sizes[:, None, 1:])


def as_node_rows(rows: Tensor) -> Tensor:
    """N×V rows as the logits that go with `node_ids`: the int32 (b·T + t)·(U+1) + u of each row, or −1."""
    return rows.as_strided((1, 1, *rows.shape), (0, 0, *rows.stride()))
