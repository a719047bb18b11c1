"""CTC on the GPU: the kernels that read targets and scores, then launch shapes and the order of the stages."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pathsum.kernels.common.gpu.launch import Kernel, ceil_div, power_of_two, row_alignment
from pathsum.kernels.common.gpu.rows import LOG2_E, block_pointers, log2_softmax, normalisers
from pathsum.kernels.common.gpu.scaled import ZERO
from pathsum.kernels.common.gpu.targets import inspect_utterance
from pathsum.kernels.common.layout import gradient_like
from pathsum.kernels.ctc.gpu_recursion import (
    CHUNK,
    PARCEL,
    counter_of,
    occupancy_kernel,
    padded,
    record_of,
    recursion_kernel,
    scratch_of,
)
from pathsum.kernels.ctc.layout import CtcConfig
from pathsum.kernels.packing.gpu import packed


@triton.jit
def _token_of(row: tl.tensor, column: tl.tensor, labels: tl.tensor, blank: tl.tensor) -> tl.tensor:
    return tl.load(row + column - 1, (column > 0) & (column <= labels), blank).to(tl.int32)


@Kernel
def columns_kernel(
    targets: tl.tensor, input_lengths: tl.tensor, target_lengths: tl.tensor, state: tl.tensor,
    batch: tl.int32, pitch: tl.int64, max_frames: tl.int32, columns: tl.int32, vocabulary: tl.int32, blank: tl.int32,
    mean: tl.int32, needs_grad: tl.int32, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns BLOCK columns of one utterance: it checks them and ranks them by token.

    Ranking by counting needs no exchange between programs, and less work than the lattice.
    """
    b = (tl.program_id(0) % batch).to(tl.int64)
    first = tl.program_id(0) // batch * BLOCK
    sizes, tokens, order = record_of(state, b, batch, pitch, max_frames, columns)[:3]
    row = targets + b * (columns - 1)
    frames, labels, _, bad = inspect_utterance(
        row, tl.load(input_lengths + b), tl.load(target_lengths + b), max_frames, columns - 1, vocabulary, blank, 0, 256
    )
    if first == 0:
        tl.store(counter_of(state, batch), 0, b == 0)
        tl.store(sizes, frames)
        tl.store(sizes + 1, labels)
        divisor = tl.where(mean != 0, tl.maximum(labels, 1).to(tl.float64) * batch, 1.0)
        tl.store(state + b, tl.where(bad, float("nan"), 1.0 / divisor))
    column = first + tl.arange(0, BLOCK)
    token = _token_of(row, column, labels, blank)
    tl.store(tokens + column, token, column <= labels)
    if (needs_grad != 0) & (first <= labels):
        rank = tl.zeros([BLOCK], tl.int32)
        for start in range(0, labels + 1, 128):
            other = start + tl.arange(0, 128)
            theirs = _token_of(row, other, labels, blank)[None, :]
            earlier = other[None, :] < column[:, None]
            before = (theirs < token[:, None]) | ((theirs == token[:, None]) & earlier)
            rank += tl.sum((before & (other <= labels)[None, :]).to(tl.int32), 1)
        tl.store(order + rank, column, column <= labels)


@triton.jit
def _own_frames(max_frames: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's utterance, its first frame and all ROWS of its frames."""
    blocks = tl.cdiv(max_frames, ROWS)
    first = tl.program_id(0) % blocks * ROWS
    return (tl.program_id(0) // blocks).to(tl.int64), first, (first + tl.arange(0, ROWS)).to(tl.int64)


@Kernel
def logprobs_kernel(
    scores: tl.tensor, state: tl.tensor, scratch: tl.tensor, stride_b: tl.int64, stride_t: tl.int64, stride_v: tl.int64,
    batch: tl.int32, pitch: tl.int64, max_frames: tl.int32, columns: tl.int32, scratch_pitch: tl.int64,
    vocabulary: tl.int32,
    FROM_LOGITS: tl.constexpr, ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PICKS: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns ROWS frames of one utterance, and writes each column's weight in base 2.

    Logits are read once for their normalisers; the picks that follow find the row in cache.
    """
    REAL: tl.constexpr = state.dtype.element_ty
    b, first_frame, t = _own_frames(padded(max_frames), ROWS)
    sizes, tokens, _, norms = record_of(state, b, batch, pitch, max_frames, columns)[:4]
    weights = scratch_of(scratch, b, scratch_pitch, max_frames, columns)[1]
    frames, labels = tl.load(sizes), tl.load(sizes + 1)
    if first_frame < padded(frames):
        live = t < frames
        starts = scores + b * stride_b + t * stride_t
        if FROM_LOGITS:
            peak, log_total = normalisers(starts, live, vocabulary, stride_v, REAL, BLOCK, ALIGN)
            tl.store(norms + 2 * t, peak, live)
            tl.store(norms + 2 * t + 1, log_total, live)
        for first in range(0, labels + 1, PICKS):
            column = first + tl.arange(0, PICKS)
            token = tl.load(tokens + column, column <= labels, 0)
            wanted = live[:, None] & (column <= labels)[None, :]
            x = tl.load(starts[:, None] + token[None, :].to(tl.int64) * stride_v, wanted, 0.0)
            weight = log2_softmax(x, peak, log_total) if FROM_LOGITS else x.to(REAL) * LOG2_E
            weight = tl.where(weight < ZERO, ZERO, weight)
            weight = tl.where(live[:, None], weight, tl.where(column == 0, 0.0, ZERO)[None, :])
            exists = (t < padded(frames))[:, None] & (column <= labels)[None, :]
            tl.store(weights + t[:, None] * columns + column[None, :], weight, exists)


@triton.jit
def _add_within_token(
    left: tl.tensor, left_token: tl.tensor, right: tl.tensor, right_token: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return tl.where(left_token == right_token, left + right, right), right_token


@Kernel
def gradient_kernel(
    scores: tl.tensor, gradient: tl.tensor, grad_output: tl.tensor, state: tl.tensor,
    stride_b: tl.int64, stride_t: tl.int64, stride_v: tl.int64, out_b: tl.int64, out_t: tl.int64,
    grad_output_b: tl.int64, batch: tl.int32, pitch: tl.int64, max_frames: tl.int32, columns: tl.int32,
    vocabulary: tl.int32, SOFTMAX: tl.constexpr, ALIGN: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PICKS: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns ROWS frames of one utterance, and writes factor × (softmax − occupancy).

    It streams the dense term out, then rewrites the few tokens of the target while the row is in
    cache. Their occupancies are added by a scan over the sorted columns: no atomics, the same bits.
    """
    REAL: tl.constexpr = state.dtype.element_ty
    b, first_frame, t = _own_frames(max_frames, ROWS)
    sizes, tokens, order, norms, masses, occupancy = record_of(state, b, batch, pitch, max_frames, columns)
    scale = tl.load(state + b)
    frames, labels = tl.where(scale == 0, 0, tl.load(sizes)), tl.load(sizes + 1)
    live = t < frames
    factor = tl.where(live, scale * tl.load(grad_output + b * grad_output_b), 0.0)[:, None]
    starts = scores + b * stride_b + t * stride_t
    outs = gradient + b * out_b + t * out_t
    if SOFTMAX:
        peak, log_total = tl.load(norms + 2 * t, live, 0.0), tl.load(norms + 2 * t + 1, live, 0.0)
    for first in range(0, vocabulary, BLOCK):
        if SOFTMAX:
            pointers, exists = block_pointers(starts, first, vocabulary, stride_v, BLOCK, ALIGN)
            dense = tl.exp2(log2_softmax(tl.load(pointers, live[:, None] & exists, 0.0), peak, log_total))
        else:
            dense = tl.zeros([ROWS, BLOCK], REAL)
        out_pointers, exists = block_pointers(outs, first, vocabulary, 1, BLOCK, ALIGN)
        tl.store(out_pointers, dense * factor, (t < max_frames)[:, None] & exists)
    if first_frame < frames:
        tl.debug_barrier()
        whole = tl.maximum(tl.load(masses + t, live, 1.0), 2.0**-100)[:, None]
        carry = tl.zeros([ROWS], REAL)
        for first in range(0, labels + 1, PICKS):
            lane = tl.arange(0, PICKS)
            rank = first + lane
            column = tl.load(order + rank, rank <= labels, 0)
            token = tl.load(tokens + column, rank <= labels, -1)
            following = tl.load(order + rank + 1, rank < labels, 0)
            last = token != tl.load(tokens + following, rank < labels, -1)
            wanted = live[:, None] & (rank <= labels)[None, :]
            mass = tl.load(occupancy + t[:, None] * columns + column[None, :], wanted, 0.0)
            mass += tl.where((lane == 0)[None, :], carry[:, None], 0.0)
            mass, _ = tl.associative_scan((mass, tl.broadcast_to(token[None, :], [ROWS, PICKS])), 1, _add_within_token)
            carry = tl.sum(tl.where(((lane == PICKS - 1) & ~last)[None, :], mass, 0.0), 1)
            wanted &= last[None, :]
            value = -mass / whole
            if SOFTMAX:
                x = tl.load(starts[:, None] + token[None, :].to(tl.int64) * stride_v, wanted, 0.0)
                value += tl.exp2(log2_softmax(x, peak, log_total))
            tl.store(outs[:, None] + token[None, :], value * factor, wanted)


CHUNK_FRAMES, PARCEL_WORDS = CHUNK.value, PARCEL.value
RANKED = 32
WARP, HALO = 32, 4
MAX_WARPS, STRIP_WARPS = 16, 4
"""A target too long for one program is cut into strips, each for a smaller one."""
WINDOWS = (64, 128)
"""Lanes of the occupancy kernel, for short targets and for long ones."""


class RowTile(NamedTuple):
    """A program's share of the rows: frames, tokens at a time, target columns at a time, warps."""

    rows: int
    block: int
    picks: int
    warps: int


def row_tile(vocabulary: int) -> RowTile:
    """Small rows go to one warp, which needs no barriers; a large one is best read in one go."""
    if vocabulary <= 64:
        return RowTile(4, 32, 64, 1)
    if vocabulary <= 1024:
        return RowTile(1, 512, 128, 1)
    return RowTile(1, 2048, 128, 4) if vocabulary <= 6144 else RowTile(1, 8192, 256, 8)


def recursion_shape(columns: int) -> tuple[int, int]:
    """The strips of a target, and the warps of each."""
    needed = ceil_div(columns - HALO, WARP - HALO)
    if needed <= MAX_WARPS:
        return 1, power_of_two(needed, 2, MAX_WARPS)
    return ceil_div(columns - CHUNK_FRAMES, STRIP_WARPS * (WARP - HALO) + HALO - CHUNK_FRAMES), STRIP_WARPS


def _readable(scores: Tensor, config: CtcConfig) -> Tensor:
    """Large rows of logits that are not contiguous cost more to read in place than to copy."""
    return packed(scores) if config.from_logits and config.vocabulary > 1024 and scores.stride(2) != 1 else scores


class Workspace(NamedTuple):
    """The forward pass's memory, allocated before the host waits for the scales so that launches follow at once."""

    scales: Tensor
    scratch: Tensor
    relay: Tensor
    loss: Tensor
    sizes: tuple[int, int, int, int, int]
    """The batch, the state's pitch, the frames, the columns and the scratch's pitch."""
    strips: int
    warps: int


def prepare(
    targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, state: Tensor, config: CtcConfig
) -> Workspace:
    """Read the targets into the state. A bad utterance's scale becomes NaN."""
    batch, max_frames, vocabulary, columns, blank, _, _, reduction, _, needs_grad = config
    sizes = batch, config.offsets()[3], max_frames, columns
    columns_kernel(
        batch * ceil_div(columns, RANKED), 4, targets, input_lengths, target_lengths, state,
        *sizes, vocabulary, blank, int(reduction == "mean"), int(needs_grad), RANKED,
    )  # fmt: skip
    (strips, warps), chunks = recursion_shape(columns), max_frames // CHUNK_FRAMES + 1
    scratch_pitch = 3 + chunks * (CHUNK_FRAMES + needs_grad * 8) * columns
    parcels = 1 + strips * (1 + needs_grad) * batch * (chunks + 1)
    scratch, loss = state.new_empty(batch * scratch_pitch), state.new_empty(batch if reduction == "none" else ())
    relay = state.new_zeros(parcels * PARCEL_WORDS) if strips > 1 else state
    return Workspace(state[:batch], scratch, relay, loss, (*sizes, scratch_pitch), strips, warps)


def forward(scores: Tensor, state: Tensor, workspace: Workspace, config: CtcConfig) -> Tensor:
    """Fill a prepared state, and return the reduced loss."""
    batch, max_frames, vocabulary, columns, _, from_logits, _, reduction, zero_infinity, needs_grad = config
    _, scratch, relay, loss, sizes, strips, warps = workspace
    scores = _readable(scores, config)
    rows, block, picks, row_warps = row_tile(vocabulary if from_logits else 0)
    logprobs_kernel(
        batch * ceil_div((max_frames // CHUNK_FRAMES + 1) * CHUNK_FRAMES, rows), row_warps, scores, state, scratch,
        *config.batch_major(scores.stride()), *sizes, vocabulary,
        from_logits, row_alignment(vocabulary, scores) if from_logits else 0, rows, block, picks,
    )  # fmt: skip
    recursion_kernel(
        strips * (1 + needs_grad) * batch, warps, state, scratch, loss, relay, *sizes,
        int(needs_grad), int(zero_infinity), int(reduction != "none"), warps * WARP, WARP, HALO, strips > 1,
    )  # fmt: skip
    if needs_grad:
        window = WINDOWS[columns > 256]
        occupancy_kernel(batch * ceil_div(max_frames, CHUNK_FRAMES), window // 32, state, scratch, *sizes, window)
    return loss if batch else loss.zero_()


def gradient(scores: Tensor, grad_output: Tensor, state: Tensor, config: CtcConfig) -> Tensor:
    """grad_output × scale × (softmax − occupancy), shaped like the scores. Only logits have the softmax."""
    batch, max_frames, vocabulary, columns, _, softmax = config[:6]
    result, scores = gradient_like(scores), _readable(scores, config)
    rows, block, picks, warps = row_tile(vocabulary)
    gradient_kernel(
        batch * ceil_div(max_frames, rows), warps, scores, result, grad_output, state,
        *config.batch_major(scores.stride()), *config.batch_major(result.stride())[:2], sum(grad_output.stride()),
        batch, config.offsets()[3], max_frames, columns, vocabulary,
        softmax, row_alignment(vocabulary, scores, result) if softmax else row_alignment(vocabulary, result),
        rows, block, picks,
    )  # fmt: skip
    return result
