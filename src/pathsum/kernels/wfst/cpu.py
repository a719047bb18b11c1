"""WFST search: a thread takes a stream through all its frames."""

from typing import Any

import numpy as np
from torch import Tensor

from pathsum.kernels.common.cpu.launch import Array, array, kernel, parallel_for, step, use_huge_pages
from pathsum.kernels.common.cpu.memory import rows_at
from pathsum.kernels.packing.cpu import rows_of
from pathsum.kernels.wfst import cpu_frame as frames
from pathsum.kernels.wfst.cpu_frame import INF, Scratch
from pathsum.kernels.wfst.cpu_history import settle_streams
from pathsum.kernels.wfst.cpu_links import add_links, prune_streams
from pathsum.kernels.wfst.layout import (
    BINS,
    HISTORY_FULL,
    LINKS_FULL,
    NO_TOKENS,
    NOT_A_NUMBER,
    READY,
    SCRATCH_FULL,
    STREAM,
    Tables,
)

STREAMS_A_TURN = 256
USUAL_HISTORY = 1 << 18
"""The rows that a history grows to before it is collected rather than enlarged."""


@step
def _make_candidates(
    work: Any, stream: Any, bounds: Array, arcs: Array, columns: Array, scores: Array, tokens: int, only: int
) -> tuple[int, int, Any]:
    """Returns how many candidates read a score, how many there are in all, and the best cost."""
    if stream.frame < 0:
        read, best = frames.enter(work, arcs)
    else:
        read, best = frames.read_scores(work, stream, tokens, arcs, columns, scores, only)
    limit = min(best + np.float32(stream.width), np.finfo(np.float32).max)
    begin, made, bits = 0, read, 0
    while begin < made < len(work.costs):
        unmerged = begin
        if 2 * made > 1 << bits:
            bits, unmerged = 8, 0
            while 3 * made > 1 << bits:
                bits += 1
            for slot in range(1 << bits):
                work.table[frames.u(slot)] = -1
        frames.merge(work, bounds, unmerged, made, limit, bits)
        begin, (made, best) = made, frames.follow_epsilons(work, stream, bounds, arcs, begin, made, limit, best)
    return read, made, best


@step
def _advance(
    work: Any, stream: Any, bounds: Array, arcs: Array, columns: Array, scores: Array, frame_stride: int
) -> None:
    history, tokens, side = rows_at(stream.history, stream.room, 4), stream.tokens, 0
    work.token_nodes[0, 0] = -1
    for token in range(tokens):
        saved = history[stream.nodes + token]
        frames.place_token(work, bounds, token, saved[0], frames.as_float(saved[1]))
        work.token_nodes[0, token] = saved[2]
    while stream.frame < stream.end:
        row = scores[max(stream.frame - stream.first, 0) * frame_stride :]
        is_sure = stream.blank >= 0 and stream.frame >= 0 and stream.sure_above < row[stream.blank] < INF
        if is_sure and stream.was_sure:
            stream.offset -= np.float32(stream.scale) * row[stream.blank]
            stream.skipped_score += row[stream.blank]
            stream.frame, stream.skipped = stream.frame + 1, stream.skipped + 1
            continue
        only = stream.blank if is_sure else -1
        read, made, best = _make_candidates(work, stream, bounds, arcs, columns, row, tokens, only)
        stream.most_made = max(stream.most_made, made)
        if made >= len(work.costs) or not -INF < best < INF:
            stream.status = NOT_A_NUMBER if best == -INF else NO_TOKENS if best == INF else SCRATCH_FULL
            break
        winners, threshold, width = frames.prune(work, stream, made, best)
        if stream.nodes + 2 * winners > stream.room:
            stream.status = HISTORY_FULL
            break
        if 0 < stream.link_room < stream.link_count + made + winners:
            stream.status = LINKS_FULL
            break
        tokens = frames.keep(work, stream, history, bounds, arcs, read, made, threshold, best, side)
        if stream.link_room:
            add_links(work, stream, read, made)
        stream.offset, stream.width, stream.was_sure = stream.offset + best, width, is_sure
        stream.frame, side = stream.frame + 1, 1 - side
    stream.tokens = tokens
    for token in range(tokens):
        saved = history[stream.nodes + token]
        saved[0], saved[1] = work.token_states[token], frames.as_bits(work.token_costs[token])
        saved[2] = work.token_nodes[side, token]


@kernel
def _advance_streams(
    begin: int, end: int, streams: Array, bounds: Array, arcs: Array, columns: Array,
    scores: Array, batch_stride: int, frame_stride: int, work: Any,
) -> None:  # fmt: skip
    for b in range(begin, end):
        stream = streams[b]
        if stream.status == READY and stream.frame < stream.end:
            _advance(work, stream, bounds, arcs, columns, scores[stream.row * batch_stride :], frame_stride)


def _scratch(room: int) -> Scratch:
    """Each buffer has a place to spare, where candidates that do not fit go."""
    whole = np.empty((11, room + 80), np.int32)[:, : room + 1]
    real = whole.view(np.float32)
    nodes, table, bins = np.empty((2, room), np.int32), np.empty(max(4 * room, 256), np.int32), np.empty(BINS, np.int32)
    return Scratch._make((*real[:2], *whole[2:7], real[7], *whole[8:], nodes, table, bins))


def _records(streams: Tensor) -> Array:
    return array(streams).view(STREAM).reshape(-1)


def buffer(like: Tensor, *shape: int) -> Tensor:
    """For a history or for links."""
    return use_huge_pages(like.new_empty(shape))


def advance(streams: Tensor, tables: Tables, scores: Tensor, room: int, arcs_a_frame: float) -> None:
    """Take each stream to its frame `end`, or until a buffer is full. `room`, a power of two, is in candidates."""
    records, (bounds, arcs, _, columns) = _records(streams), map(array, tables)
    flat, strides = rows_of(scores)

    def some(begin: int, end: int) -> None:
        _advance_streams(begin, end, records, bounds, arcs, columns, flat, *strides, _scratch(room))

    parallel_for(some, len(records), int(10 * max(arcs_a_frame, 100) * (records["end"] - records["frame"]).sum()))


def settle(streams: Tensor, tables: Tables, paths: Tensor) -> None:
    """Write each stream's best path as rows of label, word and frame, if it fits.

    Unless the stream has finished, the steps that all its tokens share then leave its history, with every dead node.
    """
    records = _records(streams)
    work = int(4 * records["nodes"].sum())
    parallel_for(settle_streams, len(records), work, records, array(tables.arcs), array(tables.finals), array(paths))


def prune_links(streams: Tensor, tables: Tables, room: int, arcs_a_frame: float) -> None:
    """Drop the links that are on no path within the lattice beam of a token, or of a finished stream's best path."""
    records, finals = _records(streams), array(tables.finals)

    def some(begin: int, end: int) -> None:
        prune_streams(begin, end, records, finals, np.empty((2, room), np.float32), np.empty((2, room), np.int32))

    parallel_for(some, len(records), int(4 * records["link_count"].sum()))
