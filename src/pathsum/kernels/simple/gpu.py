"""The simple loss's first and last stage on the GPU, each one kernel around a product in the working type."""

import triton
import triton.language as tl
from torch import Tensor

from pathsum.kernels.common.gpu.launch import Kernel, ceil_div
from pathsum.kernels.common.gpu.rows import INF, LOG2_E, normalisers, real
from pathsum.kernels.common.gpu.scaled import ZERO
from pathsum.kernels.common.layout import negligible_occupancy
from pathsum.kernels.simple.layout import Sides
from pathsum.kernels.transducer.gpu_recursion import SKEW, arcs_of, offset_of
from pathsum.kernels.transducer.layout import TransducerConfig, TransducerState

ROWS, DEPTH, COLUMNS, NODES = map(tl.constexpr, (32, 16, 64, 512))


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """With every bit of its type. Not all GPUs have a `dot` for float64."""
    if total.dtype == tl.float64:
        return total + tl.sum(left[:, :, None] * right[None, :, :], 1)
    else:
        return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def _below_peak(pointers: tl.tensor, mask: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """In base 2, and −inf where masked."""
    return (tl.load(pointers, mask, -INF).to(peak.dtype) - peak) * LOG2_E


@triton.jit
def _direct_log_sums(
    am_rows: tl.tensor, is_frame: tl.tensor, am_peak: tl.tensor,
    lm_rows: tl.tensor, is_position: tl.tensor, lm_peak: tl.tensor, vocabulary: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """A node with nothing but −inf gets 0."""
    peak, total = tl.full([ROWS, ROWS], -INF, am_peak.dtype), tl.zeros([ROWS, ROWS], am_peak.dtype)
    for v in range(vocabulary):
        x = (
            _below_peak(am_rows + v, is_frame, am_peak)[:, None]
            + _below_peak(lm_rows + v, is_position, lm_peak)[None, :]
        )
        higher = tl.maximum(peak, x)
        shift = tl.where(higher == -INF, 0.0, higher)
        peak, total = higher, total * tl.exp2(peak - shift) + tl.exp2(x - shift)
    return tl.where(peak == -INF, 0.0, peak + tl.log2(total))


@Kernel
def logprobs_kernel(
    am: tl.tensor, lm: tl.tensor, row_norms: tl.tensor, am_offsets: tl.tensor, targets: tl.tensor,
    sizes: tl.tensor, scales: tl.tensor, norms: tl.tensor, arcs: tl.tensor,
    max_frames: tl.int32, nodes: tl.int32, width: tl.int32, vocabulary: tl.int32, blank: tl.int32,
    joint_scale: tl.float64, lm_only_scale: tl.float64, am_only_scale: tl.float64, negligible: tl.float64,
    delay_penalty: tl.float64,
) -> None:  # fmt: skip
    """A program owns ROWS frames by ROWS positions. It reads their rows for the peaks, and again for the product."""
    REAL: tl.constexpr = norms.dtype.element_ty
    across, down = tl.cdiv(nodes, ROWS), tl.cdiv(max_frames, ROWS)
    b = (tl.program_id(0) // (across * down)).to(tl.int64)
    first_t, first_u = tl.program_id(0) // across % down * ROWS, tl.program_id(0) % across * ROWS
    frames, labels = tl.load(sizes + 2 * b), tl.load(sizes + 2 * b + 1)
    if (first_t < frames) & (first_u <= labels):
        t, u = first_t + tl.arange(0, ROWS), first_u + tl.arange(0, ROWS)
        is_frame, is_position = t < frames, u <= labels
        am_rows, lm_rows = am + (b * max_frames + t) * vocabulary, lm + (b * nodes + u) * vocabulary
        am_peak, am_total = normalisers(am_rows, is_frame, vocabulary, 1, REAL, COLUMNS, 1)
        lm_peak, lm_total = normalisers(lm_rows, is_position, vocabulary, 1, REAL, COLUMNS, 1)
        row_norms += b * (max_frames + nodes) * 2
        tl.store(row_norms + 2 * t, am_peak, is_frame & (first_u == 0))
        tl.store(row_norms + 2 * t + 1, am_total, is_frame & (first_u == 0))
        tl.store(row_norms + 2 * (max_frames + u), lm_peak, is_position & (first_t == 0))
        tl.store(row_norms + 2 * (max_frames + u) + 1, lm_total, is_position & (first_t == 0))

        product = tl.zeros([ROWS, ROWS], REAL)
        for at in range(0, vocabulary, DEPTH):
            v = at + tl.arange(0, DEPTH)
            left = _below_peak(
                am_rows[:, None] + v[None, :], is_frame[:, None] & (v < vocabulary)[None, :], am_peak[:, None]
            )
            right = _below_peak(
                lm_rows[None, :] + v[:, None], is_position[None, :] & (v < vocabulary)[:, None], lm_peak[None, :]
            )
            product = _dot(tl.exp2(left), tl.exp2(right), product)
        live, log_sum = is_frame[:, None] & is_position[None, :], tl.log2(product)
        underflows = live & (product < real(negligible, REAL))
        if tl.max(underflows.to(tl.int32)) > 0:
            direct = _direct_log_sums(am_rows, is_frame, am_peak, lm_rows, is_position, lm_peak, vocabulary)
            log_sum = tl.where(underflows, direct, log_sum)
        node = (b * max_frames + t[:, None]) * nodes + u[None, :]
        tl.store(norms + 2 * node, product, live)
        tl.store(norms + 2 * node + 1, log_sum, live)

        log_sum += (am_total[:, None] + lm_total[None, :]) * 0  # NaN for a row that holds +inf.
        joint, lm_only, am_only = real(joint_scale, REAL), real(lm_only_scale, REAL), real(am_only_scale, REAL)
        own_arcs = arcs_of(arcs, b, max_frames, nodes, 2) + offset_of(t[:, None], u[None, :], max_frames, 2)
        is_valid = tl.full([ROWS, ROWS], True, tl.int1)
        for k in tl.static_range(2):
            if k == 0:
                token, exists = blank + u * 0, live & (t[:, None] + 1 < frames + (u == labels).to(tl.int32)[None, :])
            else:
                token, exists = tl.load(targets + b * width + u, u < labels, 0), live & (u < labels)[None, :]
            by_position = _below_peak(lm_rows + token, is_position, lm_peak)
            by_frame = _below_peak(am_rows[:, None] + token[None, :], live, am_peak[:, None])
            weight = tl.where(joint > 0, joint * (by_frame + by_position[None, :] - log_sum), 0.0)
            weight += tl.where(lm_only > 0, lm_only * (by_position - lm_total), 0.0)[None, :]
            alone = (
                by_frame + (am_peak[:, None] + tl.load(am_offsets + 2 * node + k, live & (am_only > 0), 0.0)) * LOG2_E
            )
            weight += tl.where(am_only > 0, am_only * alone, 0.0)
            if k == 1:
                weight += (real(delay_penalty, REAL) * (frames - 1 - 2 * t).to(REAL) * (LOG2_E / 2))[:, None]
            is_valid &= (weight < INF) | ~exists
            tl.store(own_arcs + k * SKEW, tl.where(exists & (weight > ZERO), weight, ZERO), live)
        tl.store(scales + b, float("nan"), tl.min(is_valid.to(tl.int32)) == 0)


@triton.jit
def _nodes_between(
    norms: tl.tensor, arcs: tl.tensor, own: tl.tensor, other: tl.tensor, live: tl.tensor,
    max_frames: tl.tensor, nodes: tl.tensor, IS_AM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The occupancies of their blanks and labels, and where their norms are."""
    if IS_AM:
        t, u = own, other
    else:
        t, u = other, own
    own_arcs = arcs + offset_of(t, u, max_frames, 2)
    return tl.load(own_arcs, live, 0.0), tl.load(own_arcs + SKEW, live, 0.0), norms + 2 * (t.to(tl.int64) * nodes + u)


@triton.jit
def _side_gradient(
    rows: tl.tensor, row_norms: tl.tensor, others: tl.tensor, other_norms: tl.tensor, gradient: tl.tensor,
    targets: tl.tensor, norms: tl.tensor, arcs: tl.tensor, first: tl.tensor, column: tl.tensor,
    size: tl.tensor, count: tl.tensor, other_count: tl.tensor, labels: tl.tensor, factor: tl.tensor,
    max_frames: tl.tensor, nodes: tl.tensor, vocabulary: tl.tensor, blank: tl.tensor,
    joint: tl.tensor, own_only: tl.tensor, negligible: tl.tensor, IS_AM: tl.constexpr,
) -> None:  # fmt: skip
    """Of ROWS rows of an utterance's `am` or `lm`, of which `count` are live. The other side has `other_count`."""
    REAL: tl.constexpr = norms.dtype.element_ty
    own, exists = first + tl.arange(0, ROWS), column < vocabulary
    is_live = (own < count) & (other_count > 0)
    offsets = own.to(tl.int64)[:, None] * vocabulary + column[None, :]
    peak = tl.load(row_norms + 2 * own, is_live, 0.0)
    x = _below_peak(rows + offsets, is_live[:, None] & exists[None, :], peak[:, None])
    weighted, plain = tl.zeros([ROWS, COLUMNS], REAL), tl.zeros([ROWS, COLUMNS], REAL)
    in_blanks, in_labels = tl.zeros([ROWS, DEPTH], REAL), tl.zeros([ROWS, DEPTH], REAL)
    underflows = tl.zeros([ROWS, DEPTH], tl.int32)
    for at in range(0, tl.where(first < count, other_count, 0), DEPTH):
        other = at + tl.arange(0, DEPTH)
        is_other = other < other_count
        live = is_live[:, None] & is_other[None, :]
        blanks, emitted, own_norms = _nodes_between(
            norms, arcs, own[:, None], other[None, :], live, max_frames, nodes, IS_AM
        )
        product, peaks = tl.load(own_norms, live, 1.0), tl.load(other_norms + 2 * other, is_other, 0.0)
        pointers = others + other.to(tl.int64)[:, None] * vocabulary + column[None, :]
        y = _below_peak(pointers, is_other[:, None] & exists[None, :], peaks[:, None])
        weighted = _dot(tl.where(product < negligible, 0.0, (blanks + emitted) / product), tl.exp2(y), weighted)
        underflows |= ((product < negligible) & (blanks + emitted > 0)).to(tl.int32)
        in_blanks, in_labels = in_blanks + blanks, in_labels + emitted
        if IS_AM:
            token = tl.load(targets + other, other < labels, -1)
            plain = _dot(emitted, tl.where(token[:, None] == column[None, :], -(joint + own_only), 0.0), plain)
    for j in range(tl.where((tl.max(underflows) > 0) & (joint > 0), other_count, 0)):
        its_blanks, its_labels, its_norms = _nodes_between(
            norms, arcs, own, j + own * 0, is_live, max_frames, nodes, IS_AM
        )
        is_direct = tl.load(its_norms, is_live, 1.0) < negligible
        z = _below_peak(
            others + (j + column * 0).to(tl.int64) * vocabulary + column, exists, tl.load(other_norms + 2 * j)
        )
        softmax = tl.exp2(x + z[None, :] - tl.load(its_norms + 1, is_live, 0.0)[:, None])
        plain += tl.where(is_direct[:, None], (joint * (its_blanks + its_labels))[:, None] * softmax, 0.0)

    in_blank, in_label = tl.sum(in_blanks, 1)[:, None], tl.sum(in_labels, 1)[:, None]
    picked = tl.where(column[None, :] == blank, in_blank, 0.0)
    if not IS_AM:
        picked += tl.where(column[None, :] == tl.load(targets + own, own < labels, -1)[:, None], in_label, 0.0)
    value = tl.where(joint > 0, joint * tl.exp2(x) * weighted, 0.0) + plain - (joint + own_only) * picked
    if not IS_AM:
        value += own_only * tl.exp2(x - tl.load(row_norms + 2 * own + 1, is_live, 0.0)[:, None]) * (in_blank + in_label)
    value = tl.where(is_live[:, None], value * factor, 0.0)
    tl.store(gradient + offsets, value, (own < size)[:, None] & exists[None, :])


@Kernel
def gradient_kernel(
    am: tl.tensor, lm: tl.tensor, row_norms: tl.tensor, am_gradient: tl.tensor, lm_gradient: tl.tensor,
    grad_output: tl.tensor, targets: tl.tensor, sizes: tl.tensor, scales: tl.tensor, norms: tl.tensor, arcs: tl.tensor,
    max_frames: tl.int32, nodes: tl.int32, width: tl.int32, vocabulary: tl.int32, blank: tl.int32,
    joint_scale: tl.float64, lm_only_scale: tl.float64, am_only_scale: tl.float64, negligible: tl.float64,
    batch: tl.int32, grad_output_b: tl.int64,
) -> None:  # fmt: skip
    """A program owns ROWS rows by COLUMNS tokens of one gradient. Those of `lm` have longer sums, and start first."""
    REAL: tl.constexpr = norms.dtype.element_ty
    blocks = tl.cdiv(vocabulary, COLUMNS)
    column = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)
    b, first = (tl.program_id(0) // blocks % batch).to(tl.int64), tl.program_id(0) // blocks // batch * ROWS
    scale, labels = tl.load(scales + b), tl.load(sizes + 2 * b + 1)
    frames, factor = tl.where(scale == 0, 0, tl.load(sizes + 2 * b)), scale * tl.load(grad_output + b * grad_output_b)
    joint, least = real(joint_scale, REAL), real(negligible, REAL)
    am_start, lm_start = b * max_frames * vocabulary, b * nodes * vocabulary
    am_norms = row_norms + b * (max_frames + nodes) * 2
    lm_norms, own_norms = am_norms + 2 * max_frames, norms + b * max_frames * nodes * 2
    own_arcs, own_targets = arcs_of(arcs, b, max_frames, nodes, 2), targets + b * width
    lm_rows = tl.cdiv(nodes, ROWS) * ROWS
    if first < lm_rows:
        _side_gradient(
            lm + lm_start, lm_norms, am + am_start, am_norms, lm_gradient + lm_start, own_targets, own_norms, own_arcs,
            first, column, nodes, labels + 1, frames, labels, factor, max_frames, nodes, vocabulary, blank,
            joint, real(lm_only_scale, REAL), least, False,
        )  # fmt: skip
    else:
        _side_gradient(
            am + am_start, am_norms, lm + lm_start, lm_norms, am_gradient + am_start, own_targets, own_norms, own_arcs,
            first - lm_rows, column, max_frames, frames, labels + 1, labels, factor, max_frames, nodes, vocabulary,
            blank, joint, real(am_only_scale, REAL), least, True,
        )  # fmt: skip


@Kernel
def occupancy_kernel(
    sizes: tl.tensor, scales: tl.tensor, arcs: tl.tensor, occupancy: tl.tensor, max_frames: tl.int32, nodes: tl.int32
) -> None:
    """A program copies NODES nodes of one utterance."""
    area = max_frames.to(tl.int64) * nodes
    blocks = tl.cdiv(area, NODES)
    b, node = tl.program_id(0) // blocks, tl.program_id(0) % blocks * NODES + tl.arange(0, NODES)[:, None]
    t, u, k = node // nodes, node % nodes, tl.arange(0, 2)[None, :]
    live = (t < tl.load(sizes + 2 * b)) & (u <= tl.load(sizes + 2 * b + 1)) & (tl.load(scales + b) > 0)
    value = tl.load(arcs_of(arcs, b, max_frames, nodes, 2) + offset_of(t, u, max_frames, 2) + k * SKEW, live, 0.0)
    tl.store(occupancy + 2 * (b * area + node) + k, value, node < area)


def _scalars(targets: Tensor, state: TransducerState, config: TransducerConfig) -> tuple[float, ...]:
    sizes = state.norms.shape[1], config.nodes, targets.shape[1], config.vocabulary, config.blank
    joint = 1 - (config.lm_only_scale + config.am_only_scale)
    return *sizes, joint, config.lm_only_scale, config.am_only_scale, negligible_occupancy(state.scales)


def arc_logprobs(
    sides: Sides, am_offsets: Tensor | None, targets: Tensor, state: TransducerState, config: TransducerConfig
) -> None:
    """Fill the norms, and the arcs with weights. With `am_only_scale`, `am_offsets` is given."""
    batch, max_frames, nodes, _ = state.norms.shape
    logprobs_kernel(
        batch * ceil_div(max_frames, ROWS.value) * ceil_div(nodes, ROWS.value), 4,
        *sides, state.norms if am_offsets is None else am_offsets, targets, *state,
        *_scalars(targets, state, config), config.delay_penalty,
    )  # fmt: skip


def gradients(
    sides: Sides, grad_output: Tensor, targets: Tensor, state: TransducerState, config: TransducerConfig
) -> list[Tensor]:
    """Of `am` and `lm`."""
    (batch, max_frames, nodes, _), results = state.norms.shape, [each.new_empty(each.shape) for each in sides[:2]]
    row_blocks = ceil_div(max_frames, ROWS.value) + ceil_div(nodes, ROWS.value)
    gradient_kernel(
        batch * row_blocks * ceil_div(config.vocabulary, COLUMNS.value), 4, *sides, *results, grad_output, targets,
        *state, *_scalars(targets, state, config), batch, grad_output.stride(0),
    )  # fmt: skip
    return results


def occupancy(state: TransducerState) -> Tensor:
    """B×T×(U+1)×2, with zeros for padding and for an utterance without a finite loss."""
    (batch, max_frames, nodes, _), result = state.norms.shape, state.norms.new_empty(state.norms.shape)
    programs = batch * ceil_div(max_frames * nodes, NODES.value)
    occupancy_kernel(programs, 4, state.sizes, state.scales, state.arcs, result, max_frames, nodes)
    return result
