"""What the labels on a graph's arcs mean."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from pathsum._core import checks
from pathsum._core.indexing import as_indices
from pathsum.kernels.wfst.layout import BEGINS_WORD, ENDS_WORD, SILENT, SPELLS
from pathsum.text.vocabulary import folded
from pathsum.wfst.fst import Array


def _column(name: str, value: int | None) -> int | None:
    if value is not None and not 0 <= (value := checks.as_int(name, value)) < 2**30:
        raise ValueError(f"{name} is {value}, but must be a column of the scores, counted from 0")
    return value


class Alphabet(NamedTuple):
    """Tables indexed by input label. A built graph has a label for each role that a token plays."""

    columns: Array
    roles: Array
    labels: Array
    """The label that users see."""
    blank: int | None
    tokens: tuple[str, ...] | None = None
    """A built graph's tokens, by column."""
    pieces: tuple[str, ...] | None = None
    """What each of them adds to the text of an unknown word."""

    @property
    def tables(self) -> tuple[Array, Array, Array]:
        return self.columns, self.roles, self.labels

    @property
    def has_word_edges(self) -> bool:
        return bool((self.roles & (BEGINS_WORD | ENDS_WORD)).any())

    def columns_of(self, labels: Iterable[int]) -> Array:
        """From the labels that users see."""
        table = np.zeros(self.labels.max() + 1, np.int64)
        table[self.labels] = self.columns
        columns: Array = table[list(labels)]
        return columns

    def spells(self, labels: Array) -> bool:
        return bool((self.roles & SPELLS != 0)[labels].any())

    @staticmethod
    def from_options(
        max_label: int, columns: Any, *, blank: int | None, separator: int | None, word_starts: Iterable[int]
    ) -> "Alphabet":
        """For a graph from elsewhere, by its user's options."""
        labels = np.arange(max_label + 1, dtype=np.int32)
        if columns is None:
            table = labels - 1
        else:
            given = columns.tolist() if hasattr(columns, "tolist") else list(columns)
            if len(given) <= max_label:
                raise ValueError(f"columns has {len(given)} entries, but the graph has the label {max_label}")
            table = as_indices("columns", [0, *given[1 : max_label + 1]], 2**30)
        table[0] = -1
        blank, separator = _column("blank", blank), _column("separator", separator)
        if blank is not None and blank == separator:
            raise ValueError(f"blank and separator are both {blank}")
        roles = BEGINS_WORD * np.isin(table, as_indices("word_starts", list(word_starts))).astype(np.int32)
        roles[table == blank], roles[table == separator], roles[0] = SILENT, SILENT | ENDS_WORD, SILENT
        return Alphabet(table, roles, labels, blank)


class WordTable(NamedTuple):
    """What it takes to read a path as text. Results hold this and not their graph, so that a pickle stays small."""

    alphabet: Alphabet
    words: dict[int, str] | None
    has_spans: bool
    """Whether the frames of a path's words can be told."""

    def name(self, word: int) -> str:
        return str(word) if self.words is None else self.words[word]

    def only(self, words: Iterable[int]) -> "WordTable":
        if self.words is None:
            return self
        return self._replace(words={word: self.words[word] for word in words if word > 0})


class WordIndex:
    """From names to word ids. It is built on first use."""

    def __init__(self, words: dict[int, str] | None) -> None:
        self._words = words or {}

    @functools.cached_property
    def _by_folded_name(self) -> dict[str, list[int]]:
        index: dict[str, list[int]] = {}
        for word, name in self._words.items():
            if 0 < word < 2**31:
                index.setdefault(folded(name), []).append(word)
        return index

    def find(self, name: str) -> list[int]:
        """As written, or else in any letter case."""
        alike = self._by_folded_name.get(folded(name), [])
        return [word for word in alike if self._words[word] == name] or alike
