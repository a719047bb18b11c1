"""The first step of the pruned recipe: a transducer whose joiner is a plain sum."""

from typing import Literal, overload

import torch
from torch import Tensor

from pathsum import transducers
from pathsum._core import checks, dispatch
from pathsum._core.checks import IntsLike, as_float
from pathsum.kernels.common.layout import working_dtype
from pathsum.kernels.transducer.layout import Transducer, TransducerState
from pathsum.losses import transducer_autograd
from pathsum.losses.transducer.pair_sums import pair_sums
from pathsum.losses.transducer_autograd import Options


def _normaliser(rows: Tensor) -> Tensor:
    """A row of nothing but −inf stays so behind it, with a zero gradient."""
    is_void = rows.detach().amax(2, keepdim=True) == -torch.inf
    return rows.masked_fill(is_void, 0).logsumexp(2, keepdim=True)


def _by_frame(am: Tensor, tokens: Tensor) -> Tensor:
    """B×T×(U+1)×2. An embedding's gradient has the same bits each time, and that of `gather` does not."""
    (batch, frames, vocabulary), nodes = am.shape, tokens.shape[1]
    rows = (
        torch.cat([tokens[:, :1, 0], tokens[:, :, 1]], 1) + vocabulary * torch.arange(batch, device=am.device)[:, None]
    )
    picked = torch.nn.functional.embedding(rows, am.mT.reshape(batch * vocabulary, frames)).mT
    return torch.stack([picked[:, :, :1].expand(batch, frames, nodes), picked[:, :, 1:]], 3)


def _weights(am: Tensor, lm: Tensor, tokens: Tensor, is_position: Tensor, lm_only: float, am_only: float) -> Tensor:
    """B×T×(U+1)×2: what the blank and the label of each node weigh. `tokens` names them, B×(U+1)×2."""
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
    checks.check_reduction(reduction)
    transducers.check_pair(("am", "lm"), am, lm, "V")
    lm_only, am_only = as_float("lm_only_scale", lm_only_scale), as_float("am_only_scale", am_only_scale)
    if lm_only + am_only > 1:
        raise ValueError(f"lm_only_scale and am_only_scale add up to {lm_only + am_only}, but may to at most 1")
    dtype = torch.promote_types(working_dtype(am), working_dtype(lm))
    acoustic, language = dispatch.to_backend(am), dispatch.to_backend(lm)
    (_, frames, vocabulary), nodes, device = acoustic.shape, lm.shape[1], acoustic.device
    lattice = transducers.lattice_like(acoustic, nodes, vocabulary)
    _, ready, model = transducers.pose(lattice, targets, logit_lengths, target_lengths, Transducer(blank), validate)

    is_label = (ready.targets >= 0) & (ready.targets < vocabulary) & (ready.targets != model.blank)
    labels = torch.nn.functional.pad(ready.targets.long() * is_label, (0, nodes - ready.targets.shape[1]))
    tokens = torch.stack([torch.full_like(labels, model.blank), labels], 2)
    is_frame = (torch.arange(frames, device=device) < ready.frames[:, None])[..., None]
    is_position = (torch.arange(nodes, device=device) <= ready.labels[:, None])[..., None]
    live = torch.where(is_frame, acoustic, 0).to(dtype), torch.where(is_position, language, 0).to(dtype)
    if am_only:  # The unigram is over the whole batch, so one bad length leaves no loss right.
        is_known = ((ready.labels >= 0) & (ready.labels <= min(nodes - 1, ready.targets.shape[1]))).all()
        ready = ready._replace(labels=torch.where(is_known, ready.labels, -1))
    weights = _weights(*live, tokens, is_position, lm_only, am_only)

    # To the recursion there are two tokens: the blank, and the label. A bad label stays bad.
    two_tokens = Transducer(0, softmax=False, delay_penalty=as_float("delay_penalty", delay_penalty))
    options = Options(reduction, bool(zero_infinity), bool(return_occupancy) or weights.requires_grad)
    loss, *parts = transducer_autograd.forward_operator(weights, is_label.int(), *ready[1:3], *two_tokens, *options)
    state = TransducerState(*parts)
    transducers.explain(lattice, ready, state.scales, model)
    if not return_occupancy:
        return dispatch.to_input_device(loss, am)
    has_paths = state.live_nodes() & (state.scales[:, None, None] > 0)
    return dispatch.to_input_device(loss, am), dispatch.to_input_device(
        torch.where(has_paths[..., None], state.arcs_by_node(), 0), am
    )
