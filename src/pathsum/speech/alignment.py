"""An aligned text, and its file."""

import dataclasses
import json
import os
from pathlib import Path

from pathsum import files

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
        with files.written_whole(Path(path)) as file:
            file.write(json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False).encode() + b"\n")


def check_destination(path: Path, *inputs: Path) -> None:
    """Refuse a place that `save` cannot write to; a caller may ask before the slow work."""
    if path.suffix.lower() != ".json":
        raise ValueError(f"{path}: the output is JSON, so its name must end in .json")
    files.check_writable(path, *inputs)
