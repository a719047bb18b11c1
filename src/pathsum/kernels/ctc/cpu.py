"""CTC on the CPU: scratch, threads, and the order of the stages."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pathsum.kernels.common.cpu.launch import Array, array, flat, int64_array, parallel_for, use_huge_pages
from pathsum.kernels.common.layout import gradient_like
from pathsum.kernels.ctc.cpu_lattice import lattice_kernel
from pathsum.kernels.ctc.cpu_rows import columns_kernel, gradient_kernel, weights_kernel
from pathsum.kernels.ctc.layout import Ctc
from pathsum.kernels.packing.cpu import rows_of


def _parts(state: Tensor, batch: int, pitch: int) -> tuple[Array, Array, Array]:
    """The scales, and the records as floats and as whole numbers."""
    memory = array(state)
    records = memory[batch + 1 :].reshape(batch, pitch)
    return memory[:batch], records, records.view(np.int32)


def forward(
    scores: Tensor, targets: Tensor, frames: Tensor, labels: Tensor, state: Tensor, problem: Ctc,
    check: Callable[[Array], None] | None,
) -> Tensor:  # fmt: skip
    """Fill the state, and return the reduced loss. `check` gets the scales before the heavy stages."""
    batch, max_frames, vocabulary, columns, blank, from_logits, _, reduction, zero_infinity, keep = problem
    norms, masses, first, pitch = problem.places()
    scales, records, wholes = _parts(use_huge_pages(state), batch, pitch)
    columns_kernel(
        int64_array(targets), int64_array(frames), int64_array(labels), wholes, scales,
        max_frames, vocabulary, blank, reduction == "mean",
    )  # fmt: skip
    if check:
        check(scales)
    weights, first = (records, first) if keep else (np.empty((batch, max_frames * columns), scales.dtype), 0)
    (memory, strides), rows = rows_of(scores), batch * max_frames
    parallel_for(
        weights_kernel, rows, rows * (columns + from_logits * vocabulary), memory, problem.in_order(strides),
        max_frames, vocabulary, columns, from_logits, wholes, records, norms, weights, first,
    )  # fmt: skip
    losses = np.empty(batch, scales.dtype)
    parallel_for(
        lattice_kernel, batch, 8 * rows * columns,
        weights, first, columns, wholes, scales, records, masses, losses, keep, zero_infinity,
    )  # fmt: skip
    return torch.from_numpy(losses if reduction == "none" else np.array(sum(losses.tolist()), losses.dtype))


def gradient(scores: Tensor, incoming: Tensor, state: Tensor, problem: Ctc) -> Tensor:
    """incoming × scale × (softmax − occupancy), shaped like the scores. Only logits have the softmax."""
    batch, max_frames, vocabulary, columns, _, softmax = problem[:6]
    result, places, rows = use_huge_pages(gradient_like(scores)), problem.places(), batch * max_frames
    out, out_strides = rows_of(result)
    memory, strides = rows_of(scores) if softmax else (out, out_strides)
    scales, records, wholes = _parts(state, batch, places[3])
    parallel_for(
        gradient_kernel, rows, rows * (vocabulary + columns),
        memory, problem.in_order(strides), out, problem.in_order(out_strides), max_frames, vocabulary, columns, softmax,
        flat(incoming), sum(incoming.stride()), scales, wholes, records, places,
    )  # fmt: skip
    return result
