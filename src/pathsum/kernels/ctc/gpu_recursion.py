"""CTC's recursion and occupancies, on each utterance's T×(L+1) weights.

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
from pathsum.kernels.ctc import layout

CHUNK = tl.constexpr(8)
"""The frames between two checkpoints."""
SIZE_WORDS = tl.constexpr(layout.SIZE_WORDS)


@triton.jit
def padded(frames: tl.tensor) -> tl.tensor:
    return (frames // CHUNK + 1) * CHUNK


@triton.jit
def sizes_of(state: tl.tensor, b: tl.tensor) -> tl.tensor:
    return state.to(tl.pointer_type(tl.int64)) + 3 * b


@triton.jit
def load_sizes(state: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An utterance's frames, its labels and its first column."""
    sizes = sizes_of(state, b)
    return tl.load(sizes).to(tl.int32), tl.load(sizes + 1).to(tl.int32), tl.load(sizes + 2)


@triton.jit
def scales_of(state: tl.tensor, batch: tl.tensor) -> tl.tensor:
    return state + SIZE_WORDS * batch.to(tl.int64)


@triton.jit
def counter_of(state: tl.tensor, batch: tl.tensor) -> tl.tensor:
    return (scales_of(state, batch) + batch).to(tl.pointer_type(tl.int32))


@triton.jit
def record_of(
    state: tl.tensor, b: tl.tensor, first_column: tl.tensor,
    batch: tl.tensor, max_frames: tl.tensor, capacity: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Pointers to an utterance's tokens, order, norms, masses and occupancy."""
    norms, rows = scales_of(state, batch) + batch + 1, batch.to(tl.int64) * max_frames
    tokens = (norms + 3 * rows).to(tl.pointer_type(tl.int32)) + first_column
    occupancy = norms + 3 * rows + 2 * capacity + first_column * max_frames
    return tokens, tokens + capacity, norms + 2 * b * max_frames, norms + 2 * rows + b * max_frames, occupancy


@triton.jit
def scratch_of(
    scratch: tl.tensor, b: tl.tensor, first_column: tl.tensor,
    batch: tl.tensor, max_frames: tl.tensor, capacity: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Pointers to an utterance's loss and inverse total, to its weights, and to its checkpoints.

    The weights are L+1 wide, and have rows up to the end of the chunk after the last frame. Checkpoints take as much.
    """
    weights = scratch + 3 * batch.to(tl.int64) + first_column * padded(max_frames)
    return scratch + 3 * b, weights, weights + capacity.to(tl.int64) * padded(max_frames)


# The relay passes states from one strip of a long target to the next, while both run. It starts as zeros: a counter,
# then a parcel for each program and chunk. A parcel holds the states of a strip's last CHUNK lanes. No word of it is
# written as zero, so each shows by itself that it has come, and no fence is needed.
PARCEL = tl.constexpr(4 * CHUNK.value)

Parcel = tuple[tl.tensor, ...]


@triton.jit
def _take_turn(relay: tl.tensor) -> tl.tensor:
    """Number the programs as they start. One that waits only for a lower number waits for one that has started."""
    return tl.atomic_add(relay.to(tl.pointer_type(tl.int32)), 1, sem="relaxed")


@triton.jit
def _parcels_of(relay: tl.tensor, turn: tl.tensor, max_frames: tl.tensor) -> tl.tensor:
    """One follows each chunk, and one more tells of NaN in any lane."""
    return relay + PARCEL + turn.to(tl.int64) * (max_frames // CHUNK + 2) * PARCEL


@triton.jit
def _send(parcel: tl.tensor, blank: "Scaled", label: "Scaled", LANES: tl.constexpr) -> None:
    """A mantissa is never zero, and an exponent is whole: its zero travels as a half."""
    place, words = tl.arange(0, LANES) - (LANES - CHUNK), blank + label
    for i in tl.static_range(4):
        tl.atomic_add(parcel + i * CHUNK + place, tl.where(words[i] == 0, 0.5, words[i]), place >= 0, sem="relaxed")


@triton.jit
def _peek(parcel: tl.tensor, wanted: tl.tensor, FRESH: tl.constexpr) -> "Parcel":
    """What has come so far, for the `wanted` among the first CHUNK lanes. Only an atomic is fresh on every GPU."""
    words: "Parcel" = ()
    for i in tl.static_range(4):
        places = parcel + i * CHUNK + tl.arange(0, wanted.shape[0])
        if FRESH:
            words = words + (tl.atomic_add(places, 0.0, wanted, sem="relaxed"),)
        else:
            words = words + (tl.load(places, wanted, volatile=True),)
    return words


@triton.jit
def _lacks(words: "Parcel", wanted: tl.tensor) -> tl.tensor:
    return tl.max((wanted & ((words[0] == 0) | (words[1] == 0) | (words[2] == 0) | (words[3] == 0))).to(tl.int32)) != 0


@triton.jit
def _receive(
    parcel: tl.tensor, wanted: tl.tensor, words: "Parcel", blank: "Scaled", label: "Scaled"
) -> "tuple[Scaled, Scaled]":
    """Wait, unless an earlier `_peek` gave all the words, and put the parcel in the `wanted` lanes."""
    waits = _lacks(words, wanted)
    if waits:
        while waits:  # Triton fails to compile a loop that carries the words out.
            waits = _lacks(_peek(parcel, wanted, True), wanted)
        words = _peek(parcel, wanted, True)
    blank = scaled.choose(wanted, (words[0], tl.floor(words[1])), blank)
    return blank, scaled.choose(wanted, (words[2], tl.floor(words[3])), label)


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
def _store_loss(
    scratch: tl.tensor, counter: tl.tensor, result: tl.tensor, b: tl.tensor, batch: tl.tensor,
    summed: tl.tensor, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Give out an utterance's loss. For a sum, the program that finishes last adds them all, in a fixed order."""
    tl.debug_barrier()
    if summed == 0:
        tl.store(result + b, tl.load(scratch + 3 * b))
    elif tl.atomic_add(counter, 1) == batch - 1:
        total = tl.zeros([LANES], tl.float64)
        for first in range(0, batch, LANES):
            others = first + tl.arange(0, LANES)
            total += tl.load(scratch + 3 * others.to(tl.int64), others < batch, 0.0, volatile=True).to(tl.float64)
        tl.store(result, tl.sum(total))


@triton.jit
def _has_nan(blank: "Scaled", label: "Scaled") -> tl.tensor:
    """A NaN never leaves the lane that it entered."""
    return tl.max(((blank[0] != blank[0]) | (label[0] != label[0])).to(tl.int32)) != 0


# Left to itself, the assembler saves registers and delays the loads.
@functools.partial(Kernel, maxnreg=128)
def recursion_kernel(
    state: tl.tensor, scratch: tl.tensor, result: tl.tensor,
    batch: tl.int32, max_frames: tl.int32, capacity: tl.int64, relay_start: tl.int64,
    needs_grad: tl.int32, zero_infinity: tl.int32, summed: tl.int32,
    LANES: tl.constexpr, GROUP: tl.constexpr, HALO: tl.constexpr, STRIPS: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a strip of one utterance in one direction; beta is alpha of the mirrored problem.

    The states stay in registers, weights arrive a chunk ahead, and only one frame a chunk is stored. Each GROUP lanes
    begin with HALO of the group before. Those go wrong one a frame, so groups need to meet only every HALO frames.
    Likewise a strip begins with CHUNK lanes of the strip before, which the relay renews every chunk.
    """
    REAL: tl.constexpr = state.dtype.element_ty
    WIDTH: tl.constexpr = LANES - (LANES // GROUP - 1) * HALO
    relay = scratch + relay_start
    turn, sweeps = _take_turn(relay) if STRIPS else tl.program_id(0), batch * (1 + needs_grad)
    b, backward = (turn % batch).to(tl.int64), turn % sweeps // batch
    first = turn // sweeps * (WIDTH - CHUNK) if STRIPS else turn * 0
    frames, labels, first_column = load_sizes(state, b)
    if (first > 0) & (first + CHUNK > labels):
        return
    tokens = record_of(state, b, first_column, batch, max_frames, capacity)[0]
    totals, weights, checkpoints = scratch_of(scratch, b, first_column, batch, max_frames, capacity)
    step, chunks, columns = 1 - 2 * backward, frames // CHUNK + 1, labels + 1
    start, stride = backward * (chunks * CHUNK - 1), (step * columns).to(tl.int64)
    lane = tl.arange(0, LANES)
    in_halo, relayed = (lane % GROUP < HALO) & (lane >= GROUP), (lane < CHUNK) & (first > 0)
    is_own = ~(in_halo | relayed)
    u = first + lane - lane // GROUP * HALO
    position = tl.where(backward == 1, labels - u, u)
    column = position + 1 - backward
    may_skip = tl.load(tokens + column, u < labels, 0) != tl.load(tokens + column - step, (u > 0) & (u < labels), 0)
    blank, label = scaled.one_where(u == 0, REAL), scaled.one_where(u < 0, REAL)
    row, read = weights + start.to(tl.int64) * columns, tl.where(u < labels, column, 0)
    saved = _checkpoint(checkpoints, backward, backward * (chunks - 1), columns)
    ahead = _load_chunk(row, stride, read)
    if STRIPS:
        outbox = _parcels_of(relay, turn, max_frames)
        inbox = _parcels_of(relay, turn - sweeps, max_frames)
        seen = _peek(inbox, relayed, False)
    for c in range(chunks):
        now = _split(ahead)
        row += tl.where(c + 1 < chunks, CHUNK * stride, 0)
        ahead = _load_chunk(row, stride, read)
        scaled.store(saved + position, columns, blank, is_own & (u <= labels) & (needs_grad != 0))
        scaled.store(saved + 2 * columns + column, columns, label, is_own & (u < labels) & (needs_grad != 0))
        saved += 8 * stride
        for i in tl.static_range(CHUNK):
            blank, label = _arrive(blank, label, scaled.lower_neighbours(label, LANES, GROUP), may_skip)
            blank, label = scaled.multiply(blank, now[2 * i]), scaled.multiply(label, now[2 * i + 1])
            if (i + 1) % HALO == 0:
                owner = tl.where(in_halo, lane - HALO, lane)
                blank, label = scaled.gather(blank, owner, 0), scaled.gather(label, owner, 0)
        blank, label = scaled.normalised(blank), scaled.normalised(label)
        if STRIPS:
            _send(outbox, blank, label, LANES)
            blank, label = _receive(inbox, relayed, seen, blank, label)
            outbox, inbox = outbox + PARCEL, inbox + PARCEL
            seen = _peek(inbox, relayed, False)
    has_nan = _has_nan(blank, label)
    if STRIPS:
        has_nan |= _has_nan(*_receive(inbox, relayed, seen, blank, label))
        _send(outbox, (tl.where(has_nan, float("nan"), blank[0]), blank[1]), label, LANES)
    if (backward == 0) & (first + WIDTH > labels):
        is_last = is_own & (u == labels)
        total = (tl.sum(tl.where(is_last, blank[0], 0.0)), tl.sum(tl.where(is_last, blank[1], 0.0)))
        scaled.finalize_loss(total, has_nan, 1.0, zero_infinity, totals, scales_of(state, batch) + b, totals + 1)
        _store_loss(scratch, counter_of(state, batch), result, b, batch, summed, LANES)


@Kernel
def occupancy_kernel(
    state: tl.tensor, scratch: tl.tensor, batch: tl.int32, max_frames: tl.int32, capacity: tl.int64,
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
    frames, labels, first_column = load_sizes(state, b)
    tokens, _, _, masses, occupancy = record_of(state, b, first_column, batch, max_frames, capacity)
    totals, weights, checkpoints = scratch_of(scratch, b, first_column, batch, max_frames, capacity)
    columns = labels + 1
    if (start < frames) & (tl.load(scales_of(state, batch) + b) > 0):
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
                blank, label = _arrive(blank, label, scaled.lower_neighbours(label, LANES, LANES), may_skip)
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
