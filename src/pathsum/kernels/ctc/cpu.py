"""CTC on the CPU: the kernels that read targets and scores, then the order of the stages."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pathsum.kernels.common.cpu.launch import Array, array, flat, int64_array, kernel, parallel_for, use_huge_pages
from pathsum.kernels.common.cpu.memory import gather, load, store, store_masked
from pathsum.kernels.common.cpu.powers import exp2
from pathsum.kernels.common.cpu.rows import NAN, fill, log2_softmax, normalisers, write_softmax
from pathsum.kernels.common.cpu.scaled import ZERO
from pathsum.kernels.common.cpu.simd import WIDTH, maximum, splat
from pathsum.kernels.common.cpu.targets import inspect_utterance
from pathsum.kernels.common.layout import gradient_like
from pathsum.kernels.ctc.cpu_recursion import recursion_kernel
from pathsum.kernels.ctc.layout import FRAMES, LABELS, TOKENS, CtcConfig
from pathsum.kernels.packing.cpu import rows_of


@kernel
def columns_kernel(
    targets: Array, input_lengths: Array, target_lengths: Array, ints: Array, scales: Array,
    max_frames: int, vocabulary: int, blank: int, mean: bool,
) -> None:  # fmt: skip
    """Check every utterance, and list the token of each column."""
    batch = len(scales)
    for b in range(batch):
        frames, labels, _, bad = inspect_utterance(
            targets, b, input_lengths[b], target_lengths[b], max_frames, vocabulary, blank, 0
        )
        ints[b, FRAMES], ints[b, LABELS], ints[b, TOKENS] = frames, labels, blank
        scales[b] = NAN if bad else 1 / (max(labels, 1) * batch) if mean else 1.0
        for u in range(labels):
            ints[b, TOKENS + 1 + u] = targets[b, u]


@kernel
def logprobs_kernel(
    begin: int, end: int, scores: Array, strides: tuple[int, int], max_frames: int, vocabulary: int, columns: int,
    from_logits: bool, ints: Array, records: Array, norms: int, weights: Array, first: int,
) -> None:  # fmt: skip
    """Write each column's weight in base 2, for a range of the B·T rows, while the row is in cache."""
    picks = np.empty(columns + WIDTH, np.int32)
    for b in range(begin // max(max_frames, 1), -(-end // max(max_frames, 1))):
        used, own = ints[b, LABELS] + 1, weights[b]
        for j in range(used + WIDTH):
            picks[j] = ints[b, TOKENS + (j if j < used else 0)]
        for t in range(max(begin - b * max_frames, 0), min(end - b * max_frames, ints[b, FRAMES])):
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
    max_frames: int, vocabulary: int, columns: int, softmax: bool, grad_output: Array, grad_output_b: int,
    scales: Array, ints: Array, records: Array, offsets: tuple[int, int, int, int],
) -> None:  # fmt: skip
    """Write factor × (softmax − occupancy) for a range of the B·T rows.

    The dense term goes out first; then the target's distinct tokens are written again, each rounded once.
    """
    norms, masses, occupancy, _ = offsets
    distinct, slots = np.empty(columns + WIDTH, np.int32), np.empty(columns, np.uint32)
    slot_of = np.empty(vocabulary, np.int32)  # An entry counts only if `distinct` confirms it.
    mass, values = np.empty(columns + WIDTH, records.dtype), np.empty(columns + WIDTH, out.dtype)
    zeros = splat(0.0, mass)
    fill(mass, 0, len(mass), zeros)
    for b in range(begin // max(max_frames, 1), -(-end // max(max_frames, 1))):
        used, count, record = ints[b, LABELS] + 1, 0, records[b]
        for j in range(used):
            token = ints[b, TOKENS + j]
            if not (0 <= slot_of[token] < count and distinct[slot_of[token]] == token):
                slot_of[token], distinct[count] = count, token
                count += 1
            slots[j] = slot_of[token]
        for j in range(count, count + WIDTH):
            distinct[j] = 0
        factor = scales[b] * grad_output[b * grad_output_b]
        for t in range(max(begin - b * max_frames, 0), min(end - b * max_frames, max_frames)):
            at, out_at = b * strides[0] + t * strides[1], b * out_strides[0] + t * out_strides[1]
            if t >= ints[b, FRAMES] or scales[b] == 0:
                fill(out, out_at, vocabulary, zeros)
                continue
            peak, log_total, row = record[norms + 2 * t], record[norms + 2 * t + 1], occupancy + t * columns
            if softmax:
                write_softmax(out, out_at, scores, at, vocabulary, peak, log_total, factor)
            else:
                fill(out, out_at, vocabulary, zeros * factor)
            for j in range(used):
                mass[slots[j]] += record[np.uint64(row + j)]
            for j in range(0, count, WIDTH):
                dense = exp2(log2_softmax(gather(scores, at, distinct, j), peak, log_total)) if softmax else zeros
                store(values, j, (dense - load(mass, j) / max(record[masses + t], 2.0**-100)) * factor)
                store(mass, j, zeros)
            for j in range(count):
                out[np.uint64(out_at + distinct[j])] = values[j]


class Workspace(NamedTuple):
    """The state as arrays: its scales, and its records as floats and as integers."""

    scales: Array
    records: Array
    ints: Array


def _workspace(state: Tensor, batch: int, pitch: int) -> Workspace:
    memory = array(state)
    records = memory[batch + 1 :].reshape(batch, pitch)
    return Workspace(memory[:batch], records, records.view(np.int32))


def prepare(
    targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, state: Tensor, config: CtcConfig
) -> Workspace:
    """Read the targets into the state. A bad utterance's scale becomes NaN."""
    workspace = _workspace(use_huge_pages(state), config.batch, config.offsets()[3])
    columns_kernel(
        int64_array(targets), int64_array(input_lengths), int64_array(target_lengths), workspace.ints, workspace.scales,
        config.frames, config.vocabulary, config.blank, config.reduction == "mean",
    )  # fmt: skip
    return workspace


def forward(scores: Tensor, state: Tensor, workspace: Workspace, config: CtcConfig) -> Tensor:
    """Fill a prepared state, and return the reduced loss."""
    batch, max_frames, vocabulary, columns, _, from_logits, _, reduction, zero_infinity, needs_grad = config
    (norms, masses, first, _), (scales, records, ints) = config.offsets(), workspace
    weights, first = (records, first) if needs_grad else (np.empty((batch, max_frames * columns), scales.dtype), 0)
    (memory, strides), rows = rows_of(scores), batch * max_frames
    parallel_for(
        logprobs_kernel, rows, rows * (columns + from_logits * vocabulary), memory, config.batch_major(strides),
        max_frames, vocabulary, columns, from_logits, ints, records, norms, weights, first,
    )  # fmt: skip
    losses = np.empty(batch, scales.dtype)
    parallel_for(
        recursion_kernel, batch, 8 * rows * columns,
        weights, first, columns, ints, scales, records, masses, losses, needs_grad, zero_infinity,
    )  # fmt: skip
    return torch.from_numpy(losses if reduction == "none" else np.array(sum(losses.tolist()), losses.dtype))


def gradient(scores: Tensor, grad_output: Tensor, state: Tensor, config: CtcConfig) -> Tensor:
    """grad_output × scale × (softmax − occupancy), shaped like the scores. Only logits have the softmax."""
    batch, max_frames, vocabulary, columns, _, softmax = config[:6]
    result, offsets, rows = use_huge_pages(gradient_like(scores)), config.offsets(), batch * max_frames
    out, out_strides = rows_of(result)
    memory, strides = rows_of(scores) if softmax else (out, out_strides)
    scales, records, ints = _workspace(state, batch, offsets[3])
    parallel_for(
        gradient_kernel, rows, rows * (vocabulary + columns),
        memory, config.batch_major(strides), out, config.batch_major(out_strides),
        max_frames, vocabulary, columns, softmax, flat(grad_output), sum(grad_output.stride()),
        scales, ints, records, offsets,
    )  # fmt: skip
    return result
