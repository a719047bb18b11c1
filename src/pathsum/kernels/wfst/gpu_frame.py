"""One frame of a WFST search: expand the arcs, recombine, prune, and write the tokens. `layout.py` has the terms.

A program works through a list LANES entries at a time, and appends by prefix sums, so the order is the CPU's. It alone
uses its scratch: a barrier is all that a later step needs to see an earlier one's stores.
"""

import triton
import triton.language as tl

from pathsum.kernels.common.gpu.rows import INF
from pathsum.kernels.common.gpu.scans import exclusive_scan
from pathsum.kernels.wfst import layout
from pathsum.kernels.wfst.gpu_layout import (
    ACOUSTIC_SCALE,
    ARCS,
    BESTS,
    BOOSTS,
    COLUMNS,
    COSTS,
    FRONT_ARCS,
    FRONT_COSTS,
    FRONT_OFFSETS,
    FRONT_SOURCES,
    HOLDERS,
    LINK_CAPACITY,
    NUM_BOOSTS,
    RANKS,
    SCORES,
    SOURCES,
    STATES,
    TABLE,
    TOKEN_COSTS,
    TOKEN_NODES,
    TOKEN_STATES,
    WORD_PENALTY,
    as_bits,
    as_float,
    load_double,
    load_int,
    load_pointer,
    packed,
    row_of,
)

HASH = tl.constexpr(layout.HASH - 2**32)
FLOAT32_MAX = tl.constexpr(3.4028234663852886e38)
MIN_TABLE_BITS = tl.constexpr(11)
MARKED, MARKED_FROM = tl.constexpr(32), tl.constexpr(4)
"""One arc in so many has its owner found beforehand, in a frontier with more than so many arcs a lane."""
BINS, LOSER, OLABEL = map(tl.constexpr, (layout.BINS, layout.LOSER, layout.OLABEL))
RANK_BASE, RANK_ZERO, BEAM_DELTA = map(tl.constexpr, (layout.RANK_BASE, layout.RANK_ZERO, layout.BEAM_DELTA))
COUNT_BITS, COUNT = tl.constexpr(13), tl.constexpr(2**13 - 1)
"""Enough to count the lanes, so that one prefix sum serves two counts."""


@triton.jit
def bests_of(work: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    return (work + capacity * BESTS).to(tl.pointer_type(tl.int64))


@triton.jit
def winner_of(work: tl.tensor, capacity: tl.tensor, candidate: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The candidate that leads in a candidate's state. Atomics do not pass through L1, so this read must not."""
    holder = tl.load(work + capacity * HOLDERS + candidate, live, 0)
    return tl.load(bests_of(work, capacity) + holder, live, -1, volatile=True).to(tl.int32)


@triton.jit
def push_frontier(
    work: tl.tensor, capacity: tl.tensor, at: tl.tensor, offset: tl.tensor, first_arc: tl.tensor,
    cost: tl.tensor, source: tl.tensor, live: tl.tensor,
) -> None:  # fmt: skip
    tl.store(work + capacity * FRONT_OFFSETS + at, offset, live)
    tl.store(work + capacity * FRONT_ARCS + at, first_arc - offset, live)
    tl.store(work + capacity * FRONT_COSTS + at, as_bits(cost), live)
    tl.store(work + capacity * FRONT_SOURCES + at, source, live)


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
    work: tl.tensor, capacity: tl.tensor, arcs: tl.tensor, columns: tl.tensor, scores: tl.tensor, stream: tl.tensor,
    only_column: tl.tensor, adaptive_beam: tl.tensor, entries: tl.tensor, total: tl.tensor, candidates: tl.tensor,
    best: tl.tensor, cutoff: tl.tensor, LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Follow the frontier's `total` arcs, one a lane whatever the degrees: each finds its owner by bisection."""
    pairs = arcs.to(tl.pointer_type(tl.int64))
    boosted = load_int(stream, NUM_BOOSTS)
    has_links = load_int(stream, LINK_CAPACITY) > 0
    scale = load_double(stream, ACOUSTIC_SCALE).to(tl.float32)
    penalty = load_double(stream, WORD_PENALTY).to(tl.float32)
    offsets, marks = work + capacity * FRONT_OFFSETS, work + capacity * COLUMNS
    has_marks, span = total > MARKED_FROM * LANES, entries
    for at in range(0, total, LANES):
        if has_marks & ((MARKED * LANES - 1) & at == 0):
            span = _mark_owners(offsets, entries, at, total, marks, LANES)
        i = at + tl.arange(0, LANES)
        low = tl.load(marks + (i // MARKED & LANES - 1), has_marks, 0)
        live, owner = i < total, low + _bisect(offsets + low, span, i, 1)
        arc = tl.load(work + capacity * FRONT_ARCS + owner) + i
        before = as_float(tl.load(work + capacity * FRONT_COSTS + owner))
        source = tl.load(work + capacity * FRONT_SOURCES + owner)
        head, tail = tl.load(pairs + 2 * arc.to(tl.int64), live, 0), tl.load(pairs + 2 * arc.to(tl.int64) + 1, live, 0)
        label, word = head.to(tl.int32), (head >> 32).to(tl.int32)
        extra = tl.where(word != 0, penalty, 0.0)
        if boosted > 0:
            boost = load_pointer(stream, BOOSTS) + 2 * _bisect(load_pointer(stream, BOOSTS), boosted, word, 2)
            extra -= as_float(tl.load(boost + 1, tl.load(boost) == word, 0))
        column = tl.load(columns + label, label > 0, -1)
        live &= (label == 0) | (only_column < 0) | (column == only_column)
        score = tl.load(scores + column, label > 0, 0.0)
        cost = _sum_upward(before, as_float(tail.to(tl.int32)) + extra, label == 0) - scale * score
        cost = tl.where(live, tl.where(cost > -INF, cost, -INF), INF)
        best = tl.minimum(best, tl.min(cost))
        cutoff = tl.where(best + adaptive_beam < cutoff, best + adaptive_beam, cutoff)
        passes = (cost <= cutoff).to(tl.int32)
        earlier, passed = exclusive_scan(passes)
        place = candidates + earlier
        fits = (passes != 0) & (place < capacity)
        tl.store(work + capacity * COSTS + place, as_bits(cost), fits)
        tl.store(work + capacity * STATES + place, (tail >> 32).to(tl.int32), fits)
        tl.store(work + capacity * ARCS + place, arc, fits)
        tl.store(work + capacity * SOURCES + place, source, fits)
        tl.store(work + capacity * SCORES + place, as_bits(score), fits & has_links)
        tl.store(bests_of(work, capacity) + place, packed(cost, place), fits)
        candidates += passed
    return candidates, best, cutoff


@triton.jit
def _recombine(
    work: tl.tensor, capacity: tl.tensor, begin: tl.tensor, candidates: tl.tensor, cutoff: tl.tensor, bits: tl.tensor,
    LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Some candidate of each state claims a slot. The others offer it their cost and place, by atomic minimum.

    Few need a second try, but LANES of them always hold some that need many. So in a long list each gets one try, and
    those that met another state make the next list.
    """
    lanes, listed = tl.arange(0, LANES), work + capacity * RANKS
    count, tries = candidates - begin, 0
    while count > 0:
        left = 0
        for at in range(0, count, LANES):
            live = at + lanes < count
            i = tl.load(listed + at + lanes, live & (tries > 0), begin + at + lanes)
            state = tl.load(work + capacity * STATES + i, live, 0)
            cost = as_float(tl.load(work + capacity * COSTS + i, live, 0))
            stride = (state << 1) | 1
            slot = ((state * HASH) >> (32 - bits)) + tries * stride
            seeking, holder, goes_on = live & (cost <= cutoff), i, 1
            while goes_on > 0:
                # A compare-and-swap has no mask.
                target = work + tl.where(
                    seeking, capacity * TABLE + (slot & ((1 << bits) - 1)), capacity * COLUMNS + lanes
                )
                found = tl.atomic_cas(target, tl.full([LANES], -1, tl.int32), i, sem="relaxed", scope="cta")
                seeking &= found >= 0
                is_own = tl.load(work + capacity * STATES + found, seeking, -1) == state
                holder, seeking = tl.where(is_own, found, holder), seeking & ~is_own
                slot, goes_on = slot + stride, 0
                if count <= LANES:
                    goes_on = tl.max(seeking.to(tl.int32))
            tl.atomic_min(bests_of(work, capacity) + holder, packed(cost, i), holder != i, sem="relaxed", scope="cta")
            tl.store(work + capacity * HOLDERS + i, holder, live)
            if count > LANES:
                earlier, missed = exclusive_scan(seeking.to(tl.int32))
                tl.store(listed + left + earlier, i, seeking)
                left += missed
        tl.debug_barrier()
        count, tries = left, tries + 1


@triton.jit
def _list_epsilons(
    work: tl.tensor, capacity: tl.tensor, arc_offsets: tl.tensor, begin: tl.tensor, candidates: tl.tensor,
    cutoff: tl.tensor, LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Make the frontier of the winners that epsilons leave. Returns how many they are, and how many arcs."""
    entries, total = 0, 0
    for at in range(begin, candidates, LANES):
        i = at + tl.arange(0, LANES)
        state = tl.load(work + capacity * STATES + i, i < candidates, 0)
        cost = as_float(tl.load(work + capacity * COSTS + i, i < candidates, 0))
        live = (i < candidates) & (cost <= cutoff)
        first, end = tl.load(arc_offsets + 2 * state + 1, live, 0), tl.load(arc_offsets + 2 * state + 2, live, 0)
        live = (winner_of(work, capacity, i, first < end) == i) & (first < end)
        place, listed = exclusive_scan(live.to(tl.int32))
        if listed > 0:
            offset, degrees = exclusive_scan(tl.where(live, end - first, 0))
            push_frontier(work, capacity, entries + place, total + offset, first, cost, i, live)
            entries, total = entries + listed, total + degrees
    return entries, total


@triton.jit
def make_candidates(
    work: tl.tensor, capacity: tl.tensor, arc_offsets: tl.tensor, arcs: tl.tensor, columns: tl.tensor,
    scores: tl.tensor, stream: tl.tensor, only_column: tl.tensor, adaptive_beam: tl.tensor, entries: tl.tensor,
    total: tl.tensor, LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """From the tokens' frontier. Returns how many candidates read a score, how many there are in all, the best cost,
    and the highest that counts. The best is −inf after a score of NaN or +inf.
    """
    emitting, candidates, bits = 0, 0, 0
    best, cutoff = tl.full([], INF, tl.float32), tl.full([], FLOAT32_MAX, tl.float32)
    while total > 0:
        begin = candidates
        candidates, best, cutoff = _expand(
            work, capacity, arcs, columns, scores, stream, only_column, adaptive_beam, entries, total, candidates, best,
            cutoff, LANES,
        )  # fmt: skip
        if begin == 0:
            emitting, adaptive_beam = candidates, tl.full([], INF, tl.float32)
        total = 0
        if (begin < candidates) & (candidates <= capacity) & (best > -INF):
            unmerged = begin
            if 2 * candidates > 1 << bits:
                bits, unmerged = tl.full([], MIN_TABLE_BITS, tl.int32), 0
                while 2 * candidates + (candidates >> 1) > 1 << bits:
                    bits += 1
                for at in range(0, 1 << bits, LANES):
                    slots = at + tl.arange(0, LANES)
                    tl.store(work + capacity * TABLE + slots, -1, slots < 1 << bits)
            tl.debug_barrier()
            _recombine(work, capacity, unmerged, candidates, cutoff, bits, LANES)
            entries, total = _list_epsilons(work, capacity, arc_offsets, begin, candidates, cutoff, LANES)
        tl.debug_barrier()
    return emitting, candidates, best, cutoff


@triton.jit
def _rank_of(excess: tl.tensor) -> tl.tensor:
    return as_bits(excess + RANK_BASE) - RANK_ZERO


@triton.jit
def _threshold(
    ranks: tl.tensor,
    candidates: tl.tensor,
    worst: tl.tensor,
    at_least: tl.tensor,
    at_most: tl.tensor,
    LANES: tl.constexpr,
) -> tl.tensor:
    """A key with from `at_least` to `at_most` winners below it. A key is a rank, then a place; ties are cut exactly."""
    shift, low, below = 32, tl.zeros([], tl.int64), 0
    while worst >> (shift - 32) >= BINS:
        shift += 1
    while below < at_least:
        bins = tl.zeros([BINS], tl.int32)
        for at in range(0, candidates, LANES):
            i = at + tl.arange(0, LANES)
            above = ((tl.load(ranks + i, i < candidates, LOSER).to(tl.int64) << 32 | i) - low) >> shift
            bins += tl.histogram(tl.where((above < 0) | (above >= BINS), BINS - 1, above).to(tl.int32), BINS)
        fits = (below + tl.cumsum(bins) <= at_most) & (tl.arange(0, BINS) < BINS - 1)
        sums = tl.sum(tl.where(fits, bins.to(tl.int64) << 32 | 1, 0))
        below += (sums >> 32).to(tl.int32)
        low += (sums & (BINS - 1)) << shift
        at_least = tl.where((below < at_least) & (shift == 32), at_most, at_least)
        shift = tl.where(shift > 32, tl.maximum(shift - 8, 32), shift - 8)
    return low


@triton.jit
def prune(
    work: tl.tensor, capacity: tl.tensor, candidates: tl.tensor, best: tl.tensor, cutoff: tl.tensor,
    beam: tl.tensor, max_active: tl.tensor, min_active: tl.tensor, LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Rank the winners. Returns how many there are, the key below which they survive, and the next adaptive beam."""
    edge, counts, worsts = _rank_of(beam), tl.zeros([LANES], tl.int64), tl.zeros([LANES], tl.int32)
    for at in range(0, candidates, LANES):
        i = at + tl.arange(0, LANES)
        cost = as_float(tl.load(work + capacity * COSTS + i, i < candidates, 0))
        has_won, rank = (winner_of(work, capacity, i, i < candidates) == i) & (cost <= cutoff), _rank_of(cost - best)
        tl.store(work + capacity * RANKS + i, tl.where(has_won, rank, LOSER), i < candidates)
        counts += tl.where(has_won, (rank <= edge).to(tl.int64) << 32 | 1, 0)
        worsts = tl.maximum(worsts, tl.where(has_won, rank, 0))
    sums = tl.sum(counts)
    winners, within = sums.to(tl.int32), (sums >> 32).to(tl.int32)
    tl.debug_barrier()
    threshold, adaptive_beam = (edge.to(tl.int64) + 1) << 32, beam
    if (within > max_active) | (within < min_active):
        at_least = tl.where(within > max_active, max_active - (max_active >> 4), min_active)
        at_most = tl.where(within > max_active, max_active, tl.minimum(min_active + (min_active >> 2), max_active))
        threshold, adaptive_beam = tl.full([], LOSER << 32, tl.int64), tl.full([], INF, tl.float32)
        if winners > at_most:
            threshold = _threshold(work + capacity * RANKS, candidates, tl.max(worsts), at_least, at_most, LANES)
            adaptive_beam = as_float((threshold >> 32).to(tl.int32) + RANK_ZERO) - (RANK_BASE - BEAM_DELTA)
    return winners, threshold, adaptive_beam


@triton.jit
def place_tokens(
    work: tl.tensor, capacity: tl.tensor, side: tl.tensor, at: tl.tensor, offset: tl.tensor, first_arc: tl.tensor,
    state: tl.tensor, cost: tl.tensor, node: tl.tensor, live: tl.tensor,
) -> None:  # fmt: skip
    tl.store(work + capacity * TOKEN_STATES + at, state, live)
    tl.store(work + capacity * TOKEN_COSTS + at, as_bits(cost), live)
    tl.store(work + capacity * (side + TOKEN_NODES) + at, node, live)
    push_frontier(work, capacity, at, offset, first_arc, cost, at, live)


@triton.jit
def write_tokens(
    work: tl.tensor, capacity: tl.tensor, side: tl.tensor, history: tl.tensor, arc_offsets: tl.tensor, arcs: tl.tensor,
    frame: tl.tensor, nodes: tl.tensor, emitting: tl.tensor, candidates: tl.tensor, threshold: tl.tensor,
    best: tl.tensor, LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Make the next tokens and their nodes; the first `emitting` candidates read a score.

    Returns how many nodes, tokens, survivors and arcs there now are. Each candidate's rank becomes its token, or −1.
    """
    old_nodes, new_nodes = work + capacity * (side + TOKEN_NODES), work + capacity * (1 - side + TOKEN_NODES)
    tokens, total, kept = 0, 0, tl.zeros([LANES], tl.int32)
    for at in range(0, candidates, LANES):
        i = at + tl.arange(0, LANES)
        rank = tl.load(work + capacity * RANKS + i, i < candidates, LOSER)
        has_won, survives = rank != LOSER, (rank.to(tl.int64) << 32 | i) < threshold
        state = tl.load(work + capacity * STATES + i, i < candidates, 0)
        arc = tl.load(work + capacity * ARCS + i, i < candidates, 0)
        cost = as_float(tl.load(work + capacity * COSTS + i, i < candidates, 0)) - best
        has_read = has_won & (i < emitting)
        parent = tl.load(old_nodes + tl.load(work + capacity * SOURCES + i, i < candidates, 0), has_read, -1)
        first, split = tl.load(arc_offsets + 2 * state, has_won, 0), tl.load(arc_offsets + 2 * state + 1, has_won, 0)
        is_token = survives | (split < tl.load(arc_offsets + 2 * state + 2, has_won, 0))
        repeats = tl.load(row_of(history, parent) + 1, parent >= 0, -1) == arc
        is_new = is_token & (tl.load(row_of(arcs, arc) + OLABEL, repeats, 1) != 0)
        earlier, sums = exclusive_scan(is_new.to(tl.int32) << COUNT_BITS | is_token.to(tl.int32))
        offset, degrees = exclusive_scan(tl.where(survives, split - first, 0))
        token, node = tokens + (earlier & COUNT), tl.where(is_new, nodes + (earlier >> COUNT_BITS), parent)
        tl.store(
            row_of(history, node).to(tl.pointer_type(tl.int64)),
            arc.to(tl.int64) << 32 | parent.to(tl.uint32).to(tl.int64),
            is_new,
        )
        tl.store(row_of(history, node) + 2, tl.maximum(frame + (i >= emitting).to(tl.int32), 0), is_new)
        place_tokens(
            work, capacity, 1 - side, token, total + offset, first, tl.where(survives, state, ~state), cost, node,
            is_token,
        )  # fmt: skip
        tl.store(work + capacity * RANKS + i, tl.where(is_token, token, -1), i < candidates)
        tokens, nodes, total = tokens + (sums & COUNT), nodes + (sums >> COUNT_BITS), total + degrees
        kept += survives.to(tl.int32)
    survivors = tl.sum(kept)
    tl.debug_barrier()
    for at in range(emitting, candidates, LANES):
        i = at + tl.arange(0, LANES)
        token = tl.load(work + capacity * RANKS + i, i < candidates, -1)
        source = winner_of(work, capacity, tl.load(work + capacity * SOURCES + i, i < candidates, 0), token >= 0)
        parent = tl.load(new_nodes + tl.load(work + capacity * RANKS + source, token >= 0, 0), token >= 0, 0)
        tl.store(row_of(history, tl.load(new_nodes + token, token >= 0, 0)), parent, token >= 0)
    tl.debug_barrier()
    return nodes, tokens, survivors, total
