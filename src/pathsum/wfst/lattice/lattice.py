"""The paths that came close to a search's best."""

import dataclasses
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from pathsum._core import checks, writing
from pathsum.wfst import paths
from pathsum.wfst.lattice import confidence, formats, oracle
from pathsum.wfst.lattice.links import DetachedLinks, ForwardLinks
from pathsum.wfst.lattice.raw import Scales
from pathsum.wfst.paths import Sentence

MAX_ALTERNATIVES = 10_000


@dataclasses.dataclass(frozen=True)
class Alternative(Sentence):
    """One text of a lattice, on its best path."""

    graph_cost: float
    """The graph's scaled weights, and the word penalties."""
    acoustic_cost: float
    """Minus the scaled scores. With `graph_cost` it makes `cost`."""


class Lattice:
    """Every path of a search within `lattice_beam` of the best, and the paths that their pieces make.

    It is empty if the search failed. Its methods run on the CPU.
    """

    def __init__(self, links: ForwardLinks | DetachedLinks, scales: Scales) -> None:
        self._links, self._scales = links, scales

    @property
    def num_states(self) -> int:
        return max(self._links.raw.nodes - 2, 0)

    @property
    def num_arcs(self) -> int:
        groups = self._links.raw.groups
        return int(np.count_nonzero((groups > -2) & (groups < groups.max(initial=0))))

    def __repr__(self) -> str:
        return f"Lattice({self.num_states:,} states, {self.num_arcs:,} arcs)"

    def nbest(self, n: int) -> list[Alternative]:
        """The n best distinct texts, in the order of cost minus bonus. There are fewer if the beam holds fewer."""
        if not 0 <= (n := checks.as_int("n", n)) <= MAX_ALTERNATIVES:
            raise ValueError(f"n is {n}, but must be from 0 to {MAX_ALTERNATIVES:,}")
        raw, word_table, scales = self._links.raw, self._links.word_table, self._scales
        if n == 0 or not raw.nodes:
            return []
        # The beam was measured by the search's own scales.
        beam = self._links.beam if scales == self._links.scales else math.inf
        links, counts = raw.best(word_table, raw.totals(scales), (0, raw.nodes - 1), n, beam)
        best, frames = raw.paths(links, counts), np.full(len(counts), raw.groups[-1] >> 1)
        parts = (raw.graph_costs(scales), -scales.acoustic * raw.scores, raw.bonuses)
        sums = [np.bincount(best.path_ids(), part[links]).tolist() for part in parts]
        path_words = paths.read(best, frames, word_table)
        return [
            Alternative(*path.for_users(word_table), weight + acoustic, bonus, weight, acoustic)
            for path, (weight, acoustic, bonus) in zip(path_words, zip(*sums, strict=True), strict=True)
        ]

    def rescore(self, function: Callable[[list[Alternative]], Sequence[float]], n: int = 10) -> list[Alternative]:
        """The n best in a new order. `function` gets them all at once, and returns a new cost for each."""
        alternatives = self.nbest(n)
        costs = [float(cost) for cost in function(list(alternatives))] if alternatives else []
        if len(costs) != len(alternatives) or any(map(math.isnan, costs)):
            raise ValueError(f"function must return {len(alternatives)} costs that are not NaN, but gave {costs[:20]}")
        rescored = [dataclasses.replace(each, cost=cost) for each, cost in zip(alternatives, costs, strict=True)]
        return sorted(rescored, key=lambda each: each.cost - each.bonus)

    def rescaled(
        self,
        *,
        acoustic_scale: float | None = None,
        graph_scale: float | None = None,
        word_penalty: float | None = None,
    ) -> "Lattice":
        """The same paths under other scales. These replace the search's own, whose `graph_scale` is 1."""
        given = {"acoustic_scale": acoustic_scale, "graph_scale": graph_scale, "word_penalty": word_penalty}
        scales = Scales._make(
            old if new is None else checks.as_float(name, new, -math.inf if name == "word_penalty" else 0)
            for old, (name, new) in zip(self._scales, given.items(), strict=True)
        )
        return Lattice(self._links, scales)

    def confidences(self) -> tuple[float, ...]:
        """For each word of `nbest(1)`, the posterior probability that it was said at that time."""
        return confidence.word_posteriors(self._links.raw, self._links.word_table, self._scales)

    def oracle_errors(self, reference: str | Sequence[str]) -> int:
        """The fewest substitutions, insertions and deletions between any path's words and the reference's."""
        words = re.findall(r"[^ \t\r\n]+", reference) if isinstance(reference, str) else list(reference)
        if not all(isinstance(word, str) for word in words):
            raise TypeError("reference must be a text, or a list of its words as strings")
        return oracle.fewest_errors(self._links.raw, self._links.word_table, words)

    def save(self, path: str | os.PathLike[str], key: str | None = None, *, overwrite: bool = False) -> None:
        """Write the file atomically. Its extension tells the format.

        `.fst` is OpenFst's vector file. `.lat` and `.txt` are Kaldi's text archive of one lattice, under `key` or the
        file's stem. `.dot` and `.gv` are a drawing for Graphviz.
        """
        write = formats.writer_for(Path(path))
        key = "_".join(Path(path).stem.split()) if key is None else key
        if not isinstance(key, str) or key.split() != [key]:
            raise ValueError(f"key is {key!r}, but must be a name without white space")
        plain = formats.FrameLattice.of(self._links.raw, self._links.word_table, self._scales)
        with writing.atomic_write(Path(path), overwrite=overwrite) as file:
            write(file, plain, key)
