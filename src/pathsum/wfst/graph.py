"""A decoding graph."""

import copy
import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from pathsum._core import checks, reading
from pathsum._core.indexing import as_indices
from pathsum.kernels.wfst.layout import ILABEL, OLABEL, SILENT, GraphTensors
from pathsum.text import fst_text
from pathsum.text.symbols import Symbols, as_table
from pathsum.text.vocabulary import Vocabulary
from pathsum.wfst.fst import MAX_LABELS, MAX_STATES, Array, ConstFst, Fst, pack_arcs
from pathsum.wfst.io import graph_file, openfst
from pathsum.wfst.labels import Alphabet, WordIndex, WordTable


def _weights(name: str, values: Any) -> Array:
    try:
        given = values.detach().cpu().float() if isinstance(values, torch.Tensor) else values
        with np.errstate(over="ignore"):
            weights = np.asarray(given, np.float32)
    except (TypeError, ValueError):
        weights = np.array(0, np.float32)
    if weights.ndim != 1:
        raise TypeError(f"{name} must be a list of numbers")
    return weights


def as_acoustic_scale(value: float) -> float:
    if not 1e-30 <= (scale := checks.as_float("acoustic_scale", value, -np.inf)) <= 1e30:
        raise ValueError(f"acoustic_scale is {value}, but must be from 1e-30 to 1e+30")
    return scale


def _check_named(arcs: Array, words: dict[int, str] | None) -> None:
    if words is not None:
        used = arcs[:, OLABEL]
        for word in sorted(set(np.unique(used[used > 0]).tolist()) - words.keys()):
            raise ValueError(f"has the word {word}, which its table of words lacks")


class Graph:
    """A weighted transducer from the labels of frames to words. Weights are costs, and label 0 is epsilon.

    `read` and `from_arcs` make one, and share these options:
        words: names for the output labels: a file of `word id` lines, a mapping from ids, or a list.
        columns: the column of the scores that each input label reads, for Kaldi's transition ids. Entry 0 is
            not used. Without it, label i reads column i − 1.
        blank: the blank's column. Word times leave it out, and blank skipping needs it.
        separator: the column of the token between words.
        word_starts: the columns of the tokens that begin a word, for models without a separator.
        acoustic_scale: the weight of the scores against the graph's, which a `Decoder` takes by default.
    """

    def __init__(self, fst: ConstFst, alphabet: Alphabet, words: dict[int, str] | None, acoustic_scale: float) -> None:
        _check_named(fst.arcs, words)
        has_spans = alphabet.blank is not None and (
            alphabet.has_word_edges or not fst.delays_words(alphabet.roles & SILENT != 0)
        )
        self.acoustic_scale = acoustic_scale
        # The other attributes are for the modules of this package.
        self.fst, self.word_table, self.word_index = fst, WordTable(alphabet, words, has_spans), WordIndex(words)
        self.num_columns = int(alphabet.columns.max()) + 1
        self.tensors = self._tensors_on(torch.device("cpu"))

    @classmethod
    def _from_fst(cls, fst: Fst, columns: ArrayLike | None, acoustic_scale: float | None, **roles: Any) -> "Graph":
        const = ConstFst.from_fst(fst)
        alphabet = Alphabet.from_options(int(const.arcs[:, ILABEL].max()), columns, **roles)
        return cls(const, alphabet, fst.words, 1.0 if acoustic_scale is None else as_acoustic_scale(acoustic_scale))

    @classmethod
    def read(
        cls,
        path: str | os.PathLike[str],
        words: Symbols | None = None,
        *,
        tokens: Symbols | None = None,
        columns: ArrayLike | None = None,
        blank: int | None = None,
        separator: int | None = None,
        word_starts: Iterable[int] = (),
        acoustic_scale: float | None = None,
        encoding: str | None = None,
    ) -> "Graph":
        """Read a file that `save` wrote, or OpenFst's binary or text form. It may be compressed by gzip or xz.

        `tokens` names the input labels, for a text file that has names in place of numbers.

        Raises:
            ValueError: for a file that is damaged or of another kind, or a graph with a negative epsilon cycle.
        """
        names, inputs = as_table("words", words, encoding), as_table("tokens", tokens, encoding)
        word_starts = list(word_starts)
        with reading.open_compressed(Path(path)) as file:
            head = file.peek(len(graph_file.MAGIC))
            if head.startswith(graph_file.MAGIC):
                if word_starts or any(
                    option is not None for option in (words, tokens, columns, blank, separator, acoustic_scale)
                ):
                    raise ValueError("is a saved graph, which holds its own words and options: give none")
                return cls(*graph_file.read(file, isinstance(file, io.BufferedReader) and file.seekable()))
            if head.startswith(openfst.MAGIC):
                fst = openfst.read(file)
            elif head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] in b"0123456789":
                fst = Fst.from_text(fst_text.read(file, inputs, names, encoding))
            else:
                raise ValueError("is not a graph: neither pathsum's own file, nor OpenFst's binary or text form")
            fst = fst._replace(words=names or fst.words)
            return cls._from_fst(
                fst, columns, acoustic_scale, blank=blank, separator=separator, word_starts=word_starts
            )

    @classmethod
    def from_arcs(
        cls,
        sources: ArrayLike,
        destinations: ArrayLike,
        labels: ArrayLike,
        outputs: ArrayLike,
        weights: ArrayLike,
        finals: Mapping[int, float] | ArrayLike,
        *,
        start: int = 0,
        words: Symbols | None = None,
        columns: ArrayLike | None = None,
        blank: int | None = None,
        separator: int | None = None,
        word_starts: Iterable[int] = (),
        acoustic_scale: float | None = None,
    ) -> "Graph":
        """Make a graph from five lists, arrays or tensors that have an entry for each arc, in any order.

        `finals` maps each final state to its weight, or lists every state's weight, +inf where it is not final.

        >>> arcs = [(0, 1, 2, 1, 0.5), (1, 1, 1, 0, 0.0)]
        >>> Graph.from_arcs(*zip(*arcs), {1: 0.0}, words={1: "yes"})
        Graph(2 states, 2 arcs, on cpu)
        """
        start = checks.as_int("start", start)
        dense = None if isinstance(finals, Mapping) else _weights("finals", finals)
        states = MAX_STATES if dense is None else len(dense)
        given = {
            "sources": as_indices("sources", sources, states),
            "labels": as_indices("labels", labels, MAX_LABELS),
            "outputs": as_indices("outputs", outputs),
            "weights": _weights("weights", weights),
            "destinations": as_indices("destinations", destinations, states),
        }
        origins, *fields = given.values()
        for name, values in given.items():
            if len(values) != len(origins):
                raise ValueError(f"{name} has {len(values)} entries, but sources has {len(origins)}")
        if isinstance(finals, Mapping):
            ends = as_indices("the states of finals", list(finals), states)
            dense = np.full(1 + max(s.max(initial=0) for s in (origins, fields[-1], ends)), np.inf, np.float32)
            dense[ends] = _weights("the weights of finals", list(finals.values()))
        assert dense is not None
        fst = Fst(origins, pack_arcs(*fields), dense, start, as_table("words", words))
        return cls._from_fst(fst, columns, acoustic_scale, blank=blank, separator=separator, word_starts=word_starts)

    def _tensors_on(self, device: torch.device) -> GraphTensors:
        arrays = self.fst.arc_offsets, self.fst.arcs, self.fst.finals, self.word_table.alphabet.columns
        return GraphTensors._make(torch.from_numpy(array).to(device) for array in arrays)

    def to(self, device: str | torch.device) -> "Graph":
        """The graph on another device, where its searches will run. A device without kernels means the CPU."""
        device = torch.device(device)
        device = torch.empty(0, device=device).device if device.type == "cuda" else torch.device("cpu")
        if device == self.device:
            return self
        moved = copy.copy(self)
        moved.tensors = self._tensors_on(device)
        return moved

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the graph with its words and options, atomically. `read` maps the file into memory."""
        graph_file.write(Path(path), self.fst, self.word_table, self.acoustic_scale, overwrite=overwrite)

    def columns_of(self, labels: Iterable[int]) -> Array:
        """The column of the scores that each input label reads, such as those of `Hypothesis.labels`."""
        return self.word_table.alphabet.columns_of(labels)

    @property
    def device(self) -> torch.device:
        return self.tensors.arcs.device

    @property
    def num_states(self) -> int:
        return len(self.fst.finals)

    @property
    def num_arcs(self) -> int:
        return len(self.fst.arcs) - 1

    @property
    def words(self) -> Mapping[int, str] | None:
        """The name of each word id, if the graph has names."""
        return None if self.word_table.words is None else MappingProxyType(self.word_table.words)

    def __repr__(self) -> str:
        return f"Graph({self.num_states:,} states, {self.num_arcs:,} arcs, on {self.device})"


def read_for_model(
    given: Graph | str | os.PathLike[str], words: Symbols | None, vocabulary: Vocabulary, encoding: str | None = None
) -> Graph:
    """A graph or its file, checked against a model's tokens, which supply the blank and word edges that it lacks."""
    if isinstance(given, Graph):
        name, graph = "the graph", given
    else:
        name, graph = str(given), Graph.read(given, words, encoding=encoding)
    alphabet, size = graph.word_table.alphabet, len(vocabulary.names)
    if graph.words is None:
        raise ValueError(f"{name}: has no names for its words: give its words.txt (--words)")
    if graph.num_columns > size:
        raise ValueError(f"{name}: reads {graph.num_columns} columns, but the model has {size}")
    if alphabet.blank not in (None, vocabulary.blank):
        raise ValueError(f"{name}: its blank is column {alphabet.blank}, but the model's is {vocabulary.blank}")
    for token, column in vocabulary.ordinary.items():
        if (own := (alphabet.tokens or ())[column : column + 1]) and own[0].casefold() != token.casefold():
            raise ValueError(f"{name}: is for another model: its token {column} is {own[0]!r}, not {token!r}")
    if alphabet.tokens is not None:
        alphabet = alphabet._replace(tokens=alphabet.tokens + vocabulary.names[len(alphabet.tokens) :])
    elif alphabet.blank is None or not alphabet.has_word_edges:
        alphabet = Alphabet.from_options(
            len(alphabet.columns) - 1,
            alphabet.columns,
            blank=vocabulary.blank,
            separator=vocabulary.separator,
            word_starts=vocabulary.word_starts,
        )
    graph = copy.copy(graph)
    # A transcript needs times, so a model that marks no word edges has its words cut at their labels.
    graph.word_table = graph.word_table._replace(alphabet=alphabet, has_spans=True)
    return graph


def summary(graph: Graph) -> dict[str, str]:
    """A graph's size, and what it knows of its labels."""
    fst, alphabet = graph.fst, graph.word_table.alphabet
    epsilons = np.count_nonzero(fst.arcs[:-1, ILABEL] == 0)
    return {
        "states": f"{graph.num_states:,}, of which {np.isfinite(fst.finals).sum():,} are final",
        "arcs": f"{graph.num_arcs:,}, and at most {np.diff(fst.arc_offsets[:-1:2]).max():,} from one state",
        "epsilons": f"{epsilons:,}, {'with' if fst.cyclic else 'without'} cycles",
        "columns": f"{graph.num_columns:,}",
        "blank": "not known" if alphabet.blank is None else f"column {alphabet.blank}",
        "scale": f"{graph.acoustic_scale:g}",
        "words": "not named" if graph.words is None else f"{len(graph.words.keys() - {0}):,}",
        "open": "yes: it spells unknown words" if alphabet.spells(fst.arcs[:, ILABEL]) else "no",
        "memory": f"{sum(table.nbytes for table in graph.tensors) / 1e6:,.1f} MB",
    }
