"""One HTML page that holds the audio, its waveform and the words."""

import base64
import importlib.resources
import io
import json
from collections.abc import Iterator

import av
import numpy as np
from numpy.typing import NDArray

from pathsum.speech import audio
from pathsum.speech.formats.display import is_unspoken, lines_of
from pathsum.speech.results import DOUBTFUL, AlignedText, Recording

RATE, BIT_RATE, PEAKS_PER_SECOND = 16_000, 32_000, 100
MAX_HOURS = 12
"""A browser refuses a string of much more audio than this."""
CACHED_SECONDS = 600
"""Of recordings before the latest. The segments of short ones come mixed, as they were batched."""

Pcm = NDArray[np.int16]


def check_length(seconds: float) -> None:
    if seconds > MAX_HOURS * 3600:
        raise ValueError(f"an HTML page holds at most {MAX_HOURS} hours of audio, not {seconds / 3600:.1f}")


class AudioCache:
    """The latest recordings, decoded, so that the pages of their segments need not decode each again."""

    def __init__(self) -> None:
        self._held: dict[Recording, Pcm] = {}

    def pieces(self, recording: Recording, first: int, last: int) -> Iterator[Pcm]:
        if recording not in self._held:
            while sum(each.seconds for each in self._held) > CACHED_SECONDS:
                del self._held[next(iter(self._held))]
            data = bytearray()
            for piece in audio.pieces_of(recording, RATE):
                data += audio.as_pcm(piece).data
            self._held[recording] = np.frombuffer(data, np.int16)
        stretch = self._held[recording][first:last]
        return (stretch[at : at + RATE] for at in range(0, len(stretch), RATE))


def _decoded(recording: Recording, first: int, last: int) -> Iterator[Pcm]:
    """The same as `AudioCache.pieces`, with nothing held."""
    passed = 0
    for piece in audio.pieces_of(recording, RATE):
        if len(part := piece[max(first - passed, 0) : last - passed]):
            yield audio.as_pcm(part)
        if (passed := passed + len(piece)) > last:
            return


def _samples(alignment: AlignedText, cache: AudioCache | None) -> Iterator[Pcm]:
    assert alignment.audio is not None
    # A stretch from the start costs only its own length.
    read = cache.pieces if cache and alignment.start > 0 else _decoded
    return read(alignment.audio, round(alignment.start * RATE), round(alignment.end * RATE))


def _sound_and_peaks(parts: Iterator[Pcm]) -> tuple[bytes, bytes]:
    """MP3 at a constant rate: every browser plays it, and seeks in it exactly."""
    sound, peaks, rest, step = io.BytesIO(), [], np.zeros(0, np.float32), RATE // PEAKS_PER_SECOND
    with av.open(sound, "w", "mp3") as container:
        stream = container.add_stream("libmp3lame", rate=RATE, layout="mono")
        stream.codec_context.bit_rate = BIT_RATE
        for part in parts:
            frame = av.AudioFrame.from_ndarray(part[None], "s16", "mono")
            frame.sample_rate = RATE
            container.mux(stream.encode(frame))
            rest = np.append(rest, part)
            whole, rest = np.split(rest, [len(rest) // step * step])
            peaks.append(abs(whole).reshape(-1, step).max(1))
        container.mux(stream.encode(None))
    heights = np.concatenate(peaks)
    return sound.getvalue(), (255 * heights / heights.max(initial=1e-9)).astype(np.uint8).tobytes()


def page(alignment: AlignedText, name: str, cache: AudioCache | None = None) -> str:
    """The page builds its text from JSON in which no `<` stands, so nothing of the user's can become markup."""
    check_length(alignment.end - alignment.start)
    sound, peaks = (base64.b64encode(data).decode() for data in _sound_and_peaks(_samples(alignment, cache)))
    lines = [
        {
            "skipped": is_unspoken(line),
            "start": line.start,
            "words": [[s.before, s.text, s.word.start, s.word.end, s.word.confidence, s.word.kind] for s in words],
        }
        for line, words in lines_of(alignment)
    ]
    data = {"name": name, "start": alignment.start, "end": alignment.end, "warnings": alignment.warnings}
    data |= {"lines": lines, "gaps": list(map(vars, alignment.gaps)), "doubtful": DOUBTFUL}
    data |= {"peaksASecond": PEAKS_PER_SECOND, "peaks": peaks, "sound": sound}
    template = importlib.resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return template.replace("{{data}}", json.dumps(data).replace("<", "\\u003c"))
