"""A model's table and words, in an ARPA file or in ours, which docs/language-models.md describes."""

import contextlib
import functools
import gzip
import lzma
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pathsum import kernels
from pathsum._core import errors, reading, writing
from pathsum.kernels.ngram import layout
from pathsum.text import arpa

MAGIC = b"\x89pathsum ngram\r\n"
VERSION = 1
_HEAD = struct.Struct("<16sIIQQQ16x")
"""The magic, the version, the words' CRC-32, the table's checksum, the table's length, and the words' bytes."""
_KENLM_MAGIC = b"mmap lm http://kheafield.com/code"
_COMPRESSORS: dict[str, Any] = {
    ".gz": functools.partial(gzip.GzipFile, "", "wb", 2, mtime=0),
    ".xz": functools.partial(lzma.LZMAFile, mode="wb", preset=1),
}

Table = NDArray[np.int64]


def _checksum(table: Table) -> int:
    """A sum runs at the speed of memory, several times that of a CRC."""
    return int(table.view(np.uint64).sum())


def _is_mappable(path: Path) -> bool:
    """Whether one of our files is neither compressed nor a pipe."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def write(path: Path, table: Table, spellings: bytes, *, overwrite: bool) -> None:
    head = _HEAD.pack(MAGIC, VERSION, zlib.crc32(spellings), _checksum(table), len(table), len(spellings))
    with writing.atomic_write(path, overwrite=overwrite) as file:
        file.writelines([head, table.data, spellings])


def is_named_arpa(path: Path) -> bool:
    return path.suffix.lower() in (".arpa", *_COMPRESSORS)


def write_arpa(path: Path, listing: arpa.Listing, *, overwrite: bool) -> None:
    """Compressed, if the name says so, at a level that keeps up with the rest."""
    pack = _COMPRESSORS.get(path.suffix.lower(), contextlib.nullcontext)
    with writing.atomic_write(path, overwrite=overwrite) as file, pack(file) as packed:
        arpa.write(packed, listing)


def _has_true_header(table: Table, spellings: bytes) -> bool:
    """All that the kernels rely on."""
    if len(table) < layout.HEADER:
        return False
    order, words, buckets, states, start, *specials = table[: layout.HEADER].tolist()
    return bool(
        1 <= order <= layout.MAX_ORDER
        and all(0 < count < 2**31 for count in (words, buckets, states))
        and len(table) == layout.HEADER + layout.BUCKET * buckets + words + states
        and 0 <= start < states
        and all(0 <= word < words for word in specials)
        and spellings.count(b"\n") == words
        and spellings.endswith(b"\n")
    )


def _read_ours(file: Any, may_map: bool, verify: bool) -> tuple[Table, bytes]:
    data = np.asarray(np.memmap(file, mode="c")) if may_map else np.frombuffer(bytearray(file.read()), np.uint8)
    if len(data) < _HEAD.size:
        raise ValueError("is cut short")
    _, version, words_check, table_check, length, size = _HEAD.unpack_from(data.data)
    if version != VERSION:
        raise ValueError(f"has version {version} of the format, and this pathsum reads {VERSION}: upgrade it")
    if len(data) != (end := _HEAD.size + 8 * length) + size:
        raise ValueError(f"is cut short or damaged: it has {len(data):,} bytes, and should have {end + size:,}")
    table, spellings = data[_HEAD.size : end].view(np.int64), data[end:].tobytes()
    if zlib.crc32(spellings) != words_check or (verify and _checksum(table) != table_check):
        raise ValueError("is damaged: its checksum is wrong")
    if not _has_true_header(table, spellings):
        raise ValueError("is damaged: its header does not match its table")
    return table, spellings


def _read_arpa(file: Any, encoding: str | None, file_size: int) -> tuple[Table, bytes]:
    reader = arpa.ArpaReader(file, encoding)
    unigrams = [batch for batch, _ in reader.ngrams(1)]
    bos, eos, unk = reader.boundary_id(b"<s>"), reader.boundary_id(b"</s>"), reader.special_id(b"<unk>")
    added = reader.index.number(b"<unk>\n", add=True)[:1] if unk is None else None
    # A header can claim anything. Even compressed, an n-gram takes a byte, and the table grows if it must.
    expected = sum(reader.counts[1:])
    builder = kernels.on_host("ngram.cpu_build").TableBuilder(
        len(reader.counts), len(reader.index), expected, min(expected, file_size)
    )
    for batch in unigrams:
        builder.add(*batch)
    if added is not None:
        builder.add(added[None], np.full(1, arpa.LOWEST, np.float32), np.zeros(1, np.float32))
        unk = int(added[0])
    for order in range(2, len(reader.counts) + 1):
        for batch, lines in reader.ngrams(order):
            if (row := builder.add(*batch)) is not None:
                words = reader.index.spellings().split(b"\n")
                ngram = errors.quote(b" ".join(words[word] for word in batch.words[row]))
                raise ValueError(f"line {lines[row]}: the {order}-gram {ngram} is listed twice, with different weights")
    return builder.finish(bos, eos, unk), reader.index.spellings()


def read(path: Path, encoding: str | None, verify: bool) -> tuple[Table, bytes]:
    """The table, and the words in UTF-8, each ended by a newline."""
    with reading.open_compressed(path) as file:
        head = file.peek(len(_KENLM_MAGIC))
        if head.startswith(MAGIC):
            return _read_ours(file, _is_mappable(path), verify)
        if head.startswith(_KENLM_MAGIC):
            raise ValueError(
                "is a KenLM binary, which only KenLM reads: give the ARPA file that it was built from, "
                "or make a model from text with `pathsum lm build`"
            )
        return _read_arpa(file, encoding, path.stat().st_size)
