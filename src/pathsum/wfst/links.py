"""A lattice's links as the search left them. They become a trellis when they are first read."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from pathsum.kernels.wfst import layout as searches
from pathsum.wfst.arcs import Array, weights_of
from pathsum.wfst.boosts import Boost
from pathsum.wfst.graph import Graph
from pathsum.wfst.trellis import ROUNDING, Scales, Trellis
from pathsum.wfst.word_table import WordTable


class Detached(NamedTuple):
    """What `Links` offers to a lattice, without the graph."""

    trellis: Trellis
    vocabulary: WordTable
    scales: Scales
    beam: float


@dataclasses.dataclass
class Links:
    graph: Graph
    taken: tuple[Array, ...]
    reached_final: bool
    skipped_score: float
    boost: Boost | None
    scales: Scales
    beam: float

    def __reduce__(self) -> tuple[Any, ...]:
        vocabulary = self.vocabulary.only(np.unique(self.trellis.words).tolist())
        return Detached, (self.trellis, vocabulary, self.scales, self.beam)

    @property
    def vocabulary(self) -> WordTable:
        return self.graph._vocabulary

    @functools.cached_property
    def trellis(self) -> Trellis:
        """Pruned exactly: the device kept a little more than the beam, and gave up old links before the end."""
        links = np.concatenate([np.empty((searches.LINK_COLUMNS, 0), np.int32), *self.taken], 1)
        groups, layout = links[searches.GROUP].astype(np.int64), self.graph._layout
        is_end = groups == groups.max(initial=-2)
        arcs = layout.arcs[np.where(is_end, -1, links[searches.ARC])]
        weights, scores = weights_of(arcs).astype(np.float64), links[searches.SCORE].view(np.float32).astype(np.float64)
        weights[is_end] = layout.finals[links[searches.ARC, is_end]] if self.reached_final else 0
        scores[is_end] = self.skipped_score
        layers = np.cumsum(np.diff(groups >> 1, prepend=-2) != 0)
        sources = (layers - 1 + (groups & 1)) << 32 | links[searches.SOURCE]
        targets = layers << 32 | links[searches.TARGET]
        labels, words = arcs[:, searches.LABEL], arcs[:, searches.WORD]
        bonuses = self.boost.on(words) if self.boost else np.zeros(len(words))
        whole = Trellis(groups, sources, targets, labels, words, weights, scores, bonuses).part(slice(None))
        if not len(groups):
            return whole
        totals = whole.totals(self.scales)
        before, after = whole.distances(totals, 0, backward=False), whole.distances(totals, -1, backward=True)
        through = before[whole.sources] + totals + after[whole.targets]
        return whole.part(
            (through <= after[0] * (1 + math.copysign(1e-12, after[0])) + self.beam + ROUNDING) & (through < np.inf)
        )
