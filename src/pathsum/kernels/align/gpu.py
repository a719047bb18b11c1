"""Forced alignment on the GPU, in tiles of `span` frames and LANES labels.

Lane u holds the blank before label u and that label, in float64. A tile needs only the states that
enter its first frame (`rows`) and what the strip before it offers at each frame (`edges`). So tiles
on one anti-diagonal run at once, and once the boundaries are known, any tiles can be replayed at once.
That a path gains at most one label a frame matters only to `reach` and to the backtrace's look-ahead.

Frames past an utterance's end score 0 for the blank and −inf for labels, which moves the best path
into the last blank: the backtrace always starts there.

A backpointer is two bits, the number of states that the path went up. A lane has its blank's, and then its label's.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pathsum.kernels.align.layout import BestPaths
from pathsum.kernels.common.gpu.launch import Kernel, ceil_div, power_of_two
from pathsum.kernels.common.gpu.rows import INF
from pathsum.kernels.common.gpu.targets import inspect_utterance

MAX_LANES = 512
"""A target shorter than this is one tile."""
TILE_LANES = 256
TILE_FRAMES = 512
MAX_RUN = 2
TRACED_ROWS = 16
"""Tile rows whose backpointers are held at a time."""
BOUNDARY_BYTES = 640 << 20
"""Past this, only some tile boundaries are kept, and the others are computed again."""

CHUNK = tl.constexpr(8)
"""The frames whose backpointers, four bits a lane and frame, fill one word."""

Chunk = tuple[tl.tensor, ...]
Run = tuple[tl.tensor, ...]

Behind = tuple[tl.tensor, tl.tensor]
"""The 32 lanes from the path's downwards, and their backpointers in one chunk."""


@triton.jit
def _lanes_behind(backptrs: tl.tensor, state: tl.tensor, first: tl.tensor, exists: tl.tensor) -> "Behind":
    lanes = (state >> 1) - tl.arange(0, 32)
    return lanes, tl.load(backptrs + lanes, (lanes >= first) & exists, 0)


@triton.jit
def _backtrace_chunk(
    behind: "Behind", state: tl.tensor, states: tl.tensor, t: tl.tensor, frames: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    """The path meets only CHUNK lanes here. Their backpointers at a frame fill one word, and its state indexes that."""
    lane, distance = tl.arange(0, 32), (state >> 1) - behind[0]
    words, offset = tl.where((distance >= 0) & (distance < CHUNK), behind[1], 0), (28 - 4 * distance) & 31
    lowest = (state | 1) - 15
    bit, path = 2 * (state - lowest), tl.zeros([32], tl.int32)
    for i in tl.static_range(CHUNK - 1, -1, -1):
        packed = tl.sum((words >> 4 * i & tl.where(t + i <= frames, 15, 0)) << offset)
        path = tl.where(lane == i, bit, path)
        bit -= 2 * (packed >> bit & 3)
    tl.store(states + t + lane, tl.maximum(lowest + (path >> 1), 0), (lane < CHUNK) & (t + lane < frames) & exists)
    return tl.maximum(lowest + (bit >> 1), 0)


@triton.jit
def _backtrace(
    backptrs: tl.tensor, stride: tl.tensor, first: tl.tensor, states: tl.tensor,
    state: tl.tensor, start: tl.tensor, chunks: tl.tensor, frames: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Follow the backpointers of some chunks, whose lanes begin at `first`, back to frame `start`.

    The 32 lanes behind the path hold it for four chunks. They are loaded three ahead, so no frame waits for memory.
    """
    backptrs += tl.cast(chunks - 1, tl.int64) * stride - first
    ahead: "tuple[Behind, ...]" = ()
    for j in tl.static_range(3):
        ahead = ahead + (_lanes_behind(backptrs - j * stride, state, first, j < chunks),)
    for done in range(0, chunks, 3):
        now, ahead = ahead, ()
        for j in tl.static_range(3):
            c = chunks - 1 - done - j
            ahead = ahead + (_lanes_behind(backptrs - 3 * stride, state, first, c >= 3),)
            state = _backtrace_chunk(now[j], state, states, start + c * CHUNK, frames, c >= 0)
            backptrs -= stride
    return state


@triton.jit
def _load_chunk(
    blanks: tl.tensor, picks: "Run", edge: tl.tensor, start: tl.tensor, frames: tl.tensor,
    stride_t: tl.tensor, TILED: tl.constexpr,
) -> "tuple[Chunk, Chunk, Chunk]":  # fmt: skip
    """The blank's scores, the labels' scores frame by frame, and the strip's boundary.

    A mask would cost more than the load, so a frame past the end reads the last one.
    """
    blank_scores: "Chunk" = ()
    label_scores: "Chunk" = ()
    boundary: "Chunk" = ()
    for i in tl.static_range(CHUNK):
        offset = tl.minimum(start + i, frames - 1).to(tl.int64) * stride_t
        blank_scores = blank_scores + (tl.load(blanks + offset),)
        for j in tl.static_range(len(picks)):
            label_scores = label_scores + (tl.load(picks[j] + offset),)
        if TILED:
            boundary = boundary + (tl.load(edge + i),)
    return blank_scores, label_scores, boundary


@triton.jit
def _advance(
    blanks: "Run", labels: "Run", backptrs: "Run", before: tl.tensor, may_skip: "Run",
    blank_score: tl.tensor, label_scores: "Chunk", is_real: tl.tensor, FRAME: tl.constexpr,
) -> "tuple[Run, Run, Run]":  # fmt: skip
    """One frame of a chunk. On a tie the path comes from the earlier state, so one of score −inf is valid too."""
    next_blanks: "Run" = ()
    next_labels: "Run" = ()
    next_backptrs: "Run" = ()
    blank_score = tl.where(is_real, blank_score, 0.0).to(tl.float64)
    for j in tl.static_range(len(labels)):
        leaves = before >= blanks[j]
        skips = leaves & may_skip[j]
        best = tl.where(skips, before, blanks[j])
        enters = best >= labels[j]
        label_score = tl.where(is_real, label_scores[FRAME * len(labels) + j], -INF).to(tl.float64)
        next_blanks = next_blanks + (tl.where(leaves, before, blanks[j]) + blank_score,)
        next_labels = next_labels + (tl.where(enters, best, labels[j]) + label_score,)
        step = leaves.to(tl.int32) | tl.where(enters, tl.where(skips, 8, 4), 0)
        next_backptrs = next_backptrs + (step if FRAME == 0 else backptrs[j] | step << 4 * FRAME,)
        before = labels[j]
    return next_blanks, next_labels, next_backptrs


@triton.jit
def _run_tile(
    scores: tl.tensor, row: tl.tensor, entering: tl.tensor, edge: tl.tensor, out: tl.tensor, out_stride: tl.tensor,
    stride_t: tl.tensor, stride_v: tl.tensor, vocabulary: tl.tensor, blank_token: tl.tensor,
    frames: tl.tensor, count: tl.tensor, start: tl.tensor, chunks: tl.tensor, first: tl.tensor,
    LANES: tl.constexpr, RUN: tl.constexpr, TILED: tl.constexpr, RECORD: tl.constexpr,
) -> "tuple[Run, Run]":  # fmt: skip
    """Advance a strip by some chunks. `out` takes each state's backpointers if RECORD, else the edge.

    A thread holds RUN neighbouring lanes, and only the last of them is exchanged. There must be a frame. A lane past
    the target reads the blank's scores: no path leads back from it.
    """
    thread = tl.arange(0, LANES // RUN)
    may_skip: "Run" = ()
    picks: "Run" = ()
    blanks: "Run" = ()
    labels: "Run" = ()
    for j in tl.static_range(RUN):
        lane = thread * RUN + j
        u = first + lane
        token = tl.load(row + u, u < count, -1)
        may_skip = may_skip + ((u > 0) & (token != tl.load(row + u - 1, (u > 0) & (u < count), -1)),)
        token = tl.where((token >= 0) & (token < vocabulary), token, blank_token)
        picks = picks + (scores + token.to(tl.int64) * stride_v,)
        blank = tl.where(u == 0, 0.0, -INF).to(tl.float64)
        label = tl.full([LANES // RUN], -INF, tl.float64)
        if TILED:
            blank = tl.where(start > 0, tl.load(entering + j * (LANES // RUN) + thread, start > 0, 0.0), blank)
            label = tl.load(entering + (RUN + j) * (LANES // RUN) + thread, start > 0, -INF)
        blanks, labels = blanks + (blank,), labels + (label,)
    on_blank = scores + blank_token.to(tl.int64) * stride_v
    ahead = _load_chunk(on_blank, picks, edge, start, frames, stride_t, TILED)
    for c in range(chunks):
        blank_scores, label_scores, boundary = ahead
        later = (c + 1) * CHUNK
        ahead = _load_chunk(on_blank, picks, edge + later, start + later, frames, stride_t, TILED)
        backptrs = labels
        for i in tl.static_range(CHUNK):
            if not RECORD:
                tl.store(out + c * CHUNK + i + thread * 0, labels[RUN - 1], thread == LANES // RUN - 1)
            before = tl.gather(labels[RUN - 1], tl.maximum(thread - 1, 0), 0)
            before = tl.where(thread == 0, tl.where(first > 0, boundary[i], -INF) if TILED else -INF, before)
            blanks, labels, backptrs = _advance(
                blanks, labels, backptrs, before, may_skip, blank_scores[i], label_scores,
                start + c * CHUNK + i < frames, i,
            )  # fmt: skip
        if RECORD:
            for j in tl.static_range(RUN):
                tl.store(out + tl.cast(c, tl.int64) * out_stride + thread * RUN + j, backptrs[j])
    return blanks, labels


@triton.jit
def _has_nan_or_inf(states: "Run") -> tl.tensor:
    """NaN and +inf never leave the lane that they entered, so the last frame shows them."""
    is_valid = states[0] < INF
    for j in tl.static_range(1, len(states)):
        is_valid &= states[j] < INF
    return tl.min(is_valid.to(tl.int32)) == 0


@triton.jit
def _lengths(
    input_lengths: tl.tensor, target_lengths: tl.tensor, has_lengths: tl.tensor, b: tl.tensor,
    max_frames: tl.tensor, width: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """An utterance's frames and labels, unchecked. Bits 0 and 1 of `has_lengths` say which tensors exist."""
    return tl.load(input_lengths + b, has_lengths & 1 != 0, max_frames), tl.load(
        target_lengths + b, has_lengths & 2 != 0, width
    )


@triton.jit
def _window(
    cursor: tl.tensor, frames: tl.tensor, labels: tl.tensor, end: tl.tensor, reach: tl.tensor, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The path's state just before frame `end`, and the first of the `reach` strips that lead to it."""
    state = tl.where(end > frames, 2 * labels, tl.load(cursor))
    return state, tl.maximum(state // (2 * LANES) + 1 - reach, 0)


@Kernel
def tile_kernel(
    scores: tl.tensor, targets: tl.tensor, input_lengths: tl.tensor, target_lengths: tl.tensor,
    rows: tl.tensor, edges: tl.tensor, backptrs: tl.tensor, cursors: tl.tensor, failed: tl.tensor,
    stride_b: tl.int64, stride_t: tl.int64, stride_v: tl.int64, has_lengths: tl.int32,
    max_frames: tl.int32, width: tl.int32, vocabulary: tl.int32, blank_token: tl.int32,
    batch: tl.int32, span: tl.int32, group: tl.int32, slots: tl.int32, spacing: tl.int32,
    top: tl.int32, height: tl.int32, reach: tl.int32, diagonal: tl.int32, lowest: tl.int32,
    LANES: tl.constexpr, RUN: tl.constexpr, RECORD: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns one tile of the `height` tile rows that begin at row `top`.

    Without RECORD the launch is one anti-diagonal, and stores boundaries: `rows` keeps every
    `spacing`-th, the others being overwritten in place, and `edges` is a ring of `group` tile rows.
    With RECORD it is all the tiles at once, and stores their backpointers. A `reach` above 0 keeps to the
    strips from which the path's cursor can be reached.
    """
    b = (tl.program_id(0) % batch).to(tl.int64)
    tile = tl.program_id(0) // batch
    if RECORD:
        across, down = tile % reach, tile // reach
    else:
        across, down = lowest + tile, diagonal - lowest - tile
    frames, labels = _lengths(input_lengths, target_lengths, has_lengths, b, max_frames, width)
    frames = tl.minimum(tl.maximum(frames, 0), max_frames).to(tl.int32)
    labels = tl.minimum(tl.maximum(labels, 0), width).to(tl.int32)
    start, end = (top + down) * span, (top + height) * span
    goal, leftmost = _window(cursors + b, frames, labels, end, reach, LANES)
    strip = tl.where(reach > 0, leftmost + across, across)
    first, strips = strip * LANES, width // LANES + 1
    in_cone = (reach == 0) | ((first <= goal // 2) & (first + LANES + end - start >= goal // 2))
    if (start <= frames) & (frames > 0) & (first <= labels) & in_cone:
        level = (top + down) % group if RECORD else down
        entering = rows + ((b * slots + tl.cdiv(level, spacing)) * strips + strip) * 2 * LANES
        edge = edges + ((b * group + level % group) * (strips + 1) + strip) * span
        out = backptrs + ((b * height + down) * (span // CHUNK) * reach + across) * LANES if RECORD else edge + span
        in_blanks, in_labels = _run_tile(
            scores + b * stride_b, targets + b * width, entering, edge, out, reach * LANES,
            stride_t, stride_v, vocabulary, blank_token, frames, labels,
            start, tl.minimum(span // CHUNK, (frames - start) // CHUNK + 1), first, LANES, RUN, True, RECORD,
        )  # fmt: skip
        if not RECORD:
            leaving = rows + ((b * slots + tl.cdiv(level + 1, spacing)) * strips + strip) * 2 * LANES
            states = in_blanks + in_labels
            for j in tl.static_range(2 * RUN):
                tl.store(leaving + j * (LANES // RUN) + tl.arange(0, LANES // RUN), states[j])
            tl.store(failed + b, 1, _has_nan_or_inf(states) & (reach == 0))


@Kernel
def trace_kernel(
    scores: tl.tensor, targets: tl.tensor, input_lengths: tl.tensor, target_lengths: tl.tensor,
    backptrs: tl.tensor, cursors: tl.tensor,
    states: tl.tensor, path_labels: tl.tensor, path_scores: tl.tensor, failed: tl.tensor,
    stride_b: tl.int64, stride_t: tl.int64, stride_v: tl.int64, has_lengths: tl.int32,
    max_frames: tl.int32, width: tl.int32, vocabulary: tl.int32, blank_token: tl.int32,
    start: tl.int32, end: tl.int32, reach: tl.int32, LANES: tl.constexpr, RUN: tl.constexpr, TILED: tl.constexpr,
) -> None:  # fmt: skip
    """A program traces one utterance back from frame `end` to frame `start`.

    The launch that reaches frame 0 also writes the labels and scores. Without TILED the target fits
    one strip, and this kernel alone aligns it.
    """
    b = tl.program_id(0).to(tl.int64)
    scores += b * stride_b
    row = targets + b * width
    states += b * max_frames
    backptrs += b * ((end - start) // CHUNK) * reach * LANES
    frames, labels = _lengths(input_lengths, target_lengths, has_lengths, b, max_frames, width)
    frames, labels, repeats, bad = inspect_utterance(
        row, frames, labels, max_frames, width, vocabulary, blank_token, 0, 1024
    )
    bad |= labels + repeats > frames
    chunks = (tl.minimum(frames, end - 1) - start) // CHUNK + 1
    if TILED:
        bad |= tl.load(failed + b) != 0
        state, leftmost = _window(cursors + b, frames, labels, end, reach, LANES)
    else:
        state, leftmost = 2 * labels, start
        if frames > 0:
            in_blanks, in_labels = _run_tile(
                scores, row, backptrs, backptrs, backptrs, LANES, stride_t, stride_v, vocabulary, blank_token,
                frames, labels, start, chunks, start, LANES, RUN, False, True,
            )  # fmt: skip
            bad |= _has_nan_or_inf(in_blanks + in_labels)
    tl.debug_barrier()
    if (start <= frames) & (frames > 0) & ~bad:
        state = _backtrace(backptrs, reach * LANES, leftmost * LANES, states, state, start, chunks, frames)
        if TILED:
            tl.store(cursors + b, state)
    if start == 0:
        tl.debug_barrier()
        tl.store(failed + b, bad.to(tl.int32))
        found_frames = tl.where(bad, 0, frames)
        lost_frames = tl.where(bad, tl.where(frames == 0, max_frames, frames), 0)
        for block in range(0, max_frames, 4 * LANES):
            frame = block + tl.arange(0, 4 * LANES)
            found, exists = frame < found_frames, frame < max_frames
            position = tl.load(states + frame, found, -1)
            token = tl.load(row + (position >> 1), found & (position % 2 == 1), blank_token).to(tl.int64)
            score = tl.load(scores + frame.to(tl.int64) * stride_t + token * stride_v, found, 0.0)
            tl.store(states + frame, -1, exists & ~found)
            tl.store(path_labels + b * max_frames + frame, tl.where(found, token, -1), exists)
            tl.store(path_scores + b * max_frames + frame, tl.where(frame < lost_frames, float("nan"), score), exists)


def strip_shape(lanes: int) -> tuple[int, int]:
    """The lanes of a thread, and the warps."""
    run = min(max(lanes // 32, 1), MAX_RUN)
    return run, max(lanes // run // 32, 1)


def best_paths(
    scores: Tensor, targets: Tensor, input_lengths: Tensor | None, target_lengths: Tensor | None, blank: int
) -> BestPaths:
    """Align B×T×V scores with B×S targets. Lengths that are None are the full ones."""
    batch, max_frames, vocabulary = scores.shape
    width = targets.shape[1]
    paths = BestPaths.allocate(scores, targets)
    inputs = (
        scores,
        targets,
        *(targets if lengths is None else lengths for lengths in (input_lengths, target_lengths)),
    )
    has_lengths = (input_lengths is not None) + 2 * (target_lengths is not None)
    arguments = (*scores.stride(), has_lengths, max_frames, width, vocabulary, blank)
    if width >= MAX_LANES:
        _align_tiled(inputs, arguments, paths)
        return paths
    lanes = power_of_two(width + 1, min(64, MAX_LANES), MAX_LANES)
    chunks = max_frames // CHUNK.value + 1
    backptrs = paths.states.new_empty((batch, chunks, lanes))
    run, warps = strip_shape(lanes)
    trace_kernel(
        batch, warps, *inputs, backptrs, backptrs, *paths, *arguments, 0, chunks * CHUNK.value, 1, lanes, run, False,
    )  # fmt: skip
    return paths


def _align_tiled(inputs: tuple[Tensor, ...], arguments: tuple[int, ...], paths: BestPaths) -> None:
    """Sweep forward to find the tiles' boundaries, then record and trace back, from the last rows to the first."""
    batch, max_frames = paths.states.shape
    lanes, span, (run, warps) = TILE_LANES, TILE_FRAMES, strip_shape(TILE_LANES)
    strips, height = inputs[1].shape[1] // lanes + 1, max_frames // span + 1
    row_bytes = 8 * batch * (strips + 1) * (2 * lanes + span)
    group = height if height * row_bytes <= BOUNDARY_BYTES else max(math.isqrt(height // 2), 2)
    groups = ceil_div(height, group)

    def reach_of(count: int) -> int:
        return min(ceil_div(count * span, lanes) + 2, strips)

    def boundaries(count: int) -> Tensor:
        return failed.new_empty((batch, count + 1, strips, 2, lanes), dtype=torch.float64)

    def launch(tiles: int, kept: Tensor, *position: int, record: bool) -> None:
        tile_kernel(
            batch * tiles, warps, *inputs, kept, edges, backptrs, cursors, failed, *arguments,
            batch, span, group, kept.shape[1], *position, lanes, run, record,
        )  # fmt: skip

    def sweep(kept: Tensor, spacing: int, top: int, count: int, reach: int) -> None:
        across = reach or strips
        for diagonal in range(count + across - 1):
            low, high = max(diagonal - count + 1, 0), min(diagonal + 1, across)
            launch(high - low, kept, spacing, top, count, reach, diagonal, low, record=False)

    failed = paths.failed.zero_()
    cursors = torch.zeros_like(failed)
    rows = boundaries(group)
    edges = rows.new_empty((batch, group, strips + 1, span))
    traced = min(TRACED_ROWS, group)
    backptrs = failed.new_empty((batch, traced * span // CHUNK.value, reach_of(traced) * lanes))
    if groups > 1:
        starts = boundaries(groups)
        sweep(starts, group, 0, height, 0)
    for top in reversed(range(0, height, group)):
        bottom = min(top + group, height)
        if top > 0:
            rows[:, 0] = starts[:, top // group]
        sweep(rows, 1, top, bottom - top, reach_of(group) if groups > 1 else 0)
        for first in reversed(range(top, bottom, traced)):
            count = min(traced, bottom - first)
            reach = reach_of(count)
            launch(count * reach, rows, 1, first, count, reach, 0, 0, record=True)
            trace_kernel(
                batch, 8, *inputs, backptrs, cursors, *paths, *arguments,
                first * span, (first + count) * span, reach, lanes, 1, True,
            )  # fmt: skip
