"""Top-k on the GPU: which kernels serve a shape."""

import torch
from torch import Tensor

from pathsum.kernels.common.gpu.launch import ceil_div, row_alignment
from pathsum.kernels.topk.gpu_rows import (
    maxima_kernel,
    overlapped_kernel,
    select_kernel,
    short_kernel,
    tournament_kernel,
)
from pathsum.kernels.topk.gpu_selection import Plan
from pathsum.kernels.topk.layout import RANKED, key_dtype

SHORT = 128
TOURNAMENT = 4096
TOURNAMENT_K = 64
OVERLAPPED_BLOCK = 1024
OVERLAPPED_ROWS, OVERLAPPED_BYTES = 128, 100 << 20
MAXIMA_TILE = (8192, 4)
"""The elements of a program that finds groups' maxima, and its warps."""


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


def sorting_pays(plan: Plan, rows: int) -> bool:
    """One program selects for a whole row. A sort uses the whole card, and wins on few long lists or a k near all."""
    if plan.shift == 0 and ((rows <= 64 and plan.groups >= 2**16) or plan.k > max(plan.groups // 2, RANKED)):
        return True
    return (plan.groups + (plan.k << plan.shift)) * (24 - rows) > 2**23


def overlap_pays(plan: Plan, x: Tensor) -> bool:
    """Selecting hides behind reading only if there is much to read, and a row's selection is short."""
    is_large = len(x) >= OVERLAPPED_ROWS and x.nbytes >= OVERLAPPED_BYTES
    return is_large and max(plan.groups, plan.k << plan.shift) <= 8192


def full_alignment(count: int, x: Tensor) -> int:
    """`row_alignment` without the steps between 1 and 16 bytes, which would each compile."""
    align = row_alignment(count, x)
    return align if align * x.element_size() == 16 else min(align, 1)


def _reading(x: Tensor, shift: int, largest: bool) -> tuple[int, tuple[int, ...]]:
    """The programs that share a row, and their constants."""
    count, group = x.shape[1], 1 << shift
    groups, align = min(MAXIMA_TILE[0] >> shift, 1024), full_alignment(count, x) if shift else 1
    return ceil_div(count, groups << shift), (int(largest), groups, group, slice_width(group, align), align)


def _maxima(x: Tensor, scratch: Tensor, shift: int, largest: bool) -> None:
    (rows, count), (parts, constants) = x.shape, _reading(x, shift, largest)
    maxima_kernel(rows * parts, MAXIMA_TILE[1], x, scratch, x.stride(0), scratch.stride(0), count, parts, *constants)


def _keys(x: Tensor, shift: int, largest: bool) -> Tensor:
    keys = x.new_empty((len(x), ceil_div(x.shape[1], 1 << shift)), dtype=key_dtype(x.dtype))
    _maxima(x, keys, shift, largest)
    return keys


def _by_sorting(x: Tensor, k: int, shift: int, largest: bool) -> Tensor:
    """The winners' places, with torch's stable sort in place of both selections."""
    best = _keys(x, shift, largest).argsort(descending=True, stable=True)[:, :k]
    if shift == 0:
        return best
    places = ((best.sort().values << shift)[..., None] + torch.arange(1 << shift, device=x.device)).flatten(1)
    keys = _keys(x.gather(1, places.clamp(max=x.shape[1] - 1)), 0, largest)
    keys.masked_fill_(places >= x.shape[1], torch.iinfo(keys.dtype).min)
    return places.gather(1, keys.argsort(descending=True, stable=True)[:, :k])


def topk(x: Tensor, values: Tensor, indices: Tensor, largest: bool) -> Tensor | None:
    """Fill R×k `values` and `indices` from R contiguous rows. If they are not yet in order, return their keys."""
    (rows, count), k = x.shape, values.shape[1]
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
    shift = group_shift(count, k)
    plan = Plan(ceil_div(count, 1 << shift), shift, k)
    if sorting_pays(plan, rows):
        torch.gather(x, 1, indices.copy_(_by_sorting(x, k, shift, largest)), out=values)
        return None
    scratch = x.new_empty((rows, plan.scratch), dtype=key_dtype(x.dtype))
    pointers, sizes = (x, scratch, values, indices), (x.stride(0), plan.scratch, count)
    if overlap_pays(plan, x):
        parts, constants = _reading(x, shift, largest)
        overlapped_kernel(
            rows * parts, MAXIMA_TILE[1], *pointers, x.new_zeros(rows, dtype=torch.int32),
            *sizes, parts, *plan, largest - 1, *constants, OVERLAPPED_BLOCK,
        )  # fmt: skip
    else:
        _maxima(x, scratch, shift, largest)
        block, warps = select_tile(plan, rows, 4)
        select_kernel(rows, warps, *pointers, *sizes, *plan, largest - 1, block)
    return scratch[:, :k] if k > RANKED else None
