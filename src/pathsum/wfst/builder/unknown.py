"""The part of a graph that spells a word which the language model lacks."""

import numpy as np

from pathsum.kernels.wfst.layout import ILABEL, NEXTSTATE, OLABEL
from pathsum.text.vocabulary import Vocabulary
from pathsum.wfst.builder.lexicon import FIRST_OF_UNKNOWN, UNKNOWN, Spelling, label_of, unknown_label
from pathsum.wfst.fst import Array, Fst, pack_arcs, weights_of

MAX_FOR_PAIRS = 128
"""With up to so many tokens, each one's cost depends on the one before. With more, that would take too many arcs."""
_PRIOR_COUNT = 0.5


def _costs(counts: Array) -> Array:
    smoothed = counts + _PRIOR_COUNT
    costs: Array = np.log(smoothed.sum(-1, keepdims=True) / smoothed)
    return costs


def with_spelling(graph: Fst, vocabulary: Vocabulary, spellings: list[Spelling]) -> Fst:
    """Replace each arc that stands for an unknown word by a loop over tokens, weighed as the known words use them."""
    size, usable = len(vocabulary.names), np.array(list(vocabulary.ordinary.values()))
    firsts = np.array(vocabulary.word_starts or usable)
    laters = np.setdiff1d(usable, vocabulary.word_starts)
    contexts = np.zeros(size, np.int64)
    if len(usable) <= MAX_FOR_PAIRS:
        contexts[usable] = np.arange(len(usable))
    count = contexts.max() + 1
    # Column `size` is a word's end.
    joined = np.array([column for spelling in spellings for column in (*spelling, size)])
    counts = np.zeros((count, size + 1))
    inside = np.flatnonzero(joined < size)
    np.add.at(counts, (contexts[joined[inside]], joined[inside + 1]), 1)
    first_costs = _costs(np.bincount([spelling[0] for spelling in spellings], minlength=size)[firsts])
    later_costs = _costs(counts[:, np.append(laters, size)])

    is_entry = graph.arcs[:, ILABEL] == unknown_label(vocabulary)
    sources, arcs, states = [graph.sources[~is_entry]], [graph.arcs[~is_entry]], len(graph.finals)
    entries = graph.arcs[is_entry]
    for source, entry, weight in zip(graph.sources[is_entry], entries, weights_of(entries), strict=True):
        labels = label_of(vocabulary, 0, FIRST_OF_UNKNOWN) + firsts
        sources += [np.full(len(firsts), source), np.repeat(states + np.arange(count), len(laters) + 1)]
        arcs.append(pack_arcs(labels, entry[OLABEL], weight + first_costs, states + contexts[firsts]))
        labels = np.tile(np.append(label_of(vocabulary, 0, UNKNOWN) + laters, 0), count)
        destinations = np.tile(np.append(states + contexts[laters], entry[NEXTSTATE]), count)
        arcs.append(pack_arcs(labels, 0 * labels, later_costs.reshape(-1), destinations))
        states += int(count)
    finals = np.append(graph.finals, np.full(states - len(graph.finals), np.inf))
    return Fst(np.concatenate(sources), np.concatenate(arcs), finals, graph.start)
