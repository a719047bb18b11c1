"""The search on a GPU: in one launch for the usual networks, and otherwise a launch or two for each step."""

import functools
import math

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from pathsum.kernels.common.gpu.launch import Kernel, ceil_div, power_of_two, processors, row_alignment
from pathsum.kernels.transducer_search import gpu_layout as at
from pathsum.kernels.transducer_search.gpu_layout import Sizes, as_constants, sizes_of, window
from pathsum.kernels.transducer_search.gpu_network import (
    PROJECTION_TILE,
    Shapes,
    hidden_tile,
    logits_tile,
    lstm_tile,
    stateless_tile,
)
from pathsum.kernels.transducer_search.gpu_nodes import rank_row
from pathsum.kernels.transducer_search.gpu_rounds import take_rounds
from pathsum.kernels.transducer_search.layout import Beams, Network, SearchConfig, arcs_of

__all__ = ["FusedSearch", "rows_to_join", "select", "window"]

TAKEN, DONE, LAST_STEP, COUNTERS = map(tl.constexpr, (0, 32, 64, 96))
"""Each counter has its own lines of the cache."""
ALL_DONE = tl.constexpr(1 << 48)
WARPS, MAX_STAGES, SPARE_BYTES = 8, 6, 8192


@Kernel
def search_kernel(
    memory: tl.tensor, history: tl.tensor, arcs: tl.tensor, nodes: tl.tensor,
    lm: tl.tensor, segments: tl.tensor, words: tl.tensor, phrases: tl.tensor,
    encoder: tl.tensor, embedding: tl.tensor, projection: tl.tensor, projection_bias: tl.tensor, output: tl.tensor,
    output_bias: tl.tensor, addresses: tl.tensor,
    hidden: tl.tensor, cells: tl.tensor, joint: tl.tensor, logits: tl.tensor, counters: tl.tensor,
    batch: tl.int32, capacity: tl.int32, first_entry: tl.int32, max_symbols: tl.int32,
    batch_stride: tl.int64, frame_stride: tl.int64, SIZES: tl.constexpr, NET: tl.constexpr,
) -> None:  # fmt: skip
    """The whole search of a chunk. The weights stay in the L2 cache, and the host takes no part.

    A step has phases: each layer of the predictor, the joiner's hidden rows, its logits, the nodes, and the rounds.
    Their tasks are numbered in that order. A program takes the next number, and waits for the earlier phases to end.
    The steps are even in number, so that the states end in the copy in which they began.
    """
    hypotheses, rows, tables = memory + batch * at.UTTERANCE_FIELDS, batch * SIZES.beam, (lm, segments, words, phrases)
    row_tiles, column_tiles = tl.cdiv(rows, NET.tile_rows), tl.cdiv(NET.columns, NET.joiner_columns)
    layer_tasks = row_tiles * tl.cdiv(NET.hidden * (1 if NET.context else 4), NET.tile_columns)
    hidden_from = layer_tasks * NET.layers
    logits_from = hidden_from + tl.cdiv(rows, PROJECTION_TILE) * tl.cdiv(NET.joint, PROJECTION_TILE)
    nodes_from = logits_from + tl.cdiv(rows * SIZES.window, NET.joiner_rows) * column_tiles
    rounds_from = nodes_from + (rows if SIZES.beam > 1 else 0)  # One row's nodes and rounds are one task.
    done = tl.zeros([], tl.int64)
    while done < ALL_DONE:
        number = tl.atomic_add(counters + TAKEN, 1, sem="relaxed")
        step = number // (rounds_from + batch)
        task, copy = (number - step * (rounds_from + batch)).to(tl.int32), step & 1
        phase = tl.where(task < hidden_from, task // layer_tasks * layer_tasks, hidden_from)
        phase = tl.where(task < logits_from, phase, logits_from)
        phase = tl.where(task < nodes_from, phase, tl.where(task < rounds_from, nodes_from, rounds_from))
        index = task - phase
        done = tl.atomic_add(counters + DONE, 0, sem="acquire")
        while done < number - index:
            done = tl.atomic_add(counters + DONE, 0, sem="acquire")
        tl.debug_barrier()
        if (phase == 0) & (copy == 0):
            done = tl.where(tl.load(counters + LAST_STEP) < step, ALL_DONE, done)

        if done < ALL_DONE:
            if phase < hidden_from:
                if NET.context:
                    stateless_tile(index, copy, rows, hypotheses, embedding, addresses, hidden, cells, NET)
                else:
                    layer = phase // layer_tasks
                    lstm_tile(index, layer, copy, rows, hypotheses, embedding, addresses, hidden, cells, NET)
            elif phase == hidden_from:
                hidden_tile(
                    index, copy, rows, memory, hypotheses, hidden, projection, projection_bias, encoder, batch_stride,
                    frame_stride, joint, SIZES.beam, SIZES.window, NET,
                )  # fmt: skip
            elif phase == logits_from:
                logits_tile(index, rows * SIZES.window, joint, output, output_bias, logits, NET)
            else:
                if phase == nodes_from:
                    rank_row(index, memory, hypotheses, logits, column_tiles * NET.joiner_columns, nodes, tables, SIZES)
                    tl.debug_barrier()
                if phase == rounds_from:
                    goes_on = take_rounds(
                        index, memory, hypotheses, nodes, arcs, history, capacity, first_entry, max_symbols, SIZES
                    )
                    tl.store(counters + LAST_STEP, step + 1, goes_on)
        tl.debug_barrier()
        tl.atomic_add(counters + DONE, tl.where(done < ALL_DONE, 1, ALL_DONE).to(tl.int64), sem="release")


@Kernel
def select_kernel(
    memory: tl.tensor, history: tl.tensor, arcs: tl.tensor, nodes: tl.tensor,
    lm: tl.tensor, segments: tl.tensor, words: tl.tensor, phrases: tl.tensor, logits: tl.tensor,
    batch: tl.int32, capacity: tl.int32, first_entry: tl.int32, max_symbols: tl.int32, stride: tl.int64,
    SIZES: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns an utterance: its rows' nodes, and then its rounds."""
    b, hypotheses = tl.program_id(0), memory + batch * at.UTTERANCE_FIELDS
    for k in range(SIZES.beam):
        rank_row(b * SIZES.beam + k, memory, hypotheses, logits, stride, nodes, (lm, segments, words, phrases), SIZES)
    tl.debug_barrier()
    take_rounds(b, memory, hypotheses, nodes, arcs, history, capacity, first_entry, max_symbols, SIZES)


@functools.lru_cache(64)
def _plan(config: SearchConfig, mode: int, device: torch.device) -> tuple[Sizes, Tensor]:
    return sizes_of(config, mode), torch.tensor(arcs_of(config), dtype=torch.int32, device=device)


def _arguments(beams: Beams, config: SearchConfig) -> tuple[tuple[Tensor, ...], tuple[int, ...], Sizes]:
    """The pointers and the scalars that both ways of searching begin with."""
    memory, history, tables = beams.memory, beams.history, beams.fusion
    sizes, arcs = _plan(config, tables.mode if tables else 0, memory.device)
    nodes = history.new_empty((beams.batch * sizes.beam * sizes.window, at.NODE_FIELDS.value, sizes.slots))
    pointers = memory, history, arcs, nodes, *(tables[:4] if tables else [arcs] * 4)
    return pointers, (beams.batch, history.shape[1], beams.first_entry, config.max_symbols), sizes


def rows_to_join(due: NDArray[np.int64], rows: int) -> NDArray[np.int64]:
    """All of them: rows that wait cost little here, and may then need no step of their own."""
    return np.arange(rows)


def select(beams: Beams, logits: Tensor, rows: NDArray[np.int64], config: SearchConfig) -> None:
    """Take each utterance through a round or more. `logits` are float32, with contiguous columns, for all the nodes."""
    pointers, scalars, sizes = _arguments(beams, config)
    select_kernel(beams.batch, WARPS, *pointers, logits, *scalars, logits.stride(0), as_constants(sizes))


@functools.cache
def _hardware(device: torch.device) -> tuple[int, bool]:
    """A program's shared memory, and whether there is TensorFloat-32."""
    if device.type != "cuda":
        return 1 << 16, False
    card = torch.cuda.get_device_properties(device)
    shared = getattr(card, "shared_memory_per_block_optin", 0) or card.shared_memory_per_block
    return shared, not torch.version.hip and card.major >= 8


def _tiles(config: SearchConfig, rows: int) -> tuple[int, int, int, int]:
    """The predictor's rows and columns, and the joiner's: about a task for each multiprocessor, in two classes."""
    frames = window(config)
    if rows > 32:
        return 64, 64, 64 if frames < 8 else 128, 128
    return 32, 32, 32 if frames == 1 else 64, 64 if frames * config.columns <= 16384 else 128


def _shapes_of(network: Network, config: SearchConfig, rows: int) -> Shapes:
    embedding, (columns, joint) = network.embedding, network.output.weight.shape
    widths, size = (embedding.shape[1], network.hidden_size, joint), embedding.element_size()
    shared, has_tf32 = _hardware(embedding.device)
    tiles, depth = _tiles(config, rows), power_of_two(max(widths), 16, 256 // size)
    # Splitting floats takes the memory of two more stages.
    fitting = [
        (shared - SPARE_BYTES) // (sum(tile) * depth * size) - 2 * (size == 4) for tile in (tiles[:2], tiles[2:])
    ]
    stages = [min(max(count, 1), MAX_STAGES) for count in fitting]
    return Shapes(
        *widths, columns, network.depth, network.context, int(network.rectifies), network.activation,
        math.gcd(16 // size, *widths), int(has_tf32 and size == 4), *tiles, depth, *stages,
    )  # fmt: skip


def _aligned(tensor: Tensor) -> Tensor:
    is_usable = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if is_usable else tensor.clone(memory_format=torch.contiguous_format)


class FusedSearch:
    """It holds the predictor's states, and reads the model's weights where they lie."""

    def __init__(self, network: Network, config: SearchConfig, rows: int) -> None:
        self.config, self.rows, self.shapes = config, rows, _shapes_of(network, config, rows)
        self.weights = [_aligned(tensor) for tensor in network.tensors]
        like, shape = network.embedding, (2, network.depth, rows, network.hidden_size)
        addresses = torch.from_numpy(np.array([tensor.data_ptr() for tensor in self.weights[5:]], np.int64))
        self.addresses, self.hidden = addresses.to(like.device, non_blocking=True), like.new_zeros(shape)
        if network.context:
            self.cells = like.new_zeros((2, rows, network.context), dtype=torch.int32)
        else:
            self.cells = like.new_zeros(shape, dtype=torch.float32)

    def run(self, beams: Beams, encoder_out: Tensor) -> None:
        (pointers, scalars, sizes), shapes, like = _arguments(beams, self.config), self.shapes, self.hidden
        nodes, columns = (
            self.rows * sizes.window,
            ceil_div(shapes.columns, shapes.joiner_columns) * shapes.joiner_columns,
        )
        joint, logits = like.new_empty((nodes, shapes.joint)), like.new_empty((nodes, columns), dtype=torch.float32)
        if row_alignment(shapes.joint, encoder_out) < min(shapes.align, 16 // encoder_out.element_size()):
            encoder_out = encoder_out.clone(memory_format=torch.contiguous_format)
        search_kernel(
            processors(like.device), WARPS, *pointers, encoder_out, *self.weights[:5], self.addresses,
            self.hidden, self.cells, joint, logits, beams.memory.new_zeros(COUNTERS.value), *scalars,
            *encoder_out.stride()[:2], as_constants(sizes), as_constants(shapes),
        )  # fmt: skip
