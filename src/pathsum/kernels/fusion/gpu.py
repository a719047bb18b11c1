"""Shallow fusion for other kernels to inline: `open_tables` once, `advance` for each token, and `finish` at the end.

A state is three int32 blocks, and they, the token and the mask all have one shape. MODE is the tables' `mode`. A lane
outside the mask reads nothing, scores 0 and keeps its state. Every thread of the program must make the call.
"""

from typing import Any

import triton
import triton.language as tl

from pathsum.kernels.fusion import layout
from pathsum.kernels.ngram import layout as ngram_layout
from pathsum.kernels.ngram.gpu import lookup, open_table


def _constants(names: str) -> list[tl.constexpr]:
    return [tl.constexpr(getattr(layout, name)) for name in names.split()]


ROW, ROOT, KEY, LOOKAHEAD, UNKNOWN, UNSCORED = _constants("ROW ROOT KEY LOOKAHEAD UNKNOWN UNSCORED")
POWER, SPELLING_SCORE, STARTS_WORD, NEXT, TOKEN_WORD = _constants("POWER SPELLING_SCORE STARTS_WORD NEXT TOKEN_WORD")
SLOTS, SHIFT, LM_WEIGHT, WORD_BONUS, UNKNOWN_SCORE = _constants("SLOTS SHIFT LM_WEIGHT WORD_BONUS UNKNOWN_SCORE")
WORD, SCORE_IF_UNKNOWN = _constants("WORD SCORE_IF_UNKNOWN")
FALLBACK, BONUS, AFTER_BOUNDARY = _constants("FALLBACK BONUS AFTER_BOUNDARY")
WORD_LM, TOKEN_LM, WORDS, PHRASES = _constants("WORD_LM TOKEN_LM WORDS PHRASES")
MIX_1, MIX_2, MIN_LOG_PROB = _constants("MIX_1 MIX_2 MIN_LOG_PROB")
EOS = tl.constexpr(ngram_layout.EOS)


@triton.jit
def _int_at(table: tl.tensor, row: tl.tensor, FIELD: tl.constexpr, mask: tl.tensor) -> tl.tensor:
    return tl.load(table + FIELD + row * ROW, mask, 0)


@triton.jit
def _float_at(table: tl.tensor, row: tl.tensor, FIELD: tl.constexpr, mask: tl.tensor) -> tl.tensor:
    return _int_at(table, row, FIELD, mask).to(tl.float32, bitcast=True)


@triton.jit
def _long_at(table: tl.tensor, row: tl.tensor, FIELD: tl.constexpr, mask: tl.tensor) -> tl.tensor:
    return tl.load((table + FIELD).to(tl.pointer_type(tl.int64)) + row * (ROW // 2), mask, 0)


@triton.jit
def _open_trie(rows: tl.tensor) -> "Any":
    return rows, rows + tl.load(rows + SLOTS) * ROW, tl.load(rows + SHIFT).to(tl.uint64)


@triton.jit
def open_tables(lm: tl.tensor, segments: tl.tensor, words: tl.tensor, phrases: tl.tensor) -> "Any":
    """Read the headers into registers. All sizes are there, so a CUDA graph can be given new phrases in place."""
    weights = words.to(tl.pointer_type(tl.float32))
    scoring = (
        tl.load(weights + LM_WEIGHT),
        tl.load(weights + WORD_BONUS),
        tl.load(weights + UNKNOWN_SCORE),
        tl.load(lm + EOS).to(tl.int32),
    )
    return open_table(lm), scoring, segments, _open_trie(words), _open_trie(phrases)


@triton.jit
def _child(trie: "Any", node: tl.tensor, key: tl.tensor, power: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The node of a node's text followed by another text, or 0. Both slots are tried at once."""
    rows, slots, shift = trie
    wanted = _long_at(rows, node, KEY, mask) * power + key
    mixed = wanted ^ (wanted >> 32 & 0xFFFFFFFF)
    one = tl.load(slots + ((mixed * MIX_1).to(tl.uint64, bitcast=True) >> shift).to(tl.int32), mask, 0)
    other = tl.load(slots + ((mixed * MIX_2).to(tl.uint64, bitcast=True) >> shift).to(tl.int32), mask, 0)
    other = tl.where(_long_at(rows, other, KEY, mask) == wanted, other, 0)
    return tl.where(_long_at(rows, one, KEY, mask) == wanted, one, other)


@triton.jit
def _lookaheads(tables: "Any", word: tl.tensor, phrase: tl.tensor, mask: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    total = tl.zeros(mask.shape, tl.float32)
    if WORDS & MODE:
        total += _float_at(tables[3][0], word, LOOKAHEAD, mask & (word > 0))
    if PHRASES & MODE:
        total += _float_at(tables[4][0], phrase, LOOKAHEAD, mask & (phrase > 0))
    return total


@triton.jit
def _weighted_lookup(tables: "Any", context: tl.tensor, word: tl.tensor, mask: tl.tensor) -> "Any":
    """Outside the mask, the score and the next state are 0."""
    log_prob, context = lookup(tables[0], context, word, mask)
    return tables[1][0] * tl.maximum(log_prob, MIN_LOG_PROB), context


@triton.jit
def _boundary(
    tables: "Any", context: tl.tensor, word: tl.tensor, phrase: tl.tensor, mask: tl.tensor, MODE: tl.constexpr
) -> "Any":
    """End a word. An unknown one has paid as it went, and leaves the model without a history."""
    _, scoring, _, words, phrases = tables
    score = tl.zeros(mask.shape, tl.float32)
    if PHRASES & MODE:
        is_matching = mask & (phrase > 0)
        bonus = _float_at(phrases[0], phrase, BONUS, is_matching)
        after = _int_at(phrases[0], phrase, AFTER_BOUNDARY, is_matching)
        phrase = tl.where(is_matching, after, tl.where(mask, -phrase, phrase))
    if WORDS & MODE:
        is_prefix = mask & (word > ROOT)
        score = _float_at(words[0], word, SCORE_IF_UNKNOWN, is_prefix)
        if WORD_LM & MODE:
            word_id = _int_at(words[0], word, WORD, is_prefix)
            is_known = is_prefix & (word_id != UNKNOWN)
            weighted, following = _weighted_lookup(tables, context, word_id, is_known)
            score = tl.where(is_known, weighted + scoring[1], score)
            context = tl.where(mask & (word != ROOT), following, context)
        word = tl.where(mask, ROOT, word)
    if PHRASES & MODE:
        score += bonus
    return score, context, word, phrase


@triton.jit
def _extend_phrase(phrases: "Any", node: tl.tensor, key: tl.tensor, power: tl.tensor, mask: tl.tensor) -> "Any":
    """One try: a match that the text does not fit gives up its first word. Also, which lanes must try again."""
    found, fallback = _child(phrases, node, key, power, mask), _int_at(phrases[0], node, FALLBACK, mask)
    return tl.where(mask, tl.where(found != 0, found, fallback), node), (found == 0) & (fallback > 0)


@triton.jit
def _follow_segment(
    tables: "Any", total: tl.tensor, context: tl.tensor, word: tl.tensor, phrase: tl.tensor, segment: tl.tensor,
    mask: tl.tensor, retry: tl.tensor, MODE: tl.constexpr,
) -> "Any":  # fmt: skip
    """Lanes that `retry` have only the phrases left to do. Returns the same again, for the lanes that are not done."""
    _, _, segments, words, phrases = tables
    key, power = _long_at(segments, segment, KEY, mask), _long_at(segments, segment, POWER, mask)
    following, has_text = _int_at(segments, segment, NEXT, mask), mask & (power != 1)
    starts_word = _int_at(segments, segment, STARTS_WORD, mask & ~retry) != 0
    if WORDS & MODE:
        # The tries' loads come before the n-gram model's loop, so that they wait together.
        node, extends = tl.where(starts_word, ROOT, word), has_text & ~retry
        found = _child(words, node, key, power, extends & (node > 0))
        unknown = _float_at(words[0], node, SCORE_IF_UNKNOWN, extends & (node > 0))
        unknown += _float_at(segments, segment, SPELLING_SCORE, extends)
    score, context, word, phrase = _boundary(tables, context, word, phrase, starts_word, MODE)
    total += score
    if WORDS & MODE:
        total += tl.where(found != 0, 0.0, unknown)
        word = tl.where(extends, tl.where(found != 0, found, -ROOT), word)
    if PHRASES & MODE:
        phrase, retry = _extend_phrase(phrases, phrase, key, power, has_text & (phrase > 0))
    return total, context, word, phrase, tl.where(retry, segment, following), retry | (following != 0), retry


@triton.jit
def advance(
    tables: "Any", context: tl.tensor, word: tl.tensor, phrase: tl.tensor, token: tl.tensor, mask: tl.tensor,
    MODE: tl.constexpr,
) -> "Any":  # fmt: skip
    """What a token adds to the score, which is −inf outside a lexicon, and the next state.

    In the mask, the token must be one of the vocabulary's. The blank changes nothing.
    """
    _, scoring, segments, _, _ = tables
    segment, total = token.to(tl.int32), -_lookaheads(tables, word, phrase, mask, MODE)
    if TOKEN_LM & MODE:
        token_word = _int_at(segments, segment, TOKEN_WORD, mask)
        is_scored = mask & (token_word != UNSCORED)
        score, following = _weighted_lookup(tables, context, token_word, is_scored & (token_word != UNKNOWN))
        total += tl.where(is_scored, tl.where(token_word == UNKNOWN, scoring[2], score) + scoring[1], 0.0)
        context = tl.where(is_scored, following, context)
    if (WORDS | PHRASES) & MODE:
        pending, retry, again = mask, tl.zeros(mask.shape, tl.int1), tl.full([], 1, tl.int32)
        while again != 0:
            total, context, word, phrase, segment, pending, retry = _follow_segment(
                tables, total, context, word, phrase, segment, pending, retry, MODE
            )
            again = tl.max(pending.to(tl.int32))
    return total + _lookaheads(tables, word, phrase, mask, MODE), context, word, phrase


@triton.jit
def finish(
    tables: "Any", context: tl.tensor, word: tl.tensor, phrase: tl.tensor, mask: tl.tensor, MODE: tl.constexpr
) -> tl.tensor:
    """What the end of the utterance adds: it ends the word and the sentence, and takes back the look-ahead."""
    score, context, _word, _phrase = _boundary(tables, context, word, phrase, mask, MODE)
    total = score - _lookaheads(tables, word, phrase, mask, MODE)
    if (WORD_LM | TOKEN_LM) & MODE:
        total += _weighted_lookup(tables, context, tables[1][3] + tl.zeros_like(context), mask)[0]
    return total
