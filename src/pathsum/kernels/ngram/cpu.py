"""Looking words up in an n-gram table. Other kernels inline `lookup`."""

import numpy as np
import torch
from torch import Tensor

from pathsum.kernels.common.cpu.launch import Array, kernel, parallel_for, step
from pathsum.kernels.common.cpu.memory import prefetch
from pathsum.kernels.ngram.layout import BUCKET, HEADER, MIX_1, MIX_2, NUM_BUCKETS, NUM_STATES, NUM_WORDS, ORDER, UNK

AHEAD = 8
"""How many lookups ahead a loop prefetches."""
_WORK = 30
"""What a lookup costs, in elements of a streaming kernel."""


@step
def weight_of(entry: int) -> np.float32:
    return np.int32(entry).view(np.float32)


@step
def unigrams_at(table: Array) -> int:
    return HEADER + BUCKET * table[NUM_BUCKETS]


@step
def backoffs_at(table: Array) -> int:
    return unigrams_at(table) + table[NUM_WORDS]


@step
def mix(key: int) -> np.uint64:
    mixed = np.uint64(key) * np.uint64(MIX_1)
    return (mixed ^ mixed >> np.uint64(32)) * np.uint64(MIX_2)


@step
def buckets_of(table: Array, key: int) -> tuple[int, int]:
    """Where the two buckets that may hold a key begin."""
    mixed, half, count = mix(key), np.uint64(32), np.uint64(table[NUM_BUCKETS])
    high = mixed >> half
    low = (mixed ^ high) & np.uint64(0xFFFFFFFF)
    return HEADER + BUCKET * int(np.int64(high * count >> half)), HEADER + BUCKET * int(np.int64(low * count >> half))


@step
def find_arc(table: Array, state: int, word: int) -> int:
    """Where the entry of an arc from a state other than 0 is, or 0 if there is none. It has no branch to mispredict."""
    key = state << 32 | word
    first, second = buckets_of(table, key)
    found = 0
    for at in (first, first + 2, second, second + 2):
        found = at + 1 if table[np.uint64(at)] == key else found
    return found


@step
def prefetch_buckets(table: Array, state: int, word: int) -> None:
    first, second = buckets_of(table, np.int64(state) << 32 | word)
    prefetch(table, first)
    prefetch(table, second)


@step
def prefetch_arc(table: Array, state: int, word: int) -> None:
    """Start fetching what `lookup` reads first."""
    prefetch_buckets(table, state, word)
    prefetch(table, backoffs_at(table) + state)


@step
def _valid_state(table: Array, state: int) -> int:
    return state if 0 <= state < table[NUM_STATES] else 0


@step
def lookup(table: Array, state: int, word: int) -> tuple[np.float32, int]:
    """The natural logarithm of a word's probability in a state, and the next state.

    A word out of range, such as −1, counts as <unk>, and a state out of range as 0.
    """
    known = word if 0 <= word < table[NUM_WORDS] else table[UNK]
    context, total, at = _valid_state(table, state), np.float32(0), unigrams_at(table) + known
    for _ in range(table[ORDER] - 1):
        if context == 0:
            break
        backoff = table[np.uint64(backoffs_at(table) + context)]
        found = find_arc(table, context, known)
        if found:
            at = found
            break
        total += weight_of(backoff)
        context = _valid_state(table, backoff >> 32)
    entry = table[np.uint64(at)]
    return total + weight_of(entry), _valid_state(table, entry >> 32)


@kernel
def advance_kernel(
    begin: int, end: int, table: Array, states: Array, words: Array, log_probs: Array, next_states: Array
) -> None:
    for i in range(begin, end):
        if i + AHEAD < end:
            prefetch_arc(table, states[i + AHEAD], words[i + AHEAD])
        log_probs[i], next_states[i] = lookup(table, states[i], words[i])


@kernel
def walk_kernel(table: Array, state: int, words: Array, log_probs: Array) -> None:
    """Score words one after another."""
    for i in range(len(words)):
        log_probs[i], state = lookup(table, state, words[i])


def advance(table: Tensor, states: Tensor, words: Tensor) -> tuple[Tensor, Tensor]:
    """`states` and `words` are contiguous int64 vectors."""
    count = len(states)
    results = np.empty(count, np.float32), np.empty(count, np.int64)
    parallel_for(advance_kernel, count, count * _WORK, table.numpy(), states.numpy(), words.numpy(), *results)
    return torch.from_numpy(results[0]), torch.from_numpy(results[1])
