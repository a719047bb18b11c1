"""CTC on the GPU: the kernels that read targets and scores, then launch shapes and the order of the stages."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pathsum.kernels.common.gpu.launch import Kernel, ceil_div, power_of_two, row_alignment
from pathsum.kernels.common.gpu.rows import LOG2_E, block_pointers, log2_softmax, normalisers
from pathsum.kernels.common.gpu.scaled import ZERO
from pathsum.kernels.common.gpu.targets import alarm_address, inspect_utterance, ring_if
from pathsum.kernels.common.layout import gradient_like
from pathsum.kernels.ctc.gpu_recursion import (
    CHUNK,
    PARCEL,
    counter_of,
    load_sizes,
    occupancy_kernel,
    padded,
    record_of,
    recursion_kernel,
    scales_of,
    scratch_of,
    sizes_of,
)
from pathsum.kernels.ctc.layout import CtcConfig
from pathsum.kernels.packing.gpu import packed


@triton.jit
def _token_of(row: tl.tensor, column: tl.tensor, labels: tl.tensor, blank: tl.tensor) -> tl.tensor:
    return tl.load(row + column - 1, (column > 0) & (column <= labels), blank).to(tl.int32)


@triton.jit
def _locate(
    target_lengths: tl.tensor, b: tl.tensor, batch: tl.tensor, total: tl.tensor, max_labels: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Among `total` concatenated labels: where target b starts, the labels that it may have, and its first column.

    Lengths that do not add up leave every start unknown. Then each target may have −1 labels, and so is bad.
    """
    starts, kept, lengths = tl.zeros([128], tl.int64), tl.zeros([128], tl.int64), tl.zeros([128], tl.int64)
    for first in range(0, batch, 128):
        other = first + tl.arange(0, 128)
        length = tl.load(target_lengths + other, other < batch, 0).to(tl.int64)
        lengths += tl.where((length < 0) | (length > total), total + 1, length)
        starts += tl.where(other < b, length, 0)
        kept += tl.where(other < b, tl.minimum(length, max_labels), 0)
    adds_up = tl.sum(lengths) == total
    return tl.where(adds_up, tl.sum(starts), 0), tl.where(adds_up, total, -1), b + tl.where(adds_up, tl.sum(kept), 0)


@triton.jit
def _clear(words: tl.tensor, count: tl.tensor) -> None:
    """Write zeros, each program its share."""
    for first in range(tl.program_id(0), tl.cdiv(count, 1024).to(tl.int32), tl.num_programs(0)):
        index = tl.arange(0, 1024).to(tl.int64) + first * tl.full([], 1024, tl.int64)
        tl.store(words + index, 0.0, index < count)


@Kernel
def columns_kernel(
    targets: tl.tensor, input_lengths: tl.tensor, target_lengths: tl.tensor, state: tl.tensor, scratch: tl.tensor,
    batch: tl.int32, max_frames: tl.int32, capacity: tl.int64, relay_start: tl.int64, relay_words: tl.int64,
    width: tl.int64, max_labels: tl.int32, vocabulary: tl.int32, blank: tl.int32, mean: tl.int32, needs_grad: tl.int32,
    alarm: tl.int64, CONCATENATED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns BLOCK columns of one utterance: it checks them and ranks them by token.

    Ranking by counting needs no exchange between programs, and less work than the lattice. `width` is the targets' last
    axis. The programs also clear the recursion's relay, which saves a launch.
    """
    _clear(scratch + relay_start, relay_words)
    b = (tl.program_id(0) % batch).to(tl.int64)
    first, length = tl.program_id(0) // batch * BLOCK, tl.load(target_lengths + b)
    if (first > 0) & (first > length):
        return
    if CONCATENATED:
        start, room, first_column = _locate(target_lengths, b, batch, width, max_labels)
    else:
        start, room, first_column = b * width, width, b * (max_labels + 1)
    row = targets + start
    frames, labels, _, bad = inspect_utterance(
        row, tl.load(input_lengths + b), length, max_frames, room, vocabulary, blank, 0, 256
    )
    labels = tl.minimum(labels, max_labels)
    tokens, order = record_of(state, b, first_column, batch, max_frames, capacity)[:2]
    if first == 0:
        tl.store(counter_of(state, batch), 0, b == 0)
        tl.store(sizes_of(state, b), frames)
        tl.store(sizes_of(state, b) + 1, labels)
        tl.store(sizes_of(state, b) + 2, first_column)
        divisor = tl.where(mean != 0, tl.maximum(labels, 1).to(tl.float64) * batch, 1.0)
        tl.store(scales_of(state, batch) + b, tl.where(bad, float("nan"), 1.0 / divisor))
        ring_if(bad, alarm)
    column = first + tl.arange(0, BLOCK)
    token = _token_of(row, column, labels, blank)
    tl.store(tokens + column, token, column <= labels)
    if (needs_grad != 0) & (first <= labels):
        rank = tl.zeros([BLOCK], tl.int32)
        for block in range(0, labels + 1, 128):
            other = block + tl.arange(0, 128)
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
    batch: tl.int32, max_frames: tl.int32, capacity: tl.int64, vocabulary: tl.int32,
    FROM_LOGITS: tl.constexpr, ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PICKS: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns ROWS frames of one utterance, and writes each column's weight in base 2.

    Logits are read once for their normalisers; the picks that follow find the row in cache.
    """
    REAL: tl.constexpr = state.dtype.element_ty
    b, first_frame, t = _own_frames(padded(max_frames), ROWS)
    frames, labels, first_column = load_sizes(state, b)
    tokens, _, norms = record_of(state, b, first_column, batch, max_frames, capacity)[:3]
    weights = scratch_of(scratch, b, first_column, batch, max_frames, capacity)[1]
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
            tl.store(weights + t[:, None] * (labels + 1) + column[None, :], weight, exists)


@triton.jit
def _add_within_token(
    left: tl.tensor, left_token: tl.tensor, right: tl.tensor, right_token: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return tl.where(left_token == right_token, left + right, right), right_token


@Kernel
def gradient_kernel(
    scores: tl.tensor, gradient: tl.tensor, grad_output: tl.tensor, state: tl.tensor,
    stride_b: tl.int64, stride_t: tl.int64, stride_v: tl.int64, out_b: tl.int64, out_t: tl.int64,
    grad_output_b: tl.int64, batch: tl.int32, max_frames: tl.int32, capacity: tl.int64,
    vocabulary: tl.int32, SOFTMAX: tl.constexpr, ALIGN: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PICKS: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns ROWS frames of one utterance, and writes factor × (softmax − occupancy).

    It streams the dense term out, then rewrites the few tokens of the target while the row is in
    cache. Their occupancies are added by a scan over the sorted columns: no atomics, the same bits.
    """
    REAL: tl.constexpr = state.dtype.element_ty
    b, first_frame, t = _own_frames(max_frames, ROWS)
    frames, labels, first_column = load_sizes(state, b)
    tokens, order, norms, masses, occupancy = record_of(state, b, first_column, batch, max_frames, capacity)
    scale = tl.load(scales_of(state, batch) + b)
    frames = tl.where(scale == 0, 0, frames)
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
            mass = tl.load(occupancy + t[:, None] * (labels + 1) + column[None, :], wanted, 0.0)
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
    """What `prepare` leaves for `forward`."""

    scratch: Tensor
    relay_start: int
    """The relay is the end of the scratch."""
    strips: int
    warps: int


def prepare(
    targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, state: Tensor, config: CtcConfig,
    alarm: Tensor | None,
) -> Workspace:  # fmt: skip
    """Read the targets, padded or concatenated, into the state. A bad utterance gets a NaN scale and sets `alarm`."""
    batch, max_frames, vocabulary, max_labels, capacity, blank, _, _, reduction, _, needs_grad = config
    (strips, warps), chunks, directions = (
        recursion_shape(max_labels + 1),
        max_frames // CHUNK_FRAMES + 1,
        1 + needs_grad,
    )
    relay_start = 3 * batch + directions * chunks * CHUNK_FRAMES * capacity
    relay_words = (1 + strips * directions * batch * (chunks + 1)) * PARCEL_WORDS if strips > 1 else 0
    scratch, shape = state.new_empty(relay_start + relay_words), targets.shape
    columns_kernel(
        batch * (max_labels // RANKED + 1), 4, targets, input_lengths, target_lengths, state, scratch,
        batch, max_frames, capacity, relay_start, relay_words, shape[-1], max_labels, vocabulary, blank,
        int(reduction == "mean"), int(needs_grad), alarm_address(alarm), len(shape) == 1, RANKED,
    )  # fmt: skip
    return Workspace(scratch, relay_start, strips, warps)


def forward(scores: Tensor, state: Tensor, workspace: Workspace, config: CtcConfig) -> Tensor:
    """Fill a prepared state, and return the reduced loss."""
    batch, max_frames, vocabulary, _, capacity, _, from_logits, _, reduction, zero_infinity, needs_grad = config
    scratch, relay_start, strips, warps = workspace
    scores, sizes = _readable(scores, config), (batch, max_frames, capacity)
    rows, block, picks, row_warps = row_tile(vocabulary if from_logits else 0)
    logprobs_kernel(
        batch * ceil_div((max_frames // CHUNK_FRAMES + 1) * CHUNK_FRAMES, rows), row_warps, scores, state, scratch,
        *config.batch_major(scores.stride()), *sizes, vocabulary,
        from_logits, row_alignment(vocabulary, scores) if from_logits else 0, rows, block, picks,
    )  # fmt: skip
    loss = state.new_empty(batch if reduction == "none" else ())
    recursion_kernel(
        strips * (1 + needs_grad) * batch, warps, state, scratch, loss, *sizes, relay_start,
        int(needs_grad), int(zero_infinity), int(reduction != "none"), warps * WARP, WARP, HALO, strips > 1,
    )  # fmt: skip
    if needs_grad:
        window = WINDOWS[capacity > 256 * batch]
        occupancy_kernel(batch * ceil_div(max_frames, CHUNK_FRAMES), window // 32, state, scratch, *sizes, window)
    return loss if batch else loss.zero_()


def gradient(scores: Tensor, grad_output: Tensor, state: Tensor, config: CtcConfig) -> Tensor:
    """grad_output × scale × (softmax − occupancy), shaped like the scores. Only logits have the softmax."""
    batch, max_frames, vocabulary, _, capacity, _, softmax = config[:7]
    result, scores = gradient_like(scores), _readable(scores, config)
    rows, block, picks, warps = row_tile(vocabulary)
    gradient_kernel(
        batch * ceil_div(max_frames, rows), warps, scores, result, grad_output, state,
        *config.batch_major(scores.stride()), *config.batch_major(result.stride())[:2], sum(grad_output.stride()),
        batch, max_frames, capacity, vocabulary,
        softmax, row_alignment(vocabulary, scores, result) if softmax else row_alignment(vocabulary, result),
        rows, block, picks,
    )  # fmt: skip
    return result
