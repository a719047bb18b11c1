"""Log-sum-exp of float32 rows, beside torch, eager and compiled."""

import torch

import pathsum
from benchmarks.measure import relative_error, require
from benchmarks.peers import eager_and_compiled

SHAPE = "rows, columns"
CASES = {"short": (1_000_000, 32), "medium": (200_000, 500), "long": (4096, 32_000)}


def run(meter, case):
    x = torch.randn(CASES[case], device=meter.device)
    sides = {"pathsum": pathsum.logsumexp} | eager_and_compiled(lambda x: torch.logsumexp(x, -1))
    true = torch.logsumexp(x.double(), -1)
    errors = {name: relative_error(side(x), true) for name, side in sides.items()}
    require(max(errors.values()) < 1e-6, f"the values on {case}")
    return meter.row(case, CASES[case], x.nbytes, {name: lambda f=f: f(x) for name, f in sides.items()}, errors)
