"""CTC's kernels as a differentiable function: directly in eager mode, as operators when traced."""

from typing import Any

import torch
from torch import Tensor

from pathsum import kernels
from pathsum._core import dispatch
from pathsum._core.checks import Ready
from pathsum._core.dispatch import operator
from pathsum.kernels.common.layout import gradient_like
from pathsum.kernels.ctc.layout import Ctc
from pathsum.losses import derivatives


def _problem_of(scores: Tensor, columns: int, blank: int, from_logits: bool, batch_first: bool, *rest: Any) -> Ctc:
    first, second, vocabulary = scores.shape
    batch, frames = (first, second) if batch_first else (second, first)
    return Ctc(batch, frames, vocabulary, columns, blank, from_logits, batch_first, *rest)


def _forward(scores: Tensor, transcripts: Ready, problem: Ctc, state: Tensor) -> Tensor:
    def check(scales: Any) -> None:
        transcripts.explain(scales, problem.frames, problem.vocabulary, [problem.blank])

    targets, frames, labels, unchecked = transcripts
    stages = kernels.load("ctc", scores.device)
    loss: Tensor = stages.forward(scores, targets, frames, labels, state, problem, unchecked and check)
    return loss


def _gradient(scores: Tensor, incoming: Tensor, state: Tensor, problem: Ctc) -> Tensor:
    result: Tensor = kernels.load("ctc", scores.device).gradient(scores, incoming, state, problem)
    return result


@operator("ctc_forward")
def forward_operator(
    scores: Tensor, targets: Tensor, frames: Tensor, labels: Tensor,
    blank: int, from_logits: bool, batch_first: bool, reduction: str, zero_infinity: bool, keep: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    problem = _problem_of(scores, targets.shape[1] + 1, blank, from_logits, batch_first, reduction, zero_infinity, keep)
    state = problem.new_state(scores).zero_()
    return _forward(scores, Ready.packed(targets, frames, labels), problem, state), state


@forward_operator.register_fake
def _(scores: Tensor, targets: Tensor, frames: Tensor, labels: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    problem = _problem_of(scores, targets.shape[1] + 1, *settings)
    state = problem.new_state(scores)
    return state.new_empty(frames.shape if problem.reduction == "none" else ()), state


@operator("ctc_gradient")
def gradient_operator(
    scores: Tensor, incoming: Tensor, state: Tensor, columns: int, softmax: bool, batch_first: bool
) -> Tensor:
    problem = _problem_of(scores, columns, 0, softmax, batch_first, "none", False, True)
    return _gradient(scores, incoming, state.contiguous(), problem)


@gradient_operator.register_fake
def _(scores: Tensor, *_: Any) -> Tensor:
    return gradient_like(scores)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    scores, targets, _, _, _, from_logits, batch_first, _, _, keep = inputs
    ctx.settings = targets.shape[1] + 1, from_logits, batch_first
    derivatives.save_state(ctx, [scores], output[1:], keep)


@derivatives.unless_unused
def _operator_backward(ctx: Any, incoming: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    scores, state = derivatives.saved_state(ctx)
    return gradient_operator(scores, incoming, state, *ctx.settings), *[None] * 9


forward_operator.register_autograd(_operator_backward, setup_context=_save)
gradient_operator.register_autograd(derivatives.refuse_second)


class _Eager(torch.autograd.Function):
    """Unlike the operator it can raise on a bad label, and leaves the state's padding unwritten."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, transcripts: Ready, problem: Ctc) -> Tensor:
        ctx.problem, state = problem, problem.new_state(scores)
        ctx.save_for_backward(scores, state)
        return _forward(scores, transcripts, problem, state)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None, None]:
        (scores, state), problem = ctx.saved_tensors, ctx.problem
        if torch.is_grad_enabled():  # Under create_graph the operator leaves a node that refuses to be differentiated.
            settings = problem.columns, problem.from_logits, problem.batch_first
            return gradient_operator(scores, incoming, state, *settings), None, None
        return _gradient(scores, incoming, state, problem), None, None


def loss(scores: Tensor, transcripts: Ready, problem: Ctc) -> Tensor:
    """The reduced loss."""
    if dispatch.is_traced(scores):
        return forward_operator(scores, *transcripts[:3], *problem[4:])[0]
    if not problem.keep:
        return _forward(scores, transcripts, problem, problem.new_state(scores))
    result: Tensor = _Eager.apply(scores, transcripts, problem)  # type: ignore[no-untyped-call, unused-ignore]
    return result


def occupancy(scores: Tensor, transcripts: Ready, problem: Ctc) -> Tensor:
    """The occupancy: the size of the summed loss's gradient without its softmax."""
    scores = scores.detach()
    if dispatch.is_traced(scores):
        total, state = forward_operator(scores, *transcripts[:3], *problem[4:])
    else:
        state = problem.new_state(scores)
        total = _forward(scores, transcripts, problem, state)
    return gradient_operator(scores, torch.ones_like(total), state, problem.columns, False, problem.batch_first).abs_()
