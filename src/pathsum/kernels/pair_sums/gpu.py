"""log Σ exp(first[b, i] + second[b, j]) and its gradient, for the few pairs whose product of powers underflows."""

import triton
import triton.language as tl
from torch import Tensor

from pathsum.kernels.common.gpu.launch import Kernel
from pathsum.kernels.common.gpu.rows import INF

BLOCK = tl.constexpr(256)


@triton.jit
def _next_marked(marks: tl.tensor, stride: tl.tensor, start: tl.tensor, others: tl.tensor) -> tl.tensor:
    """The first marked pair from `start` on, or `others`."""
    found = others
    while (start < others) & (found == others):
        j = start + tl.arange(0, BLOCK)
        found = tl.min(tl.where(tl.load(marks + j * stride, j < others, 0) != 0, j, others))
        start += BLOCK
    return found


@Kernel
def pairs_kernel(
    first: tl.tensor, second: tl.tensor, marks: tl.tensor, sums: tl.tensor, grad_output: tl.tensor, gradient: tl.tensor,
    stride_i: tl.int64, stride_j: tl.int64, rows: tl.int32, others: tl.int32, columns: tl.int32, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns one row of `first`, and goes through its marked pairs in order."""
    row = tl.program_id(0).to(tl.int64)
    own, pairs = row * columns + tl.arange(0, BLOCK), row // rows * rows * others + row % rows * stride_i
    j = _next_marked(marks + pairs, stride_j, others * 0, others)
    while j < others:
        other, pair = (row // rows * others + j) * columns + tl.arange(0, BLOCK), pairs + j * stride_j
        peak, total = tl.full([], -INF, sums.dtype.element_ty), tl.zeros([], sums.dtype.element_ty)
        for at in range(0, columns, BLOCK):
            exists = at + tl.arange(0, BLOCK) < columns
            x = tl.load(first + own + at, exists, -INF) + tl.load(second + other + at, exists, -INF)
            if BACKWARD:
                share = tl.load(grad_output + pair) * tl.exp(x - tl.load(sums + pair))
                tl.store(gradient + own + at, tl.load(gradient + own + at, exists) + share, exists)
            else:
                higher = tl.maximum(peak, tl.max(x))
                shift = tl.where(higher == -INF, 0.0, higher)
                peak, total = higher, total * tl.exp(peak - shift) + tl.sum(tl.exp(x - shift))
        if not BACKWARD:
            tl.store(sums + pair, tl.where(peak == -INF, 0.0, peak + tl.log(total)))
        j = _next_marked(marks + pairs, stride_j, j + 1, others)


def exact_sums(first: Tensor, second: Tensor, marks: Tensor, sums: Tensor) -> None:
    """Sum the marked pairs directly. One with nothing but −inf gets 0."""
    _launch(first, second, marks, sums, sums, first, backward=False)


def add_exact_gradient(
    first: Tensor, second: Tensor, marks: Tensor, sums: Tensor, grad_output: Tensor, gradient: Tensor
) -> None:
    """Add the marked pairs' part to the gradient of `first`. The pairs' three tables may be transposed alike."""
    _launch(first, second, marks, sums, grad_output, gradient, backward=True)


def _launch(*tables: Tensor, backward: bool) -> None:
    (batch, rows, columns), marks = tables[0].shape, tables[2]
    pairs_kernel(batch * rows, 2, *tables, *marks.stride()[1:], rows, marks.shape[2], columns, backward)
