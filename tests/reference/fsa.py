"""Sums and maxima over an acceptor's paths, in plain float64."""

import math

import torch


def arcs_of(graph):
    return list(zip(graph.sources.tolist(), graph.destinations.tolist(), graph.labels.tolist(), strict=True))


def paths(graph, frames):
    """Every path of so many arcs from state 0, in the order of their arcs, with the state in which it ends."""
    found, arcs = [((), 0)], arcs_of(graph)
    for _ in range(frames):
        found = [((*path, i), to) for path, state in found for i, (at, to, _) in enumerate(arcs) if at == state]
    return found


def path_scores(scores, graph):
    """The complete paths over T×V scores, and their scores."""
    labels, weights, finals, scores = (
        graph.labels.tolist(),
        graph.weights.tolist(),
        graph.finals.tolist(),
        scores.tolist(),
    )
    return {
        path: finals[end] + sum(weights[arc] + scores[t][labels[arc]] for t, arc in enumerate(path))
        for path, end in paths(graph, len(scores))
        if finals[end] > -math.inf
    }


def _log_sum_by(terms, owners, count):
    """Its gradient is zero, not NaN, where a sum is empty."""
    top = terms.new_full((count,), -math.inf).scatter_reduce(0, owners, terms.detach(), "amax").nan_to_num(0, 0, 0)
    sums = terms.new_zeros(count).index_add(0, owners, (terms - top[owners]).exp())
    return torch.where(sums == 0, -math.inf, torch.where(sums == 0, 1.0, sums).log() + top)


def total(scores, graph):
    """Of T×V scores. It is differentiable in them and in the graph's weights."""
    sources, destinations, labels = graph.sources.cpu(), graph.destinations.cpu(), graph.labels.cpu()
    alpha, weights = torch.full((graph.num_states,), -math.inf, dtype=torch.float64), graph.weights.double().cpu()
    alpha[0] = 0
    for frame in scores.double().cpu():
        alpha = _log_sum_by(alpha[sources] + weights + frame[labels], destinations, graph.num_states)
    ends = alpha + graph.finals.double().cpu()
    return (
        _log_sum_by(ends, torch.zeros(len(ends), dtype=torch.long), 1)[0]
        + 0 * weights[:0].sum()
        + scores[:0].sum().cpu()
    )


def totals(scores, lengths, graphs):
    graphs = graphs if hasattr(graphs, "__len__") else [graphs] * len(scores)
    return torch.stack([total(x[:n], graph) for x, n, graph in zip(scores, lengths, graphs, strict=True)])


def best(scores, graph):
    """The best score and its arcs. Ties go to the lower arc at the earlier frame."""
    arcs, weights, rest = arcs_of(graph), graph.weights.tolist(), [(weight, []) for weight in graph.finals.tolist()]
    for frame in scores.tolist()[::-1]:
        found = [(-math.inf, [])] * len(rest)
        for i, (at, to, label) in enumerate(arcs):
            if (score := frame[label] + weights[i] + rest[to][0]) > found[at][0]:
                found[at] = score, [i, *rest[to][1]]
        rest = found
    return rest[0] if rest[0][0] > -math.inf else (-math.inf, [])
