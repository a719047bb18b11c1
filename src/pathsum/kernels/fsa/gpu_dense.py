"""A dense graph's tile as a matrix product, on the tensor cores.

A product has one scale for all its terms, so those far below the largest underflow. That changes a sum only if the sum
is that small too. Such a tile is summed over its entries instead, and no path is lost.
"""

import torch
import triton
import triton.language as tl

from pathsum.kernels.common.gpu import scaled
from pathsum.kernels.common.gpu.rows import INF
from pathsum.kernels.common.gpu.scaled import ZERO, Scaled
from pathsum.kernels.fsa import layout
from pathsum.kernels.fsa.gpu_sums import (
    ENTERING,
    LEAVING,
    RADIX,
    Operands,
    grouped,
    lane_pointers,
    leads,
    settled,
    store_pairs,
    times_score,
)

WARPS = tl.constexpr(8)
PITCH = tl.constexpr(layout.MATRIX_PITCH)
LEAST_SUM = tl.constexpr(2.0**-60)
"""Each term that underflows is below 2**-100, with the largest weight that a matrix may hold."""
PRECISION = tl.constexpr("ieee" if torch.version.hip else "tf32x3")


@triton.jit
def _vectors(start: tl.tensor, rows: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """COUNT aligned elements at each of some offsets, as a third axis."""
    return tl.load(tl.multiple_of((start + tl.arange(0, COUNT)[None, None, :]) + rows, [16, 16, 16]))


@triton.jit
def sum_by_product(
    trellis: "Operands", row: tl.tensor, result: tl.tensor, scores: tl.tensor, state: tl.tensor, active: tl.tensor,
    steps: tl.tensor, SIDE: tl.constexpr,
) -> "tuple[Scaled, tl.tensor]":  # fmt: skip
    """Each state's sum in the first of its RADIX slots, and no steps; or else zeros, and the `steps` that are left.

    Each warp multiplies its own share of the neighbours in `row`. The sums reach their slots through their place in the
    row `result`, since Triton would spread them by giving every thread them all.
    """
    LANES: tl.constexpr = active.shape[1]
    DEPTH: tl.constexpr = PITCH // WARPS
    states, matrices, labels = trellis[10], trellis[13], trellis[14]
    own, pitch = tl.max(grouped(state, RADIX), 1), tl.cdiv(states, PITCH) * PITCH
    share = tl.arange(0, WARPS)[:, None, None] * DEPTH
    starts = (states * SIDE + tl.maximum(own, 0).to(tl.int64))[None, :, :] * pitch + share
    sums = tl.zeros([WARPS, own.shape[0], LANES], tl.float32)
    scale = tl.full([WARPS, 1, LANES], ZERO, tl.float32)
    for first in range(0, states, PITCH):
        neighbour = tl.minimum(first + share + tl.arange(0, DEPTH)[None, :, None], states - 1)
        value = _vectors(row, neighbour * (2 * LANES), LANES), _vectors(row + LANES, neighbour * (2 * LANES), LANES)
        weights = _vectors(matrices + first, starts, DEPTH)
        if SIDE == LEAVING:
            value = times_score(value, _vectors(scores, tl.load(labels + neighbour) * LANES, LANES))
        top = tl.maximum(tl.max(value[1], 1, keep_dims=True), scale)
        sums = tl.dot(weights, value[0] * tl.exp2(value[1] - top), sums * tl.exp2(scale - top), PRECISION)
        scale = top
    exponent = tl.max(scale, 0)
    mantissa = tl.sum(sums * tl.exp2(scale - exponent[None, :, :]), 0)
    store_pairs(result, own, (mantissa, tl.broadcast_to(exponent, mantissa.shape)), own >= 0)
    is_lead = leads(state, RADIX)
    score = tl.load(lane_pointers(scores, tl.load(labels + state, state >= 0, 0) * LANES, LANES))
    tl.debug_barrier()
    mantissa, exponent = scaled.load(lane_pointers(result, state * (2 * LANES), LANES), LANES, is_lead)
    is_right = ((mantissa >= LEAST_SUM) & (mantissa < INF)) | ((mantissa == 0) & (exponent < ZERO / 2))
    is_exact = tl.min((is_right | ~active).to(tl.int32)) > 0
    total = settled((tl.where(is_exact & is_lead, mantissa, 0.0), exponent))
    return times_score(total, score) if SIDE == ENTERING else total, tl.where(is_exact, 0, steps)
