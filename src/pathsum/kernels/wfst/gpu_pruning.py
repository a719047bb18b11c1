"""Choosing a frame's survivors among its winners, and making them the next tokens."""

import triton
import triton.language as tl

from pathsum.kernels.common.gpu.rows import INF
from pathsum.kernels.common.gpu.scans import exclusive_scan
from pathsum.kernels.wfst import layout
from pathsum.kernels.wfst.gpu_candidates import enlist, winner_of
from pathsum.kernels.wfst.gpu_places import (
    ARCS,
    COSTS,
    RANKS,
    SOURCES,
    STATES,
    TOKEN_COSTS,
    TOKEN_NODES,
    TOKEN_STATES,
    as_bits,
    as_float,
    row_of,
)

BINS, LOSER, WORD = map(tl.constexpr, (layout.BINS, layout.LOSER, layout.WORD))
RANK_BASE, RANK_ZERO, BEAM_SLACK = map(tl.constexpr, (layout.RANK_BASE, layout.RANK_ZERO, layout.BEAM_SLACK))
COUNT_BITS, COUNT = tl.constexpr(13), tl.constexpr(2**13 - 1)
"""Enough to count the lanes, so that one prefix sum serves two counts."""


@triton.jit
def _rank_of(excess: tl.tensor) -> tl.tensor:
    return as_bits(excess + RANK_BASE) - RANK_ZERO


@triton.jit
def _threshold(
    ranks: tl.tensor, made: tl.tensor, worst: tl.tensor, least: tl.tensor, most: tl.tensor, LANES: tl.constexpr
) -> tl.tensor:
    """A key with from `least` to `most` winners below it. A key is a rank, then a place; ties are cut exactly."""
    shift, low, below = 32, tl.zeros([], tl.int64), 0
    while worst >> (shift - 32) >= BINS:
        shift += 1
    while below < least:
        bins = tl.zeros([BINS], tl.int32)
        for at in range(0, made, LANES):
            i = at + tl.arange(0, LANES)
            above = ((tl.load(ranks + i, i < made, LOSER).to(tl.int64) << 32 | i) - low) >> shift
            bins += tl.histogram(tl.where((above < 0) | (above >= BINS), BINS - 1, above).to(tl.int32), BINS)
        fits = (below + tl.cumsum(bins) <= most) & (tl.arange(0, BINS) < BINS - 1)
        sums = tl.sum(tl.where(fits, bins.to(tl.int64) << 32 | 1, 0))
        below += (sums >> 32).to(tl.int32)
        low += (sums & (BINS - 1)) << shift
        least = tl.where((below < least) & (shift == 32), most, least)
        shift = tl.where(shift > 32, tl.maximum(shift - 8, 32), shift - 8)
    return low


@triton.jit
def prune(
    work: tl.tensor, room: tl.tensor, made: tl.tensor, best: tl.tensor, limit: tl.tensor,
    beam: tl.tensor, max_active: tl.tensor, min_active: tl.tensor, LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Rank the winners. Returns how many there are, the key below which they survive, and the next width."""
    edge, counts, worsts = _rank_of(beam), tl.zeros([LANES], tl.int64), tl.zeros([LANES], tl.int32)
    for at in range(0, made, LANES):
        i = at + tl.arange(0, LANES)
        cost = as_float(tl.load(work + room * COSTS + i, i < made, 0))
        has_won, rank = (winner_of(work, room, i, i < made) == i) & (cost <= limit), _rank_of(cost - best)
        tl.store(work + room * RANKS + i, tl.where(has_won, rank, LOSER), i < made)
        counts += tl.where(has_won, (rank <= edge).to(tl.int64) << 32 | 1, 0)
        worsts = tl.maximum(worsts, tl.where(has_won, rank, 0))
    sums = tl.sum(counts)
    winners, within = sums.to(tl.int32), (sums >> 32).to(tl.int32)
    tl.debug_barrier()
    threshold, width = (edge.to(tl.int64) + 1) << 32, beam
    if (within > max_active) | (within < min_active):
        least = tl.where(within > max_active, max_active - (max_active >> 4), min_active)
        most = tl.where(within > max_active, max_active, tl.minimum(min_active + (min_active >> 2), max_active))
        threshold, width = tl.full([], LOSER << 32, tl.int64), tl.full([], INF, tl.float32)
        if winners > most:
            threshold = _threshold(work + room * RANKS, made, tl.max(worsts), least, most, LANES)
            width = as_float((threshold >> 32).to(tl.int32) + RANK_ZERO) - (RANK_BASE - BEAM_SLACK)
    return winners, threshold, width


@triton.jit
def place_tokens(
    work: tl.tensor, room: tl.tensor, side: tl.tensor, at: tl.tensor, offset: tl.tensor, first_arc: tl.tensor,
    state: tl.tensor, cost: tl.tensor, node: tl.tensor, live: tl.tensor,
) -> None:  # fmt: skip
    tl.store(work + room * TOKEN_STATES + at, state, live)
    tl.store(work + room * TOKEN_COSTS + at, as_bits(cost), live)
    tl.store(work + room * (side + TOKEN_NODES) + at, node, live)
    enlist(work, room, at, offset, first_arc, cost, at, live)


@triton.jit
def keep(
    work: tl.tensor, room: tl.tensor, side: tl.tensor, history: tl.tensor, bounds: tl.tensor, arcs: tl.tensor,
    frame: tl.tensor, nodes: tl.tensor, read: tl.tensor, made: tl.tensor, threshold: tl.tensor, best: tl.tensor,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Make the next tokens and their nodes; the first `read` candidates read a score.

    Returns how many nodes, tokens, survivors and arcs there now are. Each candidate's rank becomes its token, or −1.
    """
    old_nodes, new_nodes = work + room * (side + TOKEN_NODES), work + room * (1 - side + TOKEN_NODES)
    tokens, total, kept = 0, 0, tl.zeros([LANES], tl.int32)
    for at in range(0, made, LANES):
        i = at + tl.arange(0, LANES)
        rank = tl.load(work + room * RANKS + i, i < made, LOSER)
        has_won, survives = rank != LOSER, (rank.to(tl.int64) << 32 | i) < threshold
        state, arc = tl.load(work + room * STATES + i, i < made, 0), tl.load(work + room * ARCS + i, i < made, 0)
        cost = as_float(tl.load(work + room * COSTS + i, i < made, 0)) - best
        has_read = has_won & (i < read)
        parent = tl.load(old_nodes + tl.load(work + room * SOURCES + i, i < made, 0), has_read, -1)
        first, split = tl.load(bounds + 2 * state, has_won, 0), tl.load(bounds + 2 * state + 1, has_won, 0)
        is_token = survives | (split < tl.load(bounds + 2 * state + 2, has_won, 0))
        repeats = tl.load(row_of(history, parent) + 1, parent >= 0, -1) == arc
        is_new = is_token & (tl.load(row_of(arcs, arc) + WORD, repeats, 1) != 0)
        earlier, sums = exclusive_scan(is_new.to(tl.int32) << COUNT_BITS | is_token.to(tl.int32))
        offset, degrees = exclusive_scan(tl.where(survives, split - first, 0))
        token, node = tokens + (earlier & COUNT), tl.where(is_new, nodes + (earlier >> COUNT_BITS), parent)
        tl.store(
            row_of(history, node).to(tl.pointer_type(tl.int64)),
            arc.to(tl.int64) << 32 | parent.to(tl.uint32).to(tl.int64),
            is_new,
        )
        tl.store(row_of(history, node) + 2, tl.maximum(frame + (i >= read).to(tl.int32), 0), is_new)
        place_tokens(
            work, room, 1 - side, token, total + offset, first, tl.where(survives, state, ~state), cost, node, is_token
        )
        tl.store(work + room * RANKS + i, tl.where(is_token, token, -1), i < made)
        tokens, nodes, total = tokens + (sums & COUNT), nodes + (sums >> COUNT_BITS), total + degrees
        kept += survives.to(tl.int32)
    survivors = tl.sum(kept)
    tl.debug_barrier()
    for at in range(read, made, LANES):
        i = at + tl.arange(0, LANES)
        token = tl.load(work + room * RANKS + i, i < made, -1)
        source = winner_of(work, room, tl.load(work + room * SOURCES + i, i < made, 0), token >= 0)
        parent = tl.load(new_nodes + tl.load(work + room * RANKS + source, token >= 0, 0), token >= 0, 0)
        tl.store(row_of(history, tl.load(new_nodes + token, token >= 0, 0)), parent, token >= 0)
    tl.debug_barrier()
    return nodes, tokens, survivors, total
