"""A batch's hypotheses and their history, which live on the host between chunks."""

import itertools
import math
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pathsum import kernels
from pathsum.kernels.fusion.layout import FusionTables
from pathsum.kernels.transducer_search import layout
from pathsum.kernels.transducer_search.layout import Beams, SearchConfig
from pathsum.search.fusion import ShallowFusion
from pathsum.search.hypotheses import TimedHypothesis
from pathsum.search.phrases import Boost
from pathsum.text.vocabulary import Vocabulary

MAX_ENTRIES, MAX_PIECE = 1 << 23, 4096
"""The history that one run may need at worst, and its frames. A longer chunk is taken in pieces."""


class Search(Protocol):
    config: SearchConfig

    def run(self, beams: Beams, encoder_out: Tensor) -> None:
        """Go on until no hypothesis is due."""


class HostBeams:
    def __init__(
        self, batch: int, size: int, vocabulary: Vocabulary | None, fusion: ShallowFusion | None, boost: Boost | None
    ) -> None:
        self.batch, self.vocabulary, self.fusion, self.blank, self.blanks = batch, vocabulary, fusion, 0, 1
        self.memory = np.zeros(batch * (layout.UTTERANCE_FIELDS + size * layout.HYPOTHESIS_FIELDS), np.int64)
        self.utterances, self.hypotheses = layout.tables_in(self.memory, batch)
        self.hypotheses.view(np.float64)[:, 1:, layout.SCORE], self.hypotheses[..., layout.ENTRY] = -np.inf, -1
        self.hypotheses[..., layout.PARENT] = np.arange(batch * size).reshape(batch, size)
        self.history = np.empty((batch, 0, layout.ENTRY_FIELDS), np.int32)
        self.tables: FusionTables | None = None
        if fusion and (prepared := fusion.prepare(boost, batch)).tables.mode:
            self.tables, self.hypotheses[..., layout.FUSION_STATE :] = prepared.tables, prepared.start.numpy()[:, None]
        self.tables_on_device: FusionTables | None = None

    @property
    def frames(self) -> NDArray[np.int64]:
        """How many each utterance has been given."""
        return self.utterances[:, layout.END]

    def begin(self, config: SearchConfig, start_token: int, device: torch.device) -> None:
        self.hypotheses[..., layout.LABEL], self.blank, self.blanks = start_token, config.blank, config.blanks
        if self.fusion and self.tables:
            self.tables_on_device = self.fusion.on_device(self.tables, device)

    def advance(self, search: Search, chunk: Tensor, lengths: NDArray[np.int64]) -> None:
        entries_a_frame, longest = search.config.beam_size * search.config.max_symbols, int(lengths.max())
        piece, device = min(max(MAX_ENTRIES // (self.batch * entries_a_frame), 1), MAX_PIECE), kernels_device(chunk)
        for first in range(0, longest, piece):
            self.utterances[:, layout.FIRST], self.utterances[:, layout.ENTRIES] = self.frames, 0
            self.utterances[:, layout.END] += np.minimum(np.maximum(lengths - first, 0), piece)
            shape = self.batch, min(longest - first, piece) * entries_a_frame, layout.ENTRY_FIELDS
            on_host, history = torch.from_numpy(self.memory), torch.empty(shape, dtype=torch.int32, device=device)
            memory = on_host.to(device, non_blocking=True)
            beams = Beams(self.batch, memory, history, self.history.shape[1], self.tables_on_device)
            search.run(beams, chunk[:, first : first + piece])
            on_host.copy_(memory)
            added = history[:, : self.utterances[:, layout.ENTRIES].max()].numpy(force=True)
            self.history = np.concatenate([self.history, added], 1)

    def _ranked(self, has_ended: bool) -> list[list[tuple[float, int]]]:
        """Each utterance's scores and last entries, best first. Equal tokens merge, whatever their frames."""
        scores = self.hypotheses.view(np.float64)[..., layout.SCORE]
        if has_ended and self.tables:
            scores = scores + kernels.on_host("transducer_search.cpu_history").end_scores(self.hypotheses, self.tables)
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

    def results(self, has_ended: bool, with_blanks: bool = False) -> list[list[TimedHypothesis]]:
        ranked = self._ranked(has_ended)
        owners = np.repeat(np.arange(self.batch), [len(beam) for beam in ranked])
        last_entries = np.array([entry for beam in ranked for _, entry in beam], np.int64)
        paths, offsets = kernels.on_host("transducer_search.cpu_history").trace(
            self.history, owners, last_entries, self.blank, 0 if with_blanks else self.blanks
        )

        def rows(number: int) -> NDArray[np.int32]:
            found: NDArray[np.int32] = paths[offsets[number] : offsets[number + 1]]
            return found

        numbers, deferred = itertools.count(), TimedHypothesis.deferred
        return [[deferred(rows, next(numbers), score, self.vocabulary) for score, _ in beam] for beam in ranked]

    def best_steps(self) -> list[list[tuple[int, int]]]:
        """Blanks of one frame fill the gaps between the history's entries."""
        found, blank = [], [(self.blank, 1)]
        for (best, *_), end in zip(self.results(False, with_blanks=True), self.frames.tolist(), strict=True):
            steps, now = list[tuple[int, int]](), 0
            for token, frame, duration in zip(best.tokens, best.frames, best.durations, strict=True):
                steps += [*blank * (frame - now), (token, duration)]
                now = frame + duration
            found.append(steps + blank * (end - now))
        return found


def kernels_device(frames: Tensor) -> torch.device:
    return frames.device if frames.is_cuda else torch.device("cpu")
