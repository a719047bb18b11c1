"""An utterance's rounds, for as long as its due hypotheses have their nodes.

One program owns the utterance. `beam` points to each of its hypotheses, and a block of candidates has a line for each
hypothesis and a column for each arc. SIZES is a `Sizes`.
"""

from typing import Any

import triton
import triton.language as tl

from pathsum.kernels.common.gpu.rows import INF
from pathsum.kernels.transducer_search import gpu_layout as at
from pathsum.kernels.transducer_search.gpu_nodes import as_bits, as_float


@triton.jit
def _hashed(prefix: tl.tensor, token: tl.tensor) -> tl.tensor:
    mixed = (prefix + token + 1) * at.HASH_MULTIPLIER
    return mixed ^ (mixed >> 32 & 0xFFFFFFFF)


@triton.jit
def _earliest(beam: tl.tensor, exists: tl.tensor, end: tl.tensor, SIZES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The frame of the due hypotheses, or `end` if there are none; and whether a round can be taken there."""
    is_alive, frames = as_float(tl.load(beam + at.SCORE)) > -INF, tl.load(beam + at.FRAME)
    has_node = (tl.load(beam + at.LABEL) < 0) & (frames - tl.load(beam + at.JOINED) < SIZES.window)
    least = tl.min(tl.where(exists & is_alive & (frames < end), 2 * frames + has_node.to(tl.int64), 2 * end))
    return least >> 1, (least & 1) != 0


@triton.jit
def _node_of(hypothesis: tl.tensor, nodes: tl.tensor, frame: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Past the window it is the last."""
    offset = tl.maximum(tl.minimum(frame - tl.load(hypothesis + at.JOINED), SIZES.window - 1), 0)
    return nodes + (tl.load(hypothesis + at.PARENT) * SIZES.window + offset) * (at.NODE_FIELDS * SIZES.slots)


@triton.jit
def _float_in(node: tl.tensor, FIELD: tl.constexpr, mask: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    return as_float(tl.load(node + FIELD * SIZES.slots, mask, 0))


@triton.jit
def _pass_blanks(
    beam: tl.tensor, exists: tl.tensor, nodes: tl.tensor, now: tl.tensor, end: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    """Take at once all the rounds in which only the plain blanks would survive, short of the window's last frame.

    The sums are in the order of those rounds, so where a window begins changes no bit. Return the frames passed.
    """
    ahead, lines = tl.arange(0, SIZES.window)[None, :], beam[:, None]
    scores = as_float(tl.load(lines + at.SCORE))
    is_due = (scores > -INF) & (tl.load(lines + at.FRAME) == now)
    before = tl.broadcast_to(scores, [SIZES.beam_block, SIZES.window])
    for i in tl.static_range(SIZES.window - 1):
        blank = _float_in(_node_of(lines, nodes, now + i, SIZES), at.WEIGHTS, is_due, SIZES)
        before = tl.where(ahead > i, before + blank, before)
    node = _node_of(lines, nodes, now + ahead, SIZES)
    rival = tl.max(before + _float_in(node, at.RIVAL, is_due, SIZES), 0)[None, :]
    has_next = now + ahead + 1 < tl.minimum(tl.load(lines + at.JOINED) + SIZES.window, end)
    is_passed = is_due & has_next & (before + _float_in(node, at.WEIGHTS, is_due, SIZES) > rival)
    passed = tl.min(tl.min(tl.where(is_passed, SIZES.window, ahead), 1))
    if passed > 0:
        tl.debug_barrier()
        tl.store(lines + at.SCORE + 0 * ahead, as_bits(before), exists[:, None] & (ahead == passed))
        tl.store(beam + at.FRAME, now + passed, exists)
        tl.debug_barrier()
    return passed


@triton.jit
def _candidates(
    beam: tl.tensor, exists: tl.tensor, nodes: tl.tensor, arcs: tl.tensor, now: tl.tensor, least: tl.tensor,
    SIZES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Each one's score, and a key of its tokens and frame. A hypothesis that waits stands in its first column."""
    column, lines = tl.arange(0, SIZES.arc_block)[None, :], beam[:, None]
    arc = arcs + tl.minimum(column, SIZES.arcs - 1) * at.ARC_FIELDS
    scores, frames, prefix = as_float(tl.load(lines + at.SCORE)), tl.load(lines + at.FRAME), tl.load(lines + at.HASH)
    is_alive = exists[:, None] & (scores > -INF)
    is_taken, waits = is_alive & (frames == now) & (column < SIZES.arcs), is_alive & (frames > now) & (column == 0)
    node, slot = _node_of(lines, nodes, now, SIZES), tl.load(arc + at.SLOT)
    totals = scores + _float_in(node + slot, at.WEIGHTS, is_taken, SIZES)
    if SIZES.durations:
        totals += _float_in(node + tl.load(arc + at.COLUMN), at.DURATIONS, is_taken, SIZES)
    token = tl.load(node + at.TOKENS * SIZES.slots + slot, is_taken, 0)
    prefix = tl.where(is_taken & (slot >= SIZES.blanks), _hashed(prefix, token), prefix)
    landing = frames + tl.where(is_taken, tl.maximum(tl.load(arc + at.FRAMES), least), 0)
    return tl.where(is_taken | waits, totals, -INF), prefix + landing * at.HASH_MULTIPLIER


@triton.jit
def _take_best(totals: tl.tensor, keys: tl.tensor, SIZES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Fill the beam, each time with the best candidate that is left and the summed score of its equals.

    A NaN anywhere makes the first score +inf.
    """
    COUNT: tl.constexpr = SIZES.beam_block * SIZES.arc_block
    totals, keys = tl.reshape(tl.where(totals == totals, totals, INF), [COUNT]), tl.reshape(keys, [COUNT])
    picks, scores = tl.zeros([SIZES.beam_block], tl.int32), tl.full([SIZES.beam_block], -INF, tl.float64)
    for k in range(SIZES.beam):
        score, best = tl.max(totals, 0, return_indices=True)
        if SIZES.beam > 1:
            is_equal = keys == tl.gather(keys, tl.full([1], 0, tl.int32) + best, 0)
            total = tl.sum(tl.where(is_equal, tl.exp((totals - score).to(tl.float32)), 0.0))
            score += tl.where(total > 1, tl.log(total), 0.0)
            totals = tl.where(is_equal, -INF, totals)
        is_next = tl.arange(0, SIZES.beam_block) == k
        picks, scores = tl.where(is_next, best, picks), tl.where(is_next, score, scores)
    return picks, scores


@triton.jit
def _follow(
    first: tl.tensor, picks: tl.tensor, scores: tl.tensor, nodes: tl.tensor, arcs: tl.tensor, history: tl.tensor,
    first_entry: tl.tensor, entries: tl.tensor, now: tl.tensor, least: tl.tensor, SIZES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Write the candidates that were picked over the hypotheses from `first` on. Return the new count of entries."""
    k = tl.arange(0, SIZES.beam_block)
    exists, is_alive = k < SIZES.beam, scores > -INF
    source = first + tl.minimum(picks // SIZES.arc_block, SIZES.beam - 1) * at.HYPOTHESIS_FIELDS
    arc = arcs + tl.minimum(picks % SIZES.arc_block, SIZES.arcs - 1) * at.ARC_FIELDS
    prefix, frame, entry = tl.load(source + at.HASH), tl.load(source + at.FRAME), tl.load(source + at.ENTRY)
    parent, label, joined = tl.load(source + at.PARENT), tl.load(source + at.LABEL), tl.load(source + at.JOINED)
    moves, slot = is_alive & (frame == now), tl.load(arc + at.SLOT)
    frames = tl.where(moves, tl.maximum(tl.load(arc + at.FRAMES), least), 0)
    node, emits = _node_of(source, nodes, now, SIZES) + slot, moves & (slot >= SIZES.blanks)
    token, log_prob = tl.load(node + at.TOKENS * SIZES.slots, moves, 0), _float_in(node, at.LOG_PROBS, moves, SIZES)
    states: "Any" = ()
    for i in tl.static_range(3 if SIZES.fusion else 0):
        following = tl.load(node + (at.NEXT_STATE + i) * SIZES.slots, emits, 0)
        states = states + (tl.where(emits, following, tl.load(source + at.FUSION_STATE + i)),)

    is_recorded = emits | (frames > 1)
    place = entries + tl.cumsum(is_recorded.to(tl.int32)) - 1
    record = history + place * at.ENTRY_FIELDS
    tl.store(record + at.PREVIOUS, entry, is_recorded)
    tl.store(record + at.TOKEN, token, is_recorded)
    tl.store(record + at.AT, now, is_recorded)
    tl.store(record + at.DURATION, frames, is_recorded)
    tl.store(record + at.CONFIDENCE, as_bits(tl.exp(log_prob)), is_recorded)

    tl.debug_barrier()
    target = first + k * at.HYPOTHESIS_FIELDS
    tl.store(target + at.SCORE, as_bits(scores), exists)
    tl.store(target + at.HASH, tl.where(emits, _hashed(prefix, token), prefix), exists)
    tl.store(target + at.FRAME, frame + frames, exists)
    tl.store(target + at.ENTRY, tl.where(is_recorded, first_entry + place, entry), exists)
    tl.store(target + at.PARENT, parent, exists)
    tl.store(target + at.LABEL, tl.where(emits, token, label), exists)
    tl.store(target + at.JOINED, joined, exists)
    for i in tl.static_range(len(states)):
        tl.store(target + at.FUSION_STATE + i, states[i], exists)
    return entries + tl.sum(is_recorded.to(tl.int32))


@triton.jit
def take_rounds(
    b: tl.tensor, utterances: tl.tensor, hypotheses: tl.tensor, nodes: tl.tensor, arcs: tl.tensor, history: tl.tensor,
    capacity: tl.tensor, first_entry: tl.tensor, max_symbols: tl.tensor, SIZES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return whether the utterance has frames left."""
    k, first = tl.arange(0, SIZES.beam_block), hypotheses + b * (SIZES.beam * at.HYPOTHESIS_FIELDS)
    exists, beam = k < SIZES.beam, first + tl.minimum(k, SIZES.beam - 1) * at.HYPOTHESIS_FIELDS
    utterance, history = utterances + b * at.UTTERANCE_FIELDS, history + b.to(tl.int64) * capacity * at.ENTRY_FIELDS
    end, rounds, entries = tl.load(utterance + at.END), tl.load(utterance + at.ROUNDS), tl.load(utterance + at.ENTRIES)
    now, can_go_on = _earliest(beam, exists, end, SIZES)
    while can_go_on:
        if SIZES.window > 1:
            passed = _pass_blanks(beam, exists, nodes, now, end, SIZES)
            now, rounds = now + passed, tl.where(passed > 0, 0, rounds)
        least = (rounds + 1 >= max_symbols).to(tl.int32)
        totals, keys = _candidates(beam, exists, nodes, arcs, now, least, SIZES)
        picks, scores = _take_best(totals, keys, SIZES)
        if tl.abs(tl.max(scores)) < INF:
            entries = _follow(first, picks, scores, nodes, arcs, history, first_entry, entries, now, least, SIZES)
        else:
            tl.debug_barrier()
            tl.store(beam + at.SCORE, as_bits(tl.where(k > 0, -INF, float("nan")).to(tl.float64)), exists)
        tl.debug_barrier()
        before = now
        now, can_go_on = _earliest(beam, exists, end, SIZES)
        rounds = tl.where(now == before, rounds + 1, 0)
    tl.store(utterance + at.ROUNDS, rounds)
    tl.store(utterance + at.ENTRIES, entries)
    return now < end
