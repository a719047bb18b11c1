"""Writing files: whole or not at all, and never over somebody's work.

Most formats have no room to say who wrote them. So the last digits of a file's modification time hold a checksum of
its contents: any edit breaks the match, and nothing is kept beside the file. A file system with a coarse clock drops
those digits, and its files then count as the user's.
"""

import contextlib
import os
import time
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

DRAFT_PREFIX = ".pathsum-"
_TICK_NS, _TICKS = 100, 10**6
"""NTFS counts in 100 ns. A million ticks put a file's time back by under 0.1 s."""


def _checksum_ns(path: Path) -> int:
    checksum = 1
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return (1 + checksum % (_TICKS - 1)) * _TICK_NS


def is_ours(path: Path) -> bool:
    """Whether `atomic_write` made this file, and nobody has changed it since."""
    return path.is_file() and path.stat().st_mtime_ns % (_TICKS * _TICK_NS) == _checksum_ns(path)


def mark_ours(path: Path) -> None:
    checksum, now = _checksum_ns(path), time.time_ns()
    with contextlib.suppress(OSError):  # Some mounts let nobody set a time.
        os.utime(path, ns=(now, now - (now - checksum) % (_TICKS * _TICK_NS)))


def not_ours(path: Path) -> FileExistsError:
    return FileExistsError(
        f"{path}: exists, and is not pathsum's own unedited output: move it, or give --overwrite (overwrite=True)"
    )


def check_folder(path: Path) -> None:
    """Refuse a folder that cannot be made or written to."""
    nearest = next(folder for folder in (path.absolute(), *path.absolute().parents) if os.path.lexists(folder))
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest}: is not a folder")
    if not os.access(nearest, os.W_OK):
        raise PermissionError(f"{nearest}: is not writable")


def check_output(path: Path, *inputs: Path | None, overwrite: bool = False) -> None:
    """Refuse a place that cannot or must not be written to. Commands ask before their slow work.

    Not even `overwrite` replaces one of the `inputs`. An empty file, as `mktemp` makes, holds nothing to lose.
    """
    if path.is_dir():
        raise IsADirectoryError(f"{path}: is a folder")
    if path.exists():
        if not path.is_file():
            raise ValueError(f"{path}: is not an ordinary file")
        if any(given and given.exists() and path.samefile(given) for given in inputs):
            raise ValueError(f"{path}: is an input, and would be overwritten")
        if not (overwrite or path.stat().st_size == 0 or is_ours(path)):
            raise not_ours(path)
    folder = path.resolve().parent
    if not folder.is_dir():
        raise FileNotFoundError(f"{path}: the folder {folder} does not exist")
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"{path}: the folder {folder} is not writable")


@contextlib.contextmanager
def atomic_write(path: Path, *, overwrite: bool = False) -> Iterator[BinaryIO]:
    """A file that appears whole or not at all. Without `overwrite`, it replaces only our own unedited output."""
    check_output(path, overwrite=overwrite)
    target = path.resolve()
    draft = target.with_name(DRAFT_PREFIX + uuid.uuid4().hex)
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        mark_ours(draft)
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes, *, overwrite: bool = False) -> None:
    with atomic_write(path, overwrite=overwrite) as file:
        file.write(data)
