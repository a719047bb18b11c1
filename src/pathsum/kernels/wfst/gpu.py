"""WFST search: one launch takes the streams through all their frames, a stream to a program."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from pathsum.kernels.common.gpu.launch import Kernel, ceil_div, processors
from pathsum.kernels.common.gpu.rows import INF
from pathsum.kernels.common.gpu.turns import announce
from pathsum.kernels.wfst import gpu_frame, layout
from pathsum.kernels.wfst import gpu_layout as at
from pathsum.kernels.wfst.gpu_frame import make_candidates, place_tokens, prune, write_tokens
from pathsum.kernels.wfst.gpu_history import traceback_kernel
from pathsum.kernels.wfst.gpu_layout import as_float, load_double, load_int, row_of, store_double
from pathsum.kernels.wfst.gpu_links import add_links, prune_kernel
from pathsum.kernels.wfst.layout import GraphTensors

MAX_BATCH = 1024
HISTORY_SOFT_LIMIT = 1 << 20
"""The rows that a history grows to before it is collected rather than enlarged."""
MAX_SCRATCH_BYTES = 8 << 30
"""For all programs together: the wider the search, the fewer run at once."""
TRACEBACK_LANES = 1024
ROUND_FRAMES, MAX_ROUNDS = 24, 16
"""Streams that outnumber the programs go by turns, so that all end at about the same time."""

READY, NO_TOKENS, NAN_SCORE = map(tl.constexpr, (layout.READY, layout.NO_TOKENS, layout.NAN_SCORE))
SCRATCH_FULL, HISTORY_FULL = tl.constexpr(layout.SCRATCH_FULL), tl.constexpr(layout.HISTORY_FULL)
LINKS_FULL = tl.constexpr(layout.LINKS_FULL)


@triton.jit
def _load_tokens(
    work: tl.tensor, capacity: tl.tensor, saved: tl.tensor, tokens: tl.tensor, arc_offsets: tl.tensor, entry: tl.tensor,
    LANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns how many arcs they have. A stream that has none yet gets one, in the state `entry`."""
    total = 0
    for first_token in range(0, tl.maximum(tokens, 1), LANES):
        i = first_token + tl.arange(0, LANES)
        live = i < tl.maximum(tokens, 1)
        state = tl.where(live, tl.load(row_of(saved, i), i < tokens, entry), -1)
        cost, node = tl.load(row_of(saved, i) + 1, i < tokens, 0), tl.load(row_of(saved, i) + 2, i < tokens, -1)
        first = tl.load(arc_offsets + 2 * state, state >= 0, 0)
        degree = tl.load(arc_offsets + 2 * state + 1, state >= 0, 0) - first
        place_tokens(work, capacity, 0, i, total + tl.cumsum(degree) - degree, first, state, as_float(cost), node, live)
        total += tl.sum(degree)
    tl.debug_barrier()
    return total


@triton.jit
def _save_tokens(
    work: tl.tensor, capacity: tl.tensor, side: tl.tensor, saved: tl.tensor, tokens: tl.tensor, LANES: tl.constexpr
) -> None:
    for first_token in range(0, tokens, LANES):
        i = first_token + tl.arange(0, LANES)
        tl.store(row_of(saved, i), tl.load(work + capacity * at.TOKEN_STATES + i, i < tokens), i < tokens)
        tl.store(row_of(saved, i) + 1, tl.load(work + capacity * at.TOKEN_COSTS + i, i < tokens), i < tokens)
        tl.store(row_of(saved, i) + 2, tl.load(work + capacity * (side + at.TOKEN_NODES) + i, i < tokens), i < tokens)
    tl.debug_barrier()


@triton.jit
def _advance(
    stream: tl.tensor, work: tl.tensor, capacity: tl.tensor, arc_offsets: tl.tensor, arcs: tl.tensor,
    columns: tl.tensor, scores: tl.tensor, frame_stride: tl.tensor, entry: tl.tensor, max_frames: tl.tensor,
    LANES: tl.constexpr,
) -> None:  # fmt: skip
    link_capacity = load_int(stream, at.LINK_CAPACITY)
    links = load_int(stream, at.NUM_LINKS)
    skipped_score = load_double(stream, at.SKIPPED_SCORE)
    beam = load_double(stream, at.BEAM).to(tl.float32)
    adaptive_beam = load_double(stream, at.ADAPTIVE_BEAM).to(tl.float32)
    max_active, min_active = load_int(stream, at.MAX_ACTIVE), load_int(stream, at.MIN_ACTIVE)
    frame, first, end = load_int(stream, at.FRAME), load_int(stream, at.FIRST_FRAME), load_int(stream, at.END_FRAME)
    nodes = load_int(stream, at.NUM_NODES)
    tokens = load_int(stream, at.NUM_TOKENS)
    history_capacity = load_int(stream, at.HISTORY_CAPACITY)
    blank = load_int(stream, at.BLANK)
    was_blank = load_int(stream, at.WAS_BLANK) != 0
    skipped = load_int(stream, at.SKIPPED_FRAMES)
    kept, total_arcs = tl.load(stream + at.TOTAL_TOKENS), tl.load(stream + at.TOTAL_ARCS)
    peak_tokens, peak_candidates = load_int(stream, at.PEAK_TOKENS), load_int(stream, at.PEAK_CANDIDATES)
    history = at.load_pointer(stream, at.HISTORY)
    offset = load_double(stream, at.COST_OFFSET)
    status = load_int(stream, at.STATUS)
    side, end = 0, frame + tl.minimum(end - frame, max_frames)
    total = _load_tokens(work, capacity, row_of(history, nodes), tokens, arc_offsets, entry, LANES)
    while (frame < end) & (status == READY):
        row = scores + tl.maximum(frame - first, 0) * frame_stride
        on_blank = tl.load(row + blank, (blank >= 0) & (frame >= 0), -INF)
        is_blank = (on_blank.to(tl.float64) > load_double(stream, at.BLANK_THRESHOLD)) & (on_blank < INF)
        if is_blank & was_blank:
            offset -= (load_double(stream, at.ACOUSTIC_SCALE).to(tl.float32) * on_blank).to(tl.float64)
            skipped_score += on_blank.to(tl.float64)
            frame, skipped = frame + 1, skipped + 1
        else:
            only_column, entries = tl.where(is_blank, blank, -1), tl.maximum(tokens, 1)
            emitting, candidates, best, cutoff = make_candidates(
                work, capacity, arc_offsets, arcs, columns, row, stream, only_column, adaptive_beam, entries, total,
                LANES,
            )  # fmt: skip
            peak_candidates = tl.maximum(peak_candidates, tl.where(best == -INF, 0, candidates))
            status = tl.where(candidates > capacity, SCRATCH_FULL, status)
            status = tl.where(best == -INF, NAN_SCORE, tl.where(best == INF, NO_TOKENS, status))
            if status == READY:
                winners, threshold, next_beam = prune(
                    work, capacity, candidates, best, cutoff, beam, max_active, min_active, LANES
                )
                status = tl.where(
                    (link_capacity > 0) & (candidates + winners > link_capacity - links), LINKS_FULL, status
                )
                status = tl.where(winners > (history_capacity - nodes) >> 1, HISTORY_FULL, status)
                if status == READY:
                    nodes, tokens, survivors, total = write_tokens(
                        work, capacity, side, history, arc_offsets, arcs, frame, nodes, emitting, candidates, threshold,
                        best, LANES,
                    )  # fmt: skip
                    if link_capacity > 0:
                        links = add_links(work, capacity, stream, frame, links, emitting, candidates, cutoff, LANES)
                    kept = kept + survivors
                    total_arcs = total_arcs + total
                    peak_tokens = tl.maximum(peak_tokens, survivors)
                    offset, adaptive_beam, was_blank = offset + best.to(tl.float64), next_beam, is_blank
                    frame, side = frame + 1, 1 - side
    _save_tokens(work, capacity, side, row_of(history, nodes), tokens, LANES)
    store_double(stream, at.COST_OFFSET, offset)
    store_double(stream, at.ADAPTIVE_BEAM, adaptive_beam)
    store_double(stream, at.SKIPPED_SCORE, skipped_score)
    tl.store(stream + at.NUM_LINKS, links)
    tl.store(stream + at.STATUS, status)
    tl.store(stream + at.FRAME, frame)
    tl.store(stream + at.WAS_BLANK, was_blank.to(tl.int64))
    tl.store(stream + at.NUM_NODES, nodes)
    tl.store(stream + at.NUM_TOKENS, tokens)
    tl.store(stream + at.TOTAL_TOKENS, kept)
    tl.store(stream + at.TOTAL_ARCS, total_arcs)
    tl.store(stream + at.PEAK_TOKENS, peak_tokens)
    tl.store(stream + at.PEAK_CANDIDATES, peak_candidates)
    tl.store(stream + at.SKIPPED_FRAMES, skipped)


# A fused multiply-add would round otherwise than the CPU does.
@functools.partial(Kernel, enable_fp_fusion=False)
def advance_kernel(
    streams: tl.tensor, scratch: tl.tensor, turns: tl.tensor,
    arc_offsets: tl.tensor, arcs: tl.tensor, columns: tl.tensor, scores: tl.tensor,
    batch_stride: tl.int64, frame_stride: tl.int64, count: tl.int32, capacity: tl.int32, entry: tl.int32,
    rounds: tl.int32, round_frames: tl.int32, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns one scratch, and takes the next turn whenever it is free. Each stream has one turn a round.

    `turns` counts those that each stream has had, and then all that were taken. A turn may have to wait for the
    stream's last, which a running program holds. The last round has no limit of frames.

    The hash table is sized anew for each frame, so a narrow search touches a few kilobytes of it.
    """
    work = scratch + tl.program_id(0).to(tl.int64) * (capacity * at.COLUMNS + LANES)
    turn = tl.atomic_add(turns + count, 1, sem="relaxed")
    while turn < rounds * count:
        index, earlier, had = turn % count, turn // count, 0
        while had < earlier:
            had = tl.atomic_add(turns + index, 0, sem="acquire")
        tl.debug_barrier()
        stream = streams + index.to(tl.int64) * at.RECORD
        if (load_int(stream, at.STATUS) == READY) & (load_int(stream, at.FRAME) < load_int(stream, at.END_FRAME)):
            rows = scores + tl.load(stream + at.BATCH_INDEX) * batch_stride
            max_frames = tl.where(earlier + 1 < rounds, round_frames, 2**31 - 1)
            _advance(stream, work, capacity, arc_offsets, arcs, columns, rows, frame_stride, entry, max_frames, LANES)
        announce(turns + index)
        turn = tl.atomic_add(turns + count, 1, sem="relaxed")


def _shape(arcs_per_frame: float) -> tuple[int, int, int]:
    """The lanes and warps of a program, and how many programs a processor gets.

    On AMD a thread gets one lane at most: before 3.7, Triton cannot compile a compare-and-swap of more there.
    """
    return (256, 8, 2) if arcs_per_frame < 4000 else (1024 if torch.version.hip else 2048, 32, 1)


def buffer(like: Tensor, *shape: int) -> Tensor:
    """For a history or for links."""
    return like.new_empty(shape)


def advance(streams: Tensor, tables: GraphTensors, scores: Tensor, capacity: int, arcs_per_frame: float) -> None:
    """Take each stream to its `end_frame`, or until a buffer is full. `capacity`, a power of two, is in candidates."""
    count = len(streams)
    capacity = max(capacity, 1 << gpu_frame.MIN_TABLE_BITS.value - 2)
    lanes, warps, sharing = _shape(arcs_per_frame)
    size = capacity * at.COLUMNS.value + lanes
    programs = max(min(count, processors(streams.device) * sharing, MAX_SCRATCH_BYTES // (4 * size)), 1)
    scratch, scores = tables.arcs.new_empty(programs * size), scores if scores.stride(2) == 1 else scores.contiguous()
    rounds = min(ceil_div(scores.shape[1] + 1, ROUND_FRAMES), MAX_ROUNDS) if count > programs else 1
    advance_kernel(
        programs, warps, streams, scratch, scratch.new_zeros(count + 1), tables.arc_offsets, tables.arcs,
        tables.columns, scores, *scores.stride()[:2], count, capacity, len(tables.finals), rounds, ROUND_FRAMES, lanes,
    )  # fmt: skip


def traceback(streams: Tensor, tables: GraphTensors, paths: Tensor) -> None:
    """Write each stream's best path as rows of label, word and frame, if it fits.

    Unless the stream has finished, the steps that all its tokens share then leave its history, with every dead node.
    """
    traceback_kernel(len(streams), 8, streams, tables.arcs, tables.finals, paths, TRACEBACK_LANES)


def prune_links(streams: Tensor, tables: GraphTensors, capacity: int, arcs_per_frame: float) -> None:
    """Drop the links that are on no path within the lattice beam of a token, or of a finished stream's best path."""
    lanes, warps, _ = _shape(arcs_per_frame)
    programs = max(min(len(streams), 4 * processors(streams.device), MAX_SCRATCH_BYTES // (16 * capacity)), 1)
    extras = streams.new_empty(programs * 2 * capacity)
    prune_kernel(programs, warps, streams, extras, tables.finals, len(streams), capacity, lanes)
