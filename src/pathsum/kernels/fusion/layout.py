"""The tables of shallow fusion. Beside the n-gram model's, each is int32 with rows of 32 bytes.

Words and phrases are matched on text, so any tokenization matches. A text's *key* is a polynomial hash of its bytes:
appending a token takes one multiplication and one addition, however long the token is.

`segments` cuts each token's text at word boundaries. Row v is token v's first segment, and most tokens have no other.

`words` and `phrases` are tries with a node for each prefix. Row 0 is a header, then come the roots (one for each list),
the other nodes, and the slots of a cuckoo hash table from keys to nodes. A free slot holds 0.

A hypothesis's *state* is three int32: the n-gram model's state, a node of `words` and a node of `phrases`. Once a word
has left a trie, its node is minus the root, until the word ends. A hypothesis's score includes both nodes'
*look-ahead*: an advance on what the word or phrase will score, which is taken back when the hypothesis moves on.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

ROW = 8
ROOT = 1
"""That of the first list."""

KEY, POWER, SPELLING_SCORE, STARTS_WORD, NEXT, TOKEN_WORD = 0, 2, 4, 5, 6, 7
"""A segment: its key and BASE to the power of its length (int64); its float32 score in an unknown word; whether a
boundary comes before it; the token's next segment or 0; and the token's id in a model over tokens."""
UNKNOWN, UNSCORED = -1, -2
"""In place of an id: what the model lacks, and punctuation that it passes over."""

SLOTS, SHIFT, LM_WEIGHT, WORD_BONUS, UNKNOWN_SCORE = range(2, 7)
"""A trie's header: the slots' first row, and 64 less the logarithm of their number. `words` has the float32 rest."""

LOOKAHEAD = 2
"""Every node has a KEY, and this float32."""
WORD, SCORE_IF_UNKNOWN = 3, 4
"""A node of `words`: the model's id for this text or UNKNOWN, and the text's float32 score as a word without an id."""
FALLBACK, BONUS, AFTER_BOUNDARY = 3, 4, 5
"""A node of `phrases`: Aho-Corasick's failure link; if a word ends here, the float32 bonus and the next node."""

WORD_LM, TOKEN_LM, WORDS, PHRASES = 1, 2, 4, 8
"""The bits of `mode`. WORDS is set by a model over words, or by a lexicon."""

BASE, MIX_1, MIX_2 = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85
MIN_LOG_PROB = -1000.0
"""Keeps a model's −inf out of differences."""

LETTERS = np.ones(256, np.int32)
"""How many letters each byte of UTF-8 counts for. A character of Chinese, Japanese or Korean counts for three."""
LETTERS[[0, ord(" ")]], LETTERS[0x80:0xC0], LETTERS[0xE3:0xEE] = 0, 0, 3


def key_and_power(text: bytes) -> tuple[int, int]:
    key = 0
    for byte in text:
        key = (key * BASE + byte) % 2**64
    return key, pow(BASE, len(text), 2**64)


class FusionTables(NamedTuple):
    """A table that `mode` does not call for is a stand-in, and is not read."""

    lm: Tensor
    segments: Tensor
    words: Tensor
    phrases: Tensor
    mode: int
