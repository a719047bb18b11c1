"""WFST search: a thread takes a stream through all its frames."""

from typing import Any

import numpy as np
from torch import Tensor

from pathsum.kernels.common.cpu.launch import Array, array, kernel, parallel_for, step, use_huge_pages
from pathsum.kernels.common.cpu.memory import rows_at
from pathsum.kernels.packing.cpu import rows_of
from pathsum.kernels.wfst import cpu_frame as frames
from pathsum.kernels.wfst.cpu_frame import INF, Scratch
from pathsum.kernels.wfst.cpu_history import traceback_streams
from pathsum.kernels.wfst.cpu_links import add_links, prune_streams
from pathsum.kernels.wfst.layout import (
    BINS,
    HISTORY_FULL,
    LINKS_FULL,
    NAN_SCORE,
    NO_TOKENS,
    READY,
    SCRATCH_FULL,
    STREAM,
    GraphTensors,
)

MAX_BATCH = 256
HISTORY_SOFT_LIMIT = 1 << 18
"""The rows that a history grows to before it is collected rather than enlarged."""


@step
def _make_candidates(
    work: Any,
    stream: Any,
    arc_offsets: Array,
    arcs: Array,
    columns: Array,
    scores: Array,
    tokens: int,
    only_column: int,
) -> tuple[int, int, Any]:
    """Returns how many candidates read a score, how many there are in all, and the best cost."""
    if stream.frame < 0:
        emitting, best = frames.initialize(work, arcs)
    else:
        emitting, best = frames.process_emitting(work, stream, tokens, arcs, columns, scores, only_column)
    cutoff = min(best + np.float32(stream.adaptive_beam), np.finfo(np.float32).max)
    begin, candidates, bits = 0, emitting, 0
    while begin < candidates < len(work.costs):
        unmerged = begin
        if 2 * candidates > 1 << bits:
            bits, unmerged = 8, 0
            while 3 * candidates > 1 << bits:
                bits += 1
            for slot in range(1 << bits):
                work.table[frames.u(slot)] = -1
        frames.recombine(work, arc_offsets, unmerged, candidates, cutoff, bits)
        begin, (candidates, best) = (
            candidates,
            frames.process_nonemitting(work, stream, arc_offsets, arcs, begin, candidates, cutoff, best),
        )
    return emitting, candidates, best


@step
def _advance(
    work: Any, stream: Any, arc_offsets: Array, arcs: Array, columns: Array, scores: Array, frame_stride: int
) -> None:
    history, tokens, side = rows_at(stream.history, stream.history_capacity, 4), stream.num_tokens, 0
    work.token_nodes[0, 0] = -1
    for token in range(tokens):
        saved = history[stream.num_nodes + token]
        frames.place_token(work, arc_offsets, token, saved[0], frames.as_float(saved[1]))
        work.token_nodes[0, token] = saved[2]
    while stream.frame < stream.end_frame:
        row = scores[max(stream.frame - stream.first_frame, 0) * frame_stride :]
        is_blank = stream.blank >= 0 and stream.frame >= 0 and stream.blank_threshold < row[stream.blank] < INF
        if is_blank and stream.was_blank:
            stream.cost_offset -= np.float32(stream.acoustic_scale) * row[stream.blank]
            stream.skipped_score += row[stream.blank]
            stream.frame, stream.skipped_frames = stream.frame + 1, stream.skipped_frames + 1
            continue
        only_column = stream.blank if is_blank else -1
        emitting, candidates, best = _make_candidates(
            work, stream, arc_offsets, arcs, columns, row, tokens, only_column
        )
        stream.peak_candidates = max(stream.peak_candidates, candidates)
        if candidates >= len(work.costs) or not -INF < best < INF:
            stream.status = NAN_SCORE if best == -INF else NO_TOKENS if best == INF else SCRATCH_FULL
            break
        winners, threshold, adaptive_beam = frames.prune(work, stream, candidates, best)
        if stream.num_nodes + 2 * winners > stream.history_capacity:
            stream.status = HISTORY_FULL
            break
        if 0 < stream.link_capacity < stream.num_links + candidates + winners:
            stream.status = LINKS_FULL
            break
        tokens = frames.write_tokens(
            work, stream, history, arc_offsets, arcs, emitting, candidates, threshold, best, side
        )
        if stream.link_capacity:
            add_links(work, stream, emitting, candidates)
        stream.cost_offset, stream.adaptive_beam, stream.was_blank = stream.cost_offset + best, adaptive_beam, is_blank
        stream.frame, side = stream.frame + 1, 1 - side
    stream.num_tokens = tokens
    for token in range(tokens):
        saved = history[stream.num_nodes + token]
        saved[0], saved[1] = work.token_states[token], frames.as_bits(work.token_costs[token])
        saved[2] = work.token_nodes[side, token]


@kernel
def _advance_streams(
    begin: int, end: int, streams: Array, graph: tuple[Array, ...], rows: tuple[Array, int, int], work: Any
) -> None:
    (arc_offsets, arcs, columns), (scores, batch_stride, frame_stride) = graph, rows
    for b in range(begin, end):
        stream = streams[b]
        if stream.status == READY and stream.frame < stream.end_frame:
            _advance(
                work, stream, arc_offsets, arcs, columns, scores[stream.batch_index * batch_stride :], frame_stride
            )


def _scratch(capacity: int) -> Scratch:
    """Each buffer has a place to spare, where candidates that do not fit go."""
    block = np.empty((11, capacity + 80), np.int32)[:, : capacity + 1]
    real = block.view(np.float32)
    nodes = np.empty((2, capacity), np.int32)
    table = np.empty(max(4 * capacity, 256), np.int32)
    bins = np.empty(BINS, np.int32)
    return Scratch._make((*real[:2], *block[2:7], real[7], *block[8:], nodes, table, bins))


def _records(streams: Tensor) -> Array:
    return array(streams).view(STREAM).reshape(-1)


def buffer(like: Tensor, *shape: int) -> Tensor:
    """For a history or for links."""
    return use_huge_pages(like.new_empty(shape))


def advance(streams: Tensor, tables: GraphTensors, scores: Tensor, capacity: int, arcs_per_frame: float) -> None:
    """Take each stream to its `end_frame`, or until a buffer is full. `capacity`, a power of two, is in candidates."""
    records, (arc_offsets, arcs, _, columns) = _records(streams), map(array, tables)
    flat, strides = rows_of(scores)

    def run_range(begin: int, end: int) -> None:
        _advance_streams(begin, end, records, (arc_offsets, arcs, columns), (flat, *strides), _scratch(capacity))

    parallel_for(
        run_range, len(records), int(10 * max(arcs_per_frame, 100) * (records["end_frame"] - records["frame"]).sum())
    )


def traceback(streams: Tensor, tables: GraphTensors, paths: Tensor) -> None:
    """Write each stream's best path as rows of label, word and frame, if it fits.

    Unless the stream has finished, the steps that all its tokens share then leave its history, with every dead node.
    """
    records = _records(streams)
    work = int(4 * records["num_nodes"].sum())
    parallel_for(traceback_streams, len(records), work, records, array(tables.arcs), array(tables.finals), array(paths))


def prune_links(streams: Tensor, tables: GraphTensors, capacity: int, arcs_per_frame: float) -> None:
    """Drop the links that are on no path within the lattice beam of a token, or of a finished stream's best path."""
    records, finals = _records(streams), array(tables.finals)

    def run_range(begin: int, end: int) -> None:
        prune_streams(
            begin, end, records, finals, np.empty((2, capacity), np.float32), np.empty((2, capacity), np.int32)
        )

    parallel_for(run_range, len(records), int(4 * records["num_links"].sum()))
