"""A search that is fed its frames a few at a time.

A stream owns its record and its steps, and kernels reach them by address. So a step of thousands of streams spends
almost no Python on each, and a stream that is dropped needs no one told.
"""

# The functions below are Stream's methods for a batch.
# ruff: noqa: SLF001

import array
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from pathsum import kernels
from pathsum.kernels.wfst.layout import READY, STREAM, Paths
from pathsum.wfst.fst import Array
from pathsum.wfst.hypothesis import Hypothesis, check_width, hypotheses
from pathsum.wfst.lattice import silence
from pathsum.wfst.partials import Partial, Partials
from pathsum.wfst.search import Buffers, Context, SearchBatch

MAX_FRAMES = 10**9
_FIRST_STEPS = 512


class Stream:
    """One utterance that is being decoded. `Decoder.open` makes it, and `Decoder.advance` feeds it.

    Its memory is freed when it is finished, closed or dropped.
    """

    __slots__ = ("__weakref__", "_address", "_buffers", "_context", "_end_reason", "_record", "_steps", "_symbols")

    def __init__(self, started: SearchBatch) -> None:
        self._context, self._record, self._end_reason = started.context, started.streams, ""
        self._address = self._record.ctypes.data
        self._buffers: Buffers | None = started.stream_buffers[0]
        self._steps, self._symbols = array.array("i"), array.array("i")
        """The steps that have left the device, and their symbols."""
        self._reserve(self._record[0], _FIRST_STEPS // 2, _FIRST_STEPS // 4)

    def partial(self) -> Partial:
        """The words so far. `Decoder.advance` returns the same for many streams at once."""
        return advance(self._context, [self], *self._context.no_frames(1))[0]

    def finish(self) -> Hypothesis:
        """End the stream. The result is that of `Decoder.decode` on all its frames."""
        return finish(self._context, [self])[0]

    def close(self) -> None:
        """End the stream without a result. It may have ended already."""
        self._end("has been closed")

    def __reduce__(self) -> str:
        raise TypeError("a stream cannot be copied or pickled")

    def _reserve(self, record: Array, steps: int, symbols: int) -> None:
        """Double the capacity that these counts need."""
        for table, size in [(self._steps, 6 * steps), (self._symbols, 2 * symbols)]:
            table.frombytes(bytes(4 * max(size - len(table), 0)))
        record["steps"], record["step_capacity"] = self._steps.buffer_info()[0], len(self._steps) // 3
        record["symbols"], record["symbol_capacity"] = self._symbols.buffer_info()

    def _end(self, reason: str) -> None:
        self._end_reason, self._buffers = self._end_reason or reason, None
        self._steps, self._symbols = array.array("i"), array.array("i")


def _move_records(records: Array, addresses: Array, *, outward: bool) -> None:
    rows = records.view(np.int32).reshape(len(records), STREAM.itemsize // 4)
    kernels.on_host("wfst.cpu_paths").move_records(rows, addresses, outward)


def _gather(context: Context, streams: Sequence[Stream]) -> tuple[SearchBatch, Array]:
    """With their records' addresses."""
    buffers = [s._buffers for s in streams if type(s) is Stream and s._context is context and s._buffers is not None]
    for index, stream in enumerate(streams) if len(buffers) < len(streams) else ():
        if type(stream) is not Stream:
            raise TypeError(f"streams[{index}] must be a Stream, not {type(stream).__name__}")
        if stream._context is not context or stream._end_reason:
            raise ValueError(f"stream {index} {stream._end_reason or 'belongs to another decoder'}: open a new one")
    addresses, records = np.array([stream._address for stream in streams], np.int64), np.empty(len(streams), STREAM)
    if not np.diff(np.sort(addresses)).all():
        raise ValueError("streams holds one stream twice")
    _move_records(records, addresses, outward=False)
    return SearchBatch(context, records, buffers), addresses


def _thin_silences(batch: SearchBatch, speech_ends: Array, lengths: Array) -> None:
    """Every so many frames, bring the links of a long silence to the host, and thin them there."""
    frames, is_alive = batch.streams["frame"], batch.streams["status"] == READY
    is_due = (frames - speech_ends > silence.MIN_FRAMES) & (frames % silence.SPARED_FRAMES < lengths)
    batch.prune_links(due := np.flatnonzero(is_due & is_alive))
    for index in due.tolist():
        buffers = batch.stream_buffers[index]
        buffers.host_links = silence.thinned(buffers.host_links, speech_ends[index], batch.context.graph)


def advance(context: Context, streams: Sequence[Stream], scores: Tensor, lengths: Array) -> Partials:
    batch, addresses = _gather(context, streams)
    records, word_table = batch.streams, context.graph.word_table
    for index in np.flatnonzero(records["frame"] + lengths > MAX_FRAMES).tolist():
        raise ValueError(f"stream {index} would have more than {MAX_FRAMES:,} frames: finish it, and open a new one")
    try:
        best, released = batch.advance(scores, lengths, finish=False)
        steps, symbols = records["num_steps"] + released, records["num_symbols"] + 2 * released
        is_full = (steps > records["step_capacity"]) | (symbols > records["symbol_capacity"])
        for index in np.flatnonzero(is_full).tolist():
            streams[index]._reserve(records[index], steps[index], symbols[index])
        tails, summary = np.empty(2 * len(best.steps), np.int32), np.empty((3, len(streams)), np.int64)
        kernels.on_host("wfst.cpu_paths").update_partials(
            records, best, released, word_table.alphabet.tables, tails, summary
        )
        if context.lattice_beam is not None:
            _thin_silences(batch, summary[2], lengths)
        _move_records(records, addresses, outward=True)
    except BaseException:  # The device may have moved on from what the records say.
        for stream in streams:
            stream._end("was in a call that did not complete")
        raise
    return Partials(word_table, records, [stream._symbols for stream in streams], tails, summary)


def finish(context: Context, streams: Sequence[Stream]) -> list[Hypothesis]:
    batch, _ = _gather(context, streams)
    check_width(batch.streams)
    if not streams:
        return []
    try:
        tails, _ = batch.advance(*context.no_frames(len(streams)), finish=True)
        num_steps = batch.streams["num_steps"] * (batch.streams["status"] == READY)
        released = (
            np.frombuffer(s._steps, np.int32, 3 * count).reshape(-1, 3)
            for s, count in zip(streams, num_steps, strict=True)
        )
        parts = zip(released, np.split(tails.steps, np.cumsum(tails.counts)[:-1]), strict=True)
        best = Paths(np.concatenate([part for pair in parts for part in pair]), num_steps + tails.counts)
    finally:
        for stream in streams:
            stream._end("has finished")
    return hypotheses(batch, best)
