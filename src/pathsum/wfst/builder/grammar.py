"""G: an ARPA language model as a transducer.

kaldilm ends the process on a line that it dislikes. So it gets a checked copy, with numbers for words, and a process
of its own.
"""

import math
import subprocess
import sys
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pathsum._core import reading
from pathsum.kernels.wfst.layout import ILABEL, NEXTSTATE
from pathsum.text.arpa import ArpaReader
from pathsum.wfst.fst import Fst, weights_of
from pathsum.wfst.io import openfst

MAX_NGRAMS = 200_000_000
_ARPA2FST = """
import sys, kaldilm
arpa, fst, words, bos, eos = sys.argv[1:]
kaldilm.arpa2fst(
    arpa, fst, bos_symbol=bos, eos_symbol=eos, disambig_symbol="#0", read_symbol_table=words, max_arpa_warnings=0
)
"""


def _write_numbered(reader: ArpaReader, extra_costs: list[float], copy: BinaryIO) -> None:
    """Extra word i is named xi."""
    copy.write(b"\\data\\\n")
    copy.writelines(b"ngram %d=%d\n" % (n, c + len(extra_costs) * (n == 1)) for n, c in enumerate(reader.counts, 1))
    for order in range(1, len(reader.counts) + 1):
        copy.write(b"\n\\%d-grams:\n" % order)
        if order == 1:
            copy.writelines(b"%.7g\tx%d\n" % (-cost / math.log(10), i) for i, cost in enumerate(extra_costs))
        line = b"%.7g" + b" %d" * order
        if order < len(reader.counts):
            line += b" %.7g\n"
            copy.writelines(line % (logprob, *words, backoff) for logprob, words, backoff in reader.ngrams(order))
        else:
            line += b"\n"
            copy.writelines(line % (logprob, *words) for logprob, words, _ in reader.ngrams(order))
    copy.write(b"\n\\end\\\n")


class Grammar:
    """A model that has been checked and copied into a folder, with extra words that have only a unigram each."""

    def __init__(self, path: Path, folder: Path, extra_costs: list[float], encoding: str | None) -> None:
        self._path, self._folder = path, folder
        with reading.open_compressed(path) as file, (folder / "lm.arpa").open("wb") as copy:
            reader = ArpaReader(file, encoding)
            if (total := sum(reader.counts)) > MAX_NGRAMS:
                raise ValueError(
                    f"claims {total:,} n-grams, but a graph is built from at most {MAX_NGRAMS:,}: prune it"
                )
            _write_numbered(reader, extra_costs, copy)
            self._boundaries = [str(reader.boundary_id(name)) for name in (b"<s>", b"</s>")]
        self._ids = {word.decode(): str(i) for word, i in reader.ids.items() if str(i) not in self._boundaries}
        self.words = list(self._ids)

    def to_fst(self, kept: list[str], extras: list[int]) -> Fst:
        """Labels count the kept words from 1, then the chosen extras. The label after those is on the back-off arcs."""
        names = [self._ids[word] for word in kept] + [f"x{i}" for i in extras]
        arpa, fst, words = (self._folder / name for name in ("lm.arpa", "G.fst", "words.txt"))
        words.write_text("".join(f"{name} {i}\n" for i, name in enumerate(["<eps>", *names, "#0", *self._boundaries])))
        command: list[str | Path] = [sys.executable, "-c", _ARPA2FST, arpa, fst, words, *self._boundaries]
        if (done := subprocess.run(command, capture_output=True, check=False)).returncode:
            reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {done.returncode}"
            raise ValueError(f"{self._path}: kaldilm could not compile it: {reason}")
        with fst.open("rb") as file:
            return _with_backoff_finals(openfst.read(file), len(names) + 1)


def _with_backoff_finals(grammar: Fst, backoff: int) -> Fst:
    """Make each state final at what backing off to a sentence's end costs, so that the end needs no arc."""
    backoffs = np.flatnonzero(np.isin(grammar.arcs[:, ILABEL], (0, backoff)))
    sources, arcs, finals = grammar.sources[backoffs], grammar.arcs[backoffs], grammar.finals.copy()
    while ((through := weights_of(arcs) + finals[arcs[:, NEXTSTATE]]) < finals[sources]).any():
        np.minimum.at(finals, sources, through)
    return grammar._replace(finals=finals)
