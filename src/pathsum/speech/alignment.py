"""An aligned text, and its file."""

import dataclasses
import json
import os
import uuid
from pathlib import Path

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Word:
    """A word as written, its times in seconds, and the mean probability of its tokens' frames."""

    word: str
    start: float
    end: float
    score: float


@dataclasses.dataclass(frozen=True)
class Alignment:
    """Every word of a text, in order."""

    words: tuple[Word, ...]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON in UTF-8. The file appears whole or not at all."""
        check_destination(Path(path))
        content = {"version": FORMAT_VERSION, "words": [dataclasses.asdict(word) for word in self.words]}
        _write_whole(Path(path), json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def check_destination(path: Path) -> None:
    """Refuse a place that `save` cannot write to; a caller may ask before the slow work."""
    if path.suffix.lower() != ".json":
        raise ValueError(f"{path}: the output is JSON, so its name must end in .json")
    if path.is_dir():
        raise IsADirectoryError(f"{path}: is a folder")
    folder = path.resolve().parent
    if not folder.is_dir():
        raise FileNotFoundError(f"{path}: the folder {folder} does not exist")
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"{path}: the folder {folder} is not writable")


def _write_whole(path: Path, text: str) -> None:
    target = path.resolve()
    draft = target.with_name(f".pathsum-{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)
