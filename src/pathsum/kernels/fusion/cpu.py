"""Shallow fusion for other kernels to inline: `advance` for each token, and `finish` at the end.

`tables` is from `open_tables`, and a state is three integers. Scores are float32, as on a GPU.
"""

from typing import Any

import numpy as np

from pathsum.kernels.common.cpu.launch import Array, step
from pathsum.kernels.fusion.layout import (
    AFTER_BOUNDARY,
    BONUS,
    FALLBACK,
    KEY,
    LM_WEIGHT,
    LOOKAHEAD,
    MIN_LOG_PROB,
    MIX_1,
    MIX_2,
    NEXT,
    PHRASES,
    POWER,
    ROOT,
    ROW,
    SCORE_IF_UNKNOWN,
    SHIFT,
    SLOTS,
    SPELLING_SCORE,
    STARTS_WORD,
    TOKEN_LM,
    TOKEN_WORD,
    UNKNOWN,
    UNKNOWN_SCORE,
    UNSCORED,
    WORD,
    WORD_BONUS,
    WORD_LM,
    WORDS,
    FusionTables,
)
from pathsum.kernels.ngram.cpu import lookup
from pathsum.kernels.ngram.layout import EOS

Tables = tuple[Array, Array, Array, Array, int]
ZERO = np.float32(0)
_long: Any = np.int64


def open_tables(tables: FusionTables) -> Tables:
    lm, segments, words, phrases = (table.numpy().ravel() for table in tables[:4])
    return lm, segments, words, phrases, tables.mode


@step
def int_at(table: Array, row: int, field: int) -> Any:
    return np.int64(table[np.uint64(row * ROW + field)])


@step
def float_at(table: Array, row: int, field: int) -> np.float32:
    return np.int32(int_at(table, row, field)).view(np.float32)


@step
def long_at(table: Array, row: int, field: int) -> Any:
    return int_at(table, row, field) & 0xFFFFFFFF | int_at(table, row, field + 1) << 32


@step
def slots_of(key: int, shift: int) -> tuple[Any, Any]:
    """The two slots that may hold a key."""
    mixed = np.uint64(key) ^ np.uint64(key) >> np.uint64(32)
    first, second = mixed * np.uint64(MIX_1), mixed * np.uint64(MIX_2)
    return np.int64(first >> np.uint64(shift)), np.int64(second >> np.uint64(shift))


@step
def child(trie: Array, node: int, key: int, power: int) -> int:
    """The node of a node's text followed by another text, or 0."""
    wanted = long_at(trie, node, KEY) * power + key
    first, second = slots_of(wanted, int_at(trie, 0, SHIFT))
    one, other = int_at(trie, int_at(trie, 0, SLOTS), first), int_at(trie, int_at(trie, 0, SLOTS), second)
    if long_at(trie, one, KEY) == wanted:
        return one
    return other if long_at(trie, other, KEY) == wanted else 0


@step
def _lookahead(trie: Array, node: int) -> np.float32:
    return float_at(trie, node, LOOKAHEAD) if node > 0 else ZERO


@step
def _weighted_lookup(lm: Array, words: Array, context: int, word: int) -> tuple[np.float32, int]:
    log_prob, context = lookup(lm, context, word)
    return float_at(words, 0, LM_WEIGHT) * max(log_prob, np.float32(MIN_LOG_PROB)), context


@step
def _end_word(lm: Array, words: Array, context: int, node: int) -> tuple[np.float32, int]:
    """An unknown word has paid as it went, and leaves the model without a history."""
    if node == ROOT:
        return ZERO, context
    if node < 0:
        return ZERO, 0
    if int_at(words, node, WORD) == UNKNOWN:
        return float_at(words, node, SCORE_IF_UNKNOWN), 0
    score, context = _weighted_lookup(lm, words, context, int_at(words, node, WORD))
    return score + float_at(words, 0, WORD_BONUS), context


@step
def _extend_word(words: Array, node: int, segments: Array, segment: int) -> tuple[np.float32, int]:
    spelling = float_at(segments, segment, SPELLING_SCORE)
    if node < 0:
        return spelling, node
    found = child(words, node, long_at(segments, segment, KEY), long_at(segments, segment, POWER))
    if found:
        return ZERO, found
    return float_at(words, node, SCORE_IF_UNKNOWN) + spelling, -ROOT


@step
def end_phrase_word(phrases: Array, node: int) -> tuple[np.float32, int]:
    return (ZERO, -node) if node < 0 else (float_at(phrases, node, BONUS), int_at(phrases, node, AFTER_BOUNDARY))


@step
def extend_phrase(phrases: Array, node: int, key: int, power: int) -> int:
    """Give up a word at a time from the start of the match, until the text fits."""
    found = 0
    while node > 0 and not found:
        found = child(phrases, node, key, power)
        node = found or int_at(phrases, node, FALLBACK)
    return node


@step
def _lookaheads(tables: Tables, word: int, phrase: int) -> np.float32:
    _, _, words, phrases, mode = tables
    return (_lookahead(words, word) if mode & WORDS else ZERO) + (
        _lookahead(phrases, phrase) if mode & PHRASES else ZERO
    )


@step
def _boundary(tables: Tables, context: int, word: int, phrase: int) -> tuple[np.float32, int, int, int]:
    lm, _, words, phrases, mode = tables
    score = bonus = ZERO
    if mode & WORDS:
        score, following = _end_word(lm, words, context, word)
        context, word = following if mode & WORD_LM else context, ROOT
    if mode & PHRASES:
        bonus, phrase = end_phrase_word(phrases, phrase)
    return score + bonus, context, word, phrase


@step
def advance(tables: Tables, context: int, word: int, phrase: int, token: int) -> tuple[np.float32, int, int, int]:
    """What a token adds to the score, which is −inf outside a lexicon, and the next state.

    The token must be one of the vocabulary's. The blank changes nothing.
    """
    lm, segments, words, phrases, mode = tables
    context, word, phrase, segment = _long(context), _long(word), _long(phrase), _long(token)
    total = -_lookaheads(tables, word, phrase)
    token_word = int_at(segments, segment, TOKEN_WORD)
    if mode & TOKEN_LM and token_word != UNSCORED:
        if token_word == UNKNOWN:
            score, context = float_at(words, 0, UNKNOWN_SCORE), 0
        else:
            score, context = _weighted_lookup(lm, words, context, token_word)
        total += score + float_at(words, 0, WORD_BONUS)
    while mode & (WORDS | PHRASES):
        if int_at(segments, segment, STARTS_WORD):
            score, context, word, phrase = _boundary(tables, context, word, phrase)
            total += score
        power = long_at(segments, segment, POWER)
        if power != 1:
            if mode & WORDS:
                score, word = _extend_word(words, word, segments, segment)
                total += score
            if mode & PHRASES:
                phrase = extend_phrase(phrases, phrase, long_at(segments, segment, KEY), power)
        segment = int_at(segments, segment, NEXT)
        if segment == 0:
            break
    return total + _lookaheads(tables, word, phrase), context, word, phrase


@step
def finish(tables: Tables, context: int, word: int, phrase: int) -> np.float32:
    """What the end of the utterance adds: it ends the word and the sentence, and takes back the look-ahead."""
    lm, _, words, _, mode = tables
    score, context, _, _ = _boundary(tables, _long(context), _long(word), _long(phrase))
    total = score - _lookaheads(tables, word, phrase)
    if mode & (WORD_LM | TOKEN_LM):
        total += _weighted_lookup(lm, words, context, lm[EOS])[0]
    return total
