"""From a recording to its words."""

import dataclasses
import functools
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any

import torch
from numpy.typing import ArrayLike

from pathsum._core import checks
from pathsum.speech import audio as audio_io
from pathsum.speech import decoding, languages, searches
from pathsum.speech.edges import EdgeRefiner
from pathsum.speech.envelope import Envelope
from pathsum.speech.models import families, hub
from pathsum.speech.pipeline import Job, Pipeline, Progress, Task
from pathsum.speech.transcripts import Transcript
from pathsum.text.ngram import NgramLM
from pathsum.text.symbols import Symbols
from pathsum.wfst import Decoder, Graph
from pathsum.wfst.graph import read_for_model

GRAPH_BONUS = 5.0
MAX_NBEST = 128
BEAM_OPTIONS = ("beam_size", "lm_weight", "word_bonus", "unknown_penalty", "boost_weight")

Boost = Mapping[Any, float] | Iterable[str]
Sound = str | os.PathLike[str] | ArrayLike


class Recognizer:
    """A model with its search, for the commands and for `Transcriber`, whose arguments it takes."""

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        graph: Graph | str | os.PathLike[str] | None = None,
        words: Symbols | None = None,
        lm: NgramLM | str | os.PathLike[str] | None = None,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
        language: str | None = None,
        encoding: str | None = None,
        refine_edges: bool = True,
        **search: Any,
    ) -> None:
        for name in [*search, *["lm"] * (lm is not None)]:
            if (name in (*BEAM_OPTIONS, "lm")) != (graph is None):
                what = (
                    "an option of a graph's search, and needs a graph" if graph is None else "not for use with a graph"
                )
                raise ValueError(f"{name} is {what}")
        if words is not None and (graph is None or isinstance(graph, Graph)):
            raise ValueError("words goes with a graph that is given as a file")
        if lm is not None:  # Before the model's slow load.
            search["lm"] = lm if isinstance(lm, NgramLM) else NgramLM(lm, encoding=encoding)
        name = hub.default_for_transcribing(graph is not None) if model is None else os.fspath(model)
        self.model = loaded = families.load(name, device, language, dtype)
        if language is not None and not loaded.has_adapters:
            raise ValueError(
                f"language is {language!r}, but the model has no adapters: leave it out if the model knows that "
                "language, or else choose one that does"
            )
        self._refine_edges, self._is_english = refine_edges, languages.may_be_english(language)
        self.graph_decoder, self._greedy = None, searches.greedy(loaded)
        self._beam = functools.lru_cache(2)(functools.partial(searches.beam, loaded, **search))
        self._is_greedy = graph is not None or not search.keys() & {"lm", "beam_size"}
        if graph is not None:
            if loaded.is_transducer:
                raise ValueError(
                    f"model {name}: is a transducer, and a graph needs a CTC model: give lm (--lm) instead"
                )
            fitted = read_for_model(graph, words, loaded.vocabulary, encoding)
            self.graph_decoder = Decoder(fitted.to(loaded.device), **search)
        elif search:
            self._beam(1)

    def decoder_for(self, boost: Boost | None, nbest: int | None) -> tuple[Any, Any]:
        """The search, and `boost` as it takes it. A bad phrase is found here, before the model's slow work."""
        if isinstance(boost, str):
            raise TypeError(f"boost must be a list of phrases, not {boost!r:.60}")
        phrases = (boost if isinstance(boost, Mapping | None) else list(boost)) or None
        if self.graph_decoder is not None:
            if nbest is not None:
                raise ValueError("with a graph, the best texts are the lattice's: give lattice_beam in place of nbest")
            bonuses = dict.fromkeys(phrases, GRAPH_BONUS) if isinstance(phrases, list) else phrases
            self.graph_decoder.open(boost=bonuses).close()
            return self.graph_decoder, bonuses
        count = 1 if nbest is None else checks.int_in_range("nbest", nbest, 1, MAX_NBEST)
        if self._is_greedy and not phrases and count == 1:
            return self._greedy, None
        decoder = self._beam(count)
        decoder.decode(torch.zeros(1, 1, self.model.width, device=self.model.device), boost=phrases)
        return decoder, phrases

    def job(self, task: Task, source: audio_io.Source, progress: Progress | None = None) -> Job[Task]:
        return Job(task, source, keeps_frames=self.graph_decoder is not None, progress=progress)

    def run(
        self, groups: Iterable[Iterable[Job[Task]]], boost: Boost | None, nbest: int | None
    ) -> Generator[tuple[Task, Transcript | Exception], None, None]:
        """Each job's transcript or error, in order."""
        decoder, phrases = self.decoder_for(boost, nbest)
        search = self._greedy.decode if self.graph_decoder else functools.partial(decoder.decode, boost=phrases)
        for job in Pipeline(self.model, search).run(groups):
            try:
                yield job.task, job.error or self._transcript(job, phrases, nbest)
            except ValueError as error:
                yield job.task, error

    def refined(self, found: Transcript, start: float, seconds: float, envelope: Envelope | None) -> Transcript:
        if not self._refine_edges:
            return found
        refiner = EdgeRefiner(self.model.timing, start, seconds, envelope, self._is_english)
        return dataclasses.replace(found, words=refiner.refine_words(found.words))

    def _transcript(self, job: Job[Task], boost: Any, nbest: int | None) -> Transcript:
        model, decoder, audio = self.model, self.graph_decoder, job.audio
        clock = decoding.Clock(model.frame_seconds, audio.start)
        if decoder is None or not len(job.frames):
            found = decoding.transcript_of(job.words, job.hypotheses, clock, nbest)
        else:
            decoder.advance([stream := decoder.open(boost=boost)], job.frames[None])
            emissions = decoding.Emissions(job.frames, model.vocabulary, *clock)
            found = decoding.graph_transcript(emissions, decoder.graph, stream.finish(), audio.name)
        found = self.refined(found, audio.start, audio.seconds, job.envelope)
        times: dict[str, Any] = {"start": audio.start, "end": round(audio.start + audio.seconds, 6)}
        return dataclasses.replace(found, warnings=audio.warnings, audio=audio.recording, **times)


class Transcriber:
    """Turns recordings into words with times. It holds the model, so make one and use it often.

    Args:
        model: a Hugging Face model's name, or its folder. By default it is nvidia/parakeet-tdt-0.6b-v3, a download of
            2.5 GB; with a graph, facebook/wav2vec2-base-960h.
        graph: a decoding graph for a CTC model, or its file.
        words: the words of a graph in an OpenFst file.
        lm: in place of a graph, an n-gram model for a beam search: a `pathsum.search.NgramLM`, or its file.
        device: where the model and the search run; the GPU by default, if there is one.
        dtype: that of the model's arithmetic; by default float16 on a GPU, and float32 elsewhere.
        language: chooses the adapter of a model such as MMS.
        encoding: that of the graph's or the n-gram model's text files, if they have no byte-order mark.
        refine_edges: as for `Aligner`.
        search: with a graph, options of `pathsum.wfst.Decoder`; a `lattice_beam` gives each transcript a lattice, and
            each word a confidence. Without one: `beam_size`, `lm_weight`, `word_bonus`, `unknown_penalty` and
            `boost_weight`, as in `pathsum.search.CTCDecoder`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        graph: Graph | str | os.PathLike[str] | None = None,
        words: Symbols | None = None,
        lm: NgramLM | str | os.PathLike[str] | None = None,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
        language: str | None = None,
        encoding: str | None = None,
        refine_edges: bool = True,
        **search: Any,
    ) -> None:
        options: dict[str, Any] = {"device": device, "dtype": dtype, "language": language, "encoding": encoding}
        self._recognizer = Recognizer(
            model, graph=graph, words=words, lm=lm, refine_edges=refine_edges, **options, **search
        )

    def transcribe(
        self,
        audio: Sound,
        *,
        sample_rate: int | None = None,
        channel: int | None = None,
        track: int | str | None = None,
        boost: Boost | None = None,
        nbest: int | None = None,
        progress: Progress | None = None,
    ) -> Transcript:
        """Transcribe a file, or one channel of samples with their `sample_rate`.

        `boost` lists phrases to favour, or maps them to bonuses; with a graph they are its words. `nbest` asks for up
        to so many texts. The other arguments are those of `Aligner.align`.

        Raises:
            ValueError: for a file that cannot be understood, or a graph that has no path as long as the audio.
            OSError: for a file that cannot be read.
        """
        source = audio_io.source(audio, sample_rate, self._recognizer.model.sample_rate, channel, track)
        (found,) = self._transcripts([self._recognizer.job(None, source, progress)], boost, nbest)
        return found

    def transcribe_many(
        self,
        recordings: Iterable[Sound],
        *,
        sample_rate: int | None = None,
        channel: int | None = None,
        track: int | str | None = None,
        boost: Boost | None = None,
        nbest: int | None = None,
    ) -> Iterator[Transcript]:
        """What `transcribe` gives for each, in order. They share batches, which is many times faster on a GPU.

        `recordings` is read ahead, in another thread. One that fails raises its error in its turn.
        """
        if isinstance(recordings, str | os.PathLike):
            raise TypeError("recordings must be a list of files or of samples: `transcribe` takes one")

        def job(audio: Sound) -> Job[None]:
            try:
                source = audio_io.source(audio, sample_rate, self._recognizer.model.sample_rate, channel, track)
            except (OSError, ValueError) as error:
                return Job(None, error)
            return self._recognizer.job(None, source)

        return self._transcripts(map(job, recordings), boost, nbest)

    def _transcripts(self, jobs: Iterable[Job[None]], boost: Boost | None, nbest: int | None) -> Iterator[Transcript]:
        for _, found in self._recognizer.run([jobs], boost, nbest):
            if isinstance(found, Exception):
                raise found
            yield found
