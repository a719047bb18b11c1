"""Keys: whole numbers in the order of the values, on which all selection works.

Every NaN has one key, the highest, and both zeros have the key 0. Flipping its bits reverses the order.
"""

import triton
import triton.language as tl

from pathsum.kernels.common.gpu.rows import INF, block_pointers


@triton.jit
def to_keys(x: tl.tensor) -> tl.tensor:
    BITS: tl.constexpr = x.dtype.primitive_bitwidth
    WHOLE: tl.constexpr = tl.int64 if BITS == 64 else tl.int32
    if x.dtype.is_floating():
        INFINITY: tl.constexpr = (1 << BITS - 1) - (1 << x.dtype.fp_mantissa_width)
        bits = x.to(tl.int16 if BITS == 16 else WHOLE, bitcast=True).to(WHOLE)
        size = bits & ((1 << BITS - 1) - 1)
        return tl.where(size > INFINITY, INFINITY + 1, tl.where(bits < 0, -size, size))
    else:
        return x.to(WHOLE)


@triton.jit
def lowest(WHOLE: tl.constexpr) -> tl.tensor:
    """No float has this key, but an integer may."""
    return tl.full([], -(1 << WHOLE.primitive_bitwidth - 1), WHOLE)


@triton.jit
def higher(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The maximum in which NaN wins."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def slice_of_groups(
    row: tl.tensor, groups: tl.tensor, first: tl.constexpr, count: tl.tensor, stride: tl.tensor,
    GROUP: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Pointers to WIDTH columns of some groups of a row, from each one's column `first`, and which exist."""
    if ALIGN == 0:
        starts = row + groups.to(tl.int64) * GROUP * stride
    else:
        starts, count = row + groups * GROUP, count // ALIGN * ALIGN
    pointers, _ = block_pointers(starts, first, count, stride, WIDTH, ALIGN)
    return pointers, (groups * GROUP + first)[:, None] + tl.arange(0, WIDTH)[None, :] < count


@triton.jit
def best_keys(
    row: tl.tensor, groups: tl.tensor, count: tl.tensor,
    LARGEST: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The best key in some groups of GROUP neighbours, read WIDTH at a time so that lanes exchange little.

    Floats are compared as they are, and only the winners are turned into keys.
    """
    ELEMENT: tl.constexpr = row.dtype.element_ty
    REAL: tl.constexpr = tl.float64 if ELEMENT.primitive_bitwidth == 64 else tl.float32
    for first in tl.static_range(0, GROUP, WIDTH):
        pointers, exists = slice_of_groups(row, groups, first, count, 1, GROUP, WIDTH, ALIGN)
        if not ELEMENT.is_floating():
            x = to_keys(tl.load(pointers, exists, 0)) ^ (LARGEST - 1)
            x = tl.where(exists, x, lowest(x.dtype))
        elif LARGEST:
            x = tl.load(pointers, exists, -INF).to(REAL)
        else:
            x = -tl.load(pointers, exists, float("nan")).to(REAL)
        if first == 0:
            best = x
        elif LARGEST and ELEMENT.is_floating():
            best = higher(best, x)
        else:
            best = tl.maximum(best, x)
    if not ELEMENT.is_floating():
        return tl.max(best, 1)
    elif LARGEST:
        return to_keys(tl.reduce(best, 1, higher).to(ELEMENT))
    else:
        return to_keys((-tl.max(best, 1)).to(ELEMENT)) ^ -1
