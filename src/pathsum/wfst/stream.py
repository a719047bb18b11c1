"""A search that is fed its frames a few at a time."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from pathsum.kernels.searches import READY, STREAM
from pathsum.wfst import partials
from pathsum.wfst.arcs import Array
from pathsum.wfst.hypothesis import Hypothesis, check_width, hypotheses
from pathsum.wfst.partials import Partial, Partials
from pathsum.wfst.paths import Paths
from pathsum.wfst.search import Searches, Store

if TYPE_CHECKING:
    from pathsum.wfst.decoder import Decoder

MOST_FRAMES = 10**9


class Stream:
    """One utterance that is being decoded. `Decoder.open` makes it, and `Decoder.advance` feeds it.

    Its memory is freed when it is finished, closed or dropped.
    """

    __slots__ = ("__weakref__", "_decoder", "_fate", "_record", "_steps", "_store", "_symbols")

    def __init__(self, decoder: "Decoder", started: Searches) -> None:
        self._decoder, self._record, self._fate = decoder, started.streams.tobytes(), ""
        self._store: Store | None = started.stores[0]
        self._steps, self._symbols = bytearray(), list[int]()
        """Of the best path's settled part, which has left the device."""

    def partial(self) -> Partial:
        """The words so far. `Decoder.advance` returns the same for many streams at once."""
        return advance(self._decoder, [self], *self._decoder._no_frames(1))[0]

    def finish(self) -> Hypothesis:
        """End the stream. The result is that of `Decoder.decode` on all its frames."""
        return finish(self._decoder, [self])[0]

    def close(self) -> None:
        """End the stream without a result. It may have ended already."""
        self._end("has been closed")

    def _end(self, fate: str) -> None:
        self._fate, self._store = self._fate or fate, None
        self._steps, self._symbols = bytearray(), list[int]()


def _gathered(decoder: "Decoder", streams: Sequence[Stream]) -> Searches:
    try:
        stores = [stream._store for stream in streams if stream._decoder is decoder and stream._store is not None]
    except AttributeError:
        stores = []
    if len(set(map(id, stores))) < len(streams):
        for index, stream in enumerate(streams):
            if not isinstance(stream, Stream):
                raise TypeError(f"streams[{index}] must be a Stream, not {type(stream).__name__}")
            if stream._decoder is not decoder or stream._fate:
                raise ValueError(f"stream {index} {stream._fate or 'belongs to another decoder'}: open a new one")
        raise ValueError("streams holds one stream twice")
    records = np.frombuffer(bytearray().join([stream._record for stream in streams]), STREAM)
    return Searches(decoder._graph._tables, records, stores)


def _append(buffers: list[Any], items: bytes | list[int], counts: Array) -> None:
    """Give each buffer its own of some items."""
    some, ends = np.flatnonzero(counts), np.cumsum(counts)
    for index, begin, end in zip(some.tolist(), (ends - counts)[some].tolist(), ends[some].tolist(), strict=True):
        buffers[index] += items[begin:end]


def advance(decoder: "Decoder", streams: Sequence[Stream], scores: Tensor, lengths: Array) -> Partials:
    searches, graph = _gathered(decoder, streams), decoder._graph
    for index in np.flatnonzero(searches.streams["frame"] + lengths > MOST_FRAMES):
        raise ValueError(f"stream {index} would have more than {MOST_FRAMES:,} frames: finish it, and open a new one")
    try:
        best, released = searches.advance(scores, lengths, decoder._habits, finish=False)
        news = partials.follow(best, released, searches.streams, graph._alphabet)
        said = [stream._symbols for stream in streams]
        _append([stream._steps for stream in streams], news.released_steps.tobytes(), 12 * released)
        _append(said, news.released_symbols.tolist(), news.released_counts)
        data, size = searches.streams.tobytes(), STREAM.itemsize
        for begin, stream in zip(range(0, len(data), size), streams, strict=True):
            stream._record = data[begin : begin + size]
    except BaseException:  # The device may have moved on from what the records say.
        for stream in streams:
            stream._end("was in a call that did not complete")
        raise
    return Partials(graph, searches.streams, said, news)


def finish(decoder: "Decoder", streams: Sequence[Stream]) -> list[Hypothesis]:
    searches = _gathered(decoder, streams)
    check_width(searches.streams)
    if not streams:
        return []
    try:
        tails, _ = searches.advance(*decoder._no_frames(len(streams)), decoder._habits, finish=True)
        is_alive, own = searches.streams["status"] == READY, np.split(tails.steps, np.cumsum(tails.counts)[:-1])
        whole = [
            np.concatenate([np.frombuffer(stream._steps if alive else b"", np.int32).reshape(-1, 3), tail])
            for stream, alive, tail in zip(streams, is_alive, own, strict=True)
        ]
    finally:
        for stream in streams:
            stream._end("has finished")
    best = Paths(np.concatenate(whole), np.array(list(map(len, whole))))
    return hypotheses(decoder._graph, searches, best, decoder._lattice_beam)
