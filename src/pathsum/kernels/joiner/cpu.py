"""A joiner's hidden rows for a list of nodes, and their gradient summed back to the frames and the positions.

The encoder's and the predictor's outputs are contiguous, with a width that is a multiple of `HIDDEN_MULTIPLE`.
"""

from typing import Any

import numpy as np
from torch import Tensor

from pathsum.kernels.common.cpu.launch import Array, array, flat, kernel, parallel_for, step
from pathsum.kernels.common.cpu.memory import load, store
from pathsum.kernels.common.cpu.powers import exp2
from pathsum.kernels.common.cpu.rows import LOG2_E
from pathsum.kernels.common.cpu.simd import WIDTH, Lanes, splat, where
from pathsum.kernels.joiner.layout import DROPOUT_BITS, HIDDEN_MULTIPLE, RELU, SIGMOID, TANH, JoinerConfig

u = np.uint32


@step
def _activation(x: Lanes, activation: int, ones: Lanes) -> tuple[Lanes, Lanes]:
    """The value and the slope."""
    if activation == TANH:
        small = exp2(where(x < 0.0, x, 0.0 - x) * (2 * LOG2_E))
        inverse = ones / (small + 1.0)
        return where(x < 0.0, small - 1.0, 1.0 - small) * inverse, small * inverse * inverse * 4.0
    if activation == SIGMOID:
        small = exp2(where(x < 0.0, x, 0.0 - x) * LOG2_E)
        inverse = ones / (small + 1.0)
        return where(x < 0.0, small, ones) * inverse, small * inverse * inverse
    if activation == RELU:
        return where(x <= 0.0, 0.0, x), where(x <= 0.0, 0.0, ones)
    return x, ones


@step
def _hash(x: Any) -> Any:
    x = u(u(x ^ (x >> u(16))) * u(0x7FEB352D))
    x = u(u(x ^ (x >> u(15))) * u(0x5BD1E995))
    return u(x ^ (x >> u(16)))


@step
def _drop(factors: Array, seed: Array, node: int, first: int, last: int, threshold: int, scale: float) -> None:
    key = u(_hash(u(node ^ seed[0])) + u(seed[1]))
    for column in range(first, last if threshold else first):
        is_kept = _hash(u(key + u(column) * u(0x61C88647))) >> u(32 - DROPOUT_BITS) >= u(threshold)
        factors[u(column)] = scale if is_kept else 0


@kernel
def _hidden_kernel(
    begin: int, end: int, encoder: Array, predictor: Array, node_ids: Array, seed: Array, hidden: Array,
    max_frames: int, nodes: int, width: int, activation: int, threshold: int, scale: float,
) -> None:  # fmt: skip
    factors = np.full(width, scale, hidden.dtype)
    ones = splat(1.0, factors)
    for row in range(begin, end):
        frame, position = divmod(max(node_ids[row], 0), nodes)
        position += frame // max_frames * nodes
        _drop(factors, seed, node_ids[row], 0, width, threshold, scale)
        for i in range(0, width, WIDTH):
            value, _ = _activation(
                load(encoder, frame * width + i) + load(predictor, position * width + i), activation, ones
            )
            store(hidden, row * width + i, value * load(factors, i) if node_ids[row] >= 0 else ones * 0.0)


@kernel
def _sums_kernel(
    begin: int, end: int, encoder: Array, predictor: Array, node_ids: Array, seed: Array, gradient: Array,
    max_frames: int, nodes: int, width: int, activation: int, threshold: int, scale: float,
    encoder_sums: Array, predictor_sums: Array,
) -> None:  # fmt: skip
    """A thread owns some columns of every row, so the sums do not depend on the number of threads."""
    factors, first, last = np.full(width, scale, gradient.dtype), begin * HIDDEN_MULTIPLE, end * HIDDEN_MULTIPLE
    ones = splat(1.0, factors)
    for row in range(len(node_ids)):
        if node_ids[row] < 0:
            continue
        frame, position = divmod(node_ids[row], nodes)
        frame, position = frame * width, (position + frame // max_frames * nodes) * width
        _drop(factors, seed, node_ids[row], first, last, threshold, scale)
        for i in range(first, last, WIDTH):
            _, slope = _activation(load(encoder, frame + i) + load(predictor, position + i), activation, ones)
            value = load(gradient, row * width + i) * slope * load(factors, i)
            store(encoder_sums, frame + i, load(encoder_sums, frame + i) + value)
            store(predictor_sums, position + i, load(predictor_sums, position + i) + value)


def _arguments(
    encoder: Tensor, predictor: Tensor, node_ids: Tensor, seed: Tensor, config: JoinerConfig, rows: Tensor
) -> tuple[Any, ...]:
    tables = flat(encoder), flat(predictor), array(node_ids), array(seed), flat(rows)
    return *tables, encoder.shape[1], *predictor.shape[1:], config.activation, *config.dropout_terms


def hidden_rows(
    encoder: Tensor, predictor: Tensor, node_ids: Tensor, seed: Tensor, config: JoinerConfig, hidden: Tensor
) -> None:
    """Fill a row of `hidden` for each of `node_ids`, with zeros for −1."""
    parallel_for(
        _hidden_kernel, len(node_ids), hidden.numel(), *_arguments(encoder, predictor, node_ids, seed, config, hidden)
    )


def add_gradients(
    encoder: Tensor, predictor: Tensor, node_ids: Tensor, seed: Tensor, config: JoinerConfig, gradient: Tensor,
    offsets: Tensor, start: int, encoder_sums: Tensor, predictor_sums: Tensor,
) -> None:  # fmt: skip
    """Add the hidden rows' gradient to the sums. Only the GPU needs `offsets` and `start`."""
    parallel_for(
        _sums_kernel, gradient.shape[1] // HIDDEN_MULTIPLE, gradient.numel(),
        *_arguments(encoder, predictor, node_ids, seed, config, gradient), flat(encoder_sums), flat(predictor_sums),
    )  # fmt: skip
