"""Tables from ids to names: OpenFst's symbol files, and lists of a model's tokens."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pathsum._core import errors, reading
from pathsum._core.checks import as_int

Symbols = str | os.PathLike[str] | Mapping[int, str] | Sequence[str]


def _from_json(text: bytes) -> dict[int, str]:
    try:
        vocabulary = json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"is not well-formed JSON: {error}") from None
    if not all(type(key) is int and 0 <= key < 2**31 for key in vocabulary.values()):
        raise ValueError("must map each name to an id from 0 to 2**31 − 1")
    table = {key: name for name, key in vocabulary.items()}
    if len(table) < len(vocabulary):
        raise ValueError("gives one id to two names")
    return table


def _from_list(text: bytes) -> dict[int, str]:
    """A line's place is its id. A line of one space is a name too, and an empty one could be a name that was lost."""
    lines = text.rstrip(b" \t\n").split(b"\n")
    names = [line if line == b" " else line.strip(b" \t") for line in lines]
    if b"" in names:
        raise ValueError(
            f"line {names.index(b'') + 1}: is empty, but in a list without ids each line is a name: "
            "remove it, or give each name its id"
        )
    return {key: name.decode() for key, name in enumerate(names)}


def _from_lines(text: bytes) -> dict[int, str]:
    split = reading.split_fields if b"\v" in text or b"\f" in text else bytes.split
    lines = [(number, line) for number, line in enumerate(text.split(b"\n"), 1) if line.strip(b" \t")]
    if lines and all(len(split(line)) == 1 for _, line in lines):
        return _from_list(text)
    table: dict[int, str] = {}
    for number, line in lines:
        fields = split(line)
        if len(fields) == 1 and line.startswith(b" "):  # The name is a space.
            fields.insert(0, b" ")
        if len(fields) != 2 or not fields[1].isdigit() or len(fields[1]) > 10 or int(fields[1]) >= 2**31:
            raise ValueError(f"line {number}: {errors.quote(line)} is not a name and then its id, from 0 to 2**31 − 1")
        name, key = fields[0].decode(), int(fields[1])
        if table.setdefault(key, name) != name:
            raise ValueError(f"line {number}: gives the id {key} to {name!r}, but it is that of {table[key]!r}")
    return table


def read(path: Path, encoding: str | None = None) -> dict[int, str]:
    """Lines of `name id`, one name a line, or a JSON object from names to ids."""
    with reading.open_compressed(path) as file:
        text = b"".join(block for _, block in reading.text_blocks(file, encoding))
        is_json = text.lstrip().startswith(b"{") and text.lstrip()[1:].lstrip().startswith(b'"') and b":" in text
        if not (table := _from_json(text) if is_json else _from_lines(text)):
            raise ValueError("is empty")
        return table


def as_table(name: str, symbols: Any, encoding: str | None = None) -> dict[int, str] | None:
    if symbols is None:
        return None
    if isinstance(symbols, str | os.PathLike):
        return read(Path(symbols), encoding)
    pairs = symbols.items() if isinstance(symbols, Mapping) else enumerate(symbols)
    table = {as_int(f"an id in {name}", key): symbol for key, symbol in pairs}
    for key, symbol in table.items():
        if not isinstance(symbol, str):
            raise TypeError(f"{name}[{key}] must be a string, not {symbol!r}")
    return table
