"""Steps along the vocabulary axis, shared by the first and last stage of every loss."""

import math

from pathsum.kernels.common.cpu.launch import Array, step
from pathsum.kernels.common.cpu.memory import AHEAD, load, load_masked, prefetch, store, store_masked
from pathsum.kernels.common.cpu.powers import exp2, exp2_int, exponent_of
from pathsum.kernels.common.cpu.simd import WIDTH, Lanes, fma, maximum, reduce_max, reduce_sum, splat, where

LOG2_E = 1 / math.log(2)
LN_2 = math.log(2)
INF = math.inf
NAN = math.nan
RUN = 32 * WIDTH
"""Terms added in the scores' precision before the sum moves to float64."""


@step
def log2(x: Lanes) -> Lanes:
    """For float64 lanes that are 0, NaN or normal: the exponent, and the series of artanh for the rest."""
    exponent = exponent_of(x * math.sqrt(2))
    near_one = x * exp2_int(0.0 - exponent)
    ratio = (near_one - 1.0) / (near_one + 1.0)
    series = splat(1 / 21, x)
    for odd in range(19, 0, -2):
        series = fma(series, ratio * ratio, 1 / odd)
    return where(x == 0.0, -INF, fma(series * ratio, 2 * LOG2_E, exponent))


@step
def row_shift(scores: Array, at: int, count: int) -> float:
    """A row's maximum, or 0 for a row of −inf."""
    whole = count - count % WIDTH
    peaks = load_masked(scores, at + whole, count - whole, -INF) if whole < count or not count else load(scores, at)
    for i in range(0, whole, WIDTH):
        peaks = maximum(load(scores, at + i), peaks)
    peak = reduce_max(peaks)
    return 0.0 if peak == -INF else peak


@step
def sum_exp(scores: Array, at: int, count: int, shift: float, scale: float) -> float:
    """Σ exp((x − shift) × scale) over a row. It is NaN if the row holds NaN, or the shift is +inf."""
    whole, factor = count - count % WIDTH, scale * LOG2_E
    zeros, total = splat(0.0, load_masked(scores, at, 0, 0.0)), 0.0
    run = exp2((load_masked(scores, at + whole, count - whole, -INF) - shift) * factor) if whole < count else zeros
    for first in range(0, max(whole, 1), RUN):
        for i in range(first, min(first + RUN, whole), WIDTH):
            prefetch(scores, at + max(count, AHEAD) + i)  # Most likely a coming row.
            run += exp2((load(scores, at + i) - shift) * factor)
        total, run = total + reduce_sum(run), zeros
    return total


@step
def normalisers(scores: Array, at: int, count: int) -> tuple[float, float]:
    """A row's maximum, and log2 Σ exp(x − maximum).

    The two stay apart so that a large maximum costs no digits. A row of −inf gives (0, 0), which
    leaves its scores at −inf. NaN or +inf anywhere in the row makes the second value NaN.
    """
    peak = row_shift(scores, at, count)
    total = sum_exp(scores, at, count, peak, 1.0)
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
        tail = load_masked(scores, at + whole, count - whole, -INF)
        store_masked(out, place + whole, count - whole, exp2(log2_softmax(tail, peak, log_total)) * factor)


@step
def fill(out: Array, place: int, count: int, value: Lanes) -> None:
    whole = count - count % WIDTH
    for i in range(0, whole, WIDTH):
        store(out, place + i, value)
    store_masked(out, place + whole, count - whole, value)
