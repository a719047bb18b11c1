"""An alignment's JSON file. docs/formats.md describes it.

msgspec checks the values. The text goes through `json`, which unlike msgspec keeps a file name that is not UTF-8.
"""

import dataclasses
import itertools
import json
import math
import os
from pathlib import Path
from typing import Any

import msgspec

from pathsum._core import checks, errors
from pathsum.speech.results import AlignedText, AlignedWord, Word, as_one_line

VERSION = 1
_LEFT_OUT_IF_EMPTY = ("speaker", "track", "holes")
_RECORDING_RANGES = {"rate": (1, 2**31 - 1), "samples": (0, 2**63 - 1), "channels": (1, 2**16 - 1)}


def relative_path(path: str | Path, folder: Path) -> str:
    """How a file in `folder` names another. An absolute path would break when both move, and show the user's name."""
    try:
        return Path(os.path.relpath(path, folder.resolve())).as_posix()
    except ValueError:  # It is on another drive.
        return str(path)


def absolute_path(path: str, folder: Path) -> str:
    return os.path.normpath(folder.resolve() / path)


def check_version(given: object, path: Path) -> None:
    if given != VERSION:
        raise ValueError(f"{path}: its version is {given!r}, and this pathsum reads version {VERSION}")


def dumps(content: object, indent: int | None = None) -> bytes:
    """The bytes of a file name that are no text come out as escapes, which JSON reads back."""
    text = json.dumps(content, ensure_ascii=False, allow_nan=False, indent=indent)
    return (text + "\n").encode(errors="backslashreplace")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"it holds the number {text[:40]}")
    return number


def loads(data: bytes) -> Any:
    try:
        return json.loads(data, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _fields(record: object) -> dict[str, Any]:
    return {
        key: value for key, value in vars(record).items() if key not in _LEFT_OUT_IF_EMPTY or value not in (None, ())
    }


def _word(word: AlignedWord) -> dict[str, Any]:
    fields = vars(word) | {"characters": list(map(vars, word.characters)), "tokens": list(map(vars, word.tokens))}
    if not word.tokens:
        del fields["tokens"]
    return fields


def to_json(alignment: AlignedText, folder: Path) -> dict[str, Any]:
    """A line names its words by their range in the list of all."""
    ranges = itertools.pairwise(itertools.accumulate((len(line.words) for line in alignment.lines), initial=0))
    audio = alignment.audio and _fields(alignment.audio) | {"path": relative_path(alignment.audio.path, folder)}
    lines = [_fields(line) | {"words": each} for line, each in zip(alignment.lines, ranges, strict=True)]
    words = list(map(_word, alignment.words))
    rest = {"words": words, "lines": lines, "gaps": list(map(vars, alignment.gaps)), "audio": audio}
    return {"version": VERSION} | vars(alignment) | rest


def from_json(content: Any, path: Path) -> AlignedText:
    """Keys that a later release added are ignored."""
    if isinstance(content, dict) and "version" in content:
        check_version(content["version"], path)
    try:
        if content["version"] and "lines" not in content:
            return as_one_line(msgspec.convert(content["words"], list[Word]))
        given = {field.name: content[field.name] for field in dataclasses.fields(AlignedText)}
        lines = [line | {"words": given["words"][slice(*line["words"])]} for line in given["lines"]]
        found = msgspec.convert(given | {"lines": lines}, AlignedText)
        if not all(line.words for line in found.lines) or sum(len(line.words) for line in found.lines) != len(
            found.words
        ):
            raise ValueError("its lines do not hold its words")
        for name, (least, most) in _RECORDING_RANGES.items() if found.audio else ():
            checks.int_in_range(f"audio.{name}", getattr(found.audio, name), least, most)
    except KeyError as error:
        raise ValueError(f"{path}: is not an alignment: it has no {error}") from None
    except (ValueError, TypeError, msgspec.ValidationError) as error:
        raise ValueError(f"{path}: is not an alignment: {errors.describe(error)}") from None
    audio = found.audio and dataclasses.replace(
        found.audio, path=absolute_path(found.audio.path, path.resolve().parent)
    )
    return dataclasses.replace(found, audio=audio)


def read(path: Path) -> AlignedText:
    try:
        content = loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path}: is not an alignment: {error}") from None
    return from_json(content, path)
