"""The two back ends. `cpu/` and `gpu/` hold the same modules, functions and signatures, but for `on_host`'s.

Kernels take tensors and return tensors. They are memory-safe whatever the values of targets and
lengths, and answer a bad utterance with NaN; errors and policy belong to their callers.
"""

import functools
import importlib
import warnings
from types import ModuleType

import torch
from torch import Tensor

_PLAIN = (Tensor, torch.nn.Parameter)
_warned: set[str] = set()


def backend(device: torch.device) -> str:
    """Name the back end that serves a device: "gpu" (Triton) or "cpu" (Numba)."""
    return "gpu" if device.type == "cuda" else "cpu"


def load(module: str, device: torch.device) -> ModuleType:
    """Return a device's version of a kernel module. Its compiler is imported on first use."""
    return _imported(backend(device), module)


def on_host(module: str) -> ModuleType:
    """Return a module that only the CPU has: its work is on the host's data, whatever the device."""
    return _imported("cpu", module)


@functools.cache
def _imported(package: str, module: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__name__}.{package}.{module}")
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise RuntimeError(
            "pathsum's GPU kernels need Triton, which this torch did not bring: "
            "install triton, or move the scores to the CPU"
        ) from None


def within_reach(scores: Tensor) -> Tensor:
    """Move scores from a device without kernels, such as MPS, to the CPU, with one warning."""
    if scores.is_cuda or scores.is_cpu or scores.is_meta:
        return scores
    if scores.device.type not in _warned:
        _warned.add(scores.device.type)
        warnings.warn(f"pathsum has no kernels for {scores.device.type}: it runs on the CPU", stacklevel=3)
    return scores.cpu()


def back_home(result: Tensor, scores: Tensor) -> Tensor:
    """Undo `within_reach`: a result belongs on the device that the caller's scores are on."""
    return result if scores.is_cuda or scores.is_cpu else result.to(scores.device)


def needs_operator(scores: Tensor) -> bool:
    """Tell whether a call is being traced, and so must go through its `torch.library` operator."""
    return torch.compiler.is_compiling() or type(scores) not in _PLAIN or scores.is_meta
