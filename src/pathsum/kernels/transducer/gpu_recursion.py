"""The transducers' recursion, occupancies and best path, on arcs stored as `layout.SKEW` describes.

Lane u walks down the frames one step behind lane u − 1, so a step of the loop is an anti-diagonal.
A table of steps arrives as two tuples, STAY and MOVE: entry j is the index of the blank step, or of
the label step, that lands j + 1 anti-diagonals later, or −1.
"""

import triton
import triton.language as tl

from pathsum.kernels.common.gpu import scaled
from pathsum.kernels.common.gpu.launch import Kernel
from pathsum.kernels.common.gpu.scaled import ZERO, Scaled
from pathsum.kernels.transducer import layout

SKEW = tl.constexpr(layout.SKEW)

Queue = tuple[Scaled, ...]
Weights = tuple[tl.tensor, ...]


@triton.jit
def offset_of(t: tl.tensor, u: tl.tensor, max_frames: tl.tensor, PLANES: tl.constexpr) -> tl.tensor:
    """Where node (t, u) of an utterance has the first of its PLANES values, which lie SKEW apart."""
    lane = u & (SKEW - 1)
    return ((u // SKEW).to(tl.int64) * (max_frames + SKEW) + t + lane) * (PLANES * SKEW) + lane


@triton.jit
def arcs_of(arcs: tl.tensor, b: tl.tensor, max_frames: tl.tensor, nodes: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    """Where the arcs of utterance `b`, an int64, begin."""
    return arcs + b * tl.cdiv(nodes, SKEW) * (max_frames + SKEW) * (STEPS * SKEW)


@triton.jit
def _load_arcs(
    starts: tl.tensor, t: tl.tensor, exists: tl.tensor, frames: tl.tensor, backward: tl.tensor,
    SLOTS: tl.constexpr, LABELS: tl.constexpr, STEPS: tl.constexpr,
) -> "Weights":  # fmt: skip
    """One queue's weights: of the arcs that leave frame t or, going backward, of those that land on it."""
    weights: "Weights" = ()
    for j in tl.static_range(len(SLOTS)):
        if SLOTS[j] >= 0:
            back = backward * (j + 1 - LABELS)
            live = exists & ((t - back).to(tl.uint32) < frames.to(tl.uint32))
            weights = weights + (tl.load(starts + (SLOTS[j] - back * STEPS) * SKEW, live, ZERO),)
        else:
            weights = weights + (t,)
    return weights


@triton.jit
def _load_chunk(
    stays: tl.tensor, moves: tl.tensor, t: tl.tensor, u: tl.tensor, frames: tl.tensor, labels: tl.tensor,
    backward: tl.tensor, STAY: tl.constexpr, MOVE: tl.constexpr, STEPS: tl.constexpr, CHUNK: tl.constexpr,
) -> "tuple[tuple[Weights, Weights], ...]":  # fmt: skip
    chunk: "tuple[tuple[Weights, Weights], ...]" = ()
    for i in tl.static_range(CHUNK):
        ahead = i * (1 - 2 * backward)
        offset = ahead * (STEPS * SKEW)
        blanks = _load_arcs(stays + offset, t + ahead, u <= labels, frames, backward, STAY, 0, STEPS)
        chunk = chunk + ((blanks, _load_arcs(moves + offset, t + ahead, u < labels, frames, backward, MOVE, 1, STEPS)),)
    return chunk


@triton.jit
def _combine(a: "Scaled", b: "Scaled", BEST: tl.constexpr) -> "Scaled":
    """With BEST, mantissas stay 1 and exponents are plain float64 scores, so that ties are exact."""
    if BEST:
        return a[0], tl.maximum(a[1], b[1])
    else:
        return scaled.add(a, b)


@triton.jit
def _push(queue: "Queue", value: "Scaled", weights: "Weights", SLOTS: tl.constexpr, BEST: tl.constexpr) -> "Queue":
    """Drop a queue's head, and send a node's value along its arcs into the slots where they land."""
    result: "Queue" = ()
    for j in tl.static_range(len(SLOTS)):
        if SLOTS[j] < 0:
            sent = queue[j + 1]
        else:
            sent = scaled.multiply(value, (value[0], weights[j]) if BEST else scaled.from_log2(weights[j]))
            if j + 1 < len(SLOTS):
                sent = _combine(sent, queue[j + 1], BEST)
        result = result + (sent,)
    return result


@triton.jit
def _new_queue(head: tl.tensor, REAL: tl.constexpr, LENGTH: tl.constexpr) -> "Queue":
    queue: "Queue" = ()
    for j in tl.static_range(LENGTH):
        queue = queue + (scaled.one_where(head & (j == 0), REAL),)
    return queue


@triton.jit
def _normalised(queue: "Queue") -> "Queue":
    result: "Queue" = ()
    for j in tl.static_range(len(queue)):
        result = result + (scaled.normalised(queue[j]),)
    return result


@triton.jit
def _renewed(queue: "Queue", owner: tl.tensor) -> "Queue":
    result: "Queue" = ()
    for j in tl.static_range(len(queue)):
        result = result + (scaled.gather(queue[j], owner, 0),)
    return result


@triton.jit
def _sweep(
    arcs: tl.tensor, nodes: tl.tensor, edges: tl.tensor, frames: tl.tensor, labels: tl.tensor, max_frames: tl.tensor,
    backward: tl.tensor, STAY: tl.constexpr, MOVE: tl.constexpr, STEPS: tl.constexpr, LANES: tl.constexpr,
    GROUP: tl.constexpr, HALO: tl.constexpr, CHUNK: tl.constexpr, STRIPS: tl.constexpr, BEST: tl.constexpr,
) -> None:  # fmt: skip
    """Fill one utterance's alpha, or its beta."""
    REAL: tl.constexpr = arcs.dtype.element_ty
    step, lane = 1 - 2 * backward, tl.arange(0, LANES)
    place, in_halo = lane - lane // GROUP * HALO, (lane % GROUP < HALO) & (lane >= GROUP)
    for first in range(0, labels + 1, LANES):
        u = first + place
        column = tl.where(backward == 1, labels - u, u)
        t, is_own = backward * frames - step * place, (u <= labels) & ~in_halo
        stays = arcs + offset_of(t, column, max_frames, STEPS)
        moves = arcs + offset_of(t, column - backward, max_frames, STEPS)
        own_nodes = nodes + offset_of(t, column, max_frames, 2)
        stay, move = _new_queue(u == 0, REAL, len(STAY)), _new_queue(u < 0, REAL, len(MOVE))
        ahead = _load_chunk(stays, moves, t, u, frames, labels, backward, STAY, MOVE, STEPS, CHUNK)
        for n in range(0, frames + tl.minimum(labels + 1 - first, LANES + 1), CHUNK):
            chunk = ahead
            stays += step * (CHUNK * STEPS * SKEW)
            moves += step * (CHUNK * STEPS * SKEW)
            ahead = _load_chunk(stays, moves, t + step * CHUNK, u, frames, labels, backward, STAY, MOVE, STEPS, CHUNK)
            for i in tl.static_range(CHUNK):
                if STRIPS:
                    outside = scaled.load(edges + 2 * (n + i), 1, (first > 0) & (n + i <= frames))
                moved = scaled.lower_neighbours(move[0], LANES, GROUP)
                if STRIPS:
                    moved = scaled.choose(lane == 0, outside, moved)
                    due = n + i - 1 - lane
                    scaled.store(edges + 2 * due, 1, move[0], (lane == LANES - 1) & (due >= 0) & (due <= frames))
                value = _combine(stay[0], moved, BEST)
                scaled.store(own_nodes, SKEW, value, is_own & (t.to(tl.uint32) <= frames.to(tl.uint32)))
                stay, move = _push(stay, value, chunk[i][0], STAY, BEST), _push(move, value, chunk[i][1], MOVE, BEST)
                t += step
                own_nodes += step * (2 * SKEW)
                if GROUP < LANES and (i + 1) % HALO == 0:
                    owner = tl.where(in_halo, lane - HALO, lane)
                    stay, move = _renewed(stay, owner), _renewed(move, owner)
            stay, move = _normalised(stay), _normalised(move)
        tl.debug_barrier()


@Kernel
def recursion_kernel(
    arcs: tl.tensor, sizes: tl.tensor, scales: tl.tensor,
    nodes: tl.tensor, edges: tl.tensor, totals: tl.tensor, losses: tl.tensor,
    batch: tl.int32, max_frames: tl.int32, area: tl.int64, factor: tl.float64, zero_infinity: tl.int32,
    STAY: tl.constexpr, MOVE: tl.constexpr, STEPS: tl.constexpr, LANES: tl.constexpr,
    GROUP: tl.constexpr, HALO: tl.constexpr, CHUNK: tl.constexpr, STRIPS: tl.constexpr, BEST: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns one utterance in one direction; beta is alpha of the mirrored lattice.

    What is on its way to later anti-diagonals waits in two queues of registers, so a step costs one
    exchange between lanes whatever the table. More than LANES labels go strip by strip, through `edges`.
    If there are several groups, each begins with HALO lanes of the one before, and they meet only every HALO steps.
    """
    b = (tl.program_id(0) % batch).to(tl.int64)
    backward = tl.program_id(0) // batch
    frames, labels = tl.load(sizes + 2 * b), tl.load(sizes + 2 * b + 1)
    arcs += b * area * STEPS
    nodes += tl.program_id(0).to(tl.int64) * area * 2
    edges += tl.program_id(0).to(tl.int64) * 2 * (max_frames + 1)
    _sweep(
        arcs, nodes, edges, frames, labels, max_frames, backward,
        STAY, MOVE, STEPS, LANES, GROUP, HALO, CHUNK, STRIPS, BEST,
    )  # fmt: skip
    if backward == 0:
        total = scaled.load(nodes + offset_of(frames, labels, max_frames, 2), SKEW, True)
        scaled.finalize_loss(total, False, factor, zero_infinity, losses + b, scales + b, totals + 2 * b)


@triton.jit
def _store_occupancies(
    arcs: tl.tensor, betas: tl.tensor, alpha: "Scaled", inverse_total: "Scaled", t: tl.tensor, u: tl.tensor,
    live: tl.tensor, frames: tl.tensor, labels: tl.tensor, max_frames: tl.tensor,
    SLOTS: tl.constexpr, LABELS: tl.constexpr,
) -> None:  # fmt: skip
    landing = betas + offset_of(t, u + LABELS, max_frames, 2)
    for j in tl.static_range(len(SLOTS)):
        if SLOTS[j] >= 0:
            lands = live & (t + (j + 1 - LABELS) <= frames) & (u + LABELS <= labels)
            beta = scaled.load(landing + (j + 1 - LABELS) * 2 * SKEW, SKEW, lands)
            onward = scaled.multiply(beta, scaled.from_log2(tl.load(arcs + SLOTS[j] * SKEW, live, ZERO)))
            tl.store(arcs + SLOTS[j] * SKEW, scaled.share(alpha, onward, inverse_total), live)


@Kernel
def occupancy_kernel(
    arcs: tl.tensor, sizes: tl.tensor, scales: tl.tensor, nodes: tl.tensor, totals: tl.tensor,
    batch: tl.int32, max_frames: tl.int32, area: tl.int64, cells: tl.int32,
    STAY: tl.constexpr, MOVE: tl.constexpr, STEPS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns ROWS rows of one cell, and replaces each arc's weight with its occupancy."""
    blocks = tl.cdiv(max_frames + SKEW, ROWS)
    b = (tl.program_id(0) // blocks // cells).to(tl.int64)
    index = tl.arange(0, ROWS * SKEW)
    u = tl.program_id(0) // blocks % cells * SKEW + index % SKEW
    t = tl.program_id(0) % blocks * ROWS + index // SKEW - index % SKEW
    frames, labels = tl.load(sizes + 2 * b), tl.load(sizes + 2 * b + 1)
    live = (t >= 0) & (t < tl.where(tl.load(scales + b) > 0, frames, 0)) & (u <= labels)
    alpha = scaled.load(nodes + b * area * 2 + offset_of(t, u, max_frames, 2), SKEW, live)
    inverse_total = (tl.load(totals + 2 * b), tl.load(totals + 2 * b + 1))
    own, betas = arcs + b * area * STEPS + offset_of(t, u, max_frames, STEPS), nodes + (batch + b) * area * 2
    _store_occupancies(own, betas, alpha, inverse_total, t, u, live, frames, labels, max_frames, STAY, 0)
    _store_occupancies(own, betas, alpha, inverse_total, t, u, live, frames, labels, max_frames, MOVE, 1)


@Kernel
def backtrack_kernel(
    arcs: tl.tensor, sizes: tl.tensor, scales: tl.tensor, nodes: tl.tensor, emitted: tl.tensor,
    max_frames: tl.int32, area: tl.int64, width: tl.int32,
) -> None:  # fmt: skip
    """A program walks one utterance's best RNN-T path back. A tie takes the blank, so labels come early."""
    b = tl.program_id(0).to(tl.int64)
    arcs += b * area * 2
    nodes += b * area * 2 + SKEW
    t = tl.load(sizes + 2 * b) - 1
    u = tl.where(tl.load(scales + b) > 0, tl.load(sizes + 2 * b + 1), 0)
    while u > 0:
        above, before = offset_of(t - 1, u, max_frames, 2), offset_of(t, u - 1, max_frames, 2)
        by_blank = tl.load(nodes + above, t > 0, ZERO) + tl.load(arcs + above, t > 0, ZERO)
        by_label = (tl.load(nodes + before) + tl.load(arcs + before + SKEW) > by_blank) | (t == 0)
        tl.store(emitted + b * width + u - 1, t, by_label)
        t, u = tl.where(by_label, t, t - 1), tl.where(by_label, u - 1, u)
