"""From a table back to its n-grams. The kernels trust nothing in a table; what leaves it here is checked."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pathsum.kernels.ngram import layout
from pathsum.text.arpa import BATCH, Listing, Ngrams

Array = NDArray[Any]

_DAMAGED = "the language model is damaged: its table is not a back-off automaton"
_MAX_WEIGHT = 1e7


def _check_range(ids: Array, count: int) -> None:
    if ids.min() < 0 or ids.max() >= count:
        raise ValueError(_DAMAGED)


def _split(table: Array, entries: Array) -> tuple[Array, Array]:
    weights, states = layout.split_entries(entries)
    _check_range(states, table[layout.NUM_STATES])
    if not np.abs(weights).max() < _MAX_WEIGHT:
        raise ValueError(_DAMAGED)
    return weights, states


def arcs(table: Array) -> tuple[Array, Array, Array, Array]:
    """Their states, words, weights and next states, sorted by state and then by word."""
    slots, unigrams, _ = layout.parts(table)
    used = np.flatnonzero(slots[:, 0])
    used = used[np.argsort(slots[used, 0])]
    keys = np.concatenate([np.arange(len(unigrams)), slots[used, 0]])
    states, words = keys >> 32, keys & 0xFFFFFFFF
    _check_range(states, table[layout.NUM_STATES])
    _check_range(words, len(unigrams))
    if not states[len(unigrams) :].all():
        raise ValueError(_DAMAGED)
    return states, words, *_split(table, np.concatenate([unigrams, slots[used, 1]]))


def backoffs(table: Array) -> tuple[Array, Array]:
    """Each state's back-off weight, and the state that it backs off to."""
    weights, shorter = _split(table, layout.parts(table)[2])
    reached = shorter
    for _ in range(table[layout.ORDER] - 2):
        reached = shorter[reached]
    if shorter[0] or reached.any():
        raise ValueError(_DAMAGED)
    return weights, shorter


def listing(table: Array, spellings: bytes) -> Listing:
    """An n-gram's own state is the one that it reaches before any shorter n-gram does."""
    states, words, log_probs, next_states = arcs(table)
    weights = backoffs(table)[0]
    lengths, arc_into, orders = np.full(len(weights), -1, np.int8), np.zeros(len(weights), np.int64), []
    lengths[0] = 0
    for order in range(1, table[layout.ORDER] + 1):
        orders.append(found := np.flatnonzero(lengths[states] == order - 1))
        found = found[lengths[next_states[found]] < 0]
        lengths[next_states[found]], arc_into[next_states[found]] = order, found

    def batches() -> Iterator[Ngrams]:
        for order, found in enumerate(orders, 1):
            for batch in np.split(found, range(BATCH, len(found), BATCH)):
                path = [batch]
                while len(path) < order:
                    path.insert(0, arc_into[states[path[0]]])
                own_weights = weights[next_states[batch]] * (lengths[next_states[batch]] == order)
                yield Ngrams(words[np.stack(path, 1)].astype(np.int32), log_probs[batch], own_weights)

    return Listing(spellings, list(map(len, orders)), batches())
