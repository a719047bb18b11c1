"""The beam step on the CPU: one read for maxima and sums together, then one selection for each sentence.

A candidate's score is ((logit × scale + bias) − peak) + offset. Each step keeps the order within a
beam, so a group's best score follows from its best biased logit.
"""

import math

import numpy as np
import torch
from torch import Tensor

from pathsum.kernels.common.cpu.launch import Array, array, flat, kernel, parallel_for, step
from pathsum.kernels.common.cpu.memory import AHEAD, load, load_masked, load_scalar, prefetch, store
from pathsum.kernels.common.cpu.rows import INF, NAN, sum_exp
from pathsum.kernels.common.cpu.simd import (
    ALL_LANES,
    WIDTH,
    Lanes,
    as_bits,
    fma,
    lane_ids,
    maximum,
    movemask,
    reduce_max,
    splat,
    where,
)
from pathsum.kernels.topk.cpu import (
    SPARE,
    Order,
    append,
    group_size,
    keep_best,
    key_type,
    order_of,
    to_keys,
    write_selection,
)
from pathsum.kernels.topk.layout import RANKED, Successors

Strides = tuple[int, int, int]
"""The bias has the last stride 1, or 0 where it is the same for every token."""


@step
def _load_up_to(x: Array, at: int, active: int, fill: float) -> Lanes:
    return load(x, at) if active >= WIDTH else load_masked(x, at, active, fill)


@step
def _biased(x: Lanes, scale: float, bias: Array, at: int, stride: int, token: int, active: int) -> Lanes:
    if stride:
        return fma(x, scale, _load_up_to(bias, at + token, active, 0.0))
    return where(lane_ids() < active, fma(x, scale, load_scalar(bias, at)), -INF)


@kernel
def maxima_kernel(
    begin: int, end: int, logits: Array, strides: Strides, bias: Array, bias_strides: Strides,
    vocabulary: int, group: int, scale: float, maxima: Array, norms: Array, beam_scores: Array, normalize: bool,
) -> None:  # fmt: skip
    """For a range of the B·K beams: each group's best biased logit, and the beam's peak and offset."""
    widened = np.empty(vocabulary + WIDTH, norms.dtype)
    for row in range(begin, end):
        b, beam = divmod(row, maxima.shape[1])
        at, bias_at = b * strides[0] + beam * strides[1], b * bias_strides[0] + beam * bias_strides[1]
        peaks = splat(-INF, norms)
        for g in range(maxima.shape[2]):
            best, no_nan = splat(-INF, norms), lane_ids() >= 0
            for i in range(g * group, min((g + 1) * group, vocabulary), WIDTH):
                prefetch(logits, at + i + AHEAD)
                x = _load_up_to(logits, at + i, vocabulary - i, -INF)
                y = _biased(x, scale, bias, bias_at, bias_strides[2], i, vocabulary - i)
                store(widened, i, x)
                peaks, best, no_nan = maximum(x, peaks), maximum(y, best), no_nan & (y == y)
            maxima[b, beam, g] = reduce_max(best) if movemask(no_nan) == ALL_LANES else NAN
        peak, total = reduce_max(peaks), 1.0
        shift = peak if normalize and peak > -INF else 0.0
        if normalize:
            total = sum_exp(widened, 0, vocabulary, shift, scale)
        norms[b, beam, 0] = norms.dtype.type(shift) * norms.dtype.type(scale)
        norms[b, beam, 1] = beam_scores[b, beam] - (0.0 if total == 0 else math.log(total))


@kernel
def select_kernel(
    begin: int, end: int, logits: Array, strides: Strides, bias: Array, bias_strides: Strides,
    vocabulary: int, group: int, scale: float, maxima: Array, norms: Array, order: Order,
    scores: Array, parents: Array, tokens: Array, unsorted: Array,
) -> None:  # fmt: skip
    """Select for a range of sentences. With fewer than k groups, all of them are read."""
    (_, beams, each), k = maxima.shape, scores.shape[1]
    groups = beams * each
    length = max(groups, min(k, groups) * group) + SPARE
    keys, positions, chosen = np.empty(length, unsorted.dtype), np.empty(length, np.int32), np.empty(groups, np.int32)
    spare = np.empty(WIDTH, norms.dtype)

    def scores_at(b: int, beam: int, token: int) -> Lanes:
        x = _load_up_to(logits, b * strides[0] + beam * strides[1] + token, vocabulary - token, 0.0)
        bias_at = b * bias_strides[0] + beam * bias_strides[1]
        y = _biased(x, scale, bias, bias_at, bias_strides[2], token, vocabulary - token)
        return (y - norms[b, beam, 0]) + norms[b, beam, 1]

    for b in range(begin, end):
        for beam in range(beams):
            for g in range(0, each, WIDTH):
                best = (_load_up_to(maxima[b, beam], g, each - g, 0.0) - norms[b, beam, 0]) + norms[b, beam, 1]
                store(keys, beam * each + g, to_keys(as_bits(best), order))
        for g in range(groups):
            chosen[g] = g
        cutoff, found = keep_best(keys, chosen, groups, k) if k <= groups else order[4], 0
        for j in range(min(k, groups)):
            beam, g = divmod(chosen[j], each)
            for i in range(g * group, min((g + 1) * group, vocabulary), WIDTH):
                lanes = to_keys(as_bits(scores_at(b, beam, i)), order)
                found = append(keys, positions, found, lanes, beam * vocabulary + i, vocabulary - i, cutoff)
        write_selection(keys, positions, found, k, tokens[b], unsorted[b])
        for j in range(k):
            parents[b, j], tokens[b, j] = divmod(tokens[b, j], vocabulary)
            store(spare, 0, scores_at(b, parents[b, j], tokens[b, j]))
            scores[b, j] = spare[0]


def successors(
    logits: Tensor, beam_scores: Tensor, bias: Tensor | None, scale: float, normalize: bool, result: Successors
) -> Tensor | None:
    """Fill the result from B×K×V logits with contiguous rows. If it is not yet in order, return its keys."""
    (batch, beams, vocabulary), k = logits.shape, result.scores.shape[1]
    real, found = result.scores.dtype, [part.numpy() for part in result]
    biases = (np.zeros(1, found[0].dtype), (0, 0, 0)) if bias is None else (flat(bias), bias.stride())
    group = min(group_size(beams * vocabulary, k), 256) or WIDTH
    maxima, norms = (np.empty((batch, beams, size), found[0].dtype) for size in (-(-vocabulary // group), 2))
    unsorted = np.empty((batch, k if k > RANKED else 0), key_type(real))
    arguments = flat(logits), logits.stride(), *biases, vocabulary, group, scale, maxima, norms
    beam_scores = beam_scores if beam_scores.dtype == real else beam_scores.to(real)
    parallel_for(maxima_kernel, batch * beams, logits.numel(), *arguments, array(beam_scores.contiguous()), normalize)
    work = 2 * (maxima.size + batch * k * group)
    parallel_for(select_kernel, batch, work, *arguments, order_of(real, True), *found, unsorted)
    return torch.from_numpy(unsorted) if k > RANKED else None
