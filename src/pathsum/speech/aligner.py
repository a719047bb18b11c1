"""Aligning a recording with its text."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pathsum._core import checks
from pathsum.align.lines import MAX_CELLS
from pathsum.speech import audio as audio_io
from pathsum.speech import (
    confidence,
    formats,
    languages,
    pronunciations,
    searches,
    transducer_alignment,
    word_alignment,
)
from pathsum.speech.audio import Audio
from pathsum.speech.decoding import Emissions
from pathsum.speech.edges import EdgeRefiner, Timing
from pathsum.speech.envelope import Envelope
from pathsum.speech.formats import native
from pathsum.speech.models import emissions, families, hub
from pathsum.speech.models.base import Model
from pathsum.speech.models.parakeet import ParakeetTransducer
from pathsum.speech.pipeline import Job, Pipeline, Progress
from pathsum.speech.results import AlignedText
from pathsum.speech.text import parse, verbalize
from pathsum.speech.text.lexicon import Lexicon, LexiconTokenizer
from pathsum.speech.text.parse import ParsedText
from pathsum.speech.text.tokenize import Tokenizer, UnigramTokenizer, spoken_parts
from pathsum.speech.windows import MIN_SECONDS
from pathsum.text.vocabulary import folded

ENVELOPE_RATE = 16_000

MAX_HOST_FRAMES = 5000


@dataclasses.dataclass(frozen=True)
class Alignment(AlignedText):
    """Every word of a text, in order. `start` and `end` bound the audio that was searched."""

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the format that the name's ending asks for. Without `overwrite`, replace only pathsum's own output."""
        formats.save(self, Path(path), overwrite)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Alignment":
        """Read the JSON that `save` wrote."""
        return Alignment(**vars(native.read(Path(path))))


@dataclasses.dataclass(frozen=True)
class AlignConfig:
    language: str | None = None
    skip_lines: bool = True
    gap_penalty: float = 3.0
    refine_edges: bool = True
    lexicon: Lexicon | None = None

    def __post_init__(self) -> None:
        checks.as_float("gap_penalty", self.gap_penalty)
        verbalize.check_language(self.language)

    def tokenizer(self, own: Tokenizer) -> Tokenizer:
        """The lexicon takes the place of a model's own."""
        return own if self.lexicon is None else LexiconTokenizer(self.lexicon, own.vocabulary)


class AlignmentTask:
    """A text that is tokenized for a model, and the audio that it is checked to fit before the model's slow work."""

    def __init__(
        self, text: ParsedText, audio: Audio, tokenizer: Tokenizer, frame_seconds: float, config: AlignConfig
    ) -> None:
        self.text, self.audio, self.frame_seconds, self.config = text, audio, frame_seconds, config
        self.tokenizer, self.vocabulary = tokenizer, tokenizer.vocabulary
        self.lines = word_alignment.spell_lines(text, tokenizer, verbalize.check_language(config.language))
        lines = [
            word_alignment.join_labels(line, [path.chosen for path in line], self.vocabulary.separator, trails=True)[0]
            for line in self.lines
        ]
        self._whole_frames = word_alignment.frames_needed([label for line in lines for label in line])
        self._line_frames = min(map(word_alignment.frames_needed, filter(None, lines)), default=0)
        if audio.seconds:  # A file need not state its length, and only the model knows its frames exactly.
            self._check_fit(int(audio.seconds / frame_seconds) + 2, config.skip_lines)

    def _check_fit(self, frames: int, skip_lines: bool) -> None:
        name, needed, seconds = self.text.name, self._whole_frames, self.audio.seconds
        if (self._line_frames if skip_lines else needed) > frames:
            raise ValueError(
                f"{name}: is too long for the audio: it needs {needed} frames ({needed * self.frame_seconds:.2f} s), "
                f"and the audio lasts {seconds:.2f} s; {confidence.MISMATCH}{self.audio.other_tracks}"
            )
        if frames * needed > MAX_CELLS:
            raise ValueError(f"{name}: is too much text to align with {seconds / 3600:.1f} hours at once")

    def _missing_words(self) -> list[str]:
        if not isinstance(self.tokenizer, LexiconTokenizer):
            return []
        lost = (path for line in self.lines for path in line if path.spellings == [word_alignment.WILDCARD])
        words = list(dict.fromkeys(folded("-".join(spoken_parts(path.word.forms[0])))[:40] for path in lost))
        return [self.tokenizer.missing(words)] if words else []

    def align(
        self,
        log_probs: Tensor,
        envelope: Envelope | None = None,
        timing: Timing | None = None,
        refine: Callable[[confidence.Scorer], None] | None = None,
    ) -> Alignment:
        """`refine` may give the words other frames and scores, once the lines are found."""
        audio, penalty, skip_lines = self.audio, float(self.config.gap_penalty), bool(self.config.skip_lines)
        self._check_fit(len(log_probs), skip_lines)
        aligner = word_alignment.WordAligner(log_probs, self.vocabulary, self.frame_seconds, self.lines, penalty)
        aligner.align(skip_lines)
        if not (is_found := any(path.spans for line in self.lines for path in line)):
            self._check_fit(len(log_probs), skip_lines=False)
            aligner.align(skip_lines=False)
        scores = Emissions(log_probs, self.vocabulary, self.frame_seconds, audio.start)
        if isinstance(self.tokenizer, LexiconTokenizer):
            pronunciations.choose(self.lines, self.tokenizer, scores, penalty + 1)
        scorer = confidence.Scorer(scores, self.lines)
        if refine is not None:
            refine(scorer)
        timing, is_english = timing or Timing.of(self.frame_seconds), languages.may_be_english(self.config.language)
        seconds = max(audio.seconds, (len(log_probs) - 1) * self.frame_seconds)  # The last frame may pass the end.
        refiner = EdgeRefiner(timing, audio.start, seconds, envelope, is_english)
        end = audio.start + max(audio.seconds, len(log_probs) * self.frame_seconds)
        found = scorer.result(self.text, end, is_found, refiner if self.config.refine_edges else None)
        warnings = (
            *(mismatch + audio.other_tracks for mismatch in found.warnings),
            *audio.warnings,
            *self._missing_words(),
        )
        return Alignment(**vars(dataclasses.replace(found, warnings=warnings, audio=audio.recording)))


class ModelAligner:
    """A model of any family, with what aligning needs beside it."""

    def __init__(self, model: Model, config: AlignConfig) -> None:
        self.model, self._config, self._search = model, config, searches.greedy(model).decode
        self._letters = transducer_alignment.LetterTokenizer(model.vocabulary) if model.is_transducer else None
        if model.is_transducer and config.lexicon is not None:
            raise ValueError(f"model {model.name}: is a transducer, and a lexicon needs a CTC model")
        self._tokenizer = self._letters or config.tokenizer(model.tokenizer)

    def pipeline(self, *, for_clips: bool = False) -> Pipeline:
        """The host aligns a clip sooner than it launches a GPU's kernels, and need not wait for the model's."""
        return Pipeline(self.model, self._search, to_host=for_clips and not self.model.is_transducer)

    def task(self, text: ParsedText, expected: Audio) -> AlignmentTask:
        if expected.seconds:
            _check_length(expected)
        frame_seconds = self.model.frame_seconds / (transducer_alignment.SUBFRAMES if self._letters else 1)
        return AlignmentTask(text, expected, self._tokenizer, frame_seconds, self._config)

    def align(self, task: AlignmentTask, job: Job[Any]) -> Alignment:
        """For a job that has been through the pipeline, and kept its frames."""
        _check_length(job.audio)
        task.audio = job.audio
        if len(job.frames) > MAX_HOST_FRAMES:
            job.frames = job.frames.to(self.model.device)
        if self._letters is None or not isinstance(self.model, ParakeetTransducer):
            return task.align(job.frames, job.envelope)
        heard = [each[0] for each in job.hypotheses]
        lattice = transducer_alignment.Lattice(self.model, job.frames, heard, self._letters)
        return task.align(lattice.letter_scores(), job.envelope, self.model.timing, lattice.refine)


def _check_length(audio: Audio) -> None:
    if audio.seconds < MIN_SECONDS:
        raise ValueError(f"{audio.name}: lasts less than {MIN_SECONDS} s, too short to align")


class Aligner:
    """Finds when each word of a text is said. It holds the model, so make one and use it often.

    Args:
        model: a Hugging Face model's name, or its folder: a CTC model, or Parakeet RNN-T or TDT.
        device: where the model and the search run; the GPU by default, if there is one.
        dtype: that of the model's arithmetic; by default float16 on a GPU, and float32 elsewhere.
        language: such as "de" or "pt-BR". It chooses an MMS model's adapter, and how numbers are read. By default
            the model stays as it is, and numbers are read in English.
        skip_lines: mark the lines that were never spoken. Otherwise every line gets frames.
        gap_penalty: what a frame of speech costs if no word takes it. Higher values skip fewer lines.
        refine_edges: a word begins and ends where its sound does. Otherwise it has just the frames of its tokens.
        lexicon: the file of a pronouncing dictionary, for a model of phones. The audio chooses among a word's entries.
        encoding: that of the lexicon, if it has no byte-order mark; UTF-8 by default.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = hub.DEFAULT_CTC_MODEL,
        *,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
        language: str | None = None,
        skip_lines: bool = True,
        gap_penalty: float = 3.0,
        refine_edges: bool = True,
        lexicon: str | os.PathLike[str] | Lexicon | None = None,
        encoding: str | None = None,
    ) -> None:
        config = AlignConfig(language, skip_lines, gap_penalty, refine_edges, Lexicon.load(lexicon, encoding))
        self._aligner = ModelAligner(families.load(model, device, language, dtype), config)

    def align(
        self,
        audio: str | os.PathLike[str] | ArrayLike,
        text: str | os.PathLike[str] | ParsedText,
        *,
        sample_rate: int | None = None,
        channel: int | None = None,
        track: int | str | None = None,
        encoding: str | None = None,
        progress: Progress | None = None,
    ) -> Alignment:
        """Give times to every word of `text`; a word is whatever white space sets apart.

        Args:
            audio: a file, or one channel of samples with their `sample_rate`.
            text: the words, subtitles or TextGrid as a string, or their file as a `Path`.
            channel: the file's channel, from 0; by default the mean of them all.
            track: a video's audio track, by its number from 0 or its language; by default the file's own choice.
            encoding: that of a text file without a byte-order mark; UTF-8 by default.
            progress: called with the seconds of audio done, and the seconds in all.

        Raises:
            ValueError: for a file that cannot be understood, or a text that cannot be spelled or cannot fit.
            OSError: for a file that cannot be read.
        """
        aligner, parsed = self._aligner, parse.load(text, encoding)
        source = audio_io.source(audio, sample_rate, aligner.model.sample_rate, channel, track)
        task = aligner.task(parsed, source.expected)
        return aligner.align(task, aligner.pipeline().run_one(Job(None, source, keeps_frames=True, progress=progress)))


def align_emissions(
    scores: Tensor | ArrayLike,
    text: str | os.PathLike[str],
    tokens: Sequence[str],
    frame_seconds: float,
    *,
    blank: str | int | None = None,
    separator: str | None = None,
    language: str | None = None,
    skip_lines: bool = True,
    gap_penalty: float = 3.0,
    refine_edges: bool = True,
    lexicon: str | os.PathLike[str] | None = None,
    encoding: str | None = None,
) -> Alignment:
    """Align a text with the scores of any CTC model. The other arguments are `Aligner`'s.

    Args:
        scores: T×V logits, log-probabilities or probabilities. The search runs on their device.
        tokens: each column's token.
        frame_seconds: the time from one frame to the next.
        blank: the blank's token or column, if it is not a usual one such as <blk> or <pad>.
        separator: the token between words, if it is not a usual one such as |.
    """
    if checks.as_float("frame_seconds", frame_seconds) == 0:
        raise ValueError(f"frame_seconds is {frame_seconds}, but must be finite and above 0")
    config = AlignConfig(language, skip_lines, gap_penalty, refine_edges, Lexicon.load(lexicon, encoding))
    log_probs = emissions.as_log_probs("scores", scores)
    vocabulary = emissions.vocabulary_for("scores", log_probs, "tokens", dict(enumerate(tokens)), blank, separator)
    audio = Audio("scores", audio_io.NO_SAMPLES, 0.0, len(log_probs) * frame_seconds)
    tokenizer = config.tokenizer(UnigramTokenizer(vocabulary, log_probs))
    return AlignmentTask(parse.load(text, encoding), audio, tokenizer, frame_seconds, config).align(log_probs)


def align_emissions_file(
    file: emissions.EmissionsFile,
    text: ParsedText,
    source: audio_io.Source | None,
    config: AlignConfig,
    device: str | None,
) -> Alignment:
    """The audio, at `ENVELOPE_RATE`, tells how long a frame is, when the first one is, and where the edges are."""
    envelope = Envelope(ENVELOPE_RATE)
    audio = source and audio_io.skim(envelope.follow(source.pieces))
    log_probs = emissions.read(file.path, Path(audio.name if audio else text.name).stem)
    log_probs = log_probs.to(checks.choose_device(device))
    frame_seconds = file.frame_seconds_for(len(log_probs), audio)
    audio = audio or Audio(str(file.path), audio_io.NO_SAMPLES, 0.0, len(log_probs) * frame_seconds)
    tokenizer = config.tokenizer(file.tokenizer_for(log_probs, config.language))
    return AlignmentTask(text, audio, tokenizer, frame_seconds, config).align(log_probs, envelope)
