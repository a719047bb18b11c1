"""Steps along the vocabulary axis, shared by the first and last stage of every loss.

A program holds a few rows: `starts` is a vector of pointers to them and `live` says which to read.
ALIGN comes from `launch.row_alignment`; without it, loads would be one element wide.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
INF = tl.constexpr(float("inf"))
# There is no NAN: Triton checks before a launch that each global still equals itself.


@triton.jit
def real(number: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    """A float argument in the working type. The interpreter would round a bare one to float32."""
    return (tl.zeros([], tl.float64) + number).to(REAL)


@triton.jit
def block_pointers(
    starts: tl.tensor, first: tl.tensor, count: tl.tensor, stride: tl.tensor,
    BLOCK: tl.constexpr, ALIGN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Pointers to BLOCK columns of each row, from column `first`, and which of them exist."""
    columns = first + tl.arange(0, BLOCK)
    if ALIGN == 0:
        pointers = starts[:, None] + columns[None, :].to(tl.int64) * stride
    else:
        BYTES: tl.constexpr = ALIGN * starts.dtype.element_ty.primitive_bitwidth // 8
        pointers = tl.multiple_of(starts[:, None] + columns[None, :], [BYTES, BYTES])
        count = count // ALIGN * ALIGN
    return pointers, (columns < count)[None, :]


@triton.jit
def max_and_sum_exp(
    starts: tl.tensor, live: tl.tensor, count: tl.tensor, stride: tl.tensor,
    REAL: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr, SLICES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Read each row once; return its maximum (0 if that is infinite) and Σ exp(x − maximum).

    SLICES blocks are combined within each lane, before the lanes exchange anything.
    """
    peak = tl.full(starts.shape, -INF, REAL)
    shift, total = tl.zeros(starts.shape, REAL), tl.zeros(starts.shape, REAL)
    for first in range(0, count, BLOCK * SLICES):
        slices: "tuple[tl.tensor, ...]" = ()
        for i in tl.static_range(SLICES):
            pointers, exists = block_pointers(starts, first + i * BLOCK, count, stride, BLOCK, ALIGN)
            slices = slices + (tl.load(pointers, live[:, None] & exists, -INF).to(REAL),)
        tops = slices[0]
        for i in tl.static_range(1, SLICES):
            tops = tl.maximum(tops, slices[i])
        higher = tl.maximum(peak, tl.max(tops, 1))
        shift = tl.where(tl.abs(higher) == INF, 0.0, higher)
        powers = tl.exp2((slices[0] - shift[:, None]) * LOG2_E)
        for i in tl.static_range(1, SLICES):
            powers += tl.exp2((slices[i] - shift[:, None]) * LOG2_E)
        total = total * tl.exp2((peak - shift) * LOG2_E) + tl.sum(powers, 1)
        peak = higher
    return shift, total


@triton.jit
def normalisers(
    starts: tl.tensor, live: tl.tensor, count: tl.tensor, stride: tl.tensor,
    REAL: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Each row's maximum and log2 Σ exp(x − maximum).

    The two stay apart so that a large maximum costs no digits. A row of −inf gives (0, 0), which
    leaves its scores at −inf. NaN or +inf anywhere in a row makes the second value NaN.
    """
    peak, total = max_and_sum_exp(starts, live, count, stride, REAL, BLOCK, ALIGN, 1)
    return peak, tl.where(total < INF, tl.log2(tl.where(total == 0, 1.0, total)), float("nan"))


@triton.jit
def log2_softmax(x: tl.tensor, peak: tl.tensor, log_total: tl.tensor) -> tl.tensor:
    """Normalise a tile of scores, given `normalisers` of its rows."""
    return (x.to(peak.dtype) - peak[:, None]) * LOG2_E - log_total[:, None]
