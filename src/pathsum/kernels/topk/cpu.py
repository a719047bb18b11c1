"""Top-k on the CPU. Winners lie in the k groups of neighbours with the best maxima: only those are read twice."""

import math

import numpy as np
import torch
from numba import int64
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from pathsum.kernels.common.cpu.launch import Array, array, flat, kernel, parallel_for, step
from pathsum.kernels.common.cpu.memory import AHEAD, load, load_ints, prefetch, store
from pathsum.kernels.common.cpu.simd import WIDTH, lane_ids, maximum, movemask, reduce_max, splat, where
from pathsum.kernels.topk.cpu_keys import Order, key_type, order_of, to_keys
from pathsum.kernels.topk.cpu_selection import SPARE, append, keep_best, write_selection
from pathsum.kernels.topk.layout import RANKED

_WHOLES = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}
SHORT, MAX_PASSES = 1024, 24
"""Up to these, a pass over the row for each winner is quicker than groups."""


def group_size(count: int, k: int) -> int:
    """Whole vectors, about 2√(count / k) of elements, in at least k groups; 0 where groups would not pay."""
    return WIDTH * min(max(math.isqrt(count // k) // 8, 1), 64) if count >= 2 * WIDTH * k else 0


@kernel
def maxima_kernel(
    begin: int, end: int, x: Array, stride: int, count: int, group: int, order: Order, maxima: Array
) -> None:
    """Find the best key in a range of all the rows' groups. This is the one full read."""
    row, g = divmod(begin, maxima.shape[1])
    for _ in range(begin, end):
        at, length = row * stride + g * group, min(group, count - g * group)
        best, whole = splat(order[4], maxima), length - length % WIDTH
        for i in range(0, whole, WIDTH):
            prefetch(x, at + i + AHEAD)
            best = maximum(to_keys(load_ints(x, at + i, WIDTH), order), best)
        if whole < length:
            tail = to_keys(load_ints(x, at + whole, length - whole), order)
            best = where(lane_ids() < length - whole, maximum(tail, best), best)
        maxima[row, g] = reduce_max(best)
        row, g = (row, g + 1) if g + 1 < maxima.shape[1] else (row + 1, 0)


@kernel
def select_kernel(
    begin: int, end: int, x: Array, stride: int, count: int, group: int, order: Order, maxima: Array,
    values: Array, indices: Array, unsorted: Array,
) -> None:  # fmt: skip
    """Select for a range of rows. Without maxima, a row is one group."""
    groups, k = maxima.shape[1], indices.shape[1]
    length = max(groups, k * group if groups else count) + SPARE
    keys, places, chosen = np.empty(length, maxima.dtype), np.empty(length, np.int32), np.zeros(groups + 1, np.int32)
    for row in range(begin, end):
        floor, found = order[4], 0
        if groups:
            for g in range(groups):
                keys[g], chosen[g] = maxima[row, g], g
            floor = keep_best(keys, chosen, groups, k)
        for j in range(k if groups else 1):
            first = chosen[j] * group
            for i in range(first, min(first + group, count), WIDTH):
                some = min(count - i, WIDTH)
                found = append(
                    keys, places, found, to_keys(load_ints(x, row * stride + i, some), order), i, some, floor
                )
        write_selection(keys, places, found, k, indices[row], unsorted[row])
        for j in range(k):
            values[row, j] = x[row * stride + indices[row, j]]


@step
def _first_not_taken(indices: Array, row: int, taken: int) -> int:
    place, j = 0, 0
    while j < taken:
        place, j = (place + 1, 0) if indices[row, j] == place else (place, j + 1)
    return place


@kernel
def passes_kernel(
    begin: int, end: int, x: Array, stride: int, count: int, order: Order, like_keys: Array,
    values: Array, indices: Array,
) -> None:  # fmt: skip
    """For a range of short rows: find the best key, strike it out, and repeat. No branch depends on the keys' order."""
    keys, lowest = np.empty(count + WIDTH, like_keys.dtype), order[4]
    for row in range(begin, end):
        for i in range(0, count, WIDTH):
            lanes = to_keys(load_ints(x, row * stride + i, min(count - i, WIDTH)), order)
            store(keys, i, where(lane_ids() < count - i, lanes, lowest))
        for j in range(indices.shape[1]):
            best, first = load(keys, 0), splat(0, keys)
            for i in range(WIDTH, count, WIDTH):
                first, best = where(load(keys, i) > best, i, first), maximum(load(keys, i), best)
            top = reduce_max(best)
            start = -reduce_max(where(best == top, 0 - first, -count)) if count > WIDTH else 0
            lanes = load(keys, start)
            lane = trailing_zeros(int64(movemask(lanes == top)))
            store(keys, start, where(lane_ids() == lane, lowest, lanes))
            place = start + lane if top > lowest else _first_not_taken(indices, row, j)
            values[row, j], indices[row, j] = x[row * stride + place], place


def _bits(values: Array) -> Array:
    return values if values.dtype == np.uint8 else values.view(_WHOLES[values.itemsize])


def topk(x: Tensor, values: Tensor, indices: Tensor, largest: bool) -> Tensor | None:
    """Fill R×k `values` and `indices` from R contiguous rows. If they are not yet in order, return their keys."""
    (rows, count), k = x.shape, values.shape[1]
    memory, order, results = _bits(flat(x)), order_of(x.dtype, largest), (_bits(array(values)), indices.numpy())
    key = key_type(x.dtype)
    if count <= SHORT and k <= MAX_PASSES:
        work = rows * k * (count // 4 + 32)
        parallel_for(passes_kernel, rows, work, memory, x.stride(0), count, order, np.empty(0, key), *results)
        return None
    group = group_size(count, k)
    maxima = np.empty((rows, -(-count // group) if group else 0), key)
    unsorted = np.empty((rows, k if k > RANKED else 0), key)
    problem = memory, x.stride(0), count, group or count, order, maxima
    if group:
        parallel_for(maxima_kernel, maxima.size, rows * count // 4, *problem)
    work = 2 * (maxima.size + rows * (k * group or count))
    parallel_for(select_kernel, rows, work, *problem, *results, unsorted)
    return torch.from_numpy(unsorted) if k > RANKED else None
