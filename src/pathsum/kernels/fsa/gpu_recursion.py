"""The recursions over a graph on the GPU.

A program works on one tile at a time, as a SLOTS×LANES block. It has UNROLL steps' values in flight, and the entries of
the next UNROLL. With many lanes, a thread owns VECTOR of them, which share an arc's loads and addresses. In a row, each
state has its lanes' mantissas and then their exponents.
"""

import triton
import triton.language as tl

from pathsum.kernels.common.gpu import scaled
from pathsum.kernels.common.gpu.launch import Kernel
from pathsum.kernels.common.gpu.rows import INF, LN_2, LOG2_E
from pathsum.kernels.common.gpu.scaled import ZERO, Scaled
from pathsum.kernels.fsa import layout

LEAVING, ENTERING = tl.constexpr(layout.LEAVING), tl.constexpr(layout.ENTERING)
FIRST_ENTRY, STEPS, GROUP = tl.constexpr(layout.FIRST_ENTRY), tl.constexpr(layout.STEPS), tl.constexpr(layout.GROUP)
NEXT, HEADER, LABEL = tl.constexpr(layout.NEXT), tl.constexpr(layout.HEADER), tl.constexpr(layout.LABEL)
MAX_EXPONENT = tl.constexpr(layout.MAX_EXPONENT)
VECTOR = tl.constexpr(4)
RADIX = tl.constexpr(8)
"""A group has a power of this many slots, or all of a tile's."""
UNIT = tl.constexpr(2.0**56)
"""An occupancy of 1, in the fixed point of the counts. Integers add up to the same bits in any order."""
COUNTER = tl.constexpr(32)
"""The words between two counters, which keeps each in a cache line of its own."""

Operands = tuple[tl.tensor, ...]


@triton.jit
def frames_of(
    lengths: tl.tensor, team: tl.tensor, batch: tl.tensor, max_frames: tl.tensor, LANES: tl.constexpr
) -> tl.tensor:
    """1×LANES, and safe to index with."""
    b = team * LANES + tl.arange(0, LANES)[None, :]
    return tl.minimum(tl.maximum(tl.load(lengths + b, b < batch, 0), 0), max_frames).to(tl.int32)


@triton.jit
def scale_of(totals: tl.tensor, grad_output: tl.tensor, b: tl.tensor, batch: tl.tensor) -> tl.tensor:
    """The factor of an utterance's gradient: 0 if it has no path, and NaN if its total is."""
    total = tl.load(totals + b, b < batch, -INF)
    return tl.where(total == -INF, 0.0, tl.where(total == total, tl.load(grad_output + b, b < batch, 0.0), total))


@triton.jit
def _wait_for(counter: tl.tensor, count: tl.tensor) -> None:
    """An acquire empties the processor's cache, so only the last look is one. Triton would drop it outside a loop."""
    while tl.atomic_add(counter, 0, sem="relaxed") < count:
        pass
    while tl.atomic_add(counter, 0, sem="acquire") < count:
        pass
    tl.debug_barrier()


@triton.jit
def _sweep(
    VISIT: tl.constexpr, trellis: "Operands", operands: "Operands", schedule: "Operands", SIDE: tl.constexpr,
    LANES: tl.constexpr, SLOTS: tl.constexpr, UNROLL: tl.constexpr, SPLIT: tl.constexpr, OPTION: tl.constexpr,
) -> None:  # fmt: skip
    """Visit every tile of the rows `first` to `last`: down for beta, and up for alpha. VISIT returns the next tile.

    Without SPLIT a program owns a team. With it, programs take turns from a counter. A turn is one part of one team's
    row, and waits for that team's row before, whose turns were all taken earlier. Other teams fill the wait.
    """
    lengths, batch, max_frames, tile_count = trellis[1], trellis[7], trellis[8], trellis[11]
    counters, first, last, parts = schedule
    if SPLIT:
        teams = tl.cdiv(batch, LANES)
        turn = tl.atomic_add(counters, 1, sem="relaxed")
        while turn < (last - first + 1) * teams * parts:
            done, team = turn // (teams * parts), turn // parts % teams
            frames, finished = frames_of(lengths, team, batch, max_frames, LANES), counters + (team + 1) * COUNTER
            _wait_for(finished, done * parts)
            t = last - done if SIDE == LEAVING else first + done
            tile, more = turn % parts, turn % parts < tile_count
            while more:
                tile = VISIT(trellis, operands, team.to(tl.int64), frames, t, tile, LANES, SLOTS, UNROLL, OPTION)
                more = tile > 0
            tl.debug_barrier()
            tl.atomic_add(finished, 1, sem="release")
            turn = tl.atomic_add(counters, 1, sem="relaxed")
    else:
        team = tl.program_id(0)
        frames = frames_of(lengths, team, batch, max_frames, LANES)
        last = tl.minimum(last, tl.max(frames))
        for done in range(last - first + 1):
            t = last - done if SIDE == LEAVING else first + done
            tile, more = done * 0, done >= 0
            while more:
                tile = VISIT(trellis, operands, team.to(tl.int64), frames, t, tile, LANES, SLOTS, UNROLL, OPTION)
                more = tile > 0
            tl.debug_barrier()


@triton.jit
def _open_tile(
    trellis: "Operands", team: tl.tensor, tile: tl.tensor, frame: tl.tensor, frames: tl.tensor,
    SIDE: tl.constexpr, SLOTS: tl.constexpr,
) -> "tuple[Operands, tl.tensor, tl.tensor, tl.tensor, tl.tensor]":  # fmt: skip
    """The tile's arcs, each slot's state (SLOTS×1), the size of the groups, the next tile, and the final weights.

    It has no steps if the frame does not exist. With many lanes, those past their own end compute what nobody reads.
    """
    scores, _, tiles, entries, weights, stride_team, stride_t = trellis[:7]
    max_frames, graphs, states, tile_count, width = trellis[8:]
    g, slot = tl.where(graphs > 1, team, 0), tl.arange(0, SLOTS)[:, None]
    header = tiles + ((2 * g + SIDE) * tile_count + tile) * (HEADER + SLOTS)
    weights += g * (2 * width + states)
    exists = (frame >= 0) & (frame < (max_frames if frames.shape[1] > 1 else tl.max(frames)))
    arcs = (
        tl.where(exists, tl.load(header + STEPS), 0), tl.load(header + FIRST_ENTRY) + slot,
        entries + (2 * g + SIDE) * 3 * width, weights + SIDE * width, width,
        scores + team * stride_team + frame * stride_t,
    )  # fmt: skip
    return arcs, tl.load(header + HEADER + slot), tl.load(header + GROUP), tl.load(header + NEXT), weights + 2 * width


@triton.jit
def _row(trellis: "Operands", rows: tl.tensor, index: tl.tensor, team: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    return rows + (index.to(tl.int64) * tl.cdiv(trellis[7], LANES) + team) * trellis[10] * (2 * LANES)


@triton.jit
def _lanes(start: tl.tensor, offset: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Pointers to LANES elements from each offset. Many lanes are aligned for whole vectors."""
    pointers = (start + tl.arange(0, LANES)[None, :]) + offset
    return pointers if LANES == 1 else tl.multiple_of(pointers, [16, 16])


@triton.jit
def _load_pairs(row: tl.tensor, state: tl.tensor, LANES: tl.constexpr) -> "Scaled":
    pointers = _lanes(row, state * (2 * LANES), LANES)
    return tl.load(pointers), tl.load(pointers + LANES)


@triton.jit
def _store_pairs(row: tl.tensor, state: tl.tensor, pair: "Scaled", mask: tl.tensor) -> None:
    LANES: tl.constexpr = pair[0].shape[1]
    scaled.store(_lanes(row, state * (2 * LANES), LANES), LANES, pair, mask)


@triton.jit
def _leads(state: tl.tensor, group: tl.tensor) -> tl.tensor:
    """The first slot of each state."""
    return (state >= 0) & (tl.arange(0, state.shape[0])[:, None] & (group - 1) == 0)


@triton.jit
def _load_entries(arcs: "Operands", first: tl.tensor, UNROLL: tl.constexpr) -> "Operands":
    """The neighbour, label and weight of each of UNROLL steps from `first`. Padding reads state 0 and label 0."""
    steps, entry, entries, weights, width, _ = arcs
    SLOTS: tl.constexpr = entry.shape[0]
    at = entry + first * SLOTS
    neighbours, labels, weights = entries + at, entries + LABEL * width + at, weights + at
    fields: "Operands" = ()
    for i in tl.static_range(UNROLL):
        exists = first + i < steps
        fields = fields + (
            tl.load(neighbours + i * SLOTS, exists, 0), tl.load(labels + i * SLOTS, exists, 0),
            tl.load(weights + i * SLOTS, exists, -INF),
        )  # fmt: skip
    return fields


@triton.jit
def _gather(fields: "Operands", scores: tl.tensor, row: tl.tensor, LANES: tl.constexpr) -> "tuple[Operands, ...]":
    """For each step of `_load_entries`: the weights, the scores and the neighbours' values."""
    terms: "tuple[Operands, ...]" = ()
    for i in tl.static_range(0, len(fields), 3):
        value, score = _load_pairs(row, fields[i], LANES), tl.load(_lanes(scores, fields[i + 1] * LANES, LANES))
        terms = terms + ((fields[i + 2].to(row.dtype.element_ty), score.to(row.dtype.element_ty), value),)
    return terms


@triton.jit
def _in_base_2(weight: tl.tensor) -> tl.tensor:
    """The zero takes the fused multiply-add. Otherwise a later difference would, and hold a huge product's rounding."""
    return weight * LOG2_E + 0.0


@triton.jit
def _add_terms(total: "Scaled", factors: "tuple[Operands, ...]") -> "tuple[Scaled, Operands]":
    """Add each value × exp(weight + score). Also return the terms, as mantissas for the new total's exponent.

    All share the largest exponent, so a term costs one `exp2`. Zero times NaN is zero: a NaN off every path reaches no
    result.
    """
    top = total[1]
    parts: "Operands" = ()
    for i in tl.static_range(len(factors)):
        weight, score, value = factors[i]
        power = _in_base_2(weight + score)
        whole = tl.floor(tl.minimum(power, tl.where(weight == -INF, weight, MAX_EXPONENT)))
        exponent = value[1] + whole
        top, parts = tl.maximum(top, exponent), parts + ((value[0], power - whole, exponent),)
    mantissa = total[0] * tl.exp2(total[1] - top)
    terms: "Operands" = ()
    for i in tl.static_range(len(parts)):
        multiple, fraction, exponent = parts[i]
        term = tl.where(exponent > ZERO / 2, multiple * tl.exp2((exponent - top) + fraction), 0.0)
        mantissa, terms = mantissa + term, terms + (term,)
    return (mantissa, top), terms


@triton.jit
def _grouped(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.reshape(x, [x.shape[0] // SIZE, SIZE, x.shape[1]])


@triton.jit
def _spread(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """A value for each group, in all its slots."""
    return tl.reshape(tl.broadcast_to(x[:, None, :], [x.shape[0], SIZE, x.shape[1]]), [x.shape[0] * SIZE, x.shape[1]])


@triton.jit
def _sum_within(total: "Scaled", SIZE: tl.constexpr) -> "Scaled":
    top = _spread(tl.max(_grouped(total[1], SIZE), 1), SIZE)
    return _spread(tl.sum(_grouped(total[0] * tl.exp2(total[1] - top), SIZE), 1), SIZE), top


@triton.jit
def _best_within(best: "Scaled", SIZE: tl.constexpr) -> "Scaled":
    top = _spread(tl.max(_grouped(best[0], SIZE), 1), SIZE)
    return top, _spread(tl.min(_grouped(tl.where(best[0] == top, best[1], INF), SIZE), 1), SIZE)


@triton.jit
def _within_groups(COMBINE: tl.constexpr, pair: "Scaled", group: tl.tensor) -> "Scaled":
    SLOTS: tl.constexpr = pair[0].shape[0]
    if group > 1:
        if group == SLOTS:
            pair = COMBINE(pair, SLOTS)
        for i in tl.static_range(1, 3):
            if RADIX**i < SLOTS:  # noqa: SIM102
                if group == RADIX**i:
                    pair = COMBINE(pair, RADIX**i)
    return pair


@triton.jit
def _zero(REAL: tl.constexpr, SLOTS: tl.constexpr, LANES: tl.constexpr) -> "Scaled":
    return tl.zeros([SLOTS, LANES], REAL), tl.full([SLOTS, LANES], ZERO, REAL)


@triton.jit
def _settled(total: "Scaled") -> "Scaled":
    mantissa, exponent = scaled.normalised(total)
    return mantissa, tl.where(total[0] == 0, ZERO, exponent)


@triton.jit
def _store_totals(
    trellis: "Operands", totals: tl.tensor, team: tl.tensor, is_start: tl.tensor, total: tl.tensor
) -> None:
    b = team * total.shape[1] + tl.arange(0, total.shape[1])[None, :] + tl.zeros(total.shape, tl.int32)
    wanted = is_start & (b < trellis[7])
    length = tl.load(trellis[1] + b, wanted, 0)
    tl.store(totals + b, tl.where((length >= 0) & (length <= trellis[8]) & (total < INF), total, float("nan")), wanted)


@triton.jit
def _beta_tile(
    trellis: "Operands", operands: "Operands", team: tl.tensor, frames: tl.tensor, t: tl.tensor, tile: tl.tensor,
    LANES: tl.constexpr, SLOTS: tl.constexpr, UNROLL: tl.constexpr, _: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    betas, totals, ring = operands
    arcs, state, group, next_tile, finals = _open_tile(trellis, team, tile, t, frames, LEAVING, SLOTS)
    following, active = _row(trellis, betas, (t + 1) % ring, team, LANES), t < frames
    final = tl.load(finals + state, state >= 0, -INF)
    total, fields = _zero(betas.dtype.element_ty, SLOTS, LANES), _load_entries(arcs, 0, UNROLL)
    for first in range(0, arcs[0], UNROLL):
        factors, fields = _gather(fields, arcs[5], following, LANES), _load_entries(arcs, first + UNROLL, UNROLL)
        total, _terms = _add_terms(total, factors)
    total = _within_groups(_sum_within, total, group)
    power = _in_base_2(final)
    whole = tl.floor(tl.minimum(power, MAX_EXPONENT))
    total = _settled(scaled.choose(active, total, (tl.where(whole > ZERO / 2, tl.exp2(power - whole), 0.0), whole)))
    _store_pairs(_row(trellis, betas, t % ring, team, LANES), state, total, _leads(state, group))
    if t == 0:
        value = (total[1].to(tl.float64) + tl.log2(tl.abs(total[0])).to(tl.float64)) * LN_2
        _store_totals(trellis, totals, team, _leads(state, group) & (state == 0), value)
    return next_tile


@triton.jit
def _viterbi_tile(
    trellis: "Operands", operands: "Operands", team: tl.tensor, frames: tl.tensor, t: tl.tensor, tile: tl.tensor,
    LANES: tl.constexpr, SLOTS: tl.constexpr, UNROLL: tl.constexpr, _: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """NaN counts as +inf, and a tie goes to the first entry."""
    rows, totals, ring = operands
    arcs, state, group, next_tile, finals = _open_tile(trellis, team, tile, t, frames, LEAVING, SLOTS)
    following, active = _row(trellis, rows, (t + 1) % ring, team, LANES), t < frames
    best, choice = tl.full([SLOTS, LANES], -INF, tl.float64), tl.zeros([SLOTS, LANES], tl.int32)
    fields = _load_entries(arcs, 0, UNROLL)
    for first in range(0, arcs[0], UNROLL):
        factors, fields = _gather(fields, arcs[5], following, LANES), _load_entries(arcs, first + UNROLL, UNROLL)
        for i in tl.static_range(UNROLL):
            weight, score, rest = factors[i]
            candidate = (score + weight) + rest[0]
            candidate = tl.where(candidate < INF, candidate, INF)
            wins = (weight != -INF) & (score != -INF) & (rest[0] != -INF) & (candidate > best)
            best, choice = tl.where(wins, candidate, best), tl.where(wins, arcs[1] + (first + i) * SLOTS, choice)
    best, entry = _within_groups(_best_within, (best, choice.to(tl.float64)), group)
    final = tl.load(finals + state, state >= 0, -INF).to(tl.float64)
    best = tl.where(active, best, tl.where(final < INF, final, INF))
    _store_pairs(_row(trellis, rows, t % ring, team, LANES), state, (best, entry), _leads(state, group))
    if t == 0:
        _store_totals(trellis, totals, team, _leads(state, group) & (state == 0), best)
    return next_tile


@triton.jit
def count_place(lane: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """A lane's place among a label's counts. Each atomic of neighbouring threads then goes to neighbouring words."""
    return lane if LANES == 1 else lane % VECTOR * (LANES // VECTOR) + lane // VECTOR


@triton.jit
def _count(counts: tl.tensor, label: tl.tensor, occupancy: tl.tensor, wanted: tl.tensor) -> None:
    """Add occupancies to their labels' counts. A NaN lies on no path, and adds nothing."""
    LANES: tl.constexpr = occupancy.shape[1]
    if LANES == 1:
        parts: "Operands" = (occupancy,)
    else:
        even, odd = tl.split(tl.reshape(occupancy, [occupancy.shape[0], LANES // VECTOR, 2, 2]))
        even, odd = tl.split(even), tl.split(odd)
        parts = (even[0], odd[0], even[1], odd[1])
    pointers = (counts + tl.arange(0, LANES // len(parts))[None, :]) + label * LANES
    for i in tl.static_range(len(parts)):
        units = (tl.minimum(parts[i], 2.0) * UNIT).to(tl.int64)
        tl.atomic_add(pointers + i * (LANES // VECTOR), units, wanted & (parts[i] >= 1 / UNIT), sem="relaxed")


@triton.jit
def _add_gradients(gradients: tl.tensor, posterior: tl.tensor, scale: tl.tensor, wanted: tl.tensor) -> None:
    """One program owns these sums at each frame, and the frames come in order. A NaN lies on no path."""
    posterior = tl.where(posterior > 0, tl.minimum(posterior, 1.0), 0.0)
    tl.store(gradients, tl.load(gradients, wanted, 0.0) + tl.sum(posterior * scale, 1, keep_dims=True), wanted)


@triton.jit
def _alpha_tile(
    trellis: "Operands", operands: "Operands", team: tl.tensor, frames: tl.tensor, t: tl.tensor, tile: tl.tensor,
    LANES: tl.constexpr, SLOTS: tl.constexpr, UNROLL: tl.constexpr, WEIGHT_GRADS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A term times its state's beta is an arc's posterior. A slot adds up a run of one label, then counts it."""
    alphas, betas, origin, totals, grad_output, counts, weight_grads, ring, begin, span, vocabulary = operands
    REAL: tl.constexpr = alphas.dtype.element_ty
    arcs, state, group, next_tile, _finals = _open_tile(trellis, team, tile, t - 1, frames, ENTERING, SLOTS)
    previous = _row(trellis, alphas, (t + 1) & 1, team, LANES)
    counts += (team * span + (t - 1 - begin)) * vocabulary * LANES
    whole = _load_pairs(_row(trellis, origin, t * 0, team, LANES), tl.zeros([1, 1], tl.int32), LANES)
    beta = _load_pairs(_row(trellis, betas, t % ring, team, LANES), tl.maximum(state, 0), LANES)
    rest = beta[0] * tl.where((whole[1] > ZERO) & (t <= frames), 1 / whole[0], 0.0), beta[1] - whole[1]
    if WEIGHT_GRADS:
        weight_grads += team * (arcs[4] + trellis[10])
        scale = scale_of(totals, grad_output, team * LANES + tl.arange(0, LANES)[None, :], trellis[7]).to(REAL)
    total, run, run_label = _zero(REAL, SLOTS, LANES), tl.zeros([SLOTS, LANES], REAL), tl.zeros([SLOTS, 1], tl.int32)
    ahead = _load_entries(arcs, 0, UNROLL)
    for first in range(0, arcs[0], UNROLL):
        fields = ahead
        factors, ahead = _gather(fields, arcs[5], previous, LANES), _load_entries(arcs, first + UNROLL, UNROLL)
        total, terms = _add_terms(total, factors)
        factor = rest[0] * tl.exp2(tl.minimum(total[1] + rest[1], 16.0))
        for i in tl.static_range(UNROLL):
            posterior, changes = terms[i] * factor, fields[3 * i + LABEL] != run_label
            _count(counts, run_label, run, changes)
            run, run_label = tl.where(changes, 0.0, run) + posterior, fields[3 * i + LABEL]
            if WEIGHT_GRADS:
                _add_gradients(weight_grads + arcs[1] + (first + i) * SLOTS, posterior, scale, first + i < arcs[0])
    _count(counts, run_label, run, state >= 0)
    total = _within_groups(_sum_within, total, group)
    total = _settled((tl.where(t == 0, (state == 0).to(REAL), total[0]), tl.where(t == 0, 0.0, total[1])))
    _store_pairs(_row(trellis, alphas, t & 1, team, LANES), state, total, _leads(state, group))
    if WEIGHT_GRADS:
        ending = total[0] * rest[0] * tl.exp2(tl.minimum(total[1] + rest[1], 16.0))
        _add_gradients(weight_grads + arcs[4] + state, tl.where(t == frames, ending, 0.0), scale, _leads(state, group))
    return next_tile


@Kernel
def backward_kernel(
    scores: tl.tensor, lengths: tl.tensor, tiles: tl.tensor, entries: tl.tensor, weights: tl.tensor,
    counters: tl.tensor, rows: tl.tensor, totals: tl.tensor,
    stride_team: tl.int64, stride_t: tl.int64, batch: tl.int32, max_frames: tl.int32, graphs: tl.int32,
    states: tl.int32, tile_count: tl.int32, width: tl.int64, parts: tl.int32, first: tl.int32, last: tl.int32,
    ring: tl.int32,
    LANES: tl.constexpr, SLOTS: tl.constexpr, UNROLL: tl.constexpr, SPLIT: tl.constexpr, MAXIMUM: tl.constexpr,
) -> None:  # fmt: skip
    """The rows `last` down to `first`: of beta, or of the best scores. `_sweep` says what a program owns."""
    trellis = (
        scores, lengths, tiles, entries, weights, stride_team, stride_t, batch, max_frames, graphs, states, tile_count,
        width,
    )  # fmt: skip
    operands, schedule = (rows, totals, ring), (counters, first, last, parts)
    if MAXIMUM:
        _sweep(_viterbi_tile, trellis, operands, schedule, LEAVING, LANES, SLOTS, UNROLL, SPLIT, False)
    else:
        _sweep(_beta_tile, trellis, operands, schedule, LEAVING, LANES, SLOTS, UNROLL, SPLIT, False)


@Kernel
def forward_kernel(
    scores: tl.tensor, lengths: tl.tensor, tiles: tl.tensor, entries: tl.tensor, weights: tl.tensor,
    counters: tl.tensor, alphas: tl.tensor, betas: tl.tensor, origin: tl.tensor, totals: tl.tensor,
    grad_output: tl.tensor, weight_grads: tl.tensor, counts: tl.tensor,
    stride_team: tl.int64, stride_t: tl.int64, batch: tl.int32, max_frames: tl.int32, graphs: tl.int32,
    states: tl.int32, tile_count: tl.int32, width: tl.int64, parts: tl.int32, begin: tl.int32, end: tl.int32,
    ring: tl.int32, vocabulary: tl.int32,
    LANES: tl.constexpr, SLOTS: tl.constexpr, UNROLL: tl.constexpr, SPLIT: tl.constexpr, WEIGHT_GRADS: tl.constexpr,
) -> None:  # fmt: skip
    """Alpha through the frames from `begin` to before `end`, and their posteriors. `counts` starts as zeros."""
    trellis = (
        scores, lengths, tiles, entries, weights, stride_team, stride_t, batch, max_frames, graphs, states, tile_count,
        width,
    )  # fmt: skip
    operands = alphas, betas, origin, totals, grad_output, counts, weight_grads, ring, begin, end - begin, vocabulary
    schedule = counters, tl.where(begin > 0, begin + 1, 0), end, parts
    _sweep(_alpha_tile, trellis, operands, schedule, ENTERING, LANES, SLOTS, UNROLL, SPLIT, WEIGHT_GRADS)
