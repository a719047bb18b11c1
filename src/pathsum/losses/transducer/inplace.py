"""When a gradient may be written over the logits.

The write raises the logits' version, so autograd itself refuses any later step that saved them.
These checks cover what it would miss, and say early what it would say late.
"""

import torch
from torch import Tensor


def _may_overlap(tensor: Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return tensor.numel() > 0
        reach += (size - 1) * stride
    return False


def check_overwritable(logits: Tensor) -> None:
    owner = logits if logits._base is None else logits._base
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
