"""A transducer's search as both back ends see it.

The search goes in rounds. A round extends the hypotheses that are *due*, those at their beam's earliest frame, by every
arc of their node. The others wait. Of all these, it merges those of equal tokens and frame, and keeps the best.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pathsum.kernels.fusion.layout import FusionTables
from pathsum.kernels.transducer.layout import steps_of

SCORE, HASH, FRAME, ENTRY, PARENT, LABEL, JOINED, FUSION_STATE = range(8)
HYPOTHESIS_FIELDS = FUSION_STATE + 3
"""A hypothesis, as int64: the bits of its float64 score, which is −inf in an empty row; the hash of its tokens; the
frame that it has reached; and its last entry in the history, or −1. Its predictor's state is that of the row PARENT,
followed by LABEL unless that is −1. On a GPU, JOINED is the first frame for which that row has logits. Last comes its
state in shallow fusion."""

FIRST, END, ROUNDS, ENTRIES = range(UTTERANCE_FIELDS := 4)
"""An utterance, as int64: where its chunk begins and ends; the rounds so far at its earliest frame; and the entries
that this chunk has added to its history."""

PREVIOUS, TOKEN, AT, DURATION, CONFIDENCE = range(ENTRY_FIELDS := 5)
"""An entry of the history, as int32, with the bits of a float32 confidence. A blank of one frame gets none."""

SLOT, COLUMN, FRAMES = range(ARC_FIELDS := 3)
"""An arc: which of its node's tokens it reads, the blanks being first; which duration, or −1; and how far it goes."""

HASH_MULTIPLIER = 0x2545F4914F6CDD1D


class SearchConfig(NamedTuple):
    vocabulary: int
    """The tokens' columns. Those of the durations follow them."""
    blank: int
    big_blanks: tuple[int, ...]
    durations: tuple[int, ...]
    beam_size: int
    labels: int
    """So many of a node's likeliest labels get arcs."""
    max_symbols: int

    @property
    def blanks(self) -> int:
        return 1 + len(self.big_blanks)

    @property
    def columns(self) -> int:
        return self.vocabulary + len(self.durations)


@functools.lru_cache(64)
def arcs_of(config: SearchConfig) -> tuple[tuple[int, int, int], ...]:
    """A node's arcs, from the loss's steps. Of equal scores the earlier arc wins.

    Greedy search takes the likeliest token and duration, so it also meets a blank of no frames, which then takes one.
    """
    steps = steps_of(config.big_blanks, config.durations)
    arcs = [(step.below_blank, step.duration, step.frames) for step in steps if not step.labels]
    if config.beam_size == 1 and 0 in config.durations:
        arcs.append((0, config.durations.index(0), 1))
    slots = range(config.blanks, config.blanks + config.labels)
    return tuple(sorted(arcs + [(slot, step.duration, step.frames) for slot in slots for step in steps if step.labels]))


class Beams(NamedTuple):
    """A batch's search through one chunk."""

    batch: int
    memory: Tensor
    """int64, so that one copy moves it all: B utterances and B×K hypotheses. The latter are the *rows*."""
    history: Tensor
    """B×capacity×ENTRY_FIELDS: this chunk's entries."""
    first_entry: int
    """The number of the first of them."""
    fusion: FusionTables | None


def tables_in(memory: NDArray[np.int64], batch: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The utterances and the hypotheses."""
    end = batch * UTTERANCE_FIELDS
    return memory[:end].reshape(batch, -1), memory[end:].reshape(batch, -1, HYPOTHESIS_FIELDS)


def due_rows(utterances: NDArray[np.int64], hypotheses: NDArray[np.int64]) -> NDArray[np.int64]:
    is_alive, frames = hypotheses[..., SCORE].view(np.float64) > -np.inf, hypotheses[..., FRAME]
    earliest = frames.min(1, where=is_alive, initial=np.iinfo(np.int64).max, keepdims=True)
    return np.flatnonzero(is_alive & (frames == earliest) & (frames < utterances[:, END, None]))


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor


class Network(NamedTuple):
    """A predictor and a joiner that the kernels run themselves. The tensors have one type and one device."""

    embedding: Tensor
    layers: tuple[Linear, ...]
    """An LSTM has two for each layer: on its input and on its state. A stateless predictor has one, on the embeddings
    of its context, oldest first."""
    context: int
    """The tokens that a stateless predictor sees; 0 for an LSTM."""
    rectifies: bool
    """Whether a stateless predictor's layer ends in a ReLU."""
    projection: Linear
    activation: int
    output: Linear

    @property
    def tensors(self) -> list[Tensor]:
        return [self.embedding, *self.projection, *self.output, *(tensor for layer in self.layers for tensor in layer)]

    @property
    def depth(self) -> int:
        return 1 if self.context else len(self.layers) // 2

    @property
    def hidden_size(self) -> int:
        return self.projection.weight.shape[1]
