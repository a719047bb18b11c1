"""An alignment's files. The ending of a name chooses the format."""

import functools
import gzip
import json
from collections.abc import Callable
from pathlib import Path

from pathsum._core import writing
from pathsum.speech.alignment import Alignment
from pathsum.speech.output import captions, labels, manifests, page
from pathsum.speech.saved import to_json

Writer = Callable[[Alignment, str], str]
"""From an alignment and the recording's name to a file's text."""

_WITHOUT_AUDIO: dict[str, Writer] = {
    ".srt": captions.srt,
    ".vtt": captions.vtt,
    ".ass": captions.ass,
    ".TextGrid": labels.text_grid,
    ".ctm": labels.ctm,
    ".txt": labels.audacity,
}
_WITH_AUDIO: dict[str, Writer] = {
    ".html": page.html,
    ".jsonl.gz": manifests.lhotse,
    ".cuts.jsonl": manifests.lhotse,
    ".jsonl": manifests.nemo,
}
ENDINGS = (".json", *_WITHOUT_AUDIO, *_WITH_AUDIO)


def ending_of(path: Path, has_audio: bool) -> str:
    if (ending := next((end for end in ENDINGS if path.name.lower().endswith(end.lower())), None)) is None:
        raise ValueError(f"{path}: must end in {', '.join(ENDINGS[:-1])} or {ENDINGS[-1]}")
    if ending in _WITH_AUDIO and not has_audio:
        raise ValueError(f"{path}: this format needs the audio as an ordinary file")
    return ending


def write_text(path: Path, text: str) -> None:
    """A file's name may hold bytes that are no text. They come out as escapes, which JSON reads back."""
    data = text.encode(errors="backslashreplace")
    with writing.atomic_write(path) as file:
        file.write(gzip.compress(data, mtime=0) if path.suffix.lower() == ".gz" else data)


def as_json(content: object) -> str:
    return json.dumps(content, ensure_ascii=False, allow_nan=False) + "\n"


def save(alignment: Alignment, path: Path, name: str | None = None, sounds: page.Sounds | None = None) -> None:
    """`sounds` serves a caller who saves many segments of the same recordings."""
    audio = Path(alignment.audio.path) if alignment.audio else None
    ending = ending_of(path, audio is not None)
    writing.check_output(path, audio)
    if ending == ".json":
        write_text(path, as_json(to_json(alignment)))
    else:
        name = name or (audio.stem if audio else path.name[: -len(ending)])
        writers = _WITHOUT_AUDIO | _WITH_AUDIO | {".html": functools.partial(page.html, sounds=sounds)}
        write_text(path, writers[ending](alignment, name))
