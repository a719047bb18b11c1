"""Top-k for a large k: a radix selection that many programs share, and the winners' order.

The threshold is found a byte at a time, from a histogram of the keys that share its higher bytes. Two more passes count
each part's winners and write them, in the order of position. A row may be just some groups of neighbours.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pathsum.kernels.common.gpu.launch import Kernel, ceil_div, processors
from pathsum.kernels.common.gpu.turns import COUNTER, announce, wait_for
from pathsum.kernels.topk.gpu_select import lowest, place_winners, to_keys
from pathsum.kernels.topk.layout import key_dtype

BINS = tl.constexpr(256)
BLOCK, WARPS = 2048, 4
PARTS_A_PROCESSOR, MAX_PARTS = 4, tl.constexpr(512)
RANK_TILE = 32, 128
"""The winners that a program places, and how many others it compares them with at a time."""


@triton.jit
def _narrow(
    histograms: tl.tensor, passes: tl.tensor, k: tl.tensor, INT: tl.constexpr, BYTES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The threshold's known bytes and the bits below them; how many keys have those bytes, and how many of them win."""
    place = tl.arange(0, BINS)
    prefix, least, shift, wanted = tl.zeros([], INT), tl.full([], -BINS // 2, INT), tl.full([], 8 * BYTES, INT), k
    tied = k + 1
    for i in range(passes):
        if tied > wanted:
            sizes = tl.load(histograms + i * BINS + (BINS - 1 - place))
            rank = tl.sum((tl.cumsum(sizes) < wanted).to(tl.int32))
            wanted, tied = wanted - tl.sum(tl.where(place < rank, sizes, 0)), tl.sum(tl.where(place == rank, sizes, 0))
            prefix, shift = least + (BINS - 1 - rank), shift - 8
            least = prefix * BINS
    return prefix, shift, tied, wanted


@triton.jit
def _load_block(
    row: "tuple[tl.tensor, ...]", first: tl.tensor, GATHERED: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Their keys, which of them exist, their values and their positions."""
    x, groups, group_shift, end, count, flip = row
    position = first + tl.arange(0, BLOCK)
    exists = position < end
    if GATHERED:
        start = tl.load(groups + (position >> group_shift), exists, 0).to(tl.int32) << group_shift
        position = start + (position & (1 << group_shift) - 1)
        exists &= position < count
    value = tl.load(x + position, exists, 0)
    return to_keys(value) ^ flip, exists, value, position


@Kernel
def radix_kernel(
    x: tl.tensor, groups: tl.tensor, scratch: tl.tensor, keys: tl.tensor, values: tl.tensor, indices: tl.tensor,
    stride: tl.int64, pitch: tl.int64, rows: tl.int32, count: tl.int32, k: tl.int32, parts: tl.int32, span: tl.int32,
    group_shift: tl.int32, flip: tl.int32, GATHERED: tl.constexpr, BYTES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a turn from a counter: one pass over one part of a row. It waits for that row's pass before.

    After the counter, each row's scratch has its finished turns, its histograms, and two counts for each part.
    """
    turn = tl.atomic_add(scratch, 1, sem="relaxed")
    done, row, part = turn // (rows * parts), (turn // parts % rows).to(tl.int64), turn % parts
    finished = scratch + COUNTER + row * pitch
    histograms, counts = finished + COUNTER, finished + COUNTER + BYTES * BINS
    begin, end = part * span, tl.minimum(part * span + span, k << group_shift if GATHERED else count)
    source = x + row * stride, groups + row * k, group_shift, end, count, flip
    wait_for(finished, done * parts, True)
    prefix, shift, tied, wanted = _narrow(histograms, tl.minimum(done, BYTES), k, keys.dtype.element_ty, BYTES)
    if done < BYTES:
        if tied > wanted:
            sizes, least = tl.zeros([BINS], tl.int32), tl.where(done == 0, -BINS // 2, prefix * BINS)
            for first in range(begin, end, BLOCK):
                key, exists, _value, _position = _load_block(source, first, GATHERED, BLOCK)
                high = key >> shift - 8
                is_tied = exists & ((done == 0) | (high >> 8 == prefix))
                sizes += tl.histogram(tl.where(is_tied, high - least, 0).to(tl.int32), BINS, is_tied)
            tl.atomic_add(histograms + done * BINS + tl.arange(0, BINS), sizes, sizes > 0, sem="relaxed")
    elif done == BYTES:
        above, ties = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
        for first in range(begin, tl.where(part < parts - 1, end, begin), BLOCK):
            key, exists, _value, _position = _load_block(source, first, GATHERED, BLOCK)
            above += (exists & (key >> shift > prefix)).to(tl.int32)
            ties += (exists & (key >> shift == prefix)).to(tl.int32)
        tl.store(counts + 2 * part, tl.sum(above))
        tl.store(counts + 2 * part + 1, tl.sum(ties))
    else:
        other = tl.arange(0, MAX_PARTS)
        above_before = tl.sum(tl.load(counts + 2 * other, other < part, 0))
        ties_before = tl.sum(tl.load(counts + 2 * other + 1, other < part, 0))
        for first in range(begin, end, BLOCK):
            key, exists, value, position = _load_block(source, first, GATHERED, BLOCK)
            slot, wins, above_before, ties_before = place_winners(
                exists & (key >> shift > prefix), exists & (key >> shift == prefix), above_before, ties_before, wanted
            )
            tl.store(keys + row * k + slot, key, wins)
            tl.store(values + row * k + slot, value, wins)
            tl.store(indices + row * k + slot, position, wins)
    announce(finished)


@Kernel
def rank_kernel(
    keys: tl.tensor, values: tl.tensor, indices: tl.tensor, sorted_values: tl.tensor, sorted_indices: tl.tensor,
    stride: tl.int64, k: tl.int32, OWN: tl.constexpr, OTHERS: tl.constexpr,
) -> None:  # fmt: skip
    """A program finds the places of OWN winners of one row, by counting those that beat each."""
    row, start = (tl.program_id(0) // tl.cdiv(k, OWN)).to(tl.int64), tl.program_id(0) % tl.cdiv(k, OWN) * OWN
    keys, i, lane = keys + row * stride, start + tl.arange(0, OWN), tl.arange(0, OTHERS)
    mine, near = tl.load(keys + i, i < k, 0)[:, None], start // OTHERS * OTHERS
    theirs = tl.load(keys + near + lane, near + lane < k, lowest(mine.dtype))[None, :]
    beaten = tl.where((near + lane)[None, :] < i[:, None], theirs >= mine, theirs > mine).to(tl.int32)
    for first in range(0, near, OTHERS):
        beaten += (tl.load(keys + first + lane)[None, :] >= mine).to(tl.int32)
    for first in range(near + OTHERS, k, OTHERS):
        beaten += (tl.load(keys + first + lane, first + lane < k, lowest(mine.dtype))[None, :] > mine).to(tl.int32)
    source, target = row * k + i, row * k + tl.sum(beaten, 1)
    tl.store(sorted_values + target, tl.load(values + source, i < k), i < k)
    tl.store(sorted_indices + target, tl.load(indices + source, i < k), i < k)


def select(
    x: Tensor, values: Tensor, indices: Tensor, largest: bool, groups: Tensor | None = None, shift: int = 0
) -> Tensor:
    """Fill the results by position, and return their keys. With R×k `groups` of 2**shift, only those are read."""
    (rows, count), k, width = x.shape, values.shape[1], max(x.element_size(), 2)
    most = min(ceil_div(processors(x.device) * PARTS_A_PROCESSOR, rows), MAX_PARTS.value)
    length = count if groups is None else k << shift
    span = ceil_div(length, most * BLOCK) * BLOCK
    parts = ceil_div(length, span)
    pitch = COUNTER.value + width * BINS.value + ceil_div(2 * parts, COUNTER.value) * COUNTER.value
    scratch = x.new_zeros(COUNTER.value + rows * pitch, dtype=torch.int32)
    keys = x.new_empty(values.shape, dtype=key_dtype(x.dtype))
    radix_kernel(
        (width + 2) * rows * parts, WARPS, x, indices if groups is None else groups, scratch, keys, values, indices,
        x.stride(0), pitch, rows, count, k, parts, span, shift, largest - 1, groups is not None, width, BLOCK,
    )  # fmt: skip
    return keys


def ranked(keys: Tensor, values: Tensor, indices: Tensor) -> list[Tensor]:
    """The results in order. The work grows with the square of k."""
    (rows, k), results = keys.shape, [torch.empty_like(values), torch.empty_like(indices)]
    rank_kernel(rows * ceil_div(k, RANK_TILE[0]), 4, keys, values, indices, *results, keys.stride(0), k, *RANK_TILE)
    return results
