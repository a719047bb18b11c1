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
from pathsum.kernels.wfst.layout import LABEL, SILENT, WORD, Tables
from pathsum.text.symbols import Symbols, as_table
from pathsum.text.vocabulary import Vocabulary, folded
from pathsum.wfst import fst_text, openfst, saved
from pathsum.wfst.alphabet import Alphabet, as_indices
from pathsum.wfst.arcs import MAX_LABELS, MAX_STATES, Array, Fst, Layout, rows
from pathsum.wfst.word_table import WordTable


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
        used = arcs[:, WORD]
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

    def __init__(self, layout: Layout, alphabet: Alphabet, words: dict[int, str] | None, acoustic_scale: float) -> None:
        self.acoustic_scale = acoustic_scale
        _check_named(layout.arcs, words)
        self._layout, self._alphabet, self._words = layout, alphabet, words
        self._folded: dict[str, list[int]] | None = None
        self._most_column = int(alphabet.columns.max())
        self._tables = self._tables_on(torch.device("cpu"))
        self._has_spans = alphabet.blank is not None and (
            alphabet.has_word_edges or not layout.delays_words(alphabet.roles & SILENT != 0)
        )

    @staticmethod
    def _of(fst: Fst, scale: float | None, *options: Any) -> "Graph":
        layout = Layout.of(fst)
        return Graph(
            layout,
            Alphabet.of(int(layout.arcs[:, LABEL].max()), *options),
            fst.words,
            1.0 if scale is None else as_acoustic_scale(scale),
        )

    @staticmethod
    def read(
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
        """Read a file that `save` wrote, or OpenFst's binary or text form. It may be packed by gzip or xz.

        `tokens` names the input labels, for a text file that has names in place of numbers.

        Raises:
            ValueError: for a file that is damaged or of another kind, or a graph with a negative epsilon cycle.
        """
        names, inputs = as_table("words", words, encoding), as_table("tokens", tokens, encoding)
        word_starts = list(word_starts)
        with reading.open_compressed(Path(path)) as file:
            head = file.peek(len(saved.MAGIC))
            if head.startswith(saved.MAGIC):
                if word_starts or any(
                    option is not None for option in (words, tokens, columns, blank, separator, acoustic_scale)
                ):
                    raise ValueError("is a saved graph, which holds its own words and options: give none")
                return Graph(*saved.read(file, isinstance(file, io.BufferedReader) and file.seekable()))
            if head.startswith(openfst.MAGIC):
                fst = openfst.read(file)
            elif head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] in b"0123456789":
                fst = fst_text.read(file, inputs, names, encoding)
            else:
                raise ValueError("is not a graph: neither pathsum's own file, nor OpenFst's binary or text form")
            return Graph._of(
                fst._replace(words=names or fst.words), acoustic_scale, columns, blank, separator, word_starts
            )

    @staticmethod
    def from_arcs(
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
        fst = Fst(origins, rows(*fields), dense, start, as_table("words", words))
        return Graph._of(fst, acoustic_scale, columns, blank, separator, word_starts)

    @property
    def _vocabulary(self) -> WordTable:
        return WordTable(self._alphabet, self._words, self._has_spans)

    def _ids_by_folded_name(self) -> dict[str, list[int]]:
        if self._folded is None:
            table: dict[str, list[int]] = {}
            for key, name in (self._words or {}).items():
                if 0 < key < 2**31:
                    table.setdefault(folded(name), []).append(key)
            self._folded = table
        return self._folded

    def _tables_on(self, device: torch.device) -> Tables:
        return Tables._make(torch.from_numpy(table).to(device) for table in (*self._layout[:3], self._alphabet.columns))

    def to(self, device: str | torch.device) -> "Graph":
        """The graph on another device, where its searches will run. A device without kernels means the CPU."""
        device = torch.device(device)
        device = torch.empty(0, device=device).device if device.type == "cuda" else torch.device("cpu")
        if device == self.device:
            return self
        moved = copy.copy(self)
        moved._tables = self._tables_on(device)
        return moved

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the graph with its words and options, whole or not at all. `read` maps the file into memory."""
        saved.write(Path(path), self._layout, self._alphabet, self._words, self.acoustic_scale, overwrite)

    def columns_of(self, labels: Iterable[int]) -> Array:
        """The column of the scores that each input label reads, such as those of `Hypothesis.labels`."""
        return self._alphabet.columns_of(labels)

    @property
    def device(self) -> torch.device:
        return self._tables.arcs.device

    @property
    def num_states(self) -> int:
        return len(self._layout.finals)

    @property
    def num_arcs(self) -> int:
        return len(self._layout.arcs) - 1

    @property
    def words(self) -> Mapping[int, str] | None:
        """The name of each word id, if the graph has names."""
        return None if self._words is None else MappingProxyType(self._words)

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
    alphabet, size = graph._alphabet, len(vocabulary.names)
    if graph.words is None:
        raise ValueError(f"{name}: has no names for its words: give its words.txt (--words)")
    if graph._most_column >= size:
        raise ValueError(f"{name}: reads {graph._most_column + 1} columns, but the model has {size}")
    if alphabet.blank not in (None, vocabulary.blank):
        raise ValueError(f"{name}: its blank is column {alphabet.blank}, but the model's is {vocabulary.blank}")
    for token, column in vocabulary.ordinary.items():
        if (own := (alphabet.tokens or ())[column : column + 1]) and own[0].casefold() != token.casefold():
            raise ValueError(f"{name}: is for another model: its token {column} is {own[0]!r}, not {token!r}")
    graph = copy.copy(graph)
    if alphabet.tokens is not None:
        graph._alphabet = alphabet._replace(tokens=alphabet.tokens + vocabulary.names[len(alphabet.tokens) :])
    elif alphabet.blank is None or not alphabet.has_word_edges:
        graph._alphabet = Alphabet.of(
            len(alphabet.columns) - 1, alphabet.columns, vocabulary.blank, vocabulary.separator, vocabulary.word_starts
        )
    graph._has_spans = True  # A model that marks no word edges has its words cut at their labels.
    return graph


def summary(graph: Graph) -> dict[str, str]:
    """A graph's size, and what it knows of its labels."""
    layout, alphabet = graph._layout, graph._alphabet
    epsilons = np.count_nonzero(layout.arcs[:-1, LABEL] == 0)
    return {
        "states": f"{graph.num_states:,}, of which {np.isfinite(layout.finals).sum():,} are final",
        "arcs": f"{graph.num_arcs:,}, and at most {np.diff(layout.bounds[:-1:2]).max():,} from one state",
        "epsilons": f"{epsilons:,}, {'with' if layout.cyclic else 'without'} cycles",
        "columns": f"{graph._most_column + 1:,}",
        "blank": "not known" if alphabet.blank is None else f"column {alphabet.blank}",
        "scale": f"{graph.acoustic_scale:g}",
        "words": "not named" if graph.words is None else f"{len(graph.words.keys() - {0}):,}",
        "open": "yes: it spells unknown words" if alphabet.spells(layout.arcs[:, LABEL]) else "no",
        "memory": f"{sum(table.nbytes for table in graph._tables) / 1e6:,.1f} MB",
    }
