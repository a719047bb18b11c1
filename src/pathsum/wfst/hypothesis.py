"""What a search returns."""

import dataclasses
import math

import numpy as np

from pathsum.kernels.wfst.layout import NOT_A_NUMBER, READY, TOO_WIDE
from pathsum.wfst import paths, search
from pathsum.wfst.arcs import Array
from pathsum.wfst.graph import Graph
from pathsum.wfst.lattice import Lattice
from pathsum.wfst.links import Links
from pathsum.wfst.paths import Sentence
from pathsum.wfst.trellis import Scales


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
class Hypothesis(Sentence):
    """The best path that a search found. Its cost is inf if no token survived."""

    reached_final: bool
    statistics: Statistics
    lattice: Lattice | None = dataclasses.field(compare=False, repr=False)


def check_width(streams: Array, first: int = 0) -> None:
    for index in np.flatnonzero(streams["status"] == TOO_WIDE):
        raise ValueError(
            f"utterance {first + index} makes more than {search.MAX_SCRATCH:,} tokens in frame "
            f"{streams['frame'][index]}: lower the beam or max_active"
        )


def hypotheses(graph: Graph, done: search.Searches, best: paths.Paths, lattice_beam: float | None) -> list[Hypothesis]:
    """For streams that have finished."""
    streams, found = done.streams, []
    is_alive = streams["status"] == READY
    is_final = is_alive & (streams["lowest_final"] < math.inf)
    costs = streams["offset"] + np.where(is_final, streams["lowest_final"], streams["lowest"])
    costs[~is_alive] = np.where(streams["status"][~is_alive] == NOT_A_NUMBER, math.nan, math.inf)
    counts = streams[["frame", "skipped", "kept", "most_kept", "followed", "repeated"]].tolist()
    readings = paths.read(best, streams["frame"], vocabulary := graph._vocabulary)
    scales = Scales(float(streams["scale"][0]), 1.0, float(streams["penalty"][0]))
    ends = zip(costs.tolist(), is_final.tolist(), streams["skipped_score"].tolist(), strict=True)
    for reading, store, count, (cost, final, skipped) in zip(readings, done.stores, counts, ends, strict=True):
        bonus, lattice = sum(store.boost.bonuses.get(word, 0.0) for word in reading.words) if store.boost else 0.0, None
        if lattice_beam is not None:
            links = Links(
                graph, store.taken if math.isfinite(cost) else (), final, skipped, store.boost, scales, lattice_beam
            )
            lattice = Lattice(links, scales)
        found.append(
            Hypothesis(*reading.for_users(vocabulary), cost + bonus, bonus, final, Statistics(*count), lattice)
        )
    return found
