"""What the losses' operators share in autograd."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


def save_state(ctx: Any, inputs: Sequence[Tensor], state: Sequence[Tensor], keep: bool) -> None:
    """Save inputs, and the outputs that exist only to be handed to the gradient."""
    ctx.keep = keep
    ctx.save_for_backward(*inputs, *state)
    ctx.mark_non_differentiable(*state)
    ctx.set_materialize_grads(False)


def saved_state(ctx: Any) -> Sequence[Tensor]:
    if not ctx.keep:
        raise RuntimeError("this loss was traced without gradients: trace it with scores that require them")
    saved: Sequence[Tensor] = ctx.saved_tensors
    return saved


def unless_unused(backward: Callable[..., tuple[Tensor | None, ...]]) -> Callable[..., tuple[Tensor | None, ...]]:
    """Decorator for an operator's backward pass. A loss that nothing depends on gets None for its gradient."""

    def guarded(ctx: Any, incoming: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        return (None,) * len(ctx.needs_input_grad) if incoming is None else backward(ctx, incoming)

    return guarded


def refuse_second(ctx: Any, *incoming: Tensor) -> None:
    """The backward pass of a gradient operator."""
    raise RuntimeError("pathsum's losses have no second derivative: their gradients cannot be differentiated")
