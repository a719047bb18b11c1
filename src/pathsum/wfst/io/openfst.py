"""OpenFst's binary files, with standard arcs: vector and const."""

import struct
from typing import Any, BinaryIO

import numpy as np

from pathsum._core.errors import quote
from pathsum._core.indexing import ranges
from pathsum.wfst.fst import Array, Fst, check_size, host_kernels

MAGIC = struct.pack("<i", 2125659606)
_SYMBOLS_MAGIC = 2125658996
_HAS_INPUT_SYMBOLS, _HAS_OUTPUT_SYMBOLS, _IS_ALIGNED = 1, 2, 4
_EXPANDED_AND_MUTABLE = 3
_LONGEST_STRING = 1 << 16
_CONST_STATE = np.dtype([("final", "<f4"), ("first", "<u4"), ("degree", "<u4"), ("epsilons", "<u4", 2)])


class _Reader:
    def __init__(self, file: Any) -> None:
        self.file, self.position = file, 0

    def take(self, count: int) -> bytes:
        data: bytes = self.file.read(count)
        self.position += count
        if len(data) < count:
            raise ValueError("is cut short")
        return data

    def numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def string(self) -> bytes:
        (length,) = self.numbers("<i")
        if not 0 <= length <= _LONGEST_STRING:
            raise ValueError(f"is damaged: it claims a name of {length} bytes")
        return self.take(length)

    def symbols(self) -> dict[int, str]:
        if self.numbers("<i") != (_SYMBOLS_MAGIC,):
            raise ValueError("is damaged: it claims a symbol table, and has none")
        self.string()
        table: dict[int, str] = {}
        for _ in range(self.numbers("<qq")[1]):
            name, (key,) = self.string(), self.numbers("<q")
            try:
                table.setdefault(key, name.decode())
            except UnicodeDecodeError:
                raise ValueError(f"its symbol {key}, {quote(name)}, is not text in UTF-8") from None
        return table

    def rest(self) -> Array:
        """Read in pieces, so that memory follows what the file holds and not what it claims."""
        data = bytearray()
        while piece := self.file.read(1 << 24):
            data += piece
        return np.frombuffer(data, np.uint8)


def _vector(body: Array, states: int) -> tuple[Array, Array, Array]:
    """A file that was written to a pipe has −1 states: it does not say how many."""
    words = body[: len(body) // 4 * 4].view(np.int32)
    if 3 * states > len(words):
        raise ValueError(f"is cut short: its header claims {states:,} states, more than its size allows")
    finals = np.empty(states if states >= 0 else len(words) // 3, np.int32)
    sources, arcs = np.empty(len(words) // 4, np.int32), np.empty((len(words) // 4, 4), np.int32)
    found, count, used = host_kernels().unpack_vector(words, finals, sources, arcs)
    if found < states or 4 * used != len(body):
        raise ValueError(f"is cut short or damaged at state {found}")
    return sources[:count], arcs[:count], finals[:found].view(np.float32)


def _const(body: Array, states: int, count: int, is_aligned: bool) -> tuple[Array, Array, Array]:
    size = states * _CONST_STATE.itemsize
    first_arc = size + (-size % 16 if is_aligned else 0)
    if min(states, count) < 0 or first_arc + 16 * count != len(body):
        raise ValueError(f"is cut short or damaged: its header claims {states:,} states and {count:,} arcs")
    table = body[:size].view(_CONST_STATE)
    ends = np.cumsum(table["degree"], dtype=np.int64)
    if not np.array_equal(np.append(table["first"], count), np.append(0, ends)):
        raise ValueError("is damaged: its states do not match its arcs")
    sources = np.repeat(np.arange(states, dtype=np.int32), table["degree"])
    return sources, body[first_arc:].view(np.int32).reshape(-1, 4), table["final"]


def read(file: Any) -> Fst:
    reader = _Reader(file)
    reader.take(len(MAGIC))
    kind, arc_type = reader.string(), reader.string()
    if arc_type != b"standard":
        raise ValueError(f"has arcs of the type {quote(arc_type)}, but only 'standard' (tropical) arcs can be read")
    if kind not in (b"vector", b"const"):
        raise ValueError(f"is an FST of the type {quote(kind)}: turn it into 'vector' or 'const' with fstconvert")
    version, flags, _, start, states, count = reader.numbers("<iiQqqq")
    if version != 2 and (kind, version) != (b"const", 1):
        raise ValueError(f"has version {version} of OpenFst's format, which cannot be read")
    check_size(states, count)
    if flags & _HAS_INPUT_SYMBOLS:
        reader.symbols()
    words = reader.symbols() if flags & _HAS_OUTPUT_SYMBOLS else None
    if kind == b"vector":
        return Fst(*_vector(reader.rest(), states), start, words)
    if is_aligned := version == 1 or bool(flags & _IS_ALIGNED):
        reader.take(-reader.position % 16)
    return Fst(*_const(reader.rest(), states, count, is_aligned), start, words)


def write(file: BinaryIO, fst: Fst) -> None:
    """Write a vector file, without symbol tables."""
    states, order = len(fst.finals), np.argsort(fst.sources, kind="stable")
    degrees = np.bincount(fst.sources, minlength=states)
    heads = 3 * np.arange(states) + 4 * (np.cumsum(degrees) - degrees)
    body = np.zeros(3 * states + 4 * len(order), np.int32)
    body[heads], body[heads + 1] = fst.finals.astype(np.float32).view(np.int32), degrees
    body[ranges(heads + 3, 4 * degrees)] = fst.arcs[order].reshape(-1)
    file.write(MAGIC + b"".join(struct.pack("<i", len(name)) + name for name in (b"vector", b"standard")))
    file.write(struct.pack("<iiQqqq", 2, 0, _EXPANDED_AND_MUTABLE, fst.start, states, len(order)))
    file.write(body.data)
