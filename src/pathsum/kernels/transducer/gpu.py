"""Transducers on the GPU: scratch, launch shapes, and the order of the stages."""

import functools
from typing import Any

import torch
from torch import Tensor

from pathsum.kernels.common.gpu.launch import ceil_div, power_of_two, row_alignment
from pathsum.kernels.common.layout import negligible_occupancy
from pathsum.kernels.transducer.gpu_lattice import occupancy_kernel, recursion_kernel, walk_kernel
from pathsum.kernels.transducer.gpu_rows import gradient_kernel, sizes_kernel, weights_kernel
from pathsum.kernels.transducer.layout import SKEW, Step, Transducer, TransducerState

MAX_LANES = 512
OCCUPANCY_ROWS = 32


def weights_tile(vocabulary: int) -> tuple[int, int, int]:
    """A program's nodes, its tokens at a time, and its warps. One warp reduces without barriers."""
    block = power_of_two(vocabulary, 32, 2048)
    return min(2048 // block, 16), block, 1


def gradient_tile(vocabulary: int, element_size: int) -> tuple[int, int, int]:
    if vocabulary > 1024:
        return (4, 1024, 4) if element_size == 2 else (1, 2048, 1)
    block = power_of_two(vocabulary, 32, 1024)
    return min((2048 if element_size == 2 else 1024) // block, 32), block, 1


@functools.cache
def _table(steps: tuple[Step, ...]) -> tuple[tuple[int, ...], ...]:
    return tuple(map(tuple, steps))


@functools.cache
def _queues(steps: tuple[Step, ...]) -> tuple[Any, ...]:
    """The recursion's STAY, MOVE and STEPS."""
    landings = [{s.frames + s.labels - 1: k for k, s in enumerate(steps) if s.labels == labels} for labels in (0, 1)]
    return *(tuple(slots.get(j, -1) for j in range(max(slots) + 1)) for slots in landings), len(steps)


def _area(arcs: Tensor) -> int:
    """The places that an utterance has for nodes."""
    return arcs.shape[1] * arcs.shape[2] * SKEW


def _problem(logits: Tensor, targets: Tensor, state: TransducerState, model: Transducer) -> tuple[int, ...]:
    _, max_frames, nodes, _ = state.norms.shape
    vocabulary = logits.shape[3] - len(model.durations)
    return logits.shape[2], max_frames, nodes, _area(state.arcs), targets.shape[1], vocabulary, model.blank


def prepare(
    logits: Tensor, targets: Tensor, frames: Tensor, labels: Tensor,
    state: TransducerState, model: Transducer, share: float,
) -> None:  # fmt: skip
    """Fill the state's sizes, and its scales with `share`."""
    batch, max_frames, nodes, columns = logits.shape
    width = targets.shape[1]
    sizes_kernel(
        batch, 4, targets, frames, labels, state.sizes, state.scales, max_frames, min(width, nodes - 1), width,
        columns - len(model.durations), model.blank, len(model.big_blanks), share,
    )  # fmt: skip


def weigh(
    logits: Tensor, targets: Tensor, state: TransducerState, model: Transducer, listed: Tensor | None = None
) -> None:
    """Fill a prepared state's norms, and its arcs with weights: all of them, or those of the `listed` nodes."""
    batch, max_frames, nodes, columns = logits.shape
    vocabulary = columns - len(model.durations)
    rows, block, warps = weights_tile(vocabulary if model.softmax else 0)
    weights_kernel(
        batch * max_frames * ceil_div(nodes, rows), warps, logits, targets, *state,
        state.sizes if listed is None else listed, *logits.stride(),
        *_problem(logits, targets, state, model), model.sigma, model.delay_penalty,
        _table(model.steps), len(model.durations), model.softmax, listed is not None,
        row_alignment(vocabulary, logits), rows, block,
    )  # fmt: skip


def _recurse(
    state: TransducerState, steps: tuple[Step, ...], directions: int, factor: float, zero_infinity: bool, best: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the losses, the nodes' alpha (and beta), and the inverse totals."""
    sizes, scales, _, arcs = state
    batch, cells, height = arcs.shape[:3]
    lanes = power_of_two(cells * SKEW, min(32, MAX_LANES), MAX_LANES)
    strips = cells * SKEW > lanes
    nodes = arcs.new_empty((directions * batch, _area(arcs), 2))
    edges = arcs.new_empty((directions * batch, height - SKEW + 1, 2)) if strips else nodes
    totals, losses = arcs.new_empty((batch, 2)), scales.new_empty((batch,))
    chunk = 8 if len(steps) == 2 else 4 if len(steps) <= 9 else 1
    recursion_kernel(
        directions * batch, max(lanes // 32, 1), arcs, sizes, scales, nodes, edges, totals, losses,
        batch, height - SKEW, _area(arcs), factor, int(zero_infinity), *_queues(steps), lanes, chunk, strips, best,
    )  # fmt: skip
    return losses, nodes, totals


def sum_paths(
    state: TransducerState, steps: tuple[Step, ...], factor: float, zero_infinity: bool, keep: bool
) -> Tensor:
    """Each utterance's loss times its scale and `factor`. With `keep`, the arcs become occupancies."""
    losses, nodes, totals = _recurse(state, steps, 1 + keep, factor, zero_infinity, best=False)
    if keep:
        batch, cells, height = state.arcs.shape[:3]
        occupancy_kernel(
            batch * cells * ceil_div(height, OCCUPANCY_ROWS), 4, state.arcs, state.sizes, state.scales, nodes, totals,
            batch, height - SKEW, _area(state.arcs), cells, *_queues(steps), OCCUPANCY_ROWS,
        )  # fmt: skip
    return losses


def best_path(state: TransducerState, steps: tuple[Step, ...], width: int) -> Tensor:
    """For RNN-T's float64 weights: B×width, the frame of each label on the best path, or −1."""
    _, nodes, _ = _recurse(state, steps, 1, 1.0, False, best=True)
    batch, _, height = state.arcs.shape[:3]
    emitted = state.sizes.new_full((batch, width), -1, dtype=torch.int64)
    walk_kernel(
        batch, 1, state.arcs, state.sizes, state.scales, nodes, emitted, height - SKEW, _area(state.arcs), width
    )
    return emitted


def gradient(
    logits: Tensor, result: Tensor, incoming: Tensor, targets: Tensor, state: TransducerState, model: Transducer,
    listed: Tensor | None = None,
) -> None:  # fmt: skip
    """Write the gradient into `result`, which may be the logits."""
    batch, max_frames, nodes, columns = logits.shape
    vocabulary = columns - len(model.durations)
    rows, block, warps = gradient_tile(vocabulary, logits.element_size())
    gradient_kernel(
        batch * max_frames * ceil_div(nodes, rows), warps, logits, result, incoming, targets, *state,
        state.sizes if listed is None else listed,
        *logits.stride(), *result.stride(), incoming.stride(0), *_problem(logits, targets, state, model),
        model.fastemit, model.clamp, negligible_occupancy(logits),
        _table(model.steps), len(model.durations), model.softmax, listed is not None,
        row_alignment(vocabulary, logits, result), rows, block,
    )  # fmt: skip
