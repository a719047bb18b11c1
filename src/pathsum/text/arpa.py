"""Back-off n-gram models in ARPA's text format."""

import re
from collections.abc import Iterator
from typing import Any

from pathsum._core import errors, reading

LOG_ZERO = -99.0
"""How the format writes the logarithm of 0."""

NGram = tuple[float, list[int], float]
"""Its log10 probability, its words' ids, and its log10 back-off weight."""


def _log10(field: bytes, line: int) -> float:
    try:
        if (value := float(field)) < 1e4:
            return value if value > LOG_ZERO else LOG_ZERO
    except ValueError:
        pass
    raise ValueError(f"line {line}: {errors.quote(field)} is not the logarithm of a probability or a back-off weight")


class ArpaReader:
    """Reads and checks a binary file in one pass, and holds only its words.

    Attributes:
        counts: the number of n-grams of each order, from the header.
        ids: each word's place among the 1-grams, by its name in UTF-8. `ngrams(1)` fills it.
    """

    def __init__(self, file: Any, encoding: str | None = None) -> None:
        self.counts: list[int] = []
        self.ids: dict[bytes, int] = {}
        self._lines = reading.fields_by_line(file, encoding)
        if not any(fields == [b"\\data\\"] for _, fields in self._lines):
            raise ValueError("is not an ARPA file: it has no line \\data\\")
        for line, fields in self._lines:
            if self.counts and fields == [b"\\1-grams:"]:
                return
            order = len(self.counts) + 1
            if not (match := re.fullmatch(rb"ngram%d=(\d{1,15})" % order, b"".join(fields))):
                raise ValueError(f"line {line}: {errors.quote(b' '.join(fields))} is not ngram {order}=COUNT")
            self.counts.append(int(match[1]))
        raise ValueError("is cut short: it has no 1-grams")

    def ngrams(self, order: int) -> Iterator[NGram]:
        """The next section. Read each order to its end, from 1 up."""
        count, ids = self.counts[order - 1], self.ids
        ending = b"\\end\\" if order == len(self.counts) else b"\\%d-grams:" % (order + 1)
        for found, (line, fields) in enumerate(self._lines):
            if fields[0].startswith(b"\\") != (found == count):
                held = "more" if found == count else f"only {found:,}"
                raise ValueError(f"line {line}: the header claims {count:,} {order}-grams, and there are {held}")
            if found == count:
                if fields != [ending]:
                    raise ValueError(f"line {line}: expected {ending.decode()}, not {errors.quote(fields[0])}")
                return
            if not order < len(fields) <= order + 2:
                raise ValueError(
                    f"line {line}: has {len(fields)} fields, but a {order}-gram has {order + 1} or {order + 2}"
                )
            if order == 1 and ids.setdefault(fields[1], found) != found:
                raise ValueError(f"line {line}: the word {errors.quote(fields[1])} is listed twice")
            try:
                words = [ids[word] for word in fields[1 : order + 1]]
            except KeyError as error:
                word = errors.quote(error.args[0])
                raise ValueError(f"line {line}: the word {word} is not among the 1-grams") from None
            yield _log10(fields[0], line), words, _log10(fields[-1], line) if len(fields) > order + 1 else 0.0
        raise ValueError("is cut short: it has no \\end\\")

    def boundary_id(self, name: bytes) -> int:
        """The id of <s> or </s>, which some tools write in upper case."""
        if (found := self.ids.get(name, self.ids.get(name.upper()))) is None:
            raise ValueError(f"has no 1-gram for {name.decode()}")
        return found
