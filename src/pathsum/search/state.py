"""The state of a batched beam search, kept on the device: live beams, ended hypotheses, and when to stop."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pathsum.kernels.topk.layout import Successors


class NBest(NamedTuple):
    """Each sentence's n best hypotheses, on the host. One that does not exist has length 0."""

    scores: Tensor
    """B×n, with the length penalty."""
    lengths: Tensor
    """B×n."""
    steps: Successors
    """Each B×n×steps: the running score, the beam that was continued, and the token."""


class BeamState:
    """K beams for each of B sentences, flattened to B·K rows as a model sees them.

    A sentence that is done takes no more hypotheses, so its result depends neither on the
    others nor on when the host looks.
    """

    def __init__(self, rows: Tensor, scores: Tensor, n_best: int, length_penalty: float, early_stopping: bool) -> None:
        batch, self.size = scores.shape
        self.rows, self.scores = rows, scores
        self.length_penalty, self.early_stopping = length_penalty, early_stopping
        self.first_rows = torch.arange(batch, device=rows.device)[:, None] * self.size
        self.best = scores.new_full((batch, n_best), -math.inf)
        self.active = torch.ones_like(self.first_rows, dtype=torch.bool)
        self.history: list[tuple[Tensor, ...]] = []

    def extended(self, beams: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The rows of some beams, each with one more token, and where those rows were."""
        origins = (beams + self.first_rows).flatten()
        return torch.cat([self.rows.index_select(0, origins), tokens.reshape(-1, 1)], 1), origins

    def advance(self, successors: Successors, ended: Tensor, horizon: int) -> Tensor:
        """Take a step; return the old row of each new one.

        Those of the K best successors that have ended become hypotheses, and the K best others go on.
        A sentence is done when its best beam, if it ended at no cost after `horizon` tokens, would not be kept.
        """
        scores, beams, tokens = successors
        ended = ended | scores.isnan()
        penalised = scores[:, : self.size] / (len(self.history) + 1) ** self.length_penalty
        finals = torch.where(ended[:, : self.size] & self.active, penalised, -math.inf)
        self.best = torch.cat([self.best, finals], 1).sort(descending=True).values[:, : self.best.shape[1]]
        ranking = scores.masked_fill(ended, -math.inf).sort(descending=True, stable=True)
        self.scores, kept = ranking.values[:, : self.size], ranking.indices[:, : self.size]
        self.active &= self.scores[:, :1] / horizon**self.length_penalty > self.best[:, -1:]
        if self.early_stopping:
            self.active &= self.best[:, -1:] == -math.inf
        self.history.append((*successors, kept, finals))
        self.rows, origins = self.extended(beams.gather(1, kept), tokens.gather(1, kept))
        return origins

    def is_done(self) -> bool:
        """This waits for the device."""
        return not self.active.any()

    def nbest(self, count: int) -> NBest:
        scores, beams, tokens, kept, finals = (torch.stack(parts, 1).cpu() for parts in zip(*self.history, strict=True))
        best, indices = (part[:, :count] for part in finals.flatten(1).sort(descending=True, stable=True))
        last, slot = indices // self.size, indices % self.size
        slots, current = [], slot
        for t in reversed(range(len(self.history))):
            current = torch.where(last == t, slot, current)
            slots.append(current)
            current = kept[:, t - 1].gather(1, beams[:, t].gather(1, current))
        trail = torch.stack(slots[::-1], 1)
        steps = Successors(*(part.gather(2, trail).mT for part in (scores, beams, tokens)))
        return NBest(best, (last + 1) * (best != -math.inf), steps)
