"""Log-sum-exp over the last axis of an A×R×N tensor, and its gradient."""

import math

import numpy as np
from torch import Tensor

from pathsum.kernels.common.cpu.launch import Array, array, flat, kernel, parallel_for, step, use_huge_pages
from pathsum.kernels.common.cpu.memory import (
    AHEAD,
    gather,
    load,
    load_masked,
    load_scalar,
    prefetch,
    store,
    store_masked,
)
from pathsum.kernels.common.cpu.powers import exp2
from pathsum.kernels.common.cpu.rows import INF, LN_2, LOG2_E, NAN, log2, row_shift, sum_exp, write_softmax
from pathsum.kernels.common.cpu.simd import WIDTH, Lanes, maximum, reduce_max, reduce_sum, to_float64, where
from pathsum.kernels.packing.cpu import packed

SPAN = 1 << 16
"""Longer rows are cut into parts, which stay in cache and go to several threads."""
GROUP = 16 * WIDTH
"""Rows in one piece of work."""


@step
def _load_column(x: Array, at: int, stride: int, active: int, offsets: Array, first: int) -> Lanes:
    """One column of `active` rows."""
    return load_masked(x, at + first, active, 0.0) if stride == 1 else gather(x, at, offsets, first)


@step
def _reduce_short_rows(x: Array, at: int, stride: int, active: int, length: int, shifts: Array, totals: Array) -> None:
    """Shifts and sums of rows of one to two vectors: a loop would cost as much as the row."""
    for r in range(active):
        low, high = load(x, at + r * stride), load_masked(x, at + r * stride + WIDTH, length - WIDTH, -INF)
        peak = reduce_max(maximum(low, high))
        shifts[r] = 0.0 if peak == -INF else peak
    for r in range(active):
        prefetch(x, at + r * stride + AHEAD)
        prefetch(x, at + r * stride + AHEAD + WIDTH)
        low, high = load(x, at + r * stride), load_masked(x, at + r * stride + WIDTH, length - WIDTH, -INF)
        totals[r] = reduce_sum(exp2((low - shifts[r]) * LOG2_E) + exp2((high - shifts[r]) * LOG2_E))


@step
def _infinity_or_nan(x: Array, at: int, stride: int, count: int) -> float:
    """A NaN sum comes from a NaN, or else from +inf."""
    for i in range(count):
        if math.isnan(load_scalar(x, at + i * stride)):
            return NAN
    return INF


@kernel
def reduce_kernel(
    begin: int, end: int, x: Array, strides: tuple[int, int, int], rows: int, count: int, group: int,
    parts: int, result: Array, norms: Array,
) -> None:  # fmt: skip
    """Reduce a range of pieces: each is one part of `group` rows. `result` is parts×A×R, flat."""
    groups = -(-rows // group)
    shifts, totals = np.empty(GROUP, norms.dtype), np.empty(GROUP, np.float64)
    offsets = np.empty(GROUP, np.int64)
    for piece in range(begin, end):
        part, a, first = piece % parts, piece // parts // groups, piece // parts % groups * group
        active, length = min(group, rows - first), min(SPAN, count - part * SPAN)
        at = a * strides[0] + first * strides[1] + part * SPAN * strides[2]
        if strides[2] == 1 and WIDTH <= length <= 2 * WIDTH:
            _reduce_short_rows(x, at, strides[1], active, length, shifts, totals)
        elif strides[2] == 1 and length > 2 * WIDTH:
            for r in range(active):
                shifts[r] = row_shift(x, at + r * strides[1], length)
            for r in range(active):
                totals[r] = sum_exp(x, at + r * strides[1], length, shifts[r], 1.0)
        else:  # Rows that are shorter than a vector, or not contiguous, go side by side, one to a lane.
            for r in range(-(-active // WIDTH) * WIDTH):
                offsets[r], shifts[r], totals[r] = min(r, active - 1) * strides[1], -INF, 0.0
            for i in range(length):
                for r in range(0, active, WIDTH):
                    column = _load_column(x, at + i * strides[2], strides[1], active - r, offsets, r)
                    store(shifts, r, maximum(column, load(shifts, r)))
            for r in range(0, active, WIDTH):
                store(shifts, r, where(load(shifts, r) > -INF, load(shifts, r), 0.0))
            for i in range(length):
                for r in range(0, active, WIDTH):
                    column = _load_column(x, at + i * strides[2], strides[1], active - r, offsets, r)
                    store(totals, r, load(totals, r) + to_float64(exp2((column - load(shifts, r)) * LOG2_E)))
        offset = part * (len(result) // parts) + a * rows + first
        for r in range(0, active, WIDTH):
            store(totals, r, log2(load(totals, r)))
        for r in range(active):
            shift, log_total = shifts[r] + 0.0, totals[r]
            if math.isnan(log_total):
                shift, log_total = 0.0, _infinity_or_nan(x, at + r * strides[1], strides[2], length)
            if len(norms):
                norms[2 * (offset + r)], norms[2 * (offset + r) + 1] = shift, 0.0 if log_total == -INF else log_total
            shifts[r] = shift + log_total * LN_2
        for r in range(0, active, WIDTH):
            store_masked(result, offset + r, active - r, load(shifts, r))


@kernel
def softmax_kernel(
    begin: int, end: int, x: Array, strides: tuple[int, int, int], out: Array, out_strides: tuple[int, int, int],
    rows: int, count: int, group: int, parts: int, shifts: Array, log_totals: Array, grad_output: Array,
) -> None:  # fmt: skip
    """Write grad_output × softmax for a range of pieces. Both tensors have contiguous rows, or both columns."""
    groups = -(-rows // group)
    for piece in range(begin, end):
        part, a, first = piece % parts, piece // parts // groups, piece // parts % groups * group
        active, length, row = min(group, rows - first), min(SPAN, count - part * SPAN), a * rows + first
        at = a * strides[0] + first * strides[1] + part * SPAN * strides[2]
        offset = a * out_strides[0] + first * out_strides[1] + part * SPAN * out_strides[2]
        if strides[2] == 1 and out_strides[2] == 1:
            for r in range(active):
                shift, log_total, factor = shifts[row + r], log_totals[row + r], load_scalar(grad_output, row + r)
                write_softmax(
                    out, offset + r * out_strides[1], x, at + r * strides[1], length, shift, log_total, factor
                )
            continue
        for i in range(length):
            for r in range(0, active, WIDTH):
                column = load_masked(x, at + i * strides[2] + r, active - r, 0.0)
                column -= load_masked(shifts, row + r, active - r, 0.0)
                power = exp2(column * LOG2_E - load_masked(log_totals, row + r, active - r, 0.0))
                factors = load_masked(grad_output, row + r, active - r, 0.0)
                store_masked(out, offset + i * out_strides[2] + r, active - r, power * factors)


def _partition(x: Tensor) -> tuple[int, int, int]:
    """How many pieces of work there are, the rows in each, and the parts of a row.

    A piece of short rows is small enough that its pass for sums prefetches all of the next.
    """
    batch, rows, count = x.shape
    group = GROUP if x.stride(2) != 1 else min(max(AHEAD // max(count, 1), 1), GROUP)
    parts = max(-(-count // SPAN), 1)
    return batch * -(-rows // group) * parts, group, parts


def reduce(x: Tensor, result: Tensor, norms: Tensor) -> None:
    """Fill the A×R `result` and, unless it is empty, A×R×2 `norms`: each row's shift and base-2 log of its sum."""
    batch, rows, count = x.shape
    pieces, group, parts = _partition(x)
    partial = result if parts == 1 else norms.new_empty((parts, batch, rows))
    saved_norms = array(norms).ravel()[: None if parts == 1 else 0]
    arguments = flat(x), x.stride(), rows, count, group, parts
    parallel_for(reduce_kernel, pieces, batch * rows * count, *arguments, array(partial).ravel(), saved_norms)
    if parts > 1:
        reduce(partial.permute(1, 2, 0), result, norms)


def softmax(x: Tensor, result: Tensor, norms: Tensor, grad_output: Tensor) -> None:
    """Fill A×R×N `result`, which has contiguous rows or columns, with contiguous A×R `grad_output` × softmax."""
    if not any(x.stride(axis) == result.stride(axis) == 1 for axis in (1, 2)):
        copy = packed(x)
        softmax(copy, copy, norms, grad_output)
        result.copy_(copy)
        return
    pieces, group, parts = _partition(x)
    parallel_for(
        softmax_kernel, pieces, x.numel(), flat(x), x.stride(), flat(use_huge_pages(result)), result.stride(),
        *x.shape[1:], group, parts, *(flat(norms[..., i].contiguous()) for i in (0, 1)), flat(grad_output),
    )  # fmt: skip
