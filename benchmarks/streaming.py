"""One step of many live streams in the narrow search, with their partial results."""

import time

import numpy as np
import torch

from benchmarks import decoding
from benchmarks.measure import require
from pathsum.wfst import Decoder

SHAPE = "streams, frames"
CASES = {"a step": False, "a step, and reading each stream's words": True}
CHUNK = 8


def run(meter, case):
    count, rounds = (2000, 6) if meter.on_gpu else (100, 3)
    scores, decoder = decoding.scores(count).to(meter.device), Decoder(decoding.graph(meter.device))
    expected, samples, peak = decoder.decode(scores), [], None
    if meter.on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    for _ in range(1 + rounds):  # The first is the warm-up.
        streams = [decoder.open() for _ in range(count)]
        for chunk in scores.split(CHUNK, 1):
            start = time.perf_counter()
            partials = decoder.advance(streams, chunk)
            said = sum(len(partial.words) for partial in partials) if CASES[case] else 1
            samples.append(time.perf_counter() - start)
        require(said and decoder.finish(streams) == expected, "the streams and decode")
    if meter.on_gpu:
        peak = torch.cuda.max_memory_allocated() - before
    median, worst = np.percentile(samples[len(samples) // (1 + rounds) :], [50, 99]).tolist()
    result = {"wall_seconds": median, "p99_seconds": worst, "gpu_seconds": None, "peak_bytes": peak, "error": None}
    return {"case": case, "shape": (count, CHUNK), "floor_seconds": None, "results": {"pathsum": result}}
