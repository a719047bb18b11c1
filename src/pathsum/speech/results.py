"""What aligning and transcribing return. Times are seconds on the player's clock."""

import dataclasses
import itertools
from collections.abc import Sequence

SPELLED, WILDCARD, SILENT, UNSPOKEN = "spelled", "wildcard", "silent", "unspoken"
DOUBTFUL = 0.5
"""A word with less confidence than this deserves a look."""


@dataclasses.dataclass(frozen=True)
class Word:
    """A word as written, its times, and the mean probability of its tokens' frames."""

    word: str
    start: float
    end: float
    score: float


@dataclasses.dataclass(frozen=True)
class HeardWord(Word):
    """A recognised word, with its posterior probability in the lattice if there is one."""

    confidence: float | None = None


@dataclasses.dataclass(frozen=True)
class Character:
    """A character, with the times and the mean probability of the token that holds it."""

    character: str
    start: float
    end: float
    score: float


@dataclasses.dataclass(frozen=True)
class Token:
    """One of the model's tokens: a letter, a subword or a phone, with its mean probability."""

    token: str
    start: float
    end: float
    score: float


@dataclasses.dataclass(frozen=True)
class AlignedWord(Word):
    """A word of a text that was aligned."""

    confidence: float
    """Its probability over that of the greedy path there, per token: from 0 to 1."""
    kind: str
    """"spelled"; "wildcard" if it is timed without a spelling; "silent" if it takes no frames; or "unspoken"."""
    offsets: tuple[int, int]
    """Its place in the alignment's `text`."""
    reading: str | None = None
    """How a number was said."""
    characters: tuple[Character, ...] = ()
    tokens: tuple[Token, ...] = ()


@dataclasses.dataclass(frozen=True)
class Line:
    """A line of a text, a cue of subtitles, or an interval of a TextGrid."""

    text: str
    start: float
    end: float
    confidence: float
    """About the share of its letters that were said. Speech that it lacks counts against it."""
    spoken: bool
    offsets: tuple[int, int]
    words: tuple[AlignedWord, ...]
    speaker: str | None = None


@dataclasses.dataclass(frozen=True)
class Gap:
    """Speech that the text lacks, and what the model recognises in it."""

    start: float
    end: float
    heard: str


@dataclasses.dataclass(frozen=True)
class Recording:
    """An audio file as it was read. `samples` counts from the player's start, holes included."""

    path: str
    rate: int
    samples: int
    channels: int
    channel: int | None
    """None for the mean of them all."""
    track: int | None = None
    """None if the file has only one."""
    holes: tuple[tuple[float, float], ...] = ()
    """The start and the length of each stretch without samples. An overlap that was dropped has a negative length."""

    @property
    def seconds(self) -> float:
        return self.samples / self.rate

    @property
    def delay(self) -> float:
        """How long the player runs before the sound starts."""
        return max(self.holes[0][1], 0.0) if self.holes and self.holes[0][0] == 0 else 0.0


@dataclasses.dataclass(frozen=True)
class AlignedText:
    """Every word of a text, in order. `start` and `end` bound the audio that was searched."""

    words: tuple[AlignedWord, ...]
    lines: tuple[Line, ...] = ()
    gaps: tuple[Gap, ...] = ()
    warnings: tuple[str, ...] = ()
    text: str = ""
    start: float = 0.0
    end: float = 0.0
    audio: Recording | None = None


def as_one_line(words: Sequence[Word], seconds: float = 0.0) -> AlignedText:
    """Bare words as a text, in a recording of at least so many seconds."""
    starts = itertools.accumulate((len(word.word) + 1 for word in words), initial=0)
    aligned = tuple(
        AlignedWord(
            w.word, w.start, w.end, w.score, w.score, SPELLED if w.end > w.start else SILENT, (at, at + len(w.word))
        )
        for w, at in zip(words, starts, strict=False)
    )
    if not aligned:
        return AlignedText((), end=seconds)
    text, confidence = " ".join(word.word for word in words), sum(word.score for word in words) / len(words)
    line = Line(text, words[0].start, words[-1].end, confidence, True, (0, len(text)), aligned)
    return AlignedText(aligned, (line,), text=text, end=max(line.end, seconds))
