"""Steps along the vocabulary axis, shared by the first and last stage of every loss.

A program holds a few rows: `starts` is a vector of pointers to them and `live` says which to read.
ALIGN comes from `launch.row_alignment`; without it, loads would be one element wide. Rows that it finds badly
aligned, as at an odd vocabulary, can be *peeled*: each is a body of whole aligned vectors, and a few edge columns.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
INF = tl.constexpr(float("inf"))
# There is no NAN: Triton checks before a launch that each global still equals itself.

Slices = tuple[tl.tensor, ...]
"""Neighbouring blocks of the same rows."""


@triton.jit
def real(number: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    """A float argument in the working type. The interpreter would round a bare one to float32."""
    return (tl.zeros([], tl.float64) + number).to(REAL)


@triton.jit
def block_pointers(
    starts: tl.tensor, first: tl.tensor, count: tl.tensor, stride: tl.tensor,
    BLOCK: tl.constexpr, ALIGN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Pointers to BLOCK columns of each row, from column `first`, and which are below `count`: a scalar, or ROWS×1."""
    columns = first + tl.arange(0, BLOCK)
    if ALIGN == 0:
        pointers = starts[:, None] + columns[None, :].to(tl.int64) * stride
    else:
        BYTES: tl.constexpr = ALIGN * starts.dtype.element_ty.primitive_bitwidth // 8
        pointers = tl.multiple_of(starts[:, None] + columns[None, :], [BYTES, BYTES])
        count = count // ALIGN * ALIGN
    return pointers, columns[None, :] < count


@triton.jit
def peel(starts: tl.tensor, count: tl.tensor, VECTOR: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For contiguous rows: each body's first column, its length (ROWS×1), and the ROWS×2·VECTOR columns around it.

    Of the last, those from `count` on do not exist.
    """
    SIZE: tl.constexpr = starts.dtype.element_ty.primitive_bitwidth // 8
    head = tl.minimum(-(starts.to(tl.int64) // SIZE).to(tl.int32) & (VECTOR - 1), count)
    body, edge = ((count - head) // VECTOR * VECTOR)[:, None], tl.arange(0, 2 * VECTOR)[None, :]
    return head, body, tl.where(edge < head[:, None], edge, edge + body)


@triton.jit
def load_slices(
    starts: tl.tensor, live: tl.tensor, first: tl.tensor, count: tl.tensor, stride: tl.tensor,
    BLOCK: tl.constexpr, ALIGN: tl.constexpr, SLICES: tl.constexpr,
) -> "Slices":  # fmt: skip
    """SLICES blocks from column `first` on, with −inf for what is not read."""
    slices: "Slices" = ()
    for i in tl.static_range(SLICES):
        pointers, exists = block_pointers(starts, first + i * BLOCK, count, stride, BLOCK, ALIGN)
        slices = slices + (tl.load(pointers, live[:, None] & exists, -INF),)
    return slices


@triton.jit
def _shift_of(peak: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(peak) == INF, 0.0, peak)


@triton.jit
def _absorb(peak: tl.tensor, total: tl.tensor, slices: "Slices") -> tuple[tl.tensor, tl.tensor]:
    """Add to a running maximum and sum. The slices are combined within each lane, before lanes exchange anything."""
    tops = slices[0].to(peak.dtype)
    for i in tl.static_range(1, len(slices)):
        tops = tl.maximum(tops, slices[i].to(peak.dtype))
    higher = tl.maximum(peak, tl.max(tops, 1))
    shift = _shift_of(higher)
    powers = tl.exp2((slices[0].to(peak.dtype) - shift[:, None]) * LOG2_E)
    for i in tl.static_range(1, len(slices)):
        powers += tl.exp2((slices[i].to(peak.dtype) - shift[:, None]) * LOG2_E)
    return higher, total * tl.exp2((peak - shift) * LOG2_E) + tl.sum(powers, 1)


@triton.jit
def max_and_sum_exp(
    starts: tl.tensor, live: tl.tensor, count: tl.tensor, stride: tl.tensor,
    REAL: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr, SLICES: tl.constexpr, PEEL: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Read each row once, SLICES blocks at a time; return its maximum (0 if that is infinite) and Σ exp(x − maximum).

    With PEEL, ALIGN is that of the bodies.
    """
    peak, total, body = tl.full(starts.shape, -INF, REAL), tl.zeros(starts.shape, REAL), count
    if PEEL:
        head, body, edges = peel(starts, count, ALIGN)
        at_edges = tl.load(starts[:, None] + edges, live[:, None] & (edges < count), -INF)
        starts, count = starts + head, count // ALIGN * ALIGN
    for first in range(0, count, BLOCK * SLICES):
        peak, total = _absorb(peak, total, load_slices(starts, live, first, body, stride, BLOCK, ALIGN, SLICES))
    if PEEL:
        peak, total = _absorb(peak, total, (at_edges,))
    return _shift_of(peak), total


@triton.jit
def normalisers(
    starts: tl.tensor, live: tl.tensor, count: tl.tensor, stride: tl.tensor,
    REAL: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr, SLICES: tl.constexpr = 1, PEEL: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Each row's maximum and log2 Σ exp(x − maximum).

    The two stay apart so that a large maximum costs no digits. A row of −inf gives (0, 0), which
    leaves its scores at −inf. NaN or +inf anywhere in a row makes the second value NaN.
    """
    peak, total = max_and_sum_exp(starts, live, count, stride, REAL, BLOCK, ALIGN, SLICES, PEEL)
    return peak, tl.where(total < INF, tl.log2(tl.where(total == 0, 1.0, total)), float("nan"))


@triton.jit
def log2_softmax(x: tl.tensor, peak: tl.tensor, log_total: tl.tensor) -> tl.tensor:
    """Normalise a tile of scores, given `normalisers` of its rows."""
    return (x.to(peak.dtype) - peak[:, None]) * LOG2_E - log_total[:, None]
