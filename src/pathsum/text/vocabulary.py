"""A CTC model's vocabulary: which token is the blank, which separates words, and what text the others stand for."""

import dataclasses
import functools
import re
import unicodedata
from collections.abc import Iterable, Mapping, Set
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pathsum._core import checks
from pathsum.text import symbols

BLANKS = ("<blk>", "<blank>", "<b>", "<BLANK>", "<ctc_blank>", "<pad>", "[PAD]", "_")
SEPARATORS = ("|", "<space>", " ")
MAX_TOKENS = 1 << 20
_SENTENCEPIECE_SPACE, _BYTE_LEVEL_SPACE, _WORDPIECE_CONTINUATION = "\u2581", "\u0120", "##"
_UNKNOWN_LABELS = ("\u2047", "\u2581\u2047\u2581")  # How pyctcdecode stores <unk>.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level BPE writes a printable byte as itself, and numbers the other bytes from U+0100.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_FROM_BYTE_LEVEL = {0x100 + i: byte for i, byte in enumerate(_UNPRINTABLE)}


def folded(word: str) -> str:
    """Without its letter case, and with its accents stored in one way."""
    return unicodedata.normalize("NFC", word.casefold())


def is_marker(name: str) -> bool:
    """Such as <unk> or [noise]: never said as it is written."""
    return re.fullmatch(r"<.+>|\[.+\]", name) is not None


def _is_byte_level(names: tuple[str, ...]) -> bool:
    """Alone, the mark of a space may be just a Maltese letter."""
    has_all_bytes = set(map(chr, _FROM_BYTE_LEVEL)) <= set(names)
    return has_all_bytes or any(name[1:] and name[0] == _BYTE_LEVEL_SPACE for name in names)


def _usual_separators(names: tuple[str, ...]) -> tuple[str, ...]:
    has_subwords = _is_byte_level(names) or any(name[1:] and name[0] == _SENTENCEPIECE_SPACE for name in names)
    return () if has_subwords else SEPARATORS


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    names: tuple[str, ...]
    """By column. A column without a token has an empty name."""
    blank: int
    separator: int | None

    @staticmethod
    def read(
        path: Path, blank: str | int | None = None, separator: str | None = None, encoding: str | None = None
    ) -> "Vocabulary":
        return Vocabulary.of(str(path), symbols.read(path, encoding), blank, separator)

    @staticmethod
    def of(
        source: str, given: dict[int, str], blank: str | int | None, separator: str | None, columns: int | None = None
    ) -> "Vocabulary":
        """`blank` is a token, or a column, which need not have one. `columns` is the scores' width, if it is known."""
        # Kaldi's and k2's lists end in symbols such as #0, and some begin with <eps>: those are not columns.
        table = {key: name for key, name in given.items() if not re.fullmatch(r"#\d+", name)}
        if table.get(0) == "<eps>" and blank not in ("<eps>", 0) and {blank, *BLANKS} & set(table.values()):
            table = {key - 1: name for key, name in table.items() if key}
        if max(table, default=0) >= MAX_TOKENS:
            raise ValueError(f"{source}: has the id {max(table)}, but there may be only {MAX_TOKENS:,} tokens")
        names = tuple(table.get(column, "") for column in range(max(table, default=0) + 1))
        if len(set(table.values())) < len(table):
            twice = next(name for column, name in enumerate(names) if name and names.index(name) != column)
            raise ValueError(f"{source}: lists the token {twice!r} twice")

        def find(wanted: str | None, usual: tuple[str, ...]) -> int | None:
            if wanted is not None and wanted not in names:
                raise ValueError(f"{source}: has no token {wanted!r}")
            return next((names.index(name) for name in ([wanted] if wanted else usual) if name in names), None)

        if isinstance(blank, str) and blank not in names and re.fullmatch(r"-?\d{1,9}", blank):
            blank = int(blank)
        if isinstance(blank, int):
            # Without the scores' width, a blank may follow the last token, and nothing can count from the end.
            if not -(columns or 0) <= blank < (columns or len(names) + 1):
                raise ValueError(f"blank is {blank}, but must be a column from 0 to {(columns or len(names) + 1) - 1}")
            blank_column: int | None = blank % columns if columns else blank
        else:
            blank_column = find(blank, BLANKS)
        if blank_column is None:
            raise ValueError(
                f"{source}: has none of the usual blanks ({', '.join(BLANKS)}): give its token or column with --blank"
            )
        if (separator_column := find(separator, _usual_separators(names))) == blank_column:
            raise ValueError(f"{source}: {names[blank_column]!r} cannot be both the blank and the separator")
        return Vocabulary(names + ("",) * (blank_column + 1 - len(names)), blank_column, separator_column)

    @staticmethod
    def from_tokens(tokens: "Iterable[str] | Vocabulary", blank: int | None = None) -> "Vocabulary":
        """From a name for each column, as pyctcdecode takes them.

        Unless it is given, the blank is the empty name, or a usual one such as <pad>, or else a further column.
        """
        if isinstance(tokens, Vocabulary):
            if blank is not None and checks.blank_index(blank, len(tokens.names)) != tokens.blank:
                raise ValueError(f"blank is {blank}, but that of the vocabulary is {tokens.blank}")
            return tokens
        if isinstance(tokens, str | Mapping | Set) or not isinstance(tokens, Iterable):
            raise TypeError(f"tokens must be a list with a string for each column, not a {type(tokens).__name__}")
        given = list(tokens)
        for column, name in enumerate(given):
            if not isinstance(name, str):
                raise TypeError(f"tokens[{column}] must be a string, not {name!r}")
        names = tuple("<unk>" if name in _UNKNOWN_LABELS else name for name in given)
        checks.int_in_range("the number of tokens", len(names), 1, MAX_TOKENS)
        if blank is None:
            blank = next((names.index(name) for name in ("", *BLANKS) if name in names), len(names))
        names += ("",) * (blank == len(names))
        blank = checks.blank_index(blank, len(names))
        separators = (names.index(name) for name in _usual_separators(names) if name in names)
        return Vocabulary(names, blank, next((column for column in separators if column != blank), None))

    @functools.cached_property
    def ordinary(self) -> dict[str, int]:
        """The tokens that words are made of."""
        return {
            name: column
            for column, name in enumerate(self.names)
            if name and column not in (self.blank, self.separator) and (not is_marker(name) or _BYTE_TOKEN.match(name))
        }

    @functools.cached_property
    def is_byte_level(self) -> bool:
        return _is_byte_level(self.names)

    @functools.cached_property
    def word_starts(self) -> list[int]:
        """The tokens that begin a word and stand nowhere else, if their names tell."""
        mark = _BYTE_LEVEL_SPACE if self.is_byte_level else _SENTENCEPIECE_SPACE
        starts = [column for name, column in self.ordinary.items() if name.startswith(mark)]
        if not starts and any(name.startswith(_WORDPIECE_CONTINUATION) and name.strip("#") for name in self.ordinary):
            return [column for name, column in self.ordinary.items() if not name.startswith(_WORDPIECE_CONTINUATION)]
        return starts

    @functools.cached_property
    def piece_bytes(self) -> tuple[bytes, ...]:
        """The UTF-8 of each token, without its marks. It may be part of a character."""

        def as_bytes(name: str) -> bytes:
            if byte := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1]).strip()
            if self.is_byte_level:
                return name.translate(_FROM_BYTE_LEVEL).encode("latin-1", "replace").strip()
            return re.sub(f"^({_SENTENCEPIECE_SPACE}|{_WORDPIECE_CONTINUATION}(?=.))", "", name).encode()

        return tuple(as_bytes(name) if name in self.ordinary else b"" for name in self.names)

    @functools.cached_property
    def pieces(self) -> tuple[str, ...]:
        """The text of each token alone."""
        return tuple(piece.decode(errors="replace") for piece in self.piece_bytes)

    @functools.cached_property
    def piece_lengths(self) -> NDArray[np.int64]:
        """The characters that begin in each token."""
        return np.array([sum(byte >> 6 != 2 for byte in piece) for piece in self.piece_bytes], np.int64)

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of one word's tokens."""
        return b"".join(self.piece_bytes[token] for token in tokens).decode(errors="replace")

    @functools.cached_property
    def word_breaks(self) -> frozenset[int]:
        """The tokens that end the word before them. Without separators or marks, each token stands alone."""
        breaks = frozenset(self.word_starts if self.separator is None else [*self.word_starts, self.separator])
        return breaks or frozenset(range(len(self.names))) - {self.blank}

    def split_words(self, tokens: Iterable[int]) -> list[list[int]]:
        """For each word, the positions of the tokens that spell it."""
        words, has_ended = list[list[int]](), True
        for position, token in enumerate(tokens):
            has_ended |= token in self.word_breaks
            if self.piece_bytes[token]:
                if has_ended:
                    words.append([])
                words[-1].append(position)
                has_ended = False
        return words

    @functools.cached_property
    def _marked_pieces(self) -> list[str]:
        """With a NUL before a word. They are bytes held as Latin-1, since strings are much quicker to join."""
        return ["\0" * (i in self.word_breaks) + piece.decode("latin-1") for i, piece in enumerate(self.piece_bytes)]

    def text(self, tokens: Iterable[int]) -> str:
        """The words that the tokens spell, with a space between them."""
        pieces = self._marked_pieces
        words = "".join([pieces[token] for token in tokens]).split("\0")
        return " ".join(filter(None, words)).encode("latin-1").decode(errors="replace")

    @functools.cached_property
    def are_characters(self) -> bool:
        return not self.is_byte_level and all(len(name) == 1 for name in self.ordinary)

    def by_character(self, word: str) -> list[int] | None:
        """A word's letters in whichever case the tokens have, after a lone mark for a word's start if there is one."""
        cases = (word, word.upper(), word.lower())
        mark = [self.ordinary[_SENTENCEPIECE_SPACE]] if _SENTENCEPIECE_SPACE in self.ordinary else []
        for form in (*cases, *(unicodedata.normalize(kind, case) for kind in ("NFC", "NFD") for case in cases)):
            if all(letter in self.ordinary for letter in form):
                return mark + [self.ordinary[letter] for letter in form]
        return None
