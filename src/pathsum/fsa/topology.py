"""CTC's rule applied to an acceptor of tokens, which makes it an acceptor of frames."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pathsum._core import checks, dispatch
from pathsum._core.indexing import Array
from pathsum.fsa.acceptor import Fsa, check_shapes, from_host, to_host
from pathsum.fsa.arcs import MAX_LABELS, Arcs, ArcsBySource


def is_compact(topology: str) -> bool:
    if topology not in ("standard", "compact"):
        raise ValueError(f"topology must be 'standard' or 'compact', not {topology!r}")
    return topology == "compact"


def as_column(name: str, column: int) -> int:
    """A graph does not know the size of the vocabulary, so a column cannot count from the end."""
    return checks.int_in_range(name, column, 0, MAX_LABELS - 1)


class Expansion(NamedTuple):
    arcs: Arcs
    """Sorted by source."""
    state_origins: Array
    """In rising order. Each old state's blank state is the first of those that it became."""
    arc_origins: Array
    """The arc that each one begins, or one past the last for those that read a blank or repeat a token."""


def expand(arcs: Arcs, blank: int, compact: bool) -> Expansion:
    """A state becomes one for the blank, and one for each token that enters it. Each has a loop that repeats its token.

    A token's state leads on to the blank's. All have the old state's arcs, but for those that would repeat their token.
    """
    states, count = len(arcs.finals), len(arcs.labels)
    aux = np.zeros(count, np.int64) if arcs.aux_labels is None else arcs.aux_labels
    keys = np.concatenate([[np.arange(states), *np.full((2, states), -1)], [arcs.destinations, arcs.labels, aux]], 1)
    order = np.lexsort(keys[::-1])
    is_new = np.concatenate([[True], np.diff(keys[:, order]).any(0)])
    number = np.empty_like(order)
    number[order] = np.cumsum(is_new) - 1
    origins, tokens, state_aux = keys[:, order[is_new]]

    by_source = ArcsBySource(arcs.sources, np.arange(count), states)
    owner, arc = by_source.leaving(origins, "under CTC's rule the graph would have at least")
    if not compact:
        differs = tokens[owner] != arcs.labels[arc]
        owner, arc = owner[differs], arc[differs]
    every, spoken = np.arange(len(origins)), np.flatnonzero(tokens >= 0)
    order = np.argsort(sources := np.concatenate([every, spoken, owner]), kind="stable")
    destinations = np.concatenate([every, number[origins[spoken]], number[states + arc]])[order]
    arc = np.concatenate([np.full(len(every) + len(spoken), count), arc])[order]
    expanded = Arcs(
        sources[order], destinations, np.where(tokens < 0, blank, tokens)[destinations],
        np.append(arcs.weights, 0.0)[arc], arcs.finals[origins],
        None if arcs.aux_labels is None else state_aux[destinations],
    )  # fmt: skip
    return Expansion(expanded, origins, arc)


def _composition(acceptor: Fsa, blank: int, compact: bool) -> tuple[Fsa, Tensor, Tensor]:
    """The new graph, and the origins of its states and its arcs on the weights' device."""
    arcs = to_host(acceptor)
    for arc in np.flatnonzero(arcs.labels == blank):
        raise ValueError(f"arc {arc} has the label {blank}, which is the blank: this graph must read tokens only")
    expanded, *origins = expand(arcs, blank, compact)
    with torch.inference_mode(False):
        state_origins, arc_origins = (torch.from_numpy(each).to(acceptor.device) for each in origins)
        return from_host(expanded), state_origins, arc_origins


def _take(values: Tensor, index: Tensor) -> Tensor:
    return values.to(index.device, torch.float64)[index]


def compose_ctc(acceptor: Fsa, blank: int = 0, topology: str = "standard") -> Fsa:
    """From an acceptor of tokens to one of frames: a token may last, and blanks may come anywhere.

    Gradients reach the acceptor's weights. The arcs are worked out once, so a call in each training step is cheap.

    Args:
        topology: in "standard", equal neighbours need a blank between them. In "compact" they do not.

    >>> compose_ctc(Fsa.from_arcs([0, 1], [1, 2], [7, 7], [0.0, 0.0], {2: 0.0}))
    Fsa(5 states, 9 arcs, on cpu)
    """
    if not isinstance(acceptor, Fsa):
        raise TypeError(f"acceptor must be an Fsa, not {type(acceptor).__name__}")
    check_shapes(acceptor)
    blank, compact = as_column("blank", blank), is_compact(topology)
    if (key := (blank, compact, str(acceptor.device))) not in acceptor.compositions:
        acceptor.compositions[key] = dispatch.untraced(_composition)(acceptor, blank, compact)
    graph, states, arcs = acceptor.compositions[key]
    return graph.with_weights(_take(F.pad(acceptor.weights, (0, 1)), arcs), _take(acceptor.finals, states))
