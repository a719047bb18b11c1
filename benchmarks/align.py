"""Forced alignment of float32 scores over 32 tokens, beside torchaudio."""

import torch

import pathsum
from benchmarks.measure import require
from benchmarks.peers import torchaudio_functional

SHAPE = "B, T, L"
CASES = {
    "10 s": (1, 500, 150),
    "64 × 10 s": (64, 500, 150),
    "5 min": (1, 15_000, 4500),
    "1 hour": (1, 180_000, 50_000),
    "10 hours": (1, 1_800_000, 500_000),
}


def run(meter, case):
    batch, frames, width = CASES[case]
    if case == "10 hours" and not meter.on_gpu:
        return None
    scores = torch.randn(batch, frames, 32, device=meter.device).log_softmax(-1)
    targets = torch.randint(1, 32, (batch, width), device=meter.device)
    calls = {"pathsum": lambda: pathsum.forced_align(scores, targets)}
    labels, picked = calls["pathsum"]()
    for path, target in zip(labels, targets, strict=True):
        runs = path.unique_consecutive()
        require(torch.equal(runs[runs != 0], target), f"a path of {case} does not spell its target")
    totals = picked.double().sum(1)
    # The mirrored problem has the same best score, and crosses other tile boundaries.
    mirrored = pathsum.forced_align(scores.flip(1), targets.flip(1))[1].double().sum(1)
    require(torch.allclose(totals, mirrored, rtol=1e-12, atol=0), f"{case} and its mirror image")
    peer = torchaudio_functional()
    # torchaudio keeps a byte for each frame and state: 18 GB for an hour.
    if peer and frames <= (180_000 if meter.on_gpu else 15_000):
        singles = list(zip(scores.split(1), targets.split(1), strict=True))
        calls["torchaudio"] = lambda: [peer.forced_align(*single)[1] for single in singles]
        # It sums in float32, so its path may be a little worse, but never better.
        gain = totals - torch.cat(calls["torchaudio"]()).double().sum(1)
        require(((gain >= -1e-6) & (gain <= 1e-3 * totals.abs())).all(), f"torchaudio's score on {case}")
    return meter.row(case, CASES[case], scores.nbytes, calls)
