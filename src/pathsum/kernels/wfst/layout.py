"""A WFST search as both back ends see it: the graph's tables, and one record for each stream.

A frame makes *candidates*: first one for each arc that leaves a token and reads a score, then, round by round, one
for each epsilon arc that leaves a winner of the round before. Of the candidates that reach one state the cheapest
wins, and of equal ones the first. The winners that survive pruning are the next tokens, in the same order. Nothing
here depends on timing or on a buffer's size, and every sum is in float32, so the back ends agree to the bit.

A stream's *history* is rows of four int32. Its nodes come first, then its tokens:
    node:  parent, arc, frame, a mark for the collector. A run of one self-loop is one node.
    token: state, cost, node. A state below 0 is a pruned token, there only as the source of an epsilon arc.

For a lattice, a stream also keeps *links*: the candidates that reached a token within the lattice beam of its winner.
They are six int32 columns, in the order in which they were made.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]


class GraphTensors(NamedTuple):
    """A graph of S states. State S is added to it: its one arc leads to the start, and reading it is frame −1."""

    arc_offsets: Tensor
    """2S + 3: entry 2s is the first arc of state s, and entry 2s + 1 its first epsilon. Its epsilons come last."""
    arcs: Tensor
    """A×4, as OpenFst stores them: ilabel, olabel (the word), the bits of the weight, nextstate."""
    finals: Tensor
    """S: the cost of ending in each state."""
    columns: Tensor
    """The column of the scores that each label reads."""


class Paths(NamedTuple):
    """Several paths on the host, concatenated."""

    steps: Array
    """Rows of input label, word and first frame."""
    counts: Array

    def path_ids(self) -> Array:
        return np.repeat(np.arange(len(self.counts)), self.counts)


ILABEL, OLABEL, WEIGHT, NEXTSTATE = range(4)
SILENT, ENDS_WORD, BEGINS_WORD, SPELLS = 1, 2, 4, 8
"""A label's roles. A silent one is no part of a word; one that spells gives its token to an unknown word."""

GROUP, SOURCE, TARGET, ARC, SLACK, SCORE = range(LINK_COLUMNS := 6)
"""A link's group is twice its frame, plus 1 if it is an epsilon. It joins two tokens, by their places: both of this
frame for an epsilon, otherwise from the frame before. Its slack is its cost above the winner's. A last group leads from
the final tokens to one end; there the arc is the token's state."""
ALIVE = 1 << 30
"""Marks a link's target while the links are pruned."""

READY, SCRATCH_FULL, HISTORY_FULL, LINKS_FULL, NO_TOKENS, NAN_SCORE, TOO_WIDE = range(7)
"""A stream's status. After a full buffer it is as it was before that frame. The last three are for good."""

CONFIG = {
    "beam": "f8",
    "max_active": "i8",
    "min_active": "i8",
    "lattice_beam": "f8",  # −1 without a lattice.
    "acoustic_scale": "f8",
    "word_penalty": "f8",
    "blank": "i8",  # Its column, if frames are to be skipped, or −1.
    "blank_threshold": "f8",  # The log-probability above which a frame is read as a blank.
}
"""The decoder's options, which kernels only read."""

SEARCH_STATE = {
    "status": "i8",
    "frame": "i8",  # The next one to read.
    "cost_offset": "f8",  # Taken out of the tokens' costs, which so stay small and precise.
    "adaptive_beam": "f8",  # As in Kaldi: the beam for making the next frame's candidates.
    "was_blank": "i8",  # The last frame was above the threshold.
    "skipped_score": "f8",  # The blank's, summed over the skipped frames.
    "best_cost": "f8",  # Among the tokens, without and with their final weights.
    "best_final_cost": "f8",
}
"""What a stream carries from frame to frame."""

BUFFERS = {
    "boosts": "i8",  # Rows of a word and the bits of its bonus, in the order of the words.
    "num_boosts": "i8",
    "history": "i8",
    "history_capacity": "i8",
    "num_nodes": "i8",
    "num_tokens": "i8",
    "links": "i8",
    "link_capacity": "i8",  # 0 without a lattice.
    "num_links": "i8",
    "first_link": "i8",  # The host has taken those before it.
    "finalized_links": "i8",  # After pruning, how many are old enough for the host to take.
}
"""The addresses of three buffers on the device, each followed by its sizes. The host owns the memory."""

CALL = {
    "batch_index": "i8",
    "first_frame": "i8",  # The frame that scores[batch_index, 0] holds.
    "end_frame": "i8",  # The first that is not to be read.
    "finalize": "i8",  # The utterance ends there.
    "path_end": "i8",  # The row of the output at which the best path ends.
    "path_capacity": "i8",
    "path_length": "i8",
    "released": "i8",  # How many of its first steps all tokens share, and so have left the history.
}
"""The work of one call. Its last two are results."""

STATISTICS = dict.fromkeys(
    ("skipped_frames", "total_tokens", "peak_tokens", "total_arcs", "repeated_frames", "peak_candidates"), "i8"
)

PARTIAL_RESULT = {
    "steps": "i8",
    "step_capacity": "i8",
    "num_steps": "i8",
    "symbols": "i8",
    "symbol_capacity": "i8",
    "num_symbols": "i8",
    "num_words": "i8",
    "is_spelling": "i8",  # The last word is unknown, and may go on.
    "speech_end": "i8",  # The frame after the last one that was not silent, or −1 if that was the last step.
}
"""What a live stream has released: `steps` and `symbols` are addresses on the host."""

STREAM = np.dtype(list((CONFIG | SEARCH_STATE | BUFFERS | CALL | STATISTICS | PARTIAL_RESULT).items()))
"""A stream's record. Each field has 8 bytes, so a batch goes to a GPU and back as one int64 tensor."""

FINALIZE_AFTER = 256
"""Frames after which pruning would take little more from a link's frame."""

BEAM_DELTA = 0.5
"""Kaldi's beam_delta: how much wider than a beam set by max_active or min_active the next frame looks."""

RANK_BASE = 16.0
RANK_ZERO = int(np.float32(RANK_BASE).view(np.int32))
"""A winner's rank is the bits of (cost − best + RANK_BASE), less those of RANK_BASE: even steps across a usual
beam, and growing ones beyond it, so that a histogram of ranks suits any range."""
LOSER = 2**31 - 1
"""The rank of a candidate that lost, or lies outside the beam."""
BINS = 256
HASH = 0x9E3779B1
