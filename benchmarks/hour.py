"""What an hour of speech costs beside the model, on the CPU: python -m benchmarks.hour"""

import tempfile
import time
from pathlib import Path

import av
import numpy as np
import torch

from benchmarks import joined
from benchmarks.decoding import SHARED
from benchmarks.measure import Meter, require
from pathsum import speech
from pathsum.speech import audio


def write_hour(path):
    """The shared clips over and over, as FLAC. Returns the lines."""
    parts = joined.recordings()
    offsets, lines = np.cumsum([0, *map(len, parts)]) / joined.RATE, []
    with av.open(str(path), "w") as container:
        stream = container.add_stream("flac", rate=joined.RATE, layout="mono")
        for start in np.arange(0, 3600, offsets[-1]):
            frame = av.AudioFrame.from_ndarray(audio.as_pcm(np.concatenate(parts))[None], "s16", "mono")
            frame.sample_rate = joined.RATE
            container.mux(stream.encode(frame))
            lines += joined.lines_of(SHARED, start + offsets)
        container.mux(stream.encode(None))
    return lines


def main():
    aligner, meter, inside, found = speech.Aligner(device="cpu"), Meter(torch.device("cpu")), [], []
    network = aligner._aligner.model.network
    network.register_forward_pre_hook(lambda *_: inside.append(-time.perf_counter()))
    network.register_forward_hook(lambda *_: inside.append(time.perf_counter()))
    with tempfile.TemporaryDirectory() as folder:
        lines = joined.altered(write_hour(path := Path(folder, "hour.flac")), 0, add=True)

        def align():
            found.append(aligner.align(path, joined.text_of(lines)))
            for ending in (".json", ".srt"):
                found[0].save(path.with_suffix(ending))

        seconds, peak = meter._with_peak(align)
    score = joined.scored(lines, [word.start for word in found[0].words], [not line.spoken for line in found[0].lines])
    share = (score.errors <= 0.0401).mean()
    require(
        share >= 0.99 and all(score.marked) and not any(score.wrongly_marked), f"{share:.1%} of the starts are right"
    )
    print(f"{found[0].end / 60:.0f} minutes, {len(found[0].words):,} words, {share:.1%} of them within 40 ms")
    outside = seconds - sum(inside)
    print(f"{seconds:.0f} s, of which {outside:.1f} s ({outside / seconds:.1%}) outside the network")
    print(f"{peak / 1e6:.0f} MB at the peak, beside the loaded model")


if __name__ == "__main__":
    main()
