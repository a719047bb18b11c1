"""A weighted acceptor."""

import io
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pathsum._core import checks, reading, writing
from pathsum._core.indexing import as_indices
from pathsum.fsa import convert, drawing
from pathsum.fsa.arcs import MAX_LABELS, MAX_STATES, Arcs, check_size
from pathsum.text.ngram import NgramLM
from pathsum.text.symbols import Symbols, as_table


def _as_weights(name: str, values: Any) -> Tensor:
    """A float tensor stays itself, so that gradients and an optimiser's steps reach it."""
    try:
        if isinstance(values, (list, tuple)) and any(isinstance(value, Tensor) for value in values):
            device = next(value.device for value in values if isinstance(value, Tensor))
            values = torch.stack([torch.as_tensor(value, dtype=torch.float64, device=device) for value in values])
        weights = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, np.float64))
    except (TypeError, ValueError, RuntimeError):
        weights = torch.zeros(())
    if weights.dim() != 1 or weights.is_complex():
        raise TypeError(f"{name} must be a list of numbers")
    return weights if weights.dtype in checks.FLOATS else weights.double()


def _dense_finals(finals: Mapping[int, Any], states: int) -> Tensor:
    ends = torch.from_numpy(as_indices("the states of finals", list(finals), MAX_STATES)).long()
    given = _as_weights("the weights of finals", list(finals.values()))
    size = max([states - 1, *ends.tolist()]) + 1
    return given.new_full((size,), -math.inf).index_put((ends.to(given.device),), given)


def _check_format(format: str) -> None:
    if format not in ("openfst", "k2"):
        raise ValueError(f"format must be 'openfst' or 'k2', not {format!r}")


class Fsa:
    """A weighted acceptor that starts in state 0. Each arc takes one frame, and reads the column of its label.

    Make one with `from_arcs`, `from_text`, `read`, `from_graph` or `from_ngram`. Its arcs never change.

    Attributes:
        weights: each arc's log-probability. They need not be normalised, and may require gradients.
        finals: each state's final weight, likewise; −inf where it is not final.
    """

    def __init__(self, table: Tensor, weights: Tensor, finals: Tensor, aux_labels: Tensor | None = None) -> None:
        self.weights, self.finals = weights, finals
        # The other attributes are for the modules of this package. They stay on the host.
        self.table, self.aux_table, self.num_states = table, aux_labels, finals.shape[0]
        self.compositions: dict[tuple[int, bool, str], tuple[Fsa, Tensor, Tensor]] = {}

    @classmethod
    def from_arcs(
        cls,
        sources: ArrayLike | Tensor,
        destinations: ArrayLike | Tensor,
        labels: ArrayLike | Tensor,
        weights: ArrayLike | Tensor,
        finals: Mapping[int, float | Tensor] | ArrayLike | Tensor,
        *,
        aux_labels: ArrayLike | Tensor | None = None,
    ) -> "Fsa":
        """Make an acceptor from four lists, arrays or tensors that have an entry for each arc, in any order.

        Args:
            finals: maps each final state to its weight, or lists every state's weight, −inf where it is not final.
            aux_labels: a whole number for each arc, such as a word. pathsum only carries it along.

        Raises:
            ValueError: names the first arc with a bad state, label or weight.

        >>> arcs = [(0, 0, 0, -0.1), (0, 1, 2, -2.3), (1, 1, 2, 0.0)]
        >>> Fsa.from_arcs(*zip(*arcs), {1: 0.0})
        Fsa(2 states, 3 arcs, on cpu)
        """
        dense = None if isinstance(finals, Mapping) else _as_weights("finals", finals)
        if dense is not None and not 0 < len(dense) <= MAX_STATES:
            raise ValueError(f"finals lists {len(dense):,} states, but an Fsa has from 1 to {MAX_STATES:,}")
        limit = MAX_STATES if dense is None else len(dense)
        given = {
            "sources": as_indices("sources", sources, limit, item="arc"),
            "destinations": as_indices("destinations", destinations, limit, item="arc"),
            "labels": as_indices("labels", labels, MAX_LABELS, item="arc"),
        }
        table, arc_weights = list(given.values()), _as_weights("weights", weights)
        aux = None if aux_labels is None else as_indices("aux_labels", aux_labels, least=-(2**31), item="arc")
        for name, values in {**given, "weights": arc_weights, "aux_labels": aux}.items():
            if values is not None and len(values) != len(table[0]):
                raise ValueError(f"{name} has {len(values)} entries, but sources has {len(table[0])}")
        if isinstance(finals, Mapping):
            dense = _dense_finals(finals, 1 + int(max(ends.max(initial=0) for ends in table[:2])))
        assert dense is not None
        check_size(len(dense), len(arc_weights))
        for kind, weighed in ("arc", arc_weights), ("final state", dense):
            for (i,) in (~(weighed < math.inf)).nonzero()[:1].tolist():
                raise ValueError(f"{kind} {i} has the weight {weighed[i].item()}, but a weight is finite or -inf")
        on_host = torch.from_numpy(np.stack(table)), None if aux is None else torch.from_numpy(aux)
        return cls(on_host[0], arc_weights, dense.to(arc_weights.device), on_host[1])

    @classmethod
    def from_text(
        cls,
        text: str,
        format: str = "openfst",
        *,
        acceptor: bool | None = None,
        tokens: Symbols | None = None,
        columns: ArrayLike | None = None,
    ) -> "Fsa":
        """Parse OpenFst's text or k2's. Epsilons are removed, and the start becomes state 0.

        Args:
            format: in "openfst", weights are costs, label 0 is epsilon, and label i reads column i − 1. In "k2",
                weights are scores, label i reads column i, and the label −1 leads to the final state.
            acceptor: whether an arc has one label or two. By default it has one in k2 and two in OpenFst, as in their
                own readers. The second ones become `aux_labels`, unless an epsilon arc has one.
            tokens: the labels' names, for a text that has names in place of numbers.
            columns: for OpenFst, the column that each label reads. Entry 0 is not used.

        >>> Fsa.from_text("0 0 0 -0.1\\n0 1 2 -2.3\\n1 2 -1 0\\n2", "k2").labels
        tensor([0, 2])
        """
        if not isinstance(text, str):
            raise TypeError(f"text must be a string, not {type(text).__name__}: Fsa.read takes a file")
        return cls._parse(io.BufferedReader(io.BytesIO(text.encode())), format, acceptor, tokens, columns, None)

    @classmethod
    def read(
        cls,
        path: str | os.PathLike[str],
        format: str = "openfst",
        *,
        acceptor: bool | None = None,
        tokens: Symbols | None = None,
        columns: ArrayLike | None = None,
        encoding: str | None = None,
    ) -> "Fsa":
        """`from_text` for a file, which may be compressed by gzip or xz."""
        _check_format(format)
        names = as_table("tokens", tokens, encoding)
        with reading.open_compressed(Path(path)) as file:
            if file.peek(4).startswith(b"\xd6\xfd\xb2\x7e"):
                raise ValueError("is in OpenFst's binary form: use Fsa.from_graph(pathsum.wfst.Graph.read(path))")
            return cls._parse(file, format, acceptor, names, columns, encoding)

    @classmethod
    def _parse(
        cls, file: Any, format: str, acceptor: bool | None, tokens: Any, columns: Any, encoding: str | None
    ) -> "Fsa":
        _check_format(format)
        if format == "k2" and columns is not None:
            raise ValueError("columns is for OpenFst's text: in k2's, label i reads column i")
        acceptor = format == "k2" if acceptor is None else acceptor
        return from_host(convert.from_text(file, format, acceptor, as_table("tokens", tokens), columns, encoding))

    @classmethod
    def from_graph(cls, graph: convert.DecodingGraph) -> "Fsa":
        """The acceptor of a `pathsum.wfst.Graph`'s input side, with its costs negated and its epsilons removed.

        The graph's words become `aux_labels`, unless an epsilon arc has one. Its acoustic scale is not applied.
        """
        if not hasattr(graph, "tensors"):
            raise TypeError(f"graph must be a pathsum.wfst.Graph, not {type(graph).__name__}")
        return from_host(convert.from_graph(graph))

    @classmethod
    def from_ngram(cls, lm: NgramLM, tokens: Symbols | int, blank: int | None = 0) -> "Fsa":
        """The acceptor of a language model over tokens. Each sequence has one path, with the model's own score.

        So every state has an arc for every token. A token that the model lacks scores as its <unk>.

        Args:
            tokens: the name of each column in the model; or the number of columns, if its words are their numbers.
            blank: a column that gets no arcs, or None.
        """
        if not isinstance(lm, NgramLM):
            raise TypeError(f"lm must be an NgramLM, not {type(lm).__name__}")
        if isinstance(tokens, int):
            tokens = list(map(str, range(checks.int_in_range("tokens", tokens, 1, MAX_STATES))))
        if not (names := as_table("tokens", tokens)):
            raise ValueError("tokens is empty")
        if blank is not None:
            names.pop(checks.blank_index(blank, max(names) + 1), None)
        return from_host(convert.from_ngram(lm, names))

    @property
    def num_arcs(self) -> int:
        return self.table.shape[1]

    @property
    def device(self) -> torch.device:
        """That of the weights."""
        return self.weights.device

    @property
    def sources(self) -> Tensor:
        return self.table[0].to(self.device, torch.int64)

    @property
    def destinations(self) -> Tensor:
        return self.table[1].to(self.device, torch.int64)

    @property
    def labels(self) -> Tensor:
        return self.table[2].to(self.device, torch.int64)

    @property
    def aux_labels(self) -> Tensor | None:
        return None if self.aux_table is None else self.aux_table.to(self.device, torch.int64)

    def with_weights(self, weights: Tensor, finals: Tensor | None = None) -> "Fsa":
        """The same arcs with other weights, such as a model's. It costs nothing, and no value is checked."""
        other = Fsa(self.table, weights, self.finals, self.aux_table)
        other.finals, other.num_states = self.finals if finals is None else finals, self.num_states
        other.compositions = self.compositions
        check_shapes(other)
        return other

    def to(self, device: str | torch.device) -> "Fsa":
        """With its weights on a device, which saves a copy in each call. A device without kernels means the CPU."""
        device = device if torch.device(device).type == "cuda" else "cpu"
        return self.with_weights(self.weights.to(device), self.finals.to(device))

    def to_text(self, format: str = "openfst") -> str:
        """The text that `from_text` reads: an acceptor's, unless there are `aux_labels`. A negative one becomes 0."""
        _check_format(format)
        return convert.to_text(to_host(self), format)

    def draw(self, path: str | os.PathLike[str], tokens: Symbols | None = None, *, overwrite: bool = False) -> None:
        """Write a .dot file, or through Graphviz's program `dot` a .svg, .png or .pdf."""
        data = drawing.render(to_host(self), as_table("tokens", tokens) or {}, Path(path).suffix[1:].lower())
        writing.write_bytes(Path(path), data, overwrite=overwrite)

    def _repr_svg_(self) -> str | None:
        """For notebooks."""
        arcs = to_host(self)
        return drawing.render(arcs, {}, "svg").decode() if drawing.can_render(arcs) else None

    def __repr__(self) -> str:
        return f"Fsa({self.num_states:,} states, {self.num_arcs:,} arcs, on {self.device})"


def check_shapes(fsa: Fsa) -> None:
    """Raise unless `weights` and `finals` fit the arcs and states."""
    for name, values, count in ("weights", fsa.weights, fsa.num_arcs), ("finals", fsa.finals, fsa.num_states):
        checks.check_float(name, values)
        if values.shape != (count,):
            raise ValueError(f"{name} has shape {tuple(values.shape)}, but this Fsa needs ({count},)")


def from_host(arcs: Arcs) -> Fsa:
    """For arcs that are known to be good, and have no epsilons."""
    check_size(len(arcs.finals), len(arcs.labels))
    weights, finals = (torch.from_numpy(each.astype(np.float64)) for each in (arcs.weights, arcs.finals))
    aux = None if arcs.aux_labels is None else torch.from_numpy(arcs.aux_labels.astype(np.int32))
    return Fsa(torch.from_numpy(np.array(arcs[:3], np.int32)), weights, finals, aux)


def to_host(fsa: Fsa) -> Arcs:
    (sources, destinations, labels), (weights, finals) = fsa.table.numpy(), checks.to_host(fsa.weights, fsa.finals)
    return Arcs(
        sources, destinations, labels, weights, finals, None if fsa.aux_table is None else fsa.aux_table.numpy()
    )
