"""CTC on the CPU: the kernels that read targets and scores, then the order of the stages."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pathsum.kernels.common.cpu.launch import (
    Array,
    array,
    flat,
    int64_array,
    kernel,
    parallel_for,
    step,
    use_huge_pages,
)
from pathsum.kernels.common.cpu.memory import gather, load, store, store_masked
from pathsum.kernels.common.cpu.powers import exp2
from pathsum.kernels.common.cpu.rows import NAN, fill, log2_softmax, normalisers, write_softmax
from pathsum.kernels.common.cpu.scaled import ZERO
from pathsum.kernels.common.cpu.simd import WIDTH, maximum, splat
from pathsum.kernels.common.cpu.targets import inspect_utterance, set_alarm_if_bad
from pathsum.kernels.common.layout import gradient_like
from pathsum.kernels.ctc.cpu_recursion import recursion_kernel
from pathsum.kernels.ctc.layout import FIRST_COLUMN, FRAMES, LABELS, CtcConfig
from pathsum.kernels.packing.cpu import rows_of


@step
def _adds_up(lengths: Array, total: int) -> bool:
    for length in lengths:
        if not 0 <= length <= total:
            return False
        total -= length
    return total == 0


@kernel
def columns_kernel(
    targets: Array, concatenated: bool, input_lengths: Array, target_lengths: Array,
    sizes: Array, scales: Array, tokens: Array,
    max_frames: int, max_labels: int, vocabulary: int, blank: int, mean: bool,
) -> None:  # fmt: skip
    """Check every utterance, and list the token of each column. Concatenated targets come as one row.

    If their lengths do not add up, every start is unknown, and so every utterance is bad.
    """
    batch, start, first = len(scales), 0, 0
    is_located = not concatenated or _adds_up(target_lengths, targets.shape[1])
    for b in range(batch):
        row, length = targets[0, start:] if concatenated else targets[b], target_lengths[b] if is_located else -1
        frames, labels, _, bad = inspect_utterance(
            row.reshape(1, len(row)), 0, input_lengths[b], length, max_frames, vocabulary, blank, 0
        )
        labels = min(labels, max_labels)
        sizes[b, FRAMES], sizes[b, LABELS], sizes[b, FIRST_COLUMN], tokens[first] = frames, labels, first, blank
        scales[b] = NAN if bad else 1 / (max(labels, 1) * batch) if mean else 1.0
        for u in range(labels):
            tokens[first + 1 + u] = row[u]
        start, first = start + max(length, 0), first + labels + 1


@kernel
def logprobs_kernel(
    begin: int, end: int, scores: Array, strides: tuple[int, int], vocabulary: int, max_labels: int,
    from_logits: bool, sizes: Array, tokens: Array, norms: Array, weights: Array,
) -> None:  # fmt: skip
    """Write each column's weight in base 2, for a range of the B·T rows, while the row is in cache."""
    picks, max_frames = np.empty(max_labels + 1 + WIDTH, np.int32), norms.shape[1]
    for b in range(begin // max(max_frames, 1), -(-end // max(max_frames, 1))):
        used, first = sizes[b, LABELS] + 1, sizes[b, FIRST_COLUMN]
        for j in range(used + WIDTH):
            picks[j] = tokens[first + (j if j < used else 0)]
        for t in range(max(begin - b * max_frames, 0), min(end - b * max_frames, sizes[b, FRAMES])):
            at = b * strides[0] + t * strides[1]
            peak, log_total = 0.0, 0.0
            if from_logits:
                peak, log_total = normalisers(scores, at, vocabulary)
                norms[b, t, 0], norms[b, t, 1] = peak, log_total
            for j in range(0, used, WIDTH):
                weight = maximum(ZERO, log2_softmax(gather(scores, at, picks, j), peak, log_total))
                store_masked(weights, first * max_frames + t * used + j, used - j, weight)


@kernel
def gradient_kernel(
    begin: int, end: int, scores: Array, strides: tuple[int, int], out: Array, out_strides: tuple[int, int],
    vocabulary: int, max_labels: int, softmax: bool, grad_output: Array, grad_output_b: int,
    sizes: Array, scales: Array, norms: Array, masses: Array, tokens: Array, occupancy: Array,
) -> None:  # fmt: skip
    """Write factor × (softmax − occupancy) for a range of the B·T rows.

    The dense term goes out first; then the target's distinct tokens are written again, each rounded once.
    """
    max_frames, columns = norms.shape[1], max_labels + 1
    distinct, slots = np.empty(columns + WIDTH, np.int32), np.empty(columns, np.uint32)
    slot_of = np.empty(vocabulary, np.int32)  # An entry counts only if `distinct` confirms it.
    mass, values = np.empty(columns + WIDTH, scales.dtype), np.empty(columns + WIDTH, out.dtype)
    zeros = splat(0.0, mass)
    fill(mass, 0, len(mass), zeros)
    for b in range(begin // max(max_frames, 1), -(-end // max(max_frames, 1))):
        used, first, count = sizes[b, LABELS] + 1, sizes[b, FIRST_COLUMN], 0
        for j in range(used):
            token = tokens[first + j]
            if not (0 <= slot_of[token] < count and distinct[slot_of[token]] == token):
                slot_of[token], distinct[count] = count, token
                count += 1
            slots[j] = slot_of[token]
        for j in range(count, count + WIDTH):
            distinct[j] = 0
        factor = scales[b] * grad_output[b * grad_output_b]
        for t in range(max(begin - b * max_frames, 0), min(end - b * max_frames, max_frames)):
            at, out_at = b * strides[0] + t * strides[1], b * out_strides[0] + t * out_strides[1]
            if t >= sizes[b, FRAMES] or scales[b] == 0:
                fill(out, out_at, vocabulary, zeros)
                continue
            peak, log_total, row = norms[b, t, 0], norms[b, t, 1], first * max_frames + t * used
            if softmax:
                write_softmax(out, out_at, scores, at, vocabulary, peak, log_total, factor)
            else:
                fill(out, out_at, vocabulary, zeros * factor)
            for j in range(used):
                mass[slots[j]] += occupancy[np.uint64(row + j)]
            for j in range(0, count, WIDTH):
                dense = exp2(log2_softmax(gather(scores, at, distinct, j), peak, log_total)) if softmax else zeros
                store(values, j, (dense - load(mass, j) / max(masses[b, t], 2.0**-100)) * factor)
                store(mass, j, zeros)
            for j in range(count):
                out[np.uint64(out_at + distinct[j])] = values[j]


class Workspace(NamedTuple):
    """The state's parts, as arrays."""

    sizes: Array
    scales: Array
    norms: Array
    masses: Array
    tokens: Array
    occupancy: Array


def _workspace(state: Tensor, config: CtcConfig) -> Workspace:
    memory, (batch, max_frames), (scales, norms, masses, tokens, occupancy) = array(state), config[:2], config.offsets()
    return Workspace(
        np.ndarray((batch, 3), np.int64, memory),
        memory[scales : scales + batch],
        memory[norms:masses].reshape(batch, max_frames, 2),
        memory[masses:tokens].reshape(batch, max_frames),
        memory[tokens:occupancy].view(np.int32),
        memory[occupancy:],
    )


def prepare(
    targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, state: Tensor, config: CtcConfig,
    alarm: Tensor | None,
) -> Workspace:  # fmt: skip
    """Read the targets, padded or concatenated, into the state. A bad utterance gets a NaN scale and sets `alarm`."""
    workspace, labels = _workspace(use_huge_pages(state), config), int64_array(targets)
    columns_kernel(
        labels[None] if labels.ndim == 1 else labels, labels.ndim == 1,
        int64_array(input_lengths), int64_array(target_lengths), workspace.sizes, workspace.scales, workspace.tokens,
        config.frames, config.max_labels, config.vocabulary, config.blank, config.reduction == "mean",
    )  # fmt: skip
    set_alarm_if_bad(alarm, workspace.scales)
    return workspace


def forward(scores: Tensor, state: Tensor, workspace: Workspace, config: CtcConfig) -> Tensor:
    """Fill a prepared state, and return the reduced loss."""
    batch, max_frames, vocabulary, max_labels, capacity, _, from_logits, _, reduction, zero_infinity, needs_grad = (
        config
    )
    sizes, scales, norms, masses, tokens, occupancy = workspace
    weights = occupancy if needs_grad else np.empty(max_frames * capacity, scales.dtype)
    (memory, strides), rows = rows_of(scores), batch * max_frames
    parallel_for(
        logprobs_kernel, rows, len(weights) + from_logits * rows * vocabulary, memory, config.batch_major(strides),
        vocabulary, max_labels, from_logits, sizes, tokens, norms, weights,
    )  # fmt: skip
    losses = np.empty(batch, scales.dtype)
    parallel_for(
        recursion_kernel, batch, 8 * len(weights),
        weights, sizes, scales, tokens, masses, losses, needs_grad, zero_infinity,
    )  # fmt: skip
    return torch.from_numpy(losses if reduction == "none" else np.array(sum(losses.tolist()), losses.dtype))


def gradient(scores: Tensor, grad_output: Tensor, state: Tensor, config: CtcConfig) -> Tensor:
    """grad_output × scale × (softmax − occupancy), shaped like the scores. Only logits have the softmax."""
    batch, max_frames, vocabulary, max_labels, capacity, _, softmax = config[:7]
    result = use_huge_pages(gradient_like(scores))
    out, out_strides = rows_of(result)
    memory, strides = rows_of(scores) if softmax else (out, out_strides)
    parallel_for(
        gradient_kernel, batch * max_frames, max_frames * (batch * vocabulary + capacity),
        memory, config.batch_major(strides), out, config.batch_major(out_strides),
        vocabulary, max_labels, softmax, flat(grad_output), sum(grad_output.stride()), *_workspace(state, config),
    )  # fmt: skip
    return result
