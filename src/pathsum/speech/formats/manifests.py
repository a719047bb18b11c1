"""NeMo's and Lhotse's manifests: an entry for each spoken line, which points into the recording."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pathsum.speech.audio import DRIFT_SECONDS
from pathsum.speech.formats.display import DisplayWord, Pauses, lines_of, one_row
from pathsum.speech.formats.native import relative_path
from pathsum.speech.results import AlignedText, Line, Recording

LEAD, TAIL = 0.3, 0.3
"""The most seconds of pause that a clip takes on each side."""


class Clip(NamedTuple):
    number: int
    """The line's, from 1."""
    first: int
    last: int
    """Samples of the recording: the first, and the one after the last."""
    line: Line
    words: list[DisplayWord]


def clips_of(alignment: AlignedText) -> Iterator[Clip]:
    assert alignment.audio is not None
    pauses, audio = Pauses(alignment), alignment.audio
    for number, (line, words) in enumerate(lines_of(alignment), 1):
        if line.spoken and line.end > line.start:
            times = pauses.widened(line.start, line.end, LEAD, TAIL)
            first, last = (min(round(time * audio.rate), audio.samples) for time in times)
            yield Clip(number, first, last, line, words)


def json_lines(entries: Iterable[dict[str, Any]]) -> str:
    """In ASCII, because these files' readers open them in the locale's encoding."""
    return "".join(json.dumps(entry, allow_nan=False) + "\n" for entry in entries)


def _plain_recording(alignment: AlignedText) -> Recording:
    """These formats' loaders count the samples of a file's first track."""
    audio = alignment.audio
    assert audio is not None
    if audio.track or abs(sum(length for _, length in audio.holes)) > DRIFT_SECONDS:
        raise ValueError(
            "a manifest cannot point into a later track, or sound with a delay or holes: use `pathsum cut`"
        )
    return audio


def speaker_of(line: Line) -> dict[str, str]:
    return {"speaker": line.speaker} if line.speaker else {}


def nemo(alignment: AlignedText, folder: Path) -> str:
    audio = _plain_recording(alignment)
    path = relative_path(audio.path, folder)
    return json_lines(
        {"audio_filepath": path, "offset": first / audio.rate, "duration": (last - first) / audio.rate}
        | {"text": one_row(words), "confidence": line.confidence}
        | speaker_of(line)
        | ({} if audio.channel is None else {"channel": audio.channel})
        for _, first, last, line, words in clips_of(alignment)
    )


def lhotse(alignment: AlignedText, name: str, folder: Path) -> str:
    """A CutSet. Lhotse counts a supervision's times from its cut, and a word's from the recording."""
    audio = _plain_recording(alignment)
    channels = list(range(audio.channels))
    channel = channels if audio.channel is None and audio.channels > 1 else audio.channel or 0
    recording = {
        "id": name,
        "sources": [{"type": "file", "channels": channels, "source": relative_path(audio.path, folder)}],
        "sampling_rate": audio.rate,
        "num_samples": audio.samples,
        "duration": audio.seconds,
        "channel_ids": channels,
    }

    def cut(clip: Clip) -> dict[str, Any]:
        timed = [(shown.text, shown.word) for shown in clip.words if shown.is_timed]
        words = [[text, word.start, round(word.end - word.start, 6), word.confidence] for text, word in timed]
        common = {"id": f"{name}-{clip.number:04}", "duration": (clip.last - clip.first) / audio.rate}
        supervision = common | {"recording_id": name, "start": 0.0, "channel": channel, "text": one_row(clip.words)}
        supervision |= {"custom": {"confidence": clip.line.confidence}, "alignment": {"word": words}}
        rest = {"supervisions": [supervision | speaker_of(clip.line)], "recording": recording}
        kind = "MultiCut" if isinstance(channel, list) else "MonoCut"
        return common | {"start": clip.first / audio.rate, "channel": channel, "type": kind} | rest

    return json_lines(map(cut, clips_of(alignment)))
