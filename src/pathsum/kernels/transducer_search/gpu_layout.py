"""The constants of the GPU's search: its tables' fields, and the sizes that it is compiled for."""

import functools
from typing import Any, NamedTuple

import triton.language as tl

from pathsum.kernels.common.gpu.launch import ceil_div, power_of_two
from pathsum.kernels.transducer_search import layout
from pathsum.kernels.transducer_search.layout import SearchConfig, arcs_of


def _constants(names: str) -> list[tl.constexpr]:
    return [tl.constexpr(getattr(layout, name)) for name in names.split()]


SCORE, HASH, FRAME, ENTRY, PARENT, LABEL, JOINED = _constants("SCORE HASH FRAME ENTRY PARENT LABEL JOINED")
FUSION_STATE, HYPOTHESIS_FIELDS = _constants("FUSION_STATE HYPOTHESIS_FIELDS")
FIRST, END, ROUNDS, ENTRIES, UTTERANCE_FIELDS = _constants("FIRST END ROUNDS ENTRIES UTTERANCE_FIELDS")
PREVIOUS, TOKEN, AT, DURATION = _constants("PREVIOUS TOKEN AT DURATION")
CONFIDENCE, ENTRY_FIELDS, HASH_MULTIPLIER = _constants("CONFIDENCE ENTRY_FIELDS HASH_MULTIPLIER")
SLOT, COLUMN, FRAMES, ARC_FIELDS = _constants("SLOT COLUMN FRAMES ARC_FIELDS")

TOKENS, LOG_PROBS, WEIGHTS, DURATIONS, RIVAL, NEXT_STATE, NODE_FIELDS = map(tl.constexpr, (0, 1, 2, 3, 4, 5, 8))
"""A node is a row's state at one frame of its window. It has so many lines of `slots` 32-bit words: its tokens; their
log-probabilities; those with shallow fusion; its durations' log-probabilities; the best weight but for the plain
blank's; and three for each label's next state in shallow fusion."""


class Sizes(NamedTuple):
    """Of the search. A `_block` is the power of two that holds the size before it."""

    vocabulary: int
    blank: int
    blanks: int
    durations: int
    labels: int
    label_block: int
    slots: int
    arcs: int
    arc_block: int
    beam: int
    beam_block: int
    window: int
    lanes: int
    """A row of logits is read so many columns at a time, in `slices` pieces."""
    slices: int
    slice_block: int
    fusion: int
    """The mode of its tables, or 0."""


@functools.lru_cache(256, typed=True)
def as_constants(fields: Any) -> Any:
    """A named tuple for a kernel. Triton takes a field as a block's size only if it is a constant itself."""
    return type(fields)(*map(tl.constexpr, fields))


def window(config: SearchConfig) -> int:
    """The frames that a row is joined with at once. TDT seldom meets a run of blanks, so it takes one."""
    if config.durations:
        return 1
    return 8 if config.vocabulary <= 2048 else 4


def sizes_of(config: SearchConfig, fusion: int) -> Sizes:
    def with_block(size: int) -> tuple[int, int]:
        return size, power_of_two(size, 1, 2**30)

    frames, durations = window(config), len(config.durations)
    lanes = power_of_two(config.vocabulary, 16, 256 if frames == 1 else 128)
    return Sizes(
        config.vocabulary, config.blank, config.blanks, durations, *with_block(config.labels),
        with_block(max(config.blanks + config.labels, durations))[1], *with_block(len(arcs_of(config))),
        *with_block(config.beam_size), frames, lanes, *with_block(ceil_div(config.vocabulary, lanes)), fusion,
    )  # fmt: skip
