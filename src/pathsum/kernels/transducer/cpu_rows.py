"""The transducers' stages that touch targets and logits: sizes, weights and gradient.

`table` holds a `steps.Step` in each row: frames, labels, below_blank, duration.
"""

import numpy as np

from pathsum.kernels.common.cpu.launch import Array, kernel, step
from pathsum.kernels.common.cpu.memory import load, load_masked, load_scalar, store, store_masked
from pathsum.kernels.common.cpu.powers import exp2
from pathsum.kernels.common.cpu.rows import INF, LOG2_E, NAN, fill, log2_softmax, normalisers
from pathsum.kernels.common.cpu.scaled import ZERO
from pathsum.kernels.common.cpu.simd import WIDTH, Lanes, maximum, minimum, splat
from pathsum.kernels.common.cpu.targets import inspect_utterance


@kernel
def sizes_kernel(
    targets: Array, frame_counts: Array, label_counts: Array, sizes: Array, scales: Array,
    max_frames: int, max_labels: int, vocabulary: int, blank: int, big_blanks: int, share: float,
) -> None:  # fmt: skip
    """Check every utterance."""
    for b in range(len(sizes)):
        labels = label_counts[b] if label_counts[b] <= max_labels else -1
        sizes[b, 0], sizes[b, 1], _, bad = inspect_utterance(
            targets, b, frame_counts[b], labels, max_frames, vocabulary, blank, big_blanks
        )
        scales[b] = NAN if bad else share


@step
def _own_nodes(row: int, listed: Array, norms: Array) -> tuple[int, int, int, int, int]:
    """The utterance, the frame and the range of positions of a frame's nodes, or of one listed node.

    Last comes what to add to a position for its row. A row that is no node gets a frame past the end.
    """
    if not len(listed):
        return row // norms.shape[1], row % norms.shape[1], 0, norms.shape[2], 0
    if listed[row] < 0:
        return 0, norms.shape[1], 0, 1, row
    frame, u = divmod(listed[row], norms.shape[2])
    return frame // norms.shape[1], frame % norms.shape[1], u, u + 1, row - u


@kernel
def weights_kernel(
    begin: int, end: int, listed: Array, logits: Array, strides: tuple[int, int, int], vocabulary: int, durations: int,
    targets: Array, table: Array, blank: int, softmax: bool, sigma: float, delay_penalty: float,
    sizes: Array, scales: Array, norms: Array, arcs: Array,
) -> None:  # fmt: skip
    """Weigh, in base 2, the arcs that leave a range of the B·T frames, or of the listed nodes.

    An arc that does not exist weighs ZERO. NaN goes no further than the utterance's scale.
    """
    for row in range(begin, end):
        b, t, first, last, shift = _own_nodes(row, listed, norms)
        frames, labels = sizes[b, 0], sizes[b, 1]
        delay = delay_penalty * ((frames - 1) / 2 - t)
        for u in range(first, min(last, labels + 1) if t < frames else 0):
            at = b * strides[0] + t * strides[1] + (u + shift) * strides[2]
            peak, log_total = normalisers(logits, at, vocabulary) if softmax else (0.0, 0.0)
            norms[b, t, u, 0], norms[b, t, u, 1] = peak, log_total
            length_peak, length_total = normalisers(logits, at + vocabulary, durations) if durations else (0.0, 0.0)
            sound = log_total + length_total < INF
            for k in range(len(table)):
                is_label, weight = table[k, 1], ZERO
                if t + table[k, 0] < frames + (u == labels and not is_label) and u + is_label <= labels:
                    score = load_scalar(logits, at + (targets[b, u] if is_label else blank - table[k, 2])) - peak
                    if durations:
                        score += load_scalar(logits, at + vocabulary + table[k, 3]) - length_peak
                    weight = (score - sigma + is_label * delay) * LOG2_E - log_total - length_total
                    # Rounded weights add up exactly in the float64 arcs of a best path, so ties stay ties.
                    weight = norms.dtype.type(weight)
                    sound &= weight < INF
                arcs[b, u // WIDTH, t + u % WIDTH, k, u % WIDTH] = weight if weight > ZERO else ZERO
            if not sound:
                scales[b] = NAN


@step
def _difference(x: Lanes, mass: Lanes, norm: tuple[float, float], total: float, bound: float) -> Lanes:
    return minimum(maximum(exp2(log2_softmax(x, norm[0], norm[1])) * total - mass, -bound), bound)


@step
def _write_row(
    out: Array, place: int, logits: Array, at: int, count: int, mass: Array, first: int,
    norm: tuple[float, float], total: float, bound: float, factor: float,
) -> None:  # fmt: skip
    """factor × clip(total × softmax − mass). The logits are read only if `total` is not 0."""
    whole, nothing = count - count % WIDTH, splat(-INF, mass)
    for i in range(0, whole, WIDTH):
        x = load(logits, at + i) if total else nothing
        store(out, place + i, _difference(x, load(mass, first + i), norm, total, bound) * factor)
    if whole < count:
        x = load_masked(logits, at + whole, count - whole if total else 0, -INF)
        store_masked(
            out, place + whole, count - whole, _difference(x, load(mass, first + whole), norm, total, bound) * factor
        )


@kernel
def gradient_kernel(
    begin: int, end: int, listed: Array,
    logits: Array, strides: tuple[int, int, int], out: Array, out_strides: tuple[int, int, int],
    vocabulary: int, durations: int, targets: Array, table: Array, blank: int, softmax: bool,
    fastemit: float, clamp: float, negligible: float, incoming: Array,
    sizes: Array, scales: Array, norms: Array, arcs: Array,
) -> None:  # fmt: skip
    """Write the gradient of a range of the B·T frames, or of the listed nodes: each element once, after its only read.

    So `out` may be the logits. A node of negligible occupancy is not read: its softmax counts as 0.
    """
    columns = vocabulary + durations
    mass = np.zeros(columns + WIDTH, norms.dtype)
    zeros = splat(0.0, mass)
    for row in range(begin, end):
        b, t, first, last, shift = _own_nodes(row, listed, norms)
        labels, factor = sizes[b, 1], scales[b] * incoming[b]
        for u in range(first, last):
            at = b * strides[0] + t * strides[1] + (u + shift) * strides[2]
            place = b * out_strides[0] + t * out_strides[1] + (u + shift) * out_strides[2]
            if t >= sizes[b, 0] or u > labels or scales[b] == 0:
                fill(out, place, columns, zeros)
                continue
            in_all = 0.0
            for k in range(len(table)):
                in_all += arcs[b, u // WIDTH, t + u % WIDTH, k, u % WIDTH]
            if not (scales[b] > 0 and in_all > (negligible if softmax else 0)):
                fill(out, place, columns, zeros * factor)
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
            _write_row(out, place, logits, at, vocabulary, mass, 0, norm, (in_all + boost) * softmax, clamp, factor)
            if durations:
                at, place = at + vocabulary, place + vocabulary
                norm = normalisers(logits, at, durations)
                _write_row(out, place, logits, at, durations, mass, vocabulary, norm, in_all, INF, factor)
            mass[token] = 0
            for k in range(len(table)):
                mass[blank - table[k, 2]] = mass[vocabulary + max(table[k, 3], 0)] = 0
