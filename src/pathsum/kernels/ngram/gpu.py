"""Looking words up in an n-gram table. Other kernels call `open_table` once, and then inline `lookup`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pathsum.kernels.common.gpu.launch import Kernel, ceil_div
from pathsum.kernels.ngram import layout

ORDER, NUM_WORDS, NUM_BUCKETS, NUM_STATES, UNK = map(
    tl.constexpr, (layout.ORDER, layout.NUM_WORDS, layout.NUM_BUCKETS, layout.NUM_STATES, layout.UNK)
)
HEADER, BUCKET, MIX_1, MIX_2 = map(tl.constexpr, (layout.HEADER, layout.BUCKET, layout.MIX_1, layout.MIX_2))
BLOCK = 128


@triton.jit
def open_table(table: tl.tensor) -> "Any":
    """Read the header into registers, for `lookup`."""
    return (
        table + HEADER,
        tl.load(table + ORDER).to(tl.int32),
        tl.load(table + NUM_WORDS).to(tl.int32),
        tl.load(table + NUM_BUCKETS).to(tl.int32),
        tl.load(table + NUM_STATES).to(tl.int32),
        tl.load(table + UNK).to(tl.int32),
    )


@triton.jit
def _weight_of(entry: tl.tensor) -> tl.tensor:
    return entry.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _valid(index: tl.tensor, count: tl.tensor, otherwise: tl.tensor) -> tl.tensor:
    return tl.where((index >= 0) & (index < count), index, otherwise).to(tl.int32)


@triton.jit
def _find_arc(buckets: tl.tensor, count: tl.tensor, state: tl.tensor, word: tl.tensor, live: tl.tensor) -> "Any":
    """Whether the arc exists, and its entry. The eight loads touch two sectors, and none waits for another."""
    key = state.to(tl.int64) << 32 | word.to(tl.int64)
    mixed = key * MIX_1
    mixed = (mixed ^ (mixed >> 32 & 0xFFFFFFFF)) * MIX_2
    high = mixed >> 32 & 0xFFFFFFFF
    first = buckets + BUCKET * (high * count >> 32)
    second = buckets + BUCKET * (((mixed ^ high) & 0xFFFFFFFF) * count >> 32)
    found, entry = tl.zeros(key.shape, tl.int1), tl.zeros(key.shape, tl.int64)
    for i in tl.static_range(4):
        slot = (first if i < 2 else second) + i % 2 * 2
        matches = tl.load(slot, live, 0) == key
        entry = tl.where(matches, tl.load(slot + 1, live, 0), entry)
        found |= matches
    return found & live, entry


@triton.jit
def lookup(model: "Any", state: tl.tensor, word: tl.tensor, mask: tl.tensor) -> "Any":
    """The natural logarithm of each word's probability in its state (float32), and the next state (int32).

    `model` is from `open_table`. The others are blocks that broadcast to one shape. A word out of range, such as −1,
    counts as <unk>, and a state out of range as 0. A lane outside the mask reads nothing, and gets 0 and 0.
    Lanes exchange nothing, so there is no barrier.
    """
    buckets, order, num_words, num_buckets, num_states, unk = model
    unigrams = buckets + BUCKET * num_buckets.to(tl.int64)
    state, word = tl.broadcast(tl.where(mask, _valid(state, num_states, 0), 0), _valid(word, num_words, unk))
    entry, total = tl.load(unigrams + word, mask, 0), tl.zeros(state.shape, tl.float32)
    for _ in range(order - 1):
        live = state != 0
        backoff = tl.load(unigrams + num_words + state, live, 0)
        found, arc = _find_arc(buckets, num_buckets, state, word, live)
        entry, backoff = tl.where(found, arc, entry), tl.where(found, 0, backoff)
        total += _weight_of(backoff)
        state = _valid((backoff >> 32).to(tl.int32), num_states, 0)
    return total + _weight_of(entry), _valid((entry >> 32).to(tl.int32), num_states, 0)


@Kernel
def advance_kernel(
    table: tl.tensor, states: tl.tensor, words: tl.tensor, log_probs: tl.tensor, next_states: tl.tensor,
    count: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A thread owns one lookup."""
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    exists = i < count
    log_prob, state = lookup(open_table(table), tl.load(states + i, exists, 0), tl.load(words + i, exists, 0), exists)
    tl.store(log_probs + i, log_prob, exists)
    tl.store(next_states + i, state, exists)


def advance(table: Tensor, states: Tensor, words: Tensor) -> tuple[Tensor, Tensor]:
    """`states` and `words` are contiguous int64 vectors."""
    count, log_probs, next_states = len(states), torch.empty_like(states, dtype=torch.float32), torch.empty_like(states)
    advance_kernel(ceil_div(count, BLOCK), BLOCK // 32, table, states, words, log_probs, next_states, count, BLOCK)
    return log_probs, next_states
