"""Probabilities of unbounded range: a mantissa times two to a whole exponent, both vectors of floats.

A logarithm in float32 loses digits as it grows; a mantissa keeps all 24 bits at any size, and sums
need neither `exp` nor `log`. Zero is any mantissa with the exponent ZERO.
"""

import math

from pathsum.kernels.common.cpu import memory
from pathsum.kernels.common.cpu.launch import Array, step
from pathsum.kernels.common.cpu.powers import exp2_fraction, exp2_int, exponent_of, nearest
from pathsum.kernels.common.cpu.rows import INF, LN_2, NAN
from pathsum.kernels.common.cpu.simd import WIDTH, Lanes, fma, maximum, minimum, shift_down, shift_up, splat, where
from pathsum.kernels.common.layout import NO_ARC

ZERO = NO_ARC

Scaled = tuple[Lanes, Lanes]


@step
def zero(like: Array) -> Scaled:
    return splat(1.0, like), splat(ZERO, like)


@step
def from_log2(weight: Lanes) -> Scaled:
    """Split 2**weight, for a weight of at least ZERO. NaN and +inf give a NaN mantissa."""
    exponent = nearest(weight)
    return exp2_fraction(weight - exponent), exponent


@step
def add(a: Scaled, b: Scaled) -> Scaled:
    first = a[1] > b[1]
    high = maximum(a[1], b[1])
    # A term 2**-100 of the other changes nothing, and the bound keeps slow subnormals away.
    shrink = exp2_int(maximum(minimum(a[1], b[1]) - high, -100.0))
    return fma(where(first, b[0], a[0]), shrink, where(first, a[0], b[0])), high


@step
def multiply(a: Scaled, b: Scaled) -> Scaled:
    """The product, with its mantissa brought into [1, 2). NaN stays NaN."""
    product = a[0] * b[0]
    excess = exponent_of(product)
    return product * exp2_int(0.0 - excess), maximum(a[1] + b[1] + excess, ZERO)


@step
def choose(condition: Lanes, a: Scaled, b: Scaled) -> Scaled:
    return where(condition, a[0], b[0]), where(condition, a[1], b[1])


@step
def lower_neighbours(previous: Scaled, current: Scaled) -> Scaled:
    return shift_up(previous[0], current[0]), shift_up(previous[1], current[1])


@step
def upper_neighbours(current: Scaled, following: Scaled) -> Scaled:
    return shift_down(current[0], following[0]), shift_down(current[1], following[1])


@step
def share(a: Scaled, b: Scaled, inverse_total: Scaled) -> Lanes:
    """a·b / total as a plain float: an occupancy. It stays at most 1 when exponents are rounded."""
    power = exp2_int(minimum(a[1] + b[1] + inverse_total[1], 16.0))
    return minimum(a[0] * b[0] * inverse_total[0] * power, 1.0)


@step
def load(array: Array, at: int) -> Scaled:
    return memory.load(array, at), memory.load(array, at + WIDTH)


@step
def store(array: Array, at: int, a: Scaled) -> None:
    memory.store(array, at, a[0])
    memory.store(array, at + WIDTH, a[1])


@step
def finalize_loss(mantissa: float, exponent: float, scale: float, zero_infinity: bool) -> tuple[float, float]:
    """From an utterance's total, its scaled loss and its new scale: 0 if it has no path."""
    if math.isnan(mantissa * scale):
        return NAN, NAN
    if exponent <= ZERO:
        return 0.0 if zero_infinity else INF, 0.0
    return (0.0 - exponent * LN_2 - math.log(mantissa + 0.0)) * scale, scale + 0.0
