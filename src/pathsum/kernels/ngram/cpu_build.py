"""Building an n-gram table in place, from batches of n-grams in rising order.

While it is built, an arc leads to its own n-gram's state, or to 0 if that has none yet. `finish` then links each state
to its longest suffix, as Aho and Corasick's automaton does.
"""

import numpy as np

from pathsum.kernels.common.cpu.launch import Array, kernel, parallel_for, step
from pathsum.kernels.common.cpu.memory import prefetch
from pathsum.kernels.ngram import layout
from pathsum.kernels.ngram.cpu import (
    AHEAD,
    backoffs_at,
    buckets_of,
    find_arc,
    lookup,
    prefetch_arc,
    prefetch_buckets,
    unigrams_at,
    weight_of,
)
from pathsum.kernels.ngram.layout import BUCKET, HEADER, NUM_BUCKETS, NUM_STATES, NUM_WORDS, ORDER

LOAD = 0.82
"""The share of slots in use. Two buckets of two slots can reach 0.89, but insertion slows long before."""
_MAX_EVICTIONS = 500
_DONE, _FULL = -1, -2
_CHUNK = 256


@step
def _entry(weight: float, state: int) -> int:
    return state << 32 | int(np.float32(weight).view(np.uint32))


@step
def _insert(table: Array, key: int, entry: int, spill: Array) -> bool:
    """Add an arc, moving others to their second bucket. If the table is too full, one arc is left in `spill`."""
    came_from, random = 0, key
    for _ in range(_MAX_EVICTIONS):
        first, second = buckets_of(table, key)
        for at in (first, second, first + 2, second + 2):
            if table[at] == 0:
                table[at], table[at + 1] = key, entry
                return True
        random = (random & 0x7FFFFFFF) * 1103515245 + 12345
        came_from = second if first == came_from else first
        at = came_from + (random >> 20 & 2)
        key, entry, table[at], table[at + 1] = table[at], table[at + 1], key, entry
    spill[0], spill[1] = key, entry
    return False


@step
def _new_state(table: Array, lengths: Array, length: int, backoff: float) -> int:
    state = table[NUM_STATES]
    table[NUM_STATES] += 1
    table[backoffs_at(table) + state], lengths[state] = _entry(backoff, 0), length
    return state


@step
def _arc_at(table: Array, state: int, word: int) -> int:
    return find_arc(table, state, word) if state else unigrams_at(table) + word


@kernel
def add_kernel(
    table: Array, lengths: Array, spill: Array, words: Array, log_probs: Array, backoffs: Array, contexts: Array
) -> int:
    """Returns _DONE, _FULL, or the row of an n-gram that is there with other weights. A batch may be added again.

    All rows take one word at a time, so that their cache misses overlap. A context that the model does not list is
    added with a weight of NaN, for `link_kernel` to fill in.
    """
    count, order = words.shape
    for column in range(order):
        for i in range(count):
            if column and i + 2 * AHEAD < count:
                prefetch_buckets(table, contexts[i + 2 * AHEAD], words[i + 2 * AHEAD, column])
            state, word = contexts[i], words[i, column]
            at, is_context = _arc_at(table, state, word), column < order - 1
            backoff = np.float32(0) if is_context or order == table[ORDER] else backoffs[i]
            if not at or order == 1:
                contexts[i] = _new_state(table, lengths, column + 1, backoff) if is_context or backoff else 0
                entry = _entry(np.float32(np.nan) if is_context else log_probs[i], contexts[i])
                if at:
                    table[at] = entry
                elif not _insert(table, state << 32 | word, entry, spill):
                    return _FULL
            elif is_context:
                if table[at] >> 32 == 0:
                    table[at] |= _new_state(table, lengths, column + 1, backoff) << 32
                contexts[i] = table[at] >> 32
            elif (
                weight_of(table[at]) != log_probs[i]
                or weight_of(table[backoffs_at(table) + (table[at] >> 32)]) != backoff
            ):
                return i
    return _DONE


@kernel
def rehash_kernel(table: Array, slots: Array, spill: Array) -> bool:
    for i in range(len(slots)):  # noqa: SIM110
        if slots[i, 0] and not _insert(table, slots[i, 0], slots[i, 1], spill):
            return False
    return True


@step
def _link(table: Array, at: int) -> None:
    key, entry, backoffs = table[at], table[at + 1], backoffs_at(table)
    weight, own = weight_of(entry), entry >> 32
    backoff = table[backoffs + (key >> 32)]
    shorter, suffix = lookup(table, backoff >> 32, key & 0xFFFFFFFF)
    if own:
        table[backoffs + own] |= suffix << 32
    table[at + 1] = _entry(weight if weight == weight else weight_of(backoff) + shorter, own if own else suffix)


@kernel
def link_kernel(begin: int, end: int, table: Array, lengths: Array, length: int) -> None:
    """Finish the arcs from contexts of one length, in a range of chunks of slots. Shorter ones must be finished."""
    chosen, backoffs = np.empty(_CHUNK, np.int64), backoffs_at(table)
    for chunk in range(begin, end):
        count, first = 0, HEADER + 2 * _CHUNK * chunk
        for at in range(first, min(first + 2 * _CHUNK, unigrams_at(table)), 2):
            chosen[count] = at
            count += lengths[table[at] >> 32] == length
        for i in range(count):
            prefetch(table, backoffs + (table[chosen[i]] >> 32))
            prefetch(table, backoffs + (table[chosen[i] + 1] >> 32))
        for i in range(count):
            key = table[chosen[i]]
            prefetch_arc(table, table[backoffs + (key >> 32)] >> 32, key & 0xFFFFFFFF)
        for i in range(count):
            _link(table, chosen[i])


class TableBuilder:
    """`expected` is the number of n-grams above order 1. Room for `capacity` of them is made at once."""

    def __init__(self, order: int, num_words: int, expected: int, capacity: int) -> None:
        self._expected = expected
        self._allocate(np.array([order, num_words, 0, 1, 0, 0, 0, 0]), capacity)

    def _allocate(self, header: Array, capacity: int) -> None:
        """Every arc may come to have a state. The pages of those that do not are never touched."""
        buckets = int(capacity / LOAD) // 2 + 4
        states = header[NUM_WORDS] + 2 * buckets + 2
        memory = np.zeros(HEADER + BUCKET * buckets + header[NUM_WORDS] + states + 8, np.int64)
        self._table = memory[-memory.ctypes.data % 64 // 8 :]
        self._table[:HEADER], self._table[NUM_BUCKETS] = header, buckets
        self._capacity, self._lengths = capacity, np.zeros(states, np.uint8)

    def _grow(self, spill: Array) -> None:
        old, lengths, is_whole = self._table, self._lengths[: self._table[NUM_STATES]], False
        while not is_whole:
            if self._capacity > layout.MAX_NGRAMS:
                raise ValueError(f"has over {layout.MAX_NGRAMS:,} n-grams with the contexts that it lacks: prune it")
            self._allocate(old[:HEADER], max(min(4 * self._capacity, self._expected), self._capacity * 5 // 4) + 4)
            is_whole = all(
                rehash_kernel(self._table, slots, np.empty(2, np.int64))
                for slots in (layout.parts(old)[0], spill[None])
            )
        for new_part, old_part in zip(layout.parts(self._table)[1:], layout.parts(old)[1:], strict=True):
            new_part[:] = old_part
        self._lengths[: len(lengths)] = lengths

    def add(self, words: Array, log_probs: Array, backoffs: Array) -> int | None:
        """Add N×order int32 ids with their float32 natural logarithms.

        Returns the row of the first n-gram that was added before with other weights, if there is one.
        """
        spill = np.empty(2, np.int64)
        while True:
            contexts = np.zeros(len(words), np.int64)
            outcome = add_kernel(self._table, self._lengths, spill, words, log_probs, backoffs, contexts)
            if outcome != _FULL:
                return None if outcome == _DONE else int(outcome)
            self._grow(spill)

    def finish(self, bos: int, eos: int, unk: int) -> Array:
        table = self._table
        slots, unigrams, backoffs = layout.parts(table)
        for length in range(1, table[ORDER]):
            parallel_for(link_kernel, -(-len(slots) // _CHUNK), 10 * len(slots), table, self._lengths, length)
        table[[layout.START, layout.BOS, layout.EOS, layout.UNK]] = unigrams[bos] >> 32, bos, eos, unk
        return table[: HEADER + slots.size + len(unigrams) + len(backoffs)]
