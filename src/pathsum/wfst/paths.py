"""From best paths to words, their times and the frames' labels, for a whole batch at once."""

import dataclasses
import itertools
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from pathsum import kernels
from pathsum.kernels.wfst.layout import Paths
from pathsum.wfst.fst import Array
from pathsum.wfst.labels import WordTable


@dataclasses.dataclass(frozen=True)
class Sentence:
    """The words of one path."""

    words: tuple[int, ...]
    spellings: tuple[str, ...]
    """Each word's name. An unknown word has the spelling that was decoded, and a graph without names gives ids."""
    spans: tuple[tuple[int, int], ...] | None
    """Each word's first frame, and the frame after its last. None if the graph does not tell them."""
    labels: tuple[int, ...] = dataclasses.field(repr=False)
    """Each frame's input label."""
    cost: float
    """The graph's weights and the word penalties, minus the scaled scores."""
    bonus: float
    """What its boosted words earn. The search minimises `cost` less this."""

    @property
    def text(self) -> str:
        return " ".join(self.spellings)


class PathWords(NamedTuple):
    words: tuple[int, ...]
    spellings: tuple[str, ...]
    spans: tuple[tuple[int, int], ...]
    labels: tuple[int, ...]

    def for_users(self, word_table: WordTable) -> tuple[tuple[int, ...], tuple[str, ...], Any, tuple[int, ...]]:
        """Spans that only run from one output label to the next can compare paths, but are not the words' times."""
        return self if word_table.has_spans else (self.words, self.spellings, None, self.labels)


def _cut(values: Iterable[Any], counts: Array) -> list[tuple[Any, ...]]:
    items = tuple(values)
    return [items[begin:end] for begin, end in itertools.pairwise([0, *np.cumsum(counts).tolist()])]


def _cut_labels(labels: Array, counts: Array) -> list[tuple[int, ...]]:
    """Straight from int32 to tuples: with one for every frame, a list between them would double the time."""
    data, offsets = labels.tobytes(), (4 * (np.cumsum(counts) - counts)).tolist()
    return [struct.unpack_from(f"={count}i", data, at) for count, at in zip(counts.tolist(), offsets, strict=True)]


def read(paths: Paths, frames: Array, word_table: WordTable) -> list[PathWords]:
    """`frames` is where each path ends. An empty path has no words and no labels."""
    alphabet, names, _ = word_table
    frames, counts = frames * (paths.counts > 0), np.empty(len(frames), np.int64)
    labels, spelled = np.empty(frames.sum(), np.int32), np.empty(len(paths.steps), np.int32)
    words = np.empty((4, np.count_nonzero(paths.steps[:, 1])), np.int64)
    scratch = np.empty((5, paths.counts.max(initial=0) + 2), np.int64)
    outputs = labels, words, counts, spelled
    kernels.on_host("wfst.cpu_paths").read_paths(paths, frames, alphabet.tables, outputs, scratch)
    ids, starts, ends = words[:3].tolist()
    spellings = list(map(str if names is None else names.__getitem__, ids))
    if (pieces := alphabet.pieces) is not None:
        edges = np.append(0, words[3])
        for word in np.flatnonzero(np.diff(edges)).tolist():
            text = "".join(pieces[column] for column in spelled[edges[word] : edges[word + 1]].tolist())
            spellings[word] = text or spellings[word]
    spans = zip(starts, ends, strict=True)
    return list(
        map(PathWords, *(_cut(values, counts) for values in (ids, spellings, spans)), _cut_labels(labels, frames))
    )
