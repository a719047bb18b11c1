"""What the GPU's recursions over graphs share: a row's values, their sums, and the counts of labels.

With many lanes, a thread owns VECTOR of them, which share an arc's loads and addresses. In a row, each state has its
lanes' mantissas and then their exponents.
"""

import triton
import triton.language as tl

from pathsum.kernels.common.gpu import scaled
from pathsum.kernels.common.gpu.rows import INF, LN_2, LOG2_E
from pathsum.kernels.common.gpu.scaled import ZERO, Scaled
from pathsum.kernels.fsa import layout

LEAVING, ENTERING = tl.constexpr(layout.LEAVING), tl.constexpr(layout.ENTERING)
FIRST_ENTRY, STEPS, GROUP = tl.constexpr(layout.FIRST_ENTRY), tl.constexpr(layout.STEPS), tl.constexpr(layout.GROUP)
NEXT, HEADER, LABEL = tl.constexpr(layout.NEXT), tl.constexpr(layout.HEADER), tl.constexpr(layout.LABEL)
UNIFORM, MAX_EXPONENT = tl.constexpr(layout.UNIFORM), tl.constexpr(layout.MAX_EXPONENT)
VECTOR = tl.constexpr(4)
RADIX = tl.constexpr(8)
"""A group has a power of this many slots, or all of a tile's."""
UNIT = tl.constexpr(2.0**56)
"""An occupancy of 1, in the fixed point of the counts. Integers add up to the same bits in any order."""

Operands = tuple[tl.tensor, ...]


@triton.jit
def frames_of(
    lengths: tl.tensor, team: tl.tensor, batch: tl.tensor, max_frames: tl.tensor, LANES: tl.constexpr
) -> tl.tensor:
    """1×LANES, and safe to index with."""
    b = team * LANES + tl.arange(0, LANES)[None, :]
    return tl.minimum(tl.maximum(tl.load(lengths + b, b < batch, 0), 0), max_frames).to(tl.int32)


@triton.jit
def scale_of(totals: tl.tensor, grad_output: tl.tensor, b: tl.tensor, batch: tl.tensor) -> tl.tensor:
    """The factor of an utterance's gradient: 0 if it has no path, and NaN if its total is."""
    total = tl.load(totals + b, b < batch, -INF)
    return tl.where(total == -INF, 0.0, tl.where(total == total, tl.load(grad_output + b, b < batch, 0.0), total))


@triton.jit
def lane_pointers(start: tl.tensor, offset: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Pointers to LANES elements from each offset. Many lanes are aligned for whole vectors."""
    pointers = (start + tl.arange(0, LANES)[None, :]) + offset
    return pointers if LANES == 1 else tl.multiple_of(pointers, [16, 16])


@triton.jit
def load_pairs(row: tl.tensor, state: tl.tensor, LANES: tl.constexpr) -> "Scaled":
    pointers = lane_pointers(row, state * (2 * LANES), LANES)
    return tl.load(pointers), tl.load(pointers + LANES)


@triton.jit
def store_pairs(row: tl.tensor, state: tl.tensor, pair: "Scaled", mask: tl.tensor) -> None:
    LANES: tl.constexpr = pair[0].shape[1]
    scaled.store(lane_pointers(row, state * (2 * LANES), LANES), LANES, pair, mask)


@triton.jit
def in_base_2(weight: tl.tensor) -> tl.tensor:
    """The zero takes the fused multiply-add. Otherwise a later difference would, and hold a huge product's rounding."""
    return weight * LOG2_E + 0.0


@triton.jit
def add_terms(total: "Scaled", factors: "tuple[Operands, ...]") -> "tuple[Scaled, Operands]":
    """Add each value × exp(weight + score). Also return the terms, as mantissas for the new total's exponent.

    All share the largest exponent, so a term costs one `exp2`. Zero times NaN is zero: a NaN off every path reaches no
    result.
    """
    top = total[1]
    parts: "Operands" = ()
    for i in tl.static_range(len(factors)):
        weight, score, value = factors[i]
        power = in_base_2(weight + score)
        whole = tl.floor(tl.minimum(power, tl.where(weight == -INF, weight, MAX_EXPONENT)))
        exponent = value[1] + whole
        top, parts = tl.maximum(top, exponent), parts + ((value[0], power - whole, exponent),)
    mantissa = total[0] * tl.exp2(total[1] - top)
    terms: "Operands" = ()
    for i in tl.static_range(len(parts)):
        multiple, fraction, exponent = parts[i]
        term = tl.where(exponent > ZERO / 2, multiple * tl.exp2((exponent - top) + fraction), 0.0)
        mantissa, terms = mantissa + term, terms + (term,)
    return (mantissa, top), terms


@triton.jit
def leads(state: tl.tensor, group: tl.tensor) -> tl.tensor:
    """The first slot of each state."""
    return (state >= 0) & (tl.arange(0, state.shape[0])[:, None] & (group - 1) == 0)


@triton.jit
def grouped(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.reshape(x, [x.shape[0] // SIZE, SIZE, x.shape[1]])


@triton.jit
def zero(REAL: tl.constexpr, SLOTS: tl.constexpr, LANES: tl.constexpr) -> "Scaled":
    return tl.zeros([SLOTS, LANES], REAL), tl.full([SLOTS, LANES], ZERO, REAL)


@triton.jit
def settled(total: "Scaled") -> "Scaled":
    mantissa, exponent = scaled.normalised(total)
    return mantissa, tl.where(total[0] == 0, ZERO, exponent)


@triton.jit
def count_place(lane: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """A lane's place among a label's counts. Each atomic of neighbouring threads then goes to neighbouring words."""
    return lane if LANES == 1 else lane % VECTOR * (LANES // VECTOR) + lane // VECTOR


@triton.jit
def count_units(counts: tl.tensor, occupancy: tl.tensor, wanted: tl.tensor) -> None:
    """A NaN lies on no path, and adds nothing."""
    units = (tl.minimum(occupancy, 2.0) * UNIT).to(tl.int64)
    tl.atomic_add(counts, units, wanted & (occupancy >= 1 / UNIT), sem="relaxed")


@triton.jit
def count(counts: tl.tensor, label: tl.tensor, occupancy: tl.tensor, wanted: tl.tensor) -> None:
    """Add occupancies to their labels' counts."""
    LANES: tl.constexpr = occupancy.shape[1]
    if LANES == 1:
        parts: "Operands" = (occupancy,)
    else:
        even, odd = tl.split(tl.reshape(occupancy, [occupancy.shape[0], LANES // VECTOR, 2, 2]))
        even, odd = tl.split(even), tl.split(odd)
        parts = (even[0], odd[0], even[1], odd[1])
    pointers = (counts + tl.arange(0, LANES // len(parts))[None, :]) + label * LANES
    for i in tl.static_range(len(parts)):
        count_units(pointers + i * (LANES // VECTOR), parts[i], wanted)


@triton.jit
def from_weight(weight: tl.tensor) -> "Scaled":
    power = in_base_2(weight)
    whole = tl.floor(tl.minimum(power, MAX_EXPONENT))
    return tl.where(whole > ZERO / 2, tl.exp2(power - whole), 0.0), whole


@triton.jit
def to_log(value: "Scaled") -> tl.tensor:
    return (value[1].to(tl.float64) + tl.log2(tl.abs(value[0])).to(tl.float64)) * LN_2


@triton.jit
def times_score(value: "Scaled", score: tl.tensor) -> "Scaled":
    nothing = tl.zeros_like(value[0])
    return add_terms((nothing, nothing + ZERO), ((nothing, score.to(nothing.dtype), value),))[0]


@triton.jit
def posterior_of(alpha: "Scaled", rest: "Scaled") -> tl.tensor:
    """`rest` is beta over the total."""
    return alpha[0] * rest[0] * tl.exp2(tl.minimum(alpha[1] + rest[1], 16.0))


@triton.jit
def store_totals(
    totals: tl.tensor, lengths: tl.tensor, b: tl.tensor, max_frames: tl.tensor, total: tl.tensor, wanted: tl.tensor
) -> None:
    length = tl.load(lengths + b, wanted, 0)
    tl.store(totals + b, tl.where((length >= 0) & (length <= max_frames) & (total < INF), total, float("nan")), wanted)
