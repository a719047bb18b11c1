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
    Paths,
)
from pathsum.wfst.boosts import Boost
from pathsum.wfst.fst import Array
from pathsum.wfst.graph import Graph

MIN_SCRATCH = 1 << 14
MAX_SCRATCH = 1 << 26
"""In candidates of one frame."""
MIN_CAPACITY = 1 << 13
NODES_PER_FRAME, LINKS_PER_FRAME, NARROW_TOKENS = 96, 256, 64
"""Guesses that suit a narrow search. A wide one fills that in a few frames, and so tells its own rate."""


def _power_of_two(count: float) -> int:
    return 1 << max(int(count) - 1, 0).bit_length()


def _as_rows(records: Array) -> Array:
    """As rows of int64, which numpy copies many times faster than records."""
    return records.view(np.int64).reshape(len(records), STREAM.itemsize // 8)


def _records(rows: Array) -> Array:
    return rows.view(STREAM).reshape(-1)


def _widest(streams: Array) -> int:
    """A stream that has failed needs no scratch, however wide it was."""
    return int(streams["peak_candidates"].max(initial=0, where=streams["status"] < NO_TOKENS))


@dataclasses.dataclass
class CapacityHints:
    """What a decoder's last search needed, as a guess for its next. No result depends on it."""

    scratch: int = 0
    arcs_per_frame: float = 0.0
    breadth: int = 1
    """It kept as many tokens as so many narrow searches."""

    def update(self, streams: Array) -> None:
        self.scratch = _power_of_two(_widest(streams) * 1.5)
        frames = max((streams["frame"] - streams["skipped_frames"]).sum(), 1)
        self.arcs_per_frame = streams["total_arcs"].sum() / frames
        self.breadth = max(int(streams["total_tokens"].sum() // (frames * NARROW_TOKENS)), 1)

    def scratch_capacity(self, streams: Array) -> int:
        return min(max(self.scratch, _power_of_two(_widest(streams)), MIN_SCRATCH), MAX_SCRATCH)


@dataclasses.dataclass(slots=True)
class Buffers:
    """The memory that a stream's record points to."""

    history: Tensor
    """It may hold other streams' histories too."""
    boost: Boost | None
    links: Tensor | None = None
    host_links: tuple[Array, ...] = ()
    """The links that have come to the host."""


@dataclasses.dataclass(frozen=True)
class Context:
    """What a decoder and all its streams share."""

    graph: Graph
    template: Array
    """The record of a stream before its first frame."""
    lattice_beam: float | None
    hints: CapacityHints = dataclasses.field(default_factory=CapacityHints)

    def no_frames(self, count: int) -> tuple[Tensor, Array]:
        """Scores and lengths that leave so many streams where they are."""
        return torch.zeros((count, 1, 1), dtype=torch.float32, device=self.graph.device), np.zeros(count, np.int64)


@dataclasses.dataclass
class SearchBatch:
    context: Context
    streams: Array
    stream_buffers: list[Buffers]

    @staticmethod
    def start(context: Context, frames: Array, boosts: list[Boost | None]) -> "SearchBatch":
        """Streams before their first frame, each with capacity for about so many frames of a narrow search."""
        streams = _records(np.repeat(_as_rows(context.template), len(frames), 0))
        backend = kernels.load("wfst", context.graph.device)
        soft_limit = backend.HISTORY_SOFT_LIMIT
        streams["history_capacity"] = sizes = np.minimum(frames * NODES_PER_FRAME, soft_limit).clip(MIN_CAPACITY)
        histories = backend.buffer(context.graph.tensors.arcs, int(sizes.sum()), 4)
        streams["history"] = histories.data_ptr() + 16 * (np.cumsum(sizes) - sizes)
        stream_buffers = [Buffers(histories, boost) for boost in boosts]
        if any(boosts):
            for name, values in Boost.record_fields(boosts).items():
                streams[name] += values
        if context.lattice_beam is not None:
            streams["link_capacity"] = sizes = np.minimum(frames * LINKS_PER_FRAME, soft_limit).clip(MIN_CAPACITY)
            links = [backend.buffer(histories, LINK_COLUMNS, size) for size in sizes.tolist()]
            streams["links"] = list(map(Tensor.data_ptr, links))
            for buffers, own in zip(stream_buffers, links, strict=True):
                buffers.links = own
        return SearchBatch(context, streams, stream_buffers)

    @property
    def _kernels(self) -> Any:
        return kernels.load("wfst", self.context.graph.device)

    def advance(self, scores: Tensor, lengths: Array, *, finish: bool) -> tuple[Paths, Array]:
        """Read `lengths` frames of B×T×V float32 scores.

        Returns each best path, but for the steps that earlier calls released, and how many steps this one released.
        A search that has failed has no path.
        """
        streams = self.streams
        streams["batch_index"], streams["first_frame"] = np.arange(len(streams)), streams["frame"].clip(0)
        streams["end_frame"], streams["finalize"] = streams["first_frame"] + lengths, finish
        waiting, (released, totals), pieces = np.arange(len(streams)), np.zeros((2, len(streams)), np.int64), []
        while len(waiting):
            frames_before = streams["frame"][waiting]
            now, steps = self._launch(waiting, scores)
            has_fit = now["path_length"] <= now["path_capacity"]
            is_done = has_fit & ((now["frame"] == now["end_frame"]) | (now["status"] >= NO_TOKENS))
            counts = np.where(is_done, now["path_length"], now["released"])
            pieces.append((waiting, steps, now["path_end"] - now["path_length"], counts))
            totals[waiting] += counts
            released[waiting] += now["released"]
            self.context.hints.update(streams)
            has_ended = finish & is_done & (now["status"] == READY) & (now["link_capacity"] > 0)
            self.prune_links(waiting[has_ended | ((now["status"] == LINKS_FULL) & (now["frame"] >= 0))])
            waiting = waiting[~is_done]
            self._grow_buffers(waiting, frames_before[~is_done])
        is_alive = streams["status"] == READY
        totals *= is_alive
        joined, ends = np.empty((totals.sum(), 3), np.int32), np.cumsum(totals) - totals
        append = kernels.on_host("wfst.cpu_paths").append_pieces
        for which, steps, firsts, counts in pieces:
            append(joined, ends, which, steps, firsts, counts * is_alive[which])
        return Paths(joined, totals), released * is_alive

    def _launch(self, which: Array, scores: Tensor) -> tuple[Array, Array]:
        """Search some streams and trace them back. Returns their records, and the rows that hold their paths."""
        chosen = _records(_as_rows(self.streams).take(which, 0))
        # A frame seldom adds more than a step or two. A path that does not fit says its length, and is read again.
        guess = chosen["path_length"] - chosen["released"] + 2 * (chosen["end_frame"] - chosen["frame"]) + 16
        chosen["path_capacity"] = np.minimum(guess, chosen["history_capacity"])
        chosen["path_end"] = np.cumsum(chosen["path_capacity"])
        tables, hints = self.context.graph.tensors, self.context.hints
        steps, capacity = tables.arcs.new_empty((int(chosen["path_end"][-1]), 3)), hints.scratch_capacity(chosen)
        rows = torch.from_numpy(_as_rows(chosen)).to(steps.device)
        self._kernels.advance(rows, tables, scores, capacity, hints.arcs_per_frame)
        self._kernels.traceback(rows, tables, steps)
        _as_rows(self.streams)[which] = now = rows.cpu().numpy()
        return _records(now), steps.cpu().numpy()

    def prune_links(self, which: Array) -> None:
        """Prune some streams' links where they are, and bring the finalized ones to the host."""
        if not len(which):
            return
        chosen = _as_rows(self.streams).take(which, 0)
        rows = torch.from_numpy(chosen).to(self.context.graph.device)
        tables, hints = self.context.graph.tensors, self.context.hints
        self._kernels.prune_links(rows, tables, hints.scratch_capacity(_records(chosen)), hints.arcs_per_frame)
        _as_rows(self.streams)[which] = rows.cpu().numpy()
        self.streams["first_link"][which] = finalized = self.streams["finalized_links"][which]
        stream_buffers = [self.stream_buffers[index] for index in which.tolist()]
        parts = [
            s.links.narrow(1, 0, count)
            for s, count in zip(stream_buffers, finalized.tolist(), strict=True)
            if s.links is not None
        ]
        links, ends = torch.cat(parts, 1).cpu().numpy(), np.cumsum(finalized).tolist()
        for buffers, count, end in zip(stream_buffers, finalized.tolist(), ends, strict=True):
            buffers.host_links += (links[:, end - count : end].copy(),)

    def _grow_buffers(self, waiting: Array, frames_before: Array) -> None:
        """Let streams that met a full buffer do that frame again."""
        for index, frame_before in zip(waiting.tolist(), frames_before.tolist(), strict=True):
            stream, buffers = self.streams[index], self.stream_buffers[index]
            laps_left = (stream["end_frame"] - stream["frame"]) / max(stream["frame"] - frame_before, 1)
            if stream["status"] == HISTORY_FULL:
                self._grow_history(stream, buffers, laps_left)
            elif stream["status"] == LINKS_FULL:
                self._grow_links(stream, buffers, laps_left)
            if stream["status"] != READY:
                stream["repeated_frames"] += 1
                stream["status"] = READY if stream["peak_candidates"] <= MAX_SCRATCH else TOO_WIDE

    def _grow_history(self, stream: Any, buffers: Buffers, laps_left: float) -> None:
        old, used = buffers.history, stream["num_nodes"] + stream["num_tokens"]
        if capacity := self._enlarged(stream, stream["history_capacity"], used, laps_left):
            first = (stream["history"] - old.data_ptr()) // 16
            buffers.history = self._kernels.buffer(old, capacity, 4)
            buffers.history[:used] = old[first : first + used]
            stream["history"], stream["history_capacity"] = buffers.history.data_ptr(), capacity

    def _grow_links(self, stream: Any, buffers: Buffers, laps_left: float) -> None:
        old, used = buffers.links, stream["num_links"]
        if old is not None and (capacity := self._enlarged(stream, stream["link_capacity"], used, laps_left)):
            buffers.links = links = self._kernels.buffer(old, LINK_COLUMNS, capacity)
            links[:, :used] = old[:, :used]
            stream["links"], stream["link_capacity"] = links.data_ptr(), capacity

    def _enlarged(self, stream: Any, capacity: int, used: int, laps_left: float) -> int | None:
        """A new size for a buffer that has just been cleared out, if it is still half full or would soon fill again."""
        expected = min(1.25 * capacity * laps_left, self._kernels.HISTORY_SOFT_LIMIT)
        wanted = max(2 * (used + 2 * stream["peak_candidates"]), expected)
        if wanted > 2**30:
            raise MemoryError("a search holds more than 2**29 paths that are still open: lower its beams")
        return _power_of_two(wanted) if wanted > capacity else None
