"""Launching a Triton kernel with little host time and few compilations."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


class Kernel:
    """Decorator for a kernel whose parameters are pointers, then scalars, then constants.

    A kernel is compiled for the pointers' types and the constants alone, never for a size or an
    address, so changing shapes compile nothing. That also makes the key so cheap that a launch
    can skip Triton's own argument binding, which is most of its cost.
    """

    def __init__(self, function: Callable[..., None], **options: Any) -> None:
        # The kernels are tuned with fused multiply-adds, which Triton 3.10 makes only if asked.
        self.options = {"num_stages": 1, "enable_fp_fusion": True, **options}
        parameters = inspect.signature(function).parameters.values()
        run_time = [p.name for p in parameters if p.annotation is not tl.constexpr]
        self.pointers = sum(p.annotation is tl.tensor for p in parameters)
        self.first_constant = len(run_time)
        self.jit = triton.jit(function, do_not_specialize=run_time)
        self.compiled: dict[tuple[Any, ...], Any] = {}

    def options_for(self, warps: int) -> dict[str, Any]:
        """AMD's warps are twice as wide as NVIDIA's, and its compiler takes no limit on registers."""
        if not torch.version.hip:
            return {**self.options, "num_warps": warps}
        return {
            **{name: value for name, value in self.options.items() if name != "maxnreg"},
            "num_warps": min(warps, 16),
        }

    def __call__(self, programs: int, warps: int, *arguments: Any) -> None:
        """Run `programs` programs on the current stream of the first pointer's device."""
        if programs == 0:
            return
        tensors = arguments[: self.pointers]
        device = tensors[0].get_device()
        if device >= 0 and device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                return self(programs, warps, *arguments)
        key = (device, warps, *[t.dtype for t in tensors], *arguments[self.first_constant :])
        compiled = self.compiled.get(key)
        if compiled is None:
            # The interpreter returns None here, and so takes this branch every time.
            self.compiled[key] = self.jit[(programs,)](*arguments, **self.options_for(warps))
        else:
            # The three Nones leave out Triton's launch hooks and their metadata.
            compiled.run(
                programs, 1, 1, torch._C._cuda_getCurrentRawStream(device), compiled.function, compiled.packed_metadata,
                None, None, None, *map(Tensor.data_ptr, tensors), *arguments[self.pointers :],
            )  # fmt: skip


@functools.cache
def processors(device: torch.device) -> int:
    """Triton's interpreter has two."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int, least: int, most: int) -> int:
    """The smallest power of two that holds `count`, kept within bounds."""
    return min(max(1 << max(count - 1, 0).bit_length(), least), most)


def row_alignment(count: int, *tensors: Tensor) -> int:
    """How many elements, up to 16 bytes, every row's start and its `count` columns are a multiple of.

    0 means that some row is not contiguous.
    """
    size = tensors[0].element_size()
    bits = 16 // size | count
    for tensor in tensors:
        *outer, inner = tensor.stride()
        if inner != 1:
            return 0
        bits |= tensor.data_ptr() // size
        for stride in outer:
            bits |= stride
    return bits & -bits
