"""CTC on the GPU: scratch, launch shapes, and the order of the stages."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from pathsum.kernels.common.gpu.launch import ceil_div, power_of_two, row_alignment
from pathsum.kernels.common.layout import gradient_like
from pathsum.kernels.ctc import gpu_places, gpu_relay
from pathsum.kernels.ctc.gpu_lattice import occupancy_kernel, recursion_kernel
from pathsum.kernels.ctc.gpu_rows import columns_kernel, gradient_kernel, weights_kernel
from pathsum.kernels.ctc.layout import Ctc
from pathsum.kernels.packing.gpu import packed

CHUNK = gpu_places.CHUNK.value
RANKED = 32
WARP, HALO = 32, 4
MAX_WARPS, STRIP_WARPS = 16, 4
"""A target too long for one program is cut into strips, each for a smaller one."""
WINDOWS = (64, 128)
"""Lanes of the occupancy kernel, for short targets and for long ones."""


class RowTile(NamedTuple):
    """A program's share of the rows: frames, tokens at a time, target columns at a time, warps."""

    rows: int
    block: int
    picks: int
    warps: int


def row_tile(vocabulary: int) -> RowTile:
    """Small rows go to one warp, which needs no barriers; a large one is best read in one go."""
    if vocabulary <= 64:
        return RowTile(4, 32, 64, 1)
    if vocabulary <= 1024:
        return RowTile(1, 512, 128, 1)
    return RowTile(1, 2048, 128, 4) if vocabulary <= 6144 else RowTile(1, 8192, 256, 8)


def recursion_shape(columns: int) -> tuple[int, int]:
    """The strips of a target, and the warps of each."""
    needed = ceil_div(columns - HALO, WARP - HALO)
    if needed <= MAX_WARPS:
        return 1, power_of_two(needed, 2, MAX_WARPS)
    return ceil_div(columns - CHUNK, STRIP_WARPS * (WARP - HALO) + HALO - CHUNK), STRIP_WARPS


def _readable(scores: Tensor, problem: Ctc) -> Tensor:
    """Large rows of logits that are not contiguous cost more to read in place than to copy."""
    return packed(scores) if problem.from_logits and problem.vocabulary > 1024 and scores.stride(2) != 1 else scores


def forward(
    scores: Tensor, targets: Tensor, frames: Tensor, labels: Tensor, state: Tensor, problem: Ctc,
    check: Callable[[Tensor], None] | None,
) -> Tensor:  # fmt: skip
    """Fill the state, and return the reduced loss. `check` gets the scales before the heavy stages."""
    batch, max_frames, vocabulary, columns, blank, from_logits, _, reduction, zero_infinity, keep = problem
    sizes = batch, problem.places()[3], max_frames, columns
    columns_kernel(
        batch * ceil_div(columns, RANKED), 4, targets, frames, labels, state,
        *sizes, vocabulary, blank, int(reduction == "mean"), int(keep), RANKED,
    )  # fmt: skip
    (strips, warps), summed = recursion_shape(columns), reduction != "none"
    chunks, programs = max_frames // CHUNK + 1, strips * (1 + keep) * batch
    room = 3 + chunks * (CHUNK + keep * 8) * columns
    scratch, loss = state.new_empty(batch * room), state.new_empty(() if summed else batch)
    relay = state.new_zeros((1 + programs * (chunks + 1)) * gpu_relay.PARCEL.value) if strips > 1 else state
    if check:
        check(state[:batch])
    scores = _readable(scores, problem)
    rows, block, picks, row_warps = row_tile(vocabulary if from_logits else 0)
    weights_kernel(
        batch * ceil_div(chunks * CHUNK, rows), row_warps, scores, state, scratch, *problem.in_order(scores.stride()),
        *sizes, room, vocabulary, from_logits, row_alignment(vocabulary, scores) if from_logits else 0,
        rows, block, picks,
    )  # fmt: skip
    recursion_kernel(
        programs, warps, state, scratch, loss, relay,
        *sizes, room, int(keep), int(zero_infinity), int(summed), warps * WARP, WARP, HALO, strips > 1,
    )  # fmt: skip
    if keep:
        window = WINDOWS[columns > 256]
        occupancy_kernel(batch * ceil_div(max_frames, CHUNK), window // 32, state, scratch, *sizes, room, window)
    return loss if batch else loss.zero_()


def gradient(scores: Tensor, incoming: Tensor, state: Tensor, problem: Ctc) -> Tensor:
    """incoming × scale × (softmax − occupancy), shaped like the scores. Only logits have the softmax."""
    batch, max_frames, vocabulary, columns, _, softmax = problem[:6]
    result, scores = gradient_like(scores), _readable(scores, problem)
    rows, block, picks, warps = row_tile(vocabulary)
    gradient_kernel(
        batch * ceil_div(max_frames, rows), warps, scores, result, incoming, state,
        *problem.in_order(scores.stride()), *problem.in_order(result.stride())[:2], sum(incoming.stride()),
        batch, problem.places()[3], max_frames, columns, vocabulary,
        softmax, row_alignment(vocabulary, scores, result) if softmax else row_alignment(vocabulary, result),
        rows, block, picks,
    )  # fmt: skip
    return result
