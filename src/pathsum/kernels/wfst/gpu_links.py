"""A lattice's links: adding a frame's, and pruning them from the last frame back."""

import triton
import triton.language as tl

from pathsum.kernels.common.gpu.launch import Kernel
from pathsum.kernels.common.gpu.rows import INF
from pathsum.kernels.wfst import gpu_places as at
from pathsum.kernels.wfst import layout
from pathsum.kernels.wfst.gpu_candidates import bests_of, winner_of
from pathsum.kernels.wfst.gpu_places import as_bits, as_float, cost_in, double, row_of, whole

GROUP, SOURCE, TARGET, ARC, SLACK, SCORE = map(tl.constexpr, range(layout.LINK_COLUMNS))
LINK_COLUMNS, ALIVE, RIPE_AFTER = map(tl.constexpr, (layout.LINK_COLUMNS, layout.ALIVE, layout.RIPE_AFTER))
FIRST_LAYER = tl.constexpr(2**31 - 2)
"""Layers count down, so that an atomic minimum replaces what an earlier one left in the same place."""


@triton.jit
def _append(stream: tl.tensor, count: tl.tensor, columns: "tuple[tl.tensor, ...]", live: tl.tensor) -> tl.tensor:
    place = at.address(stream, at.LINKS) + count + tl.cumsum(live.to(tl.int32)) - 1
    room = tl.load(stream + at.LINK_ROOM)
    for column in tl.static_range(LINK_COLUMNS):
        tl.store(place + room * column, columns[column], live)
    return count + tl.sum(live.to(tl.int32))


@triton.jit
def add_links(
    work: tl.tensor, room: tl.tensor, stream: tl.tensor, frame: tl.tensor, count: tl.tensor,
    read: tl.tensor, made: tl.tensor, limit: tl.tensor, LANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """After `keep`. A state that was improved has had its epsilons followed twice, and each is linked once."""
    beam = double(stream, at.LATTICE_BEAM).to(tl.float32)
    for first in range(0, made, LANES):
        i = first + tl.arange(0, LANES)
        cost = as_float(tl.load(work + room * at.COSTS + i, i < made, 0))
        arc = tl.load(work + room * at.ARCS + i, i < made, 0)
        source = tl.load(work + room * at.SOURCES + i, i < made, 0)
        score = tl.load(work + room * at.SCORES + i, i < made, 0)
        holder = tl.load(work + room * at.HOLDERS + i, i < made, 0)
        best = tl.load(bests_of(work, room) + holder, volatile=True)
        winner, slack, is_epsilon = best.to(tl.int32), cost - cost_in(best), (i >= read) & (i < made)
        target = tl.load(work + room * at.RANKS + winner, (i < made) & (cost <= limit) & (slack <= beam), -1)
        leader = winner_of(work, room, source, is_epsilon)
        is_first = (leader == source) & (arc != tl.load(work + room * at.ARCS + winner, is_epsilon, 0))
        source = tl.load(work + room * at.RANKS + leader, is_epsilon, source)
        link = (2 * frame + is_epsilon.to(tl.int32), source, target, arc, as_bits(slack), score)
        count = _append(stream, count, link, (target >= 0) & ((i < read) | (i == winner) | is_first))
    tl.debug_barrier()
    return count


@triton.jit
def _from_tokens(
    stream: tl.tensor, finals: tl.tensor, extras: tl.tensor, beam: tl.tensor, is_last: tl.tensor, LANES: tl.constexpr
) -> tl.tensor:
    """Any token may yet be on the best path. In a finished stream only the end is, so link them to it."""
    saved, tokens = row_of(at.address(stream, at.HISTORY), whole(stream, at.NODES)), whole(stream, at.TOKENS)
    count, lowest_final = whole(stream, at.LINK_COUNT), double(stream, at.LOWEST_FINAL).to(tl.float32)
    for first in range(0, tokens, LANES):
        i = first + tl.arange(0, LANES)
        state, cost = tl.load(row_of(saved, i), i < tokens, -1), as_float(tl.load(row_of(saved, i) + 1, i < tokens, 0))
        tl.store(extras + tl.where(is_last, 0, i), tl.full([LANES], FIRST_LAYER << 32, tl.int64), state >= 0)
        slack = cost + tl.load(finals + state, state >= 0, INF) - lowest_final
        slack = tl.where(lowest_final < INF, slack, cost - double(stream, at.LOWEST).to(tl.float32))
        link = (0 * i + 2 * whole(stream, at.FRAME), i, 0 * i, state, as_bits(slack), 0 * i)
        count = _append(stream, count, link, is_last & (state >= 0) & (slack <= beam))
    return count


@triton.jit
def _mark(
    links: tl.tensor, link_room: tl.tensor, first: tl.tensor, end: tl.tensor, extras: tl.tensor, room: tl.tensor,
    beam: tl.tensor, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """A token's extra cost is the least slack on its way onward. Epsilons are gone through until it stands."""
    layer = tl.full([], FIRST_LAYER, tl.int32)
    while end > first:
        group = tl.load(links + end - 1)
        earlier, left, taken, changes = layer - 1 + (group & 1), end, tl.full([], LANES, tl.int32), 0
        while taken == LANES:
            i = left - LANES + tl.arange(0, LANES)
            is_own = (tl.load(links + i, i >= first, 0) == group) & (i >= first)
            target = tl.load(links + link_room * TARGET + i, i >= first, 0) & (ALIVE - 1)
            onward = tl.load(extras + (layer & 1) * room + target, is_own, -1, volatile=True)
            live = (onward >> 32).to(tl.int32) == layer
            extra = as_float(onward.to(tl.int32)) + as_float(tl.load(links + link_room * SLACK + i, live, 0))
            source = tl.load(links + link_room * SOURCE + i, live, 0)
            live &= extra <= beam
            offer = earlier.to(tl.int64) << 32 | as_bits(extra).to(tl.int64)
            before = tl.atomic_min(extras + (earlier & 1) * room + source, offer, live, sem="relaxed", scope="cta")
            tl.store(links + link_room * TARGET + i, target | ALIVE, live)
            sums = tl.sum((live & (offer < before)).to(tl.int32) << 16 | is_own.to(tl.int32))
            taken, changes = sums & 0xFFFF, changes | (sums >> 16)
            left -= taken
        tl.debug_barrier()
        if (earlier != layer) | (changes == 0):
            end, layer = left, earlier


@Kernel
def prune_kernel(
    streams: tl.tensor, scratch: tl.tensor, finals: tl.tensor, count: tl.int32, room: tl.int32, LANES: tl.constexpr
) -> None:
    """A program owns the extra costs of two frames' tokens, and takes its share of the streams through them."""
    extras, lanes = scratch + tl.program_id(0).to(tl.int64) * 2 * room, tl.arange(0, LANES)
    for index in range(tl.program_id(0), count, tl.num_programs(0)):
        stream = streams + (tl.zeros([], tl.int64) + index) * at.RECORD
        links = at.address(stream, at.LINKS)
        link_room = tl.load(stream + at.LINK_ROOM)
        first = whole(stream, at.LINK_FIRST)
        beam, is_last = double(stream, at.LATTICE_BEAM).to(tl.float32), at.has_finished(stream)
        for token in range(0, tl.minimum(whole(stream, at.MAX_MADE), room), LANES):
            for side in tl.static_range(2):
                tl.store(
                    extras + room * side + token + lanes, tl.full([LANES], 2**63 - 1, tl.int64), token + lanes < room
                )
        tl.debug_barrier()
        end = _from_tokens(stream, finals, extras, beam, is_last, LANES)
        tl.debug_barrier()
        _mark(links, link_room, first, end, extras, room, beam, LANES)
        left, ripe = 0, tl.zeros([LANES], tl.int32)
        for begin in range(first, end, LANES):
            live = (tl.load(links + link_room * TARGET + begin + lanes, begin + lanes < end, 0) & ALIVE) != 0
            link: "tuple[tl.tensor, ...]" = ()
            for column in tl.static_range(LINK_COLUMNS):
                value = tl.load(links + link_room * column + begin + lanes, live, 0)
                link = link + (value & (ALIVE - 1) if column == TARGET else value,)
            ripe += (live & (is_last | (link[GROUP] < 2 * (whole(stream, at.FRAME) - RIPE_AFTER)))).to(tl.int32)
            tl.debug_barrier()
            left = _append(stream, left, link, live)
        tl.store(stream + at.RIPE, tl.sum(ripe))
        tl.store(stream + at.LINK_COUNT, left)
        tl.debug_barrier()
