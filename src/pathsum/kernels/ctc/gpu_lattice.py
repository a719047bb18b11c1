"""CTC's recursion and occupancies, on B×T×(S+1) weights.

Lane u holds two states, the blank before label u and that label, so a frame needs one exchange
between neighbours. Time goes in chunks of CHUNK frames. Frames past an utterance's end weigh 1 for
the blank and 0 for labels: they move every finished path into the last blank and keep it there, so
no loop has a remainder and the total is one state's value.
"""

import functools

import triton
import triton.language as tl

from pathsum.kernels.common.gpu import scaled
from pathsum.kernels.common.gpu.launch import Kernel
from pathsum.kernels.common.gpu.scaled import ZERO, Scaled
from pathsum.kernels.ctc import gpu_relay
from pathsum.kernels.ctc.gpu_places import CHUNK, counter_of, record_of, scratch_of

Weights = tuple[tl.tensor, ...]


@triton.jit
def _load_chunk(row: tl.tensor, stride: tl.tensor, column: tl.tensor) -> "Weights":
    """The blank's and the lanes' weights, by turns, for CHUNK rows.

    A mask would cost more than the load. A lane past the target reads any column: no path leads back from it.
    """
    weights: "Weights" = ()
    for i in tl.static_range(CHUNK):
        weights = weights + (tl.load(row + i * stride), tl.load(row + column + i * stride))
    return weights


@triton.jit
def _split(weights: "Weights") -> "tuple[Scaled, ...]":
    parts: "tuple[Scaled, ...]" = ()
    for i in tl.static_range(len(weights)):
        parts = parts + (scaled.from_log2(weights[i]),)
    return parts


@triton.jit
def _arrive(blank: "Scaled", label: "Scaled", before: "Scaled", may_skip: tl.tensor) -> "tuple[Scaled, Scaled]":
    """Sum the arcs into each state; `before` is the previous lane's label."""
    into_blank = scaled.add(blank, before)
    return into_blank, scaled.add(label, scaled.choose(may_skip, into_blank, blank))


@triton.jit
def _checkpoint(checkpoints: tl.tensor, backward: tl.tensor, chunk: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Where the states entering a chunk lie: the blanks' two rows, then the labels' two."""
    return checkpoints + (2 * chunk + backward).to(tl.int64) * 4 * columns


@triton.jit
def _lower_neighbours(label: "Scaled", LANES: tl.constexpr, GROUP: tl.constexpr) -> "Scaled":
    """Within each GROUP lanes, whose first gets zero. A group of one warp needs no barrier for it."""
    if GROUP == LANES:
        lane = tl.arange(0, LANES)
        before = scaled.gather(label, tl.maximum(lane - 1, 0), 0)
        return before[0], tl.where(lane == 0, ZERO, before[1])
    else:
        lane = tl.broadcast_to(tl.arange(0, GROUP)[None, :], [LANES // GROUP, GROUP])
        before = scaled.gather((label[0].reshape(lane.shape), label[1].reshape(lane.shape)), tl.maximum(lane - 1, 0), 1)
        return before[0].reshape([LANES]), tl.where(lane == 0, ZERO, before[1]).reshape([LANES])


@triton.jit
def _hand_over(
    scratch: tl.tensor, room: tl.tensor, counter: tl.tensor, result: tl.tensor, b: tl.tensor, batch: tl.tensor,
    summed: tl.tensor, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Give out an utterance's loss. For a sum, the program that finishes last adds them all, in a fixed order."""
    tl.debug_barrier()
    if summed == 0:
        tl.store(result + b, tl.load(scratch + b * room))
    elif tl.atomic_add(counter, 1) == batch - 1:
        total = tl.zeros([LANES], tl.float64)
        for first in range(0, batch, LANES):
            others = first + tl.arange(0, LANES)
            total += tl.load(scratch + others.to(tl.int64) * room, others < batch, 0.0, volatile=True).to(tl.float64)
        tl.store(result, tl.sum(total))


@triton.jit
def _is_poisoned(blank: "Scaled", label: "Scaled") -> tl.tensor:
    """A NaN never leaves the lane that it entered."""
    return tl.max(((blank[0] != blank[0]) | (label[0] != label[0])).to(tl.int32)) != 0


# Left to itself, the assembler saves registers and delays the loads.
@functools.partial(Kernel, maxnreg=128)
def recursion_kernel(
    state: tl.tensor, scratch: tl.tensor, result: tl.tensor, relay: tl.tensor,
    batch: tl.int32, pitch: tl.int64, max_frames: tl.int32, columns: tl.int32, room: tl.int64,
    keep: tl.int32, zero_infinity: tl.int32, summed: tl.int32,
    LANES: tl.constexpr, GROUP: tl.constexpr, HALO: tl.constexpr, STRIPS: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a strip of one utterance in one direction; beta is alpha of the mirrored problem.

    The states stay in registers, weights arrive a chunk ahead, and only one frame a chunk is stored. Each GROUP lanes
    begin with HALO of the group before. Those go wrong one a frame, so groups need to meet only every HALO frames.
    Likewise a strip begins with CHUNK lanes of the strip before, which the relay renews every chunk.
    """
    REAL: tl.constexpr = state.dtype.element_ty
    WIDTH: tl.constexpr = LANES - (LANES // GROUP - 1) * HALO
    turn, sweeps = gpu_relay.take_turn(relay) if STRIPS else tl.program_id(0), batch * (1 + keep)
    b, backward = (turn % batch).to(tl.int64), turn % sweeps // batch
    first = turn // sweeps * (WIDTH - CHUNK) if STRIPS else turn * 0
    sizes, tokens = record_of(state, b, batch, pitch, max_frames, columns)[:2]
    frames, labels = tl.load(sizes), tl.load(sizes + 1)
    if (first > 0) & (first + CHUNK > labels):
        return
    totals, weights, checkpoints = scratch_of(scratch, b, room, max_frames, columns)
    step, chunks = 1 - 2 * backward, frames // CHUNK + 1
    start, stride = backward * (chunks * CHUNK - 1), (step * columns).to(tl.int64)
    lane = tl.arange(0, LANES)
    in_halo, relayed = (lane % GROUP < HALO) & (lane >= GROUP), (lane < CHUNK) & (first > 0)
    is_own = ~(in_halo | relayed)
    u = first + lane - lane // GROUP * HALO
    place = tl.where(backward == 1, labels - u, u)
    column = place + 1 - backward
    may_skip = tl.load(tokens + column, u < labels, 0) != tl.load(tokens + column - step, (u > 0) & (u < labels), 0)
    blank, label = scaled.one_where(u == 0, REAL), scaled.one_where(u < 0, REAL)
    row, read = weights + start.to(tl.int64) * columns, tl.where(u < labels, column, 0)
    saved = _checkpoint(checkpoints, backward, backward * (chunks - 1), columns)
    ahead = _load_chunk(row, stride, read)
    if STRIPS:
        outgoing = gpu_relay.parcels_of(relay, turn, max_frames)
        incoming = gpu_relay.parcels_of(relay, turn - sweeps, max_frames)
        seen = gpu_relay.read(incoming, relayed, False)
    for c in range(chunks):
        now = _split(ahead)
        row += tl.where(c + 1 < chunks, CHUNK * stride, 0)
        ahead = _load_chunk(row, stride, read)
        scaled.store(saved + place, columns, blank, is_own & (u <= labels) & (keep != 0))
        scaled.store(saved + 2 * columns + column, columns, label, is_own & (u < labels) & (keep != 0))
        saved += 8 * stride
        for i in tl.static_range(CHUNK):
            blank, label = _arrive(blank, label, _lower_neighbours(label, LANES, GROUP), may_skip)
            blank, label = scaled.multiply(blank, now[2 * i]), scaled.multiply(label, now[2 * i + 1])
            if (i + 1) % HALO == 0:
                owner = tl.where(in_halo, lane - HALO, lane)
                blank, label = scaled.gather(blank, owner, 0), scaled.gather(label, owner, 0)
        blank, label = scaled.normalised(blank), scaled.normalised(label)
        if STRIPS:
            gpu_relay.send(outgoing, blank, label, LANES)
            blank, label = gpu_relay.receive(incoming, relayed, seen, blank, label)
            outgoing, incoming = outgoing + gpu_relay.PARCEL, incoming + gpu_relay.PARCEL
            seen = gpu_relay.read(incoming, relayed, False)
    poisoned = _is_poisoned(blank, label)
    if STRIPS:
        poisoned |= _is_poisoned(*gpu_relay.receive(incoming, relayed, seen, blank, label))
        gpu_relay.send(outgoing, (tl.where(poisoned, float("nan"), blank[0]), blank[1]), label, LANES)
    if (backward == 0) & (first + WIDTH > labels):
        is_last = is_own & (u == labels)
        total = (tl.sum(tl.where(is_last, blank[0], 0.0)), tl.sum(tl.where(is_last, blank[1], 0.0)))
        scaled.finalize_loss(total, poisoned, 1.0, zero_infinity, totals, state + b, totals + 1)
        _hand_over(scratch, room, counter_of(state, batch), result, b, batch, summed, LANES)


@Kernel
def occupancy_kernel(
    state: tl.tensor, scratch: tl.tensor,
    batch: tl.int32, pitch: tl.int64, max_frames: tl.int32, columns: tl.int32, room: tl.int64,
    LANES: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns one chunk of one utterance, and replays it from both checkpoints in registers.

    That is cheaper than storing alpha and beta, and all chunks run at once. A path moves at most one
    label a frame, so a window of lanes is right but for CHUNK lanes at each end: windows overlap.
    """
    REAL: tl.constexpr = state.dtype.element_ty
    b = (tl.program_id(0) // tl.cdiv(max_frames, CHUNK)).to(tl.int64)
    chunk = tl.program_id(0) % tl.cdiv(max_frames, CHUNK)
    start = chunk * CHUNK
    sizes, tokens, _, _, masses, occupancy = record_of(state, b, batch, pitch, max_frames, columns)
    totals, weights, checkpoints = scratch_of(scratch, b, room, max_frames, columns)
    frames, labels = tl.load(sizes), tl.load(sizes + 1)
    if (start < frames) & (tl.load(state + b) > 0):
        inverse_total = (tl.load(totals + 1), tl.load(totals + 2))
        alphas, betas = _checkpoint(checkpoints, 0, chunk, columns), _checkpoint(checkpoints, 1, chunk, columns)
        weights, occupancy = weights + start.to(tl.int64) * columns, occupancy + start.to(tl.int64) * columns
        lane, offset = tl.arange(0, LANES), tl.arange(0, CHUNK)
        in_blanks, in_labels = tl.zeros([CHUNK, LANES], REAL), tl.zeros([CHUNK, LANES], REAL)
        for first in range(0, tl.maximum(labels + 1 - 2 * CHUNK, 1), LANES - 2 * CHUNK):
            u = first + lane
            own = ((lane >= CHUNK) | (first == 0)) & ((lane < LANES - CHUNK) | (first + LANES > labels))
            may_skip = tl.load(tokens + u + 1, u < labels, 0) != tl.load(tokens + u, u < labels, 0)
            now = _split(_load_chunk(weights, columns.to(tl.int64), tl.where(u < labels, u + 1, 0)))
            blank = scaled.load(alphas + u, columns, u <= labels)
            label = scaled.load(alphas + 2 * columns + u + 1, columns, u < labels)
            blank_beta = scaled.load(betas + u, columns, u <= labels)
            label_beta = scaled.load(betas + 2 * columns + u + 1, columns, u < labels)
            history: "tuple[tuple[Scaled, ...], ...]" = ()
            for i in tl.static_range(CHUNK):
                blank, label = _arrive(blank, label, _lower_neighbours(label, LANES, LANES), may_skip)
                blank_weight, label_weight = now[2 * i], now[2 * i + 1]
                history = history + ((blank, label, blank_weight, label_weight),)
                blank, label = scaled.multiply(blank, blank_weight), scaled.multiply(label, label_weight)
            for i in tl.static_range(CHUNK - 1, -1, -1):
                blank, label, blank_weight, label_weight = history[i]
                from_blank = scaled.add(blank_beta, label_beta)
                after = scaled.choose(may_skip, from_blank, blank_beta)
                after = scaled.gather(after, tl.minimum(lane + 1, LANES - 1), 0)
                after = (after[0], tl.where(lane == LANES - 1, ZERO, after[1]))
                label_beta = scaled.multiply(scaled.add(label_beta, after), label_weight)
                blank_beta = scaled.multiply(from_blank, blank_weight)
                in_label = tl.where(own, scaled.share(label, label_beta, inverse_total), 0.0)
                in_blank = tl.where(own, scaled.share(blank, blank_beta, inverse_total), 0.0)
                tl.store(occupancy + i * columns + u + 1, in_label, own & (u < labels) & (start + i < frames))
                in_blanks = tl.where((offset == i)[:, None], in_blanks + in_blank[None, :], in_blanks)
                in_labels = tl.where((offset == i)[:, None], in_labels + in_label[None, :], in_labels)
        blank_mass = tl.sum(in_blanks, 1)
        tl.store(occupancy + offset * columns, blank_mass, start + offset < frames)
        tl.store(masses + start + offset, blank_mass + tl.sum(in_labels, 1), start + offset < frames)
