"""The normaliser of every sum of two rows, as one matrix product of their powers."""

from typing import Any

import torch
from torch import Tensor

from pathsum import kernels
from pathsum._core.dispatch import operator
from pathsum.kernels.common.layout import negligible_occupancy
from pathsum.losses.autograd import refuse_second_derivative


def _shifted_exp(rows: Tensor) -> tuple[Tensor, Tensor]:
    peaks = rows.amax(2, keepdim=True).nan_to_num(torch.nan, torch.inf, 0)
    return (rows - peaks).exp_(), peaks


def _product(left: Tensor, right: Tensor) -> Tensor:
    """In true float32 or better, whatever torch's settings."""
    settings: Any = torch.backends.cuda.matmul if left.is_cuda else torch.backends.mkldnn.matmul  # type: ignore[attr-defined, unused-ignore]
    with torch.autocast(left.device.type, enabled=False):
        if settings.fp32_precision in ("ieee", "none"):
            return left @ right
        return (left.double() @ right.double()).to(left.dtype)


@operator("pair_sums")
def pair_sums(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """B×I×J: log Σ exp(first[b, i] + second[b, j]), or 0 if all is −inf. Then the products behind them.

    The product underflows where two rows favour different columns by far, so a kernel sums those pairs directly.
    """
    first, second = first.contiguous(), second.contiguous()
    (left, left_peaks), (right, right_peaks) = _shifted_exp(first), _shifted_exp(second)
    products = _product(left, right.mT)
    sums = products.log().add_(left_peaks).add_(right_peaks.mT)
    kernels.load("pair_sums", first.device).exact_sums(first, second, products < negligible_occupancy(first), sums)
    return sums, products


@pair_sums.register_fake
def _(first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
    return tuple(first.new_empty((*first.shape[:2], second.shape[1])) for _ in range(2))


@operator("pair_sums_gradients")
def gradient_operator(
    first: Tensor, second: Tensor, sums: Tensor, products: Tensor, grad_output: Tensor
) -> tuple[Tensor, Tensor]:
    first, second, sums, products, grad_output = (
        each.contiguous() for each in (first, second, sums, products, grad_output)
    )
    underflows, stages = products < negligible_occupancy(first), kernels.load("pair_sums", first.device)
    shares, left, right = (
        (grad_output / products).masked_fill_(underflows, 0),
        _shifted_exp(first)[0],
        _shifted_exp(second)[0],
    )
    grad_first, grad_second = _product(shares, right).mul_(left), _product(shares.mT, left).mul_(right)
    stages.add_exact_gradient(first, second, underflows, sums, grad_output, grad_first)
    stages.add_exact_gradient(second, first, underflows.mT, sums.mT, grad_output.mT, grad_second)
    return grad_first, grad_second


@gradient_operator.register_fake
def _(first: Tensor, second: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
    return first.new_empty(first.shape), second.new_empty(second.shape)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs, *output)
    ctx.mark_non_differentiable(output[1])


pair_sums.register_autograd(
    lambda ctx, grad_output, _: gradient_operator(*ctx.saved_tensors, grad_output), setup_context=_save
)
gradient_operator.register_autograd(refuse_second_derivative)
