"""What a search returns."""

import dataclasses
import math

import numpy as np

from pathsum.kernels.wfst.layout import NAN_SCORE, READY, TOO_WIDE, Paths
from pathsum.wfst import paths, search
from pathsum.wfst.fst import Array
from pathsum.wfst.lattice import Lattice
from pathsum.wfst.lattice.links import ForwardLinks
from pathsum.wfst.lattice.raw import Scales
from pathsum.wfst.paths import Sentence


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


def hypotheses(done: search.SearchBatch, best: Paths) -> list[Hypothesis]:
    """For streams that have finished."""
    graph, streams, lattice_beam = done.context.graph, done.streams, done.context.lattice_beam
    is_alive = streams["status"] == READY
    is_final = is_alive & (streams["best_final_cost"] < math.inf)
    costs = streams["cost_offset"] + np.where(is_final, streams["best_final_cost"], streams["best_cost"])
    costs[~is_alive] = np.where(streams["status"][~is_alive] == NAN_SCORE, math.nan, math.inf)
    counts = streams[
        ["frame", "skipped_frames", "total_tokens", "peak_tokens", "total_arcs", "repeated_frames"]
    ].tolist()
    path_words = paths.read(best, streams["frame"], graph.word_table)
    scales = Scales(float(streams["acoustic_scale"][0]), 1.0, float(streams["word_penalty"][0]))
    found, ends = [], zip(costs.tolist(), is_final.tolist(), streams["skipped_score"].tolist(), strict=True)
    for path, buffers, count, (cost, final, skipped) in zip(path_words, done.stream_buffers, counts, ends, strict=True):
        bonus, lattice = (
            sum(buffers.boost.bonuses.get(word, 0.0) for word in path.words) if buffers.boost else 0.0,
            None,
        )
        if lattice_beam is not None:
            host_links, boost = buffers.host_links if math.isfinite(cost) else (), buffers.boost
            links = ForwardLinks(
                graph, host_links, scales, lattice_beam, reached_final=final, skipped_score=skipped, boost=boost
            )
            lattice = Lattice(links, scales)
        sentence = path.for_users(graph.word_table)
        found.append(Hypothesis(*sentence, cost + bonus, bonus, final, Statistics(*count), lattice))
    return found
