"""Laying arcs out in tiles, on the host. `layout` describes the result."""

import heapq
from typing import NamedTuple

import numpy as np

from pathsum._core.indexing import Array, starts
from pathsum.kernels.fsa.layout import (
    ARC,
    ENTERING,
    FIRST_ENTRY,
    GROUP,
    HEADER,
    LABEL,
    LEAVING,
    MATRIX_PITCH,
    NEIGHBOUR,
    NEXT,
    STEPS,
    UNIFORM,
    Chain,
    Tiling,
)

MIN_DEPTH = 4
"""A state with no more arcs than this always has one slot."""
EMPTY_HEADER = [field == GROUP for field in range(HEADER)]
MAX_CELLS_AN_ARC = 8
"""A graph whose matrices are sparser than this is quicker without them."""


class Plan(NamedTuple):
    """Graphs without their weights. Those are taken from one list: all arcs' weights, all final weights, and −inf."""

    tiles: Array
    entries: Array
    weight_index: Array
    """The place in that list of each of `Tables.weights`."""
    gradient_index: Array
    """For each of that list but the last, its place in a flat G×(E + S) array of gradients."""


def _link(tiles: Array, parts: int) -> None:
    """Give each of a graph's tiles in turn to the part that has the least work. A tile costs MIN_DEPTH steps extra."""
    if parts == 1:
        tiles[:-1, NEXT] = np.arange(1, len(tiles))
        return
    costs = (tiles[:, STEPS] + MIN_DEPTH).tolist()
    loads = sorted(zip(costs[:parts], range(parts), strict=False))
    for tile in range(parts, len(tiles)):
        load, last = loads[0]
        tiles[last, NEXT] = tile
        heapq.heapreplace(loads, (load + costs[tile], tile))


def _place_states(degrees: Array, graph_of: Array, tiling: Tiling) -> tuple[Array, Array, Array]:
    """The G×tiles×(HEADER + slots) table, and each state's tile and first slot.

    A tile holds states of one group size and like degree, so little of it is padding, and the deepest tiles come first.
    A state's group is the smallest that keeps its tile within half of one program's share of the graph.
    """
    slots, sizes, graphs = tiling.slots, np.array(tiling.groups), graph_of[-1] + 1
    depth = np.maximum(np.bincount(graph_of, degrees) // (2 * slots * tiling.parts), MIN_DEPTH)[graph_of]
    kind = np.searchsorted(sizes[:-1], degrees / depth)
    group, run = sizes[kind], graph_of * len(sizes) + (len(sizes) - 1 - kind)
    steps = -(-degrees // group)

    members = np.bincount(run, minlength=graphs * len(sizes))
    tile_counts = -(-members.reshape(graphs, -1) * sizes[::-1] // slots)
    rank = np.empty_like(run)
    rank[np.lexsort((-steps, run))] = np.arange(len(run))
    tile, slot = np.divmod((rank - starts(members)[run]) * group, slots)
    tile += (tile_counts.cumsum(1) - tile_counts).ravel()[run]

    table = np.full((graphs, tile_counts.sum(1).max(), HEADER + slots), -1, np.int32)
    table[..., :HEADER] = EMPTY_HEADER
    leads = slot == 0
    table[graph_of[leads], tile[leads], STEPS] = steps[leads]
    table[graph_of[leads], tile[leads], GROUP] = group[leads]
    table[..., FIRST_ENTRY] = (table[..., STEPS].cumsum(1) - table[..., STEPS]) * slots
    for own, count in zip(table, tile_counts.sum(1), strict=True):
        _link(own[:count], tiling.parts)
    owner = np.repeat(np.arange(len(run)), group)
    columns = HEADER + (slot - starts(group))[owner] + np.arange(len(owner))
    table[graph_of[owner], tile[owner], columns] = owner - starts(np.bincount(graph_of))[graph_of[owner]]
    return table, tile, slot


def _by_label(owners: Array, labels: Array) -> tuple[Array, Array]:
    """An order by owner and label in which each owner's commonest label is first; and which arcs have another."""
    order = np.argsort(keys := owners << 30 | labels, kind="stable")
    sizes = np.diff(np.flatnonzero(np.diff(keys[order], prepend=-1, append=-1)))
    order = order[np.argsort((owners[order] << 30) - np.repeat(sizes, sizes), kind="stable")]
    return order, np.flatnonzero(labels != labels[order[starts(np.bincount(owners))[owners]]])


def _place_arcs(owners: Array, order: Array, rarer: Array, graph_of: Array, tiling: Tiling) -> tuple[Array, Array]:
    """The table of tiles, and each arc's entry. `order` sorts the arcs by `owners`, and a state's entries keep it."""
    degrees = np.bincount(owners, minlength=len(graph_of))
    table, tile, slot = _place_states(degrees, graph_of, tiling)
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order))
    step, member = np.divmod(rank - starts(degrees)[owners], table[graph_of, tile, GROUP][owners])
    table[..., UNIFORM] = table[..., STEPS]
    np.minimum.at(table[..., UNIFORM], (graph_of[owners[rarer]], tile[owners[rarer]]), step[rarer].astype(np.int32))
    return table, (table[graph_of, tile, FIRST_ENTRY] + slot)[owners] + step * tiling.slots + member


def plan(arcs: Array, state_counts: Array, arc_counts: Array, tiling: Tiling) -> Plan:
    """For the 3×A sources, destinations and labels of several graphs, one graph after the other."""
    (sources, destinations, labels), graphs = arcs, np.arange(len(state_counts))
    graph_of_state, graph_of_arc = np.repeat(graphs, state_counts), np.repeat(graphs, arc_counts)
    first_state = starts(state_counts)
    leaving, entering = first_state[graph_of_arc] + sources, first_state[graph_of_arc] + destinations
    placed = [
        _place_arcs(leaving, np.argsort(leaving, kind="stable"), leaving[:0], graph_of_state, tiling),
        _place_arcs(entering, *_by_label(entering, labels), graph_of_state, tiling),
    ]
    width = max(int(table[..., STEPS].sum(1).max()) for table, _ in placed) * tiling.slots
    tiles = np.full((len(graphs), 2, max(table.shape[1] for table, _ in placed), HEADER + tiling.slots), -1, np.int32)
    tiles[..., :HEADER] = EMPTY_HEADER
    entries = np.zeros((len(graphs), 2, 3, width), np.int32)
    arc, state, states = np.arange(len(labels)), np.arange(len(graph_of_state)), int(state_counts.max())
    weight_index = np.full((len(graphs), 2 * width + states), len(arc) + len(state), np.int32)
    for side, ((table, entry), neighbours) in enumerate(zip(placed, (destinations, sources), strict=True)):
        tiles[:, side, : table.shape[1]] = table
        for field, values in (NEIGHBOUR, neighbours), (LABEL, labels), (ARC, arc - starts(arc_counts)[graph_of_arc]):
            entries[graph_of_arc, side, field, entry] = values
        weight_index[graph_of_arc, side * width + entry] = arc
    own_state = state - first_state[graph_of_state]
    weight_index[graph_of_state, 2 * width + own_state] = len(arc) + state
    places = (
        graph_of_arc * (width + states) + placed[ENTERING][1],
        graph_of_state * (width + states) + width + own_state,
    )
    return Plan(tiles, entries, weight_index, np.concatenate(places))


def matrix_plan(arcs: Array, states: int) -> tuple[Array, Array] | None:
    """If one graph suits a `Matrix`: its labels, and layers of its cells' places in the list of weights.

    Parallel arcs lie in different layers, whose probabilities add up.
    """
    (sources, destinations, labels), count = arcs, arcs.shape[1]
    if states**2 > MAX_CELLS_AN_ARC * count:
        return None
    state_labels, cells = np.zeros(states, np.int32), sources * np.int64(states) + destinations
    state_labels[destinations] = labels
    sizes, order = np.bincount(cells), np.argsort(cells, kind="stable")
    if (state_labels[destinations] != labels).any() or sizes.max() * states**2 > MAX_CELLS_AN_ARC * count:
        return None
    layer = np.arange(count) - starts(sizes)[cells[order]]
    index = np.full((sizes.max(), 2, states, -(-states // MATRIX_PITCH) * MATRIX_PITCH), count + states, np.int32)
    index[layer, LEAVING, sources[order], destinations[order]] = order
    index[layer, ENTERING, destinations[order], sources[order]] = order
    return state_labels, index


def chain_arcs(targets: Array, lengths: Array, chain: Chain, states: int, side: int) -> tuple[Array, Array, Array]:
    """Each state's arcs on one side, for B×L targets: B×states×(period + 1) neighbours, labels and weights.

    The loop is first. An arc that does not exist has the weight −inf, and 0 for the rest.
    """
    period, half = chain.period, chain.period // 2
    state, step = np.arange(states)[:, None], np.arange(period + 1)
    first = state // period * period - half if side == ENTERING else (state + half) // period * period
    neighbour = np.where(step == 0, state, first + step - 1)
    source, destination = (neighbour, state + 0 * step) if side == ENTERING else (state + 0 * step, neighbour)

    tokens = np.full((len(targets), states + 2 * period), chain.wildcard)
    tokens[:, ::period] = chain.blank
    tokens[:, half : period * targets.shape[1] : period] = targets
    label, is_loop = tokens[:, destination], step == 0
    exists = (source >= 0) & (np.maximum(source, destination) < (period * lengths + half)[:, None, None])
    exists &= is_loop | (tokens[:, source] != label) | (bool(chain.compact) & (label != chain.blank))
    on_entry = np.array([0, 0] if period == 2 else [0, chain.missing_weight, 0, chain.wrong_weight])
    weight = np.where(is_loop, 0.0, on_entry[destination % period])
    return neighbour * exists, label * exists, np.where(exists, weight, -np.inf)


def chain_finals(lengths: Array, chain: Chain, states: int) -> Array:
    return np.where((np.arange(states) + chain.period // 2) // chain.period == lengths[:, None], 0.0, -np.inf)
