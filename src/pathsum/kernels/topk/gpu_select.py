"""The steps that top-k and the beam step share: find each group's best key, then select a row's k best.

Keys are integers in the order of the values. Every NaN has one key, the highest, and both zeros have the key 0.
Flipping its bits reverses the order.

One program selects for a row. The winners lie in the k best groups of neighbours, so only those are read again.
Everything stays in the order of position, which settles ties. Sizes are run-time values; the lists live in `Plan`'s
scratch, and so in cache.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pathsum.kernels.common.gpu.rows import INF, block_pointers
from pathsum.kernels.topk import layout

RANKED = tl.constexpr(layout.RANKED)
FEW = tl.constexpr(64)
RUN = tl.constexpr(4)


@triton.jit
def to_keys(x: tl.tensor) -> tl.tensor:
    BITS: tl.constexpr = x.dtype.primitive_bitwidth
    INT: tl.constexpr = tl.int64 if BITS == 64 else tl.int32
    if x.dtype.is_floating():
        INFINITY: tl.constexpr = (1 << BITS - 1) - (1 << x.dtype.fp_mantissa_width)
        bits = x.to(tl.int16 if BITS == 16 else INT, bitcast=True).to(INT)
        size = bits & ((1 << BITS - 1) - 1)
        return tl.where(size > INFINITY, INFINITY + 1, tl.where(bits < 0, -size, size))
    else:
        return x.to(INT)


@triton.jit
def lowest(INT: tl.constexpr) -> tl.tensor:
    """No float has this key, but an integer may."""
    return tl.full([], -(1 << INT.primitive_bitwidth - 1), INT)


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


class Plan(NamedTuple):
    """A row is cut into groups of 2**shift neighbours, at least k of them."""

    groups: int
    shift: int
    k: int

    @property
    def scratch(self) -> int:
        """A row's keys of scratch: the groups' best, the winners, and the candidates' keys and positions."""
        return self.groups + self.k + 2 * (self.k << self.shift)


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return (low >> 1) + (high >> 1) + ((low | high) & 1)


@triton.jit
def _bisect(
    low: tl.tensor, high: tl.tensor, above: tl.tensor, middle: tl.tensor, found: tl.tensor, k: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The bounds once `found` keys are known to reach `middle`, and how many lie above the upper one."""
    high = tl.where(found > k, high, tl.where(found < k, middle - 1, middle))
    return tl.where(found >= k, middle, low), high, tl.where(found < k, found, above)


@triton.jit
def _threshold(keys: tl.tensor, count: tl.tensor, k: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Bisect for a key that k reach. Return it, and how many that equal it may be taken.

    The best key of each lane stays in registers. A key that k of those reach is a lower bound, and often the answer.
    """
    lane = tl.arange(0, BLOCK)
    sample = tl.load(keys)
    lows, highs = tl.zeros([BLOCK], sample.dtype) + sample, tl.zeros([BLOCK], sample.dtype) + lowest(sample.dtype)
    for first in range(0, count, BLOCK):
        key = tl.load(keys + first + lane, first + lane < count, sample)
        lows, highs = tl.minimum(lows, key), tl.where(first + lane < count, tl.maximum(highs, key), highs)
    low, top, above = tl.min(lows), tl.max(highs), k * 0
    high = top
    if (k <= BLOCK // 2) | (count <= BLOCK):
        while low < high:
            middle = _middle(low, high)
            low, high, above = _bisect(low, high, above, middle, tl.sum((highs >= middle).to(tl.int32)), k)
        if count > BLOCK:
            high, above = top, k * 0
    middle = low
    while low < high:
        counts = tl.zeros([BLOCK], tl.int32)
        for first in range(0, count, BLOCK):
            live = first + lane < count
            counts += (live & (tl.load(keys + first + lane, live) >= middle)).to(tl.int32)
        low, high, above = _bisect(low, high, above, middle, tl.sum(counts), k)
        middle = _middle(low, high)
    return low, k - above


@triton.jit
def place_winners(
    is_above: tl.tensor, is_tie: tl.tensor, above: tl.tensor, ties: tl.tensor, allowed: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each key's slot and whether it wins, if the first `allowed` ties do; and the two counts after this block."""
    both = is_above.to(tl.int32) << 16 | is_tie.to(tl.int32)
    running, total = tl.cumsum(both), tl.sum(both)
    tied = ties + (running & 0xFFFF)
    slot = above + (running >> 16) + tl.minimum(tied, allowed) - 1
    return slot, is_above | (is_tie & (tied <= allowed)), above + (total >> 16), ties + (total & 0xFFFF)


@triton.jit
def _keep_best(
    keys: tl.tensor, positions: tl.tensor, count: tl.tensor, k: tl.tensor, kept_keys: tl.tensor,
    kept_positions: tl.tensor, HAS_POSITIONS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pack the k best together, perhaps in place; return a key that they all reach. Unlisted positions count from 0."""
    cutoff, allowed = _threshold(keys, count, k, BLOCK)
    above, ties = k * 0, k * 0
    for first in range(0, count, BLOCK):
        i = first + tl.arange(0, BLOCK)
        key = tl.load(keys + i, i < count, 0)
        position = tl.load(positions + i, i < count, 0) if HAS_POSITIONS else i
        is_above, is_tie = (i < count) & (key > cutoff), (i < count) & (key == cutoff)
        slot, taken, above, ties = place_winners(is_above, is_tie, above, ties, allowed)
        tl.debug_barrier()
        tl.store(kept_keys + slot, key, taken)
        tl.store(kept_positions + slot, position, taken)
    tl.debug_barrier()
    return cutoff


@triton.jit
def _rank(keys: tl.tensor, positions: tl.tensor, count: tl.tensor, k: tl.tensor, winners: tl.tensor) -> None:
    """Put the positions of the k best in order, by counting the keys that beat each."""
    for first in range(0, count, 32):
        i = first + tl.arange(0, 32)
        mine = tl.load(keys + i, i < count, 0)[None, :]
        beaten = tl.zeros([16, 32], tl.int32)
        for start in range(0, count, 16):
            j = start + tl.arange(0, 16)
            theirs = tl.load(keys + j, j < count, lowest(mine.dtype))[:, None]
            beaten += ((theirs > mine) | ((theirs == mine) & (j[:, None] < i[None, :]))).to(tl.int32)
        rank = tl.sum(beaten, 0)
        tl.store(winners + rank, tl.load(positions + i, i < count, 0), (i < count) & (rank < k))


@triton.jit
def _gather_candidates(
    keys_at: tl.constexpr, source: "tuple[Any, ...]", chosen: tl.tensor, shift: tl.tensor, k: tl.tensor,
    cutoff: tl.tensor, keys: tl.tensor, positions: tl.tensor, LANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """List the keys of the k chosen groups that reach the floor, and return their number.

    A lane takes RUN neighbours, so that they share one scan.
    """
    candidates, run, count = k << shift, tl.minimum(1 << shift, RUN), k * 0
    for first in range(0, candidates, run * LANES):
        i = first + tl.arange(0, LANES) * run
        start = (tl.load(chosen + (i >> shift), i < candidates, 0).to(tl.int32) << shift) + (i & ((1 << shift) - 1))
        found: "tuple[tuple[tl.tensor, tl.tensor], ...]" = ()
        own = tl.zeros([LANES], tl.int32)
        for j in tl.static_range(RUN):
            key, exists = keys_at(source, start + j, (i < candidates) & (j < run))
            found = found + ((key, exists & (key >= cutoff)),)
            own += found[j][1].to(tl.int32)
        slot = count + tl.cumsum(own) - own
        for j in tl.static_range(RUN):
            tl.store(keys + slot, found[j][0], found[j][1])
            tl.store(positions + slot, start + j, found[j][1])
            slot += found[j][1].to(tl.int32)
        count += tl.sum(own)
    tl.debug_barrier()
    return count


@triton.jit
def select(
    keys_at: tl.constexpr, source: "tuple[Any, ...]", scratch: tl.tensor,
    groups: tl.tensor, shift: tl.tensor, k: tl.tensor, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return a pointer to the winners' positions. The scratch starts with the best keys of groups of 2**shift.

    `keys_at(source, positions, live)` gives keys, and which positions exist. Up to RANKED winners come in
    order; more come by position, with their keys at the start of the scratch.
    """
    candidates = k << shift
    winners = scratch + groups
    keys = winners + k
    positions = keys + candidates
    cutoff = _keep_best(scratch, scratch, groups, k, keys, winners, False, BLOCK)
    count = _gather_candidates(keys_at, source, winners, shift, k, cutoff, keys, positions, BLOCK // RUN)
    if (k > RANKED) | (count > k + FEW):
        kept = tl.where(k > RANKED, 0, groups + k)
        _keep_best(
            keys, positions, count, k, scratch + kept, winners + tl.where(k > RANKED, 0, k + candidates), True, BLOCK
        )
        count = k
    if k <= RANKED:
        _rank(keys, positions, count, k, winners)
        tl.debug_barrier()
    return winners
