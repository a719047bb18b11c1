"""Text as a model's tokens, for a language model over them."""

import itertools
import unicodedata
from collections.abc import Callable, Iterable

from pathsum.text.vocabulary import Vocabulary, is_marker

SPACE_NAME = "<space>"
"""A word cannot be a space, so a separator that is one has this name in a language model."""

Tokenize = Callable[[str, bool], list[int] | None]
"""The tokens of a word without punctuation, given whether a space is before it; None if it cannot be spelled."""


def _is_punctuation(character: str) -> bool:
    return character != "'" and unicodedata.category(character)[0] == "P"


class TokenWriter(dict[bytes, bytes]):
    """Maps a word to its tokens' names. Without `tokenize`, the tokens are characters, in whichever case they have.

    Punctuation is kept where it is a token, and otherwise separates words.

    Attributes:
        left_out: the words that cannot be spelled.
    """

    def __init__(self, vocabulary: Vocabulary, tokenize: Tokenize | None = None) -> None:
        self.left_out: list[str] = []
        self._vocabulary, self._tokenize = vocabulary, tokenize or self._by_character
        self._names = [(name if name.split() == [name] else SPACE_NAME).encode() for name in vocabulary.names]
        self._separator = [] if vocabulary.separator is None else [vocabulary.separator]
        self._starts = {vocabulary.pieces[token]: token for token in vocabulary.word_starts}

    def _by_character(self, word: str, after_space: bool) -> list[int] | None:
        tokens = self._vocabulary.by_character(word) or self._vocabulary.by_character(word.replace("'", ""))
        return tokens and tokens[not after_space and tokens[0] in self._starts.values() :]

    def _mark(self, mark: str, after_space: bool) -> list[int]:
        if after_space and mark in self._starts:
            return [self._starts[mark]]
        bare = [self._starts[""]] if after_space and "" in self._starts else []
        return [*bare, self._vocabulary.ordinary[mark]] if mark in self._vocabulary.ordinary else []

    def _spell(self, word: str) -> list[int] | None:
        tokens, after_space = list[int](), True
        for is_punctuation, run in itertools.groupby(word.replace("’", "'"), _is_punctuation):
            for part in run if is_punctuation else filter(None, ["".join(run).strip("'")]):
                found = (self._mark if is_punctuation else self._tokenize)(part, after_space)
                if found is None:
                    return None
                if found and tokens and after_space and not is_punctuation:
                    tokens += self._separator
                tokens += found
                after_space = not found
        return tokens

    def __missing__(self, word: bytes) -> bytes:
        text = word.decode()
        spellings = [[] if is_marker(part) else self._spell(part) for part in text.split()]
        if None in spellings:
            self.left_out.append(text)
        self[word] = self._join([b" ".join(self._names[token] for token in tokens or ()) for tokens in spellings])
        return self[word]

    def _join(self, words: Iterable[bytes]) -> bytes:
        return (b" %b " % self._names[self._separator[0]] if self._separator else b" ").join(filter(None, words))

    def rewrite(self, lines: bytes) -> bytes:
        """Each line as its tokens, with the separator between words."""
        return b"".join(self._join(map(self.__getitem__, line.split())) + b"\n" for line in lines.splitlines())
