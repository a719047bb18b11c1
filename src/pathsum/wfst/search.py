"""The state of a batch of searches, and the loop that takes it through some frames whatever buffers fill."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pathsum import kernels
from pathsum.kernels.wfst.layout import (
    HISTORY_FULL,
    LINK_COLUMNS,
    LINKS_FULL,
    NO_TOKENS,
    READY,
    STREAM,
    TOO_WIDE,
    Tables,
)
from pathsum.wfst.arcs import Array
from pathsum.wfst.boosts import Boost
from pathsum.wfst.paths import Paths

LEAST_SCRATCH = 1 << 14
MAX_SCRATCH = 1 << 26
"""In candidates of one frame."""
LEAST_ROOM = 1 << 13
FIRST_NODES_A_FRAME, FIRST_LINKS_A_FRAME, NARROW_TOKENS = 96, 256, 64
"""Guesses that suit a narrow search. A wide one fills that in a few frames, and so tells its own rate."""


def _power_of_two(count: float) -> int:
    return 1 << max(int(count) - 1, 0).bit_length()


def _plain(records: Array) -> Array:
    """As rows of int64, which numpy copies many times faster than records."""
    return records.view(np.int64).reshape(len(records), STREAM.itemsize // 8)


def _records(rows: Array) -> Array:
    return rows.view(STREAM).reshape(-1)


def _widest(streams: Array) -> int:
    """A stream that has failed needs no room, however wide it was."""
    return int(streams["most_made"].max(initial=0, where=streams["status"] < NO_TOKENS))


@dataclasses.dataclass
class Habits:
    """What a decoder's last search needed, as a guess for its next. No result depends on it."""

    scratch: int = 0
    arcs_a_frame: float = 0.0
    breadth: int = 1
    """It kept as many tokens as so many narrow searches."""

    def learn(self, streams: Array) -> None:
        self.scratch = _power_of_two(_widest(streams) * 1.5)
        frames = max((streams["frame"] - streams["skipped"]).sum(), 1)
        self.arcs_a_frame = streams["followed"].sum() / frames
        self.breadth = max(int(streams["kept"].sum() // (frames * NARROW_TOKENS)), 1)

    def room_for(self, streams: Array) -> int:
        return min(max(self.scratch, _power_of_two(_widest(streams)), LEAST_SCRATCH), MAX_SCRATCH)


@dataclasses.dataclass(slots=True)
class Store:
    """The memory that a stream's record points to."""

    history: Tensor
    """It may hold other streams' histories too."""
    boost: Boost | None
    links: Tensor | None = None
    taken: tuple[Array, ...] = ()
    """The links that have come to the host."""


@dataclasses.dataclass
class Searches:
    tables: Tables
    streams: Array
    stores: list[Store]

    @staticmethod
    def start(tables: Tables, first_record: Array, frames: Array, boosts: list[Boost | None]) -> "Searches":
        """Streams before their first frame, each with room for about so many frames of a narrow search."""
        streams = _records(np.repeat(_plain(first_record), len(frames), 0))
        backend = kernels.load("wfst", tables.arcs.device)
        usual = backend.USUAL_HISTORY
        streams["room"] = np.minimum(frames * FIRST_NODES_A_FRAME, usual).clip(LEAST_ROOM)
        whole = backend.buffer(tables.arcs, int(streams["room"].sum()), 4)
        streams["history"] = whole.data_ptr() + 16 * (np.cumsum(streams["room"]) - streams["room"])
        stores = [Store(whole, boost) for boost in boosts]
        if any(boosts):
            for name, values in Boost.fields(boosts).items():
                streams[name] += values
        if first_record["lattice_beam"][0] >= 0:
            streams["link_room"] = np.minimum(frames * FIRST_LINKS_A_FRAME, usual).clip(LEAST_ROOM)
            links = [backend.buffer(whole, LINK_COLUMNS, room) for room in streams["link_room"].tolist()]
            streams["links"] = list(map(Tensor.data_ptr, links))
            for store, own in zip(stores, links, strict=True):
                store.links = own
        return Searches(tables, streams, stores)

    @property
    def _kernels(self) -> Any:
        return kernels.load("wfst", self.tables.arcs.device)

    def advance(self, scores: Tensor, lengths: Array, habits: Habits, *, finish: bool) -> tuple[Paths, Array]:
        """Read `lengths` frames of B×T×V float32 scores.

        Returns each best path, but for the steps that earlier calls released, and how many steps this one released.
        A search that has failed has no path.
        """
        streams = self.streams
        streams["row"], streams["first"] = np.arange(len(streams)), streams["frame"].clip(0)
        streams["end"], streams["finishing"] = streams["first"] + lengths, finish
        waiting, (released, totals), pieces = np.arange(len(streams)), np.zeros((2, len(streams)), np.int64), []
        while len(waiting):
            frames_before = streams["frame"][waiting]
            now, steps = self._launch(waiting, scores, habits)
            is_whole = now["path_length"] <= now["path_room"]
            is_done = is_whole & ((now["frame"] == now["end"]) | (now["status"] >= NO_TOKENS))
            counts = np.where(is_done, now["path_length"], now["released"])
            pieces.append((waiting, steps, now["path_end"] - now["path_length"], counts))
            totals[waiting] += counts
            released[waiting] += now["released"]
            habits.learn(streams)
            has_ended = finish & is_done & (now["status"] == READY) & (now["link_room"] > 0)
            self._prune_links(waiting[has_ended | ((now["status"] == LINKS_FULL) & (now["frame"] >= 0))], habits)
            waiting = waiting[~is_done]
            self._make_room(waiting, frames_before[~is_done])
        is_alive = streams["status"] == READY
        totals *= is_alive
        joined, ends = np.empty((totals.sum(), 3), np.int32), np.cumsum(totals) - totals
        for which, steps, firsts, counts in pieces:
            kernels.on_host("wfst.cpu_paths").append_pieces(
                joined, ends, which, steps, firsts, counts * is_alive[which]
            )
        return Paths(joined, totals), released * is_alive

    def _launch(self, which: Array, scores: Tensor, habits: Habits) -> tuple[Array, Array]:
        """Search and settle some streams. Returns their records, and the rows that hold their paths."""
        some = _records(_plain(self.streams).take(which, 0))
        # A frame seldom adds more than a step or two. A path that does not fit says its length, and is read again.
        guess = some["path_length"] - some["released"] + 2 * (some["end"] - some["frame"]) + 16
        some["path_room"] = np.minimum(guess, some["room"])
        some["path_end"] = np.cumsum(some["path_room"])
        steps, room = self.tables.arcs.new_empty((int(some["path_end"][-1]), 3)), habits.room_for(some)
        rows = torch.from_numpy(_plain(some)).to(steps.device)
        self._kernels.advance(rows, self.tables, scores, room, habits.arcs_a_frame)
        self._kernels.settle(rows, self.tables, steps)
        _plain(self.streams)[which] = now = rows.cpu().numpy()
        return _records(now), steps.cpu().numpy()

    def _prune_links(self, which: Array, habits: Habits) -> None:
        """Prune some streams' links where they are, and bring the ripe ones to the host."""
        if not len(which):
            return
        some = _plain(self.streams).take(which, 0)
        rows = torch.from_numpy(some).to(self.tables.arcs.device)
        self._kernels.prune_links(rows, self.tables, habits.room_for(_records(some)), habits.arcs_a_frame)
        _plain(self.streams)[which] = rows.cpu().numpy()
        self.streams["link_first"][which] = ripe = self.streams["ripe"][which]
        stores = [self.stores[index] for index in which.tolist()]
        parts = [
            s.links.narrow(1, 0, count) for s, count in zip(stores, ripe.tolist(), strict=True) if s.links is not None
        ]
        links, ends = torch.cat(parts, 1).cpu().numpy(), np.cumsum(ripe).tolist()
        for store, count, end in zip(stores, ripe.tolist(), ends, strict=True):
            store.taken += (links[:, end - count : end].copy(),)

    def _make_room(self, waiting: Array, frames_before: Array) -> None:
        """Let streams that met a full buffer do that frame again."""
        for index, frame_before in zip(waiting.tolist(), frames_before.tolist(), strict=True):
            stream, store = self.streams[index], self.stores[index]
            laps_left = (stream["end"] - stream["frame"]) / max(stream["frame"] - frame_before, 1)
            used = stream["nodes"] + stream["tokens"]
            if stream["status"] == HISTORY_FULL and (room := self._enlarged(stream, stream["room"], used, laps_left)):
                first = (stream["history"] - store.history.data_ptr()) // 16
                old, store.history = store.history, self._kernels.buffer(store.history, room, 4)
                store.history[:used] = old[first : first + used]
                stream["history"], stream["room"] = store.history.data_ptr(), room
            used = stream["link_count"]
            if stream["status"] == LINKS_FULL and (
                room := self._enlarged(stream, stream["link_room"], used, laps_left)
            ):
                assert store.links is not None
                old, store.links = store.links, self._kernels.buffer(store.links, LINK_COLUMNS, room)
                store.links[:, :used] = old[:, :used]
                stream["links"], stream["link_room"] = store.links.data_ptr(), room
            if stream["status"] != READY:
                stream["repeated"] += 1
                stream["status"] = READY if stream["most_made"] <= MAX_SCRATCH else TOO_WIDE

    def _enlarged(self, stream: Any, room: int, used: int, laps_left: float) -> int | None:
        """A new size for a buffer that has just been cleared out, if it is still half full or would soon fill again."""
        wanted = max(2 * (used + 2 * stream["most_made"]), min(1.25 * room * laps_left, self._kernels.USUAL_HISTORY))
        if wanted > 2**30:
            raise MemoryError("a search holds more than 2**29 paths that are still open: lower its beams")
        return _power_of_two(wanted) if wanted > room else None
