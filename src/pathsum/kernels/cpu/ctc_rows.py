"""CTC's stages that touch targets and the vocabulary axis: columns, weights and gradient."""

import numpy as np

from pathsum.kernels.cpu.launch import Array, kernel
from pathsum.kernels.cpu.memory import gather, load, store, store_some
from pathsum.kernels.cpu.powers import exp2
from pathsum.kernels.cpu.rows import NAN, fill, log2_softmax, normalisers, write_softmax
from pathsum.kernels.cpu.scaled import ZERO
from pathsum.kernels.cpu.simd import WIDTH, maximum, splat
from pathsum.kernels.cpu.targets import inspect_utterance


@kernel
def columns_kernel(
    targets: Array, frame_counts: Array, label_counts: Array, sizes: Array, tokens: Array, scales: Array,
    max_frames: int, vocabulary: int, blank: int, mean: bool,
) -> None:  # fmt: skip
    """Check every utterance, and list the token of each column. Unused columns sort last."""
    batch = len(sizes)
    for b in range(batch):
        frames, labels, _, bad = inspect_utterance(
            targets, b, frame_counts[b], label_counts[b], max_frames, vocabulary, blank, 0
        )
        sizes[b, 0], sizes[b, 1] = frames, labels
        scales[b] = NAN if bad else 1 / (max(labels, 1) * batch) if mean else 1.0
        tokens[b, 0] = blank
        for u in range(targets.shape[1]):
            tokens[b, u + 1] = targets[b, u] if u < labels else vocabulary


@kernel
def weights_kernel(
    begin: int, end: int, scores: Array, strides: tuple[int, int], vocabulary: int, from_logits: bool,
    sizes: Array, tokens: Array, norms: Array, weights: Array,
) -> None:  # fmt: skip
    """Write each column's weight in base 2, for a range of the B·T rows, while the row is in cache."""
    _, max_frames, columns = weights.shape
    picks = np.empty(columns + WIDTH, np.int32)
    for b in range(begin // max(max_frames, 1), -(-end // max(max_frames, 1))):
        used = sizes[b, 1] + 1
        for j in range(used + WIDTH):
            picks[j] = tokens[b, j if j < used else 0]
        for t in range(max(begin - b * max_frames, 0), min(end - b * max_frames, sizes[b, 0])):
            at = b * strides[0] + t * strides[1]
            peak, log_total = 0.0, 0.0
            if from_logits:
                peak, log_total = normalisers(scores, at, vocabulary)
                norms[b, t, 0], norms[b, t, 1] = peak, log_total
            for j in range(0, used, WIDTH):
                weight = maximum(ZERO, log2_softmax(gather(scores, at, picks, j), peak, log_total))
                store_some(weights, (b * max_frames + t) * columns + j, used - j, weight)


@kernel
def gradient_kernel(
    begin: int, end: int, scores: Array, strides: tuple[int, int], out: Array, out_strides: tuple[int, int],
    vocabulary: int, softmax: bool, incoming: Array,
    sizes: Array, tokens: Array, order: Array, scales: Array, norms: Array, occupancy: Array, masses: Array,
) -> None:  # fmt: skip
    """Write factor × (softmax − occupancy) for a range of the B·T rows.

    The dense term goes out first; then the target's distinct tokens are written again, each rounded once.
    """
    _, max_frames, columns = occupancy.shape
    distinct, slots = np.empty(columns + WIDTH, np.int32), np.empty(columns, np.uint32)
    mass, values = np.zeros(columns + WIDTH, occupancy.dtype), np.empty(columns + WIDTH, out.dtype)
    zeros = splat(0.0, mass)
    for b in range(begin // max(max_frames, 1), -(-end // max(max_frames, 1))):
        used, count = sizes[b, 1] + 1, 0
        for rank in range(used):
            token = tokens[b, order[b, rank]]
            if count == 0 or token != distinct[count - 1]:
                distinct[count] = token
                count += 1
            slots[order[b, rank]] = count - 1
        for j in range(count, count + WIDTH):
            distinct[j] = 0
        factor = scales[b] * incoming[b]
        for t in range(max(begin - b * max_frames, 0), min(end - b * max_frames, max_frames)):
            at, place = b * strides[0] + t * strides[1], b * out_strides[0] + t * out_strides[1]
            if t >= sizes[b, 0] or scales[b] == 0:
                fill(out, place, vocabulary, zeros)
                continue
            if softmax:
                write_softmax(out, place, scores, at, vocabulary, norms[b, t, 0], norms[b, t, 1], factor)
            else:
                fill(out, place, vocabulary, zeros * factor)
            for j in range(used):
                mass[slots[j]] += occupancy[b, t, j]
            for j in range(0, count, WIDTH):
                dense = zeros
                if softmax:
                    dense = exp2(log2_softmax(gather(scores, at, distinct, j), norms[b, t, 0], norms[b, t, 1]))
                store(values, j, (dense - load(mass, j) / max(masses[b, t], 2.0**-100)) * factor)
                store(mass, j, zeros)
            for j in range(count):
                out[np.uint64(place + distinct[j])] = values[j]
