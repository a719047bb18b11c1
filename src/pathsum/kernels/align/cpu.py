"""Forced alignment on the CPU: a thread takes an utterance, over the band of states that a complete path can pass.

Lane u holds the blank before label u and that label, in float64. A frame's states are a row of
cells, each a vector of blanks and then one of labels.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from pathsum.kernels.align.layout import BestPaths
from pathsum.kernels.common.cpu.launch import Array, array, flat, int64_array, kernel, parallel_for, step
from pathsum.kernels.common.cpu.memory import gather, load, load_scalar, store
from pathsum.kernels.common.cpu.rows import INF
from pathsum.kernels.common.cpu.simd import ALL_LANES, WIDTH, movemask, shift_up, splat, to_float64, where
from pathsum.kernels.common.cpu.targets import inspect_utterance

MIN_SPAN = 1024
"""An utterance of at most this many frames takes one pass."""


@step
def _band(t: int, goal_frame: int, goal_lane: int) -> tuple[int, int]:
    """The cells at frame t between the start and a goal: a path gains at most one label a frame."""
    return max(goal_lane - (goal_frame - t) - 1, 0) // WIDTH, min(t, goal_lane) // WIDTH + 1


@step
def _advance(
    row: Array, low: int, high: int, scores: Array, at: int, blank_at: int, columns: Array, may_skip: Array,
    backptrs: Array, offset: int,
) -> None:  # fmt: skip
    """One frame, in place. Each cell records two masks: blanks entered, and labels entered.

    On a tie the path comes from the earlier state, which also makes a path of score −inf a valid one.
    """
    blank_score = load_scalar(scores, at + blank_at)
    previous = splat(-INF, row)
    for cell in range(low, high):
        u = cell * WIDTH
        blank, label = load(row, 2 * u), load(row, 2 * u + WIDTH)
        before = shift_up(previous, label)
        leaves = before >= blank
        best = where(leaves & (load(may_skip, u) > 0), before, blank)
        enters = best >= label
        store(row, 2 * u, where(leaves, before, blank) + blank_score)
        store(row, 2 * u + WIDTH, where(enters, best, label) + to_float64(gather(scores, at, columns, u)))
        backptrs[np.uint64(offset + cell - low)] = np.uint32(movemask(leaves)) | np.uint32(movemask(enters)) << WIDTH
        previous = label


@step
def _score(row: Array, state: int) -> float:
    u = state >> 1
    return row[u + (u // WIDTH + (state & 1)) * WIDTH]


@step
def _has_nan_or_inf(scores: Array, at: int, stride: int, frames: int, distinct: Array) -> bool:
    """Whether any frame has NaN or +inf for one of these tokens, inside the band or not."""
    for t in range(frames):
        for j in range(0, len(distinct) - WIDTH + 1, WIDTH):
            if movemask(gather(scores, at + t * stride, distinct, j) < INF) != ALL_LANES:
                return True
    return False


@kernel
def search_kernel(
    begin: int, end: int, scores: Array, strides: tuple[int, int, int], vocabulary: int, blank_token: int,
    targets: Array, input_lengths: Array, target_lengths: Array, min_span: int, states: Array, failed: Array,
) -> None:  # fmt: skip
    """Find the states of the best path for a range of utterances.

    Pass one keeps a row every `span` frames. Pass two takes the spans from last to first, and replays
    only the cone behind the path's known end. A span of ∛(32·T·L) frames makes the two memories equal.
    """
    max_frames, blank_at = states.shape[1], blank_token * strides[2]
    seen = np.empty(vocabulary, np.int32)
    for token in range(vocabulary):
        seen[token] = -1
    for b in range(begin, end):
        frames, labels, repeats, bad = inspect_utterance(
            targets, b, input_lengths[b], target_lengths[b], max_frames, vocabulary, blank_token, 0
        )
        for t in range(max_frames):
            states[b, t] = -1
        failed[b] = 1
        if bad or labels + repeats > frames:
            continue
        cells = labels // WIDTH + 1
        lanes, count, before = cells * WIDTH + WIDTH, 0, -1
        columns, distinct, may_skip = np.empty(lanes, np.int64), np.empty(lanes, np.int64), np.empty(lanes, np.int32)
        for u in range(lanes):
            token = targets[b, u] if u < labels else blank_token
            columns[u], distinct[u], may_skip[u] = token * strides[2], blank_at, u > 0 and token != before
            if seen[token] != b:
                seen[token], distinct[count] = b, columns[u]
                count += 1
            before = token
        at = b * strides[0]
        if _has_nan_or_inf(scores, at, strides[1], frames, distinct[: count + WIDTH - 1]):
            continue

        failed[b] = 0
        span = max(int((32.0 * frames * labels) ** (1 / 3)), min_span)
        spans, reach = max(-(-frames // span), 1), min(cells, span // WIDTH + 3)
        rows = np.empty((spans, 2 * cells * WIDTH), np.float64)
        backptrs = np.empty(max(min(span, frames) * reach, cells), np.uint32)
        for i in range(rows.shape[1]):
            rows[0, i] = -INF if i else 0.0
        for s in range(1, spans):
            for i in range(rows.shape[1]):
                rows[s, i] = rows[s - 1, i]
            for t in range((s - 1) * span, s * span):
                low, high = _band(t, frames, labels)
                _advance(rows[s], low, high, scores, at + t * strides[1], blank_at, columns, may_skip, backptrs, 0)

        state = 2 * labels
        for s in range(spans - 1, -1, -1):
            row, start, stop, goal = rows[s], s * span, min((s + 1) * span, frames), state // 2
            for t in range(start, stop):
                low, high = _band(t, stop, goal)
                _advance(
                    row, low, high, scores, at + t * strides[1], blank_at, columns, may_skip,
                    backptrs, (t - start) * reach,
                )  # fmt: skip
            if s == spans - 1 and labels > 0 and _score(row, state - 1) >= _score(row, state):
                state -= 1
            for t in range(stop - 1, start - 1, -1):
                states[b, t] = state
                u = state >> 1
                word = backptrs[(t - start) * reach + u // WIDTH - _band(t, stop, goal)[0]] >> u % WIDTH
                leaves, enters = word & 1, word >> WIDTH & 1
                state = max(state - (enters + (enters & leaves & may_skip[u]) if state & 1 else leaves), 0)


@kernel
def read_path_kernel(
    scores: Array, strides: tuple[int, int, int], blank_token: int, targets: Array, input_lengths: Array,
    states: Array, failed: Array, labels: Array, path_scores: Array, nan: Array,
) -> None:  # fmt: skip
    """Give each frame its state's token and that token's score. `nan` holds a NaN as the scores store it."""
    for b in range(len(states)):
        for t in range(states.shape[1]):
            state = states[b, t]
            if state >= 0:
                labels[b, t] = token = targets[b, state >> 1] if state & 1 else blank_token
                path_scores[b, t] = scores[b * strides[0] + t * strides[1] + token * strides[2]]
            else:
                lost = failed[b] and (t < input_lengths[b] or input_lengths[b] <= 0)
                labels[b, t], path_scores[b, t] = -1, nan[0] if lost else 0


@functools.cache
def _nan(dtype: torch.dtype) -> Array:
    return array(torch.full((1,), math.nan, dtype=dtype, device="cpu"))


def best_paths(
    scores: Tensor, targets: Tensor, input_lengths: Tensor | None, target_lengths: Tensor | None, blank: int
) -> BestPaths:
    """Align B×T×V scores with B×S targets. Lengths that are None are the full ones."""
    batch, max_frames, vocabulary = scores.shape
    paths = BestPaths.allocate(scores, targets)
    states, path_labels, path_scores, failed = map(array, paths)
    memory, strides = flat(scores), scores.stride()
    tokens = int64_array(targets)
    frames = np.full(batch, max_frames, np.int64) if input_lengths is None else int64_array(input_lengths)
    labels = np.full(batch, tokens.shape[1], np.int64) if target_lengths is None else int64_array(target_lengths)
    parallel_for(
        search_kernel, batch, batch * max_frames * (targets.shape[1] + 1),
        memory, strides, vocabulary, blank, tokens, frames, labels, MIN_SPAN, states, failed,
    )  # fmt: skip
    read_path_kernel(
        memory, strides, blank, tokens, frames, states, failed, path_labels, path_scores, _nan(scores.dtype)
    )
    return paths
