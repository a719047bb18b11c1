"""Reading the best path from a stream's history, and collecting the nodes that no token needs."""

import triton
import triton.language as tl

from pathsum.kernels.common.gpu.launch import Kernel
from pathsum.kernels.common.gpu.rows import INF
from pathsum.kernels.wfst import layout
from pathsum.kernels.wfst.gpu_layout import (
    BEST_COST,
    BEST_FINAL_COST,
    FRAME,
    HISTORY,
    NUM_NODES,
    NUM_TOKENS,
    PATH_CAPACITY,
    PATH_END,
    PATH_LENGTH,
    RECORD,
    RELEASED,
    STATUS,
    as_float,
    cost_in,
    has_finished,
    load_int,
    load_pointer,
    packed,
    row_of,
    store_double,
)

MARK = tl.constexpr(3)
ILABEL, OLABEL, NO_TOKENS = map(tl.constexpr, (layout.ILABEL, layout.OLABEL, layout.NO_TOKENS))
NOTHING = tl.constexpr(2**63 - 1)


@triton.jit
def _best_node(
    stream: tl.tensor, saved: tl.tensor, tokens: tl.tensor, finals: tl.tensor, is_last: tl.tensor, LANES: tl.constexpr
) -> tl.tensor:
    best_cost, best_final_cost = tl.full([], NOTHING, tl.int64), tl.full([], NOTHING, tl.int64)
    for at in range(0, tokens, LANES):
        i = at + tl.arange(0, LANES)
        state, cost = tl.load(row_of(saved, i), i < tokens, -1), as_float(tl.load(row_of(saved, i) + 1, i < tokens, 0))
        final = cost + tl.load(finals + state, state >= 0, INF)
        best_cost = tl.minimum(best_cost, tl.min(tl.where(state >= 0, packed(cost, i), NOTHING)))
        best_final_cost = tl.minimum(best_final_cost, tl.min(packed(final, i)))
    store_double(stream, BEST_COST, cost_in(best_cost))
    store_double(stream, BEST_FINAL_COST, cost_in(best_final_cost))
    token = tl.where(is_last & (cost_in(best_final_cost) < INF), best_final_cost, best_cost).to(tl.int32)
    return tl.load(row_of(saved, token) + 2)


@triton.jit
def _count_children(history: tl.tensor, nodes: tl.tensor, tokens: tl.tensor, LANES: tl.constexpr) -> None:
    """Mark each node with how many tokens, and nodes that lead to one, come straight from it.

    A lane climbs from its token until it meets a marked node, so the work follows the nodes that live.
    """
    for at in range(0, nodes, LANES):
        i = at + tl.arange(0, LANES)
        tl.store(row_of(history, i) + MARK, 0, i < nodes)
    tl.debug_barrier()
    for at in range(0, tokens, LANES):
        i = at + tl.arange(0, LANES)
        row = row_of(history, nodes + i)
        node = tl.load(row + 2, tl.load(row, i < tokens, -1) >= 0, -1)
        while tl.max(node) >= 0:
            parent = tl.load(row_of(history, node), node >= 0, -1)
            before = tl.atomic_add(row_of(history, node) + MARK, 1, node >= 0, sem="relaxed", scope="cta")
            node = tl.where(before == 0, parent, -1)
    tl.debug_barrier()


@triton.jit
def _move(source: tl.tensor, target: tl.tensor, first: tl.tensor, last: tl.tensor, live: tl.tensor) -> None:
    """Move rows toward the front, over rows that other lanes read."""
    middle = tl.load(source + 1, live, 0)
    tl.debug_barrier()
    tl.store(target, first, live)
    tl.store(target + 1, middle, live)
    tl.store(target + 2, last, live)


@triton.jit
def _compact(history: tl.tensor, nodes: tl.tensor, tokens: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Move the marked nodes to the front, and the tokens after them. Returns how many nodes are left."""
    left = 0
    for at in range(0, nodes, LANES):
        i = at + tl.arange(0, LANES)
        is_needed = (tl.load(row_of(history, i) + MARK, i < nodes, 0, volatile=True) > 0).to(tl.int32)
        tl.store(row_of(history, i) + MARK, tl.where(is_needed != 0, left + tl.cumsum(is_needed) - 1, -1), i < nodes)
        left += tl.sum(is_needed)
    tl.debug_barrier()
    for at in range(0, nodes, LANES):
        i = at + tl.arange(0, LANES)
        row = row_of(history, i)
        to = tl.load(row + MARK, i < nodes, -1)
        parent = tl.load(row, to >= 0, -1)
        parent = tl.load(row_of(history, parent) + MARK, parent >= 0, -1)
        _move(row, row_of(history, to), parent, tl.load(row + 2, to >= 0, 0), to >= 0)
    for at in range(0, tokens, LANES):
        i = at + tl.arange(0, LANES)
        row = row_of(history, nodes + i)
        state = tl.load(row, i < tokens, -1)
        node = tl.load(row_of(history, tl.load(row + 2, state >= 0, 0)) + MARK, state >= 0, -1)
        _move(row, row_of(history, left + i), state, node, i < tokens)
    return left


@Kernel
def traceback_kernel(
    streams: tl.tensor, arcs: tl.tensor, finals: tl.tensor, paths: tl.tensor, LANES: tl.constexpr
) -> None:
    """A program owns one stream. The walk back from its best token is serial, and everything else is not."""
    stream = streams + tl.program_id(0).to(tl.int64) * RECORD
    length, released = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    if (load_int(stream, STATUS) < NO_TOKENS) & (load_int(stream, FRAME) >= 0):
        history = load_pointer(stream, HISTORY)
        nodes = load_int(stream, NUM_NODES)
        tokens = load_int(stream, NUM_TOKENS)
        is_last = has_finished(stream)
        end, capacity = paths + 3 * tl.load(stream + PATH_END), load_int(stream, PATH_CAPACITY)
        node = _best_node(stream, row_of(history, nodes), tokens, finals, is_last, LANES)
        if is_last == 0:
            _count_children(history, nodes, tokens, LANES)
        unshared = 1
        while node >= 0:
            length += 1
            tl.store(end - 3 * length.to(tl.int64), node, length <= capacity)
            children = tl.load(row_of(history, node) + MARK, is_last == 0, 0, volatile=True)
            unshared, node = tl.where(children > 1, length, unshared), tl.load(row_of(history, node))
        tl.debug_barrier()
        if length <= capacity:
            released = tl.where(is_last, 0, length - unshared)
            for at in range(0, length, LANES):
                i = at + tl.arange(0, LANES)
                step = end + 3 * (i - length).to(tl.int64)
                row = row_of(history, tl.load(step, i < length, 0))
                arc = row_of(arcs, tl.load(row + 1, i < length, 0))
                tl.debug_barrier()
                tl.store(step, tl.load(arc + ILABEL), i < length)
                tl.store(step + 1, tl.load(arc + OLABEL), i < length)
                tl.store(step + 2, tl.load(row + 2), i < length)
                tl.store(row + MARK, 0, i < released)
            tl.debug_barrier()
            if is_last == 0:
                tl.store(stream + NUM_NODES, _compact(history, nodes, tokens, LANES))
    tl.store(stream + PATH_LENGTH, length)
    tl.store(stream + RELEASED, released)
