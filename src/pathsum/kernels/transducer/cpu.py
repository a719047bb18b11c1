"""Transducers on the CPU: the kernels that read targets and logits, then the order of the stages.

`table` holds a `layout.Step` in each row: frames, labels, below_blank, duration.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from pathsum.kernels.common.cpu.launch import Array, array, int64_array, kernel, parallel_for, step, use_huge_pages
from pathsum.kernels.common.cpu.memory import load, load_masked, load_scalar, store, store_masked
from pathsum.kernels.common.cpu.powers import exp2
from pathsum.kernels.common.cpu.rows import INF, LOG2_E, NAN, fill, log2_softmax, normalisers
from pathsum.kernels.common.cpu.scaled import ZERO
from pathsum.kernels.common.cpu.simd import WIDTH, Lanes, maximum, minimum, splat
from pathsum.kernels.common.cpu.targets import inspect_utterance, set_alarm_if_bad
from pathsum.kernels.common.layout import negligible_occupancy
from pathsum.kernels.packing.cpu import rows_of
from pathsum.kernels.transducer.cpu_recursion import best_path_kernel, recursion_kernel
from pathsum.kernels.transducer.layout import SKEW, Step, TransducerConfig, TransducerState

Strides = tuple[int, int, int]


@kernel
def sizes_kernel(
    targets: Array, input_lengths: Array, target_lengths: Array, sizes: Array, scales: Array,
    max_frames: int, max_labels: int, vocabulary: int, blank: int, big_blanks: int, share: float,
) -> None:  # fmt: skip
    """Check every utterance."""
    for b in range(len(sizes)):
        labels = target_lengths[b] if target_lengths[b] <= max_labels else -1
        sizes[b, 0], sizes[b, 1], _, bad = inspect_utterance(
            targets, b, input_lengths[b], labels, max_frames, vocabulary, blank, big_blanks
        )
        scales[b] = NAN if bad else share


@step
def _own_nodes(row: int, node_ids: Array, norms: Array) -> tuple[int, int, int, int, int]:
    """The utterance, the frame and the range of positions of a frame's nodes, or of one of `node_ids`.

    Last comes what to add to a position for its row. A row that is no node gets a frame past the end.
    """
    if not len(node_ids):
        return row // norms.shape[1], row % norms.shape[1], 0, norms.shape[2], 0
    if node_ids[row] < 0:
        return 0, norms.shape[1], 0, 1, row
    frame, u = divmod(node_ids[row], norms.shape[2])
    return frame // norms.shape[1], frame % norms.shape[1], u, u + 1, row - u


@step
def _row_at(strides: Strides, b: int, t: int, row: int) -> int:
    return b * strides[0] + t * strides[1] + row * strides[2]


@kernel
def logprobs_kernel(
    begin: int, end: int, node_ids: Array, logits: Array, strides: Strides, duration_logits: Array,
    duration_strides: Strides, vocabulary: int, durations: int, targets: Array, table: Array, blank: int,
    softmax: bool, sigma: float, delay_penalty: float,
    sizes: Array, scales: Array, norms: Array, arcs: Array,
) -> None:  # fmt: skip
    """Weigh, in base 2, the arcs that leave a range of the B·T frames, or of `node_ids`.

    An arc that does not exist weighs ZERO. NaN goes no further than the utterance's scale.
    """
    for row in range(begin, end):
        b, t, first, last, shift = _own_nodes(row, node_ids, norms)
        frames, labels = sizes[b, 0], sizes[b, 1]
        delay = delay_penalty * ((frames - 1) / 2 - t)
        for u in range(first, min(last, labels + 1) if t < frames else 0):
            at, length_at = _row_at(strides, b, t, u + shift), _row_at(duration_strides, b, t, u + shift)
            peak, log_total = normalisers(logits, at, vocabulary) if softmax else (0.0, 0.0)
            norms[b, t, u, 0], norms[b, t, u, 1] = peak, log_total
            length_peak, length_total = normalisers(duration_logits, length_at, durations) if durations else (0.0, 0.0)
            is_valid = log_total + length_total < INF
            for k in range(len(table)):
                is_label, weight = table[k, 1], ZERO
                if t + table[k, 0] < frames + (u == labels and not is_label) and u + is_label <= labels:
                    score = load_scalar(logits, at + (targets[b, u] if is_label else blank - table[k, 2])) - peak
                    if durations:
                        score += load_scalar(duration_logits, length_at + table[k, 3]) - length_peak
                    weight = (score - sigma + is_label * delay) * LOG2_E - log_total - length_total
                    # Rounded weights add up exactly in the float64 arcs of a best path, so ties stay ties.
                    weight = norms.dtype.type(weight)
                    is_valid &= weight < INF
                arcs[b, u // WIDTH, t + u % WIDTH, k, u % WIDTH] = weight if weight > ZERO else ZERO
            if not is_valid:
                scales[b] = NAN


@step
def _difference(x: Lanes, mass: Lanes, norm: tuple[float, float], total: float, bound: float) -> Lanes:
    return minimum(maximum(exp2(log2_softmax(x, norm[0], norm[1])) * total - mass, -bound), bound)


@step
def _write_row(
    out: Array, out_at: int, logits: Array, at: int, count: int, mass: Array, first: int,
    norm: tuple[float, float], total: float, bound: float, factor: float,
) -> None:  # fmt: skip
    """factor × clip(total × softmax − mass). The logits are read only if `total` is not 0."""
    whole, nothing = count - count % WIDTH, splat(-INF, mass)
    for i in range(0, whole, WIDTH):
        x = load(logits, at + i) if total else nothing
        store(out, out_at + i, _difference(x, load(mass, first + i), norm, total, bound) * factor)
    if whole < count:
        x = load_masked(logits, at + whole, count - whole if total else 0, -INF)
        store_masked(
            out, out_at + whole, count - whole, _difference(x, load(mass, first + whole), norm, total, bound) * factor
        )


@kernel
def gradient_kernel(
    begin: int, end: int, node_ids: Array,
    logits: Array, strides: Strides, duration_logits: Array, duration_strides: Strides,
    out: Array, out_strides: Strides, duration_out: Array, duration_out_strides: Strides,
    vocabulary: int, durations: int, targets: Array, table: Array, blank: int, softmax: bool,
    fastemit: float, clamp: float, negligible: float, grad_output: Array,
    sizes: Array, scales: Array, norms: Array, arcs: Array,
) -> None:  # fmt: skip
    """Write the gradient of a range of the B·T frames, or of `node_ids`: each element once, after its only read.

    So `out` may be the logits. A node of negligible occupancy is not read: its softmax counts as 0.
    """
    mass = np.zeros(vocabulary + durations + WIDTH, norms.dtype)
    zeros = splat(0.0, mass)
    for row in range(begin, end):
        b, t, first, last, shift = _own_nodes(row, node_ids, norms)
        labels, factor = sizes[b, 1], scales[b] * grad_output[b]
        for u in range(first, last):
            at, out_at = _row_at(strides, b, t, u + shift), _row_at(out_strides, b, t, u + shift)
            length_out_at = _row_at(duration_out_strides, b, t, u + shift)
            in_all, is_live = 0.0, t < sizes[b, 0] and u <= labels and scales[b] != 0
            for k in range(len(table) if is_live else 0):
                in_all += arcs[b, u // WIDTH, t + u % WIDTH, k, u % WIDTH]
            if not (scales[b] > 0 and in_all > (negligible if softmax else 0)):
                nothing = zeros * (factor if is_live else 0.0)
                fill(out, out_at, vocabulary, nothing)
                if durations:
                    fill(duration_out, length_out_at, durations, nothing)
                continue
            token, boost = targets[b, u] if u < labels else blank, 0.0
            for k in range(len(table)):
                occupancy = arcs[b, u // WIDTH, t + u % WIDTH, k, u % WIDTH]
                extra = table[k, 1] * fastemit * occupancy
                mass[token if table[k, 1] else blank - table[k, 2]] += occupancy + extra
                boost += extra
                if durations:
                    mass[vocabulary + table[k, 3]] += occupancy
            norm = norms[b, t, u, 0] + 0.0, norms[b, t, u, 1] + 0.0
            _write_row(out, out_at, logits, at, vocabulary, mass, 0, norm, (in_all + boost) * softmax, clamp, factor)
            if durations:
                at = _row_at(duration_strides, b, t, u + shift)
                norm = normalisers(duration_logits, at, durations)
                _write_row(
                    duration_out, length_out_at, duration_logits, at, durations, mass, vocabulary, norm, in_all, INF,
                    factor,
                )  # fmt: skip
            mass[token] = 0
            for k in range(len(table)):
                mass[blank - table[k, 2]] = mass[vocabulary + max(table[k, 3], 0)] = 0


assert SKEW == WIDTH, "a row of a cell is one vector"


@functools.cache
def _table(steps: tuple[Step, ...]) -> Array:
    return np.array(steps, np.int64)


def prepare(
    targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, state: TransducerState, config: TransducerConfig,
    alarm: Tensor | None,
) -> None:  # fmt: skip
    """Fill the state's sizes and scales. A bad utterance gets a NaN scale, and sets `alarm`."""
    batch, max_frames, nodes, _ = state.norms.shape
    sizes_kernel(
        *map(int64_array, (targets, input_lengths, target_lengths)), array(state.sizes), array(state.scales),
        max_frames, nodes - 1, config.vocabulary, config.blank, len(config.big_blanks), config.share(batch),
    )  # fmt: skip
    set_alarm_if_bad(alarm, array(state.scales))


def _columns(targets: Tensor, config: TransducerConfig) -> tuple[int, int, Array, Array, int, bool]:
    table = _table(config.steps)
    return config.vocabulary, len(config.durations), int64_array(targets), table, config.blank, config.softmax


def _rows(logits: Tensor, node_ids: Tensor | None) -> tuple[Array, tuple[int, ...]]:
    """The rows of `node_ids` do not move with the utterance or the frame, even if they had to be copied."""
    memory, strides = rows_of(logits)
    return memory, strides if node_ids is None else (0, 0, strides[2])


def _both_rows(
    logits: Tensor, duration_logits: Tensor | None, node_ids: Tensor | None, config: TransducerConfig
) -> tuple[Array, tuple[int, ...], Array, tuple[int, ...]]:
    """`_rows` of the tokens, and of the durations."""
    memory, strides = _rows(logits, node_ids)
    if duration_logits is None:
        return memory, strides, memory[config.vocabulary :], strides
    return memory, strides, *_rows(duration_logits, node_ids)


def _writable(result: Tensor) -> Tensor:
    """The result itself, or a stand-in if its rows are not contiguous."""
    return result if result.stride(-1) == 1 or result.shape[-1] == 1 else result.new_empty(result.shape)


def _work(logits: Tensor, node_ids: Tensor | None) -> tuple[int, int, Array]:
    if node_ids is None:
        return logits.shape[0] * logits.shape[1], logits.numel(), np.empty(0, np.int32)
    return len(node_ids), logits.numel(), array(node_ids)


def arc_logprobs(
    logits: Tensor, targets: Tensor, state: TransducerState, config: TransducerConfig, node_ids: Tensor | None = None,
    duration_logits: Tensor | None = None,
) -> None:  # fmt: skip
    """Fill a prepared state's norms, and its arcs with weights: all of them, or those of `node_ids`.

    Without `duration_logits`, any durations' columns follow the tokens'.
    """
    parallel_for(
        logprobs_kernel, *_work(logits, node_ids), *_both_rows(logits, duration_logits, node_ids, config),
        *_columns(targets, config), config.sigma, config.delay_penalty, *map(array, map(use_huge_pages, state)),
    )  # fmt: skip


def sum_paths(state: TransducerState, config: TransducerConfig) -> Tensor:
    """Each utterance's share of the loss. With `needs_grad`, the arcs become occupancies."""
    sizes, scales, _, arcs = map(array, state)
    losses = torch.empty_like(state.scales)
    parallel_for(
        recursion_kernel, len(arcs), 4 * arcs.size, arcs, _table(config.steps), sizes, scales, array(losses),
        1 + config.fastemit, config.zero_infinity, config.needs_grad,
    )  # fmt: skip
    return losses


def best_path(state: TransducerState, config: TransducerConfig, width: int) -> Tensor:
    """For RNN-T's float64 weights: B×width, the frame of each label on the best path, or −1."""
    sizes, scales, _, arcs = map(array, state)
    emitted = state.sizes.new_full((len(arcs), width), -1, dtype=torch.int64)
    parallel_for(best_path_kernel, len(arcs), 2 * arcs.size, arcs, _table(config.steps), sizes, scales, array(emitted))
    return emitted


def gradient(
    logits: Tensor, result: Tensor, grad_output: Tensor, targets: Tensor, state: TransducerState,
    config: TransducerConfig, node_ids: Tensor | None = None, durations: tuple[Tensor, Tensor] | None = None,
) -> None:  # fmt: skip
    """Write the gradient into `result`, which may be the logits. `durations` are the same pair for duration logits."""
    duration_logits, duration_result = durations or (None, None)
    out = _writable(result if result is logits else use_huge_pages(result))
    duration_out = None if duration_result is None else _writable(duration_result)
    parallel_for(
        gradient_kernel, *_work(logits, node_ids),
        *_both_rows(logits, duration_logits, node_ids, config), *_both_rows(out, duration_out, node_ids, config),
        *_columns(targets, config), config.fastemit, config.clamp, negligible_occupancy(logits),
        array(grad_output.contiguous()), *map(array, state),
    )  # fmt: skip
    for wanted, written in (result, out), (duration_result, duration_out):
        if wanted is not None and written is not None and written is not wanted:
            wanted.copy_(written)
