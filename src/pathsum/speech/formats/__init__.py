"""An alignment's files. The ending of a name chooses the format."""

import gzip
from collections.abc import Callable
from pathlib import Path

from pathsum._core import errors, writing
from pathsum.speech.formats import html, labels, manifests, native, subtitles
from pathsum.speech.results import AlignedText

_WITH_AUDIO = (".html", ".jsonl.gz", ".cuts.jsonl", ".jsonl")
ENDINGS = (".json", ".srt", ".vtt", ".ass", ".TextGrid", ".ctm", ".txt", *_WITH_AUDIO)


def ending_of(path: Path, has_audio: bool) -> str:
    if (ending := next((end for end in ENDINGS if path.name.lower().endswith(end.lower())), None)) is None:
        raise ValueError(f"{path}: must end in {', '.join(ENDINGS[:-1])} or {ENDINGS[-1]}")
    if ending in _WITH_AUDIO and not has_audio:
        raise ValueError(f"{path}: this format needs the audio as an ordinary file")
    return ending


def render(alignment: AlignedText, path: Path, name: str | None = None, cache: html.AudioCache | None = None) -> bytes:
    """What a file at this path would hold. `name` is the recording's, and `cache` serves many segments of one."""
    ending, folder = ending_of(path, alignment.audio is not None), path.resolve().parent
    if ending == ".json":
        return native.dumps(native.to_json(alignment, folder))
    title = name or (Path(alignment.audio.path).stem if alignment.audio else path.name[: -len(ending)])
    writers: dict[str, Callable[[], str]] = {
        ".srt": lambda: subtitles.srt(alignment),
        ".vtt": lambda: subtitles.vtt(alignment),
        ".ass": lambda: subtitles.ass(alignment),
        ".TextGrid": lambda: labels.textgrid(alignment),
        ".ctm": lambda: labels.ctm(alignment, title),
        ".txt": lambda: labels.audacity(alignment),
        ".html": lambda: html.page(alignment, title, cache),
        ".jsonl": lambda: manifests.nemo(alignment, folder),
        ".cuts.jsonl": lambda: manifests.lhotse(alignment, title, folder),
    }
    try:
        data = writers[".cuts.jsonl" if ending == ".jsonl.gz" else ending]().encode(errors="backslashreplace")
    except ValueError as error:
        raise errors.in_file(path, error) from None
    return gzip.compress(data, mtime=0) if ending == ".jsonl.gz" else data


def save(alignment: AlignedText, path: Path, overwrite: bool) -> None:
    ending_of(path, alignment.audio is not None)
    writing.check_output(path, Path(alignment.audio.path) if alignment.audio else None, overwrite=overwrite)
    writing.write_bytes(path, render(alignment, path), overwrite=overwrite)
