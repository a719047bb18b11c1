"""Contiguous copies, and rows for the kernels that need them contiguous."""

from torch import Tensor

from pathsum.kernels.common.cpu.launch import Array, flat, use_huge_pages

SLAB = 1 << 18
"""The elements that are copied at a time, so that a transposed source stays in cache."""


def packed(tensor: Tensor) -> Tensor:
    result = use_huge_pages(tensor.new_empty(tensor.shape))
    columns = max(SLAB * tensor.shape[-1] // max(tensor.numel(), 1), 128)
    for target, source in zip(result.split(columns, -1), tensor.detach().split(columns, -1), strict=True):
        target.copy_(source)
    return result


def rows_of(tensor: Tensor) -> tuple[Array, tuple[int, ...]]:
    """Flat memory with contiguous rows, and the strides of the other axes. A strided last axis is copied."""
    strides = tensor.stride()
    if strides[-1] != 1 and tensor.shape[-1] != 1:
        tensor = packed(tensor)
        strides = tensor.stride()
    return flat(tensor), strides[:-1]
