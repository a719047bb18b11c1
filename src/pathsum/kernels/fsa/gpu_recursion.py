"""The recursions over any graph on the GPU.

A program works on one tile at a time, as a SLOTS×LANES block. It has UNROLL steps' values in flight, and the entries of
the next UNROLL.
"""

import triton
import triton.language as tl

from pathsum.kernels.common.gpu import scaled
from pathsum.kernels.common.gpu.launch import Kernel
from pathsum.kernels.common.gpu.rows import INF
from pathsum.kernels.common.gpu.scaled import ZERO, Scaled
from pathsum.kernels.common.gpu.turns import COUNTER, announce, wait_for
from pathsum.kernels.fsa.gpu_dense import sum_by_product
from pathsum.kernels.fsa.gpu_sums import (
    ENTERING,
    FIRST_ENTRY,
    GROUP,
    HEADER,
    LABEL,
    LEAVING,
    NEXT,
    RADIX,
    STEPS,
    UNIFORM,
    Operands,
    add_terms,
    count,
    frames_of,
    from_weight,
    grouped,
    lane_pointers,
    leads,
    load_pairs,
    posterior_of,
    scale_of,
    settled,
    store_pairs,
    store_totals,
    to_log,
    zero,
)

PLAIN, BY_PRODUCTS, MAXIMUM, WITH_WEIGHTS = map(tl.constexpr, range(4))
"""A launch's MODE: sums over the entries; sums with `gpu_dense`; best paths; or sums and the weights' gradient."""


@triton.jit
def _sweep(
    VISIT: tl.constexpr, trellis: "Operands", operands: "Operands", schedule: "Operands", SIDE: tl.constexpr,
    LANES: tl.constexpr, SLOTS: tl.constexpr, UNROLL: tl.constexpr, SPLIT: tl.constexpr, MODE: tl.constexpr,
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
            wait_for(finished, done * parts, LANES == 1)  # A program of many lanes fills its processor.
            t = last - done if SIDE == LEAVING else first + done
            tile, more = turn % parts, turn % parts < tile_count
            while more:
                tile = VISIT(trellis, operands, team.to(tl.int64), frames, t, tile, LANES, SLOTS, UNROLL, MODE)
                more = tile > 0
            announce(finished)
            turn = tl.atomic_add(counters, 1, sem="relaxed")
    else:
        team = tl.program_id(0)
        frames = frames_of(lengths, team, batch, max_frames, LANES)
        last = tl.minimum(last, tl.max(frames))
        for done in range(last - first + 1):
            t = last - done if SIDE == LEAVING else first + done
            tile, more = done * 0, done >= 0
            while more:
                tile = VISIT(trellis, operands, team.to(tl.int64), frames, t, tile, LANES, SLOTS, UNROLL, MODE)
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
    max_frames, graphs, states, tile_count, width = trellis[8:13]
    g, slot = tl.where(graphs > 1, team, 0), tl.arange(0, SLOTS)[:, None]
    header = tiles + ((2 * g + SIDE) * tile_count + tile) * (HEADER + SLOTS)
    weights += g * (2 * width + states)
    exists = (frame >= 0) & (frame < (max_frames if frames.shape[1] > 1 else tl.max(frames)))
    arcs = (
        tl.where(exists, tl.load(header + STEPS), 0), tl.load(header + FIRST_ENTRY) + slot,
        entries + (2 * g + SIDE) * 3 * width, weights + SIDE * width, width,
        scores + team * stride_team + frame * stride_t, tl.load(header + UNIFORM),
    )  # fmt: skip
    return arcs, tl.load(header + HEADER + slot), tl.load(header + GROUP), tl.load(header + NEXT), weights + 2 * width


@triton.jit
def _row(trellis: "Operands", rows: tl.tensor, index: tl.tensor, team: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    return rows + (index.to(tl.int64) * tl.cdiv(trellis[7], LANES) + team) * trellis[10] * (2 * LANES)


@triton.jit
def _load_entries(arcs: "Operands", first: tl.tensor, UNROLL: tl.constexpr) -> "Operands":
    """The neighbour, label and weight of each of UNROLL steps from `first`. Padding reads state 0 and label 0."""
    steps, entry, entries, weights, width = arcs[:5]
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
        value, score = load_pairs(row, fields[i], LANES), tl.load(lane_pointers(scores, fields[i + 1] * LANES, LANES))
        terms = terms + ((fields[i + 2].to(row.dtype.element_ty), score.to(row.dtype.element_ty), value),)
    return terms


@triton.jit
def _sum_steps(arcs: "Operands", row: tl.tensor, total: "Scaled", steps: tl.tensor, UNROLL: tl.constexpr) -> "Scaled":
    fields = _load_entries(arcs, 0, UNROLL)
    for first in range(0, steps, UNROLL):
        factors, fields = _gather(fields, arcs[5], row, total[0].shape[1]), _load_entries(arcs, first + UNROLL, UNROLL)
        total, _terms = add_terms(total, factors)
    return total


@triton.jit
def _spread(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """A value for each group, in all its slots."""
    return tl.reshape(tl.broadcast_to(x[:, None, :], [x.shape[0], SIZE, x.shape[1]]), [x.shape[0] * SIZE, x.shape[1]])


@triton.jit
def _sum_within(total: "Scaled", SIZE: tl.constexpr) -> "Scaled":
    top = _spread(tl.max(grouped(total[1], SIZE), 1), SIZE)
    return _spread(tl.sum(grouped(total[0] * tl.exp2(total[1] - top), SIZE), 1), SIZE), top


@triton.jit
def _best_within(best: "Scaled", SIZE: tl.constexpr) -> "Scaled":
    top = _spread(tl.max(grouped(best[0], SIZE), 1), SIZE)
    return top, _spread(tl.min(grouped(tl.where(best[0] == top, best[1], INF), SIZE), 1), SIZE)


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
def _store_totals(
    trellis: "Operands", totals: tl.tensor, team: tl.tensor, is_start: tl.tensor, total: tl.tensor
) -> None:
    b = team * total.shape[1] + tl.arange(0, total.shape[1])[None, :] + tl.zeros(total.shape, tl.int32)
    store_totals(totals, trellis[1], b, trellis[8], total, is_start & (b < trellis[7]))


@triton.jit
def _beta_tile(
    trellis: "Operands", operands: "Operands", team: tl.tensor, frames: tl.tensor, t: tl.tensor, tile: tl.tensor,
    LANES: tl.constexpr, SLOTS: tl.constexpr, UNROLL: tl.constexpr, MODE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    betas, totals, ring = operands
    arcs, state, group, next_tile, finals = _open_tile(trellis, team, tile, t, frames, LEAVING, SLOTS)
    following, active = _row(trellis, betas, (t + 1) % ring, team, LANES), t < frames
    final = tl.load(finals + state, state >= 0, -INF)
    total, steps = zero(betas.dtype.element_ty, SLOTS, LANES), arcs[0]
    row = _row(trellis, betas, t % ring, team, LANES)
    if MODE == BY_PRODUCTS:  # noqa: SIM102
        if (group == RADIX) & (steps > 0):
            total, steps = sum_by_product(trellis, following, row, arcs[5], state, active, steps, LEAVING)
    total = _sum_steps(arcs, following, total, steps, UNROLL)
    total = settled(scaled.choose(active, _within_groups(_sum_within, total, group), from_weight(final)))
    store_pairs(row, state, total, leads(state, group))
    if t == 0:
        _store_totals(trellis, totals, team, leads(state, group) & (state == 0), to_log(total))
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
    store_pairs(_row(trellis, rows, t % ring, team, LANES), state, (best, entry), leads(state, group))
    if t == 0:
        _store_totals(trellis, totals, team, leads(state, group) & (state == 0), best)
    return next_tile


@triton.jit
def _add_gradients(gradients: tl.tensor, posterior: tl.tensor, scale: tl.tensor, wanted: tl.tensor) -> None:
    """One program owns these sums at each frame, and the frames come in order. A NaN lies on no path."""
    posterior = tl.where(posterior > 0, tl.minimum(posterior, 1.0), 0.0)
    tl.store(gradients, tl.load(gradients, wanted, 0.0) + tl.sum(posterior * scale, 1, keep_dims=True), wanted)


@triton.jit
def _alpha_tile(
    trellis: "Operands", operands: "Operands", team: tl.tensor, frames: tl.tensor, t: tl.tensor, tile: tl.tensor,
    LANES: tl.constexpr, SLOTS: tl.constexpr, UNROLL: tl.constexpr, MODE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A term times its state's beta is an arc's posterior. A slot adds up a run of one label, then counts it.

    The uniform steps are summed first, and need just one posterior.
    """
    alphas, betas, origin, totals, grad_output, counts, weight_grads, ring, begin, span, vocabulary = operands
    REAL: tl.constexpr = alphas.dtype.element_ty
    WEIGHT_GRADS: tl.constexpr = MODE == WITH_WEIGHTS
    arcs, state, group, next_tile, _finals = _open_tile(trellis, team, tile, t - 1, frames, ENTERING, SLOTS)
    previous, row = _row(trellis, alphas, (t + 1) & 1, team, LANES), _row(trellis, alphas, t & 1, team, LANES)
    counts += (team * span + (t - 1 - begin)) * vocabulary * LANES
    whole = load_pairs(_row(trellis, origin, t * 0, team, LANES), tl.zeros([1, 1], tl.int32), LANES)
    beta = load_pairs(_row(trellis, betas, t % ring, team, LANES), tl.maximum(state, 0), LANES)
    rest = beta[0] * tl.where((whole[1] > ZERO) & (t <= frames), 1 / whole[0], 0.0), beta[1] - whole[1]
    if WEIGHT_GRADS:
        weight_grads += team * (arcs[4] + trellis[10])
        scale = scale_of(totals, grad_output, team * LANES + tl.arange(0, LANES)[None, :], trellis[7]).to(REAL)
    total, steps = zero(REAL, SLOTS, LANES), arcs[0]
    if MODE == BY_PRODUCTS:  # noqa: SIM102
        if (group == RADIX) & (steps > 0):
            total, steps = sum_by_product(trellis, previous, row, arcs[5], state, t <= frames, steps, ENTERING)
    uniform = 0 if WEIGHT_GRADS else tl.where(arcs[6] < steps, arcs[6] // UNROLL * UNROLL, steps)
    if not WEIGHT_GRADS:
        total = _sum_steps(arcs, previous, total, uniform, UNROLL)
    run, run_label = posterior_of(total, rest), _load_entries(arcs, 0, 1)[LABEL]
    ahead = _load_entries(arcs, uniform, UNROLL)
    for first in range(uniform, steps, UNROLL):
        fields = ahead
        factors, ahead = _gather(fields, arcs[5], previous, LANES), _load_entries(arcs, first + UNROLL, UNROLL)
        total, terms = add_terms(total, factors)
        factor = rest[0] * tl.exp2(tl.minimum(total[1] + rest[1], 16.0))
        for i in tl.static_range(UNROLL):
            posterior, changes = terms[i] * factor, fields[3 * i + LABEL] != run_label
            count(counts, run_label, run, changes)
            run, run_label = tl.where(changes, 0.0, run) + posterior, fields[3 * i + LABEL]
            if WEIGHT_GRADS:
                _add_gradients(weight_grads + arcs[1] + (first + i) * SLOTS, posterior, scale, first + i < arcs[0])
    count(counts, run_label, run, state >= 0)
    total = _within_groups(_sum_within, total, group)
    total = settled((tl.where(t == 0, (state == 0).to(REAL), total[0]), tl.where(t == 0, 0.0, total[1])))
    store_pairs(row, state, total, leads(state, group))
    if WEIGHT_GRADS:
        ending = tl.where(t == frames, posterior_of(total, rest), 0.0)
        _add_gradients(weight_grads + arcs[4] + state, ending, scale, leads(state, group))
    return next_tile


@Kernel
def backward_kernel(
    scores: tl.tensor, lengths: tl.tensor, tiles: tl.tensor, entries: tl.tensor, weights: tl.tensor,
    matrices: tl.tensor, labels: tl.tensor, counters: tl.tensor, rows: tl.tensor, totals: tl.tensor,
    stride_team: tl.int64, stride_t: tl.int64, batch: tl.int32, max_frames: tl.int32, graphs: tl.int32,
    states: tl.int32, tile_count: tl.int32, width: tl.int64, parts: tl.int32, first: tl.int32, last: tl.int32,
    ring: tl.int32,
    LANES: tl.constexpr, SLOTS: tl.constexpr, UNROLL: tl.constexpr, SPLIT: tl.constexpr, MODE: tl.constexpr,
) -> None:  # fmt: skip
    """The rows `last` down to `first`: of beta, or of the best scores. `_sweep` says what a program owns."""
    trellis = (
        scores, lengths, tiles, entries, weights, stride_team, stride_t, batch, max_frames, graphs, states, tile_count,
        width, matrices, labels,
    )  # fmt: skip
    operands, schedule = (rows, totals, ring), (counters, first, last, parts)
    if MODE == MAXIMUM:
        _sweep(_viterbi_tile, trellis, operands, schedule, LEAVING, LANES, SLOTS, UNROLL, SPLIT, MODE)
    else:
        _sweep(_beta_tile, trellis, operands, schedule, LEAVING, LANES, SLOTS, UNROLL, SPLIT, MODE)


@Kernel
def forward_kernel(
    scores: tl.tensor, lengths: tl.tensor, tiles: tl.tensor, entries: tl.tensor, weights: tl.tensor,
    matrices: tl.tensor, labels: tl.tensor, counters: tl.tensor, alphas: tl.tensor, betas: tl.tensor,
    origin: tl.tensor, totals: tl.tensor, grad_output: tl.tensor, weight_grads: tl.tensor, counts: tl.tensor,
    stride_team: tl.int64, stride_t: tl.int64, batch: tl.int32, max_frames: tl.int32, graphs: tl.int32,
    states: tl.int32, tile_count: tl.int32, width: tl.int64, parts: tl.int32, begin: tl.int32, end: tl.int32,
    ring: tl.int32, vocabulary: tl.int32,
    LANES: tl.constexpr, SLOTS: tl.constexpr, UNROLL: tl.constexpr, SPLIT: tl.constexpr, MODE: tl.constexpr,
) -> None:  # fmt: skip
    """Alpha through the frames from `begin` to before `end`, and their posteriors. `counts` starts as zeros."""
    trellis = (
        scores, lengths, tiles, entries, weights, stride_team, stride_t, batch, max_frames, graphs, states, tile_count,
        width, matrices, labels,
    )  # fmt: skip
    operands = alphas, betas, origin, totals, grad_output, counts, weight_grads, ring, begin, end - begin, vocabulary
    schedule = counters, tl.where(begin > 0, begin + 1, 0), end, parts
    _sweep(_alpha_tile, trellis, operands, schedule, ENTERING, LANES, SLOTS, UNROLL, SPLIT, MODE)
