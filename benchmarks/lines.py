"""Alignment with gaps and skipped lines, beside our plain search. A fifth of the lines are never spoken."""

import itertools

import numpy as np
import torch

import pathsum
from benchmarks.measure import require

SHAPE = "T, L"
CASES = {"10 s": (500, 150), "5 min": (15_000, 4500), "1 hour": (180_000, 50_000), "10 hours": (1_800_000, 500_000)}
LINE = 30


def workload(frames, count, device):
    """Scores in which each spoken label peaks at a known frame."""
    random = np.random.default_rng(0)
    lines = random.integers(1, 32, (count // LINE, LINE))
    are_spoken = np.arange(len(lines)) % 5 != 2
    said = lines[are_spoken].ravel()
    peaks, best = np.arange(len(said)) * frames // len(said), np.zeros(frames, np.int64)
    best[peaks] = said
    scores = torch.randn(frames, 32) + 14 * torch.eye(32)[best]
    return scores.log_softmax(-1).to(device), lines.tolist(), are_spoken.tolist(), peaks.tolist()


def run(meter, case):
    if case == "10 hours" and not meter.on_gpu:
        return None
    scores, lines, are_spoken, peaks = workload(*CASES[case], meter.device)
    targets = torch.tensor(lines, device=meter.device).view(1, -1)
    calls = {
        "pathsum": lambda: pathsum.align_lines(scores, lines, separator=1),
        "pathsum, forced_align": lambda: pathsum.forced_align(scores[None], targets),
    }
    found, plain = (call() for call in calls.values())
    require(list(found.spoken) == are_spoken, f"the lines that {case} skips")
    require([span.start for span in itertools.chain(*found.spans)] == peaks, f"the labels' frames in {case}")
    require(found.score > plain[1].double().sum(), f"the plain path of {case}")
    return meter.row(case, CASES[case], None, calls)
