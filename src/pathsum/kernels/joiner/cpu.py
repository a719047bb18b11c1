"""A joiner's lists of nodes, their hidden rows, and those rows' gradient summed back to frames and positions."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pathsum.kernels.common.cpu.launch import Array, array, flat, kernel, parallel_for, step
from pathsum.kernels.common.cpu.memory import load, store
from pathsum.kernels.common.cpu.powers import exp2
from pathsum.kernels.common.cpu.rows import LOG2_E
from pathsum.kernels.common.cpu.simd import WIDTH, Lanes, splat, where
from pathsum.kernels.joiner.layout import (
    DROPOUT_BITS,
    HIDDEN_MULTIPLE,
    RELU,
    SIGMOID,
    TANH,
    Chunk,
    Joiner,
    JoinerConfig,
    NodeList,
)
from pathsum.kernels.transducer.layout import SKEW, TransducerState

u = np.uint32


@step
def activate(x: Lanes, activation: int, ones: Lanes) -> tuple[Lanes, Lanes]:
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
            value, _ = activate(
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
        frame, position = divmod(node_ids[row], nodes)
        frame, position = frame * width, (position + frame // max_frames * nodes) * width
        _drop(factors, seed, node_ids[row], first, last, threshold, scale)
        for i in range(first, last, WIDTH):
            _, slope = activate(load(encoder, frame + i) + load(predictor, position + i), activation, ones)
            value = load(gradient, row * width + i) * slope * load(factors, i)
            store(encoder_sums, frame + i, load(encoder_sums, frame + i) + value)
            store(predictor_sums, position + i, load(predictor_sums, position + i) + value)


@kernel
def _needed_kernel(
    sizes: Array, scales: Array, arcs: Array, node_ids: Array, max_frames: int, nodes: int, width: int, skipped: float
) -> int:
    count = 0
    for b in range(len(sizes)):
        frames, labels = sizes[b, 0], sizes[b, 1]
        for t in range(frames if scales[b] != 0 else 0):
            first, end = (nodes, 0) if scales[b] > 0 else (0, labels + 1)
            for position in range(labels + 1 if scales[b] > 0 else 0):
                occupancy = 0.0
                for k in range(arcs.shape[3]):
                    occupancy += arcs[b, position // SKEW, t + position % SKEW, k, position % SKEW]
                if occupancy > skipped / (frames * (labels + 1.0)):
                    first, end = min(first, position), position + 1
            for position in range(first, min(end, first + width)):
                node_ids[count] = (b * max_frames + t) * nodes + position
                count += 1
    return count


def live_nodes(state: TransducerState) -> NodeList:
    """All that are not padding."""
    return NodeList(state.live_nodes().flatten().nonzero()[:, 0].int())


def nodes_among(node_ids: Tensor) -> NodeList:
    """From ids of any shape, with −1s anywhere."""
    return NodeList(node_ids[node_ids >= 0])


def needed_nodes(state: TransducerState, width: int, skipped: float) -> NodeList:
    """Each frame's nodes from the first to the last whose occupancy is above `skipped` / (T·(U+1)), at most `width`.

    An utterance whose loss is NaN lists the first `width` of every frame.
    """
    batch, max_frames, nodes, _ = state.norms.shape
    node_ids = torch.empty(batch * max_frames * width, dtype=torch.int32, device=state.sizes.device)
    tables = map(array, (state.sizes, state.scales, state.arcs, node_ids))
    return NodeList(node_ids[: _needed_kernel(*tables, max_frames, nodes, width, skipped)])


def _arguments(joiner: Joiner, chunk: Chunk, seed: Tensor, config: JoinerConfig) -> tuple[Any, ...]:
    tables = flat(joiner.encoder), flat(joiner.predictor), array(chunk.node_ids), array(seed), flat(chunk.hidden)
    return *tables, joiner.encoder.shape[1], *joiner.predictor.shape[1:], config.activation, *config.dropout_terms


def hidden_rows(joiner: Joiner, chunk: Chunk, seed: Tensor, config: JoinerConfig, fills: bool) -> None:
    """Write the chunk's hidden rows. Those of no node are zeros, whatever `fills` is."""
    parallel_for(_hidden_kernel, len(chunk.hidden), chunk.hidden.numel(), *_arguments(joiner, chunk, seed, config))


def add_gradients(
    joiner: Joiner, chunk: Chunk, seed: Tensor, config: JoinerConfig, encoder_sums: Tensor, predictor_sums: Tensor,
    adds: bool,
) -> None:  # fmt: skip
    """Sum the gradient that has replaced the chunk's hidden rows. Unless it `adds`, it overwrites the sums."""
    sums = [flat(each if adds else each.zero_()) for each in (encoder_sums, predictor_sums)]
    blocks = chunk.hidden.shape[1] // HIDDEN_MULTIPLE
    parallel_for(_sums_kernel, blocks, chunk.hidden.numel(), *_arguments(joiner, chunk, seed, config), *sums)
