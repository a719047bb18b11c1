"""The transducers' stages that touch targets and logits: sizes, weights and gradient.

TABLE is a tuple of `steps.Step`s as plain tuples: (frames, labels, below_blank, duration).
"""

import triton
import triton.language as tl

from pathsum.kernels.common.gpu.launch import Kernel
from pathsum.kernels.common.gpu.rows import INF, LOG2_E, block_pointers, log2_softmax, normalisers, real
from pathsum.kernels.common.gpu.scaled import ZERO
from pathsum.kernels.common.gpu.targets import inspect_utterance
from pathsum.kernels.transducer.gpu_lattice import SKEW, place_of


@Kernel
def sizes_kernel(
    targets: tl.tensor, frame_counts: tl.tensor, label_counts: tl.tensor, sizes: tl.tensor, scales: tl.tensor,
    max_frames: tl.int32, max_labels: tl.int32, width: tl.int32, vocabulary: tl.int32,
    blank: tl.int32, big_blanks: tl.int32, share: tl.float64,
) -> None:  # fmt: skip
    """A program checks one utterance."""
    b = tl.program_id(0).to(tl.int64)
    frames, labels, _, bad = inspect_utterance(
        targets + b * width, tl.load(frame_counts + b), tl.load(label_counts + b),
        max_frames, max_labels, vocabulary, blank, big_blanks, 256,
    )  # fmt: skip
    tl.store(sizes + 2 * b, frames)
    tl.store(sizes + 2 * b + 1, labels)
    tl.store(scales + b, tl.where(bad, float("nan"), real(share, tl.float64)))


@triton.jit
def _own_nodes(
    listed: tl.tensor,
    count: tl.tensor,
    max_frames: tl.tensor,
    nodes: tl.tensor,
    ROWS: tl.constexpr,
    LISTED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The utterance, frame and position of this program's ROWS nodes, their rows, and the first of those.

    They are nodes of one frame, or those that `listed` names. A row that is no node gets a frame past the end.
    """
    if LISTED:
        first = tl.program_id(0) * ROWS
        slot = first + tl.arange(0, ROWS)
        node = tl.load(listed + slot, slot < count, -1)
        frame = tl.maximum(node, 0) // nodes
        t = tl.where(node < 0, max_frames, frame % max_frames)
        return (frame // max_frames).to(tl.int64), t, tl.maximum(node, 0) - frame * nodes, slot, first
    else:
        blocks = tl.cdiv(nodes, ROWS).to(tl.uint32)
        row = tl.program_id(0).to(tl.uint32) // blocks
        first = (tl.program_id(0).to(tl.uint32) - row * blocks).to(tl.int32) * ROWS
        u, t = first + tl.arange(0, ROWS), (row % max_frames.to(tl.uint32)).to(tl.int32)
        return (row // max_frames.to(tl.uint32)).to(tl.int64), t, u, u, first


@triton.jit
def _pick(pointers: tl.tensor, live: tl.tensor, peak: tl.tensor, log_total: tl.tensor) -> tl.tensor:
    return (tl.load(pointers, live, 0.0).to(peak.dtype) - peak) * LOG2_E - log_total


@Kernel
def weights_kernel(
    logits: tl.tensor, targets: tl.tensor, sizes: tl.tensor, scales: tl.tensor, norms: tl.tensor, arcs: tl.tensor,
    listed: tl.tensor, stride_b: tl.int64, stride_t: tl.int64, stride_u: tl.int64, stride_v: tl.int64,
    count: tl.int32,
    max_frames: tl.int32, nodes: tl.int32, area: tl.int64, width: tl.int32, vocabulary: tl.int32, blank: tl.int32,
    sigma: tl.float64, delay_penalty: tl.float64,
    TABLE: tl.constexpr, DURATIONS: tl.constexpr, SOFTMAX: tl.constexpr, LISTED: tl.constexpr,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns ROWS nodes: it reads their logits once and weighs their arcs in base 2.

    An arc that does not exist weighs ZERO. NaN goes no further than the utterance's scale.
    """
    REAL: tl.constexpr = norms.dtype.element_ty
    b, t, u, slot, first = _own_nodes(listed, count, max_frames, nodes, ROWS, LISTED)
    frames, labels = tl.load(sizes + 2 * b), tl.load(sizes + 2 * b + 1)
    has_work = first < count if LISTED else (t < frames) & (first <= labels)
    if has_work:
        live = (t < frames) & (u <= labels)
        token = tl.load(targets + b * width + u, live & (u < labels), 0)
        starts = logits + b * stride_b + t.to(tl.int64) * stride_t + slot.to(tl.int64) * stride_u
        peak, log_total = tl.zeros([ROWS], REAL), tl.zeros([ROWS], REAL)
        if SOFTMAX:
            peak, log_total = normalisers(starts, live, vocabulary, stride_v, REAL, BLOCK, ALIGN)
            row = (b * max_frames + t) * nodes + u
            tl.store(norms + 2 * row, peak, live)
            tl.store(norms + 2 * row + 1, log_total, live)
        sound = log_total < INF
        if DURATIONS > 0:
            lengths = starts + vocabulary.to(tl.int64) * stride_v
            WIDE: tl.constexpr = triton.next_power_of_2(DURATIONS)
            length_peak, length_total = normalisers(lengths, live, DURATIONS, stride_v, REAL, WIDE, 0)
            sound &= length_total < INF
        log_total += real(sigma, REAL) * LOG2_E
        delay = real(delay_penalty, REAL) * (frames - 1 - 2 * t).to(REAL) * (LOG2_E / 2)
        by_label = _pick(starts + token.to(tl.int64) * stride_v, live & (u < labels), peak, log_total) + delay
        by_blank = _pick(starts + blank.to(tl.int64) * stride_v, live, peak, log_total)
        places = arcs + b * area * len(TABLE) + place_of(t, u, max_frames, len(TABLE))
        for k in tl.static_range(len(TABLE)):
            if TABLE[k][1] == 1:
                weight, exists = by_label, (u < labels) & (t + TABLE[k][0] < frames)
            else:
                weight, exists = by_blank, t + TABLE[k][0] < frames + (u == labels).to(tl.int32)
            if TABLE[k][2] > 0:
                weight = _pick(starts + (blank - TABLE[k][2]).to(tl.int64) * stride_v, live, peak, log_total)
            if DURATIONS > 0:
                weight += _pick(lengths + TABLE[k][3] * stride_v, live, length_peak, length_total)
            sound &= (weight < INF) | ~exists
            tl.store(places + k * SKEW, tl.where(exists & (weight > ZERO), weight, ZERO), live)
        tl.store(scales + b + u * 0, float("nan"), live & ~sound)


@Kernel
def gradient_kernel(
    logits: tl.tensor, gradient: tl.tensor, incoming: tl.tensor, targets: tl.tensor,
    sizes: tl.tensor, scales: tl.tensor, norms: tl.tensor, arcs: tl.tensor,
    listed: tl.tensor, stride_b: tl.int64, stride_t: tl.int64, stride_u: tl.int64, stride_v: tl.int64,
    out_b: tl.int64, out_t: tl.int64, out_u: tl.int64, out_v: tl.int64, incoming_b: tl.int64,
    count: tl.int32,
    max_frames: tl.int32, nodes: tl.int32, area: tl.int64, width: tl.int32, vocabulary: tl.int32, blank: tl.int32,
    fastemit: tl.float64, clamp: tl.float64, negligible: tl.float64,
    TABLE: tl.constexpr, DURATIONS: tl.constexpr, SOFTMAX: tl.constexpr, LISTED: tl.constexpr,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns ROWS nodes, and writes each element once, after its only read.

    So `gradient` may be the logits. A node of negligible occupancy is not read: its softmax counts as 0.
    """
    REAL: tl.constexpr = norms.dtype.element_ty
    b, t, u, slot, _ = _own_nodes(listed, count, max_frames, nodes, ROWS, LISTED)
    scale, labels = tl.load(scales + b), tl.load(sizes + 2 * b + 1)
    live = (t < tl.where(scale == 0, 0, tl.load(sizes + 2 * b))) & (u <= labels)
    factor = tl.where(live, scale * tl.load(incoming + b * incoming_b), 0.0)[:, None]
    token = tl.load(targets + b * width + u, live & (u < labels), -1).to(tl.int32)
    places = arcs + b * area * len(TABLE) + place_of(t, u, max_frames, len(TABLE))
    occupancies: "tuple[tl.tensor, ...]" = ()
    in_label, in_blank, in_all = tl.zeros([ROWS], REAL), tl.zeros([ROWS], REAL), tl.zeros([ROWS], REAL)
    for k in tl.static_range(len(TABLE)):
        occupancies = occupancies + (tl.load(places + k * SKEW, live, 0.0),)
        in_all += occupancies[k]
        if TABLE[k][1] == 1:
            in_label += occupancies[k]
        elif TABLE[k][2] == 0:
            in_blank += occupancies[k]
    read = in_all > real(negligible, REAL)
    boost, bound = real(fastemit, REAL) * in_label, real(clamp, REAL)
    starts = logits + b * stride_b + t.to(tl.int64) * stride_t + slot.to(tl.int64) * stride_u
    outs = gradient + b * out_b + t.to(tl.int64) * out_t + slot.to(tl.int64) * out_u
    if SOFTMAX:
        row = (b * max_frames + t) * nodes + u
        peak, log_total = tl.load(norms + 2 * row, live, 0.0), tl.load(norms + 2 * row + 1, live, 0.0)
        in_label, in_blank = tl.where(read, in_label + boost, 0.0), tl.where(read, in_blank, 0.0)
    else:
        in_label += boost
    for start in range(0, vocabulary, BLOCK):
        column = (start + tl.arange(0, BLOCK))[None, :]
        value = tl.where(
            column == blank, -in_blank[:, None], tl.where(column == token[:, None], -in_label[:, None], 0.0)
        )
        for k in tl.static_range(len(TABLE)):
            if TABLE[k][2] > 0:
                value = tl.where(column == blank - TABLE[k][2], -tl.where(read, occupancies[k], 0.0)[:, None], value)
        if SOFTMAX:
            pointers, exists = block_pointers(starts, start, vocabulary, stride_v, BLOCK, ALIGN)
            x = tl.load(pointers, read[:, None] & exists, -INF)
            value += tl.exp2(log2_softmax(x, peak, log_total)) * (in_all + boost)[:, None]
        pointers, exists = block_pointers(outs, start, vocabulary, out_v, BLOCK, ALIGN)
        if BLOCK * ROWS < 1024:  # Threads may share elements of a small tile.
            tl.debug_barrier()
        tl.store(pointers, tl.minimum(tl.maximum(value, -bound), bound) * factor, (slot < count)[:, None] & exists)
    if DURATIONS > 0:
        WIDE: tl.constexpr = triton.next_power_of_2(DURATIONS)
        lengths = starts + vocabulary.to(tl.int64) * stride_v
        peak, log_total = normalisers(lengths, read, DURATIONS, stride_v, REAL, WIDE, 0)
        pointers, exists = block_pointers(lengths, 0, DURATIONS, stride_v, WIDE, 0)
        spent = (
            tl.exp2(log2_softmax(tl.load(pointers, read[:, None] & exists, -INF), peak, log_total)) * in_all[:, None]
        )
        for k in tl.static_range(len(TABLE)):
            spent -= tl.where(
                read[:, None] & (tl.arange(0, WIDE) == TABLE[k][3])[None, :], occupancies[k][:, None], 0.0
            )
        pointers, exists = block_pointers(outs + vocabulary.to(tl.int64) * out_v, 0, DURATIONS, out_v, WIDE, 0)
        tl.debug_barrier()
        tl.store(pointers, spent * factor, (slot < count)[:, None] & exists)
