"""Errors as users see them: one line that names the cause."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


def in_file(name: Path | str, error: Exception) -> ValueError:
    """An error that names its file, before any line that it begins with."""
    return ValueError(f"{name}{', ' if str(error).startswith('line ') else ': '}{error}")


def quote(field: bytes) -> str:
    """A field of a file, short enough for a message."""
    return repr(field.decode(errors="replace")[:40])


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    return " ".join(str(error).splitlines()) or type(error).__name__


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into one line that names the install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'{error.name} is not installed: run pip install ".[{extra}]" in a clone of pathsum', name=error.name
        ) from None
