"""The steps of one frame of a WFST search. `layout.py` has the terms."""

from typing import Any, NamedTuple

import numpy as np

from pathsum.kernels.common.cpu.launch import Array, step
from pathsum.kernels.common.cpu.memory import prefetch, rows_at
from pathsum.kernels.wfst.layout import (
    BEAM_DELTA,
    BINS,
    HASH,
    ILABEL,
    LOSER,
    NEXTSTATE,
    OLABEL,
    RANK_BASE,
    RANK_ZERO,
    WEIGHT,
)

INF = np.float32(np.inf)
AHEAD = 8
"""How many tokens ahead their arcs are fetched."""
u = np.uint32
"""An unsigned index spares Numba's test for counting from the end."""


class Scratch(NamedTuple):
    """One thread's buffers: for each candidate, then for each token, then the hash table and a histogram."""

    costs: Array
    scores: Array
    states: Array
    arcs: Array
    sources: Array
    slots: Array
    ranks: Array
    token_costs: Array
    token_states: Array
    token_arcs: Array
    token_ends: Array
    token_nodes: Array
    table: Array
    bins: Array


@step
def as_float(bits: Any) -> Any:
    return np.int32(bits).view(np.float32)


@step
def as_bits(value: Any) -> Any:
    return np.float32(value).view(np.int32)


@step
def weight_of(arcs: Array, arc: Any, penalty: Any, boosts: Array) -> Any:
    word = arcs[arc, OLABEL]
    extra = penalty if word != 0 else np.float32(0)
    if len(boosts) and word != 0:
        place, span = 0, len(boosts)
        while span > 1:
            place += span >> 1 if boosts[u(place + (span >> 1)), 0] <= word else 0
            span -= span >> 1
        if boosts[u(place), 0] == word:
            extra -= as_float(boosts[u(place), 1])
    return as_float(arcs[arc, WEIGHT]) + extra


@step
def sum_upward(cost: Any, weight: Any) -> Any:
    """cost + weight, never rounded down, so that no lap of a cycle of weight 0 can lower a cost."""
    total = cost + weight
    part = total - cost
    if (cost - (total - part)) + (weight - part) > 0:
        return as_float(as_bits(total) + (1 if total > 0 else -1))
    return total


@step
def _offer(work: Any, candidates: int, cost: Any, score: Any, arcs: Array, arc: Any, source: int) -> None:
    at = u(candidates)
    work.costs[at], work.states[at], work.arcs[at], work.sources[at] = cost, arcs[arc, NEXTSTATE], arc, source
    work.scores[at] = score


@step
def process_emitting(
    work: Any, stream: Any, tokens: int, arcs: Array, columns: Array, scores: Array, only_column: int
) -> tuple[int, Any]:
    """Follow the tokens' arcs, or those that read `only_column`. Returns the candidates made, and the best cost.

    The best cost is −inf after a score of NaN or +inf. More candidates than the scratch can hold are not stored.
    """
    scale = np.float32(stream.acoustic_scale)
    penalty = np.float32(stream.word_penalty)
    adaptive_beam = np.float32(stream.adaptive_beam)
    candidates, best, cutoff, capacity = 0, INF, np.finfo(np.float32).max, len(work.costs) - 1
    boosts = rows_at(stream.boosts, stream.num_boosts, 2)
    for token in range(tokens):
        ahead = 4 * np.int64(work.token_arcs[u(min(token + AHEAD, tokens - 1))])
        prefetch(arcs, ahead)
        prefetch(arcs, ahead + 16)
        before = work.token_costs[u(token)]
        for index in range(work.token_arcs[u(token)], work.token_ends[u(token)]):
            arc = u(index)
            column = columns[u(arcs[arc, ILABEL])]
            if only_column >= 0 and column != only_column:
                continue
            score = scores[u(column)]
            cost = (before + weight_of(arcs, arc, penalty, boosts)) - scale * score
            if not cost >= best:
                if not cost > -INF:
                    return 0, -INF
                best, cutoff = cost, min(cost + adaptive_beam, cutoff)
            _offer(work, min(candidates, capacity), cost, score, arcs, arc, token)
            candidates += cost <= cutoff
    return candidates, best


@step
def initialize(work: Any, arcs: Array) -> tuple[int, Any]:
    """Frame −1: the one candidate is the start state."""
    _offer(work, 0, np.float32(0), np.float32(0), arcs, len(arcs) - 1, 0)
    return 1, np.float32(0)


@step
def recombine(work: Any, arc_offsets: Array, begin: int, candidates: int, cutoff: Any, bits: int) -> None:
    """Leave each state's winner in the hash table, and mark the other candidates."""
    mask = (1 << bits) - 1
    for index in range(begin, candidates):
        i = u(index)
        cost, state = work.costs[i], work.states[i]
        work.ranks[i], work.slots[i] = LOSER, -1
        if cost > cutoff:
            continue
        prefetch(arc_offsets, 2 * np.int64(state))
        slot = (np.int64(state) * HASH & 0xFFFFFFFF) >> (32 - bits)
        holder = work.table[u(slot)]
        while holder >= 0 and work.states[u(holder)] != state:
            slot = (slot + 1) & mask
            holder = work.table[u(slot)]
        work.slots[i] = slot
        if holder >= 0:
            if work.costs[u(holder)] <= cost:
                continue
            work.ranks[u(holder)] = LOSER
        work.table[u(slot)], work.ranks[i] = i, 0


@step
def process_nonemitting(
    work: Any, stream: Any, arc_offsets: Array, arcs: Array, begin: int, end: int, cutoff: Any, best: Any
) -> tuple[int, Any]:
    """One round: follow the epsilons that leave the winners among some candidates."""
    candidates, capacity, penalty, leaving = end, len(work.costs) - 1, np.float32(stream.word_penalty), 0
    boosts = rows_at(stream.boosts, stream.num_boosts, 2)
    # The tokens' arcs have been read, so their buffer can list these winners while their epsilons are fetched.
    for i in range(begin, end):
        if work.ranks[u(i)] != LOSER:
            state = 2 * np.int64(work.states[u(i)])
            prefetch(arcs, 4 * np.int64(arc_offsets[u(state + 1)]))
            work.token_arcs[u(leaving)] = i
            leaving += arc_offsets[u(state + 1)] < arc_offsets[u(state + 2)]
    for place in range(leaving):
        source = work.token_arcs[u(place)]
        state = 2 * np.int64(work.states[u(source)])
        for arc in range(arc_offsets[u(state + 1)], arc_offsets[u(state + 2)]):
            cost = sum_upward(work.costs[u(source)], weight_of(arcs, u(arc), penalty, boosts))
            best = min(best, cost)
            _offer(work, min(candidates, capacity), cost, np.float32(0), arcs, u(arc), source)
            candidates += cost <= cutoff
    return candidates, best


@step
def rank_of(excess: Any) -> Any:
    return np.int32(as_bits(np.float32(excess) + np.float32(RANK_BASE)) - RANK_ZERO)


@step
def _threshold(work: Any, candidates: int, worst: int, at_least: int, at_most: int) -> int:
    """A key with from `at_least` to `at_most` winners below it. A key is a rank, then a place; ties are cut exactly."""
    shift, low, below = 32, 0, 0
    while worst >> (shift - 32) >= BINS:
        shift += 1
    while below < at_least:
        for i in range(BINS):
            work.bins[i] = 0
        for i in range(candidates):
            above = (np.int64(work.ranks[u(i)]) << 32 | i) - low
            work.bins[min(np.uint64(above >> shift), np.uint64(BINS - 1))] += 1
        fitting = 0
        while fitting < BINS - 1 and below + work.bins[fitting] <= at_most:
            below, fitting = below + work.bins[fitting], fitting + 1
        low += fitting << shift
        if below < at_least and shift == 32:
            at_least = at_most
        shift = max(shift - 8, 32) if shift > 32 else shift - 8
    return low


@step
def prune(work: Any, stream: Any, candidates: int, best: Any) -> tuple[int, int, Any]:
    """Rank the winners. Returns how many there are, the key below which they survive, and the next adaptive beam."""
    edge, winners, within, worst = rank_of(stream.beam), 0, 0, 0
    for i in range(candidates):
        has_won = work.ranks[u(i)] != LOSER
        rank = rank_of(work.costs[u(i)] - best)
        work.ranks[u(i)] = rank if has_won else LOSER
        winners, within, worst = winners + has_won, within + (has_won & (rank <= edge)), max(worst, rank * has_won)
    if within > stream.max_active:
        at_least, at_most = stream.max_active - stream.max_active // 16, stream.max_active
    elif within < stream.min_active:
        at_least, at_most = stream.min_active, min(stream.min_active + stream.min_active // 4, stream.max_active)
    else:
        return winners, int(np.int64(edge) + 1 << 32), np.float32(stream.beam)
    if winners <= at_most:
        return winners, LOSER << 32, INF
    threshold = _threshold(work, candidates, worst, at_least, at_most)
    return winners, threshold, as_float((threshold >> 32) + RANK_ZERO) - np.float32(RANK_BASE - BEAM_DELTA)


@step
def place_token(work: Any, arc_offsets: Array, token: int, state: Any, cost: Any) -> None:
    at = u(token)
    work.token_states[at], work.token_costs[at] = state, cost
    work.token_arcs[at] = arc_offsets[u(2 * np.int64(state))] if state >= 0 else 0
    work.token_ends[at] = arc_offsets[u(2 * np.int64(state) + 1)] if state >= 0 else 0


@step
def write_tokens(
    work: Any, stream: Any, history: Array, arc_offsets: Array, arcs: Array,
    emitting: int, candidates: int, threshold: int, best: Any, side: int,
) -> int:  # fmt: skip
    """Make the next tokens and their nodes; the first `emitting` candidates read a score. Returns how many tokens.

    Each candidate's rank becomes its token, or −1.
    """
    old_nodes, new_nodes = work.token_nodes[side], work.token_nodes[1 - side]
    tokens, nodes, kept, total_arcs, frame = 0, stream.num_nodes, 0, 0, stream.frame
    for index in range(candidates):
        i = u(index)
        rank, state = work.ranks[i], work.states[i]
        work.ranks[i] = -1
        if rank == LOSER:
            continue
        survives = (np.int64(rank) << 32 | index) < threshold
        if not survives and arc_offsets[u(2 * np.int64(state) + 1)] == arc_offsets[u(2 * np.int64(state) + 2)]:
            continue
        arc, node = work.arcs[i], old_nodes[u(work.sources[i])] if index < emitting else np.int32(-1)
        if node < 0 or history[u(node), 1] != arc or arcs[u(arc), OLABEL] != 0:
            history[u(nodes), 0], history[u(nodes), 1] = node, arc
            history[u(nodes), 2] = max(frame + (index >= emitting), 0)
            node, nodes = np.int32(nodes), nodes + 1
        place_token(work, arc_offsets, tokens, state if survives else ~state, work.costs[i] - best)
        new_nodes[u(tokens)], work.ranks[i] = node, tokens
        kept, total_arcs = kept + int(survives), total_arcs + work.token_ends[u(tokens)] - work.token_arcs[u(tokens)]
        tokens += 1
    for index in range(emitting, candidates):
        token = work.ranks[u(index)]
        if token >= 0:
            source = work.table[u(work.slots[u(work.sources[u(index)])])]
            history[u(new_nodes[u(token)]), 0] = new_nodes[u(work.ranks[u(source)])]
    stream.num_nodes, stream.peak_tokens = nodes, max(stream.peak_tokens, kept)
    stream.total_tokens, stream.total_arcs = stream.total_tokens + kept, stream.total_arcs + total_arcs
    return tokens
