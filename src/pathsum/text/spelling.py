"""The form in which tokens, a language model's words and phrases are compared: without letter case or punctuation."""

import functools
import re
import unicodedata
from collections.abc import Sequence

from pathsum.text.vocabulary import Vocabulary

END = "\0"
"""Follows each of several texts that are joined."""
_APOSTROPHES, _KEPT = "'’\u02bc", "#%&*/@\\_"
_RAW_BYTES = "surrogateescape"


class _Translation(dict[int, str]):
    """For `str.translate`: a space for each character that ends a word."""

    def __init__(self, kept: str, splits_ideographs: bool) -> None:
        super().__init__({ord(each): each for each in kept} | dict.fromkeys(map(ord, _APOSTROPHES), "'"))
        self.splits_ideographs = splits_ideographs

    def __missing__(self, code: int) -> str:
        text = chr(code)
        if text.isspace() or unicodedata.category(text)[0] == "P":
            text = " "
        elif self.splits_ideographs and 0x3000 <= code < 0xA000:
            text = f" {text} "
        elif self.splits_ideographs and 0xDCE3 <= code <= 0xDCE9:  # The first byte of one, where a token has no more.
            text = f" {text}"
        self[code] = text
        return text


class Spelling:
    """Punctuation ends a word, except apostrophes and, with `keeps_hyphens`, hyphens if the tokens have them.

    Unless the vocabulary has a separator, each character of Chinese or Japanese is a word.
    """

    def __init__(self, vocabulary: Vocabulary, keeps_hyphens: bool = False) -> None:
        self.vocabulary = vocabulary
        keeps_hyphens &= any(b"-" in piece for piece in vocabulary.piece_bytes)
        self._translation = _Translation(_KEPT + "-" * keeps_hyphens, vocabulary.separator is None)
        self._pieces = [piece.decode(errors=_RAW_BYTES) for piece in vocabulary.piece_bytes]
        # Decomposed accents match however the tokens have them. But bytes spell what the model was trained on.
        self._is_composed = re.search("[\udc80-\udcff]", "".join(self._pieces)) is not None

    def _fold(self, text: str) -> str:
        return unicodedata.normalize("NFC" if self._is_composed else "NFD", text.casefold()).translate(
            self._translation
        )

    def join(self, texts: Sequence[str]) -> bytes:
        """Each text's words with one space between them, and then END."""
        joined = self._fold(END.join([*texts, ""]))
        if " " in joined:
            joined = " ".join(joined.split()).replace(f" {END}", END).replace(f"{END} ", END)
        return joined.encode(errors="surrogatepass")

    @functools.cached_property
    def segments(self) -> list[list[tuple[bool, bytes]]]:
        """Each token's text, cut where words end: whether a boundary comes first, and the bytes up to the next."""
        found, breaks = [], self.vocabulary.word_breaks
        for token, piece in enumerate(self._pieces):
            first, *others = re.split(b" +", (" " * (token in breaks) + self._fold(piece)).encode(errors=_RAW_BYTES))
            found.append([(False, first)] * bool(first or not others) + [(True, text) for text in others])
        return found

    @functools.cached_property
    def _parts(self) -> tuple[set[bytes], set[bytes]]:
        """What can begin a word, and what can continue one."""
        every = {segment for token in self.segments for segment in token}
        continuing = {text for starts_word, text in every if text and not starts_word}
        starting = {text for starts_word, text in every if starts_word}
        return starting | continuing if b"" in starting else starting, continuing

    def can_spell(self, word: bytes) -> bool:
        starting, continuing = self._parts
        reached = [0]
        for end in range(1, len(word) + 1):
            if any(word[start:end] in (continuing if start else starting) for start in reversed(reached)):
                reached.append(end)
        return bool(word) and reached[-1] == len(word)

    @functools.cached_property
    def _doubtful_word(self) -> re.Pattern[bytes]:
        """Finds a word that has anything but characters which are tokens by themselves."""
        starting, continuing = self._parts
        single = [text for text in continuing if len(text.decode(errors=_RAW_BYTES)) == 1]
        letters = b"|".join(map(re.escape, sorted(starting.intersection(single)))) or b"(?!)"
        return re.compile(rb"(?<![^ \0])(?!(?:%b)+(?![^ \0]))[^ \0]+" % letters)

    @functools.cached_property
    def _plain_bytes(self) -> bytes:
        return b"".join(text for text in set.intersection(*self._parts) if len(text) == 1) + b" \0"

    def find_unspellable(self, joined: bytes) -> int | None:
        """The index of the first text from `join` that the tokens cannot spell."""
        if joined.translate(None, self._plain_bytes):
            for word in self._doubtful_word.finditer(joined):
                if not self.can_spell(word[0]):
                    return joined.count(0, 0, word.start())
        return None
