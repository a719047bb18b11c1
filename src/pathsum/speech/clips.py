"""Cutting a recording into a clip for each line of its alignment, with a manifest."""

import collections
import dataclasses
import glob
import hashlib
import io
import wave
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pathsum._core import writing
from pathsum.speech import audio
from pathsum.speech.formats import native
from pathsum.speech.formats.display import one_row
from pathsum.speech.formats.manifests import Clip, clips_of, json_lines, speaker_of
from pathsum.speech.results import AlignedText, Recording

MANIFEST = "manifest.jsonl"
MAX_WAV_SAMPLES = 2**31 - 64
_WAV_HEADER_BYTES = 44

Entry = dict[str, Any]


def load_alignment(name: Path, path: Path, channel: int | None, track: str | None) -> AlignedText:
    """A saved alignment, for audio that may have moved since or be another copy."""
    old = (alignment := native.read(name)).audio
    channel, chosen = old.channel if old and channel is None else channel, old.track if old and not track else track
    recording = audio.read(path, None, channel, chosen).recording
    assert recording is not None
    seconds, then = recording.seconds, old.seconds if old else None
    if max(alignment.end - seconds, abs((then or seconds) - seconds)) > audio.SLACK_SECONDS:
        raise ValueError(f"{path}: lasts {seconds:.2f} s, but {name} is of {then or alignment.end:.2f} s")
    return dataclasses.replace(alignment, audio=recording, end=alignment.end if old else seconds)


def read_manifest(folder: Path, overwrite: bool) -> list[Entry]:
    """Its entries, with their sources relative to the folder."""
    if not (path := folder / MANIFEST).exists():
        return []
    try:
        entries = [native.loads(row) for row in path.read_bytes().splitlines() if row.strip()]
        versions = [entry["version"] for entry in entries]
    except (ValueError, KeyError, TypeError):
        entries, versions = [{}], []
    for version in versions:
        native.check_version(version, path)
    if not all(isinstance(entry.get(key), str) for entry in entries for key in ("audio_filepath", "source", "text")):
        if not overwrite:
            raise writing.not_ours(path)
        return []
    sources = {source: audio.real_path(folder.resolve() / source) for source in {entry["source"] for entry in entries}}
    return [entry | {"source": native.relative_path(sources[entry["source"]], folder)} for entry in entries]


def _checksum(text: str, wav: bytes) -> str:
    return hashlib.sha256(ascii(text).encode() + wav).hexdigest()[:16]


def _is_unedited(entry: Entry, path: Path, rate: int) -> bool:
    """An entry without a checksum vouches for its clip's length alone."""
    if "checksum" in entry:
        return bool(entry["checksum"] == _checksum(entry["text"], path.read_bytes()))
    return bool((path.stat().st_size - _WAV_HEADER_BYTES) // 2 / rate == entry.get("duration"))


def _wav_files(recording: Recording, clips: list[Clip]) -> Iterator[bytes]:
    """The recording is read once, and only one clip is held."""

    def as_wav(clip: Clip, data: bytearray) -> bytes:
        with wave.open(file := io.BytesIO(), "wb") as sound:
            sound.setparams((1, 2, recording.rate, 0, "NONE", ""))
            sound.writeframes(data.ljust(2 * (clip.last - clip.first), b"\0"))
        return file.getvalue()

    waiting, data, passed = collections.deque(clips), bytearray(), 0
    for piece in audio.pieces_of(recording, recording.rate):
        while waiting and (clip := waiting[0]).first < passed + len(piece):
            data += audio.as_pcm(piece[max(clip.first - passed, 0) : clip.last - passed]).data
            if clip.last > passed + len(piece):
                break
            yield as_wav(waiting.popleft(), data)
            data = bytearray()
        passed += len(piece)
    for clip in waiting:
        yield as_wav(clip, data)
        data = bytearray()


def cut(alignment: AlignedText, folder: Path, min_confidence: float, overwrite: bool = False) -> tuple[list[Clip], int]:
    """Replace the recording's clips in the folder. Returns the new ones, and how many lines were too doubtful."""
    recording, clips = alignment.audio, list(clips_of(alignment))
    assert recording is not None
    kept = [clip for clip in clips if clip.line.confidence >= min_confidence]
    if any(clip.last - clip.first > MAX_WAV_SAMPLES for clip in kept):
        raise ValueError(f"{recording.path}: one line's clip would pass the 4 GB of a WAV file: break the line")
    stem = Path(recording.path).stem + f"-track{recording.track}" * bool(recording.track)
    stem += f"-{recording.channel}" * (recording.channel is not None)
    paths = [folder / f"{stem}-{clip.number:04}.wav" for clip in kept]
    source = {"source": native.relative_path(recording.path, folder), "source_channel": recording.channel}
    source |= {"source_track": recording.track} if recording.track else {}

    own, others = dict[Path, Entry](), dict[Path, Entry]()
    for entry in read_manifest(folder, overwrite):
        is_own = all(entry.get(key) == source.get(key) for key in ("source", "source_channel", "source_track"))
        (own if is_own else others)[folder / entry["audio_filepath"]] = entry
    found = set(folder.glob(f"{glob.escape(stem)}-[0-9][0-9][0-9][0-9]*.wav")) - others.keys()
    # A run that was stopped leaves clips without entries.
    stale = {p for p in found if p.stem[len(stem) + 1 :].isdecimal() and (p in own or writing.is_ours(p))}
    for path in sorted({*paths, *stale}):
        if path in others and not overwrite:
            raise FileExistsError(f"{path}: is a clip of another recording: choose another folder, or give --overwrite")
        if path.exists():
            is_listed = path in own and path.is_file()
            if is_listed and not overwrite and not _is_unedited(own[path], path, recording.rate):
                raise FileExistsError(f"{path}: it or its text in {MANIFEST} was edited: move it, or give --overwrite")
            writing.check_output(path, Path(recording.path), overwrite=overwrite or is_listed)

    def save_manifest() -> None:
        writing.write_bytes(folder / MANIFEST, json_lines(others.values()).encode(), overwrite=True)

    folder.mkdir(parents=True, exist_ok=True)
    for path in {*stale, *paths}:
        others.pop(path, None)
        path.unlink(missing_ok=True)
    save_manifest()  # If this run is stopped, no old entry may describe a new clip.
    for clip, path, wav in zip(kept, paths, _wav_files(recording, kept), strict=True):
        writing.write_bytes(path, wav)
        text, duration = one_row(clip.words), (clip.last - clip.first) / recording.rate
        entry = {"version": native.VERSION, "audio_filepath": path.name, "text": text, "duration": duration}
        entry |= {"confidence": clip.line.confidence} | speaker_of(clip.line) | source
        others[path] = entry | {"source_offset": clip.first / recording.rate, "checksum": _checksum(text, wav)}
    save_manifest()
    return kept, len(clips) - len(kept)
