"""The reduction of the losses over graphs."""

import math

import torch
from torch import Tensor

from pathsum._core import dispatch
from pathsum.kernels.common.layout import working_dtype


def reduce_losses(
    losses: Tensor, no_path: Tensor, target_lengths: Tensor, reduction: str, zero_infinity: bool, log_probs: Tensor
) -> Tensor:
    """As `ctc_loss` does. The result has the working type and the device of `log_probs`."""
    losses = torch.where(no_path, 0.0 if zero_infinity else math.inf, losses)
    if reduction == "mean":
        losses = losses / (target_lengths.clamp_min(1) * len(losses))
    losses = losses if reduction == "none" else losses.sum()
    return dispatch.to_input_device(losses.to(working_dtype(log_probs)), log_probs)
