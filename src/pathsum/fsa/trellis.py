"""From scores and graphs to what the kernels read, and the segments of frames that bound the memory."""

import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pathsum import kernels
from pathsum._core.alarm import Alarm
from pathsum._core.indexing import Array
from pathsum.kernels.common.layout import working_dtype
from pathsum.kernels.fsa import tiles
from pathsum.kernels.fsa.layout import MAX_MATRIX_WEIGHT, Chain, Matrix, Tables, Tiling, Trellis

_plans: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()
"""By the storage of a table of arcs, which outlives the tensors that autograd and compilers make of it."""


class Graphs(NamedTuple):
    """Graphs as an operator's arguments: listed arcs, or targets and the rule that expands them."""

    table: Tensor
    """The 3×A arcs of all graphs, on the host; or B×L targets."""
    target_lengths: Tensor | None
    weights: Tensor | None
    """For listed arcs: all their weights, then all final weights, then −inf, in the working type."""
    sizes: Sequence[int]
    """Each listed graph's states and arcs; or the whole numbers of a `Chain`."""
    penalties: Sequence[float]
    """The rest of a `Chain`."""
    is_lasting: bool
    """Whether the table's layout may be kept for other calls."""

    def chain(self) -> Chain:
        return Chain._make([*self.sizes, *self.penalties])

    def num_states(self) -> int:
        """Of the largest."""
        return self.chain().num_states(self.table.shape[1]) if self.weights is None else max([1, *self.sizes[::2]])

    def num_arcs(self) -> int:
        """Likewise, or a bound."""
        return self.num_states() * (self.chain().period + 1) if self.weights is None else max([0, *self.sizes[1::2]])

    def team_size(self, scores: Tensor) -> int:
        (batch, _, vocabulary), count = scores.shape, 0 if self.weights is None else len(self.sizes) // 2
        lanes: int = kernels.load("fsa", scores.device).team_size(batch, count, self.num_arcs(), vocabulary)
        return lanes


class Plan(NamedTuple):
    """`tiles.Plan` on a device."""

    tiles: Tensor
    entries: Tensor
    weight_index: Tensor
    gradient_index: Tensor
    num_columns: int


def _kept(graphs: Graphs) -> dict[Any, Any]:
    return _plans.setdefault(graphs.table.untyped_storage(), {}) if graphs.is_lasting else {}


@torch.inference_mode(False)
def _to_device(arrays: Iterable[Array], device: torch.device) -> list[Tensor]:
    return [torch.from_numpy(each).to(device, non_blocking=True) for each in arrays]


def plan_of(graphs: Graphs, tiling: Tiling, device: torch.device) -> Plan:
    if (tiling, device) not in (plans := _kept(graphs)):
        arcs, (states, counts) = graphs.table.numpy(), np.reshape(graphs.sizes, (-1, 2)).T
        parts = _to_device(tiles.plan(arcs, states, counts, tiling), device)
        plans[tiling, device] = Plan._make([*parts, int(arcs[2].max(initial=-1)) + 1])
    found: Plan = plans[tiling, device]
    return found


def _matrix_of(graphs: Graphs, scores: Tensor, lanes: int) -> Matrix | None:
    """For one listed graph that is dense, if the back end multiplies."""
    if graphs.weights is None or not kernels.load("fsa", device := scores.device).takes_matrix(lanes, scores):
        return None
    if device not in (plans := _kept(graphs)):
        plans[device] = _to_device(tiles.matrix_plan(graphs.table.numpy(), graphs.num_states()) or (), device)
    if not plans[device]:
        return None
    (labels, index), weights = plans[device], graphs.weights.detach()
    layers = weights.masked_fill(weights > MAX_MATRIX_WEIGHT, math.inf).exp_().index_select(0, index.view(-1))
    return Matrix(layers.view(index.shape).sum(0), labels)


def _raise_for_label(graphs: Graphs, vocabulary: int) -> None:
    labels, ends = graphs.table[2].numpy(), np.cumsum([0, *graphs.sizes[1::2]])
    arc = int(np.argmax(labels >= vocabulary))
    b = int(np.searchsorted(ends, arc, "right")) - 1
    raise ValueError(
        f"arc {arc - ends[b]} of {f'graphs[{b}]' if len(ends) > 2 else 'the graph'} has the label {labels[arc]}, but "
        f"the vocabulary has {vocabulary} entries (0 to {vocabulary - 1})"
    )


def _by_teams(scores: Tensor, lanes: int) -> Tensor:
    """From B×T×V to teams×T×(V·lanes), with a team's utterances as the contiguous axis."""
    batch, frames, vocabulary = scores.shape
    if spare := -batch % lanes:  # Not `F.pad`, which refuses an empty axis in torch 2.9.
        scores = torch.cat([scores, scores.new_zeros(spare, frames, vocabulary)])
    moved = scores.unflatten(0, (-1, lanes)).permute(0, 2, 3, 1)
    packed = scores.new_empty(moved.shape, dtype=working_dtype(scores)).copy_(moved)
    return packed.view(len(packed), frames, vocabulary * lanes)


def _listed_tables(graphs: Graphs, scores: Tensor, lanes: int, is_dense: bool) -> tuple[Tables, Tiling]:
    assert graphs.weights is not None
    (batch, _, vocabulary), device = scores.shape, scores.device
    tiling = kernels.load("fsa", device).tiling(lanes, batch, graphs.num_arcs(), device, is_dense)
    plan = plan_of(graphs, tiling, device)
    if plan.num_columns > vocabulary:
        _raise_for_label(graphs, vocabulary)
    weights = graphs.weights.detach().index_select(0, plan.weight_index.view(-1)).view(plan.weight_index.shape)
    return Tables(plan.tiles, plan.entries, weights), tiling


def make_trellis(
    scores: Tensor, lengths: Tensor, graphs: Graphs, sets_alarm: bool = False, by_arcs: bool = False
) -> Trellis:
    """With `sets_alarm`, the thread's `Alarm` tells whether targets and lengths were bad.

    `by_arcs` is for a pass that must see each arc's term, which a `Matrix` and a `Chain` hide.
    """
    backend, lengths = kernels.load("fsa", device := scores.device), lengths.contiguous()
    lanes, matrix, chain = graphs.team_size(scores), None, None
    if graphs.target_lengths is None:
        matrix = None if by_arcs else _matrix_of(graphs, scores, lanes)
        tables, tiling = _listed_tables(graphs, scores, lanes, matrix is not None)
    else:
        if not by_arcs and (tiling := backend.chain_tiling(graphs.num_states())):
            chain = graphs.chain()
        else:
            tiling = backend.tiling(lanes, scores.shape[0], graphs.num_arcs(), device, False)
        alarm = Alarm.of(device) if sets_alarm else None
        targets = graphs.table.contiguous(), graphs.target_lengths.contiguous()
        tables = backend.chain_tables(scores, lengths, *targets, graphs.chain(), tiling, alarm and alarm.word)
        if alarm:
            alarm.mark()
    scores = backend.readable(scores) if lanes == 1 else _by_teams(scores, lanes)
    return Trellis(scores, lengths, tables, tiling, matrix, chain)


def with_matrix(trellis: Trellis, scores: Tensor, graphs: Graphs) -> Trellis:
    """From a trellis of listed graphs that was made `by_arcs`, the one that was not. They share their scores."""
    if (matrix := _matrix_of(graphs, scores, lanes := trellis.tiling.lanes)) is None:
        return trellis
    tables, tiling = _listed_tables(graphs, scores, lanes, is_dense=True)
    return trellis._replace(tables=tables, tiling=tiling, matrix=matrix)


class Storage(NamedTuple):
    """Which of a recursion's rows are kept: all, or the first of each segment, from which the rest are recomputed."""

    frames: int
    segment: int
    """Frames in a segment."""
    row: tuple[int, int]
    """A row's shape."""

    @staticmethod
    def within(max_memory: int, scores: Tensor, states: int, lanes: int, dtype: torch.dtype) -> "Storage":
        """Segments of about √T frames need the least memory. Longer ones would save no work."""
        batch, frames, _ = scores.shape
        row = (batch + lanes - 1) // lanes, 2 * states * lanes
        fits = (frames + 1) * row[0] * row[1] * dtype.itemsize <= max_memory
        return Storage(frames, frames if fits else min(math.isqrt(int(frames)) + 1, frames), row)

    @property
    def keeps_all(self) -> bool:
        return self.segment == self.frames

    @property
    def kept_rows(self) -> int:
        return self.frames + 1 if self.keeps_all else -(-self.frames // self.segment)

    def segments(self) -> list[tuple[int, int]]:
        """Each one's first frame and its end."""
        begins = range(0, max(self.frames, 1), max(self.segment, 1))
        return [(begin, min(begin + self.segment, self.frames)) for begin in begins]
