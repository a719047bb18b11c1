"""From a recording to its words."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import ArrayLike

from pathsum._core.checks import choose_device
from pathsum.speech import audio as audio_io
from pathsum.speech import decoding
from pathsum.speech.models.ctc import DEFAULT_MODEL, MIN_SECONDS, CtcModel, Progress
from pathsum.speech.results import Transcript
from pathsum.text.symbols import Symbols
from pathsum.wfst import Decoder, Graph
from pathsum.wfst.graph import read_for_model


class Transcriber:
    """Turns recordings into words with times. It holds the model and the graph, so make one and use it often.

    Args:
        model: a Hugging Face CTC model's name, or its folder.
        graph: a decoding graph for that model, or its file. Without one, decoding is greedy.
        words: the words of a graph in an OpenFst file.
        device: where the model and the search run; the GPU by default, if there is one.
        language: chooses the adapter of a model such as MMS.
        encoding: that of the graph's text files, if they have no byte-order mark; UTF-8 by default.
        search: options of `pathsum.wfst.Decoder`. A `lattice_beam` gives each transcript a lattice, and each word a
            confidence.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        graph: Graph | str | os.PathLike[str] | None = None,
        words: Symbols | None = None,
        device: str | torch.device | None = None,
        language: str | None = None,
        encoding: str | None = None,
        **search: Any,
    ) -> None:
        if graph is None and search:
            raise ValueError(f"{next(iter(search))} is an option of the search, and needs a graph")
        if words is not None and (graph is None or isinstance(graph, Graph)):
            raise ValueError("words goes with a graph that is given as a file")
        self.model, self.decoder = CtcModel(model, choose_device(device), language), None
        if language is not None and not self.model.has_adapters:
            raise ValueError(f"language is {language!r}, but the model has no adapters: choose a model for it")
        if graph is not None:
            fitted = read_for_model(graph, words, self.model.vocabulary, encoding)
            self.decoder = Decoder(fitted.to(self.model.device), **search)

    def transcribe(
        self,
        audio: str | os.PathLike[str] | ArrayLike,
        *,
        sample_rate: int | None = None,
        channel: int | None = None,
        track: int | str | None = None,
        boost: Mapping[Any, float] | None = None,
        progress: Progress | None = None,
    ) -> Transcript:
        """Transcribe a file, or one channel of samples with their `sample_rate`.

        `boost` maps words of the graph to bonuses. The other arguments are those of `Aligner.align`.

        Raises:
            ValueError: for a file that cannot be understood, or a graph that has no path as long as the audio.
            OSError: for a file that cannot be read.
        """
        model, decoder = self.model, self.decoder
        if boost and decoder is None:
            raise ValueError("boost needs a graph")
        sound = audio_io.load(audio, sample_rate, model.sample_rate, channel, track)
        if sound.seconds < MIN_SECONDS:
            return Transcript(())
        stream = decoder.open(boost=boost) if decoder else None  # A bad boost is found before the model's slow work.
        log_probs = model.emissions(sound.samples, progress)
        emissions = decoding.Emissions(log_probs, model.vocabulary, model.frame_seconds, sound.start)
        if decoder is None or stream is None:
            found = decoding.greedy_transcript(emissions)
        else:
            decoder.advance([stream], log_probs[None])
            found = decoding.graph_transcript(emissions, decoder.graph, stream.finish(), sound.name)
        return dataclasses.replace(found, warnings=sound.warnings)
