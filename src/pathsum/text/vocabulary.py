"""A CTC model's tokens: which is the blank, which parts words, and what text the others stand for."""

import dataclasses
import functools
import re
import unicodedata
from pathlib import Path

from pathsum.text import symbols

BLANKS = ("<blk>", "<blank>", "<pad>", "[PAD]", "<b>", "<BLANK>", "<ctc_blank>", "_")
SEPARATORS = ("|", "<space>", " ")
MAX_TOKENS = 1 << 20
_STARTS_WORD, _CONTINUES_WORD = ("\u2581", "\u0120"), "##"
"""SentencePiece's and byte-level BPE's marks, and WordPiece's."""


def folded(word: str) -> str:
    """Without its letter case, and with its accents stored in one way."""
    return unicodedata.normalize("NFC", word.casefold())


def is_marker(name: str) -> bool:
    """Such as <unk> or [noise]: never said as it is written."""
    return re.fullmatch(r"<.+>|\[.+\]", name) is not None


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    names: tuple[str, ...]
    """By column. A column without a token has an empty name."""
    blank: int
    separator: int | None

    @staticmethod
    def read(
        path: Path, blank: str | None = None, separator: str | None = None, encoding: str | None = None
    ) -> "Vocabulary":
        return Vocabulary.of(str(path), symbols.read(path, encoding), blank, separator)

    @staticmethod
    def of(path: str, given: dict[int, str], blank: str | None, separator: str | None) -> "Vocabulary":
        """Kaldi's and k2's lists end in symbols such as #0, and some begin with <eps>: those are not columns."""
        table = {key: name for key, name in given.items() if not re.fullmatch(r"#\d+", name)}
        if table.get(0) == "<eps>" != blank and {blank, *BLANKS} & set(table.values()):
            table = {key - 1: name for key, name in table.items() if key}
        if max(table, default=0) >= MAX_TOKENS:
            raise ValueError(f"{path}: has the id {max(table)}, but there may be only {MAX_TOKENS:,} tokens")
        names = tuple(table.get(column, "") for column in range(max(table, default=0) + 1))
        if len(set(table.values())) < len(table):
            twice = next(name for column, name in enumerate(names) if name and names.index(name) != column)
            raise ValueError(f"{path}: lists the token {twice!r} twice")

        def find(given: str | None, usual: tuple[str, ...]) -> int | None:
            if given is not None and given not in names:
                raise ValueError(f"{path}: has no token {given!r}")
            return next((names.index(name) for name in ([given] if given else usual) if name in names), None)

        if (blank_column := find(blank, BLANKS)) is None:
            raise ValueError(f"{path}: has none of the usual blanks ({', '.join(BLANKS)}): name it with --blank")
        if (separator_column := find(separator, SEPARATORS)) == blank_column:
            raise ValueError(f"{path}: {names[blank_column]!r} cannot be both the blank and the separator")
        return Vocabulary(names, blank_column, separator_column)

    @functools.cached_property
    def ordinary(self) -> dict[str, int]:
        """The tokens that words are made of."""
        special = (self.blank, self.separator)
        return {name: c for c, name in enumerate(self.names) if name and c not in special and not is_marker(name)}

    @functools.cached_property
    def word_starts(self) -> list[int]:
        """The tokens that begin a word and stand nowhere else, if their names tell."""
        if any(name.startswith(_CONTINUES_WORD) and name.strip("#") for name in self.ordinary):
            return [column for name, column in self.ordinary.items() if not name.startswith(_CONTINUES_WORD)]
        return [column for name, column in self.ordinary.items() if name.startswith(_STARTS_WORD)]

    @functools.cached_property
    def pieces(self) -> tuple[str, ...]:
        """The text of each token."""
        marks = f"^({'|'.join(_STARTS_WORD)}|{_CONTINUES_WORD}(?=.))"
        return tuple(re.sub(marks, "", name) if name in self.ordinary else "" for name in self.names)

    @functools.cached_property
    def are_characters(self) -> bool:
        return all(len(name) == 1 for name in self.ordinary)

    def by_character(self, word: str) -> list[int] | None:
        """A word's letters in whichever case the tokens have, after a lone mark for a word's start if there is one."""
        cases = (word, word.upper(), word.lower())
        for form in (*cases, *(unicodedata.normalize(kind, case) for kind in ("NFC", "NFD") for case in cases)):
            if all(letter in self.ordinary for letter in form):
                mark = [self.ordinary[name] for name in _STARTS_WORD[:1] if name in self.ordinary]
                return mark + [self.ordinary[letter] for letter in form]
        return None
