"""From a recording to its words."""

import os
from pathlib import Path
from typing import Any

import torch
from numpy.typing import ArrayLike

from pathsum._core.checks import choose_device
from pathsum.speech import transcript
from pathsum.speech.audio import recorded
from pathsum.speech.model import DEFAULT_MODEL, SHORTEST_SECONDS, AcousticModel, Progress
from pathsum.speech.transcript import Transcript
from pathsum.text.symbols import Symbols
from pathsum.wfst import Decoder, Graph
from pathsum.wfst.boosts import Bonuses
from pathsum.wfst.io import graph_file as saved

ACOUSTIC_SCALE = 2.0
"""A CTC model knows some of the language itself, so the language model gets the usual half weight."""


class Transcriber:
    """Turns recordings into words with times. It holds the model and the graph, so make one and use it often.

    Args:
        model: a Hugging Face CTC model's name, or its folder.
        graph: a decoding graph for that model, or its file. Without one, each frame takes its likeliest token.
        words: the words of a graph in an OpenFst file.
        device: where the model and the search run; the GPU by default, if there is one.
        search: options of `pathsum.wfst.Decoder`. Here `acoustic_scale` is 2 by default, and a
            `lattice_beam` gives each transcript a lattice and each word a confidence.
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
            self._decoder = Decoder(
                self._fitting(graph, words).to(self._model.device), **{"acoustic_scale": ACOUSTIC_SCALE, **search}
            )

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
        boost: Bonuses | None = None,
        progress: Progress | None = None,
    ) -> Transcript:
        """Transcribe a file, or one channel of samples with their `sample_rate`.

        `boost` maps words of the graph to bonuses. `progress` is called with the seconds of audio done, and the
        seconds in all.

        Raises:
            ValueError: for a file that cannot be understood, or a graph that has no path as long as the audio.
            OSError: for a file that cannot be read.
        """
        if boost and self._decoder is None:
            raise ValueError("boost needs a graph")
        name, samples, _ = recorded(audio, sample_rate, self._model.rate)
        if len(samples) < SHORTEST_SECONDS * self._model.rate:
            return Transcript(())
        if self._decoder is None:
            return transcript.greedy(self._model, self._model.emissions(samples, progress))
        stream = self._decoder.open(boost=boost)  # A bad boost is found before the model's slow work.
        self._decoder.advance([stream], (scores := self._model.emissions(samples, progress))[None])
        return transcript.searched(self._model, self._decoder._graph, stream.finish(), scores, name)
