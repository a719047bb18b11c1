"""Aligning items: in batches of like length, with the next batch read while the model runs."""

import concurrent.futures
import dataclasses
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from pathsum._core import checks, errors
from pathsum.speech import aligner, audio
from pathsum.speech.corpus.items import Item
from pathsum.speech.models import ctc
from pathsum.speech.results import AlignedText
from pathsum.speech.text import parse

SORT_BUFFER = 1024
"""Recordings. Reading this many headers takes about a second, so the work starts at once."""
MAX_OVERSHOOT = 0.5
"""The seconds by which a segment may pass its recording's end, as in Kaldi."""

Batch = list[Item]
Outcome = tuple[Item, AlignedText | str]
"""An item, with its alignment or the cause of its failure."""


@dataclasses.dataclass(frozen=True)
class WorkerConfig:
    model: str
    device: str | None
    alignment: aligner.AlignConfig
    track: str | None
    encoding: str | None


class Segment(NamedTuple):
    item: Item
    text: parse.ParsedText
    audio: audio.Audio


def _seconds(path: Path) -> float:
    try:
        return audio.probe(path)
    except (OSError, ValueError):  # The worker meets it again, and names the cause.
        return 0.0


def by_recording(items: Iterable[Item]) -> list[list[Item]]:
    """A recording's segments go together, so that it is decoded once."""
    recordings: dict[tuple[Path, int | None], list[Item]] = {}
    for item in items:
        recordings.setdefault((item.audio, item.channel), []).append(item)
    return list(recordings.values())


def batches_of(items: Iterable[Item]) -> Iterator[Batch]:
    groups = by_recording(items)
    for first in range(0, len(groups), SORT_BUFFER):
        some = groups[first : first + SORT_BUFFER]
        for batch in ctc.batches([max(_seconds(group[0].audio), 0.5) for group in some]):
            yield [item for i in batch for item in some[i]]


def _failure(item: Item, error: Exception) -> Outcome:
    """Whatever one file does to a library, the run goes on."""
    cause = errors.describe(error)
    return item, cause if isinstance(error, OSError | ValueError) else f"{item.audio}: {type(error).__name__}: {cause}"


class Worker:
    """`read` touches no model, so it may run beside `align`."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._model = ctc.CtcModel(config.model, checks.choose_device(config.device), config.alignment.language)

    def _segment(self, item: Item, whole: audio.Audio) -> Segment:
        rate, start, last = self._model.sample_rate, max(item.start, whole.start), whole.start + whole.seconds
        if start >= last or (item.end or 0) > last + MAX_OVERSHOOT:
            raise ValueError(f"{item.origin}: reaches {item.end or item.start} s, but {item.audio} lasts {last:.2f} s")
        first, end = (max(round((time - whole.start) * rate), 0) for time in (start, item.end or last))
        samples = whole.samples[first:end]
        given, encoding = item.text, self._config.encoding
        text = parse.parse(given, item.origin) if isinstance(given, str) else parse.load(given, encoding)
        return Segment(
            item, text, dataclasses.replace(whole, samples=samples, start=start, seconds=len(samples) / rate)
        )

    def read(self, batch: Batch) -> tuple[list[Segment], list[Outcome]]:
        """The segments, and the items that failed."""
        segments, failures = list[Segment](), list[Outcome]()
        for items in by_recording(batch):
            try:
                whole = audio.read(items[0].audio, self._model.sample_rate, items[0].channel, self._config.track)
            except Exception as error:
                failures += [_failure(item, error) for item in items]
                continue
            for item in items:
                try:
                    segments.append(self._segment(item, whole))
                except Exception as error:
                    failures.append(_failure(item, error))
        return segments, failures

    def _emissions(self, clips: list[audio.Samples]) -> list[Tensor | None]:
        """None leaves a clip to run alone, where its failure is its own."""
        try:
            together = self._model.batch_emissions(clips) if len(clips) > 1 else [None]
        except (ValueError, RuntimeError):
            return [None] * len(clips)
        return [rows if rows is not None and rows.amax(1).isfinite().all() else None for rows in together]

    def align(self, segments: list[Segment], failures: list[Outcome]) -> Iterator[Outcome]:
        yield from failures
        ready = []
        for item, text, sound in segments:
            try:
                ready.append((item, sound, aligner.task_for(self._model, text, sound, self._config.alignment)))
            except Exception as error:
                yield _failure(item, error)
        for batch in ctc.batches([sound.seconds for _, sound, _ in ready]):
            for i, log_probs in zip(batch, self._emissions([ready[i][1].samples for i in batch]), strict=True):
                item, sound, task = ready[i]
                try:
                    yield item, task.align(self._model.emissions(sound.samples) if log_probs is None else log_probs)
                except Exception as error:
                    yield _failure(item, error)


def in_one_process(batches: Iterator[Batch], config: WorkerConfig) -> Generator[Outcome, None, None]:
    worker = Worker(config)
    with concurrent.futures.ThreadPoolExecutor(1) as reader:
        coming = reader.submit(lambda: worker.read(next(batches, [])))
        while any(loaded := coming.result()):
            coming = reader.submit(lambda: worker.read(next(batches, [])))
            yield from worker.align(*loaded)
