"""Arc weights from logits that exist, for every node or for a pruned few, and the gradient of those logits."""

import torch
from torch import Tensor

from pathsum import kernels
from pathsum._core.targets import TargetBatch
from pathsum.kernels.common.layout import gradient_like
from pathsum.kernels.transducer.layout import TransducerConfig, TransducerState, as_node_rows
from pathsum.losses.autograd import Tensors


def full_logprobs(
    inputs: Tensors, constants: Tensors, batch: TargetBatch, state: TransducerState, config: TransducerConfig
) -> None:
    (logits,), (targets,) = inputs, constants
    kernels.load("transducer", logits.device).arc_logprobs(logits, targets, state, config)


def full_gradients(
    inputs: Tensors, constants: Tensors, state: TransducerState, grad_losses: Tensor, config: TransducerConfig
) -> list[Tensor]:
    (logits,), (targets,) = inputs, constants
    if config.inplace:
        logits = logits.detach()
        torch.autograd.graph.increment_version(logits)
    result = logits if config.inplace else gradient_like(logits)
    kernels.load("transducer", logits.device).gradient(logits, result, grad_losses, targets, state, config)
    return [result]


def pruned_logprobs(
    inputs: Tensors, constants: Tensors, batch: TargetBatch, state: TransducerState, config: TransducerConfig
) -> None:
    (logits,), (targets, node_ids) = inputs, constants
    state.clear_arcs()
    rows = as_node_rows(logits.flatten(0, 2))
    kernels.load("transducer", logits.device).arc_logprobs(rows, targets, state, config, node_ids)


def pruned_gradients(
    inputs: Tensors, constants: Tensors, state: TransducerState, grad_losses: Tensor, config: TransducerConfig
) -> list[Tensor]:
    (logits,), (targets, node_ids) = inputs, constants
    result = logits.new_empty(logits.shape)
    rows, out = as_node_rows(logits.flatten(0, 2)), as_node_rows(result.flatten(0, 2))
    kernels.load("transducer", logits.device).gradient(rows, out, grad_losses, targets, state, config, node_ids)
    return [result]


def _may_overlap(tensor: Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return tensor.numel() > 0
        reach += (size - 1) * stride
    return False


def check_overwritable(logits: Tensor) -> None:
    """Raise unless the gradient may be written over the logits.

    The write raises their version, so autograd itself refuses any later step that saved them. These checks cover what
    it would miss, and say early what it would say late.
    """
    owner = logits if (base := logits._base) is None else base
    if owner.grad_fn is None:
        problem = "they are a leaf, or a view of one, whose values the caller keeps"
    elif _may_overlap(logits):
        problem = f"their strides {logits.stride()} let elements share memory"
    elif hasattr(type(owner.grad_fn), "_saved_result"):
        problem = f"{owner.grad_fn.name()}, which made them, needs them for its own gradient"
    elif torch._C._autograd._top_saved_tensors_default_hooks(False) is not None:
        problem = "under checkpointing or other saved-tensor hooks, autograd cannot tell who else needs them"
    else:
        return
    raise RuntimeError(f"inplace=True cannot write the gradient over the logits: {problem}")
