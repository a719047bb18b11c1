"""A back-off n-gram model as one flat int64 tensor, the *table*.

The model is an automaton. A state is a context that matters: one that some n-gram extends, or that has a back-off
weight. State 0 is the empty context. An n-gram is an arc from its context's state to the state of its longest suffix
that has one. Every other state has a back-off arc, taken only by a word that has no arc of its own there.

An *entry* is `state << 32 | the bits of a float32 natural logarithm`. A *key* is `state << 32 | word`.

| part | length | holds |
| --- | --- | --- |
| header | HEADER | the fields below |
| buckets | BUCKET × buckets | the arcs of every state but 0, as key, entry, key, entry; a free key is 0 |
| unigrams | words | the entry of each word's arc from state 0 |
| back-offs | states | the entry of each state's back-off arc |

The buckets are a cuckoo hash table: a key is in one of two buckets of 32 bytes. So all the loads for one context, with
that of its back-off arc, are independent, and a lookup waits for memory at most order − 1 times, whatever the model's
size. Given a true header, a lookup ends and stays within the table whatever the rest holds.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

ORDER, NUM_WORDS, NUM_BUCKETS, NUM_STATES, START, BOS, EOS, UNK = range(8)
"""The header. START is the state after <s>; BOS, EOS and UNK are the ids of <s>, </s> and <unk>."""
HEADER = 8
BUCKET = 4
MIX_1, MIX_2 = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D
"""The hash's multipliers. They are part of the file format."""

CONTEXT, SUFFIX, COUNT = range(3)
"""The columns of n-grams that are being counted."""

MAX_ORDER = 64
MAX_NGRAMS = 2_000_000_000


def parts(table: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """Views of the slots (a row of key and entry each), the unigrams and the back-offs."""
    unigrams = HEADER + BUCKET * table[NUM_BUCKETS]
    backoffs = unigrams + table[NUM_WORDS]
    return table[HEADER:unigrams].reshape(-1, 2), table[unigrams:backoffs], table[backoffs:][: table[NUM_STATES]]


def split_entries(entries: NDArray[np.int64]) -> tuple[NDArray[np.float32], NDArray[Any]]:
    """Their logarithms and their states."""
    return entries.astype(np.int32).view(np.float32), entries >> 32
