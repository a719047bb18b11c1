"""A folder for each family of kernels. Its `cpu` (Numba) and `gpu` (Triton) modules have the same functions.

Kernels take tensors and return tensors. They are memory-safe whatever the values of targets and
lengths, and answer a bad utterance with NaN; errors and policy belong to their callers.
"""

import functools
import importlib
from types import ModuleType

import torch


def backend(device: torch.device) -> str:
    """Name the back end that serves a device: "gpu" (Triton) or "cpu" (Numba)."""
    return "gpu" if device.type == "cuda" else "cpu"


def load(family: str, device: torch.device) -> ModuleType:
    """Return a device's version of a kernel family. Its compiler is imported on first use."""
    return _imported(f"{family}.{backend(device)}")


def on_host(module: str) -> ModuleType:
    """Return a module that only the CPU has: its work is on the host's data, whatever the device."""
    return _imported(module)


@functools.cache
def _imported(module: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__name__}.{module}")
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise RuntimeError(
            "pathsum's GPU kernels need Triton, which this torch did not bring: "
            "install triton, or move the scores to the CPU"
        ) from None


def with_contiguous_rows(x: torch.Tensor) -> torch.Tensor:
    return x if x.stride(-1) == 1 else load("packing", x.device).packed(x)
