"""CTC's stages that touch targets and the vocabulary axis: columns, weights and gradient."""

import triton
import triton.language as tl

from pathsum.kernels.common.gpu.launch import Kernel
from pathsum.kernels.common.gpu.rows import LOG2_E, block_pointers, log2_softmax, normalisers
from pathsum.kernels.common.gpu.scaled import ZERO
from pathsum.kernels.common.gpu.targets import inspect_utterance
from pathsum.kernels.ctc.gpu_places import counter_of, padded, record_of, scratch_of


@triton.jit
def _token_of(row: tl.tensor, column: tl.tensor, labels: tl.tensor, blank: tl.tensor) -> tl.tensor:
    return tl.load(row + column - 1, (column > 0) & (column <= labels), blank).to(tl.int32)


@Kernel
def columns_kernel(
    targets: tl.tensor, frame_counts: tl.tensor, label_counts: tl.tensor, state: tl.tensor,
    batch: tl.int32, pitch: tl.int64, max_frames: tl.int32, columns: tl.int32, vocabulary: tl.int32, blank: tl.int32,
    mean: tl.int32, keep: tl.int32, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns BLOCK columns of one utterance: it checks them and ranks them by token.

    Ranking by counting needs no exchange between programs, and less work than the lattice.
    """
    b = (tl.program_id(0) % batch).to(tl.int64)
    first = tl.program_id(0) // batch * BLOCK
    sizes, tokens, order = record_of(state, b, batch, pitch, max_frames, columns)[:3]
    row = targets + b * (columns - 1)
    frames, labels, _, bad = inspect_utterance(
        row, tl.load(frame_counts + b), tl.load(label_counts + b), max_frames, columns - 1, vocabulary, blank, 0, 256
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
    if (keep != 0) & (first <= labels):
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
def weights_kernel(
    scores: tl.tensor, state: tl.tensor, scratch: tl.tensor, stride_b: tl.int64, stride_t: tl.int64, stride_v: tl.int64,
    batch: tl.int32, pitch: tl.int64, max_frames: tl.int32, columns: tl.int32, room: tl.int64, vocabulary: tl.int32,
    FROM_LOGITS: tl.constexpr, ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PICKS: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns ROWS frames of one utterance, and writes each column's weight in base 2.

    Logits are read once for their normalisers; the picks that follow find the row in cache.
    """
    REAL: tl.constexpr = state.dtype.element_ty
    b, first_frame, t = _own_frames(padded(max_frames), ROWS)
    sizes, tokens, _, norms = record_of(state, b, batch, pitch, max_frames, columns)[:4]
    weights = scratch_of(scratch, b, room, max_frames, columns)[1]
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
    scores: tl.tensor, gradient: tl.tensor, incoming: tl.tensor, state: tl.tensor,
    stride_b: tl.int64, stride_t: tl.int64, stride_v: tl.int64, out_b: tl.int64, out_t: tl.int64, incoming_b: tl.int64,
    batch: tl.int32, pitch: tl.int64, max_frames: tl.int32, columns: tl.int32, vocabulary: tl.int32,
    SOFTMAX: tl.constexpr, ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PICKS: tl.constexpr,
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
    factor = tl.where(live, scale * tl.load(incoming + b * incoming_b), 0.0)[:, None]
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
        places, exists = block_pointers(outs, first, vocabulary, 1, BLOCK, ALIGN)
        tl.store(places, dense * factor, (t < max_frames)[:, None] & exists)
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
