"""An acceptor as arrays on the host, and the removal of its epsilons."""

from typing import NamedTuple

import numpy as np

from pathsum._core.indexing import Array, ranges

EPSILON = -1
MAX_STATES = 2**24
MAX_ARCS = 2**27
MAX_LABELS = 2**30


class Arcs(NamedTuple):
    """Weights are log-probabilities. A label may be EPSILON."""

    sources: Array
    destinations: Array
    labels: Array
    weights: Array
    finals: Array
    aux_labels: Array | None = None


def check_size(states: int, arcs: int, what: str = "the graph has") -> None:
    if states > MAX_STATES or arcs > MAX_ARCS:
        raise ValueError(
            f"{what} {states:,} states and {arcs:,} arcs, but an Fsa may have {MAX_STATES:,} and {MAX_ARCS:,}"
        )


class ArcsBySource:
    """Some of a graph's arcs, for finding those that leave given states."""

    def __init__(self, sources: Array, chosen: Array, states: int) -> None:
        self.order, self.states = chosen[np.argsort(sources[chosen], kind="stable")], states
        self.offsets = np.searchsorted(sources[self.order], np.arange(states + 1))

    def leaving(self, states: Array, what: str) -> tuple[Array, Array]:
        """Pairs of a place in `states`, and an arc from that state. `what` begins the error if there are too many."""
        counts = self.offsets[states + 1] - self.offsets[states]
        check_size(self.states, int(counts.sum()), what)
        return np.repeat(np.arange(len(states)), counts), self.order[ranges(self.offsets[states], counts)]


def _merged(pairs: Array, weights: Array) -> tuple[Array, Array]:
    distinct, place = np.unique(pairs, return_inverse=True)
    sums = np.full(len(distinct), -np.inf)
    np.logaddexp.at(sums, place, weights)
    return distinct, sums


def _closure(arcs: Arcs, epsilons: Array) -> tuple[Array, Array, Array]:
    """Each pair of states that epsilons join, and the log-sum of those paths."""
    states, what = len(arcs.finals), "without its epsilons the graph would have"
    by_source, found, size = ArcsBySource(arcs.sources, epsilons, states), [], 0
    pairs, weights = arcs.sources[epsilons] * np.int64(states) + arcs.destinations[epsilons], arcs.weights[epsilons]
    while len(pairs):
        found.append(_merged(pairs, weights))
        (origins, ends), weights = np.divmod(found[-1][0], states), found[-1][1]
        check_size(states, size := size + len(ends), what)
        for state in origins[origins == ends]:
            raise ValueError(f"state {state} is on a cycle of epsilon arcs, which an Fsa cannot sum over")
        owner, arc = by_source.leaving(ends, what)
        pairs, weights = origins[owner] * states + arcs.destinations[arc], weights[owner] + arcs.weights[arc]
    pairs, weights = _merged(*map(np.concatenate, zip(*found, strict=True)))
    return pairs // states, pairs % states, weights


def remove_epsilons(arcs: Arcs) -> Arcs:
    """Each state takes on the arcs and final weights of those that its epsilons reach. States keep their numbers."""
    is_epsilon, states = arcs.labels == EPSILON, len(arcs.finals)
    if not is_epsilon.any():
        return arcs
    (origins, ends, weights), kept = _closure(arcs, np.flatnonzero(is_epsilon)), np.flatnonzero(~is_epsilon)
    owner, copied = ArcsBySource(arcs.sources, kept, states).leaving(ends, "without its epsilons the graph would have")
    arc, finals = np.concatenate([kept, copied]), arcs.finals.astype(np.float64)
    np.logaddexp.at(finals, origins, weights + arcs.finals[ends])
    return Arcs(
        np.concatenate([arcs.sources[kept], origins[owner]]), arcs.destinations[arc], arcs.labels[arc],
        arcs.weights[arc] + np.concatenate([np.zeros(len(kept)), weights[owner]]), finals,
        None if arcs.aux_labels is None else arcs.aux_labels[arc],
    )  # fmt: skip


def starting_at(arcs: Arcs, start: int) -> Arcs:
    """Without epsilons or the states that nothing else entered, and with `start` first. The others keep their order."""
    is_kept = np.ones(len(arcs.finals), bool)
    is_kept[arcs.destinations[arcs.labels == EPSILON]] = False
    arcs = remove_epsilons(arcs)
    is_kept[arcs.destinations], is_kept[start] = True, False
    order, number = np.concatenate([[start], np.flatnonzero(is_kept)]), np.full(len(is_kept), -1)
    number[order] = np.arange(len(order))
    kept = number[arcs.sources] >= 0
    return Arcs(
        number[arcs.sources[kept]], number[arcs.destinations[kept]], arcs.labels[kept], arcs.weights[kept],
        arcs.finals[order], None if arcs.aux_labels is None else arcs.aux_labels[kept],
    )  # fmt: skip
