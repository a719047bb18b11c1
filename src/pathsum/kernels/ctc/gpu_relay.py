"""Passing CTC's states from one strip of a long target to the next, while both run.

The relay starts as zeros: a counter, then a parcel for each program and chunk. A parcel holds the states of a strip's
last CHUNK lanes. No word of it is written as zero, so each shows by itself that it has come, and no fence is needed.
"""

import triton
import triton.language as tl

from pathsum.kernels.common.gpu import scaled
from pathsum.kernels.common.gpu.scaled import Scaled
from pathsum.kernels.ctc.gpu_places import CHUNK

PARCEL = tl.constexpr(4 * CHUNK.value)

Parcel = tuple[tl.tensor, ...]


@triton.jit
def take_turn(relay: tl.tensor) -> tl.tensor:
    """Number the programs as they start. One that waits only for a lower number waits for one that has started."""
    return tl.atomic_add(relay.to(tl.pointer_type(tl.int32)), 1, sem="relaxed")


@triton.jit
def parcels_of(relay: tl.tensor, turn: tl.tensor, max_frames: tl.tensor) -> tl.tensor:
    """One follows each chunk, and one more tells of NaN in any lane."""
    return relay + PARCEL + turn.to(tl.int64) * (max_frames // CHUNK + 2) * PARCEL


@triton.jit
def send(parcel: tl.tensor, blank: "Scaled", label: "Scaled", LANES: tl.constexpr) -> None:
    """A mantissa is never zero, and an exponent is whole: its zero travels as a half."""
    place, words = tl.arange(0, LANES) - (LANES - CHUNK), blank + label
    for i in tl.static_range(4):
        tl.atomic_add(parcel + i * CHUNK + place, tl.where(words[i] == 0, 0.5, words[i]), place >= 0, sem="relaxed")


@triton.jit
def read(parcel: tl.tensor, wanted: tl.tensor, FRESH: tl.constexpr) -> "Parcel":
    """What has come so far, for the `wanted` among the first CHUNK lanes. Only an atomic is fresh on every card."""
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
def receive(
    parcel: tl.tensor, wanted: tl.tensor, words: "Parcel", blank: "Scaled", label: "Scaled"
) -> "tuple[Scaled, Scaled]":
    """Wait, unless an earlier `read` gave all the words, and put the parcel in the `wanted` lanes."""
    waits = _lacks(words, wanted)
    if waits:
        while waits:  # Triton fails to compile a loop that carries the words out.
            waits = _lacks(read(parcel, wanted, True), wanted)
        words = read(parcel, wanted, True)
    blank = scaled.choose(wanted, (words[0], tl.floor(words[1])), blank)
    return blank, scaled.choose(wanted, (words[2], tl.floor(words[3])), label)
