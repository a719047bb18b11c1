"""A lattice's links: adding a frame's, and pruning them from the last frame back."""

import triton
import triton.language as tl

from pathsum.kernels.common.gpu.launch import Kernel
from pathsum.kernels.common.gpu.rows import INF
from pathsum.kernels.wfst import gpu_layout as at
from pathsum.kernels.wfst import layout
from pathsum.kernels.wfst.gpu_frame import bests_of, winner_of
from pathsum.kernels.wfst.gpu_layout import as_bits, as_float, cost_in, load_double, load_int, row_of

GROUP, SOURCE, TARGET, ARC, SLACK, SCORE = map(tl.constexpr, range(layout.LINK_COLUMNS))
LINK_COLUMNS, ALIVE, FINALIZE_AFTER = map(tl.constexpr, (layout.LINK_COLUMNS, layout.ALIVE, layout.FINALIZE_AFTER))
FIRST_LAYER = tl.constexpr(2**31 - 2)
"""Layers count down, so that an atomic minimum replaces what an earlier one left in the same place."""


@triton.jit
def _append(stream: tl.tensor, count: tl.tensor, columns: "tuple[tl.tensor, ...]", live: tl.tensor) -> tl.tensor:
    place = at.load_pointer(stream, at.LINKS) + count + tl.cumsum(live.to(tl.int32)) - 1
    capacity = tl.load(stream + at.LINK_CAPACITY)
    for column in tl.static_range(LINK_COLUMNS):
        tl.store(place + capacity * column, columns[column], live)
    return count + tl.sum(live.to(tl.int32))


@triton.jit
def add_links(
    work: tl.tensor, capacity: tl.tensor, stream: tl.tensor, frame: tl.tensor, count: tl.tensor,
    emitting: tl.tensor, candidates: tl.tensor, cutoff: tl.tensor, LANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """After `write_tokens`. A state that was improved has had its epsilons followed twice, and each is linked once."""
    beam = load_double(stream, at.LATTICE_BEAM).to(tl.float32)
    for first in range(0, candidates, LANES):
        i = first + tl.arange(0, LANES)
        cost = as_float(tl.load(work + capacity * at.COSTS + i, i < candidates, 0))
        arc = tl.load(work + capacity * at.ARCS + i, i < candidates, 0)
        source = tl.load(work + capacity * at.SOURCES + i, i < candidates, 0)
        score = tl.load(work + capacity * at.SCORES + i, i < candidates, 0)
        holder = tl.load(work + capacity * at.HOLDERS + i, i < candidates, 0)
        best = tl.load(bests_of(work, capacity) + holder, volatile=True)
        winner, slack, is_epsilon = best.to(tl.int32), cost - cost_in(best), (i >= emitting) & (i < candidates)
        target = tl.load(work + capacity * at.RANKS + winner, (i < candidates) & (cost <= cutoff) & (slack <= beam), -1)
        leader = winner_of(work, capacity, source, is_epsilon)
        is_first = (leader == source) & (arc != tl.load(work + capacity * at.ARCS + winner, is_epsilon, 0))
        source = tl.load(work + capacity * at.RANKS + leader, is_epsilon, source)
        link = (2 * frame + is_epsilon.to(tl.int32), source, target, arc, as_bits(slack), score)
        count = _append(stream, count, link, (target >= 0) & ((i < emitting) | (i == winner) | is_first))
    tl.debug_barrier()
    return count


@triton.jit
def _from_tokens(
    stream: tl.tensor, finals: tl.tensor, extras: tl.tensor, beam: tl.tensor, is_last: tl.tensor, LANES: tl.constexpr
) -> tl.tensor:
    """Any token may yet be on the best path. In a finished stream only the end is, so link them to it."""
    saved = row_of(at.load_pointer(stream, at.HISTORY), load_int(stream, at.NUM_NODES))
    tokens = load_int(stream, at.NUM_TOKENS)
    count, best_final_cost = load_int(stream, at.NUM_LINKS), load_double(stream, at.BEST_FINAL_COST).to(tl.float32)
    for first in range(0, tokens, LANES):
        i = first + tl.arange(0, LANES)
        state, cost = tl.load(row_of(saved, i), i < tokens, -1), as_float(tl.load(row_of(saved, i) + 1, i < tokens, 0))
        tl.store(extras + tl.where(is_last, 0, i), tl.full([LANES], FIRST_LAYER << 32, tl.int64), state >= 0)
        slack = cost + tl.load(finals + state, state >= 0, INF) - best_final_cost
        slack = tl.where(best_final_cost < INF, slack, cost - load_double(stream, at.BEST_COST).to(tl.float32))
        link = (0 * i + 2 * load_int(stream, at.FRAME), i, 0 * i, state, as_bits(slack), 0 * i)
        count = _append(stream, count, link, is_last & (state >= 0) & (slack <= beam))
    return count


@triton.jit
def _mark(
    links: tl.tensor, link_capacity: tl.tensor, first: tl.tensor, end: tl.tensor, extras: tl.tensor,
    capacity: tl.tensor, beam: tl.tensor, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """A token's extra cost is the least slack on its way onward. Epsilons are gone through until it stands."""
    layer = tl.full([], FIRST_LAYER, tl.int32)
    while end > first:
        group = tl.load(links + end - 1)
        earlier, left, taken, changes = layer - 1 + (group & 1), end, tl.full([], LANES, tl.int32), 0
        while taken == LANES:
            i = left - LANES + tl.arange(0, LANES)
            is_own = (tl.load(links + i, i >= first, 0) == group) & (i >= first)
            target = tl.load(links + link_capacity * TARGET + i, i >= first, 0) & (ALIVE - 1)
            onward = tl.load(extras + (layer & 1) * capacity + target, is_own, -1, volatile=True)
            live = (onward >> 32).to(tl.int32) == layer
            extra = as_float(onward.to(tl.int32)) + as_float(tl.load(links + link_capacity * SLACK + i, live, 0))
            source = tl.load(links + link_capacity * SOURCE + i, live, 0)
            live &= extra <= beam
            offer = earlier.to(tl.int64) << 32 | as_bits(extra).to(tl.int64)
            before = tl.atomic_min(extras + (earlier & 1) * capacity + source, offer, live, sem="relaxed", scope="cta")
            tl.store(links + link_capacity * TARGET + i, target | ALIVE, live)
            sums = tl.sum((live & (offer < before)).to(tl.int32) << 16 | is_own.to(tl.int32))
            taken, changes = sums & 0xFFFF, changes | (sums >> 16)
            left -= taken
        tl.debug_barrier()
        if (earlier != layer) | (changes == 0):
            end, layer = left, earlier


@Kernel
def prune_kernel(
    streams: tl.tensor, scratch: tl.tensor, finals: tl.tensor, count: tl.int32, capacity: tl.int32, LANES: tl.constexpr
) -> None:
    """A program owns the extra costs of two frames' tokens, and takes its share of the streams through them."""
    extras, lanes = scratch + tl.program_id(0).to(tl.int64) * 2 * capacity, tl.arange(0, LANES)
    for index in range(tl.program_id(0), count, tl.num_programs(0)):
        stream = streams + (tl.zeros([], tl.int64) + index) * at.RECORD
        links = at.load_pointer(stream, at.LINKS)
        link_capacity = tl.load(stream + at.LINK_CAPACITY)
        first = load_int(stream, at.FIRST_LINK)
        beam, is_last = load_double(stream, at.LATTICE_BEAM).to(tl.float32), at.has_finished(stream)
        for token in range(0, tl.minimum(load_int(stream, at.PEAK_CANDIDATES), capacity), LANES):
            for side in tl.static_range(2):
                tl.store(
                    extras + capacity * side + token + lanes,
                    tl.full([LANES], 2**63 - 1, tl.int64),
                    token + lanes < capacity,
                )
        tl.debug_barrier()
        end = _from_tokens(stream, finals, extras, beam, is_last, LANES)
        tl.debug_barrier()
        _mark(links, link_capacity, first, end, extras, capacity, beam, LANES)
        left, finalized = 0, tl.zeros([LANES], tl.int32)
        for begin in range(first, end, LANES):
            live = (tl.load(links + link_capacity * TARGET + begin + lanes, begin + lanes < end, 0) & ALIVE) != 0
            link: "tuple[tl.tensor, ...]" = ()
            for column in tl.static_range(LINK_COLUMNS):
                value = tl.load(links + link_capacity * column + begin + lanes, live, 0)
                link = link + (value & (ALIVE - 1) if column == TARGET else value,)
            finalized += (live & (is_last | (link[GROUP] < 2 * (load_int(stream, at.FRAME) - FINALIZE_AFTER)))).to(
                tl.int32
            )
            tl.debug_barrier()
            left = _append(stream, left, link, live)
        tl.store(stream + at.FINALIZED_LINKS, tl.sum(finalized))
        tl.store(stream + at.NUM_LINKS, left)
        tl.debug_barrier()
