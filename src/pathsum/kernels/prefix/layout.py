"""What both back ends of the prefix search share.

A *prefix* is a sequence of tokens without blanks. The beam knows one by a 64-bit hash, its *key*, and sums its paths in
two *states*: those that end in a blank, and those that end in its last token. State `2 * slot + 1` is the latter.

In each frame every prefix either stays as it is, or is extended by one of the frame's best tokens. An extension that is
in the beam already adds to that prefix. The best of these candidates are the next beam, in order. Among equals, those
that stay come first, then the better token (the lower id, if they tie), and then the earlier slot.

Each state notes which state gave it most of its probability. At the end of a chunk, those back-pointers give its tokens
and their frames. Only the beam is kept between chunks.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

SLOT = np.dtype(
    [(name, np.float64) for name in ("blank_score", "token_score", "fusion_score")]
    + [(name, np.int64) for name in ("key", "parent_key", "token", "context", "word", "phrase")],
    align=True,
)
"""A prefix in the beam: its two states' log-probabilities, its last token or −1, and fusion's score and state."""
FIELDS = SLOT.itemsize // 8

EMPTY_PREFIX = 1
"""Its key. Its parent's is 0."""
MIX = 0x5851F42D4C957F2D

STATE_BITS = 15
STATE_MASK = (1 << STATE_BITS) - 1
IS_NEW = 1 << 2 * STATE_BITS
"""A slot's back-pointers are one int32: the sources of its two states, and whether its token begins in this frame."""

MAX_BEAM_SIZE = 1 << STATE_BITS - 1
MAX_GPU_BEAM_SIZE = 128

COUNT, ORIGIN, CARRIED = range(3)
"""A path's summary: its number of new tokens; the state that it left from, or −1 if there is no such path; and for how
many frames that state's last token went on."""


class SearchConfig(NamedTuple):
    blank: int
    num_candidates: int
    """How many of a frame's best tokens are tried, with the blank counted as one."""
    threshold: float
    """A candidate is dropped if it is further than this below the best, before or after fusion scores its token."""
    handicap: float
    """What a prefix loses in rank while a better one has the same future: the same last token and state of fusion."""


class Paths(NamedTuple):
    """For each slot, both its states' paths through a chunk. At the end of the utterance, only the better one's."""

    summaries: NDArray[np.int32]
    """B×K×P×3."""
    tokens: NDArray[np.int32]
    """B×K×P×N×4, last token first: its id, frame, duration, and the bits of its float32 probability."""


def num_candidates(beam_size: int, num_tokens: int) -> int:
    """A beam that is wide enough to hold every prefix tries every token."""
    return min(num_tokens, 16 if beam_size <= 16 else 32 if beam_size <= MAX_GPU_BEAM_SIZE else beam_size)


def first_beams(start: NDArray[np.int32], beam_size: int) -> NDArray[Any]:
    """B×K slots, of which the first holds the empty prefix. A free slot's scores are −inf."""
    beams = np.zeros((len(start), beam_size), SLOT)
    beams["blank_score"][:, 1:] = beams["token_score"] = -np.inf
    beams["key"][:, 0], beams["token"] = EMPTY_PREFIX, -1
    beams["context"], beams["word"], beams["phrase"] = start.T[:, :, None]
    return beams
