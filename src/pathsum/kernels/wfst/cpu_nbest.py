"""Shortest distances and n-best paths in a lattice that has come to the host.

Links are in the order of their groups. An odd group holds one frame's epsilons, which may lead to each other in any
order, so it is gone through until nothing changes.
"""

import numpy as np

from pathsum.kernels.common.cpu.launch import Array, kernel, step

GAIN = 1e-9
"""A smaller improvement is rounding, and the earlier path stays."""


@step
def _group_end(groups: Array, begin: int) -> int:
    end = begin
    while end < len(groups) and groups[end] == groups[begin]:
        end += 1
    return end


@kernel
def distances(groups: Array, sources: Array, targets: Array, weights: Array, costs: Array) -> bool:
    """Lower each node's cost to that of the best path to it. Returns False if a cycle is negative."""
    begin = passes = 0
    while begin < len(groups):
        end, has_changed = _group_end(groups, begin), False
        for link in range(begin, end):
            if costs[sources[link]] + weights[link] < costs[targets[link]] - GAIN:
                costs[targets[link]], has_changed = costs[sources[link]] + weights[link], True
        if passes > end - begin:
            return False
        begin, passes = (begin, passes + 1) if has_changed and groups[begin] & 1 else (end, 0)
    return True


@kernel
def distinct_paths(
    lattice: tuple[Array, ...], hashing: Array, ceilings: Array, ends: tuple[int, int], n: int
) -> tuple[Array, Array]:
    """The n best paths with distinct texts, which cost no more than `ceilings` at any node. No cycle is negative.

    Each node keeps its n best distinct beginnings in order, and a link takes a text's hash h to h × factor + addend.
    Returns the paths' links, each path backward, and how many each has.
    """
    (groups, sources, targets, weights), (start, finish) = lattice, ends
    factors, addends = hashing[0], hashing[1]
    # A node gets its list when it is first reached, and gives it back once the frame after it is done.
    nothing = np.empty(0, np.int64)
    lists, sizes = [nothing] * len(ceilings), np.zeros(len(ceilings), np.int64)
    costs, hashes, parents, links = [0.0], [np.int64(0)], [-1], [-1]
    lists[start], sizes[start] = np.zeros(n, np.int64), 1
    begin = 0
    while begin < len(groups):
        end, has_changed = _group_end(groups, begin), False
        for link in range(begin, end):
            source, target = sources[link], targets[link]
            if sizes[source] and not sizes[target]:
                lists[target] = np.empty(n, np.int64)
            own, theirs = lists[target], lists[source]
            for place in range(sizes[source]):
                entry, size = theirs[place], sizes[target]
                cost, text = costs[entry] + weights[link], hashes[entry] * factors[link] + addends[link]
                if cost > ceilings[target] or (size == n and cost >= costs[own[n - 1]] - GAIN):
                    break
                at = 0
                while at < size and hashes[own[at]] != text:
                    at += 1
                if at < size and cost >= costs[own[at]] - GAIN:
                    continue
                sizes[target], at = max(size, min(at + 1, n)), min(at, n - 1)
                while at > 0 and cost < costs[own[at - 1]] - GAIN:
                    own[at], at = own[at - 1], at - 1
                own[at], has_changed = len(costs), True
                costs.append(cost)
                hashes.append(text)
                parents.append(entry)
                links.append(link)
        if not groups[begin] & 1:
            for link in range(begin, end):
                lists[sources[link]] = nothing
        begin = begin if has_changed and groups[begin] & 1 else end
    found, counts = [0][:0], np.zeros(sizes[finish], np.int64)
    for place in range(sizes[finish]):
        entry = lists[finish][place]
        while parents[entry] >= 0:
            found.append(links[entry])
            entry, counts[place] = parents[entry], counts[place] + 1
    return np.array(found), counts
