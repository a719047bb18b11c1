"""The fused joiner's two passes as operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pathsum._core.checks import Ready, Transcripts
from pathsum._core.dispatch import operator
from pathsum.kernels.joiner.layout import Joiner
from pathsum.kernels.transducer.layout import TransducerState
from pathsum.losses import derivatives, joiner_chunks
from pathsum.losses.joiner_chunks import Layer
from pathsum.losses.transducer_autograd import Options, model_of

_SETTINGS, _MODEL, _OPTIONS = slice(9, 21), slice(13, 21), slice(21, 24)
"""Among the forward operator's inputs."""


@operator("joiner_forward")
def forward_operator(
    encoder: Tensor, predictor: Tensor, weight: Tensor, bias: Tensor | None, seed: Tensor, inside: Tensor | None,
    targets: Tensor, frames: Tensor, labels: Tensor, activation: int, dropout: float, skip: bool, validate: bool,
    blank: int, big_blanks: Sequence[int], durations: Sequence[int], softmax: bool,
    sigma: float, delay_penalty: float, fastemit: float, clamp: float,
    reduction: str, zero_infinity: bool, keep: bool, may_raise: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    model = model_of(blank, big_blanks, durations, softmax, sigma, delay_penalty, fastemit, clamp)
    unchecked = Transcripts(targets, frames, labels, "logit_lengths") if may_raise else None
    transcripts = Ready.packed(targets, frames, labels)._replace(unchecked=unchecked)
    layer, options = Layer(encoder, predictor, weight, bias, seed, inside), Options(reduction, zero_infinity, keep)
    loss, state = joiner_chunks.forward(layer, Joiner(activation, dropout), transcripts, model, options, validate)
    return loss, *state


@forward_operator.register_fake
def _(*inputs: Any) -> tuple[Tensor, ...]:
    return Options(*inputs[_OPTIONS]).fake_outputs(Layer(*inputs[:6]).lattice(), len(model_of(*inputs[_MODEL]).steps))


@operator("joiner_gradients")
def gradient_operator(
    encoder: Tensor, predictor: Tensor, weight: Tensor, bias: Tensor | None, seed: Tensor, inside: Tensor | None,
    incoming: Tensor, saved: Sequence[Tensor], activation: int, dropout: float, skip: bool, validate: bool,
    blank: int, big_blanks: Sequence[int], durations: Sequence[int], softmax: bool,
    sigma: float, delay_penalty: float, fastemit: float, clamp: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    model = model_of(blank, big_blanks, durations, softmax, sigma, delay_penalty, fastemit, clamp)
    layer = Layer(encoder, predictor, weight, bias, seed, inside)
    targets, *state = (part.contiguous() for part in saved)
    with torch.autocast(weight.device.type, enabled=False):
        return joiner_chunks.gradients(
            layer, Joiner(activation, dropout), incoming, targets, TransducerState(*state), model, skip, validate
        )


@gradient_operator.register_fake
def _(encoder: Tensor, predictor: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(weight.new_empty(shape) for shape in (encoder.shape, predictor.shape, weight.shape, weight.shape[:1]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.settings = inputs[_SETTINGS]
    derivatives.save_state(ctx, inputs[:7], output[1:], Options(*inputs[_OPTIONS]).keep)


@derivatives.unless_unused
def _backward(ctx: Any, incoming: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    saved = derivatives.saved_state(ctx)
    *found, of_bias = gradient_operator(*saved[:6], incoming, list(saved[6:]), *ctx.settings)
    return *found, None if saved[3] is None else of_bias, *[None] * 21


forward_operator.register_autograd(_backward, setup_context=_save)
gradient_operator.register_autograd(derivatives.refuse_second)
