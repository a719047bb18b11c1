"""Making a frame's candidates and merging those that reach one state. `kernels/searches.py` has the terms.

A program works through a list LANES entries at a time, and appends by prefix sums, so the order is the CPU's. It alone
uses its scratch: a barrier is all that a later step needs to see an earlier one's stores.
"""

import triton
import triton.language as tl

from pathsum.kernels.common.gpu.rows import INF
from pathsum.kernels.common.gpu.scans import exclusive_scan
from pathsum.kernels.wfst import layout
from pathsum.kernels.wfst.gpu_places import (
    ARCS,
    BESTS,
    BOOST_COUNT,
    BOOSTS,
    COLUMNS,
    COSTS,
    FRONT_ARCS,
    FRONT_COSTS,
    FRONT_OFFSETS,
    FRONT_SOURCES,
    HOLDERS,
    LINK_ROOM,
    PENALTY,
    RANKS,
    SCALE,
    SCORES,
    SOURCES,
    STATES,
    TABLE,
    address,
    as_bits,
    as_float,
    double,
    packed,
    whole,
)

HASH = tl.constexpr(layout.HASH - 2**32)
LARGEST = tl.constexpr(3.4028234663852886e38)
LEAST_BITS = tl.constexpr(11)
MARKED, MARKED_FROM = tl.constexpr(32), tl.constexpr(4)
"""One arc in so many has its owner found beforehand, in a frontier with more than so many arcs a lane."""


@triton.jit
def bests_of(work: tl.tensor, room: tl.tensor) -> tl.tensor:
    return (work + room * BESTS).to(tl.pointer_type(tl.int64))


@triton.jit
def winner_of(work: tl.tensor, room: tl.tensor, candidate: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The candidate that leads in a candidate's state. Atomics do not pass through L1, so this read must not."""
    holder = tl.load(work + room * HOLDERS + candidate, live, 0)
    return tl.load(bests_of(work, room) + holder, live, -1, volatile=True).to(tl.int32)


@triton.jit
def enlist(
    work: tl.tensor, room: tl.tensor, at: tl.tensor, offset: tl.tensor, first_arc: tl.tensor,
    cost: tl.tensor, source: tl.tensor, live: tl.tensor,
) -> None:  # fmt: skip
    tl.store(work + room * FRONT_OFFSETS + at, offset, live)
    tl.store(work + room * FRONT_ARCS + at, first_arc - offset, live)
    tl.store(work + room * FRONT_COSTS + at, as_bits(cost), live)
    tl.store(work + room * FRONT_SOURCES + at, source, live)


@triton.jit
def _sum_upward(cost: tl.tensor, weight: tl.tensor, is_epsilon: tl.tensor) -> tl.tensor:
    """cost + weight. On an epsilon it is never rounded down, so that no lap of a cycle of weight 0 can lower it."""
    total = cost + weight
    part = total - cost
    is_low = is_epsilon & ((cost - (total - part)) + (weight - part) > 0)
    return tl.where(is_low, as_float(as_bits(total) + tl.where(total > 0, 1, -1)), total)


@triton.jit
def _bisect(table: tl.tensor, count: tl.tensor, keys: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """For each key, the last of some rising entries that is not above it, or the first."""
    place = tl.zeros(keys.shape, tl.int32)
    while count > 1:
        half = count >> 1
        place = tl.where(tl.load(table + (place + half) * STRIDE) <= keys, place + half, place)
        count -= half
    return place


@triton.jit
def _mark_owners(
    offsets: tl.tensor, entries: tl.tensor, first: tl.tensor, total: tl.tensor, marks: tl.tensor, LANES: tl.constexpr
) -> tl.tensor:
    """For LANES runs of MARKED arcs, store where each one's owners begin. Returns how many entries hold any run's."""
    starts = first + tl.arange(0, LANES) * MARKED
    low = _bisect(offsets, entries, starts, 1)
    span = tl.max(_bisect(offsets, entries, tl.minimum(starts + MARKED, total) - 1, 1) - low) + 1
    tl.store(marks + tl.arange(0, LANES), tl.minimum(low, entries - span))
    tl.debug_barrier()
    return span


@triton.jit
def _expand(
    work: tl.tensor, room: tl.tensor, arcs: tl.tensor, columns: tl.tensor, scores: tl.tensor,
    stream: tl.tensor, only: tl.tensor, width: tl.tensor,
    entries: tl.tensor, total: tl.tensor, made: tl.tensor, best: tl.tensor, limit: tl.tensor, LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Follow the frontier's `total` arcs, one a lane whatever the degrees: each finds its owner by bisection."""
    pairs = arcs.to(tl.pointer_type(tl.int64))
    boosted = whole(stream, BOOST_COUNT)
    has_links = whole(stream, LINK_ROOM) > 0
    scale, penalty = double(stream, SCALE).to(tl.float32), double(stream, PENALTY).to(tl.float32)
    offsets, marks = work + room * FRONT_OFFSETS, work + room * COLUMNS
    has_marks, span = total > MARKED_FROM * LANES, entries
    for at in range(0, total, LANES):
        if has_marks & ((MARKED * LANES - 1) & at == 0):
            span = _mark_owners(offsets, entries, at, total, marks, LANES)
        i = at + tl.arange(0, LANES)
        low = tl.load(marks + (i // MARKED & LANES - 1), has_marks, 0)
        live, owner = i < total, low + _bisect(offsets + low, span, i, 1)
        arc = tl.load(work + room * FRONT_ARCS + owner) + i
        before = as_float(tl.load(work + room * FRONT_COSTS + owner))
        source = tl.load(work + room * FRONT_SOURCES + owner)
        head, tail = tl.load(pairs + 2 * arc.to(tl.int64), live, 0), tl.load(pairs + 2 * arc.to(tl.int64) + 1, live, 0)
        label, word = head.to(tl.int32), (head >> 32).to(tl.int32)
        extra = tl.where(word != 0, penalty, 0.0)
        if boosted > 0:
            boost = address(stream, BOOSTS) + 2 * _bisect(address(stream, BOOSTS), boosted, word, 2)
            extra -= as_float(tl.load(boost + 1, tl.load(boost) == word, 0))
        column = tl.load(columns + label, label > 0, -1)
        live &= (label == 0) | (only < 0) | (column == only)
        score = tl.load(scores + column, label > 0, 0.0)
        cost = _sum_upward(before, as_float(tail.to(tl.int32)) + extra, label == 0) - scale * score
        cost = tl.where(live, tl.where(cost > -INF, cost, -INF), INF)
        best = tl.minimum(best, tl.min(cost))
        limit = tl.where(best + width < limit, best + width, limit)
        passes = (cost <= limit).to(tl.int32)
        earlier, passed = exclusive_scan(passes)
        place = made + earlier
        fits = (passes != 0) & (place < room)
        tl.store(work + room * COSTS + place, as_bits(cost), fits)
        tl.store(work + room * STATES + place, (tail >> 32).to(tl.int32), fits)
        tl.store(work + room * ARCS + place, arc, fits)
        tl.store(work + room * SOURCES + place, source, fits)
        tl.store(work + room * SCORES + place, as_bits(score), fits & has_links)
        tl.store(bests_of(work, room) + place, packed(cost, place), fits)
        made += passed
    return made, best, limit


@triton.jit
def _merge(
    work: tl.tensor, room: tl.tensor, begin: tl.tensor, made: tl.tensor, limit: tl.tensor, bits: tl.tensor,
    LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Some candidate of each state claims a slot. The others offer it their cost and place, by atomic minimum.

    Few need a second try, but LANES of them always hold some that need many. So in a long list each gets one try, and
    those that met another state make the next list.
    """
    lanes, listed = tl.arange(0, LANES), work + room * RANKS
    count, tries = made - begin, 0
    while count > 0:
        left = 0
        for at in range(0, count, LANES):
            live = at + lanes < count
            i = tl.load(listed + at + lanes, live & (tries > 0), begin + at + lanes)
            state = tl.load(work + room * STATES + i, live, 0)
            cost = as_float(tl.load(work + room * COSTS + i, live, 0))
            stride = (state << 1) | 1
            slot = ((state * HASH) >> (32 - bits)) + tries * stride
            seeking, holder, goes_on = live & (cost <= limit), i, 1
            while goes_on > 0:
                # A compare-and-swap has no mask.
                target = work + tl.where(seeking, room * TABLE + (slot & ((1 << bits) - 1)), room * COLUMNS + lanes)
                found = tl.atomic_cas(target, tl.full([LANES], -1, tl.int32), i, sem="relaxed", scope="cta")
                seeking &= found >= 0
                is_own = tl.load(work + room * STATES + found, seeking, -1) == state
                holder, seeking = tl.where(is_own, found, holder), seeking & ~is_own
                slot, goes_on = slot + stride, 0
                if count <= LANES:
                    goes_on = tl.max(seeking.to(tl.int32))
            tl.atomic_min(bests_of(work, room) + holder, packed(cost, i), holder != i, sem="relaxed", scope="cta")
            tl.store(work + room * HOLDERS + i, holder, live)
            if count > LANES:
                earlier, missed = exclusive_scan(seeking.to(tl.int32))
                tl.store(listed + left + earlier, i, seeking)
                left += missed
        tl.debug_barrier()
        count, tries = left, tries + 1


@triton.jit
def _list_epsilons(
    work: tl.tensor, room: tl.tensor, bounds: tl.tensor, begin: tl.tensor, made: tl.tensor, limit: tl.tensor,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Make the frontier of the winners that epsilons leave. Returns how many they are, and how many arcs."""
    entries, total = 0, 0
    for at in range(begin, made, LANES):
        i = at + tl.arange(0, LANES)
        state = tl.load(work + room * STATES + i, i < made, 0)
        cost = as_float(tl.load(work + room * COSTS + i, i < made, 0))
        live = (i < made) & (cost <= limit)
        first, end = tl.load(bounds + 2 * state + 1, live, 0), tl.load(bounds + 2 * state + 2, live, 0)
        live = (winner_of(work, room, i, first < end) == i) & (first < end)
        place, listed = exclusive_scan(live.to(tl.int32))
        if listed > 0:
            offset, degrees = exclusive_scan(tl.where(live, end - first, 0))
            enlist(work, room, entries + place, total + offset, first, cost, i, live)
            entries, total = entries + listed, total + degrees
    return entries, total


@triton.jit
def make_candidates(
    work: tl.tensor, room: tl.tensor, bounds: tl.tensor, arcs: tl.tensor, columns: tl.tensor, scores: tl.tensor,
    stream: tl.tensor, only: tl.tensor, width: tl.tensor, entries: tl.tensor, total: tl.tensor,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """From the tokens' frontier. Returns how many candidates read a score, how many there are in all, the best cost,
    and the highest that counts. The best is −inf after a score of NaN or +inf.
    """
    read, made, bits = 0, 0, 0
    best, limit = tl.full([], INF, tl.float32), tl.full([], LARGEST, tl.float32)
    while total > 0:
        begin = made
        made, best, limit = _expand(
            work, room, arcs, columns, scores, stream, only, width, entries, total, made, best, limit, LANES
        )
        if begin == 0:
            read, width = made, tl.full([], INF, tl.float32)
        total = 0
        if (begin < made) & (made <= room) & (best > -INF):
            unmerged = begin
            if 2 * made > 1 << bits:
                bits, unmerged = tl.full([], LEAST_BITS, tl.int32), 0
                while 2 * made + (made >> 1) > 1 << bits:
                    bits += 1
                for at in range(0, 1 << bits, LANES):
                    slots = at + tl.arange(0, LANES)
                    tl.store(work + room * TABLE + slots, -1, slots < 1 << bits)
            tl.debug_barrier()
            _merge(work, room, unmerged, made, limit, bits, LANES)
            entries, total = _list_epsilons(work, room, bounds, begin, made, limit, LANES)
        tl.debug_barrier()
    return read, made, best, limit
