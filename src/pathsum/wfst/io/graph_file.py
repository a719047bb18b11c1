"""Our graph file. docs/graphs.md describes it."""

import json
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from pathsum._core import writing
from pathsum.kernels.wfst.layout import ILABEL, SILENT
from pathsum.wfst.fst import ConstFst
from pathsum.wfst.labels import Alphabet, WordTable

MAGIC = b"\x89pathsum graph\r\n"
VERSION = 1
_HEAD = struct.Struct("<16sIIQ")
"""The magic, the version, the CRC-32 of all that follows the head, and the length of the JSON."""
_ALIGNMENT = 64
_TABLES = {"bounds": "<i4", "arcs": "<i4", "finals": "<f4", "columns": "<i4", "roles": "<i4", "labels": "<i4"}


def is_intact(path: Path) -> bool:
    """Whether this is a graph file as pathsum wrote it, by its magic and its checksum."""
    if not path.is_file() or path.stat().st_size < _HEAD.size:
        return False
    data = np.memmap(path, mode="r").data
    magic, _, checksum, _ = _HEAD.unpack_from(data)
    return bool(magic == MAGIC and zlib.crc32(data[_HEAD.size :]) == checksum)


def write(path: Path, fst: ConstFst, word_table: WordTable, scale: float, *, overwrite: bool) -> None:
    alphabet, words, _ = word_table
    tables = [fst.arc_offsets, fst.arcs, fst.finals, *alphabet.tables]
    description = {
        "sizes": {name: table.size for name, table in zip(_TABLES, tables, strict=True)},
        "blank": alphabet.blank,
        "tokens": alphabet.tokens,
        "pieces": alphabet.pieces,
        "words": words and list(words.items()),
        "acoustic_scale": scale,
    }
    parts: list[Any] = [text := json.dumps(description).encode()]
    size, check = _HEAD.size + len(text), 0
    for table in tables:
        parts += [bytes(-size % _ALIGNMENT), table.reshape(-1).data]
        size += -size % _ALIGNMENT + table.nbytes
    for part in parts:
        check = zlib.crc32(part, check)
    with writing.atomic_write(path, overwrite=overwrite or is_intact(path)) as file:
        file.writelines([_HEAD.pack(MAGIC, VERSION, check, len(text)), *parts])


def _strings(names: Any) -> tuple[str, ...] | None:
    if names is not None and not all(isinstance(name, str) for name in names):
        raise TypeError
    return None if names is None else tuple(names)


def read(file: Any, may_map: bool) -> tuple[ConstFst, Alphabet, dict[int, str] | None, float]:
    data = np.asarray(np.memmap(file, mode="c")) if may_map else np.frombuffer(bytearray(file.read()), np.uint8)
    if len(data) < _HEAD.size:
        raise ValueError("is cut short")
    _, version, check, length = _HEAD.unpack_from(data.data)
    if version != VERSION:
        raise ValueError(f"has version {version} of the format, and this pathsum reads {VERSION}: upgrade it")
    if zlib.crc32(data[_HEAD.size :].data) != check:
        raise ValueError("is cut short or damaged: its checksum is wrong")
    try:
        at, tables = _HEAD.size + length, []
        description = json.loads(data[_HEAD.size : at].tobytes())
        for name, kind in _TABLES.items():
            at += -at % _ALIGNMENT
            tables.append(np.frombuffer(data.data, kind, description["sizes"][name], at))
            at += tables[-1].nbytes
        arc_offsets, flat, finals, columns, roles, labels = tables
        arcs, blank, pairs = flat.reshape(-1, 4), description["blank"], description["words"]
        alphabet = Alphabet(columns, roles, labels, blank, *map(_strings, map(description.get, ("tokens", "pieces"))))
        words = None if pairs is None else {int(key): name for key, name in pairs}
        _strings(words and words.values())
        # Files without a scale: only a built graph has tokens, and it was built for a scale of 2.
        scale = float(description.get("acoustic_scale", 1 if alphabet.tokens is None else 2))
        is_valid = (
            at == len(data)
            and 1e-30 <= scale <= 1e30
            and len(columns) == len(roles) == len(labels) > arcs[:, ILABEL].max()
            and (columns[0], roles[0]) == (-1, SILENT)
            and columns[1:].min(initial=0) >= 0
            and (blank is None or (type(blank) is int and 0 <= blank < 2**30))
            and (alphabet.pieces is None or len(alphabet.pieces) > columns.max())
        )
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        is_valid = False
    if not is_valid:
        raise ValueError("is damaged: its description does not match its tables")
    return ConstFst.from_tables(arc_offsets, arcs, finals), alphabet, words, scale
