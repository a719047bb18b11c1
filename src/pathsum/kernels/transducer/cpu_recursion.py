"""The transducers' recursion, occupancies and best path, on arcs stored as `layout.SKEW` describes.

A cell is WIDTH positions in the target, and one of its rows a piece of an anti-diagonal: one vector.
Cells are done one after another. `table` holds a `layout.Step` in each row.
"""

import numpy as np

from pathsum.kernels.common.cpu import scaled
from pathsum.kernels.common.cpu.launch import Array, kernel, step
from pathsum.kernels.common.cpu.memory import load, store
from pathsum.kernels.common.cpu.scaled import ZERO, Scaled
from pathsum.kernels.common.cpu.simd import WIDTH, Lanes, lane_ids, maximum, splat, where

PAIR = 2 * WIDTH
"""The floats of one `scaled` vector."""


@step
def _clear(rows: Array) -> None:
    for at in range(0, len(rows), PAIR):
        scaled.store(rows, at, scaled.zero(rows))


@step
def _live(row: int, cell: int, frames: int, labels: int) -> Lanes:
    lane = lane_ids()
    return (lane <= min(row, labels - cell * WIDTH)) & (lane > row - frames)


@step
def _combine(a: Scaled, b: Scaled, best: bool) -> Scaled:
    """With `best`, mantissas stay 1 and exponents are plain float64 scores, so that ties are exact."""
    return (a[0], maximum(a[1], b[1])) if best else scaled.add(a, b)


@step
def _forward(
    arcs: Array, table: Array, frames: int, labels: int, alphas: Array, moves: Array, best: bool
) -> tuple[float, float]:
    """Fill `alphas`, a row for each cell; return the total. `moves` holds what label arcs carry."""
    for cell in range(labels // WIDTH + 1):
        alpha, moved, moved_before = alphas[cell], moves[cell % 2], moves[1 - cell % 2]
        _clear(alpha)
        _clear(moved)
        if cell == 0:
            _clear(moved_before)
            alpha[WIDTH] = 0
        for row in range(frames + WIDTH):
            # Row r of `moved` is stored at r + 1, so that row −1 exists.
            outside, inside = scaled.load(moved_before, (row + WIDTH) * PAIR), scaled.load(moved, row * PAIR)
            value = _combine(scaled.load(alpha, row * PAIR), scaled.lower_neighbours(outside, inside), best)
            scaled.store(alpha, row * PAIR, value)
            live = _live(row, cell, frames, labels)
            for k in range(len(table)):
                weight = where(live, load(arcs, ((cell * arcs.shape[1] + row) * len(table) + k) * WIDTH), ZERO)
                sent = scaled.multiply(value, (value[0], weight) if best else scaled.from_log2(weight))
                queue, at = moved if table[k, 1] else alpha, (row + table[k, 0] + table[k, 1]) * PAIR
                scaled.store(queue, at, _combine(scaled.load(queue, at), sent, best))
    end = (frames + labels % WIDTH) * PAIR + labels % WIDTH
    return alphas[labels // WIDTH, end], alphas[labels // WIDTH, end + WIDTH]


@step
def _backward(
    arcs: Array, table: Array, frames: int, labels: int, alphas: Array, betas: Array, inverse_total: Scaled
) -> None:
    """Find beta for two cells at a time, and replace each arc's weight with its occupancy."""
    last = labels // WIDTH
    _clear(betas[1 - last % 2])
    for cell in range(last, -1, -1):
        # Row r is stored at r + WIDTH, so that the next cell's rows before 0 exist.
        beta, beta_after = betas[cell % 2], betas[1 - cell % 2]
        _clear(beta)
        for row in range(frames + WIDTH - 1, -1, -1):
            alpha, live = scaled.load(alphas[cell], row * PAIR), _live(row, cell, frames, labels)
            is_end = lane_ids() == (labels % WIDTH if cell == last and row == frames + labels % WIDTH else -1)
            value = splat(1.0, beta), where(is_end, 0.0, splat(ZERO, beta))
            for k in range(len(table)):
                landing = row + table[k, 0]
                onward = scaled.load(beta, (landing + table[k, 1] + WIDTH) * PAIR)
                if table[k, 1]:
                    onward = scaled.upper_neighbours(onward, scaled.load(beta_after, (landing + 1) * PAIR))
                at = ((cell * arcs.shape[1] + row) * len(table) + k) * WIDTH
                onward = scaled.multiply(onward, scaled.from_log2(where(live, load(arcs, at), ZERO)))
                store(arcs, at, scaled.share(alpha, onward, inverse_total))
                value = scaled.add(value, onward)
            scaled.store(beta, (row + WIDTH) * PAIR, value)


@step
def _scratch_length(table: Array, frames: int) -> int:
    longest = 0
    for k in range(len(table)):
        longest = max(longest, table[k, 0])
    return (frames + longest + 2 * WIDTH + 1) * PAIR


@kernel
def recursion_kernel(
    begin: int, end: int, arcs: Array, table: Array, sizes: Array, scales: Array, losses: Array,
    factor: float, zero_infinity: bool, needs_grad: bool,
) -> None:  # fmt: skip
    """Find the loss of a range of utterances and, with `needs_grad`, turn their weights into occupancies."""
    for b in range(begin, end):
        frames, labels = sizes[b, 0] + 0, sizes[b, 1] + 0  # Widened to int64.
        scratch = np.empty((labels // WIDTH + 3, _scratch_length(table, frames)), arcs.dtype)
        mantissa, exponent = _forward(arcs[b], table, frames, labels, scratch[2:], scratch[:2], False)
        loss, scales[b] = scaled.finalize_loss(mantissa, exponent, scales[b], zero_infinity)
        losses[b] = loss * factor
        if needs_grad and scales[b] > 0:
            inverse_total = splat(1 / mantissa, arcs), splat(-exponent, arcs)
            _backward(arcs[b], table, frames, labels, scratch[2:], scratch[:2], inverse_total)


@step
def _through(arcs: Array, alphas: Array, t: int, u: int, k: int) -> float:
    """The best score of a path up to and including arc k of node (t, u)."""
    cell, lane = u // WIDTH, u % WIDTH
    return alphas[cell, (t + lane) * PAIR + WIDTH + lane] + arcs[cell, t + lane, k, lane]


@kernel
def best_path_kernel(
    begin: int, end: int, arcs: Array, table: Array, sizes: Array, scales: Array, emitted: Array
) -> None:
    """Walk the best RNN-T path of a range of utterances back. A tie takes the blank, so labels come early."""
    for b in range(begin, end):
        frames, u = sizes[b, 0] + 0, sizes[b, 1] + 0  # Widened to int64.
        scratch = np.empty((u // WIDTH + 3, _scratch_length(table, frames)), arcs.dtype)
        own, alphas = arcs[b], scratch[2:]
        if scales[b] > 0 and _forward(own, table, frames, u, alphas, scratch[:2], True)[1] > ZERO:
            t = frames - 1
            while u > 0:
                if t == 0 or _through(own, alphas, t, u - 1, 1) > _through(own, alphas, t - 1, u, 0):
                    u -= 1
                    emitted[b, u] = t
                else:
                    t -= 1
