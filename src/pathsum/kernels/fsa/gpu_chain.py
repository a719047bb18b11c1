"""The graphs of targets on the GPU: their tables, and the recursions over those that fit one tile.

There a program keeps an utterance's arcs and row in registers, and loads CHUNK frames ahead, so no frame waits for
memory. Slot s has state s, and its first entry is the loop, whose label is that of all arcs into the state.
"""

import triton
import triton.language as tl

from pathsum.kernels.common.gpu import scaled
from pathsum.kernels.common.gpu.launch import Kernel
from pathsum.kernels.common.gpu.rows import INF, real
from pathsum.kernels.common.gpu.scaled import ZERO, Scaled
from pathsum.kernels.common.gpu.targets import ring_if
from pathsum.kernels.fsa.gpu_sums import (
    ENTERING,
    FIRST_ENTRY,
    GROUP,
    HEADER,
    LABEL,
    LEAVING,
    NEXT,
    STEPS,
    UNIFORM,
    Operands,
    add_terms,
    count_units,
    from_weight,
    posterior_of,
    settled,
    store_totals,
    times_score,
    to_log,
)

CHUNK = tl.constexpr(4)


@triton.jit
def _is_bad(
    row: tl.tensor, labels: tl.tensor, width: tl.tensor, vocabulary: tl.tensor, blank: tl.tensor, wildcard: tl.tensor
) -> tl.tensor:
    bad = (labels < 0) | (labels > width)
    for first in range(0, tl.where(bad, 0, labels).to(tl.int32), 256):
        u = first + tl.arange(0, 256)
        token = tl.load(row + u, u < labels, 0)
        wrong = (u < labels) & ((token < 0) | (token >= vocabulary) | (token == blank) | (token == wildcard))
        bad |= tl.max(wrong.to(tl.int32)) > 0
    return bad


@triton.jit
def _token_of(
    row: tl.tensor, state: tl.tensor, exists: tl.tensor, blank: tl.tensor, wildcard: tl.tensor, PERIOD: tl.constexpr
) -> tl.tensor:
    is_label = state % PERIOD == PERIOD // 2
    label = tl.load(row + state // PERIOD, exists & is_label, 0).to(tl.int32)
    return tl.where(is_label, label, tl.where(state % PERIOD == 0, blank, wildcard))


@Kernel
def chain_kernel(
    targets: tl.tensor, target_lengths: tl.tensor, lengths: tl.tensor, tiles: tl.tensor, entries: tl.tensor,
    weights: tl.tensor, max_labels: tl.int32, max_frames: tl.int32, vocabulary: tl.int32, tile_count: tl.int32,
    parts: tl.int32, blank: tl.int32, wildcard: tl.int32, compact: tl.int32, missing_weight: tl.float64,
    wrong_weight: tl.float64, alarm: tl.int64, PERIOD: tl.constexpr, SLOTS: tl.constexpr,
) -> None:  # fmt: skip
    """A program checks one target, and writes one tile of its graph on both sides."""
    REAL: tl.constexpr = weights.dtype.element_ty
    HALF: tl.constexpr = PERIOD // 2
    b, tile, slot = (tl.program_id(0) // tile_count).to(tl.int64), tl.program_id(0) % tile_count, tl.arange(0, SLOTS)
    row, labels, frames = targets + b * max_labels, tl.load(target_lengths + b), tl.load(lengths + b)
    bad = _is_bad(row, labels, max_labels, vocabulary, blank, wildcard)
    ring_if(bad | (frames < 0) | (frames > max_frames), alarm)
    labels, poison = tl.where(bad, 0, labels).to(tl.int32), tl.where(bad, float("nan"), 0.0).to(REAL)
    state, used, states = tile * SLOTS + slot, PERIOD * labels + HALF, PERIOD * max_labels + HALF
    width, first_entry = tile_count.to(tl.int64) * SLOTS * (PERIOD + 1), tile * SLOTS * (PERIOD + 1)
    weights += b * (2 * width + states)
    tl.store(weights + 2 * width + state, tl.where((state + HALF) // PERIOD == labels, poison, -INF), state < states)
    for side in tl.static_range(2):
        header = tiles + ((2 * b + side) * tile_count + tile) * (HEADER + SLOTS)
        tl.store(header + FIRST_ENTRY, first_entry)
        tl.store(header + STEPS, PERIOD + 1)
        tl.store(header + UNIFORM, 0)
        tl.store(header + NEXT, tl.where((tile + parts) * SLOTS < used, tile + parts, 0))
        tl.store(header + GROUP, 1)
        tl.store(header + HEADER + slot, tl.where(state < used, state, -1))
        first = state // PERIOD * PERIOD - HALF if side == ENTERING else (state + HALF) // PERIOD * PERIOD
        for step in range(PERIOD + 1):
            neighbour = tl.where(step == 0, state, first + step - 1)
            source, destination = (neighbour, state) if side == ENTERING else (state, neighbour)
            exists = (source >= 0) & (source < used) & (destination < used)
            label = _token_of(row, destination, exists, blank, wildcard, PERIOD)
            differs = _token_of(row, source, exists, blank, wildcard, PERIOD) != label
            exists &= (step == 0) | differs | ((compact != 0) & (label != blank))
            penalty = tl.where(destination % PERIOD == 1, real(missing_weight, REAL), real(wrong_weight, REAL))
            weight = tl.where((step > 0) & (label == wildcard), penalty, poison)
            entry = first_entry + step * SLOTS + slot
            fields = entries + (2 * b + side) * 3 * width + entry
            tl.store(fields, tl.where(exists, neighbour, 0))
            tl.store(fields + width, tl.where(exists, label, 0))
            tl.store(fields + 2 * width, state * (PERIOD + 1) + step)
            tl.store(weights + side * width + entry, tl.where(exists, weight, -INF))


@triton.jit
def _open_chain(
    entries: tl.tensor, weights: tl.tensor, states: tl.tensor,
    SIDE: tl.constexpr, PERIOD: tl.constexpr, SLOTS: tl.constexpr,
) -> "tuple[tuple[Operands, ...], tl.tensor, tl.tensor, tl.tensor]":  # fmt: skip
    """Each step's neighbours and weights; and each state's token, its final weight, and whether it exists."""
    WIDTH: tl.constexpr = SLOTS * (PERIOD + 1)
    b, slot = tl.program_id(0).to(tl.int64), tl.arange(0, SLOTS)
    entries, weights = entries + (2 * b + SIDE) * 3 * WIDTH + slot, weights + b * (2 * WIDTH + states) + slot
    arcs: "tuple[Operands, ...]" = ()
    for step in tl.static_range(PERIOD + 1):
        arcs = arcs + ((tl.load(entries + step * SLOTS), tl.load(weights + SIDE * WIDTH + step * SLOTS)),)
    final = tl.load(weights + 2 * WIDTH, slot < states, -INF)
    return arcs, tl.load(entries + LABEL * WIDTH), final, arcs[0][1] != -INF


@triton.jit
def _follow(arcs: "tuple[Operands, ...]", value: "Scaled") -> "Scaled":
    nothing = tl.zeros_like(value[0])
    factors: "tuple[Operands, ...]" = ((arcs[0][1], nothing, value),)
    for step in tl.static_range(1, len(arcs)):
        factors = factors + ((arcs[step][1], nothing, scaled.gather(value, arcs[step][0], 0)),)
    return add_terms((nothing, nothing + ZERO), factors)[0]


@triton.jit
def _row(rows: tl.tensor, index: tl.tensor, states: tl.tensor, SLOTS: tl.constexpr) -> tl.tensor:
    return rows + (index.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * states * 2 + 2 * tl.arange(0, SLOTS)


@triton.jit
def _load_scores(
    picks: tl.tensor, stride_t: tl.tensor, t: tl.tensor, frames: tl.tensor, STEP: tl.constexpr
) -> "Operands":
    scores: "Operands" = ()
    for i in tl.static_range(CHUNK):
        frame = t + i * STEP
        scores = scores + (tl.load(picks + frame * stride_t, (frame >= 0) & (frame < frames), 0.0),)
    return scores


@triton.jit
def _load_betas(
    betas: tl.tensor, ring: tl.tensor, states: tl.tensor, exists: tl.tensor, t: tl.tensor, end: tl.tensor
) -> "tuple[Scaled, ...]":
    """Those that follow the frames from t on."""
    rows: "tuple[Scaled, ...]" = ()
    for i in tl.static_range(CHUNK):
        row = _row(betas, (t + i + 1) % ring, states, exists.shape[0])
        rows = rows + (scaled.load(row, 1, exists & (t + i < end)),)
    return rows


@Kernel
def chain_backward_kernel(
    scores: tl.tensor, lengths: tl.tensor, entries: tl.tensor, weights: tl.tensor, betas: tl.tensor, totals: tl.tensor,
    stride_b: tl.int64, stride_t: tl.int64, max_frames: tl.int32, states: tl.int32,
    first: tl.int32, last: tl.int32, ring: tl.int32, PERIOD: tl.constexpr, SLOTS: tl.constexpr,
) -> None:  # fmt: skip
    """A program fills one utterance's rows of beta, from `last` down to `first`."""
    b = tl.program_id(0).to(tl.int64)
    arcs, token, final, exists = _open_chain(entries, weights, states, LEAVING, PERIOD, SLOTS)
    frames, picks = (
        tl.minimum(tl.maximum(tl.load(lengths + b), 0), max_frames).to(tl.int32),
        scores + b * stride_b + token,
    )
    known = tl.minimum(last + 1, frames)
    row = _row(betas, known % ring, states, SLOTS)
    beta = scaled.choose(last < frames, scaled.load(row, 1, exists & (last < frames)), settled(from_weight(final)))
    scaled.store(row, 1, beta, exists & (first <= frames) & (frames <= last))
    ahead = _load_scores(picks, stride_t, known - 1, frames, -1)
    for done in range(0, known - first, CHUNK):
        t, now = known - 1 - done, ahead
        ahead = _load_scores(picks, stride_t, t - CHUNK, frames, -1)
        for i in tl.static_range(CHUNK):
            beta = scaled.choose(t - i >= first, settled(_follow(arcs, times_score(beta, now[i]))), beta)
            scaled.store(_row(betas, (t - i) % ring, states, SLOTS), 1, beta, exists & (t - i >= first))
    is_start = (tl.arange(0, SLOTS) == 0) & (first == 0)
    store_totals(totals, lengths, b + tl.zeros([SLOTS], tl.int32), max_frames, to_log(beta), is_start)


@Kernel
def chain_forward_kernel(
    scores: tl.tensor, lengths: tl.tensor, entries: tl.tensor, weights: tl.tensor,
    alphas: tl.tensor, betas: tl.tensor, origin: tl.tensor, counts: tl.tensor,
    stride_b: tl.int64, stride_t: tl.int64, max_frames: tl.int32, states: tl.int32,
    begin: tl.int32, end: tl.int32, ring: tl.int32, vocabulary: tl.int32, PERIOD: tl.constexpr, SLOTS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one utterance's alpha through the frames from `begin` to before `end`, and counts its labels."""
    b = tl.program_id(0).to(tl.int64)
    arcs, token, _, exists = _open_chain(entries, weights, states, ENTERING, PERIOD, SLOTS)
    counts += b * (end - begin) * vocabulary
    end, picks = tl.minimum(tl.maximum(tl.load(lengths + b), 0), end).to(tl.int32), scores + b * stride_b + token
    whole, row = scaled.load(origin + b * states * 2, 1, b >= 0), _row(alphas, begin * 0, states, SLOTS)
    inverse = tl.where(whole[1] > ZERO, 1 / whole[0], 0.0)
    start = scaled.one_where(tl.arange(0, SLOTS) == 0, alphas.dtype.element_ty)
    alpha = scaled.choose(begin > 0, scaled.load(row, 1, exists & (begin > 0)), start)
    ahead = _load_scores(picks, stride_t, begin, end, 1), _load_betas(betas, ring, states, exists, begin, end)
    for done in range(0, end - begin, CHUNK):
        t, now, following = begin + done, ahead[0], ahead[1]
        ahead = (
            _load_scores(picks, stride_t, t + CHUNK, end, 1),
            _load_betas(betas, ring, states, exists, t + CHUNK, end),
        )
        for i in tl.static_range(CHUNK):
            alpha = scaled.choose(t + i < end, settled(times_score(_follow(arcs, alpha), now[i])), alpha)
            posterior = posterior_of(alpha, (following[i][0] * inverse, following[i][1] - whole[1]))
            frame = counts + (t + i - begin).to(tl.int64) * vocabulary
            count_units(frame + token, posterior, exists & (t + i < end))
    scaled.store(row, 1, alpha, exists)
