"""Best paths that have come to the host: joining their pieces, and finding their words.

A path is steps, and a step is a label, a word and a first frame. A step that reads a score lasts until the next such
step, so skipped frames belong to the blank before them. A path's *symbols* are its word ids, with −1 − column for each
token of an unknown word.
"""

import numpy as np

from pathsum.kernels.common.cpu.launch import Array, kernel, step
from pathsum.kernels.common.cpu.memory import rows_at
from pathsum.kernels.wfst.layout import BEGINS_WORD, ENDS_WORD, SILENT, SPELLS


@kernel
def append_pieces(steps: Array, ends: Array, which: Array, rows: Array, firsts: Array, counts: Array) -> None:
    """Copy a run of `rows` to the end of each of some paths."""
    for piece in range(len(which)):
        at = ends[which[piece]]
        for i in range(counts[piece]):
            for field in range(3):
                steps[at + i, field] = rows[firsts[piece] + i, field]
        ends[which[piece]] += counts[piece]


@kernel
def move_records(rows: Array, addresses: Array, outward: bool) -> None:
    """Between the rows of a table, and the addresses at which streams keep them."""
    for b in range(len(rows)):
        own = rows_at(addresses[b], 1, rows.shape[1])
        source, target = (rows[b], own[0]) if outward else (own[0], rows[b])
        for i in range(len(source)):
            target[i] = source[i]


@step
def _times(path: Array, frames: int, public: Array, labels: Array, starts: Array, ends: Array) -> None:
    for i in range(len(path) - 1, -1, -1):
        starts[i], ends[i] = path[i, 2] if path[i, 0] else frames, frames
        for frame in range(starts[i], frames):
            labels[frame] = public[path[i, 0]]
        frames = starts[i]


@step
def _segments(path: Array, roles: Array, columns: Array, starts: Array, ends: Array, openers: Array) -> int:
    """Find the steps that begin a word by their roles. A token that only lasts longer begins none."""
    count, last, is_apart = 0, 0, True
    for i in range(len(path)):
        role = roles[path[i, 0]]
        is_apart |= role & ENDS_WORD != 0
        if role & SILENT == 0:
            is_new = columns[path[i, 0]] != columns[path[last, 0]] or starts[i] != ends[last]
            if is_apart or (is_new and role & BEGINS_WORD):
                openers[count], count = i, count + 1
            last, is_apart = i, False
    return count


@kernel
def read_paths(
    steps: Array, counts: Array, frames: Array, roles: Array, columns: Array, public: Array,
    labels: Array, words: Array, word_counts: Array, spelled: Array, scratch: Array,
) -> None:  # fmt: skip
    """Fill in each frame's label, and for each word its id, its span, and where its columns in `spelled` end.

    A determinised graph puts a word's label anywhere inside it. So where a path has as many segments as words, they
    pair up in order. Otherwise a word takes the segment that its label is in, and words that share one part it at
    their labels. A word without a token sits where its label is.
    """
    starts, ends, openers, places, owned = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4]
    step_at = frame_at = word_at = spelled_at = 0
    for b in range(len(counts)):
        path = steps[step_at : step_at + counts[b]]
        _times(path, frames[b], public, labels[frame_at:], starts, ends)
        segments, count, segment = _segments(path, roles, columns, starts, ends, openers), 0, 0
        openers[segments] = openers[segments + 1] = len(path)
        for i in range(len(path)):
            segment += openers[segment + 1] == i
            places[count], owned[count] = i, segment
            count += path[i, 1] != 0
        for k in range(count):
            segment = k if count == segments else owned[k]
            first, last = openers[segment], openers[segment + 1]
            if count != segments and k > 0 and owned[k - 1] == owned[k]:
                first = places[k]
            if count != segments and k + 1 < count and owned[k + 1] == owned[k]:
                last = places[k + 1]
            start, end, is_heard = starts[places[k]], starts[places[k]], False
            for i in range(first, last):
                if roles[path[i, 0]] & SILENT == 0:
                    start, end, is_heard = start if is_heard else starts[i], ends[i], True
                if roles[path[i, 0]] & SPELLS:
                    spelled[spelled_at], spelled_at = columns[path[i, 0]], spelled_at + 1
            words[0, word_at], words[1, word_at], words[2, word_at] = path[places[k], 1], start, end
            words[3, word_at], word_at = spelled_at, word_at + 1
        word_counts[b], step_at, frame_at = count, step_at + counts[b], frame_at + frames[b]


@kernel
def follow(
    streams: Array,
    steps: Array,
    counts: Array,
    released: Array,
    roles: Array,
    columns: Array,
    tails: Array,
    notes: Array,
) -> None:
    """Log the released steps of live streams, and put the other steps' symbols in `tails`.

    `notes` gets three rows: where each tail ends, the stable words, and the frame after the last that is not silent.
    The first step that is not released is settled too, but may yet last longer.
    """
    at = tail = 0
    for b in range(len(streams)):
        stream = streams[b]
        log, symbols = rows_at(stream.log, stream.log_room, 3), rows_at(stream.symbols, 1, stream.symbol_room)[0]
        said, is_spelling, heard_until, stable = stream.said, stream.is_spelling, stream.heard_until, 0
        for i in range(counts[b]):
            label, word, role = steps[at + i, 0], steps[at + i, 1], roles[steps[at + i, 0]]
            if label and heard_until < 0:
                heard_until = steps[at + i, 2]
            if role & SILENT == 0:
                heard_until = -1
            if role & (SPELLS | BEGINS_WORD | ENDS_WORD):
                is_spelling = np.int64(role & SPELLS != 0)
            said += word != 0
            target, count = (symbols, stream.symbol_count) if i < released[b] else (tails, tail)
            if word:
                target[count], count = word, count + 1
            if role & SPELLS:
                target[count], count = -1 - columns[label], count + 1
            if i < released[b]:
                log[stream.logged, 0], log[stream.logged, 1], log[stream.logged, 2] = label, word, steps[at + i, 2]
                stream.logged, stream.symbol_count = stream.logged + 1, count
                stream.said, stream.is_spelling, stream.heard_until = said, is_spelling, heard_until
            else:
                tail, stable = count, said - is_spelling if i == released[b] else stable
        notes[0, b], notes[1, b], notes[2, b] = tail, stable, stream.frame if heard_until < 0 else heard_until
        at += counts[b]
