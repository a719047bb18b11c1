"""Top-k, with one rule for ties."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pathsum import kernels
from pathsum._core import checks, dispatch
from pathsum._core.dispatch import operator

INT_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def _allocate(rows: Tensor, k: int, *_: bool) -> tuple[Tensor, Tensor]:
    shape = rows.shape[0], k
    return rows.new_empty(shape), rows.new_empty(shape, dtype=torch.int64)


@operator("topk")
def _select(rows: Tensor, k: int, largest: bool, ordered: bool) -> tuple[Tensor, Tensor]:
    values, indices = _allocate(rows, k)
    if indices.numel():
        backend = kernels.load("topk", rows.device)
        if (keys := backend.topk(rows, values, indices, largest)) is not None and ordered:
            values, indices = backend.in_order(keys, values, indices)
    return values, indices


_select.register_fake(_allocate)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.shape = inputs[0].shape
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, grad_output: Tensor, _: Tensor | None) -> tuple[Tensor, None, None, None]:
    return grad_output.new_zeros(ctx.shape).scatter_(1, ctx.saved_tensors[0], grad_output), None, None, None


_select.register_autograd(_backward, setup_context=_setup_context)


def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> TopK:
    """The k largest, or smallest, elements along an axis. It stands in for `torch.topk`.

    NaN of either sign ranks highest, and among equal values the lower index wins: the result is the
    start of a stable sort. With `sorted=False` it holds the same elements in any order.

    >>> topk(torch.tensor([7, 9, 9, 1, 9]), 2)
    TopK(values=tensor([9, 9]), indices=tensor([1, 2]))
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, not {type(x).__name__}")
    if x.dtype not in checks.FLOATS and x.dtype not in INT_DTYPES:
        raise TypeError(f"x must hold floats of 16 bits or more, signed integers or uint8, not {x.dtype}")
    rows, axes = dispatch.to_backend(x), x.dim()
    dim, k = checks.axis(dim, axes or 1), checks.as_int("k", k)
    count = x.shape[dim] if axes else 1
    if not 0 <= k <= count:
        raise ValueError(f"k is {k}, but must be from 0 to {count}, the length of axis {dim}")
    if count > checks.MAX_AXIS:
        raise ValueError(f"axis {dim} of x has {count} entries, but may have at most 2**30")
    if is_moved := dim < axes - 1:
        rows = rows.movedim(dim, -1)
    if axes == 2:
        values, indices = _select(rows, k, bool(largest), bool(sorted))
    else:
        outer = rows.shape[:-1]
        values, indices = _select(rows.reshape(math.prod(outer), count), k, bool(largest), bool(sorted))
        shape = (*outer, k) if axes or not k else ()
        values, indices = values.view(shape), indices.view(shape)
    if is_moved:
        values, indices = values.movedim(-1, dim).contiguous(), indices.movedim(-1, dim).contiguous()
    return TopK(dispatch.to_input_device(values, x), dispatch.to_input_device(indices, x))
