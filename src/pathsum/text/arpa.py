"""Back-off n-gram models in ARPA's text format."""

import math
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pathsum import kernels
from pathsum._core import errors, reading
from pathsum.kernels.ngram.layout import MAX_NGRAMS, MAX_ORDER

LOWEST = -100 * math.log(10)
"""Stands for the logarithm of 0, and of anything as small. Files write a log10 of −99 or −inf."""
BATCH = 1 << 14
_MAX_LOG = 1e4
_NUMBER_BYTES = 20


class Ngrams(NamedTuple):
    """N n-grams of one order: their words' ids, N×order, and their weights as natural logarithms."""

    words: NDArray[np.int32]
    log_probs: NDArray[np.float32]
    backoffs: NDArray[np.float32]


class Listing(NamedTuple):
    """A whole model, to be gone through once."""

    spellings: bytes
    """The words in UTF-8, each ended by a newline."""
    counts: list[int]
    batches: Iterator[Ngrams]
    """In rising order, with the 1-grams in the order of the words."""


def write(file: IO[bytes], listing: Listing) -> None:
    spellings = np.frombuffer(listing.spellings, np.uint8)
    offsets = np.append(0, 1 + np.flatnonzero(spellings == ord("\n")))
    sizes, batches = np.diff(offsets), listing.batches
    file.write(b"\\data\\\n" + b"".join(b"ngram %d=%d\n" % pair for pair in enumerate(listing.counts, 1)))
    for order, count in enumerate(listing.counts, 1):
        file.write(b"\n\\%d-grams:\n" % order)
        while count:
            batch = next(batches)
            text = np.empty(sizes[batch.words].sum() + 2 * _NUMBER_BYTES * len(batch.words), np.uint8)
            file.write(text[: kernels.on_host("ngram.cpu_arpa").format_kernel(spellings, offsets, *batch, text)].data)
            count -= len(batch.words)
    file.write(b"\n\\end\\\n")


def _log10(field: bytes, line: int) -> float:
    try:
        if (value := float(field)) < _MAX_LOG:
            return value
    except ValueError:
        pass
    raise ValueError(f"line {line}: {errors.quote(field)} is not the logarithm of a probability or a back-off weight")


class ArpaReader:
    """Reads and checks a binary file in one pass, and holds only its words.

    A kernel parses the n-grams. It stops at any other line, which is then read here, or refused with the reason.

    Attributes:
        counts: the number of n-grams of each order, from the header.
        index: the words, numbered by their place among the 1-grams. `ngrams(1)` fills it.
    """

    def __init__(self, file: Any, encoding: str | None = None) -> None:
        self.counts: list[int] = []
        self._blocks = reading.text_blocks(file, encoding)
        self._block, self._at, self._line = b"", 0, 1
        lines = iter(self._next_fields, None)
        if not any(fields == [b"\\data\\"] for _, fields in lines):
            raise ValueError("is not an ARPA file: it has no line \\data\\")
        for line, fields in lines:
            if self.counts and fields == [b"\\1-grams:"]:
                break
            order = len(self.counts) + 1
            if not (match := re.fullmatch(rb"ngram%d=(\d{1,15})" % order, b"".join(fields))):
                raise ValueError(f"line {line}: {errors.quote(b' '.join(fields))} is not ngram {order}=COUNT")
            if order > MAX_ORDER:
                raise ValueError(f"line {line}: claims {order}-grams, but the order may be at most {MAX_ORDER}")
            self.counts.append(int(match[1]))
        else:
            raise ValueError("is cut short: it has no 1-grams")
        if (total := sum(self.counts)) > MAX_NGRAMS:
            raise ValueError(f"claims {total:,} n-grams, but a model may have at most {MAX_NGRAMS:,}: prune it")
        self.index = kernels.on_host("ngram.cpu_words").WordIndex()

    def _has_text(self) -> bool:
        if self._at == len(self._block) and (following := next(self._blocks, None)):
            (self._line, block), self._at = following, 0
            self._block = block if block.endswith(b"\n") else block + b"\n"
        return self._at < len(self._block)

    def _next_fields(self) -> tuple[int, list[bytes]] | None:
        while self._has_text():
            begin, self._at, self._line = self._at, self._block.index(b"\n", self._at) + 1, self._line + 1
            if fields := reading.split_fields(self._block[begin : self._at]):
                return self._line - 1, fields
        return None

    def _parse(self, order: int, most: int) -> tuple[NDArray[np.int32], NDArray[np.float64], NDArray[np.int64]]:
        """As many n-grams as the kernel takes from this block, up to `most`."""
        words, weights, lines = np.empty((most, order), np.int32), np.empty((2, most)), np.empty(most, np.int64)
        if order == 1:
            self.index.reserve(most, len(self._block))
        count, self._at, self._line = kernels.on_host("ngram.cpu_arpa").parse_kernel(
            self.index.arrays, np.frombuffer(self._block, np.uint8), self._at, self._line, _MAX_LOG,
            words, weights, lines,
        )  # fmt: skip
        return words[:count], weights[:, :count], lines[:count]

    def _parse_fields(
        self, order: int, line: int, fields: list[bytes]
    ) -> tuple[NDArray[np.int32], NDArray[np.float64], NDArray[np.int64]]:
        """One n-gram that the kernel left: it has a fault, or a number in a rare notation."""
        if not order < len(fields) <= order + 2:
            raise ValueError(
                f"line {line}: has {len(fields)} fields, but a {order}-gram has {order + 1} or {order + 2}"
            )
        known = len(self.index)
        words = self.index.number(b" ".join(fields[1 : order + 1]) + b"\n", add=order == 1)[:order]
        if order == 1 and words[0] < known:
            raise ValueError(f"line {line}: the word {errors.quote(fields[1])} is listed twice")
        for unknown in np.flatnonzero(words < 0):
            raise ValueError(f"line {line}: the word {errors.quote(fields[1 + unknown])} is not among the 1-grams")
        weights = _log10(fields[0], line), _log10(fields[-1], line) if len(fields) > order + 1 else 0.0
        return words[None], np.array(weights)[:, None], np.array([line])

    def _next_in_section(self, order: int, found: int) -> tuple[int, list[bytes]]:
        """The next line, which must end the section if and only if all its n-grams are found."""
        if (following := self._next_fields()) is None:
            raise ValueError("is cut short: it has no \\end\\")
        (line, fields), count = following, self.counts[order - 1]
        if fields[0].startswith(b"\\") != (found == count):
            held = "more" if found == count else f"only {found:,}"
            raise ValueError(f"line {line}: the header claims {count:,} {order}-grams, and there are {held}")
        return following

    def ngrams(self, order: int) -> Iterator[tuple[Ngrams, NDArray[np.int64]]]:
        """The next section in batches, each with its lines' numbers. Read each order to its end, from 1 up."""
        count, found = self.counts[order - 1], 0
        while found < count:
            self._has_text()
            words, weights, lines = self._parse(order, min(count - found, BATCH))
            if not len(words):
                words, weights, lines = self._parse_fields(order, *self._next_in_section(order, found))
            log_probs, backoffs = np.maximum(np.maximum(weights, -_MAX_LOG) * math.log(10), LOWEST).astype(np.float32)
            found += len(words)
            yield Ngrams(words, log_probs, backoffs), lines
        ending = b"\\end\\" if order == len(self.counts) else b"\\%d-grams:" % (order + 1)
        line, fields = self._next_in_section(order, found)
        if fields != [ending]:
            raise ValueError(f"line {line}: expected {ending.decode()}, not {errors.quote(fields[0])}")

    def special_id(self, name: bytes) -> int | None:
        """The id of <s>, </s> or <unk>, which some tools write in upper case."""
        ids = self.index.number(name + b" " + name.upper() + b"\n", add=False)
        return next((int(found) for found in ids if found >= 0), None)

    def boundary_id(self, name: bytes) -> int:
        if (found := self.special_id(name)) is None:
            raise ValueError(f"has no 1-gram for {name.decode()}")
        return found
