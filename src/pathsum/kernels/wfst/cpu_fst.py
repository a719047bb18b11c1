"""Preparing a graph's arcs. This happens on the host, wherever the search then runs."""

import numpy as np

from pathsum.kernels.common.cpu.launch import Array, kernel, step
from pathsum.kernels.wfst.layout import ILABEL, NEXTSTATE


@kernel
def unpack_vector(body: Array, finals: Array, sources: Array, arcs: Array) -> tuple[int, int, int]:
    """Walk an OpenFst vector file's states: a weight, a 64-bit count, and that many arcs.

    Stops when `finals` is full, or at a state that is truncated. Returns the states, arcs and words read.
    """
    state = count = at = 0
    while state < len(finals) and at + 3 <= len(body):
        degree = np.int64(body[at + 1])
        if body[at + 2] != 0 or degree < 0 or at + 3 + 4 * degree > len(body):
            break
        finals[state] = body[at]
        at += 3
        for _ in range(degree):
            sources[count] = state
            for field in range(4):
                arcs[count, field] = body[at + field]
            count, at = count + 1, at + 4
        state += 1
    return state, count, at


@kernel
def sort_by_state(sources: Array, arcs: Array, arc_offsets: Array, ordered: Array) -> None:
    """A stable counting sort that puts each state's epsilons last. `arc_offsets` starts as zeros, with one to spare."""
    for a in range(len(sources)):
        arc_offsets[2 * np.int64(sources[a]) + (arcs[a, ILABEL] == 0) + 2] += 1
    for i in range(1, len(arc_offsets)):
        arc_offsets[i] += arc_offsets[i - 1]
    for a in range(len(sources)):
        group = 2 * np.int64(sources[a]) + (arcs[a, ILABEL] == 0) + 1
        for field in range(4):
            ordered[arc_offsets[group], field] = arcs[a, field]
        arc_offsets[group] += 1


@kernel
def epsilon_order(arc_offsets: Array, arcs: Array, order: Array, stack: Array, seen: Array) -> tuple[int, bool]:
    """List the states that epsilons leave, as a depth-first walk leaves them. Returns how many, and if any cycle."""
    count, is_cyclic = 0, False
    for root in range(len(seen)):
        if seen[root] or arc_offsets[2 * root + 1] == arc_offsets[2 * root + 2]:
            continue
        depth, seen[root] = 0, 1
        stack[0, 0], stack[0, 1] = root, arc_offsets[2 * root + 1]
        while depth >= 0:
            state, arc = np.int64(stack[depth, 0]), stack[depth, 1]
            if arc == arc_offsets[2 * state + 2]:
                order[count], seen[state] = state, 2
                count, depth = count + 1, depth - 1
                continue
            stack[depth, 1] += 1
            to = np.int64(arcs[arc, NEXTSTATE])
            is_cyclic |= seen[to] == 1
            if not seen[to] and arc_offsets[2 * to + 1] < arc_offsets[2 * to + 2]:
                depth, seen[to] = depth + 1, 1
                stack[depth, 0], stack[depth, 1] = to, arc_offsets[2 * to + 1]
    return count, is_cyclic


@kernel
def negative_cycle(sources: Array, destinations: Array, weights: Array, costs: Array, links: Array) -> int:
    """A state on a cycle of negative weight, or −1. `costs` starts as zeros, and the 2×S `links` as −1.

    Bellman and Ford's passes, up and down the arcs in turn. A cycle among the last improvements is a negative one.
    """
    parents, visits, walk, passes = links[0], links[1], 0, 0
    while True:
        improved = False
        for i in range(len(sources)):
            a = i if passes % 2 else len(sources) - 1 - i
            if costs[sources[a]] + weights[a] < costs[destinations[a]]:
                costs[destinations[a]], parents[destinations[a]] = costs[sources[a]] + weights[a], sources[a]
                improved = True
        if not improved:
            return -1
        passes, first_walk = passes + 1, walk
        for source in sources:
            state = np.int64(source)
            while state >= 0 and visits[state] < first_walk:
                visits[state], state = walk, parents[state]
            if state >= 0 and visits[state] == walk:
                return int(state)
            walk += 1


@step
def _digits(text: Array, at: int, value: int) -> tuple[int, int]:
    while 48 <= text[at] <= 57 and value < 10**15:
        at, value = at + 1, 10 * value + text[at] - 48
    return at, value


@step
def _decimal(text: Array, begin: int) -> tuple[int, float, bool]:
    """Where a number ends, its value, and whether it is a plain integer. The value is NaN if there is no number."""
    first = begin + (text[begin] == ord("-"))
    point, value = _digits(text, first, 0)
    at, value = _digits(text, point + 1, value) if text[point] == ord(".") else (point, value)
    power, is_number = min(point + 1 - at, 0), point > first
    if text[at] == ord("e") and (text[at + 1] == ord("-") or text[at + 1] == ord("+")):
        sign, after = 44 - np.int64(text[at + 1]), at + 2
        at, exponent = _digits(text, after, 0)
        power, is_number = power + sign * min(exponent, 99), is_number and at > after
    is_integer = at == point and first == begin and value < 10**9 and (text[first] != ord("0") or at == first + 1)
    size = value * 10.0**power if power >= 0 else value / 10.0**-power
    return at, (size if first == begin else -size) if is_number and size < 1e30 else np.nan, is_integer


@kernel
def read_numbers(text: Array, counts: Array, values: Array) -> bool:
    """Each line's count of fields and their values, if the text is nothing but arcs and final states in plain numbers.

    The text ends in two line ends. `counts` starts as zeros, and so does `values`, which is five wide.
    """
    at = line = broken = 0
    while at < len(text):
        if text[at] == 10:
            # Only a weight, the second of two fields or the fifth, may be other than an integer.
            if counts[line] == 3 or broken & ~(2 if counts[line] == 2 else 16):
                return False
            at, line, broken = at + 1, line + 1, 0
        elif text[at] == 32 or text[at] == 9:
            at += 1
        else:
            at, value, is_integer = _decimal(text, at)
            if counts[line] == 5 or value != value or not (text[at] == 32 or text[at] == 9 or text[at] == 10):
                return False
            values[line, counts[line]], broken = value, broken | (not is_integer) << counts[line]
            counts[line] += 1
    return True
