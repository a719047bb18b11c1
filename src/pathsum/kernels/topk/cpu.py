"""Top-k on the CPU. Winners lie in the k groups of neighbours with the best maxima: only those are read twice.

Selection works on keys, which are integers in the order of the values. Every NaN has one key, the highest, and both
zeros have the key 0. Flipping its bits reverses the order. Lists of keys stay in the order of position, which settles
ties, and have SPARE entries beyond their end, for whole vectors and for ranks.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from numba import int64
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from pathsum.kernels.common.cpu.launch import Array, array, flat, kernel, parallel_for, step
from pathsum.kernels.common.cpu.memory import AHEAD, load, load_ints, prefetch, store
from pathsum.kernels.common.cpu.simd import (
    WIDTH,
    Lanes,
    lane_ids,
    maximum,
    minimum,
    movemask,
    reduce_max,
    reduce_sum,
    splat,
    where,
)
from pathsum.kernels.packing.cpu import packed
from pathsum.kernels.topk.layout import RANKED, key_dtype, sort_by_keys

Order = tuple[int, int, int, int, int]
"""The mask of a value's size, the bound below which its bits mean minus, infinity's size, the flip, the lowest key."""

_TORCH_INTS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_NUMPY_INTS = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}
SHORT, MAX_PASSES = 1024, 24
"""Up to these, a pass over the row for each winner is quicker than groups."""

FEW = 16
SPARE = RANKED + FEW + WIDTH


@functools.cache
def key_type(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype(f"i{key_dtype(dtype).itemsize}")


@functools.cache
def order_of(dtype: torch.dtype, largest: bool) -> Order:
    keys = torch.iinfo(key_dtype(dtype))
    if not dtype.is_floating_point:
        return -1, keys.min, keys.max, largest - 1, keys.min
    whole = _TORCH_INTS[dtype.itemsize]
    infinity = int(torch.tensor(math.inf, dtype=dtype, device="cpu").view(whole))
    return torch.iinfo(whole).max, 0, infinity, largest - 1, keys.min


@step
def to_keys(bits: Lanes, order: Order) -> Lanes:
    """From the values' bits, widened with their sign."""
    size = bits & order[0]
    return where(size > order[2], order[0], where(bits < order[1], 0 - size, size)) ^ order[3]


@step
def _pad(keys: Array, count: int, key: int) -> None:
    store(keys, count, splat(key, keys))


@step
def _threshold(keys: Array, count: int, k: int) -> tuple[int, int]:
    """Bisect for a key that k reach. Return it, and how many that equal it may be taken."""
    _pad(keys, count, keys[0])
    lows = highs = load(keys, 0)
    for i in range(WIDTH, count, WIDTH):
        lows, highs = minimum(load(keys, i), lows), maximum(load(keys, i), highs)
    low, high, above = -1 - reduce_max(-1 - lows), reduce_max(highs) + 0, 0
    _pad(keys, count, low)
    while low < high:
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
        counts = splat(0, keys)
        for i in range(0, count, WIDTH):
            counts = where(load(keys, i) >= middle, counts + 1, counts)
        found = reduce_sum(counts)
        low, above = middle if found >= k else low, found if found < k else above
        high = high if found > k else middle - (found < k)
    return low, k - above


@step
def keep_best(keys: Array, positions: Array, count: int, k: int) -> int:
    """Pack the k best together, in place; return a key that they all reach."""
    cutoff, allowed = _threshold(keys, count, k)
    kept = 0
    for i in range(count):
        key = keys[i]
        keys[kept], positions[kept] = key, positions[i]
        allowed -= key == cutoff
        kept += (key > cutoff) | ((key == cutoff) & (allowed >= 0))
    return cutoff


@step
def append(keys: Array, positions: Array, count: int, lanes: Lanes, first: int, active: int, cutoff: int) -> int:
    """List those of a vector's first `active` keys that reach the floor; return the list's new length."""
    wanted = int64(movemask((lanes >= cutoff) & (lane_ids() < active)))
    store(keys, count, lanes)
    at = count
    while wanted:
        lane = trailing_zeros(wanted)
        keys[count], positions[count] = keys[at + lane], first + lane
        count, wanted = count + 1, wanted & (wanted - 1)
    return count


@step
def write_selection(keys: Array, positions: Array, count: int, k: int, winners: Array, unsorted: Array) -> None:
    """Give the winners' positions: up to RANKED in order; more by position, with their keys in `unsorted`."""
    if k > RANKED or count > k + FEW:
        keep_best(keys, positions, count, k)
        count = k
    if k > RANKED:
        for i in range(k):
            winners[i], unsorted[i] = positions[i], keys[i]
        return
    for first in range(0, count, WIDTH):
        mine, rank = load(keys, first), splat(0, positions)
        for j in range(count):
            rank += where((mine < keys[j]) | ((mine == keys[j]) & (lane_ids() > j - first)), splat(1, positions), 0)
        store(positions, count + first, rank)
    for i in range(count):
        keys[positions[count + i]] = positions[i]
    for i in range(k):
        winners[i] = keys[i]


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
def column_maxima_kernel(
    begin: int, end: int, x: Array, spacing: int, count: int, group: int, order: Order, maxima: Array, rows: int
) -> None:
    """The same where the columns are contiguous, for a range of groups. `maxima` is groups × whole vectors of rows."""
    for g in range(begin, end):
        maxima[g] = order[4]
        for i in range(g * group, min(g * group + group, count)):
            for row in range(0, rows, WIDTH):
                keys = to_keys(load_ints(x, i * spacing + row, min(rows - row, WIDTH)), order)
                store(maxima[g], row, maximum(keys, load(maxima[g], row)))


@kernel
def select_kernel(
    begin: int, end: int, x: Array, stride: int, spacing: int, count: int, group: int, order: Order, maxima: Array,
    values: Array, indices: Array, unsorted: Array,
) -> None:  # fmt: skip
    """Select for a range of rows. Without maxima, a row is one group. Its elements are `spacing` apart."""
    groups, k = maxima.shape[1], indices.shape[1]
    length = max(groups, k * group if groups else count) + SPARE
    keys, positions, chosen = np.empty(length, maxima.dtype), np.empty(length, np.int32), np.zeros(groups + 1, np.int32)
    copied = np.empty(group * (spacing != 1), x.dtype)
    for row in range(begin, end):
        cutoff, found = order[4], 0
        if groups:
            for g in range(groups):
                keys[g], chosen[g] = maxima[row, g], g
            cutoff = keep_best(keys, chosen, groups, k)
        for j in range(k if groups else 1):
            first, size = chosen[j] * group, min(group, count - chosen[j] * group)
            for i in range(min(size, len(copied))):
                copied[i] = x[row * stride + (first + i) * spacing]
            source, at = (x, row * stride + first) if spacing == 1 else (copied, 0)
            for i in range(0, size, WIDTH):
                active = min(size - i, WIDTH)
                lanes = to_keys(load_ints(source, at + i, active), order)
                found = append(keys, positions, found, lanes, first + i, active, cutoff)
        write_selection(keys, positions, found, k, indices[row], unsorted[row])
        for j in range(k):
            values[row, j] = x[row * stride + indices[row, j] * spacing]


@step
def _first_not_taken(indices: Array, row: int, taken: int) -> int:
    position, j = 0, 0
    while j < taken:
        position, j = (position + 1, 0) if indices[row, j] == position else (position, j + 1)
    return position


@kernel
def short_kernel(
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
            position = start + lane if top > lowest else _first_not_taken(indices, row, j)
            values[row, j], indices[row, j] = x[row * stride + position], position


def _bits(values: Array) -> Array:
    return values if values.dtype == np.uint8 else values.view(_NUMPY_INTS[values.itemsize])


def topk(x: Tensor, values: Tensor, indices: Tensor, largest: bool) -> Tensor | None:
    """Fill R×k `values` and `indices` from R rows. If they are not yet in order, return their keys."""
    (rows, count), k, key = x.shape, values.shape[1], key_type(x.dtype)
    is_short, group = count <= SHORT and k <= MAX_PASSES, group_size(count, k)
    if x.stride(1) != 1 and (is_short or not group or x.stride(0) != 1):
        x = packed(x)
    memory, order, results = _bits(flat(x)), order_of(x.dtype, largest), (_bits(array(values)), indices.numpy())
    if is_short:
        work = rows * k * (count // 4 + 32)
        parallel_for(short_kernel, rows, work, memory, x.stride(0), count, order, np.empty(0, key), *results)
        return None
    (stride, spacing), sizes = x.stride(), (count, group or count, order)
    maxima = np.empty((rows, -(-count // group) if group else 0), key)
    if spacing != 1:
        by_group = np.empty((maxima.shape[1], -(-rows // WIDTH) * WIDTH), key)
        parallel_for(column_maxima_kernel, len(by_group), rows * count // 4, memory, spacing, *sizes, by_group, rows)
        maxima[:] = by_group.T[:rows]
    elif group:
        parallel_for(maxima_kernel, maxima.size, rows * count // 4, memory, stride, *sizes, maxima)
    unsorted, work = np.empty((rows, k if k > RANKED else 0), key), 2 * (maxima.size + rows * (k * group or count))
    parallel_for(select_kernel, rows, work, memory, stride, spacing, *sizes, maxima, *results, unsorted)
    return torch.from_numpy(unsorted) if k > RANKED else None


in_order = sort_by_keys
