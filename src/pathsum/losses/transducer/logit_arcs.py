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
    """The inputs are the logits; for TDT they may be the tokens' and the durations'."""
    (logits, *durations), (targets,) = inputs, constants
    kernels.load("transducer", logits.device).arc_logprobs(logits, targets, state, config, None, *durations)


def full_gradients(
    inputs: Tensors, constants: Tensors, state: TransducerState, grad_losses: Tensor, config: TransducerConfig
) -> list[Tensor]:
    if config.inplace:
        inputs = results = [each.detach() for each in inputs]
        torch.autograd.graph.increment_version(results)
    else:
        results = [gradient_like(each) for each in inputs]
    (logits, result), *durations = zip(inputs, results, strict=True)
    backend = kernels.load("transducer", logits.device)
    backend.gradient(logits, result, grad_losses, constants[0], state, config, None, *durations)
    return results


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


def _may_collide(one: Tensor, other: Tensor) -> bool:
    """False for tensors with storages of their own, and for separate columns of the same rows."""
    if one.untyped_storage().data_ptr() != other.untyped_storage().data_ptr() or one.numel() == 0:
        return False
    left, right = sorted((one, other), key=Tensor.data_ptr)
    gap, rest = divmod(int(right.storage_offset() - left.storage_offset()), max(left.stride(3), 1))
    if left.stride() != right.stride() or rest or gap < left.shape[3]:
        return True
    return _may_overlap(left.detach().as_strided((*left.shape[:3], gap + right.shape[3]), left.stride()))


def check_overwritable(logits: Tensor, other: Tensor | None = None) -> None:
    """Raise unless the gradient may be written over the logits, and leaves the `other` logits alone.

    The write raises their version, so autograd itself refuses any later step that saved them. These checks cover what
    it would miss, and say early what it would say late.
    """
    owner = logits if (base := logits._base) is None else base
    if owner.grad_fn is None:
        problem = "they are a leaf, or a view of one, whose values the caller keeps"
    elif _may_overlap(logits):
        problem = f"their strides {logits.stride()} let elements share memory"
    elif other is not None and _may_collide(logits, other):
        problem = "the token logits and the duration logits may share memory"
    elif hasattr(type(owner.grad_fn), "_saved_result"):
        problem = f"{owner.grad_fn.name()}, which made them, needs them for its own gradient"
    elif torch._C._autograd._top_saved_tensors_default_hooks(False) is not None:
        problem = "under checkpointing or other saved-tensor hooks, autograd cannot tell who else needs them"
    else:
        return
    raise RuntimeError(f"inplace=True cannot write the gradient over the logits: {problem}")
