"""From a list of arcs to the tables that the search reads, with the checks that make reading them safe."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pathsum import kernels
from pathsum._core.indexing import ranges
from pathsum.kernels.wfst.layout import ILABEL, NEXTSTATE, OLABEL, WEIGHT
from pathsum.text import fst_text

Array = NDArray[Any]

MAX_STATES = fst_text.MAX_STATES
MAX_ARCS = 2 * 10**9
MAX_LABELS = 2**24


def host_kernels() -> Any:
    return kernels.on_host("wfst.cpu_fst")


def pack_arcs(labels: Array, words: Array, weights: Array, destinations: Array) -> Array:
    table = np.empty((len(labels), 4), np.int32)
    table[:, ILABEL], table[:, OLABEL], table[:, NEXTSTATE] = labels, words, destinations
    weights_of(table)[:] = weights
    return table


def weights_of(arcs: Array) -> Array:
    return arcs.view(np.float32)[:, WEIGHT]


def check_size(states: int, arcs: int) -> None:
    if states > MAX_STATES or arcs > MAX_ARCS:
        raise ValueError(
            f"has {states:,} states and {arcs:,} arcs, but a graph may have {MAX_STATES:,} and {MAX_ARCS:,}"
        )


def check_arcs(arcs: Array, finals: Array) -> None:
    """Raise for the first arc or final weight that is out of range."""
    states, unsigned = len(finals), arcs.view(np.uint32)
    for field, limit, fault in [
        (NEXTSTATE, states, f"leads to state {{}}, but the graph has {states} states"),
        (ILABEL, MAX_LABELS, "has the input label {}, but a label is from 0 to 2**24 − 1"),
        (OLABEL, 2**31, "has the output label {}, but a label is 0 or more"),
    ]:
        if len(arcs) and unsigned[:, field].max() >= limit:
            arc = np.argmax(unsigned[:, field] >= limit)
            raise ValueError(f"arc {arc} {fault.format(arcs[arc, field])}")
    for name, weights in [("arc", weights_of(arcs)), ("final state", finals)]:
        if not weights.min(initial=0) > -np.inf:
            place = np.argmin(weights > -np.inf)
            raise ValueError(f"{name} {place} has the weight {weights[place]}, but a weight is finite or +inf")


class Fst(NamedTuple):
    """A transducer as a file holds it, unchecked."""

    sources: Array
    arcs: Array
    finals: Array
    start: int
    words: dict[int, str] | None = None

    @staticmethod
    def from_text(text: fst_text.TextFst) -> "Fst":
        arcs = pack_arcs(text.inputs, text.outputs, text.costs, text.destinations)
        return Fst(text.sources, arcs, text.finals.astype(np.float32), text.start)


class EpsilonCycles(NamedTuple):
    """A graph's epsilon arcs, where some form a cycle, in an order in which costs settle quickly."""

    sources: Array
    indices: Array
    states: int

    @staticmethod
    def if_cyclic(arc_offsets: Array, arcs: Array) -> "EpsilonCycles | None":
        states = len(arc_offsets) // 2
        order, stack = np.empty(states, np.int64), np.empty((states, 2), np.int32)
        count, is_cyclic = host_kernels().epsilon_order(arc_offsets, arcs, order, stack, np.zeros(states, np.int8))
        if not is_cyclic:
            return None
        order = order[:count]
        degrees = arc_offsets[2 * order + 2] - arc_offsets[2 * order + 1]
        return EpsilonCycles(np.repeat(order, degrees), ranges(arc_offsets[2 * order + 1], degrees), states)

    def negative_at(self, arcs: Array, extra: Array | float = 0.0) -> int | None:
        """A state on a cycle whose weights, each with its `extra`, add up to less than 0."""
        own = arcs[self.indices]
        weights = weights_of(own) + np.asarray(extra, np.float32)
        scratch = np.zeros(self.states), np.full((2, self.states), -1, np.int64)
        state = host_kernels().negative_cycle(self.sources, own[:, NEXTSTATE].copy(), weights, *scratch)
        return None if state < 0 else int(state)


class ConstFst(NamedTuple):
    """The host's side of `GraphTensors`. Every index in it is within range, and no epsilon cycle is negative."""

    arc_offsets: Array
    arcs: Array
    finals: Array
    cyclic: EpsilonCycles | None

    def delays_words(self, is_silent: Array) -> bool:
        """Whether some path reads a token before its first word's label, as in a determinised graph."""
        states = np.array([len(self.finals)])
        seen = set(states.tolist())
        while len(states):
            arcs = self.arcs[
                ranges(self.arc_offsets[2 * states], self.arc_offsets[2 * states + 2] - self.arc_offsets[2 * states])
            ]
            wordless = arcs[arcs[:, OLABEL] == 0]
            if not is_silent[wordless[:, ILABEL]].all():
                return True
            seen |= (reached := set(wordless[:, NEXTSTATE].tolist()) - seen)
            states = np.array(list(reached), np.int64)
        return False

    @classmethod
    def from_fst(cls, fst: Fst) -> "ConstFst":
        states, count = len(fst.finals), len(fst.arcs)
        check_size(states, count)
        if not 0 <= fst.start < states:
            raise ValueError(f"the start state is {fst.start}, but the graph has {states} states")
        check_arcs(fst.arcs, fst.finals)
        arc_offsets, arcs = np.zeros(2 * states + 4, np.int32), np.empty((count + 1, 4), np.int32)
        host_kernels().sort_by_state(fst.sources.astype(np.int32, copy=False), fst.arcs, arc_offsets, arcs)
        arc_offsets[2 * states + 1 :], arcs[count] = count + 1, (0, 0, 0, fst.start)
        return cls._without_negative_cycles(arc_offsets[:-1], arcs, fst.finals.astype(np.float32))

    @classmethod
    def from_tables(cls, arc_offsets: Array, arcs: Array, finals: Array) -> "ConstFst":
        """For tables that come from a file."""
        check_size(len(finals), len(arcs) - 1)
        is_valid = (
            len(arc_offsets) == 2 * len(finals) + 3
            and arc_offsets[0] == 0
            and np.all(arc_offsets[:-1] <= arc_offsets[1:])
        )
        if not is_valid or arc_offsets[-3:].tolist() != [len(arcs) - 1, len(arcs), len(arcs)]:
            raise ValueError("is damaged: its states do not match its arcs")
        check_arcs(arcs, finals)
        groups = np.arange(len(arc_offsets) - 1) % 2 == 1
        groups[-2] = True
        if not np.array_equal(np.repeat(groups, np.diff(arc_offsets)), arcs[:, ILABEL] == 0):
            raise ValueError("is damaged: its epsilon arcs are out of place")
        return cls._without_negative_cycles(arc_offsets, arcs, finals)

    @classmethod
    def _without_negative_cycles(cls, arc_offsets: Array, arcs: Array, finals: Array) -> "ConstFst":
        cyclic = EpsilonCycles.if_cyclic(arc_offsets, arcs)
        if cyclic is not None and cyclic.negative_at(arcs) is not None:
            # 0.1 + 0.2 − 0.3 is below 0 in float32. Two units in the last place undo such rounding.
            weights_of(arcs)[cyclic.indices] += np.abs(weights_of(arcs)[cyclic.indices]) * np.float32(2**-22)
            if (state := cyclic.negative_at(arcs)) is not None:
                raise ValueError(f"state {state} is on a cycle of epsilon arcs whose weight is negative")
        return cls(arc_offsets, arcs, finals, cyclic)
