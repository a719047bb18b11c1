"""The best CTC path, in tiles of `span` frames and LANES labels.

Lane u holds the blank before label u and that label, in float64. A tile needs only the states that
enter its first frame (`rows`) and what the strip before it offers at each frame (`edges`). So tiles
on one anti-diagonal run at once, and the trace-back replays just the tiles that the path crosses.
Nothing here but the choice of tiles rests on how far a path can move in a frame.

Frames past an utterance's end score 0 for the blank and −inf for labels, which moves the best path
into the last blank: the walk back always starts there.
"""

import triton
import triton.language as tl

from pathsum.kernels.gpu.launch import Kernel
from pathsum.kernels.gpu.rows import INF, NAN
from pathsum.kernels.gpu.targets import inspect_utterance

CHUNK = tl.constexpr(8)
"""Frames loaded ahead. Their steps, four bits a lane and frame, fill one word."""

Chunk = tuple[tl.tensor, ...]


@triton.jit
def _load_chunk(
    blanks: tl.tensor, picks: tl.tensor, edge: tl.tensor, start: tl.tensor, frames: tl.tensor,
    stride_t: tl.tensor, is_label: tl.tensor, has_edge: tl.tensor, TILED: tl.constexpr,
) -> "tuple[Chunk, Chunk, Chunk]":  # fmt: skip
    blank_scores: "Chunk" = ()
    label_scores: "Chunk" = ()
    offers: "Chunk" = ()
    offset = start.to(tl.int64) * stride_t
    for i in tl.static_range(CHUNK):
        blank_scores = blank_scores + (tl.load(blanks + offset, start + i < frames, 0.0),)
        label_scores = label_scores + (tl.load(picks + offset, is_label & (start + i < frames), -INF),)
        if TILED:
            offers = offers + (tl.load(edge + i, has_edge, -INF),)
        offset += stride_t
    return blank_scores, label_scores, offers


@triton.jit
def _run_tile(
    scores: tl.tensor, row: tl.tensor, entering: tl.tensor, edge: tl.tensor, out: tl.tensor,
    stride_t: tl.tensor, stride_v: tl.tensor, vocabulary: tl.tensor, blank_token: tl.tensor,
    frames: tl.tensor, labels: tl.tensor, start: tl.tensor, chunks: tl.tensor, first: tl.tensor,
    LANES: tl.constexpr, TILED: tl.constexpr, RECORD: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Advance a strip by some chunks. `out` takes each state's steps if RECORD, else the edge.

    On a tie the path comes from the earlier state, which also makes a path of score −inf a valid one.
    """
    lane = tl.arange(0, LANES)
    u = first + lane
    token = tl.load(row + u, u < labels, -1)
    may_skip = (u > 0) & (token != tl.load(row + u - 1, (u > 0) & (u < labels), -1))
    is_label = (token >= 0) & (token < vocabulary)
    blanks, picks = scores + blank_token.to(tl.int64) * stride_v, scores + token.to(tl.int64) * stride_v
    blank = tl.where(u == 0, 0.0, -INF).to(tl.float64)
    label = tl.full([LANES], -INF, tl.float64)
    if TILED:
        blank = tl.where(start > 0, tl.load(entering + lane, start > 0, 0.0), blank)
        label = tl.load(entering + LANES + lane, start > 0, -INF)
    ahead = _load_chunk(blanks, picks, edge, start, frames, stride_t, is_label, first > 0, TILED)
    for c in range(chunks):
        blank_scores, label_scores, offers = ahead
        later = (c + 1) * CHUNK
        has_edge = (first > 0) & (c + 1 < chunks)
        ahead = _load_chunk(blanks, picks, edge + later, start + later, frames, stride_t, is_label, has_edge, TILED)
        steps = tl.zeros([LANES], tl.int32)
        for i in tl.static_range(CHUNK):
            if not RECORD:
                tl.store(out + c * CHUNK + i + lane * 0, label, lane == LANES - 1)
            before = tl.gather(label, tl.maximum(lane - 1, 0), 0)
            before = tl.where(lane == 0, offers[i] if TILED else -INF, before)
            leaves = before >= blank
            skips = leaves & may_skip
            best = tl.where(skips, before, blank)
            enters = best >= label
            blank = tl.where(leaves, before, blank) + blank_scores[i].to(tl.float64)
            label = tl.where(enters, best, label) + label_scores[i].to(tl.float64)
            if RECORD:
                steps |= (leaves.to(tl.int32) | tl.where(enters, tl.where(skips, 8, 4), 0)) << 4 * i
        if RECORD:
            tl.store(out + tl.cast(c, tl.int64) * LANES + lane, steps)
    return blank, label


@triton.jit
def _is_poisoned(blank: tl.tensor, label: tl.tensor) -> tl.tensor:
    """NaN and +inf never leave the lane that they entered, so the last frame shows them."""
    return tl.min(((blank < INF) & (label < INF)).to(tl.int32)) == 0


@Kernel
def sweep_kernel(
    scores: tl.tensor, targets: tl.tensor, frame_counts: tl.tensor, label_counts: tl.tensor,
    rows: tl.tensor, edges: tl.tensor, cursors: tl.tensor, totals: tl.tensor,
    stride_b: tl.int64, stride_t: tl.int64, stride_v: tl.int64,
    batch: tl.int32, max_frames: tl.int32, width: tl.int32, vocabulary: tl.int32, blank_token: tl.int32,
    span: tl.int32, group: tl.int32, slots: tl.int32, top: tl.int32, spacing: tl.int32, replay: tl.int32,
    diagonal: tl.int32, first_strip: tl.int32, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns one tile of an anti-diagonal, counted from tile row `top`.

    `rows` keeps every `spacing`-th boundary, the others being overwritten in place, and `edges` is a
    ring of `group` tile rows. A `replay` leaves out the tiles that cannot reach the path's cursor.
    """
    b = (tl.program_id(0) % batch).to(tl.int64)
    strip = first_strip + tl.program_id(0) // batch
    strips = width // LANES + 1
    down = diagonal - strip
    start, first = (top + down) * span, strip * LANES
    frames = tl.minimum(tl.maximum(tl.load(frame_counts + b), 0), max_frames).to(tl.int32)
    labels = tl.minimum(tl.maximum(tl.load(label_counts + b), 0), width).to(tl.int32)
    wanted = (start <= frames) & (first <= labels)
    end = (top + group) * span
    if (replay != 0) & (end <= frames):
        goal = tl.load(cursors + b) // 2
        wanted &= (first <= goal) & (first + LANES + end - start >= goal)
    if wanted:
        entering = rows + ((b * slots + tl.cdiv(down, spacing)) * strips + strip) * 2 * LANES
        leaving = rows + ((b * slots + tl.cdiv(down + 1, spacing)) * strips + strip) * 2 * LANES
        edge = edges + ((b * group + down % group) * (strips + 1) + strip) * span
        chunks = tl.minimum(span // CHUNK, (frames - start) // CHUNK + 1)
        blank, label = _run_tile(
            scores + b * stride_b, targets + b * width, entering, edge, edge + span,
            stride_t, stride_v, vocabulary, blank_token, frames, labels, start, chunks, first, LANES, True, False,
        )  # fmt: skip
        tl.store(leaving + tl.arange(0, LANES), blank)
        tl.store(leaving + LANES + tl.arange(0, LANES), label)
        tl.store(totals + b, NAN, _is_poisoned(blank, label) & (replay == 0))


@triton.jit
def _walk_back(
    steps: tl.tensor, states: tl.tensor, t: tl.tensor, state: tl.tensor,
    start: tl.tensor, first: tl.tensor, frames: tl.tensor, LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Follow a tile's steps from (t, state) until the path leaves the tile."""
    while (t >= start) & (state >= 2 * first):
        tl.store(states + t, state, t < frames)
        word = tl.load(steps + ((t - start) >> 3).to(tl.int64) * LANES + ((state >> 1) - first))
        state = tl.maximum(state - ((word >> (4 * (t & 7) + 2 * (state & 1))) & 3), 0)
        t -= 1
    return t, state


@Kernel
def trace_kernel(
    scores: tl.tensor, targets: tl.tensor, frame_counts: tl.tensor, label_counts: tl.tensor,
    rows: tl.tensor, edges: tl.tensor, cursors: tl.tensor, steps: tl.tensor,
    states: tl.tensor, path_labels: tl.tensor, path_scores: tl.tensor, totals: tl.tensor,
    stride_b: tl.int64, stride_t: tl.int64, stride_v: tl.int64,
    max_frames: tl.int32, width: tl.int32, vocabulary: tl.int32, blank_token: tl.int32,
    span: tl.int32, group: tl.int32, top: tl.int32, LANES: tl.constexpr, TILED: tl.constexpr,
) -> None:  # fmt: skip
    """A program walks one utterance back through the `group` tile rows that begin at row `top`.

    The launch that reaches frame 0 also writes the labels and scores. A target that fits one strip
    is one tile: this kernel alone aligns it.
    """
    b = tl.program_id(0).to(tl.int64)
    scores += b * stride_b
    row = targets + b * width
    states += b * max_frames
    steps += b * (span // CHUNK) * LANES
    strips = width // LANES + 1
    frames, labels, repeats, bad = inspect_utterance(
        row, tl.load(frame_counts + b), tl.load(label_counts + b), max_frames, width, vocabulary, blank_token, LANES
    )
    total = tl.zeros([], tl.float64)
    state = 2 * labels
    t = tl.minimum(frames, (top + group) * span - 1)
    if TILED:
        total = tl.load(totals + b)
        state = tl.where(t < frames, tl.load(cursors + b), state)
    total = tl.where(bad | (labels + repeats > frames), NAN, total)
    while (t >= top * span) & (total == total):
        down, strip = t // span - top, state // (2 * LANES)
        start, first = (top + down) * span, strip * LANES
        blank, label = _run_tile(
            scores, row, rows + ((b * (group + 1) + down) * strips + strip) * 2 * LANES,
            edges + ((b * group + down) * (strips + 1) + strip) * span, steps,
            stride_t, stride_v, vocabulary, blank_token, frames, labels, start, (t - start) // CHUNK + 1, first,
            LANES, TILED, True,
        )  # fmt: skip
        if t == frames:
            total = tl.sum(tl.where(first + tl.arange(0, LANES) == labels, blank, 0.0))
            total = tl.where(_is_poisoned(blank, label), NAN, total)
        tl.debug_barrier()
        t, state = _walk_back(steps, states, t, state, start, first, frames, LANES)
        tl.debug_barrier()
    tl.debug_barrier()
    tl.store(totals + b, total)
    if TILED:
        tl.store(cursors + b, state)
    if top == 0:
        found_frames = tl.where(total == total, frames, 0)
        lost_frames = tl.where(total == total, 0, tl.where(frames == 0, max_frames, frames))
        for block in range(0, max_frames, 4 * LANES):
            frame = block + tl.arange(0, 4 * LANES)
            found = frame < found_frames
            position = tl.load(states + frame, found, -1)
            token = tl.load(row + (position >> 1), found & (position % 2 == 1), blank_token).to(tl.int64)
            score = tl.load(scores + frame.to(tl.int64) * stride_t + token * stride_v, found, 0.0)
            exists = frame < max_frames
            tl.store(states + frame, -1, exists & ~found)
            tl.store(path_labels + b * max_frames + frame, tl.where(found, token, -1), exists)
            tl.store(path_scores + b * max_frames + frame, tl.where(frame < lost_frames, NAN, score), exists)
