"""Steps along the vocabulary axis, shared by the first and last stage of every loss."""

import math

from pathsum.kernels.cpu.launch import Array, step
from pathsum.kernels.cpu.memory import load, load_some, store, store_some
from pathsum.kernels.cpu.powers import exp2
from pathsum.kernels.cpu.simd import WIDTH, Lanes, fma, max_of, maximum, splat, sum_of, to_float64

LOG2_E = 1 / math.log(2)
LN_2 = math.log(2)
INF = math.inf
NAN = math.nan
RUN = 32 * WIDTH
"""Terms added in the scores' precision before the sum moves to float64."""


@step
def shifted_sum(scores: Array, at: int, count: int) -> tuple[float, float]:
    """A row's maximum (0 for a row of −inf) and Σ exp(x − maximum), which is NaN if the row holds +inf."""
    whole = count - count % WIDTH
    tail = load_some(scores, at + whole, count - whole, -INF)
    peaks = tail
    for i in range(0, whole, WIDTH):
        peaks = maximum(load(scores, at + i), peaks)
    peak = max_of(peaks)
    shift = 0.0 if peak == -INF else peak
    sums = to_float64(exp2((tail - shift) * LOG2_E))
    for first in range(0, whole, RUN):
        run = splat(0.0, tail)
        for i in range(first, min(first + RUN, whole), WIDTH):
            run += exp2((load(scores, at + i) - shift) * LOG2_E)
        sums += to_float64(run)
    return shift, sum_of(sums)


@step
def normalisers(scores: Array, at: int, count: int) -> tuple[float, float]:
    """A row's maximum, and log2 Σ exp(x − maximum).

    The two stay apart so that a large maximum costs no digits. A row of −inf gives (0, 0), which
    leaves its scores at −inf. NaN or +inf anywhere in the row makes the second value NaN.
    """
    peak, total = shifted_sum(scores, at, count)
    return peak, 0.0 if total == 0 else math.log(total) * LOG2_E


@step
def log2_softmax(x: Lanes, peak: float, log_total: float) -> Lanes:
    return fma(x - peak, LOG2_E, -log_total)


@step
def write_softmax(
    out: Array, place: int, scores: Array, at: int, count: int, peak: float, log_total: float, factor: float
) -> None:
    """Write factor × softmax of a row; `out` may be the scores themselves."""
    whole = count - count % WIDTH
    for i in range(0, whole, WIDTH):
        store(out, place + i, exp2(log2_softmax(load(scores, at + i), peak, log_total)) * factor)
    if whole < count:
        tail = load_some(scores, at + whole, count - whole, -INF)
        store_some(out, place + whole, count - whole, exp2(log2_softmax(tail, peak, log_total)) * factor)


@step
def fill(out: Array, place: int, count: int, value: Lanes) -> None:
    whole = count - count % WIDTH
    for i in range(0, whole, WIDTH):
        store(out, place + i, value)
    store_some(out, place + whole, count - whole, value)
