"""Manifests in JSON Lines, and tables as spreadsheets save them."""

import csv
import dataclasses
import io
import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pathsum._core import errors
from pathsum.speech.corpus.items import AUDIO_ENDING, Entry, Failure, Item, locate, seconds_of
from pathsum.speech.text.files import CONTROL, TEXT_ENDINGS, is_file_name, read_text

MAX_BYTES = 2 << 30
MAX_TITLE_ROWS = 20
_FIELDS = {
    "audio": "audiofilepath audiopath audiofile audio wavfilename wavpath wav filepath path filename file",
    "text": "text transcript transcription sentence",
    "text file": "textfilepath textpath textfile transcriptpath transcriptfile",
    "id": "id uttid utteranceid",
    "start": "offset start starttime",
    "end": "end endtime",
    "duration": "duration",
    "channel": "channel",
}
Row = tuple[int, dict[str, Any] | str]
"""A line's number, and its fields or what is wrong with it."""


def _plain(name: str) -> str:
    """Names match in any letter case, with or without spaces and underscores."""
    return re.sub(r"[\W_]", "", name.casefold())


def _fields(pairs: Any) -> dict[str, Any]:
    given = {_plain(name): value for name, value in pairs}
    filled = {name: value for name, value in given.items() if value is not None and str(value).strip()}
    found = ((field, [filled[name] for name in names.split() if name in filled]) for field, names in _FIELDS.items())
    return {field: values[0] for field, values in found if values}


def _json_rows(text: str) -> Iterator[Row]:
    """A list of objects counts its entries in place of lines."""
    is_list = text.lstrip().startswith("[")
    for number, row in enumerate(json.loads(text) if is_list else io.StringIO(text, newline=None), 1):
        try:
            if is_list or row.strip():
                entry = row if is_list else json.loads(row)
                yield number, _fields(entry.items()) if isinstance(entry, dict) else "is not a JSON object"
        except (ValueError, RecursionError) as error:
            yield number, f"is not JSON: {getattr(error, 'msg', error)}"


def _header(text: str) -> tuple[int, str, list[str]]:
    """How many lines it ends after, its separator, and its names."""
    for number, line in enumerate(itertools.islice(io.StringIO(text[: 1 << 16], newline=None), MAX_TITLE_ROWS), 1):
        for separator in ",;\t|":
            names = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            found = _fields(zip(names, names, strict=True))
            if "audio" in found and found.keys() & {"text", "text file"}:
                known = [_plain(name) for name in names if _fields([(name, name)])]
                if twice := next((name for name in known if known.count(name) > 1), None):
                    raise ValueError(f"line {number}: has two columns named {twice!r}")
                return number, separator, names
    raise ValueError("has no header: it needs columns named audio and text, separated by commas, semicolons or tabs")


def _cells(text: str, skipped: int, separator: str, quoting: Any) -> list[tuple[int, list[str]]]:
    lines, rows, passed = itertools.islice(io.StringIO(text, newline=None), skipped, None), [], skipped
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=separator != "\t", strict=True)
    try:
        for cells in reader:
            rows.append((passed + 1, cells))
            passed = skipped + reader.line_num
    except csv.Error:
        raise ValueError(
            f'line {passed + 1}: a quote is left open, or stands in a quoted cell without a second "'
        ) from None
    return rows


def _table_rows(text: str, skipped: int, separator: str, names: list[str]) -> Iterator[Row]:
    """Tables with tabs or bars often have no quoting, so there a quote that would swallow rows is plain text."""
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 24))
    try:
        rows = _cells(text, skipped, separator, csv.QUOTE_MINIMAL)
        if separator in "\t|" and any("\n" in cell and separator in cell for _, cells in rows for cell in cells):
            raise ValueError
    except ValueError:
        if separator not in "\t|":
            raise
        rows = _cells(text, skipped, separator, csv.QUOTE_NONE)
    width = max(i for i, name in enumerate(names, 1) if name.strip())
    for number, cells in rows:
        if any(re.search(rf"\n[^\n]*{AUDIO_ENDING.pattern}{re.escape(separator)}", c, re.IGNORECASE) for c in cells):
            yield number, "a quote runs on into the next rows: close it"
        elif any(map(str.strip, cells[len(names) :])) or (len(cells) > len(names) and any(cells[width:])):
            yield (
                number,
                f"has {len(cells)} cells under {len(names)} columns: put quotes around a text with {separator!r}",
            )
        elif any(map(str.strip, cells)) and cells != names:
            yield number, _fields(zip(names, cells, strict=False))


def _item(fields: dict[str, Any], origin: str, folders: tuple[Path, ...], decimal_comma: bool) -> Item:
    for name in ("audio", "text file" if "text file" in fields else "text"):
        if not isinstance(fields.get(name), str):
            raise ValueError(f"its {name} is not a string" if name in fields else f"has no {name}")
    if control := CONTROL.search(text := fields.get("text file") or fields["text"]):
        raise ValueError(f"its text holds the character U+{ord(control[0]):04X}")
    if "text file" in fields or (len(text) < 1024 and text.strip().lower().endswith(TEXT_ENDINGS)):
        file = locate(text.strip(), folders)
        text = file if "text file" in fields or os.path.exists(file) or is_file_name(text) else text
    # As in NeMo, a duration without an offset only describes the file.
    wanted = ("start", "end", "duration") if "start" in fields else ("end",)
    times = {name: seconds_of(name, fields[name], decimal_comma) for name in wanted if name in fields}
    start = times.get("start", 0.0)
    end = times.get("end", start + times["duration"] if "duration" in times else None)
    if not (channel := re.fullmatch(r"(\d{0,4})(?:[.,]0+)?", str(fields.get("channel", "")).strip())):
        raise ValueError(f"its channel is {str(fields['channel'])[:40]!r}, but must be a number from 0")
    audio, name = locate(fields["audio"].strip(), folders), str(fields.get("id", "")).strip()
    side, offset = f"-{channel[1]}" if channel[1] else "", f"-{round(1000 * start):08}" if times else ""
    name = name or audio.stem + side + offset
    return Item(name, audio, text, origin, start, end, int(channel[1]) if channel[1] else None)


def read(path: Path, encoding: str | None) -> list[Entry]:
    text, separator = read_text(path, encoding, "manifest", MAX_BYTES), ""
    try:
        if re.match(r"\s*(\{|\[\s*\{)", text) or re.search(r'(?m)^\{ ?"\w+": ?["\d]', text[:4096]):
            rows = list(_json_rows(text))
        else:
            _, separator, _ = header = _header(text)
            rows = list(_table_rows(text, *header))
    except (ValueError, RecursionError) as error:
        raise errors.in_file(path, error) from None
    entries, unnamed = list[Entry](), dict[str, list[int]]()
    for number, fields in rows:
        origin = f"{path}, line {number}"
        try:
            if isinstance(fields, str):
                raise ValueError(fields)
            entries.append(_item(fields, origin, (path.parent, Path()), separator == ";"))
            if "id" not in fields:
                unnamed.setdefault(entries[-1].name, []).append(len(entries) - 1)
        except ValueError as error:
            entries.append(Failure(f"line {number}", f"{origin}: {error}"))
    _disambiguate(entries, [places for places in unnamed.values() if len(places) > 1])
    return entries


def _disambiguate(entries: list[Any], clashes: list[list[int]]) -> None:
    """Files of one name in several folders get those folders in front."""
    for places in clashes:
        folders = [entries[i].audio.parent.parts for i in places]
        shared = len(Path(os.path.commonpath([entries[i].audio.parent for i in places])).parts)
        for i, parts in zip(places, folders, strict=True):
            entries[i] = dataclasses.replace(entries[i], name="/".join((*parts[shared:], entries[i].name)))
