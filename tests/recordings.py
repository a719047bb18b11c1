"""Audio files for tests."""

from pathlib import Path

import numpy as np
import pytest

av = pytest.importorskip("av", reason="needs the speech extra")

SAMPLE = Path(__file__).parents[1] / "examples" / "sample.flac"
SAMPLE_TEXT = SAMPLE.with_suffix(".txt")


def read_audio(path, rate=16000):
    return pytest.importorskip("pathsum.speech", exc_type=ImportError).read_audio(path, rate)


def write_video(path, *tracks, codec="pcm_s16le", start=0, languages=(), default=None):
    """A picture from `start` on. Each track is a list of a time and the samples at 16 kHz that begin then."""
    with av.open(str(path), "w") as container:
        picture = container.add_stream("mpeg4", rate=1, width=16, height=16)
        sounds = [container.add_stream(codec, rate=16000, layout="mono") for _ in tracks]
        for i, sound in enumerate(sounds):
            sound.metadata.update({"language": languages[i]} if languages else {})
            sound.disposition = av.stream.Disposition.default.value * (i == default)
        for second in range(start, start + 12):
            (frame := av.VideoFrame(16, 16, "yuv420p")).pts = second
            container.mux(picture.encode(frame))
        container.mux(picture.encode(None))
        for sound, parts in zip(sounds, tracks, strict=True):
            for time, samples in parts:
                for at in range(0, len(samples), 1024):
                    frame = av.AudioFrame.from_ndarray(np.array([samples[at : at + 1024]], "f4"), "flt", "mono")
                    frame.sample_rate, frame.pts = 16000, round(16000 * time) + at
                    container.mux(sound.encode(frame))
            container.mux(sound.encode(None))
    return path


def write_audio(path, samples, rate, codec, layout="mono"):
    """`samples` is N, or N×channels."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples, np.float32).reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path
