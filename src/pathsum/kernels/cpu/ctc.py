"""CTC on the CPU: scratch, threads, and the order of the stages."""

import numpy as np
import torch
from torch import Tensor

from pathsum.kernels.buffers import CtcState, gradient_like
from pathsum.kernels.cpu.ctc_lattice import lattice_kernel
from pathsum.kernels.cpu.ctc_rows import columns_kernel, gradient_kernel, weights_kernel
from pathsum.kernels.cpu.launch import array, on_huge_pages, rows_of, spread, whole_numbers


def prepare(
    scores: Tensor, targets: Tensor, frames: Tensor, labels: Tensor, state: CtcState, blank: int, mean: bool, keep: bool
) -> None:
    """Fill the state's sizes, tokens, order and scales, for B×T×V scores."""
    sizes, tokens, order, scales = map(array, state[:4])
    columns_kernel(
        *map(whole_numbers, (targets, frames, labels)), sizes, tokens, scales, *scores.shape[1:], blank, mean
    )
    if keep:
        order[:] = tokens.argsort(kind="stable")


def forward(scores: Tensor, state: CtcState, from_logits: bool, zero_infinity: bool, keep: bool) -> Tensor:
    """Fill the rest of a prepared state; return each utterance's loss times its share of the reduction."""
    batch, max_frames, vocabulary = scores.shape
    on_huge_pages(state.occupancy)
    sizes, tokens, _, scales, norms, weights, masses = map(array, state)
    if not keep:
        weights = np.empty((batch, max_frames, tokens.shape[1]), scales.dtype)
    work = weights.size + from_logits * scores.numel()
    spread(
        weights_kernel, batch * max_frames, work,
        *rows_of(scores), vocabulary, from_logits, sizes, tokens, norms, weights,
    )  # fmt: skip
    losses = torch.empty_like(state.scales)
    spread(
        lattice_kernel, batch, 8 * weights.size,
        weights.reshape(-1), max_frames, sizes, tokens, scales, masses, array(losses), keep, zero_infinity,
    )  # fmt: skip
    return losses


def gradient(scores: Tensor, incoming: Tensor, state: CtcState, softmax: bool) -> Tensor:
    """incoming[b] × scales[b] × (softmax − occupancy), or without the softmax, shaped like the scores."""
    batch, max_frames, vocabulary = scores.shape
    result = on_huge_pages(gradient_like(scores))
    spread(
        gradient_kernel, batch * max_frames, scores.numel() + state.occupancy.numel(),
        *rows_of(scores if softmax else result), *rows_of(result), vocabulary, softmax,
        array(incoming.contiguous()), *map(array, state),
    )  # fmt: skip
    return result
