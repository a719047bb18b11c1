"""The loss on some listed nodes of a lattice, as operators. The other nodes have no arcs."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pathsum import kernels, transducers
from pathsum._core.checks import Ready
from pathsum._core.dispatch import operator
from pathsum.kernels.transducer.layout import Transducer, TransducerState, as_listed
from pathsum.losses import derivatives
from pathsum.losses.transducer_autograd import Options


def lattice_of(logits: Tensor, targets: Tensor) -> Tensor:
    return transducers.lattice_like(logits, targets.shape[1] + 1, logits.shape[3])


@operator("pruned_forward")
def forward_operator(
    logits: Tensor, listed: Tensor, targets: Tensor, frames: Tensor, labels: Tensor,
    blank: int, softmax: bool, delay_penalty: float, fastemit: float, clamp: float,
    reduction: str, zero_infinity: bool, keep: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    model = Transducer(blank, (), (), softmax, 0.0, delay_penalty, fastemit, clamp)
    options = Options(reduction, zero_infinity, keep)
    lattice, stages = lattice_of(logits, targets), kernels.load("transducer", logits.device)
    transcripts = Ready.packed(targets, frames, labels)
    state = transducers.state_without_arcs(lattice, transcripts, model, options.share(len(logits)))
    stages.weigh(as_listed(logits.flatten(0, 2)), transcripts.targets, state, model, listed.contiguous())
    return options.reduced_loss(state, model), *state


@forward_operator.register_fake
def _(logits: Tensor, listed: Tensor, targets: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return Options(*rest[-3:]).fake_outputs(lattice_of(logits, targets), 2)


@operator("pruned_gradient")
def gradient_operator(
    logits: Tensor, incoming: Tensor, saved: Sequence[Tensor],
    blank: int, softmax: bool, delay_penalty: float, fastemit: float, clamp: float,
) -> Tensor:  # fmt: skip
    model = Transducer(blank, (), (), softmax, 0.0, delay_penalty, fastemit, clamp)
    result = logits.new_empty(logits.shape)
    listed, targets, *state = (part.contiguous() for part in saved)
    rows = (as_listed(t.flatten(0, 2)) for t in (logits, result))
    stages = kernels.load("transducer", logits.device)
    stages.gradient(*rows, incoming.expand(len(logits)), targets, TransducerState(*state), model, listed)
    return result


@gradient_operator.register_fake
def _(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.model = inputs[5:-3]
    derivatives.save_state(ctx, inputs[:3], output[1:], Options(*inputs[-3:]).keep)


@derivatives.unless_unused
def _backward(ctx: Any, incoming: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    logits, *saved = derivatives.saved_state(ctx)
    return gradient_operator(logits, incoming, saved, *ctx.model), *[None] * 12


forward_operator.register_autograd(_backward, setup_context=_save)
gradient_operator.register_autograd(derivatives.refuse_second)
