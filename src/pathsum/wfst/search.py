"""The state of a batch of searches, and the loop that takes it through some frames whatever buffers fill."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from pathsum import kernels
from pathsum.kernels.searches import HISTORY_FULL, NO_TOKENS, READY, SCRATCH_FULL, TOO_WIDE, Tables
from pathsum.wfst.arcs import Array, ranges
from pathsum.wfst.paths import Paths

LEAST_SCRATCH = 1 << 14
MOST_SCRATCH = 1 << 26
"""In candidates of one frame."""
LEAST_HISTORY = 1 << 11
FIRST_NODES_A_FRAME = 96
"""A guess that suits a narrow search. A wide one fills it in a few frames, and so tells its own rate."""
_STEP = np.dtype((np.int32, 3))


def _power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


@dataclasses.dataclass
class Habits:
    """What a decoder's last search needed, as a guess for its next. No result depends on it."""

    scratch: int = 0
    arcs_a_frame: float = 0.0

    def learn(self, streams: Array) -> None:
        self.scratch = _power_of_two(int(streams["most_made"].max(initial=0) * 1.5))
        self.arcs_a_frame = streams["followed"].sum() / max((streams["frame"] - streams["skipped"]).sum(), 1)


@dataclasses.dataclass
class Searches:
    """For each stream: its record, the tensor that holds its history, and the steps that have left that."""

    tables: Tables
    streams: Array
    histories: list[Tensor]
    settled: list[bytearray]

    @staticmethod
    def start(tables: Tables, first_record: Array, frames: Array) -> "Searches":
        """Streams before their first frame, with room for about so many frames each."""
        streams = np.repeat(first_record, len(frames))
        usual = kernels.load("wfst", tables.arcs.device).USUAL_HISTORY
        streams["room"] = (frames * FIRST_NODES_A_FRAME).clip(LEAST_HISTORY, max(usual, LEAST_HISTORY))
        whole = tables.arcs.new_empty((int(streams["room"].sum()), 4))
        streams["history"] = whole.data_ptr() + 16 * (np.cumsum(streams["room"]) - streams["room"])
        return Searches(tables, streams, [whole] * len(frames), [bytearray() for _ in frames])

    def advance(self, scores: Tensor, lengths: Array, habits: Habits, *, finish: bool) -> Paths:
        """Read `lengths` frames of B×T×V float32 scores. Returns the steps of each best path after the settled ones."""
        streams = self.streams
        streams["row"], streams["first"] = np.arange(len(streams)), streams["frame"].clip(0)
        streams["end"], streams["finishing"] = streams["first"] + lengths, finish
        waiting, pieces, owners = np.arange(len(streams)), [], []
        while len(waiting):
            tails, before = self._launch(waiting, scores, habits)
            now = streams[waiting]
            is_done = ((now["frame"] == now["end"]) | (now["status"] >= NO_TOKENS)) & (
                now["path_length"] <= now["path_room"]
            )
            pieces.append(tails if is_done.all() else tails.chosen(np.flatnonzero(is_done)))
            owners.append(waiting[is_done])
            habits.learn(streams)
            waiting = waiting[~is_done]
            self._make_room(waiting, before[~is_done])
        if len(pieces) == 1:
            return pieces[0]
        return Paths(*map(np.concatenate, zip(*pieces, strict=True))).chosen(np.argsort(np.concatenate(owners)))

    def whole(self, tails: Paths) -> Paths:
        """Put the settled steps before those that `advance` returned. A search that has failed has none."""
        if not any(self.settled):
            return tails
        is_alive, ends = self.streams["status"] == READY, np.cumsum(tails.counts)
        paths = [
            np.concatenate([np.frombuffer(settled if alive else b"", _STEP), tails.steps[end - count : end]])
            for settled, alive, count, end in zip(self.settled, is_alive, tails.counts, ends, strict=True)
        ]
        return Paths(np.concatenate(paths), np.array([len(path) for path in paths]))

    def _launch(self, which: Array, scores: Tensor, habits: Habits) -> tuple[Paths, Array]:
        """Search and settle some streams. Returns their paths, and their records as they were."""
        before, device = self.streams[which], self.tables.arcs.device
        backend = kernels.load("wfst", device)
        # A frame seldom adds more than a step or two. A path that does not fit says its length, and is read again.
        guess = before["path_length"] - before["released"] + 2 * (before["end"] - before["frame"]) + 8
        before["path_room"] = np.minimum(guess, before["room"])
        before["path_end"] = np.cumsum(before["path_room"])
        records = torch.from_numpy(before.copy().view(np.int64).reshape(len(which), -1)).to(device)
        steps = self.tables.arcs.new_empty((int(before["path_end"][-1]), 3))
        needed = max(habits.scratch, _power_of_two(int(before["most_made"].max())))
        backend.advance(
            records, self.tables, scores, min(max(needed, LEAST_SCRATCH), MOST_SCRATCH), habits.arcs_a_frame
        )
        backend.settle(records, self.tables, steps)
        self.streams[which] = now = records.cpu().numpy().view(before.dtype).reshape(-1)
        found = steps.cpu().numpy()
        counts = np.where(now["path_length"] <= now["path_room"], now["path_length"], 0)
        firsts, released = now["path_end"] - counts, now["released"]
        releasing, data = np.flatnonzero(released), found.reshape(-1).view(np.uint8).data
        places = (which[releasing], 12 * firsts[releasing], 12 * (firsts + released)[releasing])
        for stream, begin, end in zip(*(place.tolist() for place in places), strict=True):
            self.settled[stream] += data[begin:end]
        return Paths(found.take(ranges(firsts + released, counts - released), 0), counts - released), before

    def _make_room(self, waiting: Array, before: Array) -> None:
        """Let streams that met a full buffer do that frame again."""
        streams, usual = self.streams, kernels.load("wfst", self.tables.arcs.device).USUAL_HISTORY
        for index, old in zip(waiting.tolist(), before, strict=True):
            stream = streams[index]
            if stream["status"] == HISTORY_FULL:
                used, frames_done = stream["nodes"] + stream["tokens"], max(stream["frame"] - old["frame"], 1)
                for_the_rest = min(1.25 * stream["room"] / frames_done * (stream["end"] - stream["frame"]), usual)
                needed = 2 * (used + 2 * stream["most_made"])
                if max(needed, for_the_rest) > stream["room"]:
                    self._move_history(index, _power_of_two(int(max(needed, for_the_rest))), used)
            if stream["status"] in (SCRATCH_FULL, HISTORY_FULL):
                stream["repeated"] += 1
                stream["status"] = READY if stream["most_made"] <= MOST_SCRATCH else TOO_WIDE

    def _move_history(self, index: int, room: int, used: int) -> None:
        stream, old = self.streams[index], self.histories[index]
        first = (stream["history"] - old.data_ptr()) // 16
        self.histories[index] = new = old.new_empty((room, 4))
        new[:used] = old[first : first + used]
        stream["history"], stream["room"] = new.data_ptr(), room
