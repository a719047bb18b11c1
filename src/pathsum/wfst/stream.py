"""A search that is fed its frames a few at a time.

A stream owns its record and its logs, and kernels reach them by address. So a step of thousands of streams spends
almost no Python on each, and a stream that is dropped needs no one told.
"""

import array
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from pathsum import kernels
from pathsum.kernels.wfst.layout import READY, STREAM
from pathsum.wfst.arcs import Array
from pathsum.wfst.hypothesis import Hypothesis, check_width, hypotheses
from pathsum.wfst.partials import Partial, Partials
from pathsum.wfst.paths import Paths
from pathsum.wfst.search import Searches, Store

if TYPE_CHECKING:
    from pathsum.wfst.decoder import Decoder

MAX_FRAMES = 10**9
_FIRST_STEPS = 512


class Stream:
    """One utterance that is being decoded. `Decoder.open` makes it, and `Decoder.advance` feeds it.

    Its memory is freed when it is finished, closed or dropped.
    """

    __slots__ = ("__weakref__", "_address", "_decoder", "_fate", "_log", "_record", "_store", "_symbols")

    def __init__(self, decoder: "Decoder", started: Searches) -> None:
        self._decoder, self._record, self._fate = decoder, started.streams, ""
        self._address = self._record.ctypes.data
        self._store: Store | None = started.stores[0]
        self._log, self._symbols = array.array("i"), array.array("i")
        """The steps that have left the device, and their symbols."""
        self._reserve(self._record[0], _FIRST_STEPS // 2, _FIRST_STEPS // 4)

    def partial(self) -> Partial:
        """The words so far. `Decoder.advance` returns the same for many streams at once."""
        return advance(self._decoder, [self], *self._decoder._no_frames(1))[0]

    def finish(self) -> Hypothesis:
        """End the stream. The result is that of `Decoder.decode` on all its frames."""
        return finish(self._decoder, [self])[0]

    def close(self) -> None:
        """End the stream without a result. It may have ended already."""
        self._end("has been closed")

    def __reduce__(self) -> str:
        raise TypeError("a stream cannot be copied or pickled")

    def _reserve(self, record: Array, steps: int, symbols: int) -> None:
        """Make room for twice so many."""
        for log, size in [(self._log, 6 * steps), (self._symbols, 2 * symbols)]:
            log.frombytes(bytes(4 * max(size - len(log), 0)))
        record["log"], record["log_room"] = self._log.buffer_info()[0], len(self._log) // 3
        record["symbols"], record["symbol_room"] = self._symbols.buffer_info()

    def _end(self, fate: str) -> None:
        self._fate, self._store = self._fate or fate, None
        self._log, self._symbols = array.array("i"), array.array("i")


def _move_records(records: Array, addresses: Array, *, outward: bool) -> None:
    rows = records.view(np.int32).reshape(len(records), STREAM.itemsize // 4)
    kernels.on_host("wfst.cpu_paths").move_records(rows, addresses, outward)


def _gathered(decoder: "Decoder", streams: Sequence[Stream]) -> tuple[Searches, Array]:
    """With their records' addresses."""
    stores = [s._store for s in streams if type(s) is Stream and s._decoder is decoder and s._store is not None]
    for index, stream in enumerate(streams) if len(stores) < len(streams) else ():
        if type(stream) is not Stream:
            raise TypeError(f"streams[{index}] must be a Stream, not {type(stream).__name__}")
        if stream._decoder is not decoder or stream._fate:
            raise ValueError(f"stream {index} {stream._fate or 'belongs to another decoder'}: open a new one")
    addresses, records = np.array([stream._address for stream in streams], np.int64), np.empty(len(streams), STREAM)
    if not np.diff(np.sort(addresses)).all():
        raise ValueError("streams holds one stream twice")
    _move_records(records, addresses, outward=False)
    return Searches(decoder._graph._tables, records, stores), addresses


def advance(decoder: "Decoder", streams: Sequence[Stream], scores: Tensor, lengths: Array) -> Partials:
    searches, addresses = _gathered(decoder, streams)
    records, alphabet = searches.streams, decoder._graph._alphabet
    for index in np.flatnonzero(records["frame"] + lengths > MAX_FRAMES).tolist():
        raise ValueError(f"stream {index} would have more than {MAX_FRAMES:,} frames: finish it, and open a new one")
    try:
        best, released = searches.advance(scores, lengths, decoder._habits, finish=False)
        steps, symbols = records["logged"] + released, records["symbol_count"] + 2 * released
        for index in np.flatnonzero((steps > records["log_room"]) | (symbols > records["symbol_room"])).tolist():
            streams[index]._reserve(records[index], steps[index], symbols[index])
        tails, notes = np.empty(2 * len(best.steps), np.int32), np.empty((3, len(streams)), np.int64)
        kernels.on_host("wfst.cpu_paths").follow(
            records, *best, released, alphabet.roles, alphabet.columns, tails, notes
        )
        _move_records(records, addresses, outward=True)
    except BaseException:  # The device may have moved on from what the records say.
        for stream in streams:
            stream._end("was in a call that did not complete")
        raise
    return Partials(decoder._graph._vocabulary, records, [stream._symbols for stream in streams], tails, notes)


def finish(decoder: "Decoder", streams: Sequence[Stream]) -> list[Hypothesis]:
    searches, _ = _gathered(decoder, streams)
    check_width(searches.streams)
    if not streams:
        return []
    try:
        tails, _ = searches.advance(*decoder._no_frames(len(streams)), decoder._habits, finish=True)
        logged = searches.streams["logged"] * (searches.streams["status"] == READY)
        logs = (
            np.frombuffer(s._log, np.int32, 3 * count).reshape(-1, 3) for s, count in zip(streams, logged, strict=True)
        )
        parts = zip(logs, np.split(tails.steps, np.cumsum(tails.counts)[:-1]), strict=True)
        best = Paths(np.concatenate([part for pair in parts for part in pair]), logged + tails.counts)
    finally:
        for stream in streams:
            stream._end("has finished")
    return hypotheses(decoder._graph, searches, best, decoder._lattice_beam)
