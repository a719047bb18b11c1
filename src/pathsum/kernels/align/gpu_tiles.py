"""The best CTC path, in tiles of `span` frames and LANES labels.

Lane u holds the blank before label u and that label, in float64. A tile needs only the states that
enter its first frame (`rows`) and what the strip before it offers at each frame (`edges`). So tiles
on one anti-diagonal run at once, and once the boundaries are known, any tiles can be replayed at once.
That a path gains at most one label a frame matters only to `reach` and to the walk's look-ahead.

Frames past an utterance's end score 0 for the blank and −inf for labels, which moves the best path
into the last blank: the walk back always starts there.
"""

import triton
import triton.language as tl

from pathsum.kernels.align.gpu_walk import CHUNK, walk_back
from pathsum.kernels.common.gpu.launch import Kernel
from pathsum.kernels.common.gpu.rows import INF
from pathsum.kernels.common.gpu.targets import inspect_utterance

Chunk = tuple[tl.tensor, ...]
Run = tuple[tl.tensor, ...]


@triton.jit
def _load_chunk(
    blanks: tl.tensor, picks: "Run", edge: tl.tensor, start: tl.tensor, frames: tl.tensor,
    stride_t: tl.tensor, TILED: tl.constexpr,
) -> "tuple[Chunk, Chunk, Chunk]":  # fmt: skip
    """The blank's scores, the labels' scores frame by frame, and the offers.

    A mask would cost more than the load, so a frame past the end reads the last one.
    """
    blank_scores: "Chunk" = ()
    label_scores: "Chunk" = ()
    offers: "Chunk" = ()
    for i in tl.static_range(CHUNK):
        offset = tl.minimum(start + i, frames - 1).to(tl.int64) * stride_t
        blank_scores = blank_scores + (tl.load(blanks + offset),)
        for j in tl.static_range(len(picks)):
            label_scores = label_scores + (tl.load(picks[j] + offset),)
        if TILED:
            offers = offers + (tl.load(edge + i),)
    return blank_scores, label_scores, offers


@triton.jit
def _advance(
    blanks: "Run", labels: "Run", steps: "Run", before: tl.tensor, may_skip: "Run",
    blank_score: tl.tensor, label_scores: "Chunk", is_real: tl.tensor, FRAME: tl.constexpr,
) -> "tuple[Run, Run, Run]":  # fmt: skip
    """One frame of a chunk. On a tie the path comes from the earlier state, so one of score −inf is valid too."""
    next_blanks: "Run" = ()
    next_labels: "Run" = ()
    next_steps: "Run" = ()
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
        next_steps = next_steps + (step if FRAME == 0 else steps[j] | step << 4 * FRAME,)
        before = labels[j]
    return next_blanks, next_labels, next_steps


@triton.jit
def _run_tile(
    scores: tl.tensor, row: tl.tensor, entering: tl.tensor, edge: tl.tensor, out: tl.tensor, out_stride: tl.tensor,
    stride_t: tl.tensor, stride_v: tl.tensor, vocabulary: tl.tensor, blank_token: tl.tensor,
    frames: tl.tensor, count: tl.tensor, start: tl.tensor, chunks: tl.tensor, first: tl.tensor,
    LANES: tl.constexpr, RUN: tl.constexpr, TILED: tl.constexpr, RECORD: tl.constexpr,
) -> "tuple[Run, Run]":  # fmt: skip
    """Advance a strip by some chunks. `out` takes each state's steps if RECORD, else the edge.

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
        blank_scores, label_scores, offers = ahead
        later = (c + 1) * CHUNK
        ahead = _load_chunk(on_blank, picks, edge + later, start + later, frames, stride_t, TILED)
        steps = labels
        for i in tl.static_range(CHUNK):
            if not RECORD:
                tl.store(out + c * CHUNK + i + thread * 0, labels[RUN - 1], thread == LANES // RUN - 1)
            before = tl.gather(labels[RUN - 1], tl.maximum(thread - 1, 0), 0)
            before = tl.where(thread == 0, tl.where(first > 0, offers[i], -INF) if TILED else -INF, before)
            blanks, labels, steps = _advance(
                blanks,
                labels,
                steps,
                before,
                may_skip,
                blank_scores[i],
                label_scores,
                start + c * CHUNK + i < frames,
                i,
            )
        if RECORD:
            for j in tl.static_range(RUN):
                tl.store(out + tl.cast(c, tl.int64) * out_stride + thread * RUN + j, steps[j])
    return blanks, labels


@triton.jit
def _is_poisoned(states: "Run") -> tl.tensor:
    """NaN and +inf never leave the lane that they entered, so the last frame shows them."""
    is_sound = states[0] < INF
    for j in tl.static_range(1, len(states)):
        is_sound &= states[j] < INF
    return tl.min(is_sound.to(tl.int32)) == 0


@triton.jit
def _lengths(
    frame_counts: tl.tensor, label_counts: tl.tensor, given: tl.tensor, b: tl.tensor,
    max_frames: tl.tensor, width: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """An utterance's frames and labels, unchecked. Bits 0 and 1 of `given` say which tensors exist."""
    return tl.load(frame_counts + b, given & 1 != 0, max_frames), tl.load(label_counts + b, given & 2 != 0, width)


@triton.jit
def _window(
    cursor: tl.tensor, frames: tl.tensor, labels: tl.tensor, end: tl.tensor, reach: tl.tensor, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The path's state just before frame `end`, and the first of the `reach` strips that lead to it."""
    state = tl.where(end > frames, 2 * labels, tl.load(cursor))
    return state, tl.maximum(state // (2 * LANES) + 1 - reach, 0)


@Kernel
def tile_kernel(
    scores: tl.tensor, targets: tl.tensor, frame_counts: tl.tensor, label_counts: tl.tensor,
    rows: tl.tensor, edges: tl.tensor, steps: tl.tensor, cursors: tl.tensor, failed: tl.tensor,
    stride_b: tl.int64, stride_t: tl.int64, stride_v: tl.int64, given: tl.int32,
    max_frames: tl.int32, width: tl.int32, vocabulary: tl.int32, blank_token: tl.int32,
    batch: tl.int32, span: tl.int32, group: tl.int32, slots: tl.int32, spacing: tl.int32,
    top: tl.int32, height: tl.int32, reach: tl.int32, diagonal: tl.int32, lowest: tl.int32,
    LANES: tl.constexpr, RUN: tl.constexpr, RECORD: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns one tile of the `height` tile rows that begin at row `top`.

    Without RECORD the launch is one anti-diagonal, and stores boundaries: `rows` keeps every
    `spacing`-th, the others being overwritten in place, and `edges` is a ring of `group` tile rows.
    With RECORD it is all the tiles at once, and stores their steps. A `reach` above 0 keeps to the
    strips from which the path's cursor can be reached.
    """
    b = (tl.program_id(0) % batch).to(tl.int64)
    tile = tl.program_id(0) // batch
    if RECORD:
        across, down = tile % reach, tile // reach
    else:
        across, down = lowest + tile, diagonal - lowest - tile
    frames, labels = _lengths(frame_counts, label_counts, given, b, max_frames, width)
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
        out = steps + ((b * height + down) * (span // CHUNK) * reach + across) * LANES if RECORD else edge + span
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
            tl.store(failed + b, 1, _is_poisoned(states) & (reach == 0))


@Kernel
def trace_kernel(
    scores: tl.tensor, targets: tl.tensor, frame_counts: tl.tensor, label_counts: tl.tensor,
    steps: tl.tensor, cursors: tl.tensor,
    states: tl.tensor, path_labels: tl.tensor, path_scores: tl.tensor, failed: tl.tensor,
    stride_b: tl.int64, stride_t: tl.int64, stride_v: tl.int64, given: tl.int32,
    max_frames: tl.int32, width: tl.int32, vocabulary: tl.int32, blank_token: tl.int32,
    start: tl.int32, end: tl.int32, reach: tl.int32, LANES: tl.constexpr, RUN: tl.constexpr, TILED: tl.constexpr,
) -> None:  # fmt: skip
    """A program walks one utterance back from frame `end` to frame `start`.

    The launch that reaches frame 0 also writes the labels and scores. Without TILED the target fits
    one strip, and this kernel alone aligns it.
    """
    b = tl.program_id(0).to(tl.int64)
    scores += b * stride_b
    row = targets + b * width
    states += b * max_frames
    steps += b * ((end - start) // CHUNK) * reach * LANES
    frames, labels = _lengths(frame_counts, label_counts, given, b, max_frames, width)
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
                scores, row, steps, steps, steps, LANES, stride_t, stride_v, vocabulary, blank_token,
                frames, labels, start, chunks, start, LANES, RUN, False, True,
            )  # fmt: skip
            bad |= _is_poisoned(in_blanks + in_labels)
    tl.debug_barrier()
    if (start <= frames) & (frames > 0) & ~bad:
        state = walk_back(steps, reach * LANES, leftmost * LANES, states, state, start, chunks, frames)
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
