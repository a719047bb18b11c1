"""CTC's recursion and occupancies, on each utterance's T×(L+1) weights.

Lane u holds two states, the blank before label u and that label. A frame's states are a row of
cells, each CELL floats: a vector of blanks, then one of labels, both `scaled`.
"""

import math

import numpy as np

from pathsum.kernels.common.cpu import scaled
from pathsum.kernels.common.cpu.launch import Array, kernel, step
from pathsum.kernels.common.cpu.memory import load, load_masked, store_masked
from pathsum.kernels.common.cpu.rows import NAN
from pathsum.kernels.common.cpu.scaled import ZERO
from pathsum.kernels.common.cpu.simd import WIDTH, reduce_sum, splat
from pathsum.kernels.ctc import layout

CELL = 4 * WIDTH
LABELS = 2 * WIDTH
"""Where a cell's labels begin."""
MIN_CHUNK = 16


@step
def _start(row: Array, u: int, labels: int) -> None:
    """Put all the mass on blank u."""
    for cell in range(labels // WIDTH + 1):
        scaled.store(row, cell * CELL, scaled.zero(row))
        scaled.store(row, cell * CELL + LABELS, scaled.zero(row))
    row[u // WIDTH * CELL + WIDTH + u % WIDTH] = 0


@step
def _advance(alpha: Array, after: Array, arrived: Array, weights: Array, at: int, may_skip: Array, labels: int) -> None:
    """One frame forward. `arrived` takes the sums before the frame's weights, and `after` those after."""
    blank_weight = scaled.from_log2(splat(weights[at], alpha))
    previous = scaled.zero(alpha)
    for u in range(0, labels + 1, WIDTH):
        blank, label = scaled.load(alpha, 4 * u), scaled.load(alpha, 4 * u + LABELS)
        into_blank = scaled.add(blank, scaled.lower_neighbours(previous, label))
        into_label = scaled.add(label, scaled.choose(load(may_skip, u) > 0, into_blank, blank))
        label_weight = scaled.from_log2(load_masked(weights, at + 1 + u, labels - u, ZERO))
        scaled.store(arrived, 4 * u, into_blank)
        scaled.store(arrived, 4 * u + LABELS, into_label)
        scaled.store(after, 4 * u, scaled.multiply(into_blank, blank_weight))
        scaled.store(after, 4 * u + LABELS, scaled.multiply(into_label, label_weight))
        previous = label


@step
def _retreat(
    beta: Array, arrived: Array, weights: Array, at: int, may_skip: Array, labels: int, inverse_total: scaled.Scaled
) -> float:
    """One frame backward, in place. The frame's occupancies replace its weights; return their sum."""
    blank_weight = scaled.from_log2(splat(weights[at], beta))
    following = scaled.zero(beta)
    in_blank = in_labels = splat(0.0, beta)
    for u in range(labels - labels % WIDTH, -1, -WIDTH):
        blank, label = scaled.load(beta, 4 * u), scaled.load(beta, 4 * u + LABELS)
        from_blank = scaled.add(blank, label)
        offered = scaled.choose(load(may_skip, u) > 0, from_blank, blank)
        label_weight = scaled.from_log2(load_masked(weights, at + 1 + u, labels - u, ZERO))
        label = scaled.multiply(scaled.add(label, scaled.upper_neighbours(offered, following)), label_weight)
        blank = scaled.multiply(from_blank, blank_weight)
        scaled.store(beta, 4 * u, blank)
        scaled.store(beta, 4 * u + LABELS, label)
        in_blank += scaled.share(scaled.load(arrived, 4 * u), blank, inverse_total)
        in_label = scaled.share(scaled.load(arrived, 4 * u + LABELS), label, inverse_total)
        store_masked(weights, at + 1 + u, labels - u, in_label)
        in_labels += in_label
        following = offered
    weights[at] = reduce_sum(in_blank)
    return weights[at] + reduce_sum(in_labels)


@step
def _total(alpha: Array, labels: int) -> tuple[float, float]:
    """The mass in the last blank and label, or NaN if any lane has met one: it never leaves its lane."""
    check = splat(0.0, alpha)
    for u in range(0, labels + 1, WIDTH):
        check += load(alpha, 4 * u) + load(alpha, 4 * u + LABELS)
    if math.isnan(reduce_sum(check)):
        return NAN, 0.0
    blank = labels // WIDTH * CELL + labels % WIDTH
    label = (labels - 1) // WIDTH * CELL + (labels - 1) % WIDTH + LABELS if labels else LABELS
    exponent = max(alpha[blank + WIDTH], alpha[label + WIDTH]) + 0.0
    in_blank = alpha[blank] * math.pow(2.0, alpha[blank + WIDTH] - exponent)
    return in_blank + alpha[label] * math.pow(2.0, alpha[label + WIDTH] - exponent), exponent


@kernel
def recursion_kernel(
    begin: int, end: int, weights: Array, sizes: Array, scales: Array, tokens: Array,
    masses: Array, losses: Array, needs_grad: bool, zero_infinity: bool,
) -> None:  # fmt: skip
    """Find the loss of a range of utterances and, with `needs_grad`, turn their weights into occupancies.

    Alpha is kept once a chunk of about √T frames and replayed beside beta, so the states stay in cache.
    """
    for b in range(begin, end):
        frames, labels, first = sizes[b, layout.FRAMES], sizes[b, layout.LABELS], sizes[b, layout.FIRST_COLUMN]
        base, columns, lanes = first * masses.shape[1], labels + 1, (labels // WIDTH + 1) * WIDTH
        chunk = max(int(math.sqrt(frames)), MIN_CHUNK)
        chunks = -(-frames // chunk)
        may_skip = np.empty(lanes, np.int32)
        for u in range(lanes):
            may_skip[u] = u < labels and tokens[first + u + 1] != tokens[first + u]
        checkpoints = np.empty((chunks + 1 if needs_grad else 1, 4 * lanes), weights.dtype)
        history = np.empty((chunk + 1 if needs_grad else 1, 4 * lanes), weights.dtype)
        _start(checkpoints[0], 0, labels)
        for t in range(frames):
            source, target = (-(-t // chunk), t // chunk + 1) if needs_grad else (0, 0)
            _advance(
                checkpoints[source], checkpoints[target], history[0], weights, base + t * columns, may_skip, labels
            )

        mantissa, exponent = _total(checkpoints[-1], labels)
        losses[b], scales[b] = scaled.finalize_loss(mantissa, exponent, scales[b], zero_infinity)
        if not (needs_grad and scales[b] > 0):
            continue

        beta = history[chunk]
        _start(beta, labels, labels)
        inverse_total = splat(1 / mantissa, beta), splat(-exponent, beta)
        for c in range(chunks - 1, -1, -1):
            count, at = min(chunk, frames - c * chunk), base + c * chunk * columns
            for i in range(count):
                _advance(checkpoints[c], checkpoints[c], history[i], weights, at + i * columns, may_skip, labels)
            for i in range(count - 1, -1, -1):
                mass = _retreat(beta, history[i], weights, at + i * columns, may_skip, labels, inverse_total)
                masses[b, c * chunk + i] = mass
