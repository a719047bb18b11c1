"""Keeping a live stream's lattice level in a long silence.

There each open path adds a link for its blank at every frame, and an unlikely token could have come at any of them.
So of the links that lose at their state, only each arc's best is kept: the others are the same words at other times.
Then a run of frames that hold nothing but self-loops becomes one frame, like a run of skipped blanks.
"""

import numpy as np

from pathsum import kernels
from pathsum.kernels.wfst import layout
from pathsum.kernels.wfst.layout import ARC, GROUP, SCORE, SLACK, SOURCE, TARGET
from pathsum.wfst.fst import Array, weights_of
from pathsum.wfst.graph import Graph

MIN_FRAMES, SPARED_FRAMES = 1024, 256
"""A silence is long after so many frames. Its first are left alone, because the last word's rivals meet in them."""


def nodes_of(links: Array) -> tuple[Array, Array]:
    """A key for each link's source and target, which grows with its frame."""
    groups = links[GROUP].astype(np.int64)
    layers = np.cumsum(np.diff(groups >> 1, prepend=-2) != 0)
    return (layers - 1 + (groups & 1)) << 32 | links[SOURCE], layers << 32 | links[TARGET]


def _is_idle(links: Array, graph: Graph) -> Array:
    """Which links are self-loops that say nothing and cost nothing."""
    fst, own = graph.fst, links[ARC]
    arcs = fst.arcs[own]
    states = 2 * arcs[:, layout.NEXTSTATE].astype(np.int64)
    is_loop = (fst.arc_offsets[states] <= own) & (own < fst.arc_offsets[states + 1])
    is_silent = graph.word_table.alphabet.roles[arcs[:, layout.ILABEL]] & layout.SILENT != 0
    is_idle: Array = is_loop & is_silent & (arcs[:, layout.OLABEL] == 0) & (weights_of(arcs) == 0)
    return is_idle


def _without_other_timings(links: Array, is_idle: Array) -> Array:
    """A tie with a self-loop counts as a loss."""
    slacks, targets = links[SLACK].view(np.float32), nodes_of(links)[1]
    stays = is_idle & (slacks == 0)
    is_kept = stays | ((slacks == 0) & ~np.isin(targets, targets[stays]))
    losers = np.flatnonzero(~is_kept)
    losers = losers[slacks[losers].argsort(kind="stable")]
    is_kept[losers[np.unique(links[ARC, losers], return_index=True)[1]]] = True
    return links[:, is_kept]


def _without_dead_ends(links: Array) -> Array:
    keys, nodes = np.unique(np.concatenate(nodes_of(links)), return_inverse=True)
    sources, targets = nodes.reshape(2, -1)
    costs = np.where(keys >> 32 == keys[-1] >> 32, 0, np.inf)
    backward = (each[::-1].astype(np.int64) for each in (links[GROUP], targets, sources))
    kernels.on_host("wfst.cpu_nbest").distances(*backward, np.zeros(len(targets)), costs)
    return links[:, costs[targets] == 0]


def _with_idle_frames_merged(links: Array, is_idle: Array) -> Array:
    """All the frames of such a run have the same arcs. The first takes their scores, and the last one's targets."""
    layers = nodes_of(links)[1] >> 32
    is_busy = np.bincount(layers, ~is_idle) > 0
    runs = np.cumsum(is_busy | np.roll(is_busy, 1))[layers]
    keys = np.where(is_busy[layers], -1 - np.arange(len(layers)), runs << 32 | links[ARC])
    _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
    merged = links[:, firsts]
    merged[TARGET] = links[TARGET, len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1]]
    merged[SCORE] = np.bincount(places, links[SCORE].view(np.float32)).astype(np.float32).view(np.int32)
    return merged[:, firsts.argsort()]


def thinned(pieces: tuple[Array, ...], speech_end: int, graph: Graph) -> tuple[Array, ...]:
    """A stream's links on the host, whose best path has been silent since that frame."""
    first, count = 2 * (speech_end + SPARED_FRAMES), len(pieces)
    while count and (not pieces[count - 1].size or pieces[count - 1][GROUP, -1] >= first):
        count -= 1
    if count == len(pieces):
        return pieces
    links = np.concatenate(pieces[count:], 1)
    before, quiet = np.split(links, [np.searchsorted(links[GROUP], first)], 1)
    if quiet.size:
        quiet = _without_dead_ends(_without_other_timings(quiet, _is_idle(quiet, graph)))
        quiet = _with_idle_frames_merged(quiet, _is_idle(quiet, graph))
    return *pieces[:count], *(part.copy() for part in (before, quiet) if part.size)
