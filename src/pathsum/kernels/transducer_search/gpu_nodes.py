"""From a row's logits to its nodes: the softmax, the few likeliest labels, and what shallow fusion adds to those.

A block has a line for each frame of the window. SIZES is a `Sizes`.
"""

from typing import Any

import triton
import triton.language as tl

from pathsum.kernels.common.gpu.rows import INF
from pathsum.kernels.fusion import gpu as fusion
from pathsum.kernels.transducer_search import gpu_layout as at

NO_KEY = tl.constexpr(-(2**63) + 1)
UNROLL = tl.constexpr(17)
"""Slices whose loads wait together. A vocabulary is often one more than a power of two."""


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float64 if bits.dtype == tl.int64 else tl.float32, bitcast=True)


@triton.jit
def as_bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int64 if value.dtype == tl.float64 else tl.int32, bitcast=True)


@triton.jit
def _in_order(bits: tl.tensor) -> tl.tensor:
    """A float's bits as an integer of the same order, and back."""
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _keys(logits: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """The higher logit has the higher key, and of equals the earlier column. −inf and NaN have none."""
    keys = _in_order(as_bits(logits)).to(tl.int64) << 32 | (0x7FFFFFFF - columns).to(tl.int64)
    return tl.where(logits > -INF, keys, NO_KEY)


@triton.jit
def _column_of(keys: tl.tensor) -> tl.tensor:
    return tl.where(keys == NO_KEY, 0, 0x7FFFFFFF - keys.to(tl.int32))


@triton.jit
def _highest(keys: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    found = tl.full([SIZES.window, SIZES.label_block], NO_KEY, tl.int64)
    for i in range(SIZES.labels):
        best = tl.max(keys, 1)[:, None]
        found = tl.where(tl.arange(0, SIZES.label_block)[None, :] == i, best, found)
        keys = tl.where(keys == best, NO_KEY, keys)
    return found


@triton.jit
def _admit(keys: tl.tensor, others: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Let higher keys replace the least, one at a time. There are seldom any."""
    place = tl.arange(0, SIZES.label_block)[None, :]
    best, least = tl.max(others, 1)[:, None], tl.min(keys, 1)[:, None]
    while tl.max((best > least).to(tl.int32)) != 0:
        is_replaced = place == tl.max(tl.where(keys == least, place, 0), 1)[:, None]
        keys, others = tl.where(is_replaced & (best > least), best, keys), tl.where(others == best, NO_KEY, others)
        best, least = tl.max(others, 1)[:, None], tl.min(keys, 1)[:, None]
    return keys


@triton.jit
def _is_label(columns: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    return (columns < SIZES.vocabulary) & ((columns > SIZES.blank) | (columns <= SIZES.blank - SIZES.blanks))


@triton.jit
def _scan(starts: tl.tensor, SIZES: tl.constexpr) -> "Any":
    """Read the tokens' logits once. Return each lane's best label, the maximum, and the log of the shifted sum."""
    STEP: tl.constexpr = SIZES.slices if SIZES.slices < UNROLL else UNROLL
    lane = tl.arange(0, SIZES.lanes)[None, :]
    best = tl.full([SIZES.window, SIZES.lanes], -INF, tl.float32)
    peak, total, column = best, tl.zeros(best.shape, tl.float32), tl.zeros(best.shape, tl.int32)
    for first in range(0, SIZES.vocabulary, STEP * SIZES.lanes):
        slices, higher = (), peak  # type: Any, Any
        for i in tl.static_range(STEP):
            columns = first + i * SIZES.lanes + lane
            x = tl.load(starts + columns, columns < SIZES.vocabulary, -INF)
            is_better = (x > best) & _is_label(columns, SIZES)
            best, column = tl.where(is_better, x, best), tl.where(is_better, columns, column)
            slices, higher = slices + (x,), tl.maximum(higher, x)
        shift = tl.where(higher == -INF, 0.0, higher)
        peak, total = higher, total * tl.exp(peak - shift)
        for i in tl.static_range(STEP):
            total += tl.exp(slices[i] - shift)
    top = tl.max(peak, 1)[:, None]
    return _keys(best, column), top, tl.log(tl.sum(total * tl.exp(peak - top), 1))[:, None]


@triton.jit
def _likeliest(starts: tl.tensor, lane_keys: tl.tensor, SIZES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The best labels and their logits. They lie in the best lanes, so only those are read again."""
    keys = _highest(lane_keys, SIZES)
    if SIZES.labels > 1 and SIZES.slices > 1:
        columns = (_column_of(keys) % SIZES.lanes)[:, :, None] + tl.arange(0, SIZES.slice_block) * SIZES.lanes
        exists = (keys != NO_KEY)[:, :, None] & _is_label(columns, SIZES)
        others = _keys(tl.load(starts[:, :, None] + columns, exists, -INF), columns)
        others = tl.where(others == keys[:, :, None], NO_KEY, others)
        keys = _admit(keys, tl.reshape(others, [SIZES.window, SIZES.label_block * SIZES.slice_block]), SIZES)
    return _column_of(keys), tl.where(keys == NO_KEY, -INF, as_float(_in_order((keys >> 32).to(tl.int32))))


@triton.jit
def _write_nodes(
    hypothesis: tl.tensor, starts: tl.tensor, nodes: tl.tensor, tables: "Any", SIZES: tl.constexpr
) -> None:
    slot, place = tl.arange(0, SIZES.slots)[None, :], tl.arange(0, SIZES.label_block)[None, :]
    if SIZES.fusion:
        opened, state = (
            fusion.open_tables(*tables),
            hypothesis + at.FUSION_STATE + tl.zeros([SIZES.window, SIZES.label_block], tl.int32),
        )
        context, word, phrase = (
            tl.load(state).to(tl.int32),
            tl.load(state + 1).to(tl.int32),
            tl.load(state + 2).to(tl.int32),
        )
    blanks = tl.load(starts + SIZES.blank - slot, slot < SIZES.blanks, -INF)
    if SIZES.durations:
        x = tl.load(starts + SIZES.vocabulary + slot, slot < SIZES.durations, -INF)
    lane_keys, top, log_total = _scan(starts, SIZES)
    tokens, labels = _likeliest(starts, lane_keys, SIZES)
    blanks, labels = blanks - top - log_total, labels - top - log_total

    blank_weights, weights = blanks, labels
    of_labels, is_label = nodes + SIZES.blanks + place, place < SIZES.labels
    if SIZES.fusion:
        is_tried = labels > -INF
        if SIZES.beam == 1:
            is_tried &= (tl.max(labels, 1) > tl.max(blanks, 1))[:, None]
        change, context, word, phrase = fusion.advance(opened, context, word, phrase, tokens, is_tried, SIZES.fusion)
        weights = tl.where(is_tried, labels + change, -INF)
        if SIZES.beam == 1:
            blank_weights = tl.where(tl.max(weights, 1)[:, None] > -INF, -INF, blanks)
        tl.store(of_labels + at.NEXT_STATE * SIZES.slots, context, is_label)
        tl.store(of_labels + (at.NEXT_STATE + 1) * SIZES.slots, word, is_label)
        tl.store(of_labels + (at.NEXT_STATE + 2) * SIZES.slots, phrase, is_label)

    tl.store(of_labels + at.TOKENS * SIZES.slots, tokens, is_label)
    tl.store(of_labels + at.LOG_PROBS * SIZES.slots, as_bits(labels), is_label)
    tl.store(of_labels + at.WEIGHTS * SIZES.slots, as_bits(weights), is_label)
    tl.store(nodes + at.TOKENS * SIZES.slots + slot, -slot + SIZES.blank, slot < SIZES.blanks)
    tl.store(nodes + at.LOG_PROBS * SIZES.slots + slot, as_bits(blanks), slot < SIZES.blanks)
    tl.store(nodes + at.WEIGHTS * SIZES.slots + slot, as_bits(blank_weights), slot < SIZES.blanks)
    if SIZES.durations:
        x -= tl.max(x, 1)[:, None]
        tl.store(nodes + at.DURATIONS * SIZES.slots + slot, as_bits(x - tl.log(tl.sum(tl.exp(x), 1))[:, None]))
    if SIZES.window > 1:
        rival = tl.maximum(tl.max(weights, 1), tl.max(tl.where(slot > 0, blank_weights, -INF), 1))[:, None]
        tl.store(nodes + at.RIVAL * SIZES.slots, as_bits(tl.where(log_total == log_total, rival, INF)))


@triton.jit
def rank_row(
    row: tl.tensor, utterances: tl.tensor, hypotheses: tl.tensor, logits: tl.tensor, stride: tl.tensor,
    nodes: tl.tensor, tables: "Any", SIZES: tl.constexpr,
) -> None:  # fmt: skip
    """Write a row's nodes. Its predictor is now up to date, so it becomes its own parent."""
    hypothesis = hypotheses + row * at.HYPOTHESIS_FIELDS
    score, frame = as_float(tl.load(hypothesis + at.SCORE)), tl.load(hypothesis + at.FRAME)
    end = tl.load(utterances + row // SIZES.beam * at.UTTERANCE_FIELDS + at.END)
    if (score > -INF) & (frame < end):
        node = (row * SIZES.window + tl.arange(0, SIZES.window)).to(tl.int64)[:, None]
        _write_nodes(hypothesis, logits + node * stride, nodes + node * (at.NODE_FIELDS * SIZES.slots), tables, SIZES)
    tl.store(hypothesis + at.PARENT, row)
    tl.store(hypothesis + at.LABEL, -1)
    tl.store(hypothesis + at.JOINED, frame)
