"""From a word as written to a model's tokens."""

import re
import unicodedata
from typing import Any

import torch
from anyascii import anyascii
from torch import Tensor

from pathsum.text.vocabulary import Vocabulary

LONGEST_WORD = 1000
_APOSTROPHES = re.compile("[\u2018\u2019\u02bc\u0060\u00b4]")
_SPOKEN_SIGNS = "%&@+"


def _is_spoken(character: str) -> bool:
    category = unicodedata.category(character)
    return category[0] in "LNM" or category == "Sc" or character in _SPOKEN_SIGNS


def spoken_parts(word: str) -> list[str]:
    """What is said of a word: marks part it, but for apostrophes within, and invisible characters vanish."""
    if word.isascii() and word.isalpha():
        return [word]
    word = _APOSTROPHES.sub("'", unicodedata.normalize("NFC", word))
    visible = (c for c in word if unicodedata.category(c) != "Cf" and not "\ufe00" <= c <= "\ufe0f")
    pieces = "".join(c if _is_spoken(c) or c == "'" else " " for c in visible).split()
    return [piece.strip("'") for piece in pieces if piece.strip("'")]


def _variants(text: str) -> list[str]:
    """The text, then ever plainer forms. Only Latin letters turn into ASCII: other scripts sound different."""
    apart = unicodedata.normalize("NFKD", text)
    bare = "".join(c for c in apart if not unicodedata.combining(c))
    plain = "".join(anyascii(c) if unicodedata.name(c, "").startswith("LATIN") else c for c in bare)
    forms = (text, apart, bare, plain, plain.replace("'", ""))
    return list(dict.fromkeys(case for form in forms for case in (form, form.lower(), form.upper())))


class Speller:
    """Spells with the tokens that a model has columns for. Text never becomes the blank or a special token."""

    def __init__(self, tokenizer: Any, columns: int, blank: int) -> None:
        self._tokenizer = tokenizer
        vocabulary = {token: index for token, index in tokenizer.get_vocab().items() if index < columns}
        delimiter = getattr(tokenizer, "word_delimiter_token", None)
        self.separator: int | None = vocabulary.get(str(delimiter)) if delimiter else None
        """The token between words, if the model has one."""
        names = {index: token for token, index in vocabulary.items()}
        self.tokens = Vocabulary(tuple(names.get(column, "") for column in range(columns)), blank, self.separator)
        self._ordinary = set(vocabulary.values()) - {blank, self.separator, *tokenizer.all_special_ids}
        self._letters = {token: index for token, index in vocabulary.items() if index in self._ordinary}
        has_delimiter = delimiter is not None and not getattr(tokenizer, "do_phonemize", False)
        self._by_character = has_delimiter and sum(len(token) == 1 for token in self._letters) > 0.8 * len(
            self._letters
        )
        self._known: dict[str, list[int] | None] = {}

    def _encode(self, text: str) -> list[int] | None:
        if text not in self._known:
            if self._by_character:
                options = ([self._letters.get(c, -1) for c in form] for form in _variants(text))
            else:
                options = (self._tokenizer.encode(form, add_special_tokens=False) for form in _variants(text))
            usable = (ids for ids in options if self._ordinary.issuperset(ids) and (ids or self._by_character))
            self._known[text] = next(usable, None)
        return self._known[text]

    def spell(self, word: str, is_joined: bool = False) -> list[int] | None:
        """A word's tokens: none for lone punctuation, and None if the model lacks one of its characters.

        A word that is joined to the one before does not begin with a bare mark of a word's start.
        """
        tokens: list[int] = []
        for part in spoken_parts(word):
            if tokens and self.separator is not None:
                tokens.append(self.separator)
            for unit in part if self._by_character else [part]:
                if (ids := self._encode(unit)) is None:
                    return None
                tokens += ids
        return tokens[1:] if is_joined and len(tokens) > 1 and not self.tokens.pieces[tokens[0]] else tokens


class ListSpeller(Speller):
    """Spells with a bare list of tokens. Of the ways to part a word, it takes the one that the scores use most."""

    def __init__(self, tokens: Vocabulary, log_probs: Tensor) -> None:
        self.tokens, self.separator, self._known = tokens, tokens.separator, {}
        self._by_character = tokens.are_characters and not tokens.word_starts
        uses = torch.stack([block.exp().sum(0) for block in log_probs.split(4096)]).sum(0)
        self._costs: list[float] = (-((uses + 0.01) / (len(log_probs) + 1)).log()).tolist()
        starts = set(tokens.word_starts)
        self._pieces: dict[tuple[str, bool], int] = {
            (tokens.pieces[c], c in starts): c for c in tokens.ordinary.values()
        }
        self._longest = max(map(len, tokens.pieces))

    def _parted(self, text: str) -> list[int] | None:
        """`best` maps a count of characters to the cheapest tokens that spell them."""
        firsts = range(min(len(text), self._longest) + 1) if self.tokens.word_starts else ()
        starts = {end: self._pieces.get((text[:end], True)) for end in firsts}
        best = {end: (self._costs[column], [column]) for end, column in starts.items() if column is not None} or {
            0: (0.0, [])
        }
        for start in range(len(text)):
            for end in range(start + 1, min(start + self._longest, len(text)) + 1) if start in best else ():
                if (column := self._pieces.get((text[start:end], False))) is not None:
                    option = (best[start][0] + self._costs[column], [*best[start][1], column])
                    best[end] = min(best.get(end, option), option)
        return best[len(text)][1] if len(text) in best else None

    def _encode(self, text: str) -> list[int] | None:
        if text not in self._known:
            options = map(self._parted, _variants(text) if len(text) <= LONGEST_WORD else ())
            self._known[text] = next((ids for ids in options if ids is not None), None)
        return self._known[text]
