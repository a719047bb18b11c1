"""What it takes to read a path as text."""

from collections.abc import Iterable
from typing import NamedTuple

from pathsum.wfst.alphabet import Alphabet


class WordTable(NamedTuple):
    """Results hold this rather than their graph, so that a pickle or a copy of one stays small."""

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
