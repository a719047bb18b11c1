"""The passes over a trellis, as operators.

The total comes from beta, whose rows are kept. The gradient then runs alpha with two rows, and meets beta on its way.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from pathsum import kernels
from pathsum._core.dispatch import operator
from pathsum.fsa.trellis import Graphs, Storage, make_trellis, plan_of, with_matrix
from pathsum.kernels.common.layout import gradient_like, working_dtype
from pathsum.kernels.fsa.layout import ARC, Posteriors, Trellis

Recursion = Callable[[Trellis, Tensor, Tensor, int, int], None]


def _fill(recursion: Recursion, trellis: Trellis, storage: Storage, kept: Tensor, totals: Tensor) -> None:
    """Run a recursion from the last frame to the first, and keep what `_replay` needs."""
    if storage.keeps_all:
        return recursion(trellis, kept, totals, 0, storage.frames)
    ring = kept.new_empty((storage.segment + 1, *storage.row))
    for i, (begin, end) in reversed(list(enumerate(storage.segments()))):
        recursion(trellis, ring, totals, begin, end - (end < storage.frames))
        kept[i] = ring[begin % len(ring)]


def _replay(
    recursion: Recursion, trellis: Trellis, storage: Storage, kept: Tensor
) -> Iterator[tuple[Tensor, int, int]]:
    """For each segment in turn: a ring that holds its rows, its first frame and its end."""
    if storage.keeps_all:
        yield kept, 0, storage.frames
        return
    ring = kept.new_empty((storage.segment + 1, *storage.row))
    totals = kept.new_empty(len(trellis.lengths), dtype=torch.float64)
    for i, (begin, end) in enumerate(storage.segments()):
        if end < storage.frames:
            ring[end % len(ring)] = kept[i + 1]
        recursion(trellis, ring, totals, begin, end - (end < storage.frames))
        yield ring, begin, end


def _allocate(
    scores: Tensor, states: int, lanes: int, max_memory: int, needs_grad: bool
) -> tuple[Tensor, Tensor, Storage]:
    storage = Storage.within(max_memory, scores, states, lanes, dtype := working_dtype(scores))
    kept = scores.new_empty((storage.kept_rows if needs_grad else 0, *storage.row), dtype=dtype)
    return scores.new_empty(scores.shape[0], dtype=torch.float64), kept, storage


@operator("fsa_total")
def total(
    scores: Tensor, lengths: Tensor, table: Tensor, target_lengths: Tensor | None, weights: Tensor | None,
    sizes: Sequence[int], penalties: Sequence[float], is_lasting: bool, max_memory: int, sets_alarm: bool,
    needs_grad: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The float64 totals, and the rows of beta that the gradient needs."""
    graphs = Graphs(table, target_lengths, weights, sizes, penalties, is_lasting)
    trellis = make_trellis(scores, lengths, graphs, sets_alarm)
    recursion = kernels.load("fsa", scores.device).sum_backward
    totals, kept, storage = _allocate(scores, trellis.tables.num_states, trellis.tiling.lanes, max_memory, needs_grad)
    if needs_grad:
        _fill(recursion, trellis, storage, kept, totals)
    else:
        recursion(trellis, kept.new_empty((2, *storage.row)), totals, 0, storage.frames)
    return totals, kept


@total.register_fake
def _(scores: Tensor, lengths: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    graphs, (max_memory, _, needs_grad) = Graphs._make(rest[:-3]), rest[-3:]
    return _allocate(scores, graphs.num_states(), graphs.team_size(scores), max_memory, needs_grad)[:2]


@operator("fsa_gradient")
def gradient(
    scores: Tensor, lengths: Tensor, table: Tensor, target_lengths: Tensor | None, weights: Tensor | None,
    sizes: Sequence[int], penalties: Sequence[float], is_lasting: bool, max_memory: int,
    totals: Tensor, kept: Tensor, grad_output: Tensor, of_weights: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The gradient of the scores and, if it is wanted, that of the weights."""
    graphs = Graphs(table, target_lengths, weights, sizes, penalties, is_lasting)
    trellis, backend = make_trellis(scores, lengths, graphs, by_arcs=of_weights), kernels.load("fsa", scores.device)
    tables, result, kept = trellis.tables, gradient_like(scores), kept.contiguous()
    storage = Storage.within(max_memory, scores, tables.num_states, trellis.tiling.lanes, kept.dtype)
    shape = storage.row[0], tables.entries.shape[3] + tables.num_states
    sums = totals.new_zeros(shape) if of_weights else totals.new_empty((shape[0], 0))
    alphas = kept.new_empty((2, *storage.row))
    posteriors = Posteriors(kept, totals.contiguous(), grad_output.contiguous(), sums)
    as_before = with_matrix(trellis, scores, graphs) if of_weights and not storage.keeps_all else trellis
    for betas, begin, end in _replay(backend.sum_backward, as_before, storage, kept):
        backend.sum_forward(trellis, alphas, betas, posteriors, result, begin, end)
    if not of_weights:
        return result, kept.new_empty(0)
    sums = sums.sum(0) if len(sizes) == 2 else sums.view(-1)
    return result, F.pad(sums[plan_of(graphs, trellis.tiling, scores.device).gradient_index], (0, 1)).to(kept.dtype)


@gradient.register_fake
def _(scores: Tensor, lengths: Tensor, table: Tensor, _: Any, weights: Any, *rest: Any) -> tuple[Tensor, Tensor]:
    return gradient_like(scores), scores.new_empty(weights.shape if rest[-1] else 0, dtype=working_dtype(scores))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.options, ctx.needs_grad = inputs[5:9], inputs[10]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad_output: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    found: list[Any] = [[] if isinstance(need, list) else None for need in ctx.needs_input_grad]
    if grad_output is not None:
        if not ctx.needs_grad:
            raise RuntimeError("this score was traced without gradients: trace it with inputs that require them")
        *inputs, totals, kept = ctx.saved_tensors
        found[0], of_weights = gradient(*inputs, *ctx.options, totals, kept, grad_output, ctx.needs_input_grad[4])
        found[4] = of_weights if ctx.needs_input_grad[4] else None
    return tuple(found)


def _refuse_second_derivative(ctx: Any, *grad_outputs: Any) -> NoReturn:
    raise RuntimeError("total_score has no second derivative: its gradient cannot be differentiated")


total.register_autograd(_backward, setup_context=_setup_context)
gradient.register_autograd(_refuse_second_derivative)


def _number_existing_arcs(trellis: Trellis, steps: int, arcs: Tensor) -> None:
    """A chain's kernel numbers `steps` arcs for each state. Its `Fsa` has only those that exist."""
    tables, slots = trellis.tables, trellis.tiling.slots
    exists = tables.weights[:, : tables.entries.shape[3]] != -torch.inf
    earlier = exists.unflatten(1, (-1, steps, slots)).transpose(2, 3).flatten(1).cumsum(1) - 1
    arcs.copy_(torch.where(arcs < 0, -1, earlier.gather(1, arcs.clamp_min(0))))


@operator("fsa_best_path")
def viterbi(
    scores: Tensor, lengths: Tensor, table: Tensor, target_lengths: Tensor | None, weights: Tensor | None,
    sizes: Sequence[int], penalties: Sequence[float], is_lasting: bool, max_memory: int, sets_alarm: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The float64 scores, and 3×B×T states, labels and arcs."""
    graphs = Graphs(table, target_lengths, weights, sizes, penalties, is_lasting)
    backend = kernels.load("fsa", scores.device)
    trellis = make_trellis(scores, lengths, graphs, sets_alarm, by_arcs=True)
    storage = Storage.within(max_memory, scores, trellis.tables.num_states, trellis.tiling.lanes, torch.float64)
    totals, path = _allocate_path(scores)
    kept = totals.new_empty((storage.kept_rows, *storage.row))
    _fill(backend.max_backward, trellis, storage, kept, totals)
    for rows, begin, end in _replay(backend.max_backward, trellis, storage, kept):
        backend.trace(trellis, rows, totals, path, begin, end)
    if weights is None:
        _number_existing_arcs(trellis, graphs.chain().period + 1, path[ARC])
    return totals, path


@viterbi.register_fake
def _(scores: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _allocate_path(scores)


def _allocate_path(scores: Tensor) -> tuple[Tensor, Tensor]:
    batch, frames, _ = scores.shape
    return scores.new_empty(batch, dtype=torch.float64), scores.new_full((3, batch, frames), -1, dtype=torch.int64)
