"""The recursions over a graph on the CPU.

A vector holds one arc of sixteen utterances that share a graph, and then nothing is gathered; or else one step of a
tile's sixteen slots. A row holds all its mantissas, and then its exponents. A thread takes a team through its frames.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pathsum.kernels.common.cpu import scaled
from pathsum.kernels.common.cpu.launch import Array, array, flat, int64_array, kernel, parallel_for, step
from pathsum.kernels.common.cpu.memory import gather, load, store
from pathsum.kernels.common.cpu.powers import exp2_fraction, exp2_int, nearest
from pathsum.kernels.common.cpu.rows import INF, LN_2, LOG2_E, NAN
from pathsum.kernels.common.cpu.scaled import ZERO, Scaled
from pathsum.kernels.common.cpu.simd import WIDTH, Lanes, maximum, minimum, reduce_max, reduce_sum, splat, where
from pathsum.kernels.common.layout import working_dtype
from pathsum.kernels.fsa import tiles as host
from pathsum.kernels.fsa.layout import (
    ARC,
    ENTERING,
    FIRST_ENTRY,
    GROUP,
    HEADER,
    LABEL,
    LEAVING,
    MAX_EXPONENT,
    NEIGHBOUR,
    NEXT,
    STEPS,
    UNIFORM,
    Chain,
    Posteriors,
    Tables,
    Tiling,
    Trellis,
)

MIN_SHARING = 6
"""Fewer utterances than this walk a shared graph one by one."""

Graph = tuple[Array, Array, Array, Array, Array]
"""One side of one graph: its tiles, its entries' neighbours, labels and weights, and its final weights."""


@kernel
def _graph_of(tables: tuple[Array, Array, Array], team: int, side: int) -> Graph:
    """Not a step, because views that it returns must count their references."""
    tiles, entries, weights = tables
    g, count = team % len(tiles), entries.shape[3]
    own = weights[g]
    return tiles[g, side], entries[g, side, NEIGHBOUR], entries[g, side, LABEL], own[side * count :], own[2 * count :]


@step
def _frames_of(lengths: Array, b: int, max_frames: int) -> int:
    return min(max(lengths[b], 0), max_frames) if b < len(lengths) else 0


@step
def _times(value: Scaled, weight: Lanes) -> Scaled:
    """value × exp(weight). Zero times NaN is zero, so a NaN off every path reaches no result."""
    power = weight * LOG2_E
    whole = nearest(minimum(power, MAX_EXPONENT))
    exponent = value[1] + whole
    return scaled.choose(exponent > ZERO / 2, (value[0] * exp2_fraction(power - whole), exponent), scaled.zero(weight))


@step
def _term(graph: Graph, entry: int, scores: Array, frame: int, row: Array, lanes: int) -> Scaled:
    """A vector of arcs: the neighbour's value times the weight and the score."""
    _, neighbours, labels, weights, _ = graph
    if lanes == 1:
        weight, score = load(weights, entry), gather(scores, frame, labels, entry)
        value = gather(row, 0, neighbours, entry), gather(row, len(row) // 2, neighbours, entry)
    else:
        weight, score = splat(weights[entry], weights), load(scores, frame + labels[entry] * WIDTH)
        value = load(row, neighbours[entry] * WIDTH), load(row, len(row) // 2 + neighbours[entry] * WIDTH)
    return _times(value, where(weight == -INF, -INF, score + weight))


@step
def _sum_of_group(total: Scaled, group: int) -> Scaled:
    """Normalised. A group is one slot or all."""
    if group > 1:
        top = splat(reduce_max(total[1]), total[1])
        total = splat(reduce_sum(total[0] * exp2_int(maximum(total[1] - top, -100.0))), top), top
    return scaled.multiply(total, (splat(1.0, total[0]), splat(0.0, total[0])))


@step
def _load_states(row: Array, tile: Array, lanes: int, spare: Array) -> Scaled:
    if lanes > 1:
        at = max(tile[HEADER], 0) * WIDTH
        return load(row, at), load(row, len(row) // 2 + at)
    for slot in range(WIDTH):
        state = max(tile[HEADER + slot], 0)
        spare[slot], spare[WIDTH + slot] = row[state], row[len(row) // 2 + state]
    return scaled.load(spare, 0)


@step
def _store_states(row: Array, tile: Array, lanes: int, spare: Array, value: Scaled) -> None:
    if lanes > 1:
        store(row, tile[HEADER] * WIDTH, value[0])
        store(row, len(row) // 2 + tile[HEADER] * WIDTH, value[1])
        return
    scaled.store(spare, 0, value)
    for slot in range(WIDTH):
        state = tile[HEADER + slot]
        if state >= 0:
            row[state], row[len(row) // 2 + state] = spare[slot], spare[WIDTH + slot]


@step
def _final_weights(finals: Array, tile: Array, lanes: int, spare: Array) -> Scaled:
    for slot in range(WIDTH):
        spare[slot] = finals[max(tile[HEADER + (slot if lanes == 1 else 0)], 0)]
    return _times((splat(1.0, spare), splat(0.0, spare)), load(spare, 0))


@step
def _team_frames(lengths: Array, team: int, lanes: int, max_frames: int, spare: Array) -> tuple[Lanes, int, int]:
    """Each lane's frames, and the fewest and most of them."""
    fewest, most = max_frames, 0
    for lane in range(WIDTH):
        frames = _frames_of(lengths, team * lanes + lane % lanes, max_frames)
        spare[lane], fewest, most = frames, min(fewest, frames), max(most, frames)
    return load(spare, 0), fewest, most


@kernel
def beta_kernel(
    begin: int, end: int, scores: Array, sizes: tuple[int, int, int, int], lengths: Array,
    tables: tuple[Array, Array, Array], betas: Array, totals: Array, first: int, last: int,
) -> None:  # fmt: skip
    stride_team, stride_t, max_frames, lanes = sizes
    spare = np.empty(2 * WIDTH, betas.dtype)
    for team in range(begin, end):
        graph = _graph_of(tables, team, LEAVING)
        frames, fewest, most = _team_frames(lengths, team, lanes, max_frames, spare)
        for t in range(min(last, most), first - 1, -1):
            row, following = betas[t % len(betas), team], betas[(t + 1) % len(betas), team]
            _beta_row(graph, scores, team * stride_team + t * stride_t, following, row, lanes, spare,
                      frames > t, t < fewest, t < most)  # fmt: skip
        for b in range(team * lanes, min((team + 1) * lanes, len(lengths)) if first == 0 else 0):
            mantissa, exponent = betas[0, team, b % lanes], betas[0, team, betas.shape[2] // 2 + b % lanes]
            total = -INF if exponent <= ZERO else exponent * LN_2 + math.log(mantissa + 0.0)
            totals[b] = total if 0 <= lengths[b] <= max_frames else NAN


@step
def _beta_row(
    graph: Graph, scores: Array, frame: int, following: Array, row: Array, lanes: int, spare: Array,
    has_frame: Lanes, all_have: bool, any_has: bool,
) -> None:  # fmt: skip
    """An utterance that has no such frame gets the final weights."""
    for i in range(len(graph[0])):
        tile, total = graph[0][i], scaled.zero(spare)
        if tile[HEADER] < 0:
            break
        for k in range(tile[STEPS] if any_has else 0):
            entry = tile[FIRST_ENTRY] + k * (len(tile) - HEADER)
            total = scaled.add(total, _term(graph, entry, scores, frame, following, lanes))
        total = _sum_of_group(total, tile[GROUP])
        if not all_have:
            total = scaled.choose(has_frame, total, _final_weights(graph[4], tile, lanes, spare))
        _store_states(row, tile, lanes, spare, total)


@step
def _posterior(alpha: Scaled, beta: Scaled, inverse_total: Scaled, wanted: Lanes) -> Lanes:
    return where(wanted & (alpha[1] > ZERO) & (beta[1] > ZERO), scaled.share(alpha, beta, inverse_total), 0.0)


@step
def _add_by_label(counts: Array, labels: Array, entry: int, lanes: int, spare: Array, posterior: Lanes) -> None:
    if lanes > 1:
        store(counts, labels[entry] * WIDTH, load(counts, labels[entry] * WIDTH) + posterior)
        return
    store(spare, 0, posterior)
    for slot in range(WIDTH):
        counts[labels[entry + slot]] += spare[slot]


@step
def _add_by_arc(gradients: Array, entry: int, lanes: int, spare: Array, values: Lanes) -> None:
    if lanes > 1:
        gradients[entry] += reduce_sum(values)
        return
    store(spare, 0, values)
    for slot in range(WIDTH):
        gradients[entry + slot] += spare[slot]


@step
def _add_by_state(gradients: Array, tile: Array, lanes: int, spare: Array, values: Lanes) -> None:
    store(spare, 0, values)
    for lane in range(0, WIDTH, tile[GROUP]):
        state = tile[HEADER + (lane if lanes == 1 else 0)]
        if state >= 0:
            gradients[state] += spare[lane]


@step
def _start(tile: Array, lanes: int, spare: Array) -> Scaled:
    for slot in range(WIDTH):
        spare[slot] = 0.0 if tile[HEADER + (slot if lanes == 1 else 0)] == 0 else ZERO
    return splat(1.0, spare), load(spare, 0)


@step
def _alpha_row(
    graph: Graph, scores: Array, frame: int, rows: tuple[Array, Array, Array], lanes: int, spare: Array,
    counts: Array, gradients: Array, inverse_total: Scaled, scale: Lanes, frames: Lanes, t: int,
) -> None:  # fmt: skip
    """Each arc's term, times its state's beta, goes to its label's count and to its own gradient."""
    previous, row, after = rows
    wanted = (frames >= t) & (inverse_total[1] < -ZERO)
    for i in range(len(graph[0])):
        tile = graph[0][i]
        if tile[HEADER] < 0:
            break
        beta, total = _load_states(after, tile, lanes, spare), scaled.zero(spare)
        for k in range(tile[STEPS] if t > 0 else 0):
            entry = tile[FIRST_ENTRY] + k * (len(tile) - HEADER)
            term = _term(graph, entry, scores, frame, previous, lanes)
            total, posterior = scaled.add(total, term), _posterior(term, beta, inverse_total, wanted)
            _add_by_label(counts, graph[2], entry, lanes, spare, posterior)
            if len(gradients):
                _add_by_arc(gradients, entry, lanes, spare, posterior * scale)
        total = _sum_of_group(total, tile[GROUP]) if t > 0 else _start(tile, lanes, spare)
        _store_states(row, tile, lanes, spare, total)
        if len(gradients):
            ending = _posterior(total, beta, inverse_total, wanted & (frames == t))
            _add_by_state(gradients[len(graph[1]) :], tile, lanes, spare, ending * scale)


@kernel
def alpha_kernel(
    begin: int, end: int, scores: Array, sizes: tuple[int, int, int, int], lengths: Array,
    tables: tuple[Array, Array, Array], alphas: Array, betas: Array, origin: Array, scales: Array,
    counts: Array, weight_grads: Array, first: int, last: int,
) -> None:  # fmt: skip
    stride_team, stride_t, max_frames, lanes = sizes
    spare = np.empty(2 * WIDTH, betas.dtype)
    for team in range(begin, end):
        graph = _graph_of(tables, team, ENTERING)
        frames, _, most = _team_frames(lengths, team, lanes, max_frames, spare)
        for lane in range(WIDTH):
            spare[lane] = 1 / origin[team, lane % lanes]
            spare[WIDTH + lane] = -origin[team, origin.shape[1] // 2 + lane % lanes]
        inverse_total = scaled.load(spare, 0)
        scale = load(scales, team * WIDTH) if lanes > 1 else splat(scales[team], scales)
        for t in range(first, min(last, most) + 1):
            rows = alphas[(t + 1) % 2, team], alphas[t % 2, team], betas[t % len(betas), team]
            frame, own_counts = team * stride_team + (t - 1) * stride_t, counts[team, max(t - max(first, 1), 0)]
            _alpha_row(graph, scores, frame, rows, lanes, spare, own_counts, weight_grads[team], inverse_total, scale,
                       frames, t)  # fmt: skip


@step
def _best_arc(
    graph: Graph, tile: Array, slot: int, scores: Array, frame: int, following: Array, lanes: int, lane: int
) -> tuple[float, int]:
    """The best score from a state on, and the entry of the first arc that has it. NaN counts as +inf."""
    _, neighbours, labels, weights, _ = graph
    best, choice = -INF, 0
    for k in range(tile[STEPS]):
        first = tile[FIRST_ENTRY] + k * (len(tile) - HEADER) + slot
        for entry in range(first, first + tile[GROUP]):
            score, rest = scores[frame + labels[entry] * lanes + lane], following[neighbours[entry] * lanes + lane]
            if weights[entry] != -INF and score != -INF and rest != -INF:
                candidate = (np.float64(score) + weights[entry]) + rest
                if not candidate <= best:
                    best, choice = candidate if candidate < INF else INF, entry
    return best, choice


@kernel
def viterbi_kernel(
    begin: int, end: int, scores: Array, sizes: tuple[int, int, int, int], lengths: Array,
    tables: tuple[Array, Array, Array], rows: Array, totals: Array, first: int, last: int,
) -> None:  # fmt: skip
    stride_team, stride_t, max_frames, lanes = sizes
    for b in range(begin, end):
        team, lane, frames = b // lanes, b % lanes, _frames_of(lengths, b, max_frames)
        graph = _graph_of(tables, team, LEAVING)
        for t in range(min(last, frames), first - 1, -1):
            row, following = rows[t % len(rows), team], rows[(t + 1) % len(rows), team]
            for i in range(len(graph[0])):
                tile = graph[0][i]
                for slot in range(0, len(tile) - HEADER, tile[GROUP]):
                    state = tile[HEADER + slot]
                    if state < 0:
                        break
                    best, choice = INF if math.isnan(graph[4][state]) else np.float64(graph[4][state]), 0
                    if t < frames:
                        frame = team * stride_team + t * stride_t
                        best, choice = _best_arc(graph, tile, slot, scores, frame, following, lanes, lane)
                    row[state * lanes + lane], row[len(row) // 2 + state * lanes + lane] = best, choice
        if first == 0:
            totals[b] = rows[0, team, lane] if rows[0, team, lane] < INF and frames == lengths[b] else NAN


@kernel
def trace_kernel(
    lengths: Array, entries: Array, rows: Array, totals: Array, path: Array, lanes: int, begin: int, end: int
) -> None:
    for b in range(len(lengths)):
        own = entries[b % len(entries), LEAVING]
        for t in range(begin, min(end, lengths[b]) if totals[b] > -INF else 0):
            state = path[NEIGHBOUR, b, t - 1] if t else 0
            entry = int(rows[t % len(rows), b // lanes, rows.shape[2] // 2 + state * lanes + b % lanes])
            for field in range(3):
                path[field, b, t] = own[field, entry]


def team_size(batch: int, graphs: int, arcs: int, vocabulary: int) -> int:
    """For `graphs` graphs, of which the largest has `arcs` arcs."""
    return WIDTH if graphs == 1 and batch >= MIN_SHARING and arcs >= vocabulary else 1


def takes_matrix(lanes: int, scores: Tensor) -> bool:
    return False


def chain_tiling(states: int) -> Tiling | None:
    return None


def tiling(lanes: int, batch: int, arcs: int, device: torch.device, is_dense: bool) -> Tiling:
    return Tiling(WIDTH, 1, (1,)) if lanes > 1 else Tiling(1, WIDTH, (1, WIDTH))


def chain_tables(
    scores: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor, chain: Chain, tiling: Tiling,
    alarm: Tensor | None,
) -> Tables:  # fmt: skip
    """The graphs of B×L targets. A bad one sets `alarm`, and is an empty target whose weights are NaN."""
    (batch, max_frames, vocabulary), tokens, labels = scores.shape, int64_array(targets), int64_array(target_lengths)
    is_wrong = (tokens < 0) | (tokens >= vocabulary) | (tokens == chain.blank) | (tokens == chain.wildcard)
    bad = (is_wrong & (np.arange(tokens.shape[1]) < labels[:, None])).any(1) | (labels < 0) | (labels > tokens.shape[1])
    if alarm is not None and (bad.any() or ((lengths < 0) | (lengths > max_frames)).any()):
        alarm.fill_(1)
    labels, states, steps = np.where(bad, 0, labels), chain.num_states(tokens.shape[1]), chain.period + 1
    count = -(-states // WIDTH)
    state = np.arange(count * WIDTH).reshape(count, WIDTH)
    tiles = np.empty((batch, 2, count, HEADER + WIDTH), np.int32)
    tiles[..., FIRST_ENTRY], tiles[..., STEPS], tiles[..., GROUP] = state[:, 0] * steps, steps, 1
    tiles[..., NEXT], tiles[..., UNIFORM] = np.roll(np.arange(count), -1), 0
    tiles[..., HEADER:] = np.where(state < (chain.period * labels + chain.period // 2)[:, None, None, None], state, -1)
    entries, weights = np.empty((batch, 2, 3, count, steps, WIDTH), np.int32), []
    for side in (LEAVING, ENTERING):
        arcs = host.chain_arcs(tokens, labels, chain, state.size, side)
        neighbour, label, weight = (each.reshape(batch, count, WIDTH, steps).swapaxes(2, 3) for each in arcs)
        entries[:, side, NEIGHBOUR], entries[:, side, LABEL] = neighbour, label
        weights.append(weight.reshape(batch, state.size * steps))
    entries[:, :, ARC] = state[:, None] * steps + np.arange(steps)[:, None]
    joined = np.concatenate([*weights, host.chain_finals(labels, chain, states)], 1)
    joined[bad] += np.where(joined[bad] == -INF, 0, NAN)
    return Tables(
        torch.from_numpy(tiles),
        torch.from_numpy(entries.reshape(batch, 2, 3, state.size * steps)),
        torch.from_numpy(joined).to(working_dtype(scores)),
    )


def _arguments(trellis: Trellis) -> tuple[Any, ...]:
    scores, lengths, tables, tiling, _, _ = trellis
    sizes = *scores.stride()[:2], scores.shape[1], tiling.lanes
    return flat(scores), sizes, int64_array(lengths), tuple(map(array, tables))


def _work(trellis: Trellis, first: int, last: int) -> int:
    return len(trellis.lengths) * (last - first + 1) * trellis.tables.entries.shape[3]


def readable(scores: Tensor) -> Tensor:
    """Scores as these kernels take them."""
    scores = scores.to(working_dtype(scores))
    return scores if scores.stride(2) == 1 else scores.contiguous()


def sum_backward(trellis: Trellis, betas: Tensor, totals: Tensor, first: int, last: int) -> None:
    """Fill beta's rows from `last` down to `first`. Row 0 gives the totals."""
    arguments = *_arguments(trellis), array(betas), array(totals), first, last
    parallel_for(beta_kernel, len(trellis.scores), _work(trellis, first, last), *arguments)


def max_backward(trellis: Trellis, rows: Tensor, totals: Tensor, first: int, last: int) -> None:
    """The same for the best path, in float64 rows."""
    arguments = *_arguments(trellis), array(rows), array(totals), first, last
    parallel_for(viterbi_kernel, len(totals), _work(trellis, first, last), *arguments)


def trace(trellis: Trellis, rows: Tensor, totals: Tensor, path: Tensor, begin: int, end: int) -> None:
    """Follow the best arcs through some frames. `path` is 3×B×T, with the fields of an entry."""
    lengths, entries = int64_array(trellis.lengths), array(trellis.tables.entries)
    trace_kernel(lengths, entries, array(rows), array(totals), array(path), trellis.tiling.lanes, begin, end)


def sum_forward(
    trellis: Trellis, alphas: Tensor, betas: Tensor, posteriors: Posteriors, gradient: Tensor, begin: int, end: int
) -> None:
    """Advance alpha through some frames, and write their part of the B×T×V gradient."""
    (origin, totals, grad_output, weight_grads), lanes = posteriors, trellis.tiling.lanes
    (batch, _, vocabulary), teams, first = gradient.shape, len(trellis.scores), begin + (begin > 0)
    scales = alphas.new_zeros(teams * lanes)
    scales[:batch] = torch.where(totals == -INF, 0.0, grad_output + 0 * totals)
    counts = alphas.new_zeros(teams, max(end - begin, 1), vocabulary * lanes)
    arguments = *map(array, (alphas, betas, origin[0], scales, counts, weight_grads)), first, end
    parallel_for(alpha_kernel, teams, _work(trellis, first, end), *_arguments(trellis), *arguments)
    counts = counts.view(*counts.shape[:2], vocabulary, lanes).permute(0, 3, 1, 2).flatten(0, 1)[:batch, : end - begin]
    # A frame's occupancies add up to 1. Dividing by their sum cancels the error that they share.
    factors = scales[:batch, None] / counts.sum(2).clamp_min(2.0**-40)
    factors.masked_fill_(torch.arange(begin, end, device="cpu") >= trellis.lengths[:, None], 0.0)
    torch.mul(counts, factors[..., None], out=gradient[:, begin:end])
