"""The prefix search on a GPU. One launch takes every utterance through all its frames, and traces its paths back.

A frame waits for the one before, so what counts is its latency. Hence each frame's best tokens are found beforehand,
all at once; the beam stays in registers; and a frame's candidates are one tile, whose lookups wait for memory together.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from pathsum.kernels.common.gpu.launch import Kernel, power_of_two
from pathsum.kernels.common.gpu.rows import INF
from pathsum.kernels.fusion import gpu as fusion
from pathsum.kernels.fusion.layout import FusionTables
from pathsum.kernels.prefix import layout
from pathsum.kernels.prefix.layout import Paths, SearchConfig
from pathsum.kernels.topk.gpu import topk

FIELDS = tl.constexpr(layout.FIELDS)
MIX, IS_NEW = tl.constexpr(layout.MIX), tl.constexpr(layout.IS_NEW)
STATE_BITS, STATE_MASK = tl.constexpr(layout.STATE_BITS), tl.constexpr(layout.STATE_MASK)
COUNT, ORIGIN, CARRIED = map(tl.constexpr, (layout.COUNT, layout.ORIGIN, layout.CARRIED))
WARPS = {16: 8, 32: 8, 64: 16, 128: 16}
"""By the number of slots."""


@triton.jit
def _log_add(a: tl.tensor, b: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    """Of float64. The correction is below 1, so the scores' own precision serves for it."""
    high, gap = tl.maximum(a, b), -tl.abs((a - b).to(REAL))
    return high + tl.where(gap > -INF, tl.log(1 + tl.exp(gap)), 0.0).to(tl.float64)


@triton.jit
def _load_beam(slots: tl.tensor, exists: tl.tensor) -> "Any":
    """The fields of `layout.SLOT`."""
    floats = slots.to(tl.pointer_type(tl.float64))
    return (
        tl.load(floats, exists, -INF), tl.load(floats + 1, exists, -INF), tl.load(floats + 2, exists, 0.0),
        tl.load(slots + 3, exists, 0), tl.load(slots + 4, exists, 0), tl.load(slots + 5, exists, 0).to(tl.int32),
        tl.load(slots + 6, exists, 0).to(tl.int32), tl.load(slots + 7, exists, 0).to(tl.int32),
        tl.load(slots + 8, exists, 0).to(tl.int32),
    )  # fmt: skip


@triton.jit
def _store_beam(slots: tl.tensor, beam: "Any", exists: tl.tensor) -> None:
    for i in tl.static_range(FIELDS):
        tl.store(slots + i, beam[i].to(tl.int64, bitcast=beam[i].dtype.is_floating()), exists)


@triton.jit
def _compare_prefixes(beam: "Any", rank: tl.tensor, MODE: tl.constexpr) -> "Any":
    """Each prefix's parent in the beam or −1, and whether a better prefix has the same future, by one reduction."""
    blank_score, token_score, _, key, parent_key, token, context, word, phrase = beam
    slot, is_live = tl.arange(0, rank.shape[0]), rank > -INF
    is_parent = (parent_key[:, None] == key[None, :]) & is_live[:, None] & is_live[None, :]
    found = tl.where(is_parent, slot[None, :] + 1, 0)
    if MODE != 0:
        ending = 2 * token + (token_score > blank_score).to(tl.int32)
        future = ((context.to(tl.int64) << 32) + ending) * MIX + (word.to(tl.int64) << 32) + phrase
        is_ahead = tl.where(
            rank[None, :] == rank[:, None], slot[None, :] < slot[:, None], rank[None, :] > rank[:, None]
        )
        found += tl.where(is_ahead & (future[None, :] == future[:, None]), 1 << 16, 0)
    found = tl.sum(found, 1)
    return tl.minimum(found & 0xFFFF, rank.shape[0]) - 1, found >> 16 != 0


@triton.jit
def _in_beam(parent: tl.tensor, token: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Slots × columns: whether that extension is in the beam already. A slot's columns are the bits of a word."""
    slot, column = tl.arange(0, parent.shape[0]), tl.arange(0, tokens.shape[0])
    own_bit = tl.sum(tl.where(token[:, None] == tokens[None, :], 1 << column[None, :], 0), 1)
    bits = tl.sum(tl.where(parent[None, :] == slot[:, None], own_bit[None, :], 0), 1)
    return bits[:, None] >> column[None, :] & 1 != 0


@triton.jit
def _select(ranks: tl.tensor, stay_column: tl.tensor, threshold: tl.tensor) -> "Any":
    """The best of slots × columns of float32, in order: their slots, their columns, and whether they are kept."""
    SLOTS: tl.constexpr = ranks.shape[0]
    column = tl.arange(0, ranks.shape[1])
    order = tl.where(column == stay_column, 0, column + 1)[None, :] * SLOTS + tl.arange(0, SLOTS)[:, None]
    bits = tl.where(ranks == 0, 0, tl.where(ranks > -INF, ranks, -INF).to(tl.int32, bitcast=True))
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.int64) << 32 | (0xFFFF - order)
    keys = tl.topk(_flat(keys), SLOTS)
    bits, order = (keys >> 32).to(tl.int32), 0xFFFF - (keys.to(tl.int32) & 0xFFFF)
    rank = (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
    is_kept = (rank > -INF) & (rank >= tl.max(rank) - threshold)
    return order % SLOTS, tl.where(order < SLOTS, stay_column, order // SLOTS - 1), is_kept


@triton.jit
def _flat(tile: tl.tensor) -> tl.tensor:
    return tl.reshape(tile, [tile.numel])


@triton.jit
def _stay(beam: "Any", total: tl.tensor, facts: tl.tensor, parent: tl.tensor, REAL: tl.constexpr) -> "Any":
    """A prefix ends in its token by repeating it, or as its parent's extension.

    Returns the sum of both before this frame's score, the back-pointers, and whether prefix and parent are both beaten.
    """
    blank_score, token_score, slot = beam[0], beam[1], tl.arange(0, parent.shape[0])
    source = tl.where(parent >= 0, parent, slot)
    parent_facts = tl.gather(facts, source, 0)
    is_repeat = parent_facts >> 9 == facts >> 9
    inherited = tl.where(is_repeat, tl.gather(blank_score, source, 0), tl.gather(total, source, 0))
    inherited = tl.where(parent >= 0, inherited, -INF)
    pointer = tl.where(inherited > token_score, _pointer(source, parent_facts, facts >> 9), 2 * slot + 1 << STATE_BITS)
    return _log_add(token_score, inherited, REAL), pointer | (facts >> 1 & 0xFF), facts & parent_facts & 1 != 0


@triton.jit
def _pointer(source: tl.tensor, facts: tl.tensor, token: tl.tensor) -> tl.tensor:
    """That of a token which extends a prefix. A repeated token needs a blank before it."""
    return tl.where(facts >> 9 == token, 2 * source, facts >> 1 & 0xFF) << STATE_BITS | IS_NEW


@triton.jit
def _fuse(beam: "Any", tokens: tl.tensor, is_tried: tl.tensor, tables: "Any", MODE: tl.constexpr) -> "Any":
    """Each candidate's score and state of shallow fusion. The tile is flat here, as Triton would have it for a load."""
    zeros = tl.zeros(is_tried.shape, tl.int32)
    context, word = _flat(beam[6][:, None] + zeros), _flat(beam[7][:, None] + zeros)
    phrase, change = _flat(beam[8][:, None] + zeros), tl.zeros([zeros.numel], tl.float32)
    if MODE != 0:  # noqa: SIM102 (the outer test is made when compiling)
        if tl.max(_flat(is_tried).to(tl.int32)) != 0:  # In many frames, only the blank is likely.
            change, context, word, phrase = fusion.advance(
                tables, context, word, phrase, _flat(tokens[None, :] + zeros), _flat(is_tried), MODE
            )
    return beam[2][:, None] + tl.reshape(change, zeros.shape).to(tl.float64), context, word, phrase


@triton.jit
def _frame(
    beam: "Any", row: tl.tensor, best: "Any", tables: "Any", config: "Any", MODE: tl.constexpr, REAL: tl.constexpr
) -> "Any":
    """The next beam, and its back-pointers. In the tile, the blank's column holds the candidates that stay.

    A prefix's `facts` are packed for one gather: its token, its better state (8 bits), and whether it is beaten.
    """
    blank_score, token_score, fusion_score, key, parent_key, token, context, word, phrase = beam
    scores, tokens, peak, frame_blank = best
    blank, num_candidates, threshold, handicap, exists = config
    slot, column = tl.arange(0, token.shape[0]), tl.arange(0, tokens.shape[0])
    last_score = tl.load(row + token, token >= 0, 0.0).to(REAL).to(tl.float64)
    stay_column = tl.min(tl.where(tokens == blank, column, num_candidates - 1))
    total = _log_add(blank_score, token_score, REAL)
    rank = total + fusion_score
    parent, is_beaten = _compare_prefixes(beam, rank, MODE)
    ceiling, lost = tl.max(rank) + peak.to(tl.float64), tl.where(is_beaten, handicap, 0.0)
    facts = (token << 9) + 4 * slot + 2 * (token_score > blank_score).to(tl.int32) + is_beaten.to(tl.int32)

    stay_token, stay_pointers, stays_beaten = _stay(beam, total, facts, parent, REAL)
    stay_blank, stay_token = total + frame_blank.to(tl.float64), stay_token + last_score
    stay_rank = _log_add(stay_blank, stay_token, REAL) + fusion_score - tl.where(stays_beaten, handicap, 0.0)

    stays, scores = (column == stay_column)[None, :], scores.to(tl.float64)[None, :]
    extended = tl.where(token[:, None] == tokens[None, :], blank_score[:, None], total[:, None]) + scores
    is_tried = ((rank - lost)[:, None] + scores - ceiling >= -threshold) & (extended > -INF)
    is_tried &= ~stays & ~_in_beam(parent, token, tokens)
    fused, contexts, words, phrases = _fuse(beam, tokens, is_tried, tables, MODE)
    ranks = tl.where(stays, stay_rank[:, None], tl.where(is_tried, extended + fused - lost[:, None], -INF))

    source, chosen, is_kept = _select((ranks - ceiling).to(tl.float32), stay_column, threshold)
    is_kept, has_stayed, winner = is_kept & exists, chosen == stay_column, source * tokens.shape[0] + chosen
    source_facts, source_key = tl.gather(facts, source, 0), tl.gather(key, source, 0)
    token = tl.where(has_stayed, source_facts >> 9, tl.gather(tokens, chosen, 0))
    pointers = tl.where(has_stayed, tl.gather(stay_pointers, source, 0), _pointer(source, source_facts, token))
    blank_score = tl.where(is_kept & has_stayed, tl.gather(stay_blank, source, 0), -INF)
    token_score = tl.where(is_kept, tl.gather(_flat(tl.where(stays, stay_token[:, None], extended)), winner, 0), -INF)
    key = tl.where(has_stayed, source_key, (source_key ^ (source_key >> 32 & 0xFFFFFFFF)) * MIX + token + 1)
    parent_key = tl.where(has_stayed, tl.gather(parent_key, source, 0), source_key)
    if MODE != 0:
        fusion_score, context = tl.gather(_flat(fused), winner, 0), tl.gather(contexts, winner, 0)
        word, phrase = tl.gather(words, winner, 0), tl.gather(phrases, winner, 0)
    return (blank_score, token_score, fusion_score, key, parent_key, token, context, word, phrase), pointers


@triton.jit
def _load_best(
    row: tl.tensor, values: tl.tensor, indices: tl.tensor, config: "Any", exists: tl.tensor, COLUMNS: tl.constexpr,
    REAL: tl.constexpr,
) -> "Any":  # fmt: skip
    """A frame's best scores, their tokens, the very best score, and the blank's. A column to spare has the token −2."""
    column = tl.arange(0, COLUMNS)
    is_used = exists & (column < config[1])
    scores, tokens = tl.load(values + column, is_used, -INF), tl.load(indices + column, is_used, -2).to(tl.int32)
    return (
        scores.to(REAL),
        tokens,
        tl.load(values, exists, 0.0).to(REAL),
        tl.load(row + config[0], exists, 0.0).to(REAL),
    )


@triton.jit
def _trace_back(
    rows: tl.tensor, frame_stride: tl.tensor, history: tl.tensor, first_frame: tl.tensor, length: tl.tensor,
    state: tl.tensor, is_live: tl.tensor, out: tl.tensor, summary: tl.tensor, exists: tl.tensor, SLOTS: tl.constexpr,
) -> None:  # fmt: skip
    count, duration = tl.zeros_like(state), tl.zeros_like(state)
    for back in range(length):
        frame = length - 1 - back
        entry = tl.load(history + frame * SLOTS + (state >> 1), is_live, 0)
        pointers, token, in_token = entry.to(tl.int32), (entry >> 32).to(tl.int32), state & 1
        begins = is_live & (in_token != 0) & (pointers & IS_NEW != 0)
        confidence = tl.exp(tl.load(rows + frame * frame_stride + token, begins, 0.0).to(tl.float32))
        tl.store(out + 4 * count, token, begins)
        tl.store(out + 4 * count + 1, first_frame + frame, begins)
        tl.store(out + 4 * count + 2, duration + 1, begins)
        tl.store(out + 4 * count + 3, confidence.to(tl.int32, bitcast=True), begins)
        count, duration = count + begins.to(tl.int32), tl.where(begins, 0, duration + in_token)
        state = pointers >> in_token * STATE_BITS & STATE_MASK
    tl.store(summary + COUNT, count, exists)
    tl.store(summary + ORIGIN, tl.where(is_live, state, -1), exists)
    tl.store(summary + CARRIED, tl.where(is_live, duration, 0), exists)


@Kernel
def search_kernel(
    log_probs: tl.tensor, best_scores: tl.tensor, best_tokens: tl.tensor, spans: tl.tensor, beams: tl.tensor,
    lm: tl.tensor, segments: tl.tensor, words: tl.tensor, phrases: tl.tensor, history: tl.tensor, summaries: tl.tensor,
    paths: tl.tensor, batch_stride: tl.int64, frame_stride: tl.int64, frames: tl.int32, beam_size: tl.int32,
    num_paths: tl.int32, blank: tl.int32, num_candidates: tl.int32, threshold: tl.float32, handicap: tl.float32,
    SLOTS: tl.constexpr, COLUMNS: tl.constexpr, MODE: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns one utterance. It loads each frame's best tokens a frame ahead."""
    REAL: tl.constexpr = tl.float64 if log_probs.dtype.element_ty == tl.float64 else tl.float32
    b, slot = tl.program_id(0).to(tl.int64), tl.arange(0, SLOTS)
    first_frame, length = tl.load(spans + 2 * b).to(tl.int32), tl.load(spans + 2 * b + 1).to(tl.int32)
    rows, history = log_probs + b * batch_stride, history + b * frames * SLOTS
    slots = beams + (b * beam_size + slot) * FIELDS
    best_scores, best_tokens = best_scores + b * frames * num_candidates, best_tokens + b * frames * num_candidates
    config = blank, num_candidates, threshold, handicap, slot < beam_size
    tables, beam = fusion.open_tables(lm, segments, words, phrases), _load_beam(slots, slot < beam_size)
    has_nan = tl.max((beam[2] != beam[2]).to(tl.int32)) != 0
    best = _load_best(rows, best_scores, best_tokens, config, length > 0, COLUMNS, REAL)
    for frame in range(length):
        row, at = rows + frame * frame_stride, (frame + 1) * num_candidates
        coming = _load_best(
            row + frame_stride, best_scores + at, best_tokens + at, config, frame + 1 < length, COLUMNS, REAL
        )
        beam, pointers = _frame(beam, row, best, tables, config, MODE, REAL)
        tl.store(history + frame * SLOTS + slot, beam[5].to(tl.int64) << 32 | pointers)
        has_nan, best = has_nan | ~(best[2] < INF), coming

    blank_score, token_score, fusion_score, key, parent_key, token, context, word, phrase = beam
    is_live = (tl.maximum(blank_score, token_score) > -INF) & (num_paths == 1)
    fusion_score += fusion.finish(tables, context, word, phrase, is_live, MODE).to(tl.float64)
    fusion_score = tl.where(has_nan, float("nan"), fusion_score)
    tl.debug_barrier()  # Other threads wrote the history, and have read the beam.
    _store_beam(
        slots, (blank_score, token_score, fusion_score, key, parent_key, token, context, word, phrase), config[4]
    )

    path = tl.arange(0, 2 * SLOTS)
    owner, exists = tl.minimum(path // num_paths, SLOTS - 1), path < beam_size * num_paths
    blank_score, token_score = tl.gather(blank_score, owner, 0), tl.gather(token_score, owner, 0)
    state = tl.where(num_paths == 1, 2 * owner + (token_score > blank_score).to(tl.int32), path)
    is_traced, place = (
        exists & (tl.where(state & 1 != 0, token_score, blank_score) > -INF),
        b * beam_size * num_paths + path,
    )
    _trace_back(
        rows, frame_stride, history, first_frame, length, state, is_traced, paths + place * frames * 4,
        summaries + place * 3, exists, SLOTS,
    )  # fmt: skip


def launch(
    log_probs: Tensor, spans: Tensor, beams: Tensor, tables: FusionTables, config: SearchConfig, num_paths: int
) -> tuple[Tensor, Tensor]:
    """Queue the search, and return the tensors of `Paths`."""
    (batch, frames, num_tokens), size, slots = log_probs.shape, beams.shape[1], power_of_two(beams.shape[1], 16, 128)
    best_scores = log_probs.new_empty(batch * frames, config.num_candidates)
    best_tokens, history = torch.empty_like(best_scores, dtype=torch.int64), spans.new_empty(batch, frames, slots)
    if batch * frames:
        topk(log_probs.reshape(-1, num_tokens), best_scores, best_tokens, True)
    summaries = spans.new_empty((batch, size, num_paths, 3), dtype=torch.int32)
    paths = summaries.new_empty(batch, size, num_paths, frames, 4)
    search_kernel(
        batch, WARPS[slots], log_probs, best_scores, best_tokens, spans, beams, *tables[:4], history, summaries, paths,
        *log_probs.stride()[:2], frames, size, num_paths, *config, slots, min(slots, 32), tables.mode,
    )  # fmt: skip
    return summaries, paths


def search(
    log_probs: Tensor, spans: NDArray[Any], beams: NDArray[Any], tables: FusionTables, config: SearchConfig,
    is_final: bool,
) -> Paths:  # fmt: skip
    """As on the CPU."""
    slots = torch.from_numpy(beams.view(np.int64).reshape(*beams.shape, layout.FIELDS))
    inputs = [each.to(log_probs.device, non_blocking=True) for each in (torch.from_numpy(spans), slots)]
    summaries, paths = launch(log_probs, inputs[0], inputs[1], tables, config, 1 if is_final else 2)
    found = summaries.cpu().numpy()
    tokens = paths[:, :, :, : int(found[..., layout.COUNT].max(initial=0))].contiguous().cpu().numpy()
    slots.copy_(inputs[1])
    return Paths(found, tokens)
