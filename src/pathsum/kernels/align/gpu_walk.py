"""Walking the best CTC path back through its recorded steps.

A step is two bits, the number of states that the path went up. A lane has its blank's, and above those its label's.
"""

import triton
import triton.language as tl

CHUNK = tl.constexpr(8)
"""The frames whose steps, four bits a lane and frame, fill one word."""

Behind = tuple[tl.tensor, tl.tensor]
"""The 32 lanes from the path's downwards, and their steps in one chunk."""


@triton.jit
def _lanes_behind(steps: tl.tensor, state: tl.tensor, first: tl.tensor, exists: tl.tensor) -> "Behind":
    lanes = (state >> 1) - tl.arange(0, 32)
    return lanes, tl.load(steps + lanes, (lanes >= first) & exists, 0)


@triton.jit
def _walk_chunk(
    behind: "Behind", state: tl.tensor, states: tl.tensor, t: tl.tensor, frames: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    """The path meets only CHUNK lanes here. Their steps at a frame fill one word, and its state is a place in that."""
    lane, distance = tl.arange(0, 32), (state >> 1) - behind[0]
    words, place = tl.where((distance >= 0) & (distance < CHUNK), behind[1], 0), (28 - 4 * distance) & 31
    lowest = (state | 1) - 15
    bit, path = 2 * (state - lowest), tl.zeros([32], tl.int32)
    for i in tl.static_range(CHUNK - 1, -1, -1):
        packed = tl.sum((words >> 4 * i & tl.where(t + i <= frames, 15, 0)) << place)
        path = tl.where(lane == i, bit, path)
        bit -= 2 * (packed >> bit & 3)
    tl.store(states + t + lane, tl.maximum(lowest + (path >> 1), 0), (lane < CHUNK) & (t + lane < frames) & exists)
    return tl.maximum(lowest + (bit >> 1), 0)


@triton.jit
def walk_back(
    steps: tl.tensor, stride: tl.tensor, first: tl.tensor, states: tl.tensor,
    state: tl.tensor, start: tl.tensor, chunks: tl.tensor, frames: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Follow the steps of some chunks, whose lanes begin at `first`, back to frame `start`.

    The 32 lanes behind the path hold it for four chunks. They are loaded three ahead, so no frame waits for memory.
    """
    steps += tl.cast(chunks - 1, tl.int64) * stride - first
    ahead: "tuple[Behind, ...]" = ()
    for j in tl.static_range(3):
        ahead = ahead + (_lanes_behind(steps - j * stride, state, first, j < chunks),)
    for done in range(0, chunks, 3):
        now, ahead = ahead, ()
        for j in tl.static_range(3):
            c = chunks - 1 - done - j
            ahead = ahead + (_lanes_behind(steps - 3 * stride, state, first, c >= 3),)
            state = _walk_chunk(now[j], state, states, start + c * CHUNK, frames, c >= 0)
            steps -= stride
    return state
