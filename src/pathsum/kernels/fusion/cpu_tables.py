"""Building the tries, on the host. A *text* is the UTF-8 of entries that each end in a zero byte."""

import numpy as np

from pathsum.kernels.common.cpu.launch import Array, kernel, step
from pathsum.kernels.common.cpu.memory import prefetch
from pathsum.kernels.fusion.cpu import child, end_phrase_word, extend_phrase, int_at, slots_of
from pathsum.kernels.fusion.layout import (
    AFTER_BOUNDARY,
    BASE,
    BONUS,
    FALLBACK,
    KEY,
    LETTERS,
    LOOKAHEAD,
    MIX_1,
    ROOT,
    ROW,
    SCORE_IF_UNKNOWN,
    SHIFT,
    SLOTS,
    UNKNOWN,
    WORD,
)

SPACE = ord(" ")
AHEAD = 16
MAX_EVICTIONS = 500
MAX_ADVANCE = 10.0
"""Of a bonus, as look-ahead. With more, a match that is about to fail would push all else out of the beam."""


@kernel
def number_kernel(text: Array, roots: Array, keys: Array, count: int, seen: Array, shift: int, nodes: Array) -> int:
    """Give each distinct prefix a node and a key, after the first `count`. `seen` is an empty hash table."""
    by_byte, entry, key = np.empty(len(text), np.int64), 0, keys[roots[0]]
    for i in range(len(text)):
        by_byte[i] = key = key * BASE + text[i] if text[i] else key
        if text[i] == 0:
            entry += 1
            key = keys[roots[min(entry, len(roots) - 1)]]
    for i in range(len(text)):
        prefetch(seen, slots_of(by_byte[min(i + AHEAD, len(text) - 1)], shift)[0])
        slot = slots_of(by_byte[i], shift)[0]
        while seen[slot] and keys[seen[slot]] != by_byte[i]:
            slot = (slot + 1) & (len(seen) - 1)
        if not seen[slot]:
            seen[slot], keys[count] = count, by_byte[i]
            count += 1
        nodes[i] = seen[slot]
    return count


@kernel
def place_kernel(keys: Array, slots: Array, shift: int) -> bool:
    """Fill the cuckoo table, if the nodes fit."""
    for node in range(ROOT, len(keys)):
        homeless, (slot, other) = node, slots_of(keys[node], shift)
        slot = other if slots[slot] else slot
        for _ in range(MAX_EVICTIONS):
            homeless, slots[slot] = slots[slot], homeless
            if not homeless:
                break
            first, second = slots_of(keys[homeless], shift)
            slot = second if slot == first else first
        if homeless:
            return False
    return True


def new_trie(text: Array, roots: Array, num_roots: int) -> tuple[Array, Array]:
    """A trie with only its keys and slots filled, and the node that each byte leads to. No entry is empty."""
    count, nodes = ROOT + num_roots, np.empty(len(text), np.int32)
    keys = np.empty(count + len(text), np.int64)
    keys[:count] = np.arange(count) * MIX_1
    bits = (3 * len(text) // 2).bit_length()
    count = number_kernel(text, roots, keys, count, np.zeros(1 << bits, np.int32), 64 - bits, nodes)
    bits = max((9 * count // 4).bit_length(), 3)
    while True:
        trie = np.zeros((count + (1 << bits) // ROW, ROW), np.int32)
        if place_kernel(keys[:count], trie[count:].ravel(), 64 - bits):
            trie.view(np.int64)[:count, KEY] = keys[:count]
            trie[0, [SLOTS, SHIFT]] = count, 64 - bits
            return trie, nodes
        bits += 1


def letters_so_far(text: Array) -> Array:
    """At each byte, in its entry."""
    counts, ends = LETTERS[text].cumsum(), np.flatnonzero(text == 0)
    return counts - np.repeat(np.append(0, counts[ends])[:-1], np.diff(ends, prepend=-1))


def word_trie(text: Array, ids: Array, scores: Array, unknown_score: float, letter_score: float) -> Array:
    """`scores` are the words' without a history. Of words with the same text, the best one's id is kept.

    Any other text scores `unknown_score`, and `letter_score` for each letter.
    """
    trie, nodes = new_trie(text, np.full(len(ids), ROOT), 1)
    count, floats, ends = trie[0, SLOTS], trie.view(np.float32), np.flatnonzero(text == 0)
    floats[ROOT, SCORE_IF_UNKNOWN], trie[ROOT:count, WORD] = unknown_score, UNKNOWN
    floats[nodes, SCORE_IF_UNKNOWN] = unknown_score + letter_score * letters_so_far(text)
    floats[ROOT + 1 : count, LOOKAHEAD] = -np.inf
    np.maximum.at(floats[:, LOOKAHEAD], nodes, np.repeat(scores.astype(np.float32), np.diff(ends, prepend=-1)))
    best_first = np.argsort(-scores, kind="stable")
    words, firsts = np.unique(nodes[ends[best_first]], return_index=True)
    best = best_first[firsts]
    trie[words, WORD], lacks_id = ids[best], ids[best] == UNKNOWN
    floats[words[lacks_id], SCORE_IF_UNKNOWN] = scores[best[lacks_id]]
    return trie


@step
def _is_listed(words: Array, node: int) -> bool:
    return node > 0 and int_at(words, node, WORD) != UNKNOWN


@kernel
def bonus_kernel(
    text: Array, nodes: Array, bonuses: Array, letters: Array, words: Array, refund: tuple[float, float], floats: Array
) -> None:
    """Set each phrase's bonus, and spread it over its letters as look-ahead.

    A phrase gets a `refund` for each word that the model lacks: so much, and so much for each letter, if that is a
    gain. The look-ahead gives it at the letters where the word pays.
    """
    entry, so_far, in_word, word, refunded = 0, 0, 0, ROOT, 0.0
    for i in range(len(text)):
        so_far, in_word = so_far + LETTERS[text[i]], in_word + LETTERS[text[i]]
        due = max(refund[0] + refund[1] * in_word, 0.0)
        if text[i] == 0 or text[i] == SPACE:
            refunded += 0.0 if _is_listed(words, word) else due
            in_word, word = 0, ROOT
        elif word and (refund[0] or refund[1]):
            word = child(words, word, np.int64(text[i]), BASE)
        if text[i] == 0:
            floats[nodes[i], BONUS] = bonuses[entry] + refunded
            entry, so_far, refunded = entry + 1, 0, 0.0
        else:
            share = min(bonuses[entry] * so_far / letters[entry], MAX_ADVANCE) + refunded + (0.0 if word else due)
            floats[nodes[i], LOOKAHEAD] = max(floats[nodes[i], LOOKAHEAD], share)


@kernel
def link_kernel(text: Array, nodes: Array, positions: Array, parents: Array, trie: Array, floats: Array) -> None:
    """Aho-Corasick's links, for matches that begin where a word does. Phrases go on together, a byte at a time.

    `positions` and `parents` come with each phrase's first byte and its root.
    """
    table, unfinished = trie.ravel(), len(positions)
    while unfinished:
        count, unfinished = unfinished, 0
        for entry in range(count):
            i, parent = positions[entry], parents[entry]
            node, shorter = np.int64(nodes[i]), int_at(table, parent, FALLBACK)
            if text[i + 1]:
                positions[unfinished], parents[unfinished] = i + 1, node
                unfinished += 1
            if trie[node, FALLBACK]:
                continue
            if text[i] == SPACE:
                trie[node, FALLBACK], trie[node, AFTER_BOUNDARY] = end_phrase_word(table, shorter)[1], node
                trie[parent, AFTER_BOUNDARY] = node
            else:
                trie[node, FALLBACK] = fallback = extend_phrase(table, shorter, np.int64(text[i]), BASE)
                bonus, trie[node, AFTER_BOUNDARY] = end_phrase_word(table, fallback)
                floats[node, BONUS] += bonus


def phrase_trie(
    text: Array, lists: Array, num_lists: int, bonuses: Array, words: Array, refund: tuple[float, float]
) -> Array:
    """`lists` gives each phrase's list. No phrase is empty, and one space separates its words."""
    roots = ROOT + lists
    trie, nodes = new_trie(text, roots, num_lists)
    every_root = np.arange(ROOT, ROOT + num_lists)
    trie[every_root, FALLBACK], trie[every_root, AFTER_BOUNDARY] = -every_root, every_root
    floats = trie.view(np.float32)
    bonus_kernel(text, nodes, bonuses, count_letters(text), words.ravel(), refund, floats)
    link_kernel(text, nodes, _entry_starts(text), roots, trie, floats)
    return trie


def count_letters(text: Array) -> Array:
    """Of each entry."""
    return np.add.reduceat(LETTERS.take(text), _entry_starts(text), dtype=np.int32)


def _entry_starts(text: Array) -> Array:
    return np.append(0, np.flatnonzero(text == 0) + 1)[:-1]
