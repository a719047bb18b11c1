"""Aligning items: in tasks of like length, with the next task read while the model runs."""

import concurrent.futures
import dataclasses
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pathsum._core import errors
from pathsum.speech import audio, batching
from pathsum.speech.aligner import Aligner
from pathsum.speech.alignment import Alignment, Recording
from pathsum.speech.corpus.items import Item
from pathsum.speech.script import Script

SORTED_AT_ONCE = 1024
"""Recordings. Reading this many headers takes about a second, so the work starts at once."""
OVERSHOOT_SECONDS = 0.5
"""How far a segment may pass its recording's end, as in Kaldi."""

Task = list[Item]
Outcome = tuple[Item, Alignment | str]
"""An item, with its alignment or the cause of its failure."""


@dataclasses.dataclass(frozen=True)
class Settings:
    model: str
    device: str | None
    search: dict[str, Any]


class Loaded(NamedTuple):
    item: Item
    script: Script
    samples: audio.Samples
    recording: Recording


def _seconds(path: Path) -> float:
    try:
        return audio.rough_seconds(path)
    except (OSError, ValueError):  # The worker meets it again, and names the cause.
        return 0.0


def by_recording(items: Iterable[Item]) -> list[list[Item]]:
    """A recording's segments go together, so that it is decoded once."""
    recordings: dict[tuple[Path, int | None], list[Item]] = {}
    for item in items:
        recordings.setdefault((item.audio, item.channel), []).append(item)
    return list(recordings.values())


def tasks_of(items: Iterable[Item]) -> Iterator[Task]:
    groups = by_recording(items)
    for first in range(0, len(groups), SORTED_AT_ONCE):
        some = groups[first : first + SORTED_AT_ONCE]
        for batch in batching.batches([max(_seconds(group[0].audio), 0.5) for group in some]):
            yield [item for i in batch for item in some[i]]


def _cause(item: Item, error: Exception) -> str:
    """Whatever one file does to a library, the run goes on."""
    is_named = isinstance(error, OSError | ValueError)
    return errors.describe(error) if is_named else f"{item.audio}: {type(error).__name__}: {errors.describe(error)}"


class Worker:
    """`read` touches no model, so it may run beside `align`."""

    def __init__(self, settings: Settings) -> None:
        self._aligner = Aligner(settings.model, device=settings.device, **settings.search)
        self._batcher, self._rate = batching.Batcher(self._aligner._model), self._aligner._model.rate

    def _stretch(self, item: Item, samples: audio.Samples, recording: Recording) -> Loaded:
        seconds, rate = len(samples) / self._rate, self._rate
        if item.start >= seconds or (item.end or 0) > seconds + OVERSHOOT_SECONDS:
            raise ValueError(
                f"{item.origin}: reaches {item.end or item.start} s, but {item.audio} lasts {seconds:.2f} s"
            )
        script = Script.parse(item.text, item.origin) if isinstance(item.text, str) else Script.of(item.text)
        return Loaded(item, script, samples[round(item.start * rate) : round((item.end or seconds) * rate)], recording)

    def _segments(self, items: list[Item]) -> Iterator[Loaded | Outcome]:
        """The items of one recording and channel."""
        try:
            decoded = audio.read_recording(items[0].audio, self._rate, items[0].channel)
        except Exception as error:
            yield from [(item, _cause(item, error)) for item in items]
            return
        for item in items:
            try:
                yield self._stretch(item, *decoded)
            except Exception as error:
                yield item, _cause(item, error)

    def read(self, task: Task) -> list[Loaded | Outcome]:
        return [each for items in by_recording(task) for each in self._segments(items)]

    def _scores(self, clips: list[Loaded]) -> list[Tensor | None]:
        """None leaves a clip to run alone, where its failure is its own."""
        try:
            together = self._batcher.emissions([clip.samples for clip in clips]) if len(clips) > 1 else [None]
        except (ValueError, torch.OutOfMemoryError):
            return [None] * len(clips)
        return [rows if rows is not None and rows.amax(1).isfinite().all() else None for rows in together]

    def align(self, loaded: list[Loaded | Outcome]) -> Iterator[Outcome]:
        clips, targets, aligner = [], [], self._aligner
        for clip in loaded:
            if not isinstance(clip, Loaded):
                yield clip
                continue
            try:
                aligner._check(target := aligner._target(clip.script), str(clip.item.audio), len(clip.samples))
                clips.append(clip)
                targets.append(target)
            except Exception as error:
                yield clip.item, _cause(clip.item, error)
        for batch in batching.batches([len(clip.samples) / self._rate for clip in clips]):
            for i, scores in zip(batch, self._scores([clips[i] for i in batch]), strict=True):
                item, _, samples, recording = clips[i]
                try:
                    scores = aligner._model.emissions(samples) if scores is None else scores
                    found = targets[i].align(scores, len(samples) / self._rate, item.start)
                    yield item, dataclasses.replace(found, audio=recording)
                except Exception as error:
                    yield item, _cause(item, error)


def in_one_process(tasks: Iterator[Task], settings: Settings) -> Generator[Outcome, None, None]:
    worker = Worker(settings)
    with concurrent.futures.ThreadPoolExecutor(1) as reader:
        coming = reader.submit(lambda: worker.read(next(tasks, [])))
        while loaded := coming.result():
            coming = reader.submit(lambda: worker.read(next(tasks, [])))
            yield from worker.align(loaded)
