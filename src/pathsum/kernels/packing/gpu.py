"""Contiguous copies. torch's own copy of a transposed tensor runs at a fifth of the GPU's bandwidth."""

import triton.language as tl
from torch import Tensor

from pathsum.kernels.common.gpu.launch import Kernel, ceil_div

TILE = 64


@Kernel
def transpose_kernel(
    x: tl.tensor, result: tl.tensor, stride_a: tl.int64, stride_n: tl.int64, out_a: tl.int64, out_r: tl.int64,
    rows: tl.int32, count: tl.int32, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """A program moves one tile of an A×R×N tensor from contiguous columns to contiguous rows."""
    down, across, program = tl.cdiv(rows, TILE), tl.cdiv(count, TILE), tl.program_id(0).to(tl.int64)
    a, r = program // down // across, program % down * TILE + tl.arange(0, TILE)[:, None]
    n = program // down % across * TILE + tl.arange(0, TILE)[None, :]
    exists = (r < rows) & (n < count)
    tl.store(result + a * out_a + r * out_r + n, tl.load(x + a * stride_a + n * stride_n + r, exists), exists)


def packed(tensor: Tensor) -> Tensor:
    result = tensor.new_empty(tensor.shape)
    if tensor.dim() in (2, 3):
        x, out = (tensor, result) if tensor.dim() == 3 else (tensor[None], result[None])
        for outer, inner in ((0, 1), (1, 0)):
            if x.stride(inner) == 1 and (rows := x.shape[inner]) >= TILE // 4:
                transpose_kernel(
                    x.shape[outer] * ceil_div(rows, TILE) * ceil_div(x.shape[2], TILE), 8, x, out,
                    x.stride(outer), x.stride(2), out.stride(outer), out.stride(inner), rows, x.shape[2], TILE,
                )  # fmt: skip
                return result
    return result.copy_(tensor)
