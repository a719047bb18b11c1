"""One round of the search for each utterance, from the logits of its due hypotheses."""

import functools
import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pathsum.kernels.common.cpu.launch import Array, flat, kernel, parallel_for, step
from pathsum.kernels.common.cpu.memory import load_masked
from pathsum.kernels.common.cpu.rows import INF, LN_2, NAN, normalisers
from pathsum.kernels.common.cpu.simd import WIDTH, movemask
from pathsum.kernels.fusion import cpu as fusion
from pathsum.kernels.transducer_search.layout import (
    AT,
    COLUMN,
    CONFIDENCE,
    DURATION,
    END,
    ENTRIES,
    ENTRY,
    FRAME,
    FRAMES,
    FUSION_STATE,
    HASH,
    HASH_MULTIPLIER,
    HYPOTHESIS_FIELDS,
    LABEL,
    PARENT,
    PREVIOUS,
    ROUNDS,
    SCORE,
    SLOT,
    TOKEN,
    Beams,
    SearchConfig,
    arcs_of,
    tables_in,
)

_NO_FUSION = np.zeros(1, np.int64), *[np.zeros(1, np.int32)] * 3, 0


class _Node(NamedTuple):
    """The blanks and the likeliest labels of a hypothesis at its frame."""

    tokens: Array
    log_probs: Array
    weights: Array
    """With shallow fusion."""
    states: Array
    """In shallow fusion, after each label."""
    durations: Array
    """Their log-probabilities."""


class _Candidates(NamedTuple):
    hypotheses: Array
    scores: Array
    tokens: Array
    """Of the arc that each has taken, or −1 if it has waited."""
    log_probs: Array


@functools.lru_cache(64)
def _arcs(config: SearchConfig) -> Array:
    return np.array(arcs_of(config))


def rows_to_join(due: Array, rows: int) -> Array:
    return due


def window(config: SearchConfig) -> int:
    """The frames that a row is joined with at once."""
    return 1


@step
def _likeliest(logits: Array, at: int, vocabulary: int, blank: int, blanks: int, tokens: Array, values: Array) -> None:
    """List the blanks and then the best labels, with their logits. Whole vectors below the last are passed over."""
    for slot in range(len(tokens)):
        tokens[slot], values[slot] = (
            (blank - slot, logits[at + blank - slot]) if slot < blanks else (0, np.float32(-INF))
        )
    for first in range(0, vocabulary, WIDTH):
        if movemask(load_masked(logits, at + first, vocabulary - first, -INF) > values[-1]):
            for token in range(first, min(first + WIDTH, vocabulary)):
                if logits[at + token] > values[-1] and not blank - blanks < token <= blank:
                    slot = len(tokens) - 1
                    while slot > blanks and values[slot - 1] < logits[at + token]:
                        tokens[slot], values[slot] = tokens[slot - 1], values[slot - 1]
                        slot -= 1
                    tokens[slot], values[slot] = token, logits[at + token]


@step
def _hashed(prefix: int, token: int) -> int:
    mixed = (np.uint64(prefix) + np.uint64(token + 1)) * np.uint64(HASH_MULTIPLIER)
    return np.int64(mixed ^ (mixed >> np.uint64(32)))  # type: ignore[return-value]


@step
def _copy(target: Array, source: Array) -> None:
    for field in range(HYPOTHESIS_FIELDS):
        target[field] = source[field]


@step
def _earliest(beam: Array, scores: Array, end: int) -> int:
    """The frame of the due hypotheses, or `end` if there are none."""
    for k in range(len(beam)):
        if scores[k] > -INF:
            end = min(end, beam[k, FRAME])
    return end


@step
def _take_best(found: _Candidates, count: int, merges: bool) -> tuple[int, float]:
    """Remove the best candidate and its equals. Return it, and their summed score."""
    best, candidates, scores = 0, found.hypotheses, found.scores
    for i in range(count):
        if scores[i] > scores[best]:
            best = i
    peak, total = scores[best], 0.0
    for i in range(count if merges and peak > -INF else 0):
        if candidates[i, HASH] == candidates[best, HASH] and candidates[i, FRAME] == candidates[best, FRAME]:
            total, scores[i] = total + math.exp(scores[i] - peak), -INF
    return best, peak + math.log(max(total, 1.0))


@step
def _fuse(tables: fusion.Tables, state: Array, blanks: int, node: _Node, is_greedy: bool) -> None:
    """Weigh the labels. Greedy search leaves the choice between blank and label to the model alone."""
    best_blank, has_label = np.float32(-INF), False
    for slot in range(blanks):
        best_blank = max(best_blank, node.log_probs[slot])
    for slot in range(blanks, len(node.tokens)):
        if node.log_probs[slot] > -INF and (not is_greedy or node.log_probs[blanks] > best_blank):
            change, context, word, phrase = fusion.advance(tables, state[0], state[1], state[2], node.tokens[slot])
            node.states[slot, 0], node.states[slot, 1], node.states[slot, 2] = context, word, phrase
            node.weights[slot] += change
        else:
            node.weights[slot] = -INF
        has_label = has_label or node.weights[slot] > -INF
    for slot in range(blanks if is_greedy and has_label else 0):
        node.weights[slot] = -INF


@step
def _read_node(node: _Node, logits: Array, at: int, vocabulary: int, blank: int, blanks: int) -> None:
    _likeliest(logits, at, vocabulary, blank, blanks, node.tokens, node.log_probs)
    peak, log_total = normalisers(logits, at, vocabulary)
    for slot in range(len(node.tokens)):
        node.weights[slot] = node.log_probs[slot] = node.log_probs[slot] - peak - log_total * LN_2
    peak, log_total = normalisers(logits, at + vocabulary, len(node.durations))
    for column in range(len(node.durations)):
        node.durations[column] = logits[at + vocabulary + column] - peak - log_total * LN_2


@step
def _extend(
    found: _Candidates, count: int, hypothesis: Array, score: float, node: _Node, arcs: Array, blanks: int, least: int
) -> None:
    """List a candidate for each arc, from `count` on. An arc takes at least `least` frames."""
    for arc in range(len(arcs)):
        slot, column, candidate = arcs[arc, SLOT], arcs[arc, COLUMN], found.hypotheses[count + arc]
        _copy(candidate, hypothesis)
        candidate[FRAME] += max(arcs[arc, FRAMES], least)
        if slot >= blanks:
            candidate[HASH], candidate[LABEL] = _hashed(hypothesis[HASH], node.tokens[slot]), node.tokens[slot]
            for i in range(3):
                candidate[FUSION_STATE + i] = node.states[slot, i]
        found.tokens[count + arc], found.log_probs[count + arc] = node.tokens[slot], node.log_probs[slot]
        found.scores[count + arc] = score + node.weights[slot] + (node.durations[column] if column >= 0 else 0.0)


@step
def _can_go_on(scores: Array, count: int) -> bool:
    has_arc, has_nan = False, False
    for i in range(count):
        has_arc, has_nan = has_arc or scores[i] > -INF, has_nan or math.isnan(scores[i])
    return has_arc and not has_nan


@kernel
def _round_kernel(
    begin: int, end: int, utterances: Array, hypotheses: Array, as_floats: Array, history: Array, logits: Array,
    starts: Array, arcs: Array, tables: fusion.Tables,
    first_entry: int, vocabulary: int, durations: int, blank: int, blanks: int, labels: int, max_symbols: int,
) -> None:  # fmt: skip
    """`starts` says where each due row's logits begin. `as_floats` is a view of the hypotheses."""
    size, slots, most = hypotheses.shape[1], blanks + labels, hypotheses.shape[1] * len(arcs)
    node = _Node(
        np.empty(slots, np.int64), np.empty(slots, np.float32), np.empty(slots, np.float32),
        np.zeros((slots, 3), np.int64), np.empty(durations, np.float32),
    )  # fmt: skip
    found = _Candidates(
        np.empty((most, HYPOTHESIS_FIELDS), np.int64),
        np.empty(most),
        np.empty(most, np.int64),
        np.empty(most, np.float32),
    )
    for b in range(begin, end):
        beam, scores, utterance = hypotheses[b], as_floats[b, :, SCORE], utterances[b]
        for k in range(size):
            beam[k, PARENT], beam[k, LABEL] = b * size + k, -1
        now = _earliest(beam, scores, utterance[END])
        if now == utterance[END]:
            continue

        count, least = 0, int(utterance[ROUNDS] + 1 >= max_symbols)
        for k in range(size):
            if scores[k] > -INF and beam[k, FRAME] > now:
                _copy(found.hypotheses[count], beam[k])
                found.tokens[count], found.scores[count] = -1, scores[k]
                count += 1
            elif scores[k] > -INF:
                _read_node(node, logits, starts[b * size + k], vocabulary, blank, blanks)
                if tables[-1]:
                    _fuse(tables, beam[k, FUSION_STATE:], blanks, node, size == 1)
                _extend(found, count, beam[k], scores[k], node, arcs, blanks, least)
                count += len(arcs)
        if not _can_go_on(found.scores, count):
            for k in range(size):
                scores[k] = -INF if k else NAN
            continue

        for k in range(size):
            best, score = _take_best(found, count, size > 1)
            _copy(beam[k], found.hypotheses[best])
            scores[k], token, frames = score, found.tokens[best], beam[k, FRAME] - now
            if score == -INF:
                beam[k, PARENT], beam[k, LABEL] = b * size + k, -1
            elif beam[k, LABEL] >= 0 or (token >= 0 and frames > 1):
                entry = history[b, utterance[ENTRIES]]
                entry[PREVIOUS], entry[TOKEN], entry[AT], entry[DURATION] = beam[k, ENTRY], token, now, frames
                entry[CONFIDENCE] = np.float32(math.exp(found.log_probs[best])).view(np.int32)
                beam[k, ENTRY] = first_entry + utterance[ENTRIES]
                utterance[ENTRIES] += 1
        utterance[ROUNDS] = utterance[ROUNDS] + 1 if _earliest(beam, scores, now + 1) == now else 0


def select(beams: Beams, logits: Tensor, rows: Array, config: SearchConfig) -> None:
    """Take each utterance through a round. `logits` are float32, with contiguous columns, for those `rows`."""
    utterances, hypotheses = tables_in(beams.memory.numpy(), beams.batch)
    starts = np.zeros(beams.batch * config.beam_size, np.int64)
    starts[rows] = np.arange(len(rows)) * logits.stride(0)
    parallel_for(
        _round_kernel, beams.batch, logits.numel(), utterances, hypotheses, hypotheses.view(np.float64),
        beams.history.numpy(), flat(logits), starts, _arcs(config),
        fusion.open_tables(beams.fusion) if beams.fusion else _NO_FUSION, beams.first_entry, config.vocabulary,
        len(config.durations), config.blank, config.blanks, config.labels, config.max_symbols,
    )  # fmt: skip
