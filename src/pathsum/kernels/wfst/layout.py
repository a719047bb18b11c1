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

from typing import NamedTuple

import numpy as np
from torch import Tensor


class Tables(NamedTuple):
    """A graph of S states. State S is added to it: its one arc leads to the start, and reading it is frame −1."""

    bounds: Tensor
    """2S + 3: state s has the arcs from bounds[2s]; its epsilons run from bounds[2s + 1] to bounds[2s + 2]."""
    arcs: Tensor
    """A×4, as OpenFst stores them: label, word, the bits of the weight, destination."""
    finals: Tensor
    """S: the cost of ending in each state."""
    columns: Tensor
    """The column of the scores that each label reads."""


LABEL, WORD, WEIGHT, DESTINATION = range(4)
SILENT, ENDS_WORD, BEGINS_WORD, SPELLS = 1, 2, 4, 8
"""A label's roles. A silent one is no part of a word; one that spells gives its token to an unknown word."""

GROUP, SOURCE, TARGET, ARC, SLACK, SCORE = range(LINK_COLUMNS := 6)
"""A link's group is twice its frame, plus 1 if it is an epsilon. It joins two tokens, by their places: both of this
frame for an epsilon, otherwise from the frame before. Its slack is its cost above the winner's. A last group leads from
the final tokens to one end; there the arc is the token's state."""
ALIVE = 1 << 30
"""Marks a link's target while the links are pruned."""

READY, SCRATCH_FULL, HISTORY_FULL, LINKS_FULL, NO_TOKENS, NOT_A_NUMBER, TOO_WIDE = range(7)
"""A stream's status. After a full buffer it is as it was before that frame. The last three are for good."""

STREAM = np.dtype(
    [
        # The options.
        ("beam", "f8"),
        ("scale", "f8"),
        ("penalty", "f8"),
        ("max_active", "i8"),
        ("min_active", "i8"),
        ("blank", "i8"),  # Its column, if frames are to be skipped, or −1.
        ("sure_above", "f8"),
        ("lattice_beam", "f8"),
        ("boosts", "i8"),  # The address of rows of a word and the bits of its bonus, in the order of the words.
        ("boost_count", "i8"),
        # The search.
        ("status", "i8"),
        ("frame", "i8"),
        ("offset", "f8"),  # Taken out of the tokens' costs, which so stay small and precise.
        ("width", "f8"),  # The beam for making candidates: Kaldi's adaptive beam.
        ("was_sure", "i8"),
        ("history", "i8"),  # Its address.
        ("room", "i8"),
        ("nodes", "i8"),
        ("tokens", "i8"),
        ("links", "i8"),  # Their address.
        ("link_room", "i8"),  # 0 without a lattice.
        ("link_first", "i8"),  # The host has taken those before it.
        ("link_count", "i8"),
        ("ripe", "i8"),  # After pruning, how many links are old enough for the host to take.
        ("skipped_score", "f8"),
        # This call's work: frame `first` is scores[row, 0], and frame `end` is not to be read.
        ("row", "i8"),
        ("first", "i8"),
        ("end", "i8"),
        ("finishing", "i8"),
        # The best path, which ends at row `path_end` of the output. Its first `released` steps have left the history.
        ("path_end", "i8"),
        ("path_room", "i8"),
        ("path_length", "i8"),
        ("released", "i8"),
        ("lowest", "f8"),
        ("lowest_final", "f8"),
        # Counts.
        ("kept", "i8"),
        ("followed", "i8"),
        ("most_kept", "i8"),
        ("most_made", "i8"),
        ("skipped", "i8"),
        ("repeated", "i8"),
        # The host's notes on the steps that a live stream has released.
        ("log", "i8"),  # Their address.
        ("log_room", "i8"),
        ("logged", "i8"),
        ("symbols", "i8"),  # The address of their symbols.
        ("symbol_room", "i8"),
        ("symbol_count", "i8"),
        ("said", "i8"),  # Words.
        ("is_spelling", "i8"),  # The last of them is unknown, and may go on.
        ("heard_until", "i8"),  # The frame after the last one that was not silent, or −1 if that was the last step.
    ]
)

RIPE_AFTER = 256
"""Frames after which pruning would take little more from a link's frame."""

BEAM_SLACK = 0.5
"""Kaldi's beam_delta: how much wider than a beam set by max_active or min_active the next frame looks."""

RANK_BASE = 16.0
RANK_ZERO = int(np.float32(RANK_BASE).view(np.int32))
"""A winner's rank is the bits of (cost − best + RANK_BASE), less those of RANK_BASE: even steps across a usual
beam, and growing ones beyond it, so that a histogram of ranks suits any range."""
LOSER = 2**31 - 1
"""The rank of a candidate that lost, or lies outside the beam."""
BINS = 256
HASH = 0x9E3779B1
