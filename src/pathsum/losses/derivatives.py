"""What the losses' operators share in autograd."""

from collections.abc import Sequence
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


def refuse_second(ctx: Any, incoming: Tensor) -> None:
    """The backward pass of a gradient operator."""
    raise RuntimeError("pathsum's losses have no second derivative: their gradients cannot be differentiated")
