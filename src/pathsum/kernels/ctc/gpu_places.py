"""Where an utterance's parts lie: in the state that `kernels/ctc_problem.py` lays out, and in the scratch."""

import triton
import triton.language as tl

CHUNK = tl.constexpr(8)
"""The frames between two checkpoints."""


@triton.jit
def padded(frames: tl.tensor) -> tl.tensor:
    return (frames // CHUNK + 1) * CHUNK


@triton.jit
def counter_of(state: tl.tensor, batch: tl.tensor) -> tl.tensor:
    return (state + batch).to(tl.pointer_type(tl.int32))


@triton.jit
def record_of(
    state: tl.tensor, b: tl.tensor, batch: tl.tensor, pitch: tl.tensor, max_frames: tl.tensor, columns: tl.tensor
) -> "tuple[tl.tensor, ...]":
    """Pointers to the sizes, tokens, order, norms, masses and occupancy."""
    record = state + batch + 1 + b * pitch
    sizes, norms = record.to(tl.pointer_type(tl.int32)), record + 2 + 2 * columns.to(tl.int64)
    masses = norms + 2 * max_frames.to(tl.int64)
    return sizes, sizes + 2, sizes + 2 + columns, norms, masses, masses + max_frames


@triton.jit
def scratch_of(
    scratch: tl.tensor, b: tl.tensor, room: tl.tensor, max_frames: tl.tensor, columns: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Pointers to the loss and the inverse total, to the weights, and to the checkpoints.

    The weights are S+1 wide, and have rows up to the end of the chunk after the last frame.
    """
    totals = scratch + b * room
    return totals, totals + 3, totals + 3 + padded(max_frames).to(tl.int64) * columns
