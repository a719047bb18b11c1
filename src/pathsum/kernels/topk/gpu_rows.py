"""The kernels of top-k: two for short rows, which need one launch, and two that share a long row's work."""

from typing import Any

import triton
import triton.language as tl

from pathsum.kernels.common.gpu.launch import Kernel
from pathsum.kernels.common.gpu.rows import block_pointers
from pathsum.kernels.topk.gpu_keys import best_keys, lowest, to_keys
from pathsum.kernels.topk.gpu_selection import select

NOWHERE = tl.constexpr(2**30)


@Kernel
def short_kernel(
    x: tl.tensor, values: tl.tensor, indices: tl.tensor,
    stride: tl.int64, rows: tl.int64, count: tl.int32, k: tl.int32, flip: tl.int32,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program holds ROWS whole rows in registers, and takes the best of each k times."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    pointers, exists = block_pointers(x + row * stride, 0, count, 1, BLOCK, ALIGN)
    keys = to_keys(tl.load(pointers, (row < rows)[:, None] & exists, 0)) ^ flip
    keys = tl.where(exists, keys, lowest(keys.dtype))
    columns = tl.broadcast_to(tl.where(exists, tl.arange(0, BLOCK)[None, :], NOWHERE), [ROWS, BLOCK])
    for i in range(k):
        found = tl.min(tl.where(keys == tl.max(keys, 1)[:, None], columns, NOWHERE), 1)
        tl.store(indices + row * k + i, found, row < rows)
        tl.store(values + row * k + i, tl.load(x + row * stride + found, row < rows), row < rows)
        taken = columns == found[:, None]
        keys, columns = tl.where(taken, lowest(keys.dtype), keys), tl.where(taken, NOWHERE, columns)


@Kernel
def tournament_kernel(
    x: tl.tensor, values: tl.tensor, indices: tl.tensor, stride: tl.int64, count: tl.int32, k: tl.int32,
    LARGEST: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    """A warp owns a row of up to 32 groups, and keeps the best key of each in a lane.

    k times it reads the leading group again, from cache, for the winner and the runner-up.
    """
    row = tl.program_id(0).to(tl.int64)
    x, values, indices = x + row * stride, values + row * k, indices + row * k
    lane = tl.arange(0, 32)
    starts = tl.where(lane * GROUP < count, lane * GROUP, NOWHERE)
    best = tl.gather(best_keys(x, lane, count, LARGEST, GROUP, WIDTH, ALIGN), lane, 0)
    last_key, found = tl.max(best), k * 0 - 1
    for i in range(k):
        key = tl.max(best)
        start = tl.min(tl.where(best == key, starts, NOWHERE))
        column = start + tl.arange(0, GROUP)
        value = tl.load(x + column, column < count, 0)
        keys = to_keys(value) ^ (LARGEST - 1)
        tied = (column < count) & (keys == key) & (column > tl.where(key == last_key, found, -1))
        last_key, found = key, tl.min(tl.where(tied, column, NOWHERE))
        tl.store(indices + i + column * 0, column, column == found)
        tl.store(values + i + column * 0, value, column == found)
        left = (column < count) & ((keys < key) | (tied & (column > found)))
        best = tl.where(starts == start, tl.max(tl.where(left, keys, lowest(keys.dtype))), best)
        if not value.dtype.is_floating():
            starts = tl.where((starts == start) & (tl.max(left.to(tl.int32)) == 0), NOWHERE, starts)


@triton.jit
def _find_maxima(
    x: tl.tensor, scratch: tl.tensor, count: tl.tensor, part: tl.tensor,
    LARGEST: tl.constexpr, GROUPS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    groups = part * GROUPS + tl.arange(0, GROUPS)
    tl.store(scratch + groups, best_keys(x, groups, count, LARGEST, GROUP, WIDTH, ALIGN), groups * GROUP < count)


@Kernel
def maxima_kernel(
    x: tl.tensor, scratch: tl.tensor, stride: tl.int64, pitch: tl.int64, count: tl.int32, parts: tl.int32,
    LARGEST: tl.constexpr, GROUPS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    """A program finds the best key in each of GROUPS groups of one row. This is the one full read."""
    row, part = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts
    _find_maxima(x + row * stride, scratch + row * pitch, count, part, LARGEST, GROUPS, GROUP, WIDTH, ALIGN)


@triton.jit
def _keys_at(source: "tuple[Any, ...]", places: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    row, count, flip = source
    exists = live & (places < count)
    return to_keys(tl.load(row + places, exists, 0)) ^ flip, exists


@triton.jit
def _select_row(
    x: tl.tensor, scratch: tl.tensor, values: tl.tensor, indices: tl.tensor,
    count: tl.tensor, groups: tl.tensor, shift: tl.tensor, k: tl.tensor, flip: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    winners = select(_keys_at, (x, count, flip), scratch, groups, shift, k, BLOCK)
    for first in range(0, k, BLOCK // 4):
        i = first + tl.arange(0, BLOCK // 4)
        place = tl.load(winners + i, i < k, 0)
        tl.store(indices + i, place, i < k)
        tl.store(values + i, tl.load(x + place, i < k), i < k)


@Kernel
def select_kernel(
    x: tl.tensor, scratch: tl.tensor, values: tl.tensor, indices: tl.tensor, stride: tl.int64, pitch: tl.int64,
    count: tl.int32, groups: tl.int32, shift: tl.int32, k: tl.int32, flip: tl.int32, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns one row, whose groups' best keys are known."""
    row = tl.program_id(0).to(tl.int64)
    x, scratch = x + row * stride, scratch + row * pitch
    _select_row(x, scratch, values + row * k, indices + row * k, count, groups, shift, k, flip, BLOCK)


@Kernel
def overlapped_kernel(
    x: tl.tensor, scratch: tl.tensor, values: tl.tensor, indices: tl.tensor, finished: tl.tensor,
    stride: tl.int64, pitch: tl.int64, count: tl.int32, parts: tl.int32,
    groups: tl.int32, shift: tl.int32, k: tl.int32, flip: tl.int32,
    LARGEST: tl.constexpr, GROUPS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Both kernels in one: the last program to finish its part of a row selects, while later rows are being read."""
    row, part = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts
    x, scratch = x + row * stride, scratch + row * pitch
    _find_maxima(x, scratch, count, part, LARGEST, GROUPS, GROUP, WIDTH, ALIGN)
    tl.debug_barrier()
    if tl.atomic_add(finished + row, 1) == parts - 1:
        _select_row(x, scratch, values + row * k, indices + row * k, count, groups, shift, k, flip, BLOCK)
