"""A lattice's links as the search left them, and as a graph with numbered nodes and its best paths."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from pathsum import kernels
from pathsum.kernels import searches
from pathsum.wfst.arcs import Array, ranges, weights_of
from pathsum.wfst.boosts import Boost
from pathsum.wfst.graph import Graph
from pathsum.wfst.paths import Paths

_ROUNDING = 1e-7
_HASH_BASE = 0x2545F4914F6CDD1D


class Scales(NamedTuple):
    acoustic: float
    graph: float
    word_penalty: float


class Trellis(NamedTuple):
    """An entry for each link. The first leaves the start, and the last ones carry the final weights to the end."""

    groups: Array
    sources: Array
    targets: Array
    labels: Array
    words: Array
    weights: Array
    scores: Array
    bonuses: Array

    def part(self, chosen: Array | slice) -> "Trellis":
        """Some links, with their nodes numbered from 0, in the order of their frames."""
        part = Trellis._make(column[chosen] for column in self)
        nodes = np.unique(np.append(part.sources, part.targets), return_inverse=True)[1]
        return part._replace(sources=nodes[: len(part.sources)], targets=nodes[len(part.sources) :])

    @property
    def nodes(self) -> int:
        return int(max(self.sources.max(initial=-1), self.targets.max(initial=-1))) + 1

    def graph_costs(self, scales: Scales) -> Array:
        costs: Array = scales.graph * self.weights + scales.word_penalty * (self.words != 0)
        return costs

    def totals(self, scales: Scales) -> Array:
        """What the search minimises."""
        totals: Array = self.graph_costs(scales) - scales.acoustic * self.scores - self.bonuses
        return totals

    def distances(self, totals: Array, node: int, *, backward: bool) -> Array:
        costs, columns = np.full(self.nodes, np.inf), [self.groups, self.sources, self.targets, totals]
        if backward:
            columns = [column[::-1].copy() for column in (self.groups, self.targets, self.sources, totals)]
        costs[node] = 0
        if not kernels.on_host("lattices").distances(*columns, costs):
            raise ValueError("these scales make a cycle of epsilons negative")
        return costs

    def pieces(self, graph: Graph) -> tuple[list[tuple[int, str | None]], Array]:
        """The distinct pairs of a link's word and the text that it adds to an unknown one, and each link's pair."""
        alphabet = graph._alphabet
        columns = np.where(alphabet.roles[self.labels] & searches.SPELLS != 0, alphabet.columns[self.labels] + 1, 0)
        keys, places = np.unique(self.words.astype(np.int64) << 32 | columns, return_inverse=True)
        texts = (None, *(alphabet.pieces or ()))
        return [(key >> 32, texts[key & 0xFFFFFFFF] if alphabet.pieces else None) for key in keys.tolist()], places

    def best(self, graph: Graph, totals: Array, ends: tuple[int, int], n: int, beam: float) -> tuple[Array, Array]:
        """The n best paths between two nodes that differ in their text: their links, and how many each has."""
        onward = self.distances(totals, ends[1], backward=True)
        ceilings = np.where(onward < np.inf, onward[ends[0]] + beam + _ROUNDING - np.nan_to_num(onward), -np.inf)
        pairs, places = self.pieces(graph)
        steps = [
            _hashed(" " * (word > 0) + (graph._name(word) if word and text is None else text or ""))
            for word, text in pairs
        ]
        factors, addends = np.array(steps, np.uint64).view(np.int64).T[:, places].copy()
        links, counts = kernels.on_host("lattices").distinct_paths(
            *self[:3], totals, factors, addends, ceilings, *ends, n
        )
        return links[::-1][ranges(len(links) - np.cumsum(counts), counts)], counts

    def paths(self, links: Array, counts: Array, first_frame: int = 0) -> Paths:
        steps = [self.labels[links], self.words[links], (self.groups[links] >> 1) - first_frame]
        return Paths(np.stack(steps, 1, dtype=np.int32), counts)


@functools.lru_cache(1 << 16)
def _hashed(text: str) -> tuple[int, int]:
    """What appending a text multiplies a hash by, and adds to it. So a word and its spelled-out twin are one."""
    factor, addend = 1, 0
    for character in text:
        factor, addend = factor * _HASH_BASE % 2**64, (addend * _HASH_BASE + ord(character) + 1) % 2**64
    return factor, addend


@dataclasses.dataclass
class Links:
    graph: Graph
    taken: tuple[Array, ...]
    reached_final: bool
    skipped_score: float
    boost: Boost | None
    scales: Scales
    beam: float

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
            (through <= after[0] * (1 + math.copysign(1e-12, after[0])) + self.beam + _ROUNDING) & (through < np.inf)
        )
