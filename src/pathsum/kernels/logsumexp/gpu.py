"""Log-sum-exp over the last axis of an A×R×N tensor, and its gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pathsum.kernels.common.gpu.launch import Kernel, ceil_div, power_of_two, row_alignment
from pathsum.kernels.common.gpu.rows import LN_2, LOG2_E, block_pointers, max_and_sum_exp

MIN_PROGRAMS = 1024
"""With fewer, long rows are cut into parts, whose results are reduced again."""


@triton.jit
def _program_tile(
    blocks: tl.tensor, parts: tl.tensor, count: tl.tensor, span: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's index on the first axis, its ROWS rows, its part, and that part's length."""
    program, blocks, parts = tl.program_id(0).to(tl.uint32), blocks.to(tl.uint32), parts.to(tl.uint32)
    part, block = (program % parts).to(tl.int64), program // parts
    row = (block % blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return (block // blocks).to(tl.int64), row, part, tl.minimum(count - part * span, span).to(tl.int32)


@Kernel
def reduce_kernel(
    x: tl.tensor, result: tl.tensor, norms: tl.tensor,
    stride_a: tl.int64, stride_r: tl.int64, stride_n: tl.int64,
    rows: tl.int64, count: tl.int64, span: tl.int64, blocks: tl.int32, parts: tl.int32, needs_grad: tl.int32,
    ACROSS: tl.constexpr, ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, SLICES: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns `span` columns of ROWS rows. ACROSS says that rows, not columns, are neighbours in memory."""
    a, row, part, length = _program_tile(blocks, parts, count, span, ROWS)
    starts = x + a * stride_a + part * span * stride_n + (row if ACROSS else row * stride_r)
    peak, total = max_and_sum_exp(starts, row < rows, length, stride_n, norms.dtype.element_ty, BLOCK, ALIGN, SLICES)
    offset = (a * rows + row) * parts + part
    tl.store(result + offset, peak + tl.log2(total) * LN_2, row < rows)
    if needs_grad != 0:
        tl.store(norms + 2 * offset, peak, row < rows)
        tl.store(norms + 2 * offset + 1, tl.log2(tl.where(total == 0, 1.0, total)), row < rows)


@Kernel
def softmax_kernel(
    x: tl.tensor, result: tl.tensor, norms: tl.tensor, grad_output: tl.tensor,
    stride_a: tl.int64, stride_r: tl.int64, stride_n: tl.int64, out_a: tl.int64, out_r: tl.int64, out_n: tl.int64,
    rows: tl.int64, count: tl.int64, blocks: tl.int32, parts: tl.int32,
    ACROSS: tl.constexpr, ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns BLOCK columns of ROWS rows, and writes grad_output × softmax."""
    a, row, part, length = _program_tile(blocks, parts, count, BLOCK, ROWS)
    live, offset = row < rows, a * rows + row
    starts = x + a * stride_a + part * BLOCK * stride_n + (row if ACROSS else row * stride_r)
    pointers, exists = block_pointers(starts, 0, length, stride_n, BLOCK, ALIGN)
    scores = tl.load(pointers, live[:, None] & exists, 0.0)
    peak, log_total = tl.load(norms + 2 * offset, live, 0.0), tl.load(norms + 2 * offset + 1, live, 0.0)
    factor = tl.load(grad_output + offset, live, 0.0) * tl.exp2(-log_total)
    value = tl.exp2((scores.to(peak.dtype) - peak[:, None]) * LOG2_E) * factor[:, None]
    outs = result + a * out_a + part * BLOCK * out_n + (row if ACROSS else row * out_r)
    pointers, exists = block_pointers(outs, 0, length, out_n, BLOCK, ALIGN)
    tl.store(pointers, value, live[:, None] & exists)


def tile(count: int, across: bool) -> tuple[int, int, int]:
    """A program's rows, its columns at a time, and its warps."""
    if across:
        block = power_of_two(count, 2, 32)
        return 2048 // block, block, 4
    block = power_of_two(count, 2, 4096)
    return (min(1024 // block, 256), block, 1) if block <= 1024 else (1, block, 4)


def slices_of(block: int, across: bool) -> int:
    """A short row is read in slices, so that fewer lanes share it."""
    return 1 if across or not 8 <= block <= 128 else 2 if block in (8, 32) else 4


def _is_across(*tensors: Tensor) -> bool:
    return all(x.stride(1) == 1 and x.stride(2) != 1 and x.shape[1] >= 16 for x in tensors)


def reduce(x: Tensor, result: Tensor, norms: Tensor) -> None:
    """Fill the A×R `result` and, unless it is empty, A×R×2 `norms`: each row's shift and base-2 log of its sum."""
    batch, rows, count = x.shape
    across = _is_across(x)
    height, block, warps = tile(count, across)
    blocks = ceil_div(rows, height)
    programs = batch * blocks
    span = max(ceil_div(ceil_div(count, block), ceil_div(MIN_PROGRAMS, max(programs, 1))), 4) * block
    span = min(span, 2**30)
    parts = max(ceil_div(count, span), 1)
    partial = result if parts == 1 else torch.empty((batch, rows, parts), dtype=norms.dtype, device=x.device)
    slices = slices_of(block, across)
    reduce_kernel(
        programs * parts, warps, x, partial, norms, *x.stride(), rows, count, span, blocks, parts,
        int(parts == 1 and norms.numel() > 0), across, row_alignment(count, x), height, block // slices, slices,
    )  # fmt: skip
    if parts > 1:
        reduce(partial, result, norms)


def softmax(x: Tensor, result: Tensor, norms: Tensor, grad_output: Tensor) -> None:
    """Fill A×R×N `result` with contiguous A×R `grad_output` times the softmax."""
    batch, rows, count = x.shape
    across = _is_across(x, result)
    height, block, warps = tile(count, across)
    blocks, parts = ceil_div(rows, height), ceil_div(count, block)
    softmax_kernel(
        batch * blocks * parts, warps, x, result, norms, grad_output, *x.stride(), *result.stride(),
        rows, count, blocks, parts, across, row_alignment(count, x, result), height, block,
    )  # fmt: skip
