"""From a word as written to a model's tokens."""

import re
import unicodedata
from typing import Any

from anyascii import anyascii

from pathsum.wfst.tokens import Tokens

_APOSTROPHES = re.compile("[\u2018\u2019\u02bc\u0060\u00b4]")
_SPOKEN_SIGNS = "%&@+"


def _is_spoken(character: str) -> bool:
    category = unicodedata.category(character)
    return category[0] in "LNM" or category == "Sc" or character in _SPOKEN_SIGNS


def spoken_parts(word: str) -> list[str]:
    """What is said of a word: marks part it, but for apostrophes within, and invisible characters vanish."""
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
        self.tokens = Tokens(tuple(names.get(column, "") for column in range(columns)), blank, self.separator)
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

    def spell(self, word: str) -> list[int] | None:
        """A word's tokens: none for lone punctuation, and None if the model lacks one of its characters."""
        tokens: list[int] = []
        for part in spoken_parts(word):
            if tokens and self.separator is not None:
                tokens.append(self.separator)
            for unit in part if self._by_character else [part]:
                if (ids := self._encode(unit)) is None:
                    return None
                tokens += ids
        return tokens
