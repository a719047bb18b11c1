"""The search that suits a model, without a graph. All have the methods of `pathsum.search`'s decoders."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pathsum import search
from pathsum.integrations import parakeet
from pathsum.search.hypotheses import TimedHypothesis
from pathsum.speech.models.base import Model
from pathsum.text.vocabulary import Vocabulary

CTC_BEAM_SIZE, TRANSDUCER_BEAM_SIZE = 16, 4


class GreedyCtc:
    """Each frame's best token."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def _hypothesis(self, path: NDArray[np.int64], log_probs: NDArray[np.float32]) -> TimedHypothesis:
        starts = np.flatnonzero(np.diff(path, prepend=-1))
        durations, is_label = np.diff(starts, append=len(path)), path[starts] != self._vocabulary.blank
        means = np.add.reduceat(np.exp(log_probs, dtype=np.float64), starts) / durations
        tokens, frames, runs, probs = (each[is_label].tolist() for each in (path[starts], starts, durations, means))
        return TimedHypothesis(tokens, frames, runs, probs, float(log_probs.sum()), self._vocabulary)

    def decode(self, log_probs: Tensor, lengths: list[int], boost: None = None) -> list[list[TimedHypothesis]]:
        best, paths = (each.cpu().numpy() for each in log_probs.max(2))
        return [[self._hypothesis(paths[b, :length], best[b, :length])] for b, length in enumerate(lengths)]

    def open(self, boost: None = None) -> "_GreedyStream":
        return _GreedyStream(self, len(self._vocabulary.names))


class _GreedyStream:
    def __init__(self, decoder: GreedyCtc, columns: int) -> None:
        self._decoder, self._log_probs = decoder, torch.zeros(1, 0, columns)

    def advance(self, chunk: Tensor) -> list[list[TimedHypothesis]]:
        self._log_probs = torch.cat([self._log_probs, chunk.cpu()], 1)
        return self.finish()

    def finish(self) -> list[list[TimedHypothesis]]:
        return self._decoder.decode(self._log_probs, [self._log_probs.shape[1]])


def greedy(model: Model) -> Any:
    return (
        parakeet.decoder_for(model.network, tokens=model.vocabulary)
        if model.is_transducer
        else GreedyCtc(model.vocabulary)
    )


def beam(model: Model, at_least: int = 1, **options: Any) -> Any:
    """`options` are those of the model's decoder. `at_least` widens the default beam."""
    options = {"beam_size": max(TRANSDUCER_BEAM_SIZE if model.is_transducer else CTC_BEAM_SIZE, at_least)} | options
    if model.is_transducer:
        return parakeet.decoder_for(model.network, tokens=model.vocabulary, **options)
    return search.CTCDecoder(model.vocabulary, **options)
