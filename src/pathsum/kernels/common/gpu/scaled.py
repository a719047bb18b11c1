"""Probabilities of unbounded range: a mantissa times two to a whole exponent, both floats.

A logarithm in float32 loses digits as it grows; a mantissa keeps all 24 bits at any size. A sum
costs one `exp2` and no logarithm, and nothing needs float64. Zero is any mantissa with the exponent
ZERO. Mantissas drift by at most a factor of five a frame, so `normalised` is due only now and then.
"""

import triton
import triton.language as tl

from pathsum.kernels.common.gpu.rows import INF, LN_2
from pathsum.kernels.common.layout import NO_ARC

ZERO = tl.constexpr(NO_ARC)

Scaled = tuple[tl.tensor, tl.tensor]


@triton.jit
def one_where(condition: tl.tensor, REAL: tl.constexpr) -> "Scaled":
    return tl.full(condition.shape, 1.0, REAL), tl.where(condition, 0.0, ZERO).to(REAL)


@triton.jit
def from_log2(weight: tl.tensor) -> "Scaled":
    """Split 2**weight, for a weight of at least ZERO. NaN and +inf give a NaN mantissa."""
    exponent = tl.floor(weight + 0.5)
    return tl.exp2(weight - exponent), exponent


@triton.jit
def add(a: "Scaled", b: "Scaled") -> "Scaled":
    gap = a[1] - b[1]
    shrink = tl.exp2(-tl.abs(gap))
    first = gap > 0
    return tl.where(first, b[0], a[0]) * shrink + tl.where(first, a[0], b[0]), tl.maximum(a[1], b[1])


@triton.jit
def multiply(a: "Scaled", b: "Scaled") -> "Scaled":
    return a[0] * b[0], tl.maximum(a[1] + b[1], ZERO)


@triton.jit
def choose(condition: tl.tensor, a: "Scaled", b: "Scaled") -> "Scaled":
    return tl.where(condition, a[0], b[0]), tl.where(condition, a[1], b[1])


@triton.jit
def normalised(a: "Scaled") -> "Scaled":
    """Bring the mantissa into [1, 2), exactly. NaN stays NaN."""
    if a[0].dtype == tl.float64:
        biased = a[0].to(tl.int64, bitcast=True) >> 52
        return a[0] * ((2046 - biased) << 52).to(tl.float64, bitcast=True), a[1] + (biased - 1023).to(tl.float64)
    else:
        biased = a[0].to(tl.int32, bitcast=True) >> 23
        return a[0] * ((254 - biased) << 23).to(tl.float32, bitcast=True), a[1] + (biased - 127).to(tl.float32)


@triton.jit
def gather(a: "Scaled", lanes: tl.tensor, AXIS: tl.constexpr) -> "Scaled":
    """Read other lanes. A float32 pair travels as one word, which halves the barriers."""
    if a[0].dtype == tl.float64:
        return tl.gather(a[0], lanes, AXIS), tl.gather(a[1], lanes, AXIS)
    else:
        low = a[0].to(tl.uint32, bitcast=True).to(tl.uint64)
        high = a[1].to(tl.uint32, bitcast=True).to(tl.uint64)
        word = tl.gather(high << 32 | low, lanes, AXIS)
        return (
            word.to(tl.uint32).to(tl.float32, bitcast=True),
            (word >> 32).to(tl.uint32).to(tl.float32, bitcast=True),
        )


@triton.jit
def lower_neighbours(a: "Scaled", LANES: tl.constexpr, GROUP: tl.constexpr) -> "Scaled":
    """Read the lane before. The first of each GROUP lanes gets zero. A group of one warp needs no barrier."""
    if GROUP == LANES:
        lane = tl.arange(0, LANES)
        before = gather(a, tl.maximum(lane - 1, 0), 0)
        return before[0], tl.where(lane == 0, ZERO, before[1])
    else:
        lane = tl.broadcast_to(tl.arange(0, GROUP)[None, :], [LANES // GROUP, GROUP])
        before = gather((a[0].reshape(lane.shape), a[1].reshape(lane.shape)), tl.maximum(lane - 1, 0), 1)
        return before[0].reshape([LANES]), tl.where(lane == 0, ZERO, before[1]).reshape([LANES])


@triton.jit
def share(a: "Scaled", b: "Scaled", inverse_total: "Scaled") -> tl.tensor:
    """a·b / total as a plain float: an occupancy. It stays at most 1 when exponents are rounded."""
    return tl.minimum(a[0] * b[0] * inverse_total[0] * tl.exp2(a[1] + b[1] + inverse_total[1]), 1.0)


@triton.jit
def load(pointers: tl.tensor, apart: tl.tensor, mask: tl.tensor) -> "Scaled":
    """Read mantissas, and exponents `apart` elements later; zero where masked."""
    return tl.load(pointers, mask, 1.0), tl.load(pointers + apart, mask, ZERO)


@triton.jit
def store(pointers: tl.tensor, apart: tl.tensor, a: "Scaled", mask: tl.tensor) -> None:
    tl.store(pointers, a[0], mask)
    tl.store(pointers + apart, a[1], mask)


@triton.jit
def finalize_loss(
    total: "Scaled", poisoned: tl.tensor, factor: tl.tensor, zero_infinity: tl.tensor,
    loss: tl.tensor, scale: tl.tensor, inverse_total: tl.tensor,
) -> None:  # fmt: skip
    """Store an utterance's scaled loss and the inverse of its total. Its scale becomes 0 if it has no path."""
    weight = tl.where(poisoned, float("nan"), tl.load(scale))
    no_path = (total[1] <= ZERO) & (weight == weight)
    value = (0.0 - total[1].to(tl.float64) - tl.log2(total[0].to(tl.float64))) * LN_2 * factor * weight
    tl.debug_barrier()
    tl.store(loss, tl.where(no_path, tl.where(zero_infinity != 0, 0.0, INF), value))
    tl.store(scale, tl.where(no_path, 0.0, weight))
    tl.store(inverse_total, 1.0 / total[0].to(tl.float64))
    tl.store(inverse_total + 1, -total[1])
