"""Log-sum-exp: the row reduction of the losses, on its own."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pathsum import kernels
from pathsum._core import checks, dispatch
from pathsum._core.dispatch import operator
from pathsum.kernels.common.layout import working_dtype


def _as_rows(x: Tensor, dim: int) -> Tensor:
    """A×R×N, with the reduced axis last. It is a view unless the other axes cannot be merged."""
    shape = tuple(x.shape)
    outer, count, inner = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
    return x.reshape(1, outer, count) if inner == 1 else x.reshape(outer, count, inner).transpose(1, 2)


def _allocate(rows: Tensor, needs_grad: bool) -> tuple[Tensor, Tensor]:
    batch, count, _ = rows.shape
    return rows.new_empty(batch, count), rows.new_empty(batch, count, 2 * needs_grad, dtype=working_dtype(rows))


@operator("logsumexp")
def _reduce(rows: Tensor, needs_grad: bool) -> tuple[Tensor, Tensor]:
    result, norms = _allocate(rows, needs_grad)
    kernels.load("logsumexp", rows.device).reduce(rows, result, norms)
    return result, norms


@operator("logsumexp_gradient")
def _gradient(rows: Tensor, norms: Tensor, grad_output: Tensor) -> Tensor:
    result = torch.empty_like(rows)
    if result.numel():
        kernels.load("logsumexp", rows.device).softmax(rows, result, norms.contiguous(), grad_output.contiguous())
    return result


_reduce.register_fake(_allocate)
_gradient.register_fake(lambda rows, norms, grad_output: torch.empty_like(rows))


def _backward(ctx: Any, grad_output: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, None]:
    if grad_output is None:
        return None, None
    rows, norms = ctx.saved_tensors
    if torch.is_grad_enabled() or norms.shape[2] == 0:
        # Under create_graph the gradient is made of torch's own steps, which have derivatives.
        empty = (rows == -math.inf).all(-1, keepdim=True)
        return rows.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0) * grad_output[..., None], None
    return _gradient(rows, norms, grad_output), None


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


_reduce.register_autograd(_backward, setup_context=_setup_context)


def _merge_dims(x: Tensor, dim: Sequence[int]) -> tuple[Tensor, list[int]]:
    """With the axes merged into the first of them, and the axes in order."""
    dims = sorted(checks.axis(one, x.dim()) for one in dim)
    if not dims or len(set(dims)) != len(dims):
        raise ValueError(f"dim must name at least one axis, and none twice, but is {dim}")
    end = dims[0] + len(dims)
    return x.movedim(dims, list(range(dims[0], end))).flatten(dims[0], end - 1), dims


def logsumexp(x: Tensor, dim: int | Sequence[int] = -1, keepdim: bool = False) -> Tensor:
    """log Σ exp(x) over one axis or several, in one read. It stands in for `torch.logsumexp`.

    Infinities and NaN give torch's values. A row of nothing but −inf has a zero gradient, where
    torch's is NaN. The result has the type of `x`; sums are taken in at least float32.

    >>> logsumexp(torch.tensor([[0.0, 0.0], [-math.inf, -math.inf]]))
    tensor([0.6931,   -inf])
    """
    if isinstance(x, Tensor) and not x.is_floating_point() and not x.is_complex():
        x = x.to(torch.get_default_dtype())
    checks.check_float("x", x)
    scores = dispatch.to_backend(x) if x.dim() else dispatch.to_backend(x)[None]
    if isinstance(dim, int) or not isinstance(dim, Sequence):
        dims = [checks.axis(dim, scores.dim())]
    else:
        scores, dims = _merge_dims(scores, dim)
    shape = [1 if axis in dims else size for axis, size in enumerate(x.shape) if keepdim or axis not in dims]
    result, _ = _reduce(_as_rows(scores, dims[0]), x.requires_grad and torch.is_grad_enabled())
    return dispatch.to_input_device(result.view(shape), x)
