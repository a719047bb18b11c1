"""Audio files for tests."""

from pathlib import Path

import numpy as np
import pytest

av = pytest.importorskip("av", reason="needs the speech extra")

SAMPLE = Path(__file__).parents[1] / "examples" / "sample.flac"
SAMPLE_TEXT = SAMPLE.with_suffix(".txt")


def write_audio(path, samples, rate, codec, layout="mono"):
    """`samples` is N, or N×channels."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples, np.float32).reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path
