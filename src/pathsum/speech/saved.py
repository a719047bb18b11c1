"""An alignment's JSON file. docs/formats.md describes it."""

import itertools
import json
import math
import typing
from pathlib import Path
from typing import Any, TypeVar

from pathsum._core import errors
from pathsum.speech.alignment import AlignedWord, Alignment, Character, Gap, Line, Recording, Word, of_words

VERSION = 1

Record = TypeVar("Record")


def to_json(alignment: Alignment) -> dict[str, Any]:
    """A line names its words by their place in the list of all."""
    words = [vars(word) | {"characters": list(map(vars, word.characters))} for word in alignment.words]
    places = itertools.pairwise(itertools.accumulate((len(line.words) for line in alignment.lines), initial=0))
    lines = [vars(line) | {"words": place} for line, place in zip(alignment.lines, places, strict=True)]
    rest = {"gaps": list(map(vars, alignment.gaps)), "audio": alignment.audio and vars(alignment.audio)}
    return {"version": VERSION} | vars(alignment) | {"words": words, "lines": lines} | rest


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


def check_version(given: object, version: int = VERSION, path: Path | None = None) -> None:
    if given != version:
        fault = ValueError(f"its version is {given!r}, and this pathsum reads version {version}")
        raise fault if path is None else errors.in_file(path, fault)


def from_json(content: dict[str, Any]) -> Alignment:
    check_version(content["version"])
    if "lines" not in content:
        return of_words([_record(Word, word) for word in content["words"]])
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


def read(path: Path) -> Alignment:
    try:
        return from_json(json.loads(path.read_bytes()))
    except KeyError as error:
        raise ValueError(f"{path}: is not an alignment: it has no {error}") from None
    except (ValueError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise ValueError(f"{path}: is not an alignment: {error}") from None
