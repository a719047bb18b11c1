"""Recordings through a model and a search, in batches of windows.

A thread decodes the audio and cuts it. The caller's thread launches each batch before it hands over what the last one
found, so a GPU works while the host reads and writes. Windows of one batch may belong to any recordings.
"""

import collections
import concurrent.futures
import contextlib
import dataclasses
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from pathsum.search.hypotheses import TimedHypothesis
from pathsum.speech import decoding, seams, windows
from pathsum.speech.audio import NO_SAMPLES, Audio, Samples, Source
from pathsum.speech.envelope import Envelope
from pathsum.speech.models.base import Model, Padded

GPU_BATCH_SECONDS, CPU_SECONDS_PER_THREAD, MIN_BATCH_SECONDS = 800.0, 4.0, 24.0
BYTES_PER_SECOND = 1 << 24
"""What the hungriest model needs for a second of audio in half precision, with room to spare."""
MAX_BATCH_SIZE = 512
SORTED_BATCHES = 4
"""Windows are sorted by length among this many batches' worth."""
MAX_WASTE = 0.25
"""The share of a full batch's work that padding may take, before shorter windows start a batch of their own."""
UNLIKELY = -30.0
"""The log-probability of a token in silence that the model was spared."""

Progress = Callable[[float, float], None]
"""Called with the work done, and the work in all."""
Search = Callable[[Tensor, list[int]], list[list[TimedHypothesis]]]
"""From a batch of frames and their lengths to each window's hypotheses, best first."""
Task = TypeVar("Task")


class Job(Generic[Task]):
    """A recording, and what has been found in it so far. `task` is the caller's own."""

    def __init__(
        self, task: Task, source: Source | Exception, *, keeps_frames: bool = False, progress: Progress | None = None
    ) -> None:
        self.task, self._keeps_frames, self._progress = task, keeps_frames, progress or (lambda *_: None)
        self._source = source if isinstance(source, Source) else None
        self.error = source if isinstance(source, Exception) else None
        self.audio = self._source.expected if self._source else Audio("", NO_SAMPLES, 0.0, 0.0)
        self.hypotheses: list[list[TimedHypothesis]] = []
        """For each window, in the recording's frames. Windows share no token."""
        self.frames = torch.empty(0, 0)
        """T×`width`, if they are kept."""
        self.words: list[decoding.Heard] = []
        """Otherwise the best hypotheses' words, which are made while the model runs."""
        self.envelope: Envelope | None = None
        self._expected_seconds, self._end = self.audio.seconds, 0

    def pieces(self, rate: int) -> Iterator[Samples]:
        """They leave their envelope."""
        if self._source is not None:
            self.envelope = Envelope(rate)
            self.audio = yield from self.envelope.follow(self._source.pieces)

    def add(self, model: Model, first: int, frames: Tensor, found: list[TimedHypothesis]) -> None:
        """The next window."""
        start, found = first, [seams.shifted(each, first) for each in found]
        if first < self._end:
            start = seams.seam(self.hypotheses[-1][0], found[0], first, self._end, model.vocabulary.word_breaks)
            self.hypotheses[-1] = [seams.between(each, 0, start) for each in self.hypotheses[-1]]
            found = [seams.between(each, start, math.inf) for each in found]
        self._add_last_words()
        self.hypotheses.append(found)
        if self._keeps_frames:
            self._store(model, start, frames[start - first :])
        self._end = first + len(frames)
        done = self._end * model.frame_seconds
        self._progress(done, max(done, self._expected_seconds))

    def _add_last_words(self) -> None:
        if self.hypotheses and not self._keeps_frames:
            self.words += decoding.heard_words(self.hypotheses[-1][0])

    def _store(self, model: Model, start: int, frames: Tensor) -> None:
        """In one tensor: small ones kept between the model's large buffers would stop the heap from shrinking."""
        end, kept = start + len(frames), min(self._end, start)
        if end > len(self.frames):
            expected = int(self._expected_seconds / model.frame_seconds) + 2
            grown = frames.new_empty((expected if expected >= end else end + kept // 2, model.width))
            if kept:
                grown[:kept] = self.frames[:kept]
            self.frames = grown
        if kept < start:
            self.frames[kept:start] = 0 if model.is_transducer else UNLIKELY
            if not model.is_transducer:
                self.frames[kept:start, model.vocabulary.blank] = 0
        self.frames[start:end] = frames

    def close(self, model: Model) -> None:
        """After the last window."""
        self._add_last_words()
        if self._keeps_frames:
            total = int(self.audio.seconds / model.frame_seconds) - 1
            if (total - self._end) * model.frame_seconds > windows.CONTEXT_SECONDS:
                like = self.frames if self._end else torch.empty(0, device=model.device)
                self._store(model, total, like.new_empty((0, model.width)))
                self._end = total
            self.frames = self.frames[: self._end]
        self._progress(self.audio.seconds, self.audio.seconds)


@dataclasses.dataclass
class _Entry:
    """A window, which gives up its samples for its results; or the mark of a recording's end."""

    job: Job[Any]
    first: int = 0
    samples: Samples = dataclasses.field(default_factory=lambda: NO_SAMPLES)
    results: list[tuple[int, Tensor, list[TimedHypothesis]]] = dataclasses.field(default_factory=list)
    """The arguments of `Job.add`, for the window or for each of its parts."""
    is_end: bool = False

    @property
    def tokens(self) -> int:
        return sum(len(found[0].tokens) for _, _, found in self.results)


_Running = tuple[list[_Entry], Padded | None]
_FAILURES = (ValueError, RuntimeError, MemoryError)


def batch_seconds_on(device: torch.device) -> float:
    """The most audio in a batch, padding included, if memory allows."""
    if device.type == "cpu":
        return min(max(CPU_SECONDS_PER_THREAD * torch.get_num_threads(), MIN_BATCH_SECONDS), 4 * MIN_BATCH_SECONDS)
    return GPU_BATCH_SECONDS


def batches(seconds: Sequence[float], limit: float) -> Iterator[list[int]]:
    """Indices of clips of like length, the longest first."""
    order = collections.deque(sorted(range(len(seconds)), key=lambda i: -seconds[i]))
    while order:
        batch, longest = [order[0]], seconds[order.popleft()]
        room = min(int(limit / longest) - 1, MAX_BATCH_SIZE - 1, len(order))
        while room > 0 and (longest - seconds[order[0]]) * room <= MAX_WASTE * limit:
            batch.append(order.popleft())
            room -= 1
        yield batch


def _read_ahead(pools: Iterator[list[_Entry]]) -> Iterator[list[_Entry]]:
    """Another thread makes the next pool meanwhile."""
    with concurrent.futures.ThreadPoolExecutor(1, "pathsum-audio") as reader:
        coming = reader.submit(next, pools, None)
        while (pool := coming.result()) is not None:
            coming = reader.submit(next, pools, None)
            yield pool


class Pipeline:
    """A batch shrinks where memory runs short, and a window that fails takes only its own recording with it.

    With `to_host`, each batch's frames come to the host in one copy, before the search.
    """

    def __init__(self, model: Model, search: Search, *, to_host: bool = False) -> None:
        self._to_host = to_host
        self.model, self._search, self.batch_seconds = model, search, batch_seconds_on(device := model.device)
        if device.type == "cuda":
            cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            free = torch.cuda.mem_get_info(device)[0] + cached
            self.batch_seconds = min(self.batch_seconds, free / BYTES_PER_SECOND * 2 / model.dtype.itemsize)

    def run_one(self, job: Job[Task]) -> Job[Task]:
        """Its error is raised."""
        (done,) = self.run([[job]])
        if done.error is not None:
            raise done.error
        return done

    def run(self, groups: Iterable[Iterable[Job[Task]]]) -> Generator[Job[Task], None, None]:
        """Each job when it is done or has failed, in order. A batch never holds the windows of two groups."""
        waiting, running = collections.deque[_Entry](), None
        for pool in _read_ahead(self._pools(groups)):
            waiting += pool
            for batch in self._batches([entry for entry in pool if len(entry.samples)]):
                running = self._advance(running, batch)
                yield from self._deliver(waiting)
        self._advance(running, [])
        yield from self._deliver(waiting)

    def _entries(self, job: Job[Task]) -> Iterator[_Entry]:
        try:
            for window in windows.at_pauses(job.pieces(self.model.sample_rate), self.model.sample_rate, self.model.hop):
                yield _Entry(job, *window)
                if job.error is not None:
                    break
        except Exception as error:  # Whatever one file does to a library, the others go on.
            job.error = error
        yield _Entry(job, is_end=True)

    def _pools(self, groups: Iterable[Iterable[Job[Task]]]) -> Iterator[list[_Entry]]:
        """A group's first is small, so that the model starts soon."""
        for group in groups:
            pool, seconds, size = list[_Entry](), 0.0, 1
            for entry in (entry for job in group for entry in self._entries(job)):
                length = len(entry.samples) / self.model.sample_rate
                if pool and (seconds + length > size * self.batch_seconds or len(pool) > size * 2 * MAX_BATCH_SIZE):
                    yield pool
                    pool, seconds, size = [], 0.0, min(2 * size, SORTED_BATCHES)
                pool.append(entry)
                seconds += length
            yield pool

    def _batches(self, entries: list[_Entry]) -> Iterator[list[_Entry]]:
        seconds = [len(entry.samples) / self.model.sample_rate for entry in entries]
        for batch in batches(seconds, self.batch_seconds * self.model.ignores_padding):
            yield [entries[i] for i in batch]

    @torch.no_grad()
    def _advance(self, running: _Running | None, batch: list[_Entry]) -> _Running | None:
        """Search the running batch, and launch this one. Its samples are sent first, while the GPU is still busy."""
        features = frames = None
        with contextlib.suppress(*_FAILURES):
            features = self.model.features([entry.samples for entry in batch]) if batch else None
        if running is not None:
            self._finish(*running)
        with contextlib.suppress(*_FAILURES):
            frames = None if features is None else self.model.encode(features)
        return (batch, frames) if batch else None

    def _finish(self, batch: list[_Entry], frames: Padded | None) -> None:
        """Without frames, the model runs here, where its failure is dealt with."""
        model, clips, failure = self.model, [entry.samples for entry in batch], None
        try:
            frames = model.checked(clips, frames or model.encode(model.features(clips)))
            frames = Padded(frames.values.cpu(), frames.lengths) if self._to_host else frames
            found = self._search(*frames)
        except _FAILURES as error:
            failure, frames = error.with_traceback(None), None  # The traceback holds the memory that is wanted.
        if frames is not None:
            for entry, rows, length, each in zip(batch, *frames, found, strict=True):
                entry.results = [(entry.first, rows[:length], each)]
            if model.is_transducer:
                self._look_again(batch)
            for entry in batch:
                entry.samples = NO_SAMPLES
        elif len(batch) > 1:
            if isinstance(failure, torch.OutOfMemoryError | MemoryError):
                seconds = len(batch) * len(batch[0].samples) / model.sample_rate
                self.batch_seconds = min(self.batch_seconds, seconds / 2)
            self._finish(batch[: len(batch) // 2], None)
            self._finish(batch[len(batch) // 2 :], None)
        elif isinstance(failure, torch.OutOfMemoryError):
            batch[0].job.error = MemoryError(f"{model.device} has too little free memory for one window of audio")
        else:
            batch[0].job.error = failure

    def _look_again(self, batch: list[_Entry]) -> None:
        """Parakeet now and then emits nothing for whole sentences. Such a window is halved, if that finds more."""
        rate, hop, parts = self.model.sample_rate, self.model.hop, []
        for entry in batch:
            window, heard = windows.Window(entry.first, entry.samples), entry.results[0][2][0].frames
            parts.append([_Entry(entry.job, *half) for half in windows.halves(window, heard, rate, hop)])
        for again in self._batches([half for own in parts for half in own]):
            self._finish(again, None)
        for entry, own in zip(batch, parts, strict=True):
            if sum(half.tokens for half in own) > entry.tokens:
                entry.results = [result for half in own for result in half.results]

    def _deliver(self, waiting: collections.deque[_Entry]) -> Iterator[Job[Task]]:
        while waiting and (not len(waiting[0].samples) or waiting[0].job.error is not None):
            job = (entry := waiting.popleft()).job
            for result in entry.results if job.error is None else ():
                job.add(self.model, *result)
            if entry.is_end:
                if job.error is None:
                    job.close(self.model)
                yield job
