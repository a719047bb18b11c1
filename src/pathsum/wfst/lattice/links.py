"""A lattice's links as the search left them. They become a raw lattice when they are first read."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from pathsum.kernels.wfst import layout
from pathsum.wfst.boosts import Boost
from pathsum.wfst.fst import Array, weights_of
from pathsum.wfst.graph import Graph
from pathsum.wfst.labels import WordTable
from pathsum.wfst.lattice.raw import ROUNDING, RawLattice, Scales
from pathsum.wfst.lattice.silence import nodes_of


class DetachedLinks(NamedTuple):
    """What `ForwardLinks` offers to a lattice, without the graph."""

    raw: RawLattice
    word_table: WordTable
    scales: Scales
    beam: float


@dataclasses.dataclass
class ForwardLinks:
    graph: Graph
    host_links: tuple[Array, ...]
    scales: Scales
    beam: float
    reached_final: bool
    skipped_score: float
    boost: Boost | None

    def __reduce__(self) -> tuple[Any, ...]:
        word_table = self.word_table.only(np.unique(self.raw.words).tolist())
        return DetachedLinks, (self.raw, word_table, self.scales, self.beam)

    @property
    def word_table(self) -> WordTable:
        return self.graph.word_table

    @functools.cached_property
    def raw(self) -> RawLattice:
        """Pruned exactly: the device kept a little more than the beam, and gave up old links before the end."""
        links = np.concatenate([np.empty((layout.LINK_COLUMNS, 0), np.int32), *self.host_links], 1)
        groups, fst = links[layout.GROUP].astype(np.int64), self.graph.fst
        is_end = groups == groups.max(initial=-2)
        arcs = fst.arcs[np.where(is_end, -1, links[layout.ARC])]
        weights, scores = weights_of(arcs).astype(np.float64), links[layout.SCORE].view(np.float32).astype(np.float64)
        weights[is_end] = fst.finals[links[layout.ARC, is_end]] if self.reached_final else 0
        scores[is_end] = self.skipped_score
        sources, targets = nodes_of(links)
        labels, words = arcs[:, layout.ILABEL], arcs[:, layout.OLABEL]
        bonuses = self.boost.of_words(words) if self.boost else np.zeros(len(words))
        whole = RawLattice(groups, sources, targets, labels, words, weights, scores, bonuses).part(slice(None))
        if not len(groups):
            return whole
        totals = whole.totals(self.scales)
        before, after = whole.distances(totals, 0, backward=False), whole.distances(totals, -1, backward=True)
        through = before[whole.sources] + totals + after[whole.targets]
        return whole.part(
            (through <= after[0] * (1 + math.copysign(1e-12, after[0])) + self.beam + ROUNDING) & (through < np.inf)
        )
