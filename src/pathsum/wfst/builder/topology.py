"""T: CTC's rule, applied to a graph over tokens: a token may last, blanks may come anywhere, and `x x` is one token.

A state of the result is a state of the graph and the token that may not come next, or none. It either *rests*, with
a loop for that token or the blank, or is *passed* on the way along epsilons. As passed states have no loops, an
epsilon is taken just before the next token, and so each labelling of the frames has one path.

A state with thousands of arcs, copied for each token that may not come next, would cost tokens² arcs. Instead its
copies share blocks of its arcs: those before the forbidden token and those after it are each a few blocks whose
lengths are powers of two.
"""

import numpy as np

from pathsum._core.indexing import ranges
from pathsum.kernels.wfst.layout import ILABEL, NEXTSTATE
from pathsum.wfst.fst import Array, Fst, check_size

MAX_COPIED = 64
"""A state with more arcs than this shares them."""


def _blocks(firsts: Array, cuts: Array, resumes: Array, ends: Array) -> tuple[Array, Array, Array]:
    """Cover each first:cut and resume:end. Returns each block's owner, first arc and length."""
    is_whole = cuts == resumes
    found = [(np.flatnonzero(is_whole), firsts[is_whole], (ends - firsts)[is_whole])]
    before, after = np.where(is_whole, 0, cuts - firsts), np.where(is_whole, 0, ends - resumes)
    for length in 1 << np.arange(int((ends - firsts).max(initial=0)).bit_length()):
        owners = np.flatnonzero(before & length)
        found.append((owners, (firsts + (before & -2 * length))[owners], np.full(len(owners), length)))
        owners = np.flatnonzero(after & length)
        found.append((owners, (ends - (after & -length))[owners], np.full(len(owners), length)))
    owners, starts, lengths = map(np.concatenate, zip(*found, strict=True))
    return owners, starts, lengths


def with_ctc(graph: Fst, columns: Array, blank: int) -> Fst:
    """`columns` maps the graph's labels to tokens. Label 1 + c is the plain one for token c."""
    span = int(columns.max()) + 2
    keys = graph.sources.astype(np.int64) * span + columns[graph.arcs[:, ILABEL]] + 1
    order = np.argsort(keys, kind="stable")
    keys, arcs = keys[order], graph.arcs[order]
    # Each state's epsilons come first, and then its other arcs by token.
    epsilons, readers = (np.searchsorted(keys, np.arange(len(graph.finals) + 1) * span + i) for i in (0, 1))
    arrivals = arcs[:, NEXTSTATE].astype(np.int64) * span + keys % span

    def along_epsilons(pairs: Array) -> tuple[Array, Array, Array]:
        counts = (readers - epsilons)[pairs // span]
        owners, taken = np.repeat(np.arange(len(pairs)), counts), ranges(epsilons[pairs // span], counts)
        return owners, taken, arrivals[taken] + pairs[owners] % span

    resting = np.unique(arrivals[keys % span > 0])
    resting = np.union1d(resting, np.append(resting // span, graph.start) * span)
    passed, fresh = resting[:0], resting
    while len(fresh := np.setdiff1d(along_epsilons(fresh)[2], passed)):
        passed = np.union1d(passed, fresh)
    pairs = np.concatenate([resting, passed])
    states, forbidden = pairs // span, pairs % span
    firsts, ends = readers[states], epsilons[states + 1]
    cuts, resumes = (np.where(forbidden > 0, np.searchsorted(keys, pairs, side), ends) for side in ("left", "right"))
    shares = (ends - firsts > MAX_COPIED) & (forbidden > 0)
    sharers, starts, lengths = _blocks(firsts[shares], cuts[shares], resumes[shares], ends[shares])
    blocks, block_of = np.unique(starts << 32 | lengths, return_inverse=True)

    copiers = np.flatnonzero(~shares)
    owners = np.concatenate([copiers, copiers, len(pairs) + np.arange(len(blocks))])
    counts = np.concatenate([(cuts - firsts)[copiers], (ends - resumes)[copiers], blocks & 0xFFFFFFFF])
    check_size(len(pairs) + len(blocks), int(counts.sum()))
    copied = ranges(np.concatenate([firsts[copiers], resumes[copiers], blocks >> 32]), counts)
    leavers, taken, reached = along_epsilons(pairs)
    rests, on_token = np.arange(len(resting)), np.flatnonzero(resting % span)
    after_blank = np.searchsorted(resting, resting - resting % span)

    def plain(labels: Array | int, count: int) -> Array:
        made = np.zeros((count, 4), np.int32)
        made[:, ILABEL] = labels
        return made

    groups = [
        (on_token, plain(forbidden[on_token], len(on_token)), on_token),
        (rests, plain(blank + 1, len(rests)), after_blank),
        (np.repeat(owners, counts), arcs[copied], np.searchsorted(resting, arrivals)[copied]),
        (leavers, arcs[taken], len(resting) + np.searchsorted(passed, reached)),
        (np.flatnonzero(shares)[sharers], plain(0, len(sharers)), len(pairs) + block_of),
    ]
    sources, table, destinations = map(np.concatenate, zip(*groups, strict=True))
    table[:, NEXTSTATE] = destinations
    finals = np.append(graph.finals[states], np.full(len(blocks), np.inf))
    return Fst(sources, table, finals, int(np.searchsorted(resting, graph.start * span)))
