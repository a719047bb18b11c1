"""Shortest paths through a graph and some frames, in float64, one dictionary a frame."""

import math
from typing import NamedTuple


class Fst(NamedTuple):
    arcs: list[tuple[int, int, int, int, float]]
    """Source, destination, label, word, weight."""
    finals: dict[int, float]
    start: int = 0


def _relax(costs, key, cost):
    if improves := cost < costs.get(key, math.inf) - 1e-6:
        costs[key] = cost
    return improves


def shortest(fst, scores, scale=1.0, penalty=0.0, beam=math.inf, labels=None, words=None):
    """The lowest cost and whether it ends in a final state; only by these `labels` and `words`, if given."""

    def follow(costs, reading):
        for (state, said), cost in list(costs.items()):
            for source, destination, label, word, weight in fst.arcs:
                is_allowed = words is None or not word or tuple(words[said : said + 1]) == (word,)
                if source == state and (label > 0) == reading and is_allowed:
                    after = said + (words is not None and word > 0)
                    yield (destination, after), label, cost + weight + penalty * (word > 0)

    def close(costs, limit):
        while sum(_relax(costs, key, cost) for key, _, cost in follow(costs, False) if cost <= limit):
            pass
        best = min(costs.values(), default=0)
        return {key: cost for key, cost in costs.items() if cost <= best + beam}

    costs = close({(fst.start, 0): 0.0}, math.inf)
    for frame, row in enumerate(scores):
        after = {}
        for key, label, cost in follow(costs, True):
            if labels is None or labels[frame] == label:
                _relax(after, key, cost - scale * row[label - 1])
        limit = min(after.values(), default=0) + beam
        costs = close({key: cost for key, cost in after.items() if cost <= limit}, limit)
    ends = [(state, cost) for (state, said), cost in costs.items() if words is None or said == len(words)]
    final = min((cost + fst.finals.get(state, math.inf) for state, cost in ends), default=math.inf)
    return (final, True) if final < math.inf else (min((cost for _, cost in ends), default=math.inf), False)


def all_paths(fst, scores, beam, scale=1.0, bonuses=None):
    """Every path within the beam of the best, as labels, words, graph cost and acoustic cost. No epsilon may cycle."""
    ends = []

    def walk(state, labels, words, weight, acoustic):
        if len(labels) == len(scores):
            ends.append((state, labels, words, weight, acoustic))
        for source, destination, label, word, cost in fst.arcs:
            if source == state and (label == 0 or len(labels) < len(scores)):
                read = -scale * scores[len(labels)][label - 1] if label else 0
                walk(
                    destination,
                    labels + (label,) * (label > 0),
                    words + (word,) * (word > 0),
                    weight + cost,
                    acoustic + read,
                )

    walk(fst.start, (), (), 0.0, 0.0)
    finals = fst.finals if any(end[0] in fst.finals for end in ends) else {end[0]: 0 for end in ends}
    paths = [
        (labels, words, weight + finals[state], acoustic)
        for state, labels, words, weight, acoustic in ends
        if state in finals
    ]
    totals = [
        weight + acoustic - sum((bonuses or {}).get(word, 0) for word in words) for _, words, weight, acoustic in paths
    ]
    best = min(totals, default=0)
    return [path for total, path in sorted(zip(totals, paths, strict=True)) if total <= best + beam]
