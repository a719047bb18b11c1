"""NeMo's and Lhotse's manifests: an entry for each spoken line, which points into the recording."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pathsum.speech.alignment import Alignment, Line
from pathsum.speech.output.display import Shown, lines_of, one_row
from pathsum.speech.output.pauses import Pauses

LEAD, TAIL = 0.3, 0.3
"""The most seconds of pause that a clip takes on each side."""


class Clip(NamedTuple):
    number: int
    """The line's, from 1."""
    first: int
    last: int
    """Samples of the recording: the first, and the one after the last."""
    line: Line
    words: list[Shown]


def clips_of(alignment: Alignment) -> Iterator[Clip]:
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


def nemo(alignment: Alignment, name: str) -> str:
    audio = alignment.audio
    assert audio is not None
    return json_lines(
        {"audio_filepath": audio.path, "offset": first / audio.rate, "duration": (last - first) / audio.rate}
        | {"text": one_row(words), "confidence": line.confidence}
        | ({} if audio.channel is None else {"channel": audio.channel})
        for _, first, last, line, words in clips_of(alignment)
    )


def lhotse(alignment: Alignment, name: str) -> str:
    """A CutSet. Lhotse counts a supervision's times from its cut, and a word's from the recording."""
    audio = alignment.audio
    assert audio is not None
    channels = list(range(audio.channels))
    channel = channels if audio.channel is None and audio.channels > 1 else audio.channel or 0
    recording = {
        "id": name,
        "sources": [{"type": "file", "channels": channels, "source": audio.path}],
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
        rest = {"supervisions": [supervision], "recording": recording}
        kind = "MultiCut" if isinstance(channel, list) else "MonoCut"
        return common | {"start": clip.first / audio.rate, "channel": channel, "type": kind} | rest

    return json_lines(map(cut, clips_of(alignment)))
