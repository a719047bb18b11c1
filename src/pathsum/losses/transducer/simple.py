"""The first step of the pruned recipe: a transducer whose joiner is a plain sum."""

from typing import Literal, overload

import torch
from torch import Tensor

from pathsum._core import dispatch
from pathsum._core.checks import IntsLike, as_float
from pathsum._core.targets import TargetBatch
from pathsum.kernels.common.layout import working_dtype
from pathsum.kernels.transducer.layout import TransducerConfig
from pathsum.losses.autograd import needs_grad
from pathsum.losses.transducer.config import check_pair, make_batch, make_config
from pathsum.losses.transducer.simple_op import occupancy_of, simple_loss


def _normaliser(rows: Tensor) -> Tensor:
    """A row of nothing but −inf stays so behind it, with a zero gradient."""
    is_empty = rows.detach().amax(2, keepdim=True) == -torch.inf
    return rows.masked_fill(is_empty, 0).logsumexp(2, keepdim=True)


def _am_offsets(am: Tensor, lm: Tensor, batch: TargetBatch, config: TransducerConfig) -> Tensor:
    """B×T×(U+1)×2: what turns the blank's and the label's score in `am` into log-probabilities, given the unigram."""
    (targets, logit_lengths, target_lengths), dtype, device = batch.tensors(), working_dtype(am), am.device
    is_label = (targets >= 0) & (targets < config.vocabulary)
    labels = torch.nn.functional.pad(targets.long() * is_label, (0, config.nodes - targets.shape[1]))
    tokens = torch.stack([torch.full_like(labels, config.blank), labels], 2)
    is_frame = (torch.arange(am.shape[1], device=device) < logit_lengths[:, None])[..., None]
    is_position = (torch.arange(config.nodes, device=device) <= target_lengths[:, None])[..., None]
    am, lm = torch.where(is_frame, am, 0).to(dtype), torch.where(is_position, lm, 0).to(dtype)
    unigram = ((lm - _normaliser(lm)).exp() * is_position).sum((0, 1)) / is_position.sum().clamp(min=1)
    prior = (unigram + torch.finfo(dtype).tiny).log()
    # An embedding's gradient has the same bits each time, and that of `gather` does not.
    picked = torch.nn.functional.embedding(tokens, prior[:, None])[:, None, :, :, 0]
    return picked - _normaliser(am + prior)[..., None]


@overload
def simple_rnnt_loss(
    am: Tensor, lm: Tensor, targets: IntsLike, logit_lengths: IntsLike, target_lengths: IntsLike,
    blank: int, reduction: str = ..., *, lm_only_scale: float = ..., am_only_scale: float = ...,
    return_occupancy: Literal[False] = ..., delay_penalty: float = ..., zero_infinity: bool = ..., validate: bool = ...,
) -> Tensor: ...  # fmt: skip
@overload
def simple_rnnt_loss(
    am: Tensor, lm: Tensor, targets: IntsLike, logit_lengths: IntsLike, target_lengths: IntsLike,
    blank: int, reduction: str = ..., *, lm_only_scale: float = ..., am_only_scale: float = ...,
    return_occupancy: Literal[True], delay_penalty: float = ..., zero_infinity: bool = ..., validate: bool = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def simple_rnnt_loss(
    am: Tensor,
    lm: Tensor,
    targets: IntsLike,
    logit_lengths: IntsLike,
    target_lengths: IntsLike,
    blank: int,
    reduction: str = "mean",
    *,
    lm_only_scale: float = 0.0,
    am_only_scale: float = 0.0,
    return_occupancy: bool = False,
    delay_penalty: float = 0.0,
    zero_infinity: bool = False,
    validate: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """`rnnt_loss(am[:, :, None] + lm[:, None], ...)` without that tensor. Other arguments are `rnnt_loss`'s.

    Args:
        am: B×T×V.
        lm: B×(U+1)×V.
        blank: the blank's index, which is 0 in icefall; a negative one counts from the end.
        lm_only_scale: the share of each log-probability that comes from `lm` alone.
        am_only_scale: the share that comes from `am` and the batch's mean softmax of `lm`. It couples the utterances.
        return_occupancy: also return B×T×(U+1)×2, the posterior of the blank and of the label that leave each node,
            for `prune_ranges`. It has no gradient.

    >>> simple_rnnt_loss(torch.zeros(1, 4, 5), torch.zeros(1, 3, 5), [[1, 2]], [4], [2], blank=0)
    tensor(7.3540)
    """
    check_pair(("am", "lm"), am, lm, "V")
    lm_only, am_only = as_float("lm_only_scale", lm_only_scale), as_float("am_only_scale", am_only_scale)
    if lm_only + am_only > 1:
        raise ValueError(f"lm_only_scale and am_only_scale add up to {lm_only + am_only}, but may to at most 1")
    inputs = [dispatch.to_backend(am), dispatch.to_backend(lm)]
    if working_dtype(am) != working_dtype(lm):
        inputs = [each.double() for each in inputs]
    config = make_config(
        lm.shape[1], am.shape[2], blank, reduction, delay_penalty=delay_penalty, zero_infinity=zero_infinity,
        needs_grad=bool(return_occupancy) or needs_grad(inputs), lm_only_scale=lm_only, am_only_scale=am_only,
    )  # fmt: skip
    batch = make_batch(inputs[0], targets, logit_lengths, target_lengths, config, validate)
    if am_only:
        inputs.append(_am_offsets(inputs[0], inputs[1], batch, config))
        if batch.check is None:  # The unigram is over the whole batch, so one bad length leaves no loss right.
            labels, most = batch.target_lengths, min(config.nodes - 1, batch.targets.shape[1])
            batch = batch._replace(target_lengths=torch.where(((labels >= 0) & (labels <= most)).all(), labels, -1))
    loss, (_, *state) = simple_loss(inputs, (batch.targets,), batch, config)
    loss = dispatch.to_input_device(loss, am)
    return (loss, dispatch.to_input_device(occupancy_of(*state), am)) if return_occupancy else loss
