"""The prefix search on a CPU. A thread takes an utterance through its frames.

It is quick because it does little: tokens are found one at a time, best first, until one is too poor for any prefix.
"""

import math
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from pathsum.kernels.common.cpu.launch import Array, flat, kernel, parallel_for, step
from pathsum.kernels.common.cpu.memory import AHEAD, load, load_masked, load_scalar, prefetch, store
from pathsum.kernels.common.cpu.simd import ALL_LANES, WIDTH, maximum, movemask, reduce_max, splat
from pathsum.kernels.fusion import cpu as fusion
from pathsum.kernels.fusion.layout import FusionTables
from pathsum.kernels.prefix.layout import (
    CARRIED,
    COUNT,
    IS_NEW,
    MIX,
    ORIGIN,
    SLOT,
    STATE_BITS,
    STATE_MASK,
    Paths,
    SearchConfig,
)

INF = math.inf
NEGLIGIBLE = -37.0
"""A term this far below another changes no bit of their sum."""

NOTE = np.dtype(
    [(name, np.float64) for name in ("total", "rank", "handicap")]
    + [(name, np.int64) for name in ("signature", "parent", "first_child", "sibling")]
)
"""What a frame works out about each prefix. Its parent and children are slots, or −1."""


@step
def _log_add(a: float, b: float) -> float:
    high, gap = max(a, b), -abs(a - b)
    if not gap > NEGLIGIBLE:
        return high
    small = math.exp(gap)
    return high + (small * (1 - small * (0.5 - small * (1 / 3))) if small < 1e-4 else math.log1p(small))


@step
def _mixed(key: int, value: int) -> int:
    return (key ^ (key >> 32 & 0xFFFFFFFF)) * MIX + value + 1


@step
def _better_state(beam: Array, slot: int) -> int:
    return 2 * slot + (beam[slot].token_score > beam[slot].blank_score)


@step
def _copy_row(scores: Array, at: int, count: int, row: Array) -> float:
    """Returns the row's maximum, or NaN if it holds NaN or +inf. The copy is padded with −inf."""
    peaks, is_legal = splat(-INF, row), ALL_LANES
    for i in range(0, count, WIDTH):
        lanes = load(scores, at + i) if i + WIDTH <= count else load_masked(scores, at + i, count - i, -INF)
        prefetch(scores, at + max(count, AHEAD) + i)  # Most likely a coming row.
        store(row, i, lanes)
        peaks, is_legal = maximum(lanes, peaks), is_legal & movemask(lanes < INF)
    return reduce_max(peaks) if is_legal == ALL_LANES else math.nan


@step
def _best_in(row: Array) -> float:
    peaks = load(row, 0)
    for i in range(WIDTH, len(row), WIDTH):
        peaks = maximum(load(row, i), peaks)
    return reduce_max(peaks)


@step
def _take(row: Array, value: float) -> int:
    """Find the first token with a score that the row holds, and strike it out."""
    i = 0
    while not movemask(load(row, i) == value):
        i += WIDTH
    token = i + trailing_zeros(np.int64(movemask(load(row, i) == value)))
    row[token] = -INF
    return token


@step
def _place_of(table: Array, keys: Array, key: int) -> Any:
    """Where a hash table of slots has the one with a key, or else a free place."""
    place = (key * MIX >> 40) & (len(table) - 1)
    while table[place] >= 0 and keys[table[place]] != key:
        place = (place + 1) & (len(table) - 1)
    return place


@step
def _clear(table: Array) -> None:
    for i in range(len(table)):
        table[i] = -1


@step
def _find_relatives(beam: Array, notes: Array, count: int, table: Array) -> None:
    _clear(table)
    for slot in range(count):
        table[_place_of(table, beam["key"], beam[slot].key)], notes[slot].first_child = slot, -1
    for slot in range(count):
        parent = notes[slot].parent = table[_place_of(table, beam["key"], beam[slot].parent_key)]
        if parent >= 0:
            notes[slot].sibling, notes[parent].first_child = notes[parent].first_child, slot


@step
def _rank(beam: Array, notes: Array, count: int, table: Array, handicap: float) -> float:
    """Returns the best rank."""
    best = -INF
    for slot in range(count):
        notes[slot].rank, notes[slot].handicap = notes[slot].total + beam[slot].fusion_score, 0.0
        best = max(best, notes[slot].rank)
    if handicap > 0 and count > 1:
        _clear(table)
        for slot in range(count):
            prefix, note = beam[slot], notes[slot]
            ending = 2 * prefix.token + (prefix.token_score > prefix.blank_score)
            note.signature = ((prefix.context << 32) + ending) * MIX + (prefix.word << 32) + prefix.phrase
            place = _place_of(table, notes["signature"], note.signature)
            loser = rival = table[place]
            if rival >= 0 and note.rank <= notes[rival].rank:
                loser = slot
            else:
                table[place] = slot
            if loser >= 0:
                notes[loser].rank, notes[loser].handicap = notes[loser].rank - handicap, handicap
    return best


@step
def _source(beam: Array, notes: Array, slot: int, token: int) -> tuple[float, int]:
    """The paths that a token can extend, and the state with most of them. A repeated token needs a blank before it."""
    if beam[slot].token == token:
        return beam[slot].blank_score, 2 * slot
    return notes[slot].total, _better_state(beam, slot)


@step
def _stay(beam: Array, notes: Array, slot: int, blank_score: float, last_score: float, to: Array, place: int) -> int:
    """Write the candidate that keeps a prefix, and return its back-pointers."""
    to[place] = beam[slot]
    repeated, pointer = beam[slot].token_score, 2 * slot + 1 << STATE_BITS
    if notes[slot].parent >= 0:
        extended, source = _source(beam, notes, notes[slot].parent, beam[slot].token)
        pointer = source << STATE_BITS | IS_NEW if extended > repeated else pointer
        repeated = _log_add(repeated, extended)
    to[place].blank_score, to[place].token_score = notes[slot].total + blank_score, repeated + last_score
    return pointer | _better_state(beam, slot)


@step
def _has_child(beam: Array, notes: Array, slot: int, token: int) -> bool:
    child = notes[slot].first_child
    while child >= 0 and beam[child].token != token:
        child = notes[child].sibling
    return child >= 0


@step
def _admit(ranks: Array, order: Array, count: int, rank: np.float32) -> tuple[int, int]:
    """Sort in the candidate at the spare place `order[count]`. Returns the new count, and where the spare place is.

    `order` has one more entry than the beam has slots, so that the candidate that drops out leaves its place spare.
    """
    i, place = count, order[count]
    while i > 0 and ranks[i - 1] < rank:
        ranks[i], order[i] = ranks[i - 1], order[i - 1]
        i -= 1
    ranks[i], order[i] = rank, place
    count = min(count + 1, len(order) - 1)
    return count, order[count]


@step
def _frame(
    scores: Array, at: int, peak: float, row: Array, beam: Array, notes: Array, count: int, candidates: Any,
    table: Array, tables: fusion.Tables, config: SearchConfig,
) -> int:  # fmt: skip
    """Put the best candidates in order, and return how many there are. Ranks are relative to the best conceivable."""
    prefixes, totals, pointers, ranks, order = candidates
    best = _rank(beam, notes, count, table, config.handicap) + peak
    kept, spare, size, blank_score = 0, order[0], len(beam), load_scalar(scores, at + config.blank)
    for slot in range(count):
        last_score = load_scalar(scores, at + max(beam[slot].token, 0))
        pointers[spare] = _stay(beam, notes, slot, blank_score, last_score, prefixes, spare)
        totals[spare] = _log_add(prefixes[spare].blank_score, prefixes[spare].token_score)
        handicap = min(notes[slot].handicap, notes[notes[slot].parent if notes[slot].parent >= 0 else slot].handicap)
        rank = np.float32(totals[spare] + beam[slot].fusion_score - handicap - best)
        if rank > -INF:
            kept, spare = _admit(ranks, order, kept, rank)

    row[config.blank] = -INF
    for _ in range(config.num_candidates - 1):
        score = _best_in(row)
        # Without fusion, a token can only lower a score.
        if score == -INF or score - peak < (ranks[size - 1] if kept == size and not tables[4] else -config.threshold):
            break
        token = _take(row, score)
        for slot in range(count):
            if notes[slot].rank + score - best < -config.threshold or _has_child(beam, notes, slot, token):
                continue
            parent, (extended, source) = beam[slot], _source(beam, notes, slot, token)
            change, context, word, phrase = fusion.advance(tables, parent.context, parent.word, parent.phrase, token)
            rank = np.float32(extended + score + (parent.fusion_score + change) - notes[slot].handicap - best)
            if rank > (ranks[size - 1] if kept == size else -INF):
                new = prefixes[spare]
                new.blank_score, new.token_score, new.fusion_score = (
                    -INF,
                    extended + score,
                    parent.fusion_score + change,
                )
                new.key, new.parent_key, new.token = _mixed(parent.key, token), parent.key, token
                new.context, new.word, new.phrase = context, word, phrase
                totals[spare], pointers[spare] = new.token_score, source << STATE_BITS | IS_NEW
                kept, spare = _admit(ranks, order, kept, rank)

    while kept and ranks[kept - 1] < ranks[0] - np.float32(config.threshold):
        kept -= 1
    return kept


@step
def _trace_back(
    scores: Array, at: int, stride: int, history: Array, length: int, first_frame: int, state: int, out: Array,
    summary: Array,
) -> None:  # fmt: skip
    count = duration = 0
    for frame in range(length - 1, -1, -1):
        pointers, token = history[frame, state >> 1, 0], history[frame, state >> 1, 1]
        if state & 1:
            duration += 1
            if pointers & IS_NEW:
                confidence = np.float32(math.exp(load_scalar(scores, at + frame * stride + token)))
                out[count, 0], out[count, 1], out[count, 2] = token, first_frame + frame, duration
                out[count, 3], count, duration = confidence.view(np.int32), count + 1, 0
            pointers >>= STATE_BITS
        state = pointers & STATE_MASK
    summary[COUNT], summary[ORIGIN], summary[CARRIED] = count, state, duration


@kernel
def search_kernel(
    begin: int, end: int, scores: Array, shape: tuple[int, int, int], spans: Array, beams: Array, row_like: Array,
    tables: fusion.Tables, config: SearchConfig, summaries: Array, paths: Array,
) -> None:  # fmt: skip
    (batch_stride, frame_stride, num_tokens), size, is_final = shape, beams.shape[1], paths.shape[2] == 1
    row = np.empty(-(-num_tokens // WIDTH) * WIDTH, row_like.dtype)
    notes, history = np.empty(size, NOTE), np.empty((paths.shape[3], size, 2), np.int32)
    prefixes, totals, pointers = np.empty(size + 1, SLOT), np.empty(size + 1), np.empty(size + 1, np.int64)
    order, table = np.empty(size + 1, np.int64), np.empty(8 << math.ceil(math.log2(size)), np.int16)
    candidates = prefixes, totals, pointers, np.empty(size + 1, np.float32), order
    for slot in range(size + 1):
        order[slot] = slot
    for b in range(begin, end):
        beam, first_frame, length, count = beams[b], spans[b, 0], spans[b, 1], 0
        for slot in range(size):
            notes[slot].total = _log_add(beam[slot].blank_score, beam[slot].token_score)
            count += notes[slot].total > -INF
        has_changed = True
        for frame in range(length):
            at = b * batch_stride + frame * frame_stride
            peak = _copy_row(scores, at, num_tokens, row)
            if math.isnan(peak):
                beam[0].fusion_score = math.nan
            if count == 0 or not peak > -INF:
                count = 0
                continue
            if has_changed:
                _find_relatives(beam, notes, count, table)
            kept = _frame(scores, at, peak, row, beam, notes, count, candidates, table, tables, config)
            has_changed, count = kept != count, kept
            for slot in range(count):
                has_changed |= beam[slot].key != prefixes[order[slot]].key
                beam[slot], notes[slot].total = prefixes[order[slot]], totals[order[slot]]
                history[frame, slot, 0], history[frame, slot, 1] = pointers[order[slot]], beam[slot].token

        for slot in range(count, size):
            beam[slot].blank_score = beam[slot].token_score = -INF
        for slot in range(count):
            prefix = beam[slot]
            if is_final:
                prefix.fusion_score += fusion.finish(tables, prefix.context, prefix.word, prefix.phrase)
            for path in range(paths.shape[2]):
                state = _better_state(beam, slot) if is_final else 2 * slot + path
                if (prefix.token_score if state & 1 else prefix.blank_score) > -INF:
                    _trace_back(
                        scores, b * batch_stride, frame_stride, history, length, first_frame, state,
                        paths[b, slot, path], summaries[b, slot, path],
                    )  # fmt: skip


def search(
    log_probs: Tensor, spans: Array, beams: Array, tables: FusionTables, config: SearchConfig, is_final: bool
) -> Paths:
    """Take the beams through a chunk, in place. `spans` is B×2: the number of its first frame, and how many it has.

    NaN or +inf in a frame empties the beam, and makes the first slot's `fusion_score` NaN.
    """
    (batch, frames, num_tokens), size = log_probs.shape, beams.shape[1]
    summaries = np.full((batch, size, 1 if is_final else 2, 3), (0, -1, 0), np.int32)
    paths, scores = np.empty((*summaries.shape[:3], frames, 4), np.int32), flat(log_probs)
    row_like = np.empty(0, np.float64 if scores.dtype == np.float64 else np.float32)
    parallel_for(
        search_kernel, batch, int(spans[:, 1].sum()) * (num_tokens + 64 * size), scores,
        (*log_probs.stride()[:2], num_tokens), spans, beams, row_like, fusion.open_tables(tables), config,
        summaries, paths,
    )  # fmt: skip
    return Paths(summaries, paths[:, :, :, : summaries[..., COUNT].max(initial=0)].copy())
