"""The simple loss's first and last stage on the CPU: torch takes the products, and kernels do the rest."""

import math
from typing import Any

import torch
from torch import Tensor

from pathsum.kernels.common.cpu.launch import Array, array, int64_array, kernel, parallel_for, step
from pathsum.kernels.common.cpu.rows import INF, LOG2_E, NAN
from pathsum.kernels.common.cpu.scaled import ZERO
from pathsum.kernels.common.layout import negligible_occupancy
from pathsum.kernels.simple.layout import Sides
from pathsum.kernels.transducer.layout import SKEW, TransducerConfig, TransducerState


@step
def _direct_log_sum(am: Array, lm: Array, b: int, t: int, u: int) -> float:
    """A node with nothing but −inf gets 0."""
    peak, total = -INF, 0.0
    for v in range(am.shape[2]):
        peak = max(peak, am[b, t, v] + lm[b, u, v])
    for v in range(am.shape[2]):
        total += math.exp(am[b, t, v] + lm[b, u, v] - peak)
    return 0.0 if peak == -INF else (peak + math.log(total)) * LOG2_E


@kernel
def _logprobs_kernel(
    begin: int, end: int, am: Array, lm: Array, am_peaks: Array, lm_totals: Array, am_offsets: Array,
    targets: Array, sizes: Array, scales: Array, norms: Array, arcs: Array,
    blank: int, joint: float, lm_only: float, am_only: float, negligible: float, delay_penalty: float,
) -> None:  # fmt: skip
    """Weigh the arcs of some utterances, whose rows have had their peaks taken off."""
    for b in range(begin, end):
        frames, labels = sizes[b, 0], sizes[b, 1]
        for t in range(frames):
            for u in range(labels + 1):
                if norms[b, t, u, 0] < negligible:
                    norms[b, t, u, 1] = _direct_log_sum(am, lm, b, t, u)
                for k in range(2):
                    weight = ZERO
                    if u < labels if k else t + 1 < frames + (u == labels):
                        token = targets[b, u] if k else blank
                        weight = k * delay_penalty * ((frames - 1) / 2 - t) * LOG2_E
                        if joint > 0:
                            weight += joint * ((am[b, t, token] + lm[b, u, token]) * LOG2_E - norms[b, t, u, 1])
                        if lm_only > 0:
                            weight += lm_only * (lm[b, u, token] * LOG2_E - lm_totals[b, u])
                        if am_only > 0:
                            weight += am_only * (am[b, t, token] + (am_peaks[b, t] + am_offsets[b, t, u, k])) * LOG2_E
                        if not weight < INF:
                            scales[b] = NAN
                    arcs[b, u // SKEW, t + u % SKEW, k, u % SKEW] = weight if weight > ZERO else ZERO


@kernel
def _corrections_kernel(
    begin: int, end: int, am: Array, lm: Array, am_gradient: Array, lm_gradient: Array, occupancy: Array,
    targets: Array, sizes: Array, norms: Array,
    blank: int, joint: float, lm_only: float, am_only: float, negligible: float,
) -> None:  # fmt: skip
    """Add what the products leave out: the arcs' own tokens, and the softmax of nodes that underflow."""
    for b in range(begin, end):
        for t in range(sizes[b, 0]):
            for u in range(sizes[b, 1] + 1):
                for k in range(1 + (u < sizes[b, 1])):
                    token = targets[b, u] if k else blank
                    am_gradient[b, t, token] -= (joint + am_only) * occupancy[b, t, u, k]
                    lm_gradient[b, u, token] -= (joint + lm_only) * occupancy[b, t, u, k]
                share = joint * (occupancy[b, t, u, 0] + occupancy[b, t, u, 1])
                for v in range(am.shape[2] if share > 0 and norms[b, t, u, 0] < negligible else 0):
                    value = share * math.exp(am[b, t, v] + lm[b, u, v] - norms[b, t, u, 1] / LOG2_E)
                    am_gradient[b, t, v] += value
                    lm_gradient[b, u, v] += value


@kernel
def _occupancy_kernel(sizes: Array, scales: Array, arcs: Array, occupancy: Array) -> None:
    for b in range(len(sizes)):
        for t in range(sizes[b, 0] if scales[b] > 0 else 0):
            for u in range(sizes[b, 1] + 1):
                for k in range(2):
                    occupancy[b, t, u, k] = arcs[b, u // SKEW, t + u % SKEW, k, u % SKEW]


def _product(left: Tensor, right: Tensor) -> Tensor:
    """With every bit of its type, whatever torch's settings."""
    settings: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined, unused-ignore]
    with torch.autocast("cpu", enabled=False):
        if settings.fp32_precision in ("ieee", "none"):
            return left @ right
        return (left.double() @ right.double()).to(left.dtype)


def _is_padding(state: TransducerState) -> tuple[Tensor, Tensor]:
    """B×T×1 and B×(U+1)×1."""
    t, u = (torch.arange(size, device=state.sizes.device)[:, None] for size in state.norms.shape[1:3])
    return t >= state.sizes[:, None, :1], u > state.sizes[:, None, 1:]


def _row_norms(sides: Sides) -> tuple[Tensor, ...]:
    return sides.row_norms.split_with_sizes([sides.am.shape[1], sides.lm.shape[1]], 1)


def _below_peaks(sides: Sides, padding: tuple[Tensor, Tensor]) -> list[Tensor]:
    """In the working type, with zeros for padding."""
    parts = zip(sides[:2], _row_norms(sides), padding, strict=True)
    return [(rows - norms[..., :1]).masked_fill_(is_padding, 0) for rows, norms, is_padding in parts]


def _scalars(state: TransducerState, config: TransducerConfig) -> tuple[int, float, float, float, float]:
    joint = 1 - (config.lm_only_scale + config.am_only_scale)
    return config.blank, joint, config.lm_only_scale, config.am_only_scale, negligible_occupancy(state.scales)


def arc_logprobs(
    sides: Sides, am_offsets: Tensor | None, targets: Tensor, state: TransducerState, config: TransducerConfig
) -> None:
    """Fill the norms, and the arcs with weights. With `am_only_scale`, `am_offsets` is given."""
    peaks = [rows.amax(2).nan_to_num_(NAN, INF, 0).to(state.scales.dtype) for rows in sides[:2]]
    sides.row_norms[..., 0] = torch.cat(peaks, 1)
    below = _below_peaks(sides, _is_padding(state))
    powers = [each.exp() for each in below]
    totals = [each.sum(2).log2_().nan_to_num_(NAN, INF, 0) for each in powers]
    products = _product(powers[0], powers[1].mT)
    sides.row_norms[..., 1], state.norms[..., 0], state.norms[..., 1] = torch.cat(totals, 1), products, products.log2()
    parallel_for(
        _logprobs_kernel, len(products), 8 * products.numel(), *map(array, (*below, peaks[0], totals[1])),
        array(state.norms if am_offsets is None else am_offsets), int64_array(targets), *map(array, state),
        *_scalars(state, config), config.delay_penalty,
    )  # fmt: skip


def gradients(
    sides: Sides, grad_output: Tensor, targets: Tensor, state: TransducerState, config: TransducerConfig
) -> list[Tensor]:
    """Of `am` and `lm`."""
    padding = _is_padding(state)
    below, by_arc, products = _below_peaks(sides, padding), occupancy(state), state.norms[..., 0]
    scalars = _, joint, lm_only, _, negligible = _scalars(state, config)
    (am, lm), by_node = (each.exp() for each in below), by_arc[..., 0] + by_arc[..., 1]
    if joint > 0:
        shares = (joint * by_node / products).masked_fill_(products < negligible, 0)
        results = [_product(shares, lm).mul_(am), _product(shares.mT, am).mul_(lm)]
    else:
        results = [torch.zeros_like(am), torch.zeros_like(lm)]
    if lm_only > 0:
        results[1].addcmul_(lm, lm_only * by_node.sum(1)[..., None] / _row_norms(sides)[1][..., 1:].exp2())
    parallel_for(
        _corrections_kernel, len(products), 8 * products.numel(), *map(array, (*below, *results, by_arc)),
        int64_array(targets), array(state.sizes), array(state.norms), *scalars,
    )  # fmt: skip
    factor, has_no_path = (state.scales * grad_output)[:, None, None], (state.scales == 0)[:, None, None]
    parts = zip(results, padding, sides[:2], strict=True)
    return [each.mul_(factor).masked_fill_(mask | has_no_path, 0).to(like.dtype) for each, mask, like in parts]


def occupancy(state: TransducerState) -> Tensor:
    """B×T×(U+1)×2, with zeros for padding and for an utterance without a finite loss."""
    result = state.norms.new_zeros(state.norms.shape)
    _occupancy_kernel(*map(array, (state.sizes, state.scales, state.arcs, result)))
    return result
