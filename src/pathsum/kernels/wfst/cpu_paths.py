"""Best paths that have come to the host: joining their pieces, and finding their words.

A path is steps, and a step is a label, a word and a first frame. A step that reads a score lasts until the next such
step, so skipped frames belong to the blank before them. A path's *symbols* are its word ids, with −1 − column for each
token of an unknown word.
"""

import numpy as np

from pathsum.kernels.common.cpu.launch import Array, kernel, step
from pathsum.kernels.common.cpu.memory import rows_at
from pathsum.kernels.wfst.layout import BEGINS_WORD, ENDS_WORD, SILENT, SPELLS, Paths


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
def _segments(path: Array, roles: Array, columns: Array, starts: Array, ends: Array, word_starts: Array) -> int:
    """Find the steps that begin a word by their roles. A token that only lasts longer begins none."""
    count, last, is_apart = 0, 0, True
    for i in range(len(path)):
        role = roles[path[i, 0]]
        is_apart |= role & ENDS_WORD != 0
        if role & SILENT == 0:
            is_new = columns[path[i, 0]] != columns[path[last, 0]] or starts[i] != ends[last]
            if is_apart or (is_new and role & BEGINS_WORD):
                word_starts[count], count = i, count + 1
            last, is_apart = i, False
    return count


@kernel
def read_paths(
    paths: Paths, frames: Array, tables: tuple[Array, ...], outputs: tuple[Array, ...], scratch: Array
) -> None:
    """Fill in each frame's label, and for each word its id, its span, and where its columns in `spelled` end.

    A determinised graph puts a word's label anywhere inside it. So where a path has as many segments as words, they
    pair up in order. Otherwise a word takes the segment that its label is in, and words that share one split it at
    their labels. A word without a token sits where its label is.
    """
    (steps, counts), (columns, roles, public), (labels, words, word_counts, spelled) = paths, tables, outputs
    starts, ends, word_starts, places, owned = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4]
    step_at = frame_at = word_at = spelled_at = 0
    for b in range(len(counts)):
        path = steps[step_at : step_at + counts[b]]
        _times(path, frames[b], public, labels[frame_at:], starts, ends)
        segments, count, segment = _segments(path, roles, columns, starts, ends, word_starts), 0, 0
        word_starts[segments] = word_starts[segments + 1] = len(path)
        for i in range(len(path)):
            segment += word_starts[segment + 1] == i
            places[count], owned[count] = i, segment
            count += path[i, 1] != 0
        for k in range(count):
            segment = k if count == segments else owned[k]
            first, last = word_starts[segment], word_starts[segment + 1]
            if count != segments and k > 0 and owned[k - 1] == owned[k]:
                first = places[k]
            if count != segments and k + 1 < count and owned[k + 1] == owned[k]:
                last = places[k + 1]
            start, end, has_token = starts[places[k]], starts[places[k]], False
            for i in range(first, last):
                if roles[path[i, 0]] & SILENT == 0:
                    start, end, has_token = start if has_token else starts[i], ends[i], True
                if roles[path[i, 0]] & SPELLS:
                    spelled[spelled_at], spelled_at = columns[path[i, 0]], spelled_at + 1
            words[0, word_at], words[1, word_at], words[2, word_at] = path[places[k], 1], start, end
            words[3, word_at], word_at = spelled_at, word_at + 1
        word_counts[b], step_at, frame_at = count, step_at + counts[b], frame_at + frames[b]


@kernel
def update_partials(
    streams: Array, paths: Paths, released: Array, tables: tuple[Array, ...], tails: Array, summary: Array
) -> None:
    """Store the released steps of live streams, and put the other steps' symbols in `tails`.

    `summary` gets three rows: where each tail ends, the stable words, and the frame after the last that is not silent.
    The first step that is not released is fixed too, but may yet last longer.
    """
    (steps, counts), (columns, roles, _) = paths, tables
    at = tail = 0
    for b in range(len(streams)):
        stream = streams[b]
        log = rows_at(stream.steps, stream.step_capacity, 3)
        symbols = rows_at(stream.symbols, 1, stream.symbol_capacity)[0]
        num_words, is_spelling, speech_end, stable = stream.num_words, stream.is_spelling, stream.speech_end, 0
        for i in range(counts[b]):
            label, word, role = steps[at + i, 0], steps[at + i, 1], roles[steps[at + i, 0]]
            if label and speech_end < 0:
                speech_end = steps[at + i, 2]
            if role & SILENT == 0:
                speech_end = -1
            if role & (SPELLS | BEGINS_WORD | ENDS_WORD):
                is_spelling = np.int64(role & SPELLS != 0)
            num_words += word != 0
            target, count = (symbols, stream.num_symbols) if i < released[b] else (tails, tail)
            if word:
                target[count], count = word, count + 1
            if role & SPELLS:
                target[count], count = -1 - columns[label], count + 1
            if i < released[b]:
                log[stream.num_steps, 0], log[stream.num_steps, 1], log[stream.num_steps, 2] = (
                    label,
                    word,
                    steps[at + i, 2],
                )
                stream.num_steps, stream.num_symbols = stream.num_steps + 1, count
                stream.num_words, stream.is_spelling, stream.speech_end = num_words, is_spelling, speech_end
            else:
                tail, stable = count, num_words - is_spelling if i == released[b] else stable
        summary[0, b], summary[1, b], summary[2, b] = tail, stable, stream.frame if speech_end < 0 else speech_end
        at += counts[b]
