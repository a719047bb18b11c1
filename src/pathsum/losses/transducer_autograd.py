"""The transducers' kernels as a differentiable function: directly in eager mode, as operators when traced."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pathsum import kernels, transducers
from pathsum.arguments import Ready
from pathsum.kernels.buffers import TransducerState, gradient_like
from pathsum.kernels.steps import Transducer
from pathsum.losses import derivatives
from pathsum.losses.inplace import check_overwritable


class Options(NamedTuple):
    reduction: str
    zero_infinity: bool
    keep: bool
    """Whether to find occupancies."""


def _model(blank: int, big_blanks: Sequence[int], durations: Sequence[int], *amounts: Any) -> Transducer:
    """An operator's lists, as the tuples that tables are cached by."""
    return Transducer(blank, tuple(big_blanks), tuple(durations), *amounts)


def _forward(
    logits: Tensor, transcripts: Ready, model: Transducer, options: Options, define_padding: bool
) -> tuple[Tensor, TransducerState]:
    state = TransducerState.allocate(logits, len(model.steps))
    if define_padding:
        torch._foreach_zero_(list(state))
    transducers.weigh(
        logits, transcripts, state, model, 1 / max(len(logits), 1) if options.reduction == "mean" else 1.0
    )
    stages = kernels.load("transducer", logits.device)
    losses = stages.sum_paths(state, model.steps, 1 + model.fastemit, options.zero_infinity, options.keep)
    return losses if options.reduction == "none" else losses.sum(), state


def _gradient(logits: Tensor, result: Tensor, incoming: Tensor, saved: Sequence[Tensor], model: Transducer) -> Tensor:
    targets, *state = saved
    stages = kernels.load("transducer", logits.device)
    stages.gradient(logits, result, incoming.expand(len(logits)), targets, TransducerState(*state), model)
    return result


@torch.library.custom_op("pathsum::transducer_forward", mutates_args=())
def forward_operator(
    logits: Tensor, targets: Tensor, frames: Tensor, labels: Tensor,
    blank: int, big_blanks: Sequence[int], durations: Sequence[int], softmax: bool,
    sigma: float, delay_penalty: float, fastemit: float, clamp: float,
    reduction: str, zero_infinity: bool, keep: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    model = _model(blank, big_blanks, durations, softmax, sigma, delay_penalty, fastemit, clamp)
    options = Options(reduction, zero_infinity, keep)
    loss, state = _forward(logits, Ready.packed(targets, frames, labels), model, options, True)
    return loss, *state


@forward_operator.register_fake
def _(logits: Tensor, targets: Tensor, frames: Tensor, labels: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    state = TransducerState.allocate(logits, len(_model(*settings[:-3]).steps))
    return state.scales.new_empty(frames.shape if Options(*settings[-3:]).reduction == "none" else ()), *state


@torch.library.custom_op("pathsum::transducer_gradient", mutates_args=())
def gradient_operator(
    logits: Tensor, incoming: Tensor, saved: Sequence[Tensor],
    blank: int, big_blanks: Sequence[int], durations: Sequence[int], softmax: bool,
    sigma: float, delay_penalty: float, fastemit: float, clamp: float,
) -> Tensor:  # fmt: skip
    model = _model(blank, big_blanks, durations, softmax, sigma, delay_penalty, fastemit, clamp)
    return _gradient(logits, gradient_like(logits), incoming, [part.contiguous() for part in saved], model)


@gradient_operator.register_fake
def _(logits: Tensor, *_: Any) -> Tensor:
    return gradient_like(logits)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.model = inputs[4:-3]
    derivatives.save_state(ctx, inputs[:2], output[1:], Options(*inputs[-3:]).keep)


def _operator_backward(ctx: Any, incoming: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    logits, *saved = derivatives.saved_state(ctx)
    return gradient_operator(logits, incoming, saved, *ctx.model), *[None] * 14


forward_operator.register_autograd(_operator_backward, setup_context=_save)
gradient_operator.register_autograd(derivatives.refuse_second)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, transcripts: Ready, model: Transducer, options: Options, inplace: bool
    ) -> Tensor:
        loss, state = _forward(logits, transcripts, model, options, False)
        ctx.model, ctx.inplace, ctx.overwritten = model, inplace, False
        ctx.save_for_backward(logits, transcripts.targets, *state)
        return loss

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.inplace and (ctx.overwritten or torch.is_grad_enabled()):
            raise RuntimeError("inplace=True destroys the logits, so it allows one backward pass, without create_graph")
        logits, *saved = ctx.saved_tensors
        if ctx.inplace:
            ctx.overwritten, logits = True, logits.detach()
            torch.autograd.graph.increment_version(logits)
            result = _gradient(logits, logits, incoming, saved, ctx.model)
        elif torch.is_grad_enabled():
            result = gradient_operator(logits, incoming, saved, *ctx.model)
        else:
            result = _gradient(logits, gradient_like(logits), incoming, saved, ctx.model)
        return result, None, None, None, None


def loss(logits: Tensor, transcripts: Ready, model: Transducer, options: Options, inplace: bool) -> Tensor:
    """The reduced loss."""
    result: Tensor
    if kernels.needs_operator(logits):
        result = forward_operator(logits, *transcripts[:3], *model, *options)[0]
    elif options.keep:
        if inplace:
            check_overwritable(logits)
        result = _Eager.apply(logits, transcripts, model, options, inplace)  # type: ignore[no-untyped-call, unused-ignore]
    else:
        result = _forward(logits, transcripts, model, options, False)[0]
    return result
