"""Top-k beside torch. Scores are normal and float32, unless the case says otherwise."""

import math

import torch

import pathsum
from benchmarks.measure import require

SHAPE = "rows, columns, k"
KINDS = {
    "": lambda x: x,
    "bfloat16": torch.Tensor.bfloat16,
    "transposed": lambda x: x.T.contiguous().T,
    "ascending": lambda x: x.sort().values,
    "all equal": torch.ones_like,
    "half −inf": lambda x: x.where(torch.rand_like(x) < 0.5, -math.inf),
}
SHAPES = {
    "one row": (1, 128_256, 50),
    "small batch": (64, 128_000, 8),
    "wide": (256, 256_000, 10),
    "tall": (4096, 32_000, 8),
    "k = 64": (1024, 128_256, 64),
    "k = 2048": (64, 1_048_576, 2048),
    "few rows": (4, 131_072, 2048),
    "k = 5000": (32, 50_257, 5000),
    "k = 4000": (512, 50_257, 4000),
    "k = 30,000": (1, 1_048_576, 30_000),
    "short rows": (65_536, 1024, 8),
    "tiny rows": (10_000_000, 8, 2),
    "giant row": (1, 100_000_000, 100),
    "giant k": (1, 100_000_000, 100_000),
}
CASES = [
    *SHAPES,
    *(f"{name}, bfloat16" for name in ("wide", "tall", "k = 64", "short rows")),
    *(f"{name}, {kind}" for name in ("small batch", "k = 64") for kind in list(KINDS)[2:]),
]
ON_CPU = ("one row", "small batch", "k = 2048", "k = 5000", "short rows", "tiny rows")


def run(meter, case):
    name, _, kind = case.partition(", ")
    if not meter.on_gpu and name not in ON_CPU:
        return None
    *shape, k = SHAPES[name]
    x = KINDS[kind](torch.randn(shape, device=meter.device))
    values, indices = pathsum.topk(x, k)
    require(
        torch.equal(values, x.topk(k).values) and torch.equal(values, x.gather(1, indices)), f"the values on {case}"
    )
    require(((values.diff() < 0) | (indices.diff() > 0)).all(), f"the order of ties on {case}")
    return meter.row(case, SHAPES[name], x.nbytes, {"pathsum": lambda: pathsum.topk(x, k), "torch": lambda: x.topk(k)})
