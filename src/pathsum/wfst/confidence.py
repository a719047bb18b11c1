"""Posteriors of the words on a lattice's best path.

A lattice has many paths for one text: through back-off arcs or past them, and with other times. So a text counts once,
at its best path's cost. A long utterance has far too many texts to list, so a few words are judged at a time, among the
texts that differ from the best only near them.
"""

import math

import numpy as np

from pathsum.wfst import paths
from pathsum.wfst.trellis import Scales, Trellis
from pathsum.wfst.word_table import WordTable

WORDS_AT_A_TIME, WORDS_BEFORE, WORDS_AFTER = 3, 3, 4
"""A trigram model remembers a rival for two more words, so the window reaches further after them."""
TEXTS = 100


def _says(reading: paths.Reading, spelling: str, start: int, end: int) -> bool:
    return any(
        other == spelling and (max(start, first) < min(end, last) or (start, end) == (first, last))
        for other, (first, last) in zip(reading.spellings, reading.spans, strict=True)
    )


def of_best_words(trellis: Trellis, vocabulary: WordTable, scales: Scales) -> tuple[float, ...]:
    if not trellis.nodes:
        return ()
    totals, frames = trellis.totals(scales), int(trellis.groups[-1] >> 1)
    spine, count = trellis.best(vocabulary, totals, (0, trellis.nodes - 1), 1, math.inf)
    (best,) = paths.read(trellis.paths(spine, count), np.array([frames]), vocabulary)
    # The link of the best path that reads each word's first frame.
    openers = np.searchsorted(trellis.groups[spine], [2 * start for start, _ in best.spans])
    found = []
    for word in range(0, len(best.words), WORDS_AT_A_TIME):
        before, after = word - WORDS_BEFORE, word + WORDS_AT_A_TIME + WORDS_AFTER
        first, last = openers[before] if before > 0 else 0, openers[after] if after < len(openers) else len(spine)
        if last <= first:  # These words take no frames.
            first, last = 0, len(spine)
        begin = np.searchsorted(trellis.groups, trellis.groups[spine[first]])
        end = np.searchsorted(trellis.groups, trellis.groups[spine[last]]) if last < len(spine) else len(totals)
        window = trellis.part(slice(begin, end))
        ends = int(window.sources[spine[first] - begin]), int(window.targets[spine[last - 1] - begin])
        links, counts = window.best(vocabulary, totals[begin:end], ends, TEXTS, math.inf)
        origin = max(int(window.groups[0] >> 1), 0)
        length = (int(trellis.groups[spine[last]] >> 1) if last < len(spine) else frames) - origin
        rivals = window.paths(links, counts, origin)
        readings = paths.read(rivals, np.full(len(counts), length), vocabulary)
        costs = np.bincount(rivals.owners(), totals[begin:end][links])
        chances = np.exp(costs.min() - costs)
        own = slice(word, word + WORDS_AT_A_TIME)
        for spelling, (start, stop) in zip(best.spellings[own], best.spans[own], strict=True):
            agrees = [_says(reading, spelling, start - origin, stop - origin) for reading in readings]
            found.append(float(chances[agrees].sum() / chances.sum()))
    return tuple(found)
