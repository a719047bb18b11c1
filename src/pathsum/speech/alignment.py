"""An aligned text."""

import dataclasses
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

SPELLED, WILDCARD, SILENT, UNSPOKEN = "spelled", "wildcard", "silent", "unspoken"
DOUBTFUL = 0.5
"""A word or a line with less confidence than this deserves a look."""


@dataclasses.dataclass(frozen=True)
class Word:
    """A word as written, its times in seconds, and the mean probability of its tokens' frames."""

    word: str
    start: float
    end: float
    score: float


@dataclasses.dataclass(frozen=True)
class Character:
    """A character, with the times and the mean probability of the token that holds it."""

    character: str
    start: float
    end: float
    score: float


@dataclasses.dataclass(frozen=True)
class AlignedWord(Word):
    """A word of a text that was aligned."""

    confidence: float
    """Its probability over that of whatever the model hears best there, for each token: from 0 to 1."""
    kind: str
    """"spelled"; "wildcard" if it is timed without a spelling; "silent" if it takes no frames; or "unspoken"."""
    offsets: tuple[int, int]
    """Its place in the alignment's `text`."""
    reading: str | None = None
    """How a number was said."""
    characters: tuple[Character, ...] = ()


@dataclasses.dataclass(frozen=True)
class Line:
    """A line of a text, or a cue of subtitles."""

    text: str
    start: float
    end: float
    confidence: float
    """The mean of its words' confidences over their letters. Speech that it lacks counts as 0."""
    spoken: bool
    offsets: tuple[int, int]
    words: tuple[AlignedWord, ...]


@dataclasses.dataclass(frozen=True)
class Gap:
    """Speech that the text lacks, and what the model hears in it."""

    start: float
    end: float
    heard: str


@dataclasses.dataclass(frozen=True)
class Recording:
    """An audio file, and the channel that was aligned: None for the mean of them all."""

    path: str
    rate: int
    samples: int
    channels: int
    channel: int | None

    @property
    def seconds(self) -> float:
        return self.samples / self.rate


@dataclasses.dataclass(frozen=True)
class Alignment:
    """Every word of a text, in order. `start` and `end` bound the audio that was searched."""

    words: tuple[AlignedWord, ...]
    lines: tuple[Line, ...] = ()
    gaps: tuple[Gap, ...] = ()
    warnings: tuple[str, ...] = ()
    text: str = ""
    start: float = 0.0
    end: float = 0.0
    audio: Recording | None = None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the format that the name's ending asks for. The file appears whole or not at all."""
        from pathsum.speech import output  # It is built on this module.

        output.save(self, Path(path))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Alignment":
        """Read the JSON that `save` wrote."""
        from pathsum.speech import saved

        return saved.read(Path(path))


def of_words(words: Sequence[Word], seconds: float = 0.0) -> Alignment:
    """Bare words as a text of one line, in a recording of at least so many seconds."""
    starts = itertools.accumulate((len(word.word) + 1 for word in words), initial=0)
    aligned = tuple(
        AlignedWord(
            w.word, w.start, w.end, w.score, w.score, SPELLED if w.end > w.start else SILENT, (at, at + len(w.word))
        )
        for w, at in zip(words, starts, strict=False)
    )
    if not aligned:
        return Alignment((), end=seconds)
    text, confidence = " ".join(word.word for word in words), sum(word.score for word in words) / len(words)
    line = Line(text, words[0].start, words[-1].end, confidence, True, (0, len(text)), aligned)
    return Alignment(aligned, (line,), text=text, end=max(line.end, seconds))
