"""Opening users' files, and writing ours whole."""

import codecs
import contextlib
import gzip
import io
import lzma
import os
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

LONGEST_LINE = 1 << 20
DRAFT = ".pathsum-"
"""What an unfinished file's name begins with."""
_BLOCK = 1 << 20


def in_file(name: Path | str, error: Exception) -> ValueError:
    """An error that names its file, before any line that it begins with."""
    return ValueError(f"{name}{', ' if str(error).startswith('line ') else ': '}{error}")


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[Any]:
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


def text_blocks(file: Any) -> Iterator[tuple[int, bytes]]:
    """Runs of whole lines as UTF-8 with Unix line ends, each with its first line's number."""
    is_wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text, line = io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8", "surrogateescape"), 1
    while block := text.read(_BLOCK):
        block += (rest := text.readline(LONGEST_LINE))
        # Joined files hold a byte-order mark each, and DOS ended a file with Ctrl-Z.
        block = block.replace("\ufeff", "").rstrip("\x1a")
        try:
            data, bad = block.encode(), block.find("\0")
        except UnicodeEncodeError as error:
            bad = error.start
        if bad >= 0:
            line += block.count("\n", 0, bad)
            raise ValueError(f"line {line}: is not text in UTF-8")
        first, line = line, line + block.count("\n")
        if len(rest) == LONGEST_LINE:
            raise ValueError(f"line {line}: is longer than {LONGEST_LINE:,} characters")
        yield first, data


def fields_by_line(file: Any) -> Iterator[tuple[int, list[bytes]]]:
    """The number and the fields of each line that has any. Only ASCII white space parts fields."""
    for first, block in text_blocks(file):
        for number, line in enumerate(block.split(b"\n"), first):
            if fields := line.split():
                yield number, fields


def shown(field: bytes) -> str:
    """A field as an error quotes it."""
    return repr(field.decode(errors="replace")[:40])


def describe(error: BaseException) -> str:
    """An error in one line."""
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    return " ".join(str(error).splitlines()) or type(error).__name__


def check_folder(path: Path) -> None:
    """Refuse a folder that cannot be made or written to."""
    nearest = next(folder for folder in (path.absolute(), *path.absolute().parents) if os.path.lexists(folder))
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest}: is not a folder")
    if not os.access(nearest, os.W_OK):
        raise PermissionError(f"{nearest}: is not writable")


def check_writable(path: Path, *inputs: Path | None) -> None:
    """Refuse a place that cannot or must not be written to; a caller may ask before its slow work."""
    if path.is_dir():
        raise IsADirectoryError(f"{path}: is a folder")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path}: is not an ordinary file")
    if path.exists() and any(given and given.exists() and path.samefile(given) for given in inputs):
        raise ValueError(f"{path}: is an input, and would be overwritten")
    folder = path.resolve().parent
    if not folder.is_dir():
        raise FileNotFoundError(f"{path}: the folder {folder} does not exist")
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"{path}: the folder {folder} is not writable")


@contextlib.contextmanager
def written_whole(path: Path) -> Iterator[BinaryIO]:
    """A file that appears whole or not at all."""
    check_writable(path)
    target = path.resolve()
    draft = target.with_name(DRAFT + uuid.uuid4().hex)
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)
