"""CTC's stages that touch targets and the vocabulary axis: columns, weights and gradient."""

import numpy as np

from pathsum.kernels.common.cpu.launch import Array, kernel
from pathsum.kernels.common.cpu.memory import gather, load, store, store_masked
from pathsum.kernels.common.cpu.powers import exp2
from pathsum.kernels.common.cpu.rows import NAN, fill, log2_softmax, normalisers, write_softmax
from pathsum.kernels.common.cpu.scaled import ZERO
from pathsum.kernels.common.cpu.simd import WIDTH, maximum, splat
from pathsum.kernels.common.cpu.targets import inspect_utterance
from pathsum.kernels.ctc.layout import FRAMES, LABELS, TOKENS


@kernel
def columns_kernel(
    targets: Array, frame_counts: Array, label_counts: Array, wholes: Array, scales: Array,
    max_frames: int, vocabulary: int, blank: int, mean: bool,
) -> None:  # fmt: skip
    """Check every utterance, and list the token of each column."""
    batch = len(scales)
    for b in range(batch):
        frames, labels, _, bad = inspect_utterance(
            targets, b, frame_counts[b], label_counts[b], max_frames, vocabulary, blank, 0
        )
        wholes[b, FRAMES], wholes[b, LABELS], wholes[b, TOKENS] = frames, labels, blank
        scales[b] = NAN if bad else 1 / (max(labels, 1) * batch) if mean else 1.0
        for u in range(labels):
            wholes[b, TOKENS + 1 + u] = targets[b, u]


@kernel
def weights_kernel(
    begin: int, end: int, scores: Array, strides: tuple[int, int], max_frames: int, vocabulary: int, columns: int,
    from_logits: bool, wholes: Array, records: Array, norms: int, weights: Array, first: int,
) -> None:  # fmt: skip
    """Write each column's weight in base 2, for a range of the B·T rows, while the row is in cache."""
    picks = np.empty(columns + WIDTH, np.int32)
    for b in range(begin // max(max_frames, 1), -(-end // max(max_frames, 1))):
        used, own = wholes[b, LABELS] + 1, weights[b]
        for j in range(used + WIDTH):
            picks[j] = wholes[b, TOKENS + (j if j < used else 0)]
        for t in range(max(begin - b * max_frames, 0), min(end - b * max_frames, wholes[b, FRAMES])):
            at = b * strides[0] + t * strides[1]
            peak, log_total = 0.0, 0.0
            if from_logits:
                peak, log_total = normalisers(scores, at, vocabulary)
                records[b, norms + 2 * t], records[b, norms + 2 * t + 1] = peak, log_total
            for j in range(0, used, WIDTH):
                weight = maximum(ZERO, log2_softmax(gather(scores, at, picks, j), peak, log_total))
                store_masked(own, first + t * columns + j, used - j, weight)


@kernel
def gradient_kernel(
    begin: int, end: int, scores: Array, strides: tuple[int, int], out: Array, out_strides: tuple[int, int],
    max_frames: int, vocabulary: int, columns: int, softmax: bool,
    incoming: Array, incoming_b: int, scales: Array, wholes: Array, records: Array, places: tuple[int, int, int, int],
) -> None:  # fmt: skip
    """Write factor × (softmax − occupancy) for a range of the B·T rows.

    The dense term goes out first; then the target's distinct tokens are written again, each rounded once.
    """
    norms, masses, occupancy, _ = places
    distinct, slots = np.empty(columns + WIDTH, np.int32), np.empty(columns, np.uint32)
    slot_of = np.empty(vocabulary, np.int32)  # An entry counts only if `distinct` confirms it.
    mass, values = np.empty(columns + WIDTH, records.dtype), np.empty(columns + WIDTH, out.dtype)
    zeros = splat(0.0, mass)
    fill(mass, 0, len(mass), zeros)
    for b in range(begin // max(max_frames, 1), -(-end // max(max_frames, 1))):
        used, count, record = wholes[b, LABELS] + 1, 0, records[b]
        for j in range(used):
            token = wholes[b, TOKENS + j]
            if not (0 <= slot_of[token] < count and distinct[slot_of[token]] == token):
                slot_of[token], distinct[count] = count, token
                count += 1
            slots[j] = slot_of[token]
        for j in range(count, count + WIDTH):
            distinct[j] = 0
        factor = scales[b] * incoming[b * incoming_b]
        for t in range(max(begin - b * max_frames, 0), min(end - b * max_frames, max_frames)):
            at, place = b * strides[0] + t * strides[1], b * out_strides[0] + t * out_strides[1]
            if t >= wholes[b, FRAMES] or scales[b] == 0:
                fill(out, place, vocabulary, zeros)
                continue
            peak, log_total, row = record[norms + 2 * t], record[norms + 2 * t + 1], occupancy + t * columns
            if softmax:
                write_softmax(out, place, scores, at, vocabulary, peak, log_total, factor)
            else:
                fill(out, place, vocabulary, zeros * factor)
            for j in range(used):
                mass[slots[j]] += record[np.uint64(row + j)]
            for j in range(0, count, WIDTH):
                dense = exp2(log2_softmax(gather(scores, at, distinct, j), peak, log_total)) if softmax else zeros
                store(values, j, (dense - load(mass, j) / max(record[masses + t], 2.0**-100)) * factor)
                store(mass, j, zeros)
            for j in range(count):
                out[np.uint64(place + distinct[j])] = values[j]
