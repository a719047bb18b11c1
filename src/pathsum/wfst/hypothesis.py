"""What a search returns."""

import dataclasses
import math

import numpy as np

from pathsum.kernels.searches import NOT_A_NUMBER, READY
from pathsum.wfst import paths
from pathsum.wfst.arcs import Array
from pathsum.wfst.graph import Graph


@dataclasses.dataclass(frozen=True)
class Statistics:
    """The work of one search."""

    frames: int
    """How many it read: fewer than it was given only if it failed."""
    skipped_frames: int
    tokens: int
    """Those that survived pruning, summed over the frames."""
    most_tokens: int
    """The most that survived in one frame."""
    arcs: int
    """The arcs that leave those tokens and read a score."""
    repeated_frames: int = dataclasses.field(compare=False)
    """Frames that met a full buffer and were done again. This alone depends on the device and on earlier calls."""


@dataclasses.dataclass(frozen=True)
class Hypothesis:
    """The best path that a search found."""

    words: tuple[int, ...]
    spellings: tuple[str, ...]
    """Each word's name. An unknown word has the spelling that was heard, and a graph without names gives ids."""
    spans: tuple[tuple[int, int], ...]
    """Each word's first frame, and the frame after its last."""
    labels: tuple[int, ...] = dataclasses.field(repr=False)
    """Each frame's input label."""
    cost: float
    """The graph's weights and the word penalties, minus the scaled scores. It is inf if no token survived."""
    reached_final: bool
    statistics: Statistics

    @property
    def text(self) -> str:
        return " ".join(self.spellings)


def hypotheses(graph: Graph, streams: Array, best: paths.Paths) -> list[Hypothesis]:
    """For streams that have finished."""
    is_alive = streams["status"] == READY
    is_final = is_alive & (streams["lowest_final"] < math.inf)
    costs = streams["offset"] + np.where(is_final, streams["lowest_final"], streams["lowest"])
    costs[~is_alive] = np.where(streams["status"][~is_alive] == NOT_A_NUMBER, math.nan, math.inf)
    counts = streams[["frame", "skipped", "kept", "most_kept", "followed", "repeated"]].tolist()
    readings = paths.read(best, streams["frame"], graph._alphabet, graph._words)
    return [
        Hypothesis(*reading, cost, final, Statistics(*count))
        for reading, cost, final, count in zip(readings, costs.tolist(), is_final.tolist(), counts, strict=True)
    ]
