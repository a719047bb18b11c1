"""Aligning a recording with its text."""

import dataclasses
import os
from collections.abc import Sequence

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pathsum._core import checks
from pathsum._core.checks import choose_device
from pathsum.align.lines import MAX_CELLS
from pathsum.speech import emissions, judging, placing, readings
from pathsum.speech.alignment import Alignment
from pathsum.speech.audio import recorded
from pathsum.speech.model import DEFAULT_MODEL, SHORTEST_SECONDS, AcousticModel, Progress
from pathsum.speech.script import Script
from pathsum.speech.spelling import ListSpeller, Speller
from pathsum.text.vocabulary import Vocabulary


@dataclasses.dataclass(frozen=True)
class Options:
    language: str
    search: placing.Search

    @staticmethod
    def of(language: str, skip_lines: bool, gap_penalty: float) -> "Options":
        """A gap inside a line costs more than one between lines, or a line could reach out for words elsewhere."""
        penalty = checks.as_float("gap_penalty", gap_penalty)
        return Options(readings.check_language(language), placing.Search(penalty, penalty + 1, bool(skip_lines)))


class Target:
    """A script spelled for a model."""

    def __init__(self, script: Script, speller: Speller, frame_seconds: float, options: Options) -> None:
        search = options.search
        self.script, self.tokens, self.frame_seconds, self.search = script, speller.tokens, frame_seconds, search
        self.lines = placing.units_of(script, speller, options.language)
        lines = [placing.first_labels(line, speller.separator)[0] for line in self.lines]
        self.needed = placing.frames_needed([label for line in lines for label in line])
        self.least = (
            min(map(placing.frames_needed, filter(None, lines)), default=0) if search.skip_lines else self.needed
        )

    def check_fit(self, frames: int, seconds: float, must_fit_whole: bool = False) -> None:
        if (self.needed if must_fit_whole else self.least) > frames:
            raise ValueError(
                f"{self.script.name}: is too long for the audio: it needs {self.needed} frames "
                f"({self.needed * self.frame_seconds:.2f} s), and the audio lasts {seconds:.2f} s; {judging.FOREIGN}"
            )
        if frames * self.needed > MAX_CELLS:
            raise ValueError(f"{self.script.name}: is too much text to align with {seconds / 3600:.1f} hours at once")

    def align(self, scores: Tensor, seconds: float, start: float = 0.0) -> Alignment:
        """The scores are those of so many seconds, from `start` on."""
        self.check_fit(len(scores), seconds)
        placer = placing.Placer(scores, self.tokens, self.frame_seconds, self.lines, self.search.gap_penalty)
        placer.place(self.search)
        if not (is_found := any(unit.spans for line in self.lines for unit in line)):
            self.check_fit(len(scores), seconds, must_fit_whole=True)
            placer.place(dataclasses.replace(self.search, skip_lines=False))
        judge = judging.Judge(scores, self.tokens, self.frame_seconds, start, self.lines)
        return judge.alignment(self.script, start + max(seconds, len(scores) * self.frame_seconds), is_found)


class Aligner:
    """Finds when each word of a text is said. It holds the model, so make one and use it often.

    Args:
        model: a Hugging Face CTC model's name, or its folder.
        device: where the model and the search run; the GPU by default, if there is one.
        language: the language in which numbers are read, such as "en" or "pt-BR".
        skip_lines: mark the lines that were never spoken. Otherwise every line gets frames.
        gap_penalty: what a frame of speech costs if no word takes it. Higher values skip fewer lines.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        device: str | torch.device | None = None,
        language: str = "en",
        skip_lines: bool = True,
        gap_penalty: float = 3.0,
    ) -> None:
        self._options = Options.of(language, skip_lines, gap_penalty)
        self._model = AcousticModel(model, choose_device(device))

    def _target(self, script: Script) -> Target:
        return Target(script, self._model.speller, self._model.hop / self._model.rate, self._options)

    def _check(self, target: Target, name: str, samples: int) -> None:
        """The estimate spares a long wait for the model; only its output gives the exact count."""
        if samples < SHORTEST_SECONDS * self._model.rate:
            raise ValueError(f"{name}: lasts less than {SHORTEST_SECONDS} s, too short to align")
        target.check_fit(samples // self._model.hop + 2, samples / self._model.rate)

    def align(
        self,
        audio: str | os.PathLike[str] | ArrayLike,
        text: str | os.PathLike[str],
        *,
        sample_rate: int | None = None,
        channel: int | None = None,
        progress: Progress | None = None,
    ) -> Alignment:
        """Give times to every word of `text`; a word is whatever white space sets apart.

        Args:
            audio: a file, or one channel of samples with their `sample_rate`.
            text: the words or subtitles as a string, or their file as a `Path`.
            channel: the file's channel to hear, from 0; by default the mean of them all.
            progress: called with the seconds of audio done, and the seconds in all.

        Raises:
            ValueError: for a file that cannot be understood, or a text that cannot be spelled or cannot fit.
            OSError: for a file that cannot be read.
        """
        return self._align(audio, Script.of(text), sample_rate, channel, progress)

    def _align(
        self,
        audio: str | os.PathLike[str] | ArrayLike,
        script: Script,
        sample_rate: int | None,
        channel: int | None,
        progress: Progress | None,
    ) -> Alignment:
        target = self._target(script)
        name, samples, recording = recorded(audio, sample_rate, self._model.rate, channel)
        self._check(target, name, len(samples))
        scores, seconds = self._model.emissions(samples, progress), len(samples) / self._model.rate
        del samples
        return dataclasses.replace(target.align(scores, seconds), audio=recording)


def align_emissions(
    scores: Tensor | ArrayLike,
    text: str | os.PathLike[str],
    tokens: Sequence[str],
    frame_seconds: float,
    *,
    blank: str | None = None,
    separator: str | None = None,
    language: str = "en",
    skip_lines: bool = True,
    gap_penalty: float = 3.0,
) -> Alignment:
    """Align a text with the scores of any CTC model. The other arguments are `Aligner`'s.

    Args:
        scores: T×V logits, log-probabilities or probabilities. The search runs on their device.
        tokens: each column's token.
        frame_seconds: the time from one frame to the next.
        blank: the blank's name, if it is not a usual one such as <blk> or <pad>.
        separator: the token between words, if it is not a usual one such as |.
    """
    if checks.as_float("frame_seconds", frame_seconds) == 0:
        raise ValueError(f"frame_seconds is {frame_seconds}, but must be finite and above 0")
    ready = emissions.as_log_probs("scores", scores)
    table = emissions.fitted(Vocabulary.of("tokens", dict(enumerate(tokens)), blank, separator), ready, "scores")
    options = Options.of(language, skip_lines, gap_penalty)
    target = Target(Script.of(text), ListSpeller(table, ready), frame_seconds, options)
    return target.align(ready, len(ready) * frame_seconds)
