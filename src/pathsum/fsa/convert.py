"""The arcs of a text, a decoding graph or a language model."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import torch

from pathsum._core.indexing import Array, as_indices
from pathsum.fsa.arcs import EPSILON, MAX_LABELS, Arcs, check_size, starting_at
from pathsum.kernels.wfst.layout import ILABEL, NEXTSTATE, OLABEL, WEIGHT, GraphTensors
from pathsum.text import fst_text
from pathsum.text.ngram import NgramLM


class DecodingGraph(Protocol):
    """A `pathsum.wfst.Graph`."""

    tensors: GraphTensors


def _outputs_if_kept(labels: Array, outputs: Array) -> Array | None:
    """An output on an epsilon arc would be lost with it."""
    return None if (outputs[labels == EPSILON] > 0).any() else outputs


def _columns_of(text: fst_text.TextFst, columns: Any) -> Array:
    """By OpenFst's rule: label 0 is epsilon."""
    if columns is None:
        return text.inputs - 1
    given = columns.tolist() if hasattr(columns, "tolist") else list(columns)
    for i in np.flatnonzero(text.inputs >= len(given)):
        raise ValueError(f"line {text.lines[i]}: has the label {text.inputs[i]}, but columns has {len(given)} entries")
    table = as_indices("columns", [0, *given[1:]], MAX_LABELS)
    table[0] = EPSILON
    return table[text.inputs]


def _check_final_arcs(text: fst_text.TextFst) -> None:
    """In k2's text the arcs into the final state, and no others, have the label −1."""
    is_final = np.isfinite(text.finals)
    for i in np.flatnonzero(((text.inputs == -1) != is_final[text.destinations]) | is_final[text.sources]):
        raise ValueError(
            f"line {text.lines[i]}: is an arc from state {text.sources[i]} to {text.destinations[i]} with the label "
            f"{text.inputs[i]}, but in k2's text the label -1 marks the arcs into the final state, and none leaves it"
        )
    if not is_final.any():
        raise ValueError("is cut short: k2's text ends in a line with its final state")


def from_text(
    file: Any, format: str, acceptor: bool, tokens: Mapping[int, str] | None, columns: Any, encoding: str | None
) -> Arcs:
    text = fst_text.read(file, tokens, tokens, encoding, fst_text.Dialect(1 if acceptor else 2, format == "k2"))
    if format == "k2":
        _check_final_arcs(text)
    labels = text.inputs if format == "k2" else _columns_of(text, columns)
    for i in np.flatnonzero(labels >= MAX_LABELS):
        raise ValueError(f"line {text.lines[i]}: has the label {text.inputs[i]}, but scores have at most 2**30 columns")
    outputs = None if acceptor else _outputs_if_kept(labels, text.outputs)
    arcs = Arcs(text.sources, text.destinations, labels, 0.0 - text.costs, 0.0 - text.finals, outputs)
    return starting_at(arcs, 0 if format == "k2" else text.start)


def to_text(arcs: Arcs, format: str) -> str:
    """Arcs are sorted by source, as k2 demands."""
    order, finals = np.argsort(arcs.sources, kind="stable"), np.flatnonzero(arcs.finals != -np.inf)
    labels, weights = (arcs.labels, arcs.weights) if format == "k2" else (arcs.labels + 1, 0.0 - arcs.weights)
    outputs = () if arcs.aux_labels is None else (np.maximum(arcs.aux_labels, 0),)
    fields = arcs.sources, arcs.destinations, labels, *outputs, weights
    lines = list(zip(*(field[order].tolist() for field in fields), strict=True))
    if format == "k2":
        end, marks = len(arcs.finals), (-1,) * (1 + len(outputs))
        lines += [(state, end, *marks, arcs.finals[state].item()) for state in finals.tolist()] + [(end,)]
    else:
        lines += [(state, 0.0 - arcs.finals[state].item()) for state in finals.tolist()]
    lines.sort(key=lambda line: line[0])
    if format != "k2" and (not lines or lines[0][0] != 0):
        lines.insert(0, (0, "Infinity"))  # The first line names the start.
    return "".join(" ".join(map(str, line)) + "\n" for line in lines)


def from_graph(graph: DecodingGraph) -> Arcs:
    offsets, table, finals, columns = (tensor.cpu().numpy() for tensor in graph.tensors)
    check_size(len(finals), len(table) - 1)
    sources = np.repeat(np.arange(len(finals)), np.diff(offsets[: 2 * len(finals) + 1 : 2]))
    arcs, start = table[:-1], int(table[-1, NEXTSTATE])
    labels, costs = columns[arcs[:, ILABEL]], arcs.view(np.float32)[:, WEIGHT]
    outputs = _outputs_if_kept(labels, arcs[:, OLABEL])
    return starting_at(Arcs(sources, arcs[:, NEXTSTATE], labels, 0.0 - costs, 0.0 - finals, outputs), start)


def from_ngram(lm: NgramLM, tokens: Mapping[int, str]) -> Arcs:
    """The states that the tokens reach, each with one arc for each token. The model's lookup does the backing off."""
    lm, columns = lm.to("cpu"), np.array(list(tokens), np.int64)
    words = np.array(lm.word_ids(tokens.values()), np.int64)
    is_read = (words != lm.bos_id) & (words != lm.eos_id)
    columns, words = columns[is_read], words[is_read]
    if (words == lm.unk_id).all():
        raise ValueError(
            f"the language model has none of the tokens, such as {', '.join(map(repr, list(tokens.values())[:3]))}: "
            "give Fsa.from_ngram their names as the model spells them"
        )
    number, levels, steps = np.full(lm.num_states, -1), [np.array([lm.start_state])], []
    while len(states := levels[-1]):
        known = sum(map(len, levels))
        check_size(known, known * len(words), "with an arc for each token from each state, the model has at least")
        number[states] = np.arange(known - len(states), known)
        steps.append([each.numpy().ravel() for each in lm.advance(torch.from_numpy(states[:, None]), words.tolist())])
        levels.append(np.unique(steps[-1][1][number[steps[-1][1]] < 0]))
    (weights, following), states = map(np.concatenate, zip(*steps, strict=True)), np.concatenate(levels)
    finals = lm.final_log_probs(torch.from_numpy(states)).numpy()
    return Arcs(
        np.repeat(number[states], len(words)), number[following], np.tile(columns, len(states)), weights, finals
    )
