"""A state-level lattice, as Kaldi's raw one: links between numbered nodes, and its best paths."""

import functools
from typing import NamedTuple

import numpy as np

from pathsum import kernels
from pathsum._core.indexing import ranges
from pathsum.kernels.wfst import layout
from pathsum.kernels.wfst.layout import Paths
from pathsum.wfst.fst import Array
from pathsum.wfst.labels import WordTable

ROUNDING = 1e-7
_HASH_BASE = 0x2545F4914F6CDD1D


class Scales(NamedTuple):
    acoustic: float
    graph: float
    word_penalty: float


class RawLattice(NamedTuple):
    """An entry for each link. The first leaves the start, and the last ones carry the final weights to the end."""

    groups: Array
    sources: Array
    targets: Array
    labels: Array
    words: Array
    weights: Array
    scores: Array
    bonuses: Array

    def part(self, chosen: Array | slice) -> "RawLattice":
        """Some links, with their nodes numbered from 0, in the order of their frames."""
        part = RawLattice._make(column[chosen] for column in self)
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
        if not kernels.on_host("wfst.cpu_nbest").distances(*columns, costs):
            raise ValueError("these scales make a cycle of epsilons negative")
        return costs

    def pieces(self, word_table: WordTable) -> tuple[list[tuple[int, str | None]], Array]:
        """The distinct pairs of a link's word and the text that it adds to an unknown one, and each link's pair."""
        alphabet = word_table.alphabet
        columns = np.where(alphabet.roles[self.labels] & layout.SPELLS != 0, alphabet.columns[self.labels] + 1, 0)
        keys, places = np.unique(self.words.astype(np.int64) << 32 | columns, return_inverse=True)
        texts = (None, *(alphabet.pieces or ()))
        return [(key >> 32, texts[key & 0xFFFFFFFF] if alphabet.pieces else None) for key in keys.tolist()], places

    def best(
        self, word_table: WordTable, totals: Array, ends: tuple[int, int], n: int, beam: float
    ) -> tuple[Array, Array]:
        """The n best paths between two nodes that differ in their text: their links, and how many each has."""
        onward = self.distances(totals, ends[1], backward=True)
        ceilings = np.where(onward < np.inf, onward[ends[0]] + beam + ROUNDING - np.nan_to_num(onward), -np.inf)
        pairs, places = self.pieces(word_table)
        steps = [
            _hashed(" " * (word > 0) + (word_table.name(word) if word and text is None else text or ""))
            for word, text in pairs
        ]
        hashing = np.array(steps, np.uint64).view(np.int64).T[:, places].copy()
        links, counts = kernels.on_host("wfst.cpu_nbest").distinct_paths(
            (*self[:3], totals), hashing, ceilings, ends, n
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
