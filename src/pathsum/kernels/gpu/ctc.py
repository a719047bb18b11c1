"""CTC on the GPU: scratch, launch shapes, and the order of the stages."""

from typing import NamedTuple

from torch import Tensor

from pathsum.kernels.buffers import CtcState, gradient_like
from pathsum.kernels.gpu.ctc_lattice import occupancy_kernel, recursion_kernel
from pathsum.kernels.gpu.ctc_rows import columns_kernel, gradient_kernel, weights_kernel
from pathsum.kernels.gpu.launch import ceil_div, power_of_two, row_alignment

CHUNK = 8
RANKED = 32
MOST_LANES = 1024
MOST_WARPS = 16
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


def prepare(
    scores: Tensor, targets: Tensor, frames: Tensor, labels: Tensor, state: CtcState, blank: int, mean: bool, keep: bool
) -> None:
    """Fill the state's sizes, tokens, order and scales, for B×T×V scores."""
    batch, max_frames, vocabulary = scores.shape
    width = targets.shape[1]
    columns_kernel(
        batch * ceil_div(width + 1, RANKED), 4, targets, frames, labels, *state[:4],
        batch, max_frames, width, vocabulary, blank, int(mean), int(keep), RANKED,
    )  # fmt: skip


def forward(scores: Tensor, state: CtcState, from_logits: bool, zero_infinity: bool, keep: bool) -> Tensor:
    """Fill the rest of a prepared state; return each utterance's loss times its share of the reduction."""
    batch, max_frames, vocabulary = scores.shape
    sizes, tokens, _, scales, norms, occupancy, masses = state
    columns = tokens.shape[1]
    weights = scales.new_empty((batch, max_frames, columns))
    tile = row_tile(vocabulary if from_logits else 0)
    weights_kernel(
        batch * ceil_div(max_frames, tile.rows), tile.warps, scores, sizes, tokens, norms, weights,
        *scores.stride(), max_frames, columns, vocabulary,
        from_logits, row_alignment(vocabulary, scores) if from_logits else 0, tile.rows, tile.block, tile.picks,
    )  # fmt: skip

    lanes = power_of_two(columns, min(64, MOST_LANES), MOST_LANES)
    strips = columns > lanes
    programs = 2 * batch if keep else batch
    checkpoints = scales.new_empty((programs, max_frames // CHUNK + 1, 4, columns)) if keep else weights
    edges = scales.new_empty((programs, max_frames + CHUNK, 2)) if strips else weights
    totals, losses = scales.new_empty((batch, 2)), scales.new_empty((batch,))
    recursion_kernel(
        programs, power_of_two(lanes // 32, 1, MOST_WARPS),
        weights, sizes, tokens, scales, checkpoints, edges, totals, losses,
        batch, max_frames, columns, int(keep), int(zero_infinity), lanes, CHUNK, strips,
    )  # fmt: skip
    if keep:
        window = WINDOWS[columns > 256]
        occupancy_kernel(
            batch * ceil_div(max_frames, CHUNK), window // 32,
            weights, sizes, tokens, scales, checkpoints, totals, occupancy, masses, max_frames, columns, window, CHUNK,
        )  # fmt: skip
    return losses


def gradient(scores: Tensor, incoming: Tensor, state: CtcState, softmax: bool) -> Tensor:
    """incoming[b] × scales[b] × (softmax − occupancy), or without the softmax, shaped like the scores."""
    batch, max_frames, vocabulary = scores.shape
    result = gradient_like(scores)
    tile = row_tile(vocabulary)
    gradient_kernel(
        batch * ceil_div(max_frames, tile.rows), tile.warps, scores, result, incoming, *state,
        *scores.stride(), *result.stride()[:2], incoming.stride(0), max_frames, state.tokens.shape[1], vocabulary,
        softmax, row_alignment(vocabulary, scores, result) if softmax else row_alignment(vocabulary, result),
        tile.rows, tile.block, tile.picks,
    )  # fmt: skip
    return result
