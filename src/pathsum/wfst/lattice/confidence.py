"""Posteriors of the words on a lattice's best path.

A lattice has many paths for one text: through back-off arcs or past them, and with other times. So a text counts once,
at its best path's cost. A long utterance has far too many texts to list, so a few words are judged at a time, among the
texts that differ from the best only near them.
"""

import math

import numpy as np

from pathsum.wfst import paths
from pathsum.wfst.labels import WordTable
from pathsum.wfst.lattice.raw import RawLattice, Scales

WORDS_AT_A_TIME, WORDS_BEFORE, WORDS_AFTER = 3, 3, 4
"""A trigram model remembers a rival for two more words, so the window reaches further after them."""
TEXTS = 100


def _has_word(path: paths.PathWords, spelling: str, start: int, end: int) -> bool:
    return any(
        other == spelling and (max(start, first) < min(end, last) or (start, end) == (first, last))
        for other, (first, last) in zip(path.spellings, path.spans, strict=True)
    )


def word_posteriors(raw: RawLattice, word_table: WordTable, scales: Scales) -> tuple[float, ...]:
    if not raw.nodes:
        return ()
    totals, frames = raw.totals(scales), int(raw.groups[-1] >> 1)
    best_links, count = raw.best(word_table, totals, (0, raw.nodes - 1), 1, math.inf)
    (best,) = paths.read(raw.paths(best_links, count), np.array([frames]), word_table)
    # The link of the best path that reads each word's first frame.
    openers = np.searchsorted(raw.groups[best_links], [2 * start for start, _ in best.spans])
    found = []
    for word in range(0, len(best.words), WORDS_AT_A_TIME):
        before, after = word - WORDS_BEFORE, word + WORDS_AT_A_TIME + WORDS_AFTER
        first, last = openers[before] if before > 0 else 0, openers[after] if after < len(openers) else len(best_links)
        if last <= first:  # These words take no frames.
            first, last = 0, len(best_links)
        begin = np.searchsorted(raw.groups, raw.groups[best_links[first]])
        end = np.searchsorted(raw.groups, raw.groups[best_links[last]]) if last < len(best_links) else len(totals)
        window = raw.part(slice(begin, end))
        ends = int(window.sources[best_links[first] - begin]), int(window.targets[best_links[last - 1] - begin])
        links, counts = window.best(word_table, totals[begin:end], ends, TEXTS, math.inf)
        origin = max(int(window.groups[0] >> 1), 0)
        length = (int(raw.groups[best_links[last]] >> 1) if last < len(best_links) else frames) - origin
        rivals = window.paths(links, counts, origin)
        path_words = paths.read(rivals, np.full(len(counts), length), word_table)
        costs = np.bincount(rivals.path_ids(), totals[begin:end][links])
        posteriors = np.exp(costs.min() - costs)
        own = slice(word, word + WORDS_AT_A_TIME)
        for spelling, (start, stop) in zip(best.spellings[own], best.spans[own], strict=True):
            agrees = [_has_word(path, spelling, start - origin, stop - origin) for path in path_words]
            found.append(float(posteriors[agrees].sum() / posteriors.sum()))
    return tuple(found)
