"""log Σ exp(first[b, i] + second[b, j]) and its gradient, for the few pairs whose product of powers underflows."""

import math

from torch import Tensor

from pathsum.kernels.common.cpu.launch import Array, array, kernel, parallel_for


@kernel
def _sums_kernel(begin: int, end: int, first: Array, second: Array, pairs: Array, sums: Array) -> None:
    for pair in range(begin, end):
        b, i, j = pairs[pair]
        peak, total = -math.inf, 0.0
        for k in range(first.shape[2]):
            peak = max(peak, first[b, i, k] + second[b, j, k])
        for k in range(first.shape[2]):
            total += math.exp(first[b, i, k] + second[b, j, k] - peak)
        sums[b, i, j] = 0 if peak == -math.inf else peak + math.log(total)


@kernel
def _gradient_kernel(
    first: Array, second: Array, pairs: Array, sums: Array, grad_output: Array, gradient: Array
) -> None:
    for pair in range(len(pairs)):
        b, i, j = pairs[pair]
        for k in range(first.shape[2]):
            gradient[b, i, k] += grad_output[pair] * math.exp(first[b, i, k] + second[b, j, k] - sums[pair])


def exact_sums(first: Tensor, second: Tensor, marks: Tensor, sums: Tensor) -> None:
    """Sum the marked pairs directly. One with nothing but −inf gets 0."""
    if len(pairs := marks.nonzero().contiguous()):
        parallel_for(
            _sums_kernel, len(pairs), 8 * len(pairs) * first.shape[2], *map(array, (first, second, pairs, sums))
        )


def add_exact_gradient(
    first: Tensor, second: Tensor, marks: Tensor, sums: Tensor, grad_output: Tensor, gradient: Tensor
) -> None:
    """Add the marked pairs' part to the gradient of `first`. The pairs' three tables may be transposed alike."""
    if len(pairs := marks.nonzero().contiguous()):
        _gradient_kernel(*map(array, (first, second, pairs, sums[marks], grad_output[marks], gradient)))
