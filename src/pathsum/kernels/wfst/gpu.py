"""WFST search: one launch takes the streams through all their frames, a stream to a program."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from pathsum.kernels.common.gpu.launch import Kernel, ceil_div
from pathsum.kernels.common.gpu.rows import INF
from pathsum.kernels.wfst import gpu_candidates, layout
from pathsum.kernels.wfst import gpu_places as at
from pathsum.kernels.wfst.gpu_candidates import make_candidates
from pathsum.kernels.wfst.gpu_history import settle_kernel
from pathsum.kernels.wfst.gpu_links import add_links, prune_kernel
from pathsum.kernels.wfst.gpu_places import as_float, double, put_double, row_of, whole
from pathsum.kernels.wfst.gpu_pruning import keep, place_tokens, prune
from pathsum.kernels.wfst.layout import Tables

STREAMS_A_TURN = 1024
USUAL_HISTORY = 1 << 20
"""The rows that a history grows to before it is collected rather than enlarged."""
MAX_SCRATCH_BYTES = 8 << 30
"""For all programs together: the wider the search, the fewer run at once."""
SETTLING_LANES = 1024
ROUND_FRAMES, MAX_ROUNDS = 24, 16
"""Streams that outnumber the programs go by turns, so that all end at about the same time."""

READY, NO_TOKENS, NOT_A_NUMBER = map(tl.constexpr, (layout.READY, layout.NO_TOKENS, layout.NOT_A_NUMBER))
SCRATCH_FULL, HISTORY_FULL = tl.constexpr(layout.SCRATCH_FULL), tl.constexpr(layout.HISTORY_FULL)
LINKS_FULL = tl.constexpr(layout.LINKS_FULL)


@triton.jit
def _load_tokens(
    work: tl.tensor, room: tl.tensor, saved: tl.tensor, tokens: tl.tensor, bounds: tl.tensor, entry: tl.tensor,
    LANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns how many arcs they have. A stream that has none yet gets one, in the state `entry`."""
    total = 0
    for first_token in range(0, tl.maximum(tokens, 1), LANES):
        i = first_token + tl.arange(0, LANES)
        live = i < tl.maximum(tokens, 1)
        state = tl.where(live, tl.load(row_of(saved, i), i < tokens, entry), -1)
        cost, node = tl.load(row_of(saved, i) + 1, i < tokens, 0), tl.load(row_of(saved, i) + 2, i < tokens, -1)
        first = tl.load(bounds + 2 * state, state >= 0, 0)
        degree = tl.load(bounds + 2 * state + 1, state >= 0, 0) - first
        place_tokens(work, room, 0, i, total + tl.cumsum(degree) - degree, first, state, as_float(cost), node, live)
        total += tl.sum(degree)
    tl.debug_barrier()
    return total


@triton.jit
def _save_tokens(
    work: tl.tensor, room: tl.tensor, side: tl.tensor, saved: tl.tensor, tokens: tl.tensor, LANES: tl.constexpr
) -> None:
    for first_token in range(0, tokens, LANES):
        i = first_token + tl.arange(0, LANES)
        tl.store(row_of(saved, i), tl.load(work + room * at.TOKEN_STATES + i, i < tokens), i < tokens)
        tl.store(row_of(saved, i) + 1, tl.load(work + room * at.TOKEN_COSTS + i, i < tokens), i < tokens)
        tl.store(row_of(saved, i) + 2, tl.load(work + room * (side + at.TOKEN_NODES) + i, i < tokens), i < tokens)
    tl.debug_barrier()


@triton.jit
def _advance(
    stream: tl.tensor, work: tl.tensor, room: tl.tensor, bounds: tl.tensor, arcs: tl.tensor, columns: tl.tensor,
    scores: tl.tensor, frame_stride: tl.tensor, entry: tl.tensor, most_frames: tl.tensor, LANES: tl.constexpr,
) -> None:  # fmt: skip
    link_room = whole(stream, at.LINK_ROOM)
    links = whole(stream, at.LINK_COUNT)
    skipped_score = double(stream, at.SKIPPED_SCORE)
    beam, width = double(stream, at.BEAM).to(tl.float32), double(stream, at.WIDTH).to(tl.float32)
    max_active, min_active = whole(stream, at.MAX_ACTIVE), whole(stream, at.MIN_ACTIVE)
    frame, first, end = whole(stream, at.FRAME), whole(stream, at.FIRST), whole(stream, at.END)
    nodes, tokens, history_room = whole(stream, at.NODES), whole(stream, at.TOKENS), whole(stream, at.ROOM)
    blank, was_sure, skipped = whole(stream, at.BLANK), whole(stream, at.WAS_SURE) != 0, whole(stream, at.SKIPPED)
    kept, followed = tl.load(stream + at.KEPT), tl.load(stream + at.FOLLOWED)
    most_kept, most_made = whole(stream, at.MAX_KEPT), whole(stream, at.MAX_MADE)
    history = at.address(stream, at.HISTORY)
    offset = double(stream, at.OFFSET)
    status = whole(stream, at.STATUS)
    side, end = 0, frame + tl.minimum(end - frame, most_frames)
    total = _load_tokens(work, room, row_of(history, nodes), tokens, bounds, entry, LANES)
    while (frame < end) & (status == READY):
        row = scores + tl.maximum(frame - first, 0) * frame_stride
        on_blank = tl.load(row + blank, (blank >= 0) & (frame >= 0), -INF)
        is_sure = (on_blank.to(tl.float64) > double(stream, at.SURE_ABOVE)) & (on_blank < INF)
        if is_sure & was_sure:
            offset -= (double(stream, at.SCALE).to(tl.float32) * on_blank).to(tl.float64)
            skipped_score += on_blank.to(tl.float64)
            frame, skipped = frame + 1, skipped + 1
        else:
            only, entries = tl.where(is_sure, blank, -1), tl.maximum(tokens, 1)
            read, made, best, limit = make_candidates(
                work, room, bounds, arcs, columns, row, stream, only, width, entries, total, LANES
            )
            most_made = tl.maximum(most_made, tl.where(best == -INF, 0, made))
            status = tl.where(made > room, SCRATCH_FULL, status)
            status = tl.where(best == -INF, NOT_A_NUMBER, tl.where(best == INF, NO_TOKENS, status))
            if status == READY:
                winners, threshold, next_width = prune(
                    work, room, made, best, limit, beam, max_active, min_active, LANES
                )
                status = tl.where((link_room > 0) & (made + winners > link_room - links), LINKS_FULL, status)
                status = tl.where(winners > (history_room - nodes) >> 1, HISTORY_FULL, status)
                if status == READY:
                    nodes, tokens, survivors, total = keep(
                        work, room, side, history, bounds, arcs, frame, nodes, read, made, threshold, best, LANES
                    )
                    if link_room > 0:
                        links = add_links(work, room, stream, frame, links, read, made, limit, LANES)
                    kept, followed, most_kept = kept + survivors, followed + total, tl.maximum(most_kept, survivors)
                    offset, width, was_sure = offset + best.to(tl.float64), next_width, is_sure
                    frame, side = frame + 1, 1 - side
    _save_tokens(work, room, side, row_of(history, nodes), tokens, LANES)
    put_double(stream, at.OFFSET, offset)
    put_double(stream, at.WIDTH, width)
    put_double(stream, at.SKIPPED_SCORE, skipped_score)
    tl.store(stream + at.LINK_COUNT, links)
    tl.store(stream + at.STATUS, status)
    tl.store(stream + at.FRAME, frame)
    tl.store(stream + at.WAS_SURE, was_sure.to(tl.int64))
    tl.store(stream + at.NODES, nodes)
    tl.store(stream + at.TOKENS, tokens)
    tl.store(stream + at.KEPT, kept)
    tl.store(stream + at.FOLLOWED, followed)
    tl.store(stream + at.MAX_KEPT, most_kept)
    tl.store(stream + at.MAX_MADE, most_made)
    tl.store(stream + at.SKIPPED, skipped)


# A fused multiply-add would round otherwise than the CPU does.
@functools.partial(Kernel, enable_fp_fusion=False)
def advance_kernel(
    streams: tl.tensor, scratch: tl.tensor, turns: tl.tensor,
    bounds: tl.tensor, arcs: tl.tensor, columns: tl.tensor, scores: tl.tensor,
    batch_stride: tl.int64, frame_stride: tl.int64, count: tl.int32, room: tl.int32, entry: tl.int32,
    rounds: tl.int32, round_frames: tl.int32, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns one scratch, and takes the next turn whenever it is free. Each stream has one turn a round.

    `turns` counts those that each stream has had, and then all that were taken. A turn may have to wait for the
    stream's last, which a running program holds. The last round has no limit of frames.

    The hash table is sized anew for each frame, so a narrow search touches a few kilobytes of it.
    """
    work = scratch + tl.program_id(0).to(tl.int64) * (room * at.COLUMNS + LANES)
    turn = tl.atomic_add(turns + count, 1, sem="relaxed")
    while turn < rounds * count:
        index, earlier, had = turn % count, turn // count, 0
        while had < earlier:
            had = tl.atomic_add(turns + index, 0, sem="acquire")
        tl.debug_barrier()
        stream = streams + index.to(tl.int64) * at.RECORD
        if (whole(stream, at.STATUS) == READY) & (whole(stream, at.FRAME) < whole(stream, at.END)):
            rows = scores + tl.load(stream + at.ROW) * batch_stride
            most_frames = tl.where(earlier + 1 < rounds, round_frames, 2**31 - 1)
            _advance(stream, work, room, bounds, arcs, columns, rows, frame_stride, entry, most_frames, LANES)
        tl.debug_barrier()
        tl.atomic_add(turns + index, 1, sem="release")
        turn = tl.atomic_add(turns + count, 1, sem="relaxed")


@functools.cache
def _processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def _shape(arcs_a_frame: float) -> tuple[int, int, int]:
    """The lanes and warps of a program, and how many programs a processor gets.

    On AMD a thread gets one lane at most: before 3.7, Triton cannot compile a compare-and-swap of more there.
    """
    return (256, 8, 2) if arcs_a_frame < 4000 else (1024 if torch.version.hip else 2048, 32, 1)


def buffer(like: Tensor, *shape: int) -> Tensor:
    """For a history or for links."""
    return like.new_empty(shape)


def advance(streams: Tensor, tables: Tables, scores: Tensor, room: int, arcs_a_frame: float) -> None:
    """Take each stream to its frame `end`, or until a buffer is full. `room`, a power of two, is in candidates."""
    count, processors = len(streams), _processors(streams.device)
    room = max(room, 1 << gpu_candidates.LEAST_BITS.value - 2)
    lanes, warps, sharing = _shape(arcs_a_frame)
    size = room * at.COLUMNS.value + lanes
    programs = max(min(count, processors * sharing, MAX_SCRATCH_BYTES // (4 * size)), 1)
    scratch, scores = tables.arcs.new_empty(programs * size), scores if scores.stride(2) == 1 else scores.contiguous()
    rounds = min(ceil_div(scores.shape[1] + 1, ROUND_FRAMES), MAX_ROUNDS) if count > programs else 1
    advance_kernel(
        programs, warps, streams, scratch, scratch.new_zeros(count + 1), tables.bounds, tables.arcs, tables.columns,
        scores, *scores.stride()[:2], count, room, len(tables.finals), rounds, ROUND_FRAMES, lanes,
    )  # fmt: skip


def settle(streams: Tensor, tables: Tables, paths: Tensor) -> None:
    """Write each stream's best path as rows of label, word and frame, if it fits.

    Unless the stream has finished, the steps that all its tokens share then leave its history, with every dead node.
    """
    settle_kernel(len(streams), 8, streams, tables.arcs, tables.finals, paths, SETTLING_LANES)


def prune_links(streams: Tensor, tables: Tables, room: int, arcs_a_frame: float) -> None:
    """Drop the links that are on no path within the lattice beam of a token, or of a finished stream's best path."""
    lanes, warps, _ = _shape(arcs_a_frame)
    programs = max(min(len(streams), 4 * _processors(streams.device), MAX_SCRATCH_BYTES // (16 * room)), 1)
    extras = streams.new_empty(programs * 2 * room)
    prune_kernel(programs, warps, streams, extras, tables.finals, len(streams), room, lanes)
