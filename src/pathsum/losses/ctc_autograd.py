"""CTC's kernels as a differentiable function: directly in eager mode, as operators when traced."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pathsum import kernels
from pathsum.arguments import Ready
from pathsum.kernels.buffers import CtcState, gradient_like
from pathsum.losses import derivatives


class Options(NamedTuple):
    blank: int
    from_logits: bool
    batch_first: bool
    reduction: str
    zero_infinity: bool
    keep: bool
    """Whether to find occupancies."""


def _swap(scores: Tensor, batch_first: bool) -> Tensor:
    """Between the caller's layout and the kernels' B×T×V."""
    return scores if batch_first else scores.transpose(0, 1)


def _forward(scores: Tensor, transcripts: Ready, options: Options, define_padding: bool) -> tuple[Tensor, CtcState]:
    blank, from_logits, batch_first, reduction, zero_infinity, keep = options
    scores = _swap(scores, batch_first)
    state = CtcState.allocate(scores, transcripts.targets.shape[1], from_logits, keep)
    if define_padding:
        torch._foreach_zero_(list(state))
    stages = kernels.load("ctc", scores.device)
    stages.prepare(scores, *transcripts[:3], state, blank, reduction == "mean", keep)
    transcripts.explain(state.scales, scores.shape[1], scores.shape[2], [blank])
    losses = stages.forward(scores, state, from_logits, zero_infinity, keep)
    return losses if reduction == "none" else losses.sum(), state


def _gradient(scores: Tensor, incoming: Tensor, state: Sequence[Tensor], softmax: bool, batch_first: bool) -> Tensor:
    scores = _swap(scores, batch_first)
    result = kernels.load("ctc", scores.device).gradient(
        scores, incoming.expand(len(scores)), CtcState(*state), softmax
    )
    return _swap(result, batch_first)


@torch.library.custom_op("pathsum::ctc_forward", mutates_args=())
def forward_operator(
    scores: Tensor, targets: Tensor, frames: Tensor, labels: Tensor,
    blank: int, from_logits: bool, batch_first: bool, reduction: str, zero_infinity: bool, keep: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    options = Options(blank, from_logits, batch_first, reduction, zero_infinity, keep)
    loss, state = _forward(scores, Ready.packed(targets, frames, labels), options, True)
    return loss, *state


@forward_operator.register_fake
def _(scores: Tensor, targets: Tensor, frames: Tensor, labels: Tensor, *flags: Any) -> tuple[Tensor, ...]:
    options = Options(*flags)
    state = CtcState.allocate(_swap(scores, options.batch_first), targets.shape[1], options.from_logits, options.keep)
    return state.scales.new_empty(frames.shape if options.reduction == "none" else ()), *state


@torch.library.custom_op("pathsum::ctc_gradient", mutates_args=())
def gradient_operator(
    scores: Tensor, incoming: Tensor, state: Sequence[Tensor], softmax: bool, batch_first: bool
) -> Tensor:
    return _gradient(scores, incoming, [part.contiguous() for part in state], softmax, batch_first)


@gradient_operator.register_fake
def _(scores: Tensor, incoming: Tensor, state: Sequence[Tensor], softmax: bool, batch_first: bool) -> Tensor:
    return _swap(gradient_like(_swap(scores, batch_first)), batch_first)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.options = Options(*inputs[4:])
    derivatives.save_state(ctx, inputs[:1], output[1:], ctx.options.keep)


@derivatives.unless_unused
def _operator_backward(ctx: Any, incoming: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    scores, *state = derivatives.saved_state(ctx)
    return gradient_operator(scores, incoming, state, ctx.options.from_logits, ctx.options.batch_first), *[None] * 9


forward_operator.register_autograd(_operator_backward, setup_context=_save)
gradient_operator.register_autograd(derivatives.refuse_second)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, transcripts: Ready, options: Options) -> Tensor:
        loss, state = _forward(scores, transcripts, options, False)
        ctx.options = options
        ctx.save_for_backward(scores, *state)
        return loss

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None, None]:
        scores, *state = ctx.saved_tensors
        # Under create_graph the operator leaves a node that refuses to be differentiated.
        run = gradient_operator if torch.is_grad_enabled() else _gradient
        return run(scores, incoming, state, ctx.options.from_logits, ctx.options.batch_first), None, None


def loss(scores: Tensor, transcripts: Ready, options: Options) -> Tensor:
    """The reduced loss."""
    result: Tensor
    if kernels.needs_operator(scores):
        result = forward_operator(scores, *transcripts[:3], *options)[0]
    elif options.keep:
        result = _Eager.apply(scores, transcripts, options)  # type: ignore[no-untyped-call, unused-ignore]
    else:
        result = _forward(scores, transcripts, options, False)[0]
    return result


def occupancy(scores: Tensor, transcripts: Ready, options: Options) -> Tensor:
    """The occupancy: the size of the summed loss's gradient without its softmax."""
    scores = scores.detach()
    if kernels.needs_operator(scores):
        total, *state = forward_operator(scores, *transcripts[:3], *options)
        result: Tensor = gradient_operator(scores, torch.ones_like(total), state, False, options.batch_first)
        return result.abs()
    total, kept = _forward(scores, transcripts, options, False)
    return _gradient(scores, torch.ones_like(total), kept, False, options.batch_first).abs_()
