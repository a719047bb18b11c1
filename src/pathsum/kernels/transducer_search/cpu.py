"""One round of the search for each utterance, from the logits of its due hypotheses."""

import math

import numpy as np
from torch import Tensor

from pathsum.kernels.common.cpu.launch import Array, flat, kernel, parallel_for, step
from pathsum.kernels.common.cpu.memory import load_masked
from pathsum.kernels.common.cpu.rows import INF, LN_2, NAN, normalisers
from pathsum.kernels.common.cpu.simd import WIDTH, movemask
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

_TOKEN = HYPOTHESIS_FIELDS
"""A candidate is a hypothesis, and the token of its arc, or −1 if it has waited."""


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
def _normalise(values: Array, logits: Array, at: int, count: int) -> None:
    peak, log_total = normalisers(logits, at, count)
    for i in range(len(values)):
        values[i] = values[i] - peak - log_total * LN_2


@step
def _hashed(prefix: int, token: int) -> int:
    mixed = (np.uint64(prefix) + np.uint64(token + 1)) * np.uint64(HASH_MULTIPLIER)
    return np.int64(mixed ^ (mixed >> np.uint64(32)))  # type: ignore[return-value]


@step
def _copy(target: Array, row: int, source: Array, source_row: int) -> None:
    for field in range(HYPOTHESIS_FIELDS):
        target[row, field] = source[source_row, field]


@step
def _earliest(beam: Array, scores: Array, end: int) -> int:
    """The frame of the due hypotheses, or `end` if there are none."""
    for k in range(len(beam)):
        if scores[k] > -INF:
            end = min(end, beam[k, FRAME])
    return end


@step
def _take_best(candidates: Array, scores: Array, count: int, merges: bool) -> tuple[int, float]:
    """Remove the best candidate and its equals. Return it, and their summed score."""
    best = 0
    for i in range(count):
        if scores[i] > scores[best]:
            best = i
    peak, total = scores[best], 0.0
    for i in range(count if merges and peak > -INF else 0):
        if candidates[i, HASH] == candidates[best, HASH] and candidates[i, FRAME] == candidates[best, FRAME]:
            total, scores[i] = total + math.exp(scores[i] - peak), -INF
    return best, peak + math.log(max(total, 1.0))


@kernel
def _round_kernel(
    begin: int, end: int, utterances: Array, hypotheses: Array, as_floats: Array, history: Array, confidences: Array,
    logits: Array, starts: Array, arcs: Array,
    first_entry: int, vocabulary: int, durations: int, blank: int, blanks: int, labels: int, max_symbols: int,
) -> None:  # fmt: skip
    """`starts` says where each due row's logits begin. `as_floats` and `confidences` are views of tables."""
    size = hypotheses.shape[1]
    candidates = np.empty((size * len(arcs), HYPOTHESIS_FIELDS + 1), np.int64)
    totals, log_probs = np.empty(len(candidates)), np.empty(len(candidates), np.float32)
    tokens, values = np.empty(blanks + labels, np.int64), np.empty(blanks + labels, np.float32)
    duration_values = np.empty(durations, np.float32)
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
                _copy(candidates, count, beam, k)
                candidates[count, _TOKEN], totals[count] = -1, scores[k]
                count += 1
            elif scores[k] > -INF:
                at = starts[b * size + k]
                _likeliest(logits, at, vocabulary, blank, blanks, tokens, values)
                _normalise(values, logits, at, vocabulary)
                for column in range(durations):
                    duration_values[column] = logits[at + vocabulary + column]
                _normalise(duration_values, logits, at + vocabulary, durations)
                for arc in range(len(arcs)):
                    slot, column = arcs[arc, SLOT], arcs[arc, COLUMN]
                    _copy(candidates, count, beam, k)
                    candidates[count, FRAME] += max(arcs[arc, FRAMES], least)
                    candidates[count, _TOKEN], log_probs[count] = tokens[slot], values[slot]
                    if slot >= blanks:
                        candidates[count, HASH] = _hashed(beam[k, HASH], tokens[slot])
                        candidates[count, LABEL] = tokens[slot]
                    totals[count] = scores[k] + values[slot] + (duration_values[column] if column >= 0 else 0.0)
                    count += 1

        has_arc, has_nan = False, False
        for i in range(count):
            has_arc, has_nan = has_arc or totals[i] > -INF, has_nan or math.isnan(totals[i])
        if has_nan or not has_arc:
            for k in range(size):
                scores[k] = -INF if k else NAN
            continue

        for k in range(size):
            best, score = _take_best(candidates, totals, count, size > 1)
            _copy(beam, k, candidates, best)
            scores[k], frames = score, beam[k, FRAME] - now
            if score == -INF:
                beam[k, PARENT], beam[k, LABEL] = b * size + k, -1
            elif beam[k, LABEL] >= 0 or (candidates[best, _TOKEN] >= 0 and frames > 1):
                entry = history[b, utterance[ENTRIES]]
                entry[PREVIOUS], entry[TOKEN] = beam[k, ENTRY], candidates[best, _TOKEN]
                entry[AT], entry[DURATION] = now, frames
                confidences[b, utterance[ENTRIES], CONFIDENCE] = math.exp(log_probs[best])
                beam[k, ENTRY] = first_entry + utterance[ENTRIES]
                utterance[ENTRIES] += 1
        utterance[ROUNDS] = utterance[ROUNDS] + 1 if _earliest(beam, scores, now + 1) == now else 0


def select(beams: Beams, logits: Tensor, rows: Array, config: SearchConfig) -> None:
    """Take each utterance through a round. `logits` are float32, with contiguous columns, for those `rows`."""
    utterances, hypotheses = tables_in(beams.memory.numpy(), beams.batch)
    history, starts = beams.history.numpy(), np.zeros(beams.batch * config.beam_size, np.int64)
    starts[rows] = np.arange(len(rows)) * logits.stride(0)
    parallel_for(
        _round_kernel, beams.batch, logits.numel(), utterances, hypotheses, hypotheses.view(np.float64),
        history, history.view(np.float32), flat(logits), starts,
        np.array(arcs_of(config)), beams.first_entry, config.vocabulary, len(config.durations),
        config.blank, config.blanks, config.labels, config.max_symbols,
    )  # fmt: skip
