"""The transducers' kernels as a differentiable function: directly in eager mode, as operators when traced."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pathsum import kernels, transducers
from pathsum._core import dispatch
from pathsum._core.checks import Ready
from pathsum._core.dispatch import operator
from pathsum.kernels.common.layout import gradient_like
from pathsum.kernels.transducer.layout import Transducer, TransducerState
from pathsum.losses import derivatives
from pathsum.losses.transducer.inplace import check_overwritable


class Options(NamedTuple):
    reduction: str
    zero_infinity: bool
    keep: bool
    """Whether to find occupancies."""

    def share(self, batch: int) -> float:
        return 1 / max(batch, 1) if self.reduction == "mean" else 1.0

    def reduced_loss(self, state: TransducerState, model: Transducer) -> Tensor:
        """From a state whose arcs are weighed."""
        stages = kernels.load("transducer", state.arcs.device)
        losses: Tensor = stages.sum_paths(state, model.steps, 1 + model.fastemit, self.zero_infinity, self.keep)
        return losses if self.reduction == "none" else losses.sum()

    def fake_outputs(self, lattice: Tensor, steps: int) -> tuple[Tensor, ...]:
        state = TransducerState.allocate(lattice, steps)
        return state.scales.new_empty(state.scales.shape if self.reduction == "none" else ()), *state


def model_of(blank: int, big_blanks: Sequence[int], durations: Sequence[int], *amounts: Any) -> Transducer:
    """An operator's lists, as the tuples that tables are cached by."""
    return Transducer(blank, tuple(big_blanks), tuple(durations), *amounts)


def _forward(
    logits: Tensor, transcripts: Ready, model: Transducer, options: Options, define_padding: bool
) -> tuple[Tensor, TransducerState]:
    state = TransducerState.allocate(logits, len(model.steps))
    if define_padding:
        torch._foreach_zero_(list(state))
    transducers.weigh(logits, transcripts, state, model, options.share(len(logits)))
    return options.reduced_loss(state, model), state


def _gradient(logits: Tensor, result: Tensor, incoming: Tensor, saved: Sequence[Tensor], model: Transducer) -> Tensor:
    targets, *state = saved
    stages = kernels.load("transducer", logits.device)
    stages.gradient(logits, result, incoming.expand(len(logits)), targets, TransducerState(*state), model)
    return result


@operator("transducer_forward")
def forward_operator(
    logits: Tensor, targets: Tensor, frames: Tensor, labels: Tensor,
    blank: int, big_blanks: Sequence[int], durations: Sequence[int], softmax: bool,
    sigma: float, delay_penalty: float, fastemit: float, clamp: float,
    reduction: str, zero_infinity: bool, keep: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    model = model_of(blank, big_blanks, durations, softmax, sigma, delay_penalty, fastemit, clamp)
    options = Options(reduction, zero_infinity, keep)
    loss, state = _forward(logits, Ready.packed(targets, frames, labels), model, options, True)
    return loss, *state


@forward_operator.register_fake
def _(logits: Tensor, targets: Tensor, frames: Tensor, labels: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    return Options(*settings[-3:]).fake_outputs(logits, len(model_of(*settings[:-3]).steps))


@operator("transducer_gradient")
def gradient_operator(
    logits: Tensor, incoming: Tensor, saved: Sequence[Tensor],
    blank: int, big_blanks: Sequence[int], durations: Sequence[int], softmax: bool,
    sigma: float, delay_penalty: float, fastemit: float, clamp: float,
) -> Tensor:  # fmt: skip
    model = model_of(blank, big_blanks, durations, softmax, sigma, delay_penalty, fastemit, clamp)
    return _gradient(logits, gradient_like(logits), incoming, [part.contiguous() for part in saved], model)


@gradient_operator.register_fake
def _(logits: Tensor, *_: Any) -> Tensor:
    return gradient_like(logits)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.model = inputs[4:-3]
    derivatives.save_state(ctx, inputs[:2], output[1:], Options(*inputs[-3:]).keep)


@derivatives.unless_unused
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
    if dispatch.is_traced(logits):
        result = forward_operator(logits, *transcripts[:3], *model, *options)[0]
    elif options.keep:
        if inplace:
            check_overwritable(logits)
        result = _Eager.apply(logits, transcripts, model, options, inplace)  # type: ignore[no-untyped-call, unused-ignore]
    else:
        result = _forward(logits, transcripts, model, options, False)[0]
    return result
