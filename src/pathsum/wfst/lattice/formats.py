"""A lattice in the formats of OpenFst, Kaldi and Graphviz."""

import html
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from pathsum._core.indexing import ranges
from pathsum.wfst.fst import Array, Fst, pack_arcs
from pathsum.wfst.io import openfst
from pathsum.wfst.labels import WordTable
from pathsum.wfst.lattice.raw import RawLattice, Scales


class FrameLattice(NamedTuple):
    """A lattice with an arc for every frame, and the labels that users see. An arc to state −1 is a final weight."""

    sources: Array
    targets: Array
    labels: Array
    words: Array
    graph_costs: Array
    """With the word penalties, and less the bonuses."""
    scores: Array
    acoustic_scale: float
    start: int
    word_table: WordTable

    @staticmethod
    def of(raw: RawLattice, word_table: WordTable, scales: Scales) -> "FrameLattice":
        # The first link only enters the start state, and the last node only ends the final weights.
        states, start = raw.nodes - 2, int(raw.targets[0]) - 1 if raw.nodes else -1
        links = RawLattice._make(column[1:] for column in raw)
        frames = np.unique(links.groups >> 1)
        following = frames[np.searchsorted(frames, links.groups >> 1, "right").clip(None, len(frames) - 1)]
        counts = np.where(links.labels > 0, following - (links.groups >> 1), 1)
        # A blank that is followed by skipped frames becomes a chain of arcs.
        link, is_first = np.repeat(np.arange(len(counts)), counts), ranges(0 * counts, counts) == 0
        sources = np.where(is_first, links.sources[link] - 1, states + np.cumsum(~is_first) - 1)
        targets = np.where(links.targets[link] > states, -1, links.targets[link] - 1)
        targets = np.where(np.roll(is_first, -1), targets, np.roll(sources, -1))
        carried = (links.words, links.graph_costs(scales) - links.bonuses, links.scores)
        words, costs, scores = (column[link] * is_first for column in carried)
        labels = word_table.alphabet.labels[links.labels[link]]
        return FrameLattice(sources, targets, labels, words, costs, scores, scales.acoustic, start, word_table)

    def lines(self) -> Iterator[tuple[int, int, int, int, float, float]]:
        """State by state, from the start: that is how the text formats name it."""
        order = np.argsort(np.where(self.sources == self.start, -1, self.sources), kind="stable")
        return zip(*(column[order].tolist() for column in self[:6]), strict=True)


def _openfst(file: BinaryIO, lattice: FrameLattice, _: str) -> None:
    costs, is_arc = lattice.graph_costs - lattice.acoustic_scale * lattice.scores, lattice.targets >= 0
    finals = np.full(lattice.sources.max(initial=-1) + 1, np.inf)
    finals[lattice.sources[~is_arc]] = costs[~is_arc]
    arcs = pack_arcs(lattice.labels, lattice.words, costs, lattice.targets)[is_arc]
    openfst.write(file, Fst(lattice.sources[is_arc], arcs, finals, lattice.start))


def _kaldi(file: BinaryIO, lattice: FrameLattice, key: str) -> None:
    """Its acoustic costs are not scaled, as Kaldi's own are not."""
    file.write(f"{key} \n".encode(errors="backslashreplace"))
    for source, target, label, word, cost, score in lattice.lines():
        arc = f"\t{target}\t{label}\t{word}" if target >= 0 else ""
        file.write(f"{source}{arc}\t{cost + 0:.9g},{0 - score:.9g}\n".encode())
    file.write(b"\n")


def _graphviz(file: BinaryIO, lattice: FrameLattice, _: str) -> None:
    tokens = lattice.word_table.alphabet.tokens
    file.write(b"digraph lattice {\nrankdir=LR\nnode [shape=circle]\n")
    for source, target, label, word, cost, score in lattice.lines():
        weight = f"{cost - lattice.acoustic_scale * score + 0:.3g}"
        if target < 0:
            file.write(f'{source} [shape=doublecircle, label="{source}/{weight}"]\n'.encode())
            continue
        text = "ε" if not label else tokens[label - 1] if tokens and label <= len(tokens) else str(label)
        text += f":{lattice.word_table.name(word)}" if word else ""
        # Graphviz reads both entities and backslashes in a label.
        quoted = html.escape(" ".join(text.split()) or " ").replace("\\", "\\\\")
        file.write(f'{source} -> {target} [label="{quoted}/{weight}"]\n'.encode(errors="backslashreplace"))
    file.write(b"}\n")


WRITERS = {".fst": _openfst, ".lat": _kaldi, ".txt": _kaldi, ".dot": _graphviz, ".gv": _graphviz}


def writer_for(path: Path) -> Callable[[BinaryIO, FrameLattice, str], None]:
    if path.suffix.lower() not in WRITERS:
        raise ValueError(f"{path}: a lattice's file must end in one of {', '.join(WRITERS)}")
    return WRITERS[path.suffix.lower()]
