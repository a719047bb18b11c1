"""A clip for each line of an alignment, with a manifest."""

import collections
import json
import wave
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pathsum._core import writing
from pathsum.speech import audio, output, saved
from pathsum.speech.alignment import Alignment, Recording
from pathsum.speech.output.display import one_row
from pathsum.speech.output.manifests import Clip, clips_of, json_lines

MANIFEST, MANIFEST_VERSION = "manifest.jsonl", 1
MAX_WAV_SAMPLES = 2**31 - 64


def other_entries(folder: Path, source: str, channel: int | None) -> list[dict[str, Any]]:
    """What the folder's manifest holds of other recordings."""
    if not (path := folder / MANIFEST).exists():
        return []
    foreign = ValueError(f"{path}: was not written by `pathsum cut`, and would be overwritten: choose another folder")
    try:
        entries = [json.loads(row) for row in path.read_bytes().splitlines() if row.strip()]
        versions = {entry["version"] for entry in entries}
    except (ValueError, KeyError, TypeError):
        raise foreign from None
    for version in versions:
        saved.check_version(version, MANIFEST_VERSION, path)
    if not all(entry.get("audio_filepath") and entry.keys() >= {"source", "source_channel"} for entry in entries):
        raise foreign
    return [entry for entry in entries if (entry["source"], entry["source_channel"]) != (source, channel)]


def _samples_of(recording: Recording, clips: list[Clip]) -> Iterator[tuple[Clip, bytearray]]:
    """The recording is read once, and only one clip is held."""
    waiting, data, passed = collections.deque(clips), bytearray(), 0
    for piece in audio.pieces_of(recording, recording.rate):
        while waiting and (clip := waiting[0]).first < passed + len(piece):
            data += audio.as_pcm(piece[max(clip.first - passed, 0) : clip.last - passed]).data
            if clip.last > passed + len(piece):
                break
            yield waiting.popleft(), data
            data = bytearray()
        passed += len(piece)
    for clip in waiting:
        yield clip, data + np.zeros(clip.last - clip.first - len(data) // 2, np.int16).data
        data = bytearray()


def cut(alignment: Alignment, folder: Path, least_confidence: float) -> tuple[list[Clip], list[Clip]]:
    """Write the clips, as 16-bit WAV at the recording's rate. Returns those kept, and those that were too doubtful."""
    recording, clips = alignment.audio, list(clips_of(alignment))
    assert recording is not None
    kept, left = ([clip for clip in clips if (clip.line.confidence >= least_confidence) == side] for side in (1, 0))
    entries = other_entries(folder, recording.path, recording.channel)
    stem = Path(recording.path).stem + ("" if recording.channel is None else f"-{recording.channel}")
    names = {clip.number: f"{stem}-{clip.number:04}.wav" for clip in kept}
    if shared := set(names.values()) & {entry["audio_filepath"] for entry in entries}:
        raise ValueError(f"{folder / min(shared)}: is a clip of another recording: choose another folder")
    if any(clip.last - clip.first > MAX_WAV_SAMPLES for clip in kept):
        raise ValueError(f"{recording.path}: one line's clip would pass the 4 GB of a WAV file: break the line")
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / MANIFEST).exists():  # If this run is stopped, no old entry may describe a new clip.
        output.write_text(folder / MANIFEST, json_lines(entries))
    for clip, data in _samples_of(recording, kept):
        with writing.atomic_write(folder / names[clip.number]) as file, wave.open(file, "wb") as sound:
            sound.setparams((1, 2, recording.rate, len(data) // 2, "NONE", ""))
            sound.writeframes(data)
        entries.append(
            {"version": MANIFEST_VERSION, "audio_filepath": names[clip.number], "text": one_row(clip.words)}
            | {"duration": (clip.last - clip.first) / recording.rate, "confidence": clip.line.confidence}
            | {"source": recording.path, "source_channel": recording.channel}
            | {"source_offset": clip.first / recording.rate}
        )
    output.write_text(folder / MANIFEST, json_lines(entries))
    return kept, left
