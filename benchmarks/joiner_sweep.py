"""The fused joiner against torch's joiner with our loss, by wall time, on the sweep's shapes and layouts."""

import statistics
import time

import torch

import pathsum
from benchmarks.joiner import unfused
from benchmarks.measure import relative_error, require
from benchmarks.sweep import LAYOUTS, SIZES, TRANSPOSED, Problem

CASES = list(SIZES)
HIDDEN, REPEATS = 640, 7


def _calls(problem):
    """On the lattices that the sweep gives `rnnt_loss`."""
    frames, labels = (100, problem.labels) if problem.labels else (20, 4)
    like = {"device": problem.device, "dtype": torch.bfloat16}
    sides = [torch.randn(problem.batch, size, HIDDEN, **like) for size in (frames, labels + 1)]
    if problem.layout == TRANSPOSED:
        sides = [each.mT.contiguous().mT for each in sides]
    layer, given = torch.nn.Linear(HIDDEN, problem.vocabulary, **like), problem.transcripts(frames, labels)
    leaves = [*(each.requires_grad_() for each in sides), layer.weight, layer.bias]
    return (
        lambda: torch.autograd.grad(pathsum.joint_rnnt_loss(*leaves, *given, -1), leaves),
        lambda: torch.autograd.grad(unfused(pathsum.rnnt_loss, *leaves, *given), leaves),
    )


def _wall_seconds(call):
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def rows(device, cases):
    found = []
    for axis in cases if device.type == "cuda" else []:
        for layout in LAYOUTS:
            times = []
            for size in SIZES[axis]:
                calls = _calls(Problem(device, layout, **{axis: size}))
                pairs = zip(*(call() for call in calls), strict=True)
                require(all(relative_error(*pair) < 0.1 for pair in pairs), f"{axis} {size}, {layout}")
                turns = [[_wall_seconds(call) for call in calls] for _ in range(REPEATS)]
                times.append([float(f"{statistics.median(side):.3g}") for side in zip(*turns, strict=True)])
            seconds, peer_seconds = zip(*times, strict=True)
            found.append(
                {"case": axis, "layout": layout, "sizes": SIZES[axis], "seconds": seconds, "peer_seconds": peer_seconds}
            )
    return found
