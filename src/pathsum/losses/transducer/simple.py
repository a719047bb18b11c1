"""The first step of the pruned recipe: a transducer whose joiner is a plain sum."""

from typing import Literal, overload

import torch
from torch import Tensor

from pathsum._core import dispatch
from pathsum._core.checks import IntsLike, as_float
from pathsum._core.targets import TargetBatch
from pathsum.kernels.common.layout import working_dtype
from pathsum.kernels.transducer.layout import TransducerState
from pathsum.losses.autograd import needs_grad
from pathsum.losses.transducer.config import check_pair, make_batch, make_config
from pathsum.losses.transducer.op import transducer_loss
from pathsum.losses.transducer.pair_sums import pair_sums


def _normaliser(rows: Tensor) -> Tensor:
    """A row of nothing but −inf stays so behind it, with a zero gradient."""
    is_empty = rows.detach().amax(2, keepdim=True) == -torch.inf
    return rows.masked_fill(is_empty, 0).logsumexp(2, keepdim=True)


def _by_frame(am: Tensor, tokens: Tensor) -> Tensor:
    """B×T×(U+1)×2. An embedding's gradient has the same bits each time, and that of `gather` does not."""
    (batch, frames, vocabulary), nodes = am.shape, tokens.shape[1]
    rows = (
        torch.cat([tokens[:, :1, 0], tokens[:, :, 1]], 1) + vocabulary * torch.arange(batch, device=am.device)[:, None]
    )
    picked = torch.nn.functional.embedding(rows, am.mT.reshape(batch * vocabulary, frames)).mT
    return torch.stack([picked[:, :, :1].expand(batch, frames, nodes), picked[:, :, 1:]], 3)


def _arc_logprobs(
    am: Tensor, lm: Tensor, tokens: Tensor, is_position: Tensor, lm_only: float, am_only: float
) -> Tensor:
    """B×T×(U+1)×2: the log-probabilities of each node's blank and label. `tokens` names them, B×(U+1)×2."""
    by_frame, by_position = _by_frame(am, tokens), lm.gather(2, tokens)[:, None]
    terms: list[Tensor] = []
    if lm_only + am_only < 1:
        joint = by_frame + by_position - pair_sums(am, lm)[0][..., None]
        terms.append(joint * (1 - lm_only - am_only) if lm_only or am_only else joint)
    if lm_only or am_only:
        normaliser = _normaliser(lm)
    if lm_only:
        terms.append((lm_only * (by_position - normaliser[:, None])).expand_as(by_frame))
    if am_only:
        unigram = ((lm - normaliser).exp() * is_position).sum((0, 1)) / is_position.sum().clamp(min=1)
        prior = (unigram + torch.finfo(lm.dtype).tiny).log()
        picked = torch.nn.functional.embedding(tokens, prior[:, None])[:, None, :, :, 0]
        terms.append(am_only * (by_frame + picked - _normaliser(am + prior)[..., None]))
    return sum(terms[1:], terms[0])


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
    dtype = torch.promote_types(working_dtype(am), working_dtype(lm))
    acoustic, language = dispatch.to_backend(am), dispatch.to_backend(lm)
    (_, frames, vocabulary), nodes, device = acoustic.shape, lm.shape[1], acoustic.device
    config = make_config(
        nodes, vocabulary, blank, reduction, softmax=False, delay_penalty=delay_penalty, zero_infinity=zero_infinity,
        needs_grad=bool(return_occupancy) or needs_grad([am, lm]),
    )  # fmt: skip
    batch = make_batch(acoustic, targets, logit_lengths, target_lengths, config, validate)
    targets, logit_lengths, target_lengths = batch.tensors()

    is_label = (targets >= 0) & (targets < vocabulary) & (targets != config.blank)
    labels = torch.nn.functional.pad(targets.long() * is_label, (0, nodes - targets.shape[1]))
    tokens = torch.stack([torch.full_like(labels, config.blank), labels], 2)
    is_frame = (torch.arange(frames, device=device) < logit_lengths[:, None])[..., None]
    is_position = (torch.arange(nodes, device=device) <= target_lengths[:, None])[..., None]
    live = torch.where(is_frame, acoustic, 0).to(dtype), torch.where(is_position, language, 0).to(dtype)
    logprobs = _arc_logprobs(*live, tokens, is_position, lm_only, am_only)
    if am_only and batch.check is None:  # The unigram is over the whole batch, so one bad length leaves no loss right.
        are_valid = ((target_lengths >= 0) & (target_lengths <= min(nodes - 1, targets.shape[1]))).all()
        target_lengths = torch.where(are_valid, target_lengths, -1)

    # To the recursion there are two tokens: the blank, and the label. A bad label stays bad.
    binary = TargetBatch(is_label.int(), logit_lengths, target_lengths)
    loss, parts = transducer_loss((logprobs,), (binary.targets,), binary, config._replace(vocabulary=2, blank=0))
    state, loss = TransducerState(*parts), dispatch.to_input_device(loss, am)
    batch.raise_if_invalid(state.scales)
    if not return_occupancy:
        return loss
    has_paths = state.live_nodes() & (state.scales[:, None, None] > 0)
    return loss, dispatch.to_input_device(torch.where(has_paths[..., None], state.arcs_by_node(), 0), am)
