"""A lattice's links: adding a frame's, and pruning them from the last frame back."""

from typing import Any

import numpy as np

from pathsum.kernels.common.cpu.launch import Array, kernel, step
from pathsum.kernels.common.cpu.memory import rows_at
from pathsum.kernels.wfst.cpu_frame import INF, as_bits, as_float, u
from pathsum.kernels.wfst.layout import ALIVE, ARC, FINALIZE_AFTER, GROUP, LINK_COLUMNS, SCORE, SLACK, SOURCE, TARGET


@step
def _put(links: Array, at: int, group: int, source: Any, target: Any, arc: Any, slack: Any, score: Any) -> None:
    links[GROUP, u(at)], links[SOURCE, u(at)], links[TARGET, u(at)], links[ARC, u(at)] = group, source, target, arc
    links[SLACK, u(at)], links[SCORE, u(at)] = as_bits(slack), as_bits(score)


@step
def add_links(work: Any, stream: Any, emitting: int, candidates: int) -> None:
    """After `write_tokens`. A state that was improved has had its epsilons followed twice, and each is linked once."""
    links, count = rows_at(stream.links, LINK_COLUMNS, stream.link_capacity), stream.num_links
    beam, group = np.float32(stream.lattice_beam), 2 * stream.frame
    for index in range(candidates):
        i = u(index)
        if work.slots[i] < 0:
            continue
        winner, source, arc = u(work.table[u(work.slots[i])]), work.sources[i], work.arcs[i]
        target, slack = work.ranks[winner], work.costs[i] - work.costs[winner]
        # Written in any case and counted if wanted, since that is too hard to predict for a branch.
        is_wanted = (target >= 0) & (slack <= beam)
        if index >= emitting:
            leader = work.table[u(work.slots[u(source)])]
            is_wanted &= (i == winner) | ((leader == source) & (arc != work.arcs[winner]))
            source = work.ranks[u(leader)]
        _put(links, count, group + (index >= emitting), source, target, arc, slack, work.scores[i])
        count += is_wanted
    stream.num_links = count


@step
def _from_tokens(stream: Any, links: Array, finals: Array, is_last: bool, extras: Array, layers: Array) -> None:
    """Any token may yet be on the best path. In a finished stream only the end is, so link them to it."""
    history, is_final = rows_at(stream.history, stream.history_capacity, 4), stream.best_final_cost < INF
    for token in range(stream.num_tokens):
        state, cost = history[stream.num_nodes + token, 0], as_float(history[stream.num_nodes + token, 1])
        if state < 0:
            continue
        extras[0, 0 if is_last else token], layers[0, 0 if is_last else token] = 0, 0
        slack = (
            cost + finals[state] - np.float32(stream.best_final_cost)
            if is_final
            else cost - np.float32(stream.best_cost)
        )
        if is_last and slack <= np.float32(stream.lattice_beam):
            _put(links, stream.num_links, 2 * stream.frame, token, 0, state, slack, np.float32(0))
            stream.num_links += 1


@step
def _mark(stream: Any, links: Array, extras: Array, layers: Array) -> None:
    """A token's extra cost is the least slack on its way onward. `layers` says which frame an entry belongs to."""
    end, layer, beam = stream.num_links, 0, np.float32(stream.lattice_beam)
    while end > stream.first_link:
        group = links[GROUP, end - 1]
        earlier = layer + 1 - (group & 1)
        at, has_changed = end - 1, False
        while at >= stream.first_link and links[GROUP, u(at)] == group:
            target = u(links[TARGET, u(at)] & (ALIVE - 1))
            if layers[layer & 1, target] == layer:
                extra, source = extras[layer & 1, target] + as_float(links[SLACK, u(at)]), u(links[SOURCE, u(at)])
                if extra <= beam:
                    links[TARGET, u(at)] |= ALIVE
                    if layers[earlier & 1, source] != earlier or extra < extras[earlier & 1, source]:
                        extras[earlier & 1, source], layers[earlier & 1, source], has_changed = extra, earlier, True
            at -= 1
        if earlier != layer or not has_changed:
            end, layer = at + 1, earlier


@kernel
def prune_streams(begin: int, end: int, streams: Array, finals: Array, extras: Array, layers: Array) -> None:
    for b in range(begin, end):
        stream = streams[b]
        links = rows_at(stream.links, LINK_COLUMNS, stream.link_capacity)
        is_last = stream.finalize and stream.frame == stream.end_frame
        for token in range(min(stream.peak_candidates, layers.shape[1])):
            layers[0, token] = layers[1, token] = -1
        _from_tokens(stream, links, finals, is_last != 0, extras, layers)
        _mark(stream, links, extras, layers)
        count = finalized = 0
        for at in range(stream.first_link, stream.num_links):
            if links[TARGET, u(at)] & ALIVE:
                for column in range(LINK_COLUMNS):
                    links[column, count] = links[column, at]
                links[TARGET, count] -= ALIVE
                finalized += is_last != 0 or links[GROUP, count] < 2 * (stream.frame - FINALIZE_AFTER)
                count += 1
        stream.num_links, stream.finalized_links = count, finalized
