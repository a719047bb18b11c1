"""A batch's hypotheses and their history, which live on the host between chunks."""

import functools
import math
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pathsum import kernels
from pathsum.kernels.transducer_search import layout
from pathsum.kernels.transducer_search.layout import Beams, SearchConfig
from pathsum.search.fusion import Prepared
from pathsum.search.hypotheses import TimedHypothesis
from pathsum.text.vocabulary import Vocabulary

MAX_ENTRIES, MAX_PIECE = 1 << 23, 4096
"""The history that one run may need at worst, and its frames. A longer chunk is taken in pieces."""


class Search(Protocol):
    def run(self, beams: Beams, encoder_out: Tensor) -> None:
        """Go on until no hypothesis is due."""


class HostBeams:
    def __init__(self, batch: int, config: SearchConfig, start: int, fusion: Prepared | None) -> None:
        self.batch, self.config, rows = batch, config, batch * config.beam_size
        self.memory = np.zeros(batch * layout.UTTERANCE_FIELDS + rows * layout.HYPOTHESIS_FIELDS, np.int64)
        self.utterances, self.hypotheses = layout.tables_in(self.memory, batch)
        self.hypotheses.view(np.float64)[:, 1:, layout.SCORE] = -np.inf
        self.hypotheses[..., layout.ENTRY], self.hypotheses[..., layout.LABEL] = -1, start
        self.hypotheses[..., layout.PARENT] = np.arange(rows).reshape(batch, -1)
        self.history = np.empty((batch, 0, layout.ENTRY_FIELDS), np.int32)
        self.fusion = fusion.tables if fusion else None
        if fusion:
            self.hypotheses[..., layout.FUSION_STATE :] = fusion.start.numpy()[:, None]

    def advance(self, search: Search, chunk: Tensor, lengths: NDArray[np.int64], device: torch.device) -> None:
        entries_a_frame, longest = self.config.beam_size * self.config.max_symbols, int(lengths.max())
        piece = min(max(MAX_ENTRIES // (self.batch * entries_a_frame), 1), MAX_PIECE)
        for first in range(0, longest, piece):
            self.utterances[:, layout.FIRST], self.utterances[:, layout.ENTRIES] = self.utterances[:, layout.END], 0
            self.utterances[:, layout.END] += np.minimum(np.maximum(lengths - first, 0), piece)
            shape = self.batch, min(longest - first, piece) * entries_a_frame, layout.ENTRY_FIELDS
            on_host, history = torch.from_numpy(self.memory), torch.empty(shape, dtype=torch.int32, device=device)
            beams = Beams(
                self.batch, on_host.to(device, non_blocking=True), history, self.history.shape[1], self.fusion
            )
            search.run(beams, chunk[:, first:] if first else chunk)
            kernels.load("transducer_search", device).score_ends(beams, self.config)
            on_host.copy_(beams.memory)
            added = history[:, : self.utterances[:, layout.ENTRIES].max()].numpy(force=True)
            self.history = np.concatenate([self.history, added], 1)

    def score_ends(self) -> None:
        """For beams that have never advanced, with their tables on the host."""
        beams = Beams(self.batch, torch.from_numpy(self.memory), torch.from_numpy(self.history), 0, self.fusion)
        kernels.on_host("transducer_search.cpu").score_ends(beams, self.config)

    def _ranked(self, scores: NDArray[np.float64]) -> list[list[tuple[float, int]]]:
        """Each utterance's scores and last entries, best first. Equal tokens merge, whatever their frames."""
        hashes, entries = self.hypotheses[..., layout.HASH].tolist(), self.hypotheses[..., layout.ENTRY].tolist()
        ranked = []
        for beam in map(zip, scores.tolist(), hashes, entries):
            merged = dict[int, tuple[float, int]]()
            for score, tokens, entry in sorted(beam, key=lambda hypothesis: -hypothesis[0]):
                if score == -math.inf:
                    continue
                if tokens in merged:
                    total, entry = merged[tokens]
                    score = total + math.log1p(math.exp(score - total))
                merged[tokens] = score, entry
            ranked.append(sorted(merged.values(), key=lambda hypothesis: -hypothesis[0]))
        return ranked

    def results(
        self, vocabulary: Vocabulary | None, has_ended: bool, with_blanks: bool = False
    ) -> list[list[TimedHypothesis]]:
        as_floats = self.hypotheses.view(np.float64)
        ranked = self._ranked(as_floats[..., layout.SCORE] + (as_floats[..., layout.FINAL] if has_ended else 0))
        owners = np.repeat(np.arange(self.batch), [len(beam) for beam in ranked])
        last_entries = np.array([entry for beam in ranked for _, entry in beam], np.int64)
        paths, offsets = kernels.on_host("transducer_search.cpu_history").trace(
            self.history, owners, last_entries, self.config.blank, 0 if with_blanks else self.config.blanks
        )
        spans = map(slice, offsets[:-1].tolist(), offsets[1:].tolist())
        return [
            [
                TimedHypothesis.deferred(functools.partial(paths.__getitem__, span), score, vocabulary)
                for (score, _), span in zip(beam, spans, strict=False)
            ]
            for beam in ranked
        ]

    def best_steps(self) -> list[list[tuple[int, int]]]:
        """Blanks of one frame fill the gaps between the history's entries."""
        found, blank = [], [(self.config.blank, 1)]
        for (best, *_), end in zip(
            self.results(None, True, True), self.utterances[:, layout.END].tolist(), strict=True
        ):
            steps, now = [], 0
            for token, frame, duration in zip(best.tokens, best.frames, best.durations, strict=True):
                steps += [*blank * (frame - now), (token, duration)]
                now = frame + duration
            found.append(steps + blank * (end - now))
        return found
