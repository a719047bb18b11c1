"""A back-off language model in ARPA's format, as a transducer.

kaldilm ends the process on a line that it dislikes. So it gets a checked copy, with numbers for words, and a process
of its own.
"""

import math
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pathsum._core import errors, reading
from pathsum.kernels.wfst.layout import DESTINATION, LABEL
from pathsum.wfst import openfst
from pathsum.wfst.arcs import Fst, weights_of

MAX_NGRAMS = 200_000_000
_ENDS = (b"<s>", b"</s>")
_COMPILE = """
import sys, kaldilm
kaldilm.arpa2fst(*sys.argv[1:3], disambig_symbol="#0", read_symbol_table=sys.argv[3], max_arpa_warnings=0)
"""
Lines = Iterator[tuple[int, list[bytes]]]


def _logarithm(field: bytes, number: int) -> bytes:
    try:
        if (value := float(field)) < 1e4:
            return b"%.7g" % max(value, -99)
    except ValueError:
        pass
    raise ValueError(f"line {number}: {errors.quote(field)} is not the logarithm of a probability or a back-off weight")


def _next(lines: Lines) -> tuple[int, list[bytes]]:
    for line in lines:
        return line
    raise ValueError("is cut short: it has no \\end\\")


def _counts(lines: Lines) -> list[int]:
    """Read up to the line that begins the unigrams."""
    if not any(fields == [b"\\data\\"] for _, fields in lines):
        raise ValueError("is not an ARPA file: it has no line \\data\\")
    counts: list[int] = []
    while True:
        number, fields = _next(lines)
        if counts and fields == [b"\\1-grams:"]:
            break
        if not (match := re.fullmatch(rb"ngram%d=(\d{1,15})" % (len(counts) + 1), b"".join(fields))):
            raise ValueError(f"line {number}: {errors.quote(b' '.join(fields))} is not ngram {len(counts) + 1}=COUNT")
        counts.append(int(match[1]))
    if sum(counts) > MAX_NGRAMS:
        raise ValueError(f"claims {sum(counts):,} n-grams, but a graph is built from at most {MAX_NGRAMS:,}: prune it")
    return counts


def _copy_section(lines: Lines, order: int, count: int, is_last: bool, ids: dict[bytes, bytes], copy: BinaryIO) -> None:
    for found in range(count + 1):
        number, fields = _next(lines)
        if fields[0].startswith(b"\\") != (found == count):
            held = "more" if found == count else f"only {found:,}"
            raise ValueError(f"line {number}: the header claims {count:,} {order}-grams, and there are {held}")
        if found == count:
            if fields != [(due := b"\\end\\" if is_last else b"\\%d-grams:" % (order + 1))]:
                raise ValueError(f"line {number}: {errors.quote(fields[0])} stands where {due.decode()} is due")
            return
        if not order < len(fields) <= order + 2:
            raise ValueError(
                f"line {number}: has {len(fields)} fields, but a {order}-gram has {order + 1} or {order + 2}"
            )
        if order == 1:
            if fields[1] in ids:
                raise ValueError(f"line {number}: the word {errors.quote(fields[1])} is listed twice")
            ids[fields[1]] = fields[1].lower() if fields[1].lower() in _ENDS else b"%d" % len(ids)
        try:
            words = b" ".join([ids[word] for word in fields[1 : order + 1]])
        except KeyError as error:
            raise ValueError(
                f"line {number}: the word {errors.quote(error.args[0])} is not among the 1-grams"
            ) from None
        backoff = [_logarithm(field, number) for field in fields[order + 1 :]]
        copy.write(b"\t".join([_logarithm(fields[0], number), words, *backoff[: not is_last]]) + b"\n")


class LanguageModel:
    """A model that has been checked and copied into a folder, with extra words that have only a unigram each."""

    def __init__(self, path: Path, folder: Path, extra_costs: list[float]) -> None:
        self._path, self._folder, self._extras = path, folder, len(extra_costs)
        ids: dict[bytes, bytes] = {}
        with reading.open_compressed(path) as file, (folder / "lm.arpa").open("wb") as copy:
            counts = _counts(lines := reading.fields_by_line(file))
            copy.write(b"\\data\\\n")
            copy.writelines(b"ngram %d=%d\n" % (n, c + self._extras * (n == 1)) for n, c in enumerate(counts, 1))
            for order, count in enumerate(counts, 1):
                copy.write(b"\n\\%d-grams:\n" % order)
                if order == 1:
                    copy.writelines(b"%.7g\tx%d\n" % (-cost / math.log(10), i) for i, cost in enumerate(extra_costs))
                _copy_section(lines, order, count, order == len(counts), ids, copy)
            copy.write(b"\n\\end\\\n")
            for end in set(_ENDS) - set(ids.values()):
                raise ValueError(f"has no 1-gram for {end.decode()}")
        self._numbers = {word.decode(): number.decode() for word, number in ids.items() if number not in _ENDS}
        self.words = list(self._numbers)

    def transducer(self, kept: list[str], extras: list[int]) -> Fst:
        """Labels count the kept words from 1, then the chosen extras. The label after those is on the back-off arcs."""
        names = [self._numbers[word] for word in kept] + [f"x{i}" for i in extras]
        paths = [self._folder / name for name in ("lm.arpa", "G.fst", "words.txt")]
        paths[2].write_text("".join(f"{name} {i}\n" for i, name in enumerate(["<eps>", *names, "#0", "<s>", "</s>"])))
        done = subprocess.run([sys.executable, "-c", _COMPILE, *paths], capture_output=True, check=False)
        if done.returncode:
            reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {done.returncode}"
            raise ValueError(f"{self._path}: kaldilm could not compile it: {reason}")
        with paths[1].open("rb") as file:
            return _ending_through_backoffs(openfst.read(file), len(names) + 1)


def _ending_through_backoffs(model: Fst, backoff: int) -> Fst:
    """Make each state final at what backing off to a sentence's end costs, so that the end needs no arc."""
    steps = np.flatnonzero(np.isin(model.arcs[:, LABEL], (0, backoff)))
    sources, arcs, finals = model.sources[steps], model.arcs[steps], model.finals.copy()
    while ((through := weights_of(arcs) + finals[arcs[:, DESTINATION]]) < finals[sources]).any():
        np.minimum.at(finals, sources, through)
    return model._replace(finals=finals)
