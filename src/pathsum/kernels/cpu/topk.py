"""Top-k on the CPU. Winners lie in the k groups of neighbours with the best maxima: only those are read twice."""

import math

import numpy as np
import torch
from torch import Tensor

from pathsum.kernels.cpu.keys import Order, order_of, to_keys
from pathsum.kernels.cpu.launch import Array, array, flat, kernel, spread
from pathsum.kernels.cpu.memory import AHEAD, load_bits, prefetch
from pathsum.kernels.cpu.selection import SPARE, append, conclude, keep_best
from pathsum.kernels.cpu.simd import WIDTH, lane_numbers, max_of, maximum, splat, where
from pathsum.kernels.selecting import RANKED

_WHOLES = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}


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
            best = maximum(to_keys(load_bits(x, at + i, WIDTH), order), best)
        if whole < length:
            tail = to_keys(load_bits(x, at + whole, length - whole), order)
            best = where(lane_numbers() < length - whole, maximum(tail, best), best)
        maxima[row, g] = max_of(best)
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
                    keys, places, found, to_keys(load_bits(x, row * stride + i, some), order), i, some, floor
                )
        conclude(keys, places, found, k, indices[row], unsorted[row])
        for j in range(k):
            values[row, j] = x[row * stride + indices[row, j]]


def _bits(values: Array) -> Array:
    return values if values.dtype == np.uint8 else values.view(_WHOLES[values.itemsize])


def topk(x: Tensor, values: Tensor, indices: Tensor, largest: bool) -> Tensor | None:
    """Fill R×k `values` and `indices` from R contiguous rows. If they are not yet in order, return their keys."""
    (rows, count), k = x.shape, values.shape[1]
    group = group_size(count, k)
    memory = _bits(flat(x))
    maxima = np.empty((rows, -(-count // group) if group else 0), _WHOLES[max(memory.itemsize, 4)])
    unsorted = np.empty((rows, k if k > RANKED else 0), maxima.dtype)
    problem = memory, x.stride(0), count, group or count, order_of(x.dtype, largest), maxima
    if group:
        spread(maxima_kernel, maxima.size, rows * count // 4, *problem)
    work = 2 * (maxima.size + rows * (k * group or count))
    spread(select_kernel, rows, work, *problem, _bits(array(values)), array(indices), unsorted)
    return torch.from_numpy(unsorted) if k > RANKED else None
