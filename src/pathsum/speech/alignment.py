"""An aligned text, and its JSON file."""

import dataclasses
import itertools
import json
import math
import os
import typing
from pathlib import Path
from typing import Any, TypeVar

FORMAT_VERSION = 1
SPELLED, WILDCARD, SILENT, UNSPOKEN = "spelled", "wildcard", "silent", "unspoken"
DOUBTFUL = 0.5
"""A word or a line with less confidence than this deserves a look."""

Record = TypeVar("Record")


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
        try:
            return from_json(json.loads(Path(path).read_bytes()))
        except KeyError as error:
            raise ValueError(f"{path}: is not an alignment: it has no {error}") from None
        except (ValueError, TypeError, AttributeError, RecursionError, OverflowError) as error:
            raise ValueError(f"{path}: is not an alignment: {error}") from None


def completed(alignment: Alignment) -> Alignment:
    """Bare words become a text of one line."""
    if alignment.lines or not alignment.words:
        return alignment
    starts = itertools.accumulate((len(word.word) + 1 for word in alignment.words), initial=0)
    words = tuple(
        AlignedWord(
            w.word, w.start, w.end, w.score, w.score, SPELLED if w.end > w.start else SILENT, (at, at + len(w.word))
        )
        for w, at in zip(alignment.words, starts, strict=False)
    )
    text, confidence = " ".join(word.word for word in words), sum(word.score for word in words) / len(words)
    line = Line(text, words[0].start, words[-1].end, confidence, True, (0, len(text)), words)
    return Alignment(words, (line,), text=text, end=line.end)


def to_json(alignment: Alignment) -> dict[str, Any]:
    """A line names its words by their place in the list of all."""
    words = [dict(vars(word)) for word in alignment.words]
    for word in words:
        if "characters" in word:
            word["characters"] = list(map(vars, word["characters"]))
    content = {"version": FORMAT_VERSION, "words": words}
    if not alignment.lines:
        return content
    places = itertools.pairwise(itertools.accumulate((len(line.words) for line in alignment.lines), initial=0))
    lines = [vars(line) | {"words": place} for line, place in zip(alignment.lines, places, strict=True)]
    rest = {"lines": lines, "gaps": list(map(vars, alignment.gaps)), "audio": alignment.audio and vars(alignment.audio)}
    return {"version": FORMAT_VERSION} | vars(alignment) | content | rest


def _record(kind: type[Record], given: dict[str, Any], **parts: Any) -> Record:
    """Keys that a later release added are passed over."""
    values = {}
    for name, wanted in _FIELDS[kind].items():
        value = values[name] = parts[name] if name in parts else given[name]
        if name == "offsets":
            value = values[name] = tuple(value)
            is_good = len(value) == 2 and all(type(offset) is int for offset in value)
        elif wanted is float:
            is_good = type(value) in (int, float) and math.isfinite(value)
        else:
            is_good = name in parts or isinstance(value, wanted)
        if not is_good:
            raise ValueError(f"{name} is {str(value)[:40]!r}")
    return kind(**values)


_FIELDS: dict[type, dict[str, Any]] = {
    kind: typing.get_type_hints(kind) for kind in (Word, Character, AlignedWord, Line, Gap, Recording, Alignment)
}


def from_json(content: dict[str, Any]) -> Alignment:
    if content["version"] != FORMAT_VERSION:
        raise ValueError(f"its version is {content['version']!r}, and this pathsum reads version {FORMAT_VERSION}")
    if "lines" not in content:
        bare: Any = tuple(_record(Word, word) for word in content["words"])
        return completed(Alignment(bare))
    words = tuple(
        _record(AlignedWord, word, characters=tuple(_record(Character, each) for each in word["characters"]))
        for word in content["words"]
    )
    lines = tuple(_record(Line, line, words=words[slice(*line["words"])]) for line in content["lines"])
    if not all(line.words for line in lines) or sum(len(line.words) for line in lines) != len(words):
        raise ValueError("its lines do not hold its words")
    gaps, warnings = tuple(_record(Gap, gap) for gap in content["gaps"]), tuple(map(str, content["warnings"]))
    audio = None if content["audio"] is None else _record(Recording, content["audio"])
    return _record(Alignment, content, words=words, lines=lines, gaps=gaps, warnings=warnings, audio=audio)
