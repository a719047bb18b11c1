"""What a corpus is made of."""

import dataclasses
import math
import os
import re
from pathlib import Path
from typing import NamedTuple

AUDIO_ENDING = re.compile(r"\.(wav|flac|mp3|ogg|opus|m4a|aac|mp4|mkv|webm|aiff?|caf|au|sph|wma|w64)", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Item:
    """A text, and the segment of audio that says it."""

    name: str
    audio: Path
    text: str | Path
    origin: str
    """Where it is listed."""
    start: float = 0.0
    end: float | None = None
    channel: int | None = None


class Failure(NamedTuple):
    name: str
    cause: str


Entry = Item | Failure


def seconds_of(name: str, given: object, decimal_comma: bool = False) -> float:
    """A number, or a time such as 1:02:03.5. A comma before three digits is a decimal one only where it must be."""
    text = str(given).strip()
    if grouped := re.fullmatch(r"\d{1,3}([,.'\s])\d{3}(?!\1)[.,]\d+", text):
        text, decimal_comma = text.replace(grouped[1], ""), True
    if decimal_comma or ":" in text or not re.search(r",\d{3}$", text):
        text = text.replace(",", ".")
    parts = text.split(":")
    if len(parts) > 3 or not all(re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", part) for part in parts):
        raise ValueError(f"its {name} is {str(given)[:40]!r}, but must be seconds from 0, such as 1234.5")
    seconds = sum(float(part) * 60.0**i for i, part in enumerate(reversed(parts)))
    if not math.isfinite(seconds):
        raise ValueError(f"its {name} is {text[:40]}, which is too large")
    return seconds


def locate(given: str, folders: tuple[Path, ...]) -> Path:
    """A listed file, from the first folder that has it. Windows separates folders with backslashes."""
    if "\0" in given or not given:
        raise ValueError(f"{given!r} is not a file's name")
    paths = [folder / form for folder in folders for form in dict.fromkeys((given, given.replace("\\", "/")))]
    return next((path for path in paths if os.path.exists(path)), paths[0]).absolute()
