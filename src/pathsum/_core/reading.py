"""Reading users' files. Text is what its byte-order mark says, or else the given encoding, or else UTF-8."""

import codecs
import contextlib
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pathsum._core.errors import in_file

MAX_LINE_LENGTH = 1 << 20
_BLOCK_BYTES = 1 << 20
_BOM_ENCODINGS = ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")


@contextlib.contextmanager
def open_compressed(path: Path) -> Iterator[Any]:
    """A file's bytes, through gzip or xz if its content says so. A ValueError within comes out naming the file."""
    with path.open("rb") as file:
        head = file.peek(6)
        try:
            if head.startswith(b"\x1f\x8b"):
                yield gzip.GzipFile(fileobj=file)
            elif head.startswith(b"\xfd7zXZ\0"):
                with lzma.open(file) as inner:
                    yield inner
            else:
                yield file
        except (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError):
            raise ValueError(f"{path}: its compressed data is cut short or damaged") from None
        except ValueError as error:
            raise in_file(path, error) from None


def check_encoding(encoding: str | None) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
    except LookupError:
        raise ValueError(f"encoding is {encoding!r}, but must be a name such as utf-8, cp1252 or shift_jis") from None


def line_number(text: str, offset: int, first: int = 1) -> int:
    return first + (text.count("\n", 0, offset) or text.count("\r", 0, offset))


def _count_newlines(data: bytes) -> int:
    """Ten times as fast as `count`. numpy is imported late, because `pathsum --help` loads this module."""
    import numpy as np

    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


def decode(file: Any, encoding: str | None = None) -> Iterator[str]:
    """A binary file's text, a block at a time, with its line ends as they are."""
    check_encoding(encoding)
    head, line = file.peek(4), 1
    name = next((name for name in _BOM_ENCODINGS if head.startswith("\ufeff".encode(name))), encoding or "utf-8")
    decoder, data = codecs.getincrementaldecoder(name)(), None
    while data != b"":
        data = file.read(_BLOCK_BYTES)
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(name, "replace")
            raise ValueError(
                f"line {line_number(before, len(before), line)}: the byte 0x{error.object[error.start]:02X} is not "
                f"text in {name.upper()}: name the file's encoding with --encoding (encoding=), such as cp1252"
            ) from None
        if "\0" in text:
            raise ValueError(
                f"line {line_number(text, text.index(chr(0)), line)}: the byte 0x00 is not text: "
                "for UTF-16 without a byte-order mark, give --encoding utf-16-le (encoding=)"
            )
        line += _count_newlines(text.encode(errors="replace")) or text.count("\r")
        # Joined files hold a byte-order mark each, and DOS ended a file with Ctrl-Z.
        yield text.replace("\ufeff", "").rstrip("\x1a")


def text_blocks(file: Any, encoding: str | None = None) -> Iterator[tuple[int, bytes]]:
    """Runs of whole lines as UTF-8 with Unix line ends, each with its first line's number."""
    newlines, line, rest = io.IncrementalNewlineDecoder(None, translate=True), 1, ""
    for text in decode(file, encoding):
        text = rest + newlines.decode(text)
        if len(text) > MAX_LINE_LENGTH and text.find("\n", 0, MAX_LINE_LENGTH + 1) < 0:
            raise ValueError(f"line {line}: is longer than {MAX_LINE_LENGTH:,} characters")
        block, end, rest = text.rpartition("\n")
        if end:
            yield line, (data := (block + end).encode())
            line += _count_newlines(data)
    if rest:
        yield line, rest.encode()


def split_fields(line: bytes) -> list[bytes]:
    """Only spaces and tabs separate fields: any other white space may be part of a word."""
    if b"\v" in line or b"\f" in line:
        return list(filter(None, line.rstrip(b"\n").replace(b"\t", b" ").split(b" ")))
    return line.split()


def fields_by_line(file: Any, encoding: str | None = None) -> Iterator[tuple[int, list[bytes]]]:
    """The number and the fields of each line that has any."""
    for first, block in text_blocks(file, encoding):
        split = split_fields if b"\v" in block or b"\f" in block else bytes.split
        for number, line in enumerate(block.split(b"\n"), first):
            if fields := split(line):
                yield number, fields
