"""Top-k on the GPU: two kernels for short rows, two that share a long row's work, and the choice among all."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pathsum.kernels import with_contiguous_rows
from pathsum.kernels.common.gpu.launch import Kernel, ceil_div, row_alignment
from pathsum.kernels.common.gpu.rows import block_pointers
from pathsum.kernels.topk import gpu_radix
from pathsum.kernels.topk.gpu_select import Plan, best_keys, lowest, select, to_keys
from pathsum.kernels.topk.layout import RANKED, key_dtype, sort_by_keys

SHORT = 128
TOURNAMENT = 4096
TOURNAMENT_K = 64
OVERLAPPED_BLOCK = 1024
OVERLAPPED_ROWS, OVERLAPPED_BYTES = 128, 100 << 20
MAX_COMPARISONS = 1 << 28
"""To order more winners than this takes, torch's sort is quicker."""
RADIX_ELEMENTS = 1 << 21
"""A radix selection reads its input six times. With more elements, it first selects among groups."""
MAXIMA_TILE = (8192, 4)
"""The elements of a program that finds groups' maxima, and its warps."""

NO_INDEX = tl.constexpr(2**30)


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
    columns = tl.broadcast_to(tl.where(exists, tl.arange(0, BLOCK)[None, :], NO_INDEX), [ROWS, BLOCK])
    for i in range(k):
        found = tl.min(tl.where(keys == tl.max(keys, 1)[:, None], columns, NO_INDEX), 1)
        tl.store(indices + row * k + i, found, row < rows)
        tl.store(values + row * k + i, tl.load(x + row * stride + found, row < rows), row < rows)
        taken = columns == found[:, None]
        keys, columns = tl.where(taken, lowest(keys.dtype), keys), tl.where(taken, NO_INDEX, columns)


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
    starts = tl.where(lane * GROUP < count, lane * GROUP, NO_INDEX)
    best = tl.gather(best_keys(x, lane, count, LARGEST, GROUP, WIDTH, ALIGN), lane, 0)
    last_key, found = tl.max(best), k * 0 - 1
    for i in range(k):
        key = tl.max(best)
        start = tl.min(tl.where(best == key, starts, NO_INDEX))
        column = start + tl.arange(0, GROUP)
        value = tl.load(x + column, column < count, 0)
        keys = to_keys(value) ^ (LARGEST - 1)
        tied = (column < count) & (keys == key) & (column > tl.where(key == last_key, found, -1))
        last_key, found = key, tl.min(tl.where(tied, column, NO_INDEX))
        tl.store(indices + i + column * 0, column, column == found)
        tl.store(values + i + column * 0, value, column == found)
        left = (column < count) & ((keys < key) | (tied & (column > found)))
        best = tl.where(starts == start, tl.max(tl.where(left, keys, lowest(keys.dtype))), best)
        if not value.dtype.is_floating():
            starts = tl.where((starts == start) & (tl.max(left.to(tl.int32)) == 0), NO_INDEX, starts)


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
def _keys_at(source: "tuple[Any, ...]", positions: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    row, count, flip = source
    exists = live & (positions < count)
    return to_keys(tl.load(row + positions, exists, 0)) ^ flip, exists


@triton.jit
def _select_row(
    x: tl.tensor, scratch: tl.tensor, values: tl.tensor, indices: tl.tensor,
    count: tl.tensor, groups: tl.tensor, shift: tl.tensor, k: tl.tensor, flip: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    winners = select(_keys_at, (x, count, flip), scratch, groups, shift, k, BLOCK)
    for first in range(0, k, BLOCK // 4):
        i = first + tl.arange(0, BLOCK // 4)
        position = tl.load(winners + i, i < k, 0)
        tl.store(indices + i, position, i < k)
        tl.store(values + i, tl.load(x + position, i < k), i < k)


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


def group_shift(count: int, k: int) -> int:
    """Groups near √(count / k) balance the two selections. Few sizes are used, so few kernels compile."""
    ratio = count // k
    return 0 if ratio < 16 else 3 if ratio < 256 else 6 if ratio < 2**13 else 8 if ratio < 2**17 else 10


def slice_width(group: int, align: int) -> int:
    return min(max(8 * align, group // 8), group)


def select_tile(plan: Plan, rows: int, warps: int) -> tuple[int, int]:
    """The keys that a selecting program takes at a time, and its warps: those given, in the usual case."""
    longest = max(plan.groups, plan.k << plan.shift)
    if rows > 2048 and longest <= 2048:
        return 256, 1
    return (4096, 16) if rows <= 256 and longest > 8192 else (1024, warps)


def prefers_radix(plan: Plan, x: Tensor) -> bool:
    """Otherwise one program selects for a whole row, which is slow where few rows have long lists, or k is near all."""
    lists = plan.groups + (plan.k << plan.shift)
    if plan.shift == 0:
        return lists > 8192
    return lists * (64 - len(x)) > (3 << 19 if x.numel() <= RADIX_ELEMENTS else 1 << 23)


def prefers_overlap(plan: Plan, x: Tensor) -> bool:
    """Selecting hides behind reading only if there is much to read, and a row's selection is short."""
    is_large = len(x) >= OVERLAPPED_ROWS and x.nbytes >= OVERLAPPED_BYTES
    return is_large and max(plan.groups, plan.k << plan.shift) <= 8192


def full_alignment(count: int, x: Tensor) -> int:
    """`row_alignment` without the steps between 1 and 16 bytes, which would each compile."""
    align = row_alignment(count, x)
    return align if align * x.element_size() == 16 else min(align, 1)


def _maxima_config(x: Tensor, shift: int, largest: bool) -> tuple[int, tuple[int, ...]]:
    """The programs that share a row, and their constants."""
    count, group = x.shape[1], 1 << shift
    groups, align = min(MAXIMA_TILE[0] >> shift, 1024), full_alignment(count, x) if group >= 8 else 1
    return ceil_div(count, groups << shift), (int(largest), groups, group, slice_width(group, align), align)


def _maxima(x: Tensor, scratch: Tensor, shift: int, largest: bool) -> None:
    (rows, count), (parts, constants) = x.shape, _maxima_config(x, shift, largest)
    maxima_kernel(rows * parts, MAXIMA_TILE[1], x, scratch, x.stride(0), scratch.stride(0), count, parts, *constants)


def _by_radix(x: Tensor, values: Tensor, indices: Tensor, largest: bool, plan: Plan) -> Tensor:
    if plan.shift < 3 or x.numel() <= RADIX_ELEMENTS:
        return gpu_radix.select(x, values, indices, largest)
    maxima, groups = x.new_empty((len(x), plan.groups), dtype=key_dtype(x.dtype)), torch.empty_like(indices)
    _maxima(x, maxima, plan.shift, largest)
    gpu_radix.select(maxima, maxima.new_empty(groups.shape), groups, True)
    return gpu_radix.select(x, values, indices, largest, groups, plan.shift)


def topk(x: Tensor, values: Tensor, indices: Tensor, largest: bool) -> Tensor | None:
    """Fill R×k `values` and `indices` from R rows. If they are not yet in order, return their keys."""
    (rows, count), k, x = x.shape, values.shape[1], with_contiguous_rows(x)
    if count <= SHORT:
        block = 8 if count <= 8 else 32 if count <= 32 else SHORT
        short_kernel(
            ceil_div(rows, 1024 // block), 4, x, values, indices, x.stride(0), rows, count, k, largest - 1,
            full_alignment(count, x), 1024 // block, block,
        )  # fmt: skip
        return None
    if count <= TOURNAMENT and k <= TOURNAMENT_K:
        group, align = 32 if count <= 1024 else TOURNAMENT // 32, full_alignment(count, x)
        tournament_kernel(
            rows, 1, x, values, indices, x.stride(0), count, k, int(largest), group, min(4 * align, group), align
        )
        return None
    shift = group_shift(count, k) or 2 * (k > RANKED and count >= 5 * k)
    plan = Plan(ceil_div(count, 1 << shift), shift, k)
    if prefers_radix(plan, x):
        keys = _by_radix(x, values, indices, largest, plan)
        if k > RANKED:
            return keys
        for result, ordered in zip((values, indices), gpu_radix.ranked(keys, values, indices), strict=True):
            result.copy_(ordered)
        return None
    scratch = x.new_empty((rows, plan.scratch), dtype=key_dtype(x.dtype))
    pointers, sizes = (x, scratch, values, indices), (x.stride(0), plan.scratch, count)
    if prefers_overlap(plan, x):
        parts, constants = _maxima_config(x, shift, largest)
        overlapped_kernel(
            rows * parts, MAXIMA_TILE[1], *pointers, x.new_zeros(rows, dtype=torch.int32),
            *sizes, parts, *plan, largest - 1, *constants, OVERLAPPED_BLOCK,
        )  # fmt: skip
    else:
        _maxima(x, scratch, shift, largest)
        block, warps = select_tile(plan, rows, 4)
        select_kernel(rows, warps, *pointers, *sizes, *plan, largest - 1, block)
    return scratch[:, :k] if k > RANKED else None


def in_order(keys: Tensor, values: Tensor, indices: Tensor) -> list[Tensor]:
    order = gpu_radix.ranked if keys.numel() * keys.shape[1] <= MAX_COMPARISONS else sort_by_keys
    return order(keys, values, indices)
