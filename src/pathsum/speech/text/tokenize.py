"""From a word as written to a model's tokens. Text never becomes the blank or a special token."""

import abc
import re
import unicodedata
from typing import Any

import torch
from anyascii import anyascii
from torch import Tensor

from pathsum.text.vocabulary import SEPARATORS, Vocabulary

MAX_WORD_LENGTH = 1000
_APOSTROPHES = re.compile("[\u2018\u2019\u02bc\u0060\u00b4]")
_SPOKEN_SIGNS = "%&@+"


def _is_spoken(character: str) -> bool:
    category = unicodedata.category(character)
    return category[0] in "LNM" or category == "Sc" or character in _SPOKEN_SIGNS


def spoken_parts(word: str) -> list[str]:
    """What is said of a word: punctuation splits it, but for apostrophes within, and invisible characters vanish."""
    if word.isascii() and word.isalpha():
        return [word]
    word = _APOSTROPHES.sub("'", unicodedata.normalize("NFC", word))
    visible = (c for c in word if unicodedata.category(c) != "Cf" and not "\ufe00" <= c <= "\ufe0f")
    pieces = "".join(c if _is_spoken(c) or c == "'" else " " for c in visible).split()
    return [piece.strip("'") for piece in pieces if piece.strip("'")]


def normalizations(text: str) -> list[str]:
    """The text, then ever plainer forms. Only Latin letters turn into ASCII: other scripts sound different."""
    decomposed = unicodedata.normalize("NFKD", text)
    bare = "".join(c for c in decomposed if not unicodedata.combining(c))
    plain = "".join(anyascii(c) if unicodedata.name(c, "").startswith("LATIN") else c for c in bare)
    forms = (text, decomposed, bare, plain, plain.replace("'", ""))
    return list(dict.fromkeys(case for form in forms for case in (form, form.lower(), form.upper())))


class Tokenizer(abc.ABC):
    """Tokenizes a word in the nearest form that the vocabulary can spell."""

    def __init__(self, vocabulary: Vocabulary, by_character: bool) -> None:
        self.vocabulary, self._by_character = vocabulary, by_character
        self._word_starts, self._cache = set(vocabulary.word_starts), dict[tuple[str, bool], list[int] | None]()

    @abc.abstractmethod
    def _encode(self, text: str, after_space: bool) -> list[int] | None:
        """The tokens of exactly this text, if there are any."""

    def _nearest(self, text: str, after_space: bool) -> list[int] | None:
        if (text, after_space) not in self._cache:
            encoded = (self._encode(form, after_space) for form in normalizations(text))
            self._cache[text, after_space] = next((ids for ids in encoded if ids is not None), None)
        return self._cache[text, after_space]

    def tokenize(self, word: str, after_space: bool = True) -> list[int] | None:
        """A word's tokens: none for lone punctuation, and None if the model lacks one of its characters."""
        tokens: list[int] = []
        for part in spoken_parts(word):
            if tokens and self.vocabulary.separator is not None:
                tokens.append(self.vocabulary.separator)
            for unit in part if self._by_character else [part]:
                if (ids := self._nearest(unit, after_space or bool(tokens))) is None:
                    return None
                tokens += ids
        has_bare_mark = not after_space and len(tokens) > 1 and not self.vocabulary.piece_bytes[tokens[0]]
        return tokens[1:] if has_bare_mark else tokens


class ModelTokenizer(Tokenizer):
    """A Hugging Face tokenizer, held to the tokens that its model has columns for."""

    def __init__(self, tokenizer: Any, columns: int, blank: int) -> None:
        ids = {token: index for token, index in tokenizer.get_vocab().items() if index < columns}
        delimiter = getattr(tokenizer, "word_delimiter_token", None)
        separator = next((ids[name] for name in (delimiter, *SEPARATORS[1:]) if name in ids), None)
        names = {index: token for token, index in ids.items()}
        usable = set(ids.values()) - {blank, separator, *tokenizer.all_special_ids}
        self._tokenizer, self._usable = tokenizer, usable
        self._letters = {token: index for token, index in ids.items() if index in usable}
        is_delimited = (delimiter is not None or separator is not None) and not getattr(tokenizer, "do_phonemize", 0)
        super().__init__(
            Vocabulary(tuple(names.get(column, "") for column in range(columns)), blank, separator),
            is_delimited and sum(len(token) == 1 for token in self._letters) > 0.8 * len(self._letters),
        )

    def _encode(self, text: str, after_space: bool) -> list[int] | None:
        if self._by_character:
            ids = [self._letters.get(character, -1) for character in text]
        else:
            try:
                ids = self._tokenizer.encode(text, add_special_tokens=False)
            except ImportError:  # Its tokenizer is one of phones.
                raise ValueError(
                    "the model's tokens are phones: give a lexicon (--lexicon), or install phonemizer"
                ) from None
            if after_space and self._word_starts and not self._word_starts.intersection(ids[:1]):
                ids = self._tokenizer.encode(" " + text, add_special_tokens=False)
            ids = ids[ids[:1] == [self.vocabulary.separator] :]
        return ids if self._usable.issuperset(ids) and (ids or self._by_character) else None


class UnigramTokenizer(Tokenizer):
    """For a bare list of tokens. Of the ways to split a word, it takes the one whose tokens the emissions use most."""

    def __init__(self, vocabulary: Vocabulary, log_probs: Tensor) -> None:
        super().__init__(vocabulary, vocabulary.are_characters and not vocabulary.word_starts)
        counts = torch.stack([block.exp().sum(0) for block in log_probs.split(4096)]).sum(0)
        self._costs: list[float] = (-((counts + 0.01) / (len(log_probs) + 1)).log()).tolist()
        by_cost = sorted(vocabulary.ordinary.values(), key=lambda token: -self._costs[token])
        self._tokens = {(vocabulary.piece_bytes[token], token in self._word_starts): token for token in by_cost}
        self._longest = max(map(len, vocabulary.piece_bytes))

    def _encode(self, text: str, after_space: bool) -> list[int] | None:
        """`best` maps a count of bytes to the cheapest tokens that spell them."""
        if len(text) > MAX_WORD_LENGTH:
            return None
        data, best = text.encode(), dict[int, tuple[float, list[int]]]()
        if after_space or not self.vocabulary.is_byte_level:
            firsts = {end: self._tokens.get((data[:end], True)) for end in range(min(len(data), self._longest) + 1)}
            best = {end: (self._costs[token], [token]) for end, token in firsts.items() if token is not None}
        best = best or {0: (0.0, [])}
        for start in range(len(data)):
            for end in range(start + 1, min(start + self._longest, len(data)) + 1) if start in best else ():
                if (token := self._tokens.get((data[start:end], False))) is not None:
                    candidate = (best[start][0] + self._costs[token], [*best[start][1], token])
                    best[end] = min(best.get(end, candidate), candidate)
        return best[len(data)][1] if len(data) in best else None
