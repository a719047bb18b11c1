"""Reading the best path from a stream's history, and collecting the nodes that no token needs."""

from typing import Any

import numpy as np

from pathsum.kernels.common.cpu.launch import Array, kernel, step
from pathsum.kernels.common.cpu.memory import rows_at
from pathsum.kernels.wfst.cpu_frame import INF, as_float
from pathsum.kernels.wfst.layout import ILABEL, NO_TOKENS, OLABEL

MARK = 3


@step
def _best_node(stream: Any, history: Array, finals: Array, is_last: bool) -> int:
    best_cost, best_final_cost, node, final_node = INF, INF, -1, -1
    for row in range(stream.num_nodes, stream.num_nodes + stream.num_tokens):
        state, cost = history[row, 0], as_float(history[row, 1])
        if state >= 0 and (cost < best_cost or node < 0):
            best_cost, node = cost, history[row, 2]
        if state >= 0 and cost + finals[state] < best_final_cost:
            best_final_cost, final_node = cost + finals[state], history[row, 2]
    stream.best_cost, stream.best_final_cost = best_cost, best_final_cost
    return final_node if is_last and final_node >= 0 else node


@step
def _count_children(stream: Any, history: Array) -> None:
    """Mark each node with how many tokens, and nodes that lead to one, come straight from it."""
    for node in range(stream.num_nodes):
        history[node, MARK] = 0
    for row in range(stream.num_nodes, stream.num_nodes + stream.num_tokens):
        node = history[row, 2] if history[row, 0] >= 0 else -1
        while node >= 0:
            history[node, MARK] += 1
            node = history[node, 0] if history[node, MARK] == 1 else -1


@step
def _compact(stream: Any, history: Array) -> None:
    """Move the marked nodes to the front, and the tokens after them."""
    nodes = 0
    for node in range(stream.num_nodes):
        is_needed = history[node, MARK] > 0
        history[node, MARK], nodes = nodes if is_needed else -1, nodes + is_needed
    for node in range(stream.num_nodes):
        parent, to = history[node, 0], history[node, MARK]
        if to >= 0:
            history[to, 0] = history[parent, MARK] if parent >= 0 else -1
            history[to, 1], history[to, 2] = history[node, 1], history[node, 2]
    for token in range(stream.num_tokens):
        row, to = stream.num_nodes + token, nodes + token
        node = history[history[row, 2], MARK] if history[row, 0] >= 0 else -1
        history[to, 0], history[to, 1], history[to, 2] = history[row, 0], history[row, 1], node
    stream.num_nodes = nodes


@kernel
def traceback_streams(begin: int, end: int, streams: Array, arcs: Array, finals: Array, paths: Array) -> None:
    for b in range(begin, end):
        stream = streams[b]
        stream.path_length = stream.released = 0
        if stream.status >= NO_TOKENS or stream.frame < 0:
            continue
        history = rows_at(stream.history, stream.history_capacity, 4)
        is_last = stream.finalize != 0 and stream.frame == stream.end_frame
        node = _best_node(stream, history, finals, is_last)
        if not is_last:
            _count_children(stream, history)
        length = unshared = 0
        while node >= 0:
            length += 1
            if length <= stream.path_capacity:
                paths[stream.path_end - length, 0] = node
            if length == 1 or history[node, MARK] > 1:
                unshared = length
            node = history[node, 0]
        stream.path_length = length
        if length > stream.path_capacity:
            continue
        stream.released = 0 if is_last else length - unshared
        for place in range(length):
            row = stream.path_end - length + place
            node = np.int64(paths[row, 0])
            arc = history[node, 1]
            paths[row, 0], paths[row, 1], paths[row, 2] = arcs[arc, ILABEL], arcs[arc, OLABEL], history[node, 2]
            if place < stream.released:
                history[node, MARK] = 0
        if not is_last:
            _compact(stream, history)
