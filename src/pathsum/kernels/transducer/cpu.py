"""Transducers on the CPU: threads, and the order of the stages."""

import functools

import numpy as np
import torch
from torch import Tensor

from pathsum.kernels.common.cpu.launch import Array, array, int64_array, parallel_for, use_huge_pages
from pathsum.kernels.common.cpu.simd import WIDTH
from pathsum.kernels.common.layout import negligible_occupancy
from pathsum.kernels.packing.cpu import rows_of
from pathsum.kernels.transducer.cpu_lattice import best_kernel, sum_kernel
from pathsum.kernels.transducer.cpu_rows import gradient_kernel, sizes_kernel, weights_kernel
from pathsum.kernels.transducer.layout import SKEW, Step, Transducer, TransducerState

assert SKEW == WIDTH, "a row of a cell is one vector"


@functools.cache
def _table(steps: tuple[Step, ...]) -> Array:
    return np.array(steps, np.int64)


def prepare(
    logits: Tensor, targets: Tensor, frames: Tensor, labels: Tensor,
    state: TransducerState, model: Transducer, share: float,
) -> None:  # fmt: skip
    """Fill the state's sizes, and its scales with `share`."""
    _, max_frames, nodes, columns = logits.shape
    sizes_kernel(
        *map(int64_array, (targets, frames, labels)), array(state.sizes), array(state.scales),
        max_frames, nodes - 1, columns - len(model.durations), model.blank, len(model.big_blanks), share,
    )  # fmt: skip


def _columns(logits: Tensor, targets: Tensor, model: Transducer) -> tuple[int, int, Array, Array, int, bool]:
    count = len(model.durations)
    return logits.shape[3] - count, count, int64_array(targets), _table(model.steps), model.blank, model.softmax


def _rows(logits: Tensor, listed: Tensor | None) -> tuple[Array, tuple[int, ...]]:
    """Listed rows do not move with the utterance or the frame, even if they had to be copied."""
    memory, strides = rows_of(logits)
    return memory, strides if listed is None else (0, 0, strides[2])


def _work(logits: Tensor, listed: Tensor | None) -> tuple[int, int, Array]:
    if listed is None:
        return logits.shape[0] * logits.shape[1], logits.numel(), np.empty(0, np.int32)
    return len(listed), logits.numel(), array(listed)


def weigh(
    logits: Tensor, targets: Tensor, state: TransducerState, model: Transducer, listed: Tensor | None = None
) -> None:
    """Fill a prepared state's norms, and its arcs with weights: all of them, or those of the `listed` nodes."""
    parallel_for(
        weights_kernel, *_work(logits, listed), *_rows(logits, listed),
        *_columns(logits, targets, model), model.sigma, model.delay_penalty, *map(array, map(use_huge_pages, state)),
    )  # fmt: skip


def sum_paths(
    state: TransducerState, steps: tuple[Step, ...], factor: float, zero_infinity: bool, keep: bool
) -> Tensor:
    """Each utterance's loss times its scale and `factor`. With `keep`, the arcs become occupancies."""
    sizes, scales, _, arcs = map(array, state)
    losses = torch.empty_like(state.scales)
    parallel_for(
        sum_kernel,
        len(arcs),
        4 * arcs.size,
        arcs,
        _table(steps),
        sizes,
        scales,
        array(losses),
        factor,
        zero_infinity,
        keep,
    )
    return losses


def best_path(state: TransducerState, steps: tuple[Step, ...], width: int) -> Tensor:
    """For RNN-T's float64 weights: B×width, the frame of each label on the best path, or −1."""
    sizes, scales, _, arcs = map(array, state)
    emitted = state.sizes.new_full((len(arcs), width), -1, dtype=torch.int64)
    parallel_for(best_kernel, len(arcs), 2 * arcs.size, arcs, _table(steps), sizes, scales, array(emitted))
    return emitted


def gradient(
    logits: Tensor, result: Tensor, incoming: Tensor, targets: Tensor, state: TransducerState, model: Transducer,
    listed: Tensor | None = None,
) -> None:  # fmt: skip
    """Write the gradient into `result`, which may be the logits."""
    if result.stride(-1) != 1 and result.shape[-1] != 1:
        packed = logits.contiguous()
        gradient(packed, packed, incoming, targets, state, model, listed)
        result.copy_(packed)
        return
    parallel_for(
        gradient_kernel, *_work(logits, listed),
        *_rows(logits, listed), *_rows(result if result is logits else use_huge_pages(result), listed),
        *_columns(logits, targets, model), model.fastemit, model.clamp, negligible_occupancy(logits),
        array(incoming.contiguous()), *map(array, state),
    )  # fmt: skip
