"""The beam step on the GPU: one read for maxima and sums together, then one selection for each sentence.

A candidate's score is ((logit × scale + bias) − peak) + offset. Each step keeps the order within a
beam, so a group's best score follows from its best biased logit.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pathsum.kernels.common.gpu.launch import Kernel, ceil_div
from pathsum.kernels.common.gpu.rows import INF, LN_2, LOG2_E, real
from pathsum.kernels.topk.gpu import full_alignment, group_shift, select_tile, slice_width
from pathsum.kernels.topk.gpu_select import Plan, higher, select, slice_of_groups, to_keys
from pathsum.kernels.topk.layout import RANKED, Successors, key_dtype

MAXIMA_TILE = (2048, 1)
"""The logits of a program in the first kernel, and its warps."""


@Kernel
def maxima_kernel(
    logits: tl.tensor, bias: tl.tensor, scratch: tl.tensor, sums: tl.tensor,
    stride_b: tl.int64, stride_k: tl.int64, bias_b: tl.int64, bias_k: tl.int64, bias_v: tl.int64, pitch: tl.int64,
    beams: tl.int32, vocabulary: tl.int32, parts: tl.int32, scale: tl.float64,
    NORMALIZE: tl.constexpr, BIAS_ALIGN: tl.constexpr,
    GROUPS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns GROUPS groups of one beam: their best biased logits, and their share of the softmax's sum.

    BIAS_ALIGN is −1 without a bias.
    """
    REAL: tl.constexpr = sums.dtype.element_ty
    row, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    b, beam = (row // beams).to(tl.int64), (row % beams).to(tl.int64)
    groups = part * GROUPS + tl.arange(0, GROUPS)
    logits, bias, factor = logits + b * stride_b + beam * stride_k, bias + b * bias_b + beam * bias_k, real(scale, REAL)
    slices: "tuple[tl.tensor, ...]" = ()
    best, peaks = tl.full([GROUPS, WIDTH], -INF, REAL), tl.full([GROUPS, WIDTH], -INF, REAL)
    for first in tl.static_range(0, GROUP, WIDTH):
        pointers, exists = slice_of_groups(logits, groups, first, vocabulary, 1, GROUP, WIDTH, ALIGN)
        x = tl.load(pointers, exists, -INF).to(REAL)
        slices, peaks = slices + (x,), higher(peaks, x)
        if BIAS_ALIGN >= 0:
            pointers, exists = slice_of_groups(bias, groups, first, vocabulary, bias_v, GROUP, WIDTH, BIAS_ALIGN)
            best = higher(best, tl.fma(x, factor, tl.load(pointers, exists, 0.0).to(REAL)))
    tops = tl.reduce(peaks, 1, higher)
    maxima = tl.reduce(best, 1, higher) if BIAS_ALIGN >= 0 else tops * factor
    own = scratch + b * pitch + beam * tl.cdiv(vocabulary, GROUP) + groups
    tl.store(own, maxima.to(scratch.dtype.element_ty, bitcast=True), groups * GROUP < vocabulary)
    if NORMALIZE:
        peak = tl.max(tops)
        shift, powers = tl.where(peak == -INF, 0.0, peak), tl.zeros([GROUPS, WIDTH], REAL)
        for i in tl.static_range(len(slices)):
            powers += tl.exp2((slices[i] - shift) * (factor * LOG2_E))
        tl.store(sums + 2 * tl.program_id(0).to(tl.int64), peak)
        tl.store(sums + 2 * tl.program_id(0).to(tl.int64) + 1, tl.sum(powers))


@triton.jit
def _merge_partial_sums(
    sums: tl.tensor, beam_scores: tl.tensor, stride: tl.tensor, beams: tl.tensor, parts: tl.tensor,
    factor: tl.tensor, NORMALIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Replace each beam's first partial sum with its peak and its offset."""
    for first in range(0, beams, 8):
        beam = (first + tl.arange(0, 8)).to(tl.int64)
        own = sums + 2 * beam * parts
        shift, offset = (
            tl.zeros([8], factor.dtype),
            tl.load(beam_scores + beam * stride, beam < beams, 0.0).to(factor.dtype),
        )
        if NORMALIZE:
            peak, total = tl.full([8], -INF, factor.dtype), tl.zeros([8], factor.dtype)
            for start in range(0, parts, 64):
                part = (start + tl.arange(0, 64))[None, :]
                live = (beam < beams)[:, None] & (part < parts)
                peaks = tl.load(own[:, None] + 2 * part, live, -INF)
                above = tl.maximum(peak, tl.max(peaks, 1))
                shift = tl.where(above == -INF, 0.0, above)
                terms = tl.load(own[:, None] + 2 * part + 1, live, 0.0) * tl.exp2(
                    (peaks - shift[:, None]) * (factor * LOG2_E)
                )
                peak, total = above, total * tl.exp2((peak - shift) * (factor * LOG2_E)) + tl.sum(terms, 1)
            offset -= tl.log2(tl.where(total == 0, 1.0, total)) * LN_2
            tl.debug_barrier()
        tl.store(own, shift * factor, beam < beams)
        tl.store(own + 1, offset, beam < beams)
    tl.debug_barrier()


@triton.jit
def _finish(biased: tl.tensor, norms: tl.tensor, live: tl.tensor) -> tl.tensor:
    return (biased - tl.load(norms, live, 0.0)) + tl.load(norms + 1, live, 0.0)


@triton.jit
def _scores_at(source: "tuple[Any, ...]", positions: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    logits, bias, sums, stride_k, bias_k, bias_v, has_bias, vocabulary, span, parts, factor = source
    beam, token = (positions // span).to(tl.int64), positions % span
    exists = live & (token < vocabulary)
    x = tl.load(logits + beam * stride_k + token, exists, 0.0).to(factor.dtype)
    extra = tl.load(bias + beam * bias_k + token * bias_v, exists & (has_bias != 0), 0.0).to(factor.dtype)
    return _finish(tl.fma(x, factor, extra), sums + 2 * beam * parts, exists), exists


@triton.jit
def _keys_at(source: "tuple[Any, ...]", positions: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    scores, exists = _scores_at(source, positions, live)
    return to_keys(scores), exists


@Kernel
def select_kernel(
    logits: tl.tensor, bias: tl.tensor, scratch: tl.tensor, sums: tl.tensor, beam_scores: tl.tensor,
    scores: tl.tensor, parents: tl.tensor, tokens: tl.tensor,
    stride_b: tl.int64, stride_k: tl.int64, bias_b: tl.int64, bias_k: tl.int64, bias_v: tl.int64, pitch: tl.int64,
    beams: tl.int32, vocabulary: tl.int32, parts: tl.int32, scale: tl.float64,
    scores_b: tl.int64, scores_k: tl.int64, has_bias: tl.int32, groups: tl.int32, shift: tl.int32, k: tl.int32,
    NORMALIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns one sentence. Its beams count as one row, each padded to whole groups."""
    REAL: tl.constexpr = sums.dtype.element_ty
    b = tl.program_id(0).to(tl.int64)
    scratch, sums, factor = scratch + b * pitch, sums + 2 * b * beams * parts, real(scale, REAL)
    _merge_partial_sums(sums, beam_scores + b * scores_b, scores_k, beams, parts, factor, NORMALIZE)
    each = groups // beams
    for first in range(0, groups, BLOCK):
        i = first + tl.arange(0, BLOCK)
        biased = tl.load(scratch + i, i < groups, 0).to(REAL, bitcast=True)
        keys = to_keys(_finish(biased, sums + 2 * (i // each * parts), i < groups))
        tl.debug_barrier()
        tl.store(scratch + i, keys, i < groups)
    tl.debug_barrier()
    logits, bias, span = logits + b * stride_b, bias + b * bias_b, each << shift
    source = (logits, bias, sums, stride_k, bias_k, bias_v, has_bias, vocabulary, span, parts, factor)
    winners = select(_keys_at, source, scratch, groups, shift, k, BLOCK)
    for first in range(0, k, 128):
        j = first + tl.arange(0, 128)
        position = tl.load(winners + j, j < k, 0).to(tl.int32)
        tl.store(scores + b * k + j, _scores_at(source, position, j < k)[0], j < k)
        tl.store(parents + b * k + j, position // span, j < k)
        tl.store(tokens + b * k + j, position % span, j < k)


def successors(
    logits: Tensor, beam_scores: Tensor, bias: Tensor | None, scale: float, normalize: bool, result: Successors
) -> Tensor | None:
    """Fill the result from B×K×V logits with contiguous rows. If it is not yet in order, return its keys."""
    (batch, beams, vocabulary), k = logits.shape, result.scores.shape[1]
    shift = group_shift(vocabulary * min(beams, k), k)
    shift = min(shift, 6 if vocabulary >= 64 else 3 if vocabulary >= 8 else 0)
    plan = Plan(beams * ceil_div(vocabulary, 1 << shift), shift, k)
    (elements, warps), group = MAXIMA_TILE, 1 << shift
    groups, align = min(elements >> shift, 256), full_alignment(vocabulary, logits) if shift else 1
    parts = ceil_div(vocabulary, groups << shift)
    scratch = logits.new_empty((batch, plan.scratch), dtype=key_dtype(result.scores.dtype))
    sums = torch.empty((batch, beams, parts, 2), dtype=result.scores.dtype, device=logits.device)
    extra = logits if bias is None else bias
    pointers = logits, extra, scratch, sums
    arguments = *logits.stride()[:2], *extra.stride(), plan.scratch, beams, vocabulary, parts, scale
    bias_align = -1 if bias is None else min(full_alignment(vocabulary, bias), align)
    maxima_kernel(
        batch * beams * parts, warps, *pointers, *arguments,
        normalize, bias_align, groups, group, slice_width(group, align), align,
    )  # fmt: skip
    block, warps = select_tile(plan, batch, 8)
    select_kernel(
        batch, warps, *pointers, beam_scores, *result, *arguments, *beam_scores.stride(), int(bias is not None), *plan,
        normalize, block,
    )  # fmt: skip
    return scratch[:, :k] if k > RANKED else None
