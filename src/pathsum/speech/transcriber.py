"""From a recording to its words."""

import dataclasses
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pathsum.align.spans import merge_tokens
from pathsum.speech.alignment import Word
from pathsum.speech.audio import samples_of
from pathsum.speech.model import DEFAULT_MODEL, SHORTEST_SECONDS, AcousticModel, Progress, choose_device
from pathsum.wfst import Decoder, Graph, saved
from pathsum.wfst.symbols import Symbols

ACOUSTIC_SCALE = 2.0
"""A CTC model knows some of the language itself, so the language model gets the usual half weight."""

Spans = list[tuple[str, tuple[int, int]]]


@dataclasses.dataclass(frozen=True)
class Transcript:
    """What was said. `reached_final` is false if the graph's search ended inside a word or a sentence."""

    words: tuple[Word, ...]
    reached_final: bool = True

    @property
    def text(self) -> str:
        return " ".join(word.word for word in self.words)


class Transcriber:
    """Turns recordings into words with times. It holds the model and the graph, so make one and use it often.

    Args:
        model: a Hugging Face CTC model's name, or its folder.
        graph: a decoding graph for that model, or its file. Without one, each frame takes its likeliest token.
        words: the words of a graph in an OpenFst file.
        device: where the model and the search run; the GPU by default, if there is one.
        search: options of `pathsum.wfst.Decoder`. Here `acoustic_scale` is 2 by default.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        graph: Graph | str | os.PathLike[str] | None = None,
        words: Symbols | None = None,
        device: str | torch.device | None = None,
        **search: Any,
    ) -> None:
        if graph is None and search:
            raise ValueError(f"{next(iter(search))} is an option of the search, and needs a graph")
        if words is not None and (graph is None or isinstance(graph, Graph)):
            raise ValueError("words goes with a graph that is given as a file")
        self._model, self._decoder = AcousticModel(model, choose_device(device)), None
        if graph is not None:
            self._graph = self._fitting(graph, words).to(self._model.device)
            self._decoder = Decoder(self._graph, **{"acoustic_scale": ACOUSTIC_SCALE, **search})

    def _fitting(self, given: Graph | str | os.PathLike[str], words: Symbols | None) -> Graph:
        tokens = self._model.speller.tokens
        if isinstance(given, Graph):
            name, graph = "the graph", given
        else:
            roles: dict[str, Any] = {
                "blank": tokens.blank,
                "separator": tokens.separator,
                "word_starts": tokens.word_starts,
            }
            name, graph = str(given), Graph.read(given, words, **{} if saved.holds_one(Path(given)) else roles)
        if graph.words is None:
            raise ValueError(f"{name}: has no names for its words: give its words.txt (--words)")
        if graph._most_column >= len(tokens.names):
            raise ValueError(f"{name}: reads {graph._most_column + 1} columns, but the model has {len(tokens.names)}")
        if graph._alphabet.blank not in (None, tokens.blank):
            raise ValueError(f"{name}: its blank is column {graph._alphabet.blank}, but the model's is {tokens.blank}")
        for token, column in tokens.ordinary.items():
            if (own := (graph._alphabet.tokens or ())[column : column + 1]) and own[0].casefold() != token.casefold():
                raise ValueError(f"{name}: is for another model: its token {column} is {own[0]!r}, not {token!r}")
        return graph

    def transcribe(
        self,
        audio: str | os.PathLike[str] | ArrayLike,
        *,
        sample_rate: int | None = None,
        progress: Progress | None = None,
    ) -> Transcript:
        """Transcribe a file, or one channel of samples with their `sample_rate`.

        `progress` is called with the seconds of audio done, and the seconds in all.

        Raises:
            ValueError: for a file that cannot be understood, or a graph that has no path as long as the audio.
            OSError: for a file that cannot be read.
        """
        name, samples = samples_of(audio, sample_rate, self._model.rate)
        if len(samples) < SHORTEST_SECONDS * self._model.rate:
            return Transcript(())
        scores = self._model.emissions(samples, progress)
        if not scores.amax(1).isfinite().all():
            raise ValueError(f"{name}: the model gives no finite scores for it")
        if self._decoder is None:
            columns = scores.argmax(1)
            return Transcript(self._timed(self._greedy(columns), columns, scores))
        (best,) = self._decoder.decode(scores[None])
        if not math.isfinite(best.cost):
            raise ValueError(
                f"{name}: no path of the graph survived past {self._model.seconds(best.statistics.frames)} s"
            )
        columns = torch.tensor(self._graph._alphabet.columns_of(best.labels), device=scores.device)
        words = self._timed(list(zip(best.spellings, best.spans, strict=True)), columns, scores)
        return Transcript(words, best.reached_final)

    def _greedy(self, columns: Tensor) -> Spans:
        tokens, words, is_apart = self._model.speller.tokens, Spans(), True
        starts = set(tokens.word_starts)
        for span in merge_tokens(columns, torch.zeros(len(columns), device=columns.device), tokens.blank):
            # Without separators or marks, nothing tells where words end, so each token stands alone.
            is_apart |= (
                span.token == tokens.separator or span.token in starts or (tokens.separator is None and not starts)
            )
            if piece := tokens.pieces[span.token]:
                text, (start, _) = ("", (span.start, 0)) if is_apart else words.pop()
                words.append((text + piece, (start, span.end)))
                is_apart = False
        return words

    def _timed(self, words: Spans, columns: Tensor, scores: Tensor) -> tuple[Word, ...]:
        tokens, seconds = self._model.speller.tokens, self._model.seconds
        chances = scores.gather(1, columns[:, None].long())[:, 0].exp().cpu().numpy()
        is_heard = ~np.isin(columns.cpu().numpy(), [tokens.blank, -1 if tokens.separator is None else tokens.separator])
        timed = []
        for text, (start, end) in words:
            heard = chances[start:end][is_heard[start:end]]
            timed.append(Word(text, seconds(start), seconds(end), round(float(heard.mean()) if len(heard) else 0.0, 6)))
        return tuple(timed)
