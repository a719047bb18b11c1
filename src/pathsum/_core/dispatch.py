"""Functions that are `torch.library` operators while they are traced, and plain calls otherwise.

The dispatcher costs more than a small problem does, and its first use imports torch's compiler, which takes seconds.
"""

import warnings
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")

_PLAIN = (Tensor, torch.nn.Parameter)
_warned: set[str] = set()


def to_backend(scores: Tensor) -> Tensor:
    """Move scores from a device without kernels, such as MPS, to the CPU, with one warning."""
    if scores.is_cuda or scores.is_cpu or scores.is_meta:
        return scores
    if scores.device.type not in _warned:
        _warned.add(scores.device.type)
        warnings.warn(f"pathsum has no kernels for {scores.device.type}: it runs on the CPU", stacklevel=3)
    return scores.cpu()


def to_input_device(result: Tensor, scores: Tensor) -> Tensor:
    """Undo `to_backend`: a result belongs on the device that the caller's scores are on."""
    return result if scores.is_cuda or scores.is_cpu else result.to(scores.device)


def is_traced(scores: Tensor) -> bool:
    """Tell whether a call is being traced, and so must go through its `torch.library` operator."""
    return torch.compiler.is_compiling() or type(scores) not in _PLAIN or scores.is_meta


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()


def may_sync(scores: Tensor, wanted: bool) -> bool:
    """Whether the host may read values: it wants to, and the call is neither traced nor captured."""
    return wanted and not is_traced(scores) and (scores.is_cpu or not is_capturing(scores.device))


def untraced(function: Callable[..., Result]) -> Callable[..., Result]:
    """For work on the host that fills a cache: `torch.compile` breaks its graph there, and does not look inside."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


class Operator(Generic[Result]):
    """Its arguments go by position. `traced` is the `torch.library` operator."""

    def __init__(self, name: str, function: Callable[..., Result]) -> None:
        self.name, self.function = name, function
        self.traced = torch.library.custom_op(f"pathsum::{name}", function, mutates_args=())
        self.register_fake = self.traced.register_fake
        self.differentiable: Callable[..., Result] = self.traced

    def register_autograd(self, backward: Callable[..., Any], setup_context: Callable[..., None] | None = None) -> None:
        self.traced.register_autograd(backward, setup_context=setup_context)

        def forward(ctx: Any, *inputs: Any) -> Result:
            output = self.function(*inputs)
            if setup_context is not None:
                setup_context(ctx, inputs, output)
            return output

        passes = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        eager: Any = type(self.name.title().replace("_", ""), (torch.autograd.Function,), passes)
        self.differentiable = eager.apply

    def __call__(self, *inputs: Any) -> Result:
        run = self.function
        for given in inputs:
            if isinstance(given, Tensor):
                if is_traced(given):
                    run = self.traced
                    break
                if given.requires_grad and torch.is_grad_enabled():
                    run = self.differentiable
        return run(*inputs)


def operator(name: str) -> Callable[[Callable[..., Result]], Operator[Result]]:
    """Decorator for a function that changes none of its arguments, and returns no view of them."""
    return lambda function: Operator(name, function)
