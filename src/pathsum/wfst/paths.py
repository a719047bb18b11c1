"""From best paths to words, their times and the frames' labels, for a whole batch at once."""

import dataclasses
import itertools
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from pathsum.wfst.alphabet import BEGINS_WORD, ENDS_WORD, SILENT, SPELLS, Alphabet
from pathsum.wfst.arcs import Array


class Paths(NamedTuple):
    """Several paths, joined."""

    steps: Array
    """Rows of label, word and first frame. A step that reads a score lasts until the next such step."""
    counts: Array

    def owners(self) -> Array:
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def times(self, frames: Array) -> tuple[Array, Array]:
        """Each step's first frame and its length, for paths that end at `frames`."""
        # Skipped frames belong to the blank before them, so an epsilon waits for the next frame that is read.
        offsets = self.owners() << 32
        last = offsets + np.repeat(frames, self.counts)
        starts = np.minimum.accumulate(np.where(self.steps[:, 0] > 0, offsets + self.steps[:, 2], last)[::-1])[::-1]
        return starts - offsets, np.minimum(np.append(starts[1:], last[-1:]), last) - starts


@dataclasses.dataclass(frozen=True)
class Sentence:
    """The words of one path."""

    words: tuple[int, ...]
    spellings: tuple[str, ...]
    """Each word's name. An unknown word has the spelling that was heard, and a graph without names gives ids."""
    spans: tuple[tuple[int, int], ...]
    """Each word's first frame, and the frame after its last."""
    labels: tuple[int, ...] = dataclasses.field(repr=False)
    """Each frame's input label."""
    cost: float
    """The graph's weights and the word penalties, minus the scaled scores."""
    bonus: float
    """What its boosted words earn. The search minimises `cost` less this."""

    @property
    def text(self) -> str:
        return " ".join(self.spellings)


class Reading(NamedTuple):
    words: tuple[int, ...]
    spellings: tuple[str, ...]
    spans: tuple[tuple[int, int], ...]
    labels: tuple[int, ...]


class _Tokens(NamedTuple):
    """The steps that are part of some word: their places, frames, and segments between word boundaries."""

    places: Array
    starts: Array
    ends: Array
    segments: Array
    opens_segment: Array
    spelled: Array
    """The column that a step adds to an unknown word, or −1."""


def _tokens(alphabet: Alphabet, labels: Array, starts: Array, lengths: Array, owners: Array) -> _Tokens:
    roles, columns = alphabet.roles.take(labels), alphabet.columns.take(labels)
    places = np.flatnonzero(roles & SILENT == 0)
    separators = np.cumsum(roles & ENDS_WORD != 0)[places]
    roles, columns, starts, owners = roles[places], columns[places], starts[places], owners[places]
    ends = starts + lengths[places]
    opens = np.ones(len(places), bool)
    opens[1:] = (owners[1:] != owners[:-1]) | (separators[1:] != separators[:-1])
    is_new = opens.copy()
    is_new[1:] |= (columns[1:] != columns[:-1]) | (starts[1:] != ends[:-1])
    opens |= is_new & (roles & BEGINS_WORD != 0)
    spelled = np.where(is_new & (roles & SPELLS != 0), columns, -1)
    return _Tokens(places, starts, ends, np.cumsum(opens) - 1, opens, spelled)


def _own_tokens(tokens: _Tokens, at: Array, owners: Array, paths: int) -> tuple[Array, Array]:
    """For the words at some steps, each one's first token and the token after its last.

    A determinised graph puts a word's label anywhere inside it. So where a path has as many segments as words, they
    pair up in order. Otherwise a word takes the segment that its label is in, and words that share one part it at
    their labels.
    """
    openers = np.flatnonzero(tokens.opens_segment)
    segment_counts = np.bincount(owners[tokens.places[openers]], minlength=paths)
    word_counts = np.bincount(owners[at], minlength=paths)
    path = owners[at]
    first_segment = (np.cumsum(segment_counts) - segment_counts)[path]
    in_order = first_segment + np.arange(len(at)) - (np.cumsum(word_counts) - word_counts)[path]
    by_place = np.searchsorted(tokens.places[openers], at, "right") - 1
    segment = np.where((segment_counts == word_counts)[path], in_order, np.maximum(by_place, first_segment))
    edges = np.append(openers, [len(tokens.places)] * 2)
    firsts = edges[segment]
    lasts = np.where(segment_counts[path] > 0, edges[segment + 1], firsts)
    shares = np.flatnonzero((segment[1:] == segment[:-1]) & (path[1:] == path[:-1]))
    firsts[shares + 1] = lasts[shares] = np.searchsorted(tokens.places, at[shares + 1]).clip(None, lasts[shares])
    return firsts, lasts


def _cut(values: Iterable[Any], counts: Array) -> list[tuple[Any, ...]]:
    items = tuple(values)
    return [items[begin:end] for begin, end in itertools.pairwise([0, *np.cumsum(counts).tolist()])]


def _cut_labels(labels: Array, counts: Array) -> list[tuple[int, ...]]:
    """Straight from int32 to tuples: with one for every frame, a list between them would double the time."""
    data, offsets = labels.tobytes(), (4 * (np.cumsum(counts) - counts)).tolist()
    return [struct.unpack_from(f"={count}i", data, at) for count, at in zip(counts.tolist(), offsets, strict=True)]


def read(paths: Paths, frames: Array, alphabet: Alphabet, names: dict[int, str] | None) -> list[Reading]:
    """`frames` is where each path ends. An empty path has no words and no labels."""
    labels, words = paths.steps[:, 0].astype(np.int64), paths.steps[:, 1]
    counts, count = paths.counts, len(paths.counts)
    owners = paths.owners()
    starts, lengths = paths.times(frames)
    tokens, at = _tokens(alphabet, labels, starts, lengths, owners), np.flatnonzero(words != 0)
    firsts, lasts = _own_tokens(tokens, at, owners, count)
    # A word without a token sits where its label is, or where the word that took its tokens ends.
    spans = np.stack([starts[at], starts[at]])
    has_tokens = firsts < lasts
    spans[0, has_tokens], spans[1, has_tokens] = tokens.starts[firsts[has_tokens]], tokens.ends[lasts[has_tokens] - 1]
    ids = words[at].tolist()
    spellings: list[str] = list(map(str if names is None else names.__getitem__, ids))
    if alphabet.pieces is not None:
        spelling = np.flatnonzero(has_tokens)
        for word in spelling[tokens.spelled[firsts[spelling]] >= 0].tolist():
            columns = tokens.spelled[firsts[word] : lasts[word]].tolist()
            spellings[word] = "".join(alphabet.pieces[c] for c in columns if c >= 0) or spellings[word]
    word_counts = np.bincount(owners[at], minlength=count)
    return list(
        map(
            Reading,
            _cut(ids, word_counts),
            _cut(spellings, word_counts),
            _cut(zip(*spans.tolist(), strict=True), word_counts),
            _cut_labels(np.repeat(alphabet.labels.take(labels), lengths), np.where(counts > 0, frames, 0)),
        )
    )
