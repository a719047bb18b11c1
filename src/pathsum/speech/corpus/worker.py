"""Aligning or transcribing items, in batches of like length."""

import dataclasses
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path

import torch

from pathsum._core import errors
from pathsum.speech import aligner, audio, pipeline, transcripts
from pathsum.speech.corpus.items import Item
from pathsum.speech.models import families, hub
from pathsum.speech.pipeline import Job
from pathsum.speech.results import AlignedText
from pathsum.speech.text import parse
from pathsum.speech.transcriber import Boost, Recognizer

CPU_BATCH_SECONDS = 80.0
"""Of a batch of items, which one worker takes. A GPU's are as long as its model's."""
SORT_BUFFER = 1024
"""Recordings, which are sorted by length among themselves."""
MAX_OVERSHOOT = 0.5
"""The seconds by which a segment may pass its recording's end, as in Kaldi."""

Batch = list[Item]
Outcome = tuple[Item, AlignedText | str]
"""An item, with its alignment or the cause of its failure."""
_AlignmentJob = Job[tuple[Item, aligner.AlignmentTask | None]]


@dataclasses.dataclass(frozen=True)
class WorkerConfig:
    model: str
    device: str | None
    alignment: aligner.AlignConfig
    track: str | None
    encoding: str | None
    dtype: torch.dtype | None = None

    def settings(self) -> list[object]:
        """What a result depends on."""
        chosen = [hub.revision_of(self.model), vars(self.alignment), self.track, self.encoding]
        return chosen + [self.dtype] * (self.dtype is not None)


def _seconds(path: Path, rates: dict[str, float]) -> float:
    """Roughly, from its size. `rates` has the seconds in a byte, from the first file with each ending."""
    try:
        size = max(path.stat().st_size, 1)
        if not rates.get(path.suffix):
            rates[path.suffix] = audio.probe(path) / size
    except (OSError, ValueError):  # The worker meets it again, and names the cause.
        return 0.0
    return size * rates[path.suffix]


def by_recording(items: Iterable[Item]) -> list[list[Item]]:
    """A recording's segments go together, so that it is decoded once."""
    recordings: dict[tuple[Path, int | None], list[Item]] = {}
    for item in items:
        recordings.setdefault((item.audio, item.channel), []).append(item)
    return list(recordings.values())


def batches_of(items: Iterable[Item], device: str | None) -> Iterator[Batch]:
    on_gpu = torch.cuda.is_available() if device is None else device.startswith("cuda")
    groups, limit = by_recording(items), pipeline.GPU_BATCH_SECONDS if on_gpu else CPU_BATCH_SECONDS
    rates: dict[str, float] = {}
    for first in range(0, len(groups), SORT_BUFFER):
        some = groups[first : first + SORT_BUFFER]
        for batch in pipeline.batches([max(_seconds(group[0].audio, rates), 0.5) for group in some], limit):
            yield [item for i in batch for item in some[i]]


def _failure(item: Item, error: Exception) -> Outcome:
    """Whatever one file does to a library, the run goes on."""
    cause = errors.describe(error)
    return item, cause if isinstance(error, OSError | ValueError) else f"{item.audio}: {type(error).__name__}: {cause}"


class Worker:
    def __init__(self, config: WorkerConfig) -> None:
        model = families.load(config.model, config.device, config.alignment.language, config.dtype)
        self._config, self._aligner, self._rate = (
            config,
            aligner.ModelAligner(model, config.alignment),
            model.sample_rate,
        )

    def _segment(self, item: Item, whole: audio.Audio) -> audio.Source:
        rate, start, last = self._rate, max(item.start, whole.start), whole.start + whole.seconds
        if start >= last or (item.end or 0) > last + MAX_OVERSHOOT:
            raise ValueError(f"{item.origin}: reaches {item.end or item.start} s, but {item.audio} lasts {last:.2f} s")
        first, end = (max(round((time - whole.start) * rate), 0) for time in (start, item.end or last))
        samples = whole.samples[first:end]
        return audio.from_memory(dataclasses.replace(whole, samples=samples, start=start, seconds=len(samples) / rate))

    def _job(self, item: Item, whole: audio.Audio | None) -> _AlignmentJob:
        config, given = self._config, item.text
        try:
            source = audio.from_file(item.audio, self._rate, item.channel, config.track)
            source = source if whole is None else self._segment(item, whole)
            text = parse.parse(given, item.origin) if isinstance(given, str) else parse.load(given, config.encoding)
            return Job((item, self._aligner.task(text, source.expected)), source, keeps_frames=True)
        except Exception as error:
            return Job((item, None), error)

    def _jobs(self, batch: Batch) -> Iterator[_AlignmentJob]:
        """A recording with segments is decoded once, and held."""
        for items in by_recording(batch):
            first, whole = items[0], None
            try:
                if len(items) > 1 or first.start or first.end is not None:
                    whole = audio.read(first.audio, self._rate, first.channel, self._config.track)
            except Exception as error:
                yield from (_AlignmentJob((item, None), error) for item in items)
            else:
                yield from (self._job(item, whole) for item in items)

    def align(self, batches: Iterable[Batch]) -> Generator[Outcome, None, None]:
        for job in self._aligner.pipeline(for_clips=True).run(map(self._jobs, batches)):
            item, task = job.task
            try:
                if job.error is not None or task is None:
                    raise job.error or AssertionError
                yield item, self._aligner.align(task, job)
            except Exception as error:
                yield _failure(item, error)


def in_one_process(batches: Iterator[Batch], config: WorkerConfig) -> Generator[Outcome, None, None]:
    yield from Worker(config).align(batches)


def transcribed(
    batches: Iterator[Batch], load: Callable[[], Recognizer], track: str | None, boost: Boost | None
) -> Generator[Outcome, None, None]:
    """The model is loaded only if there is work for it."""
    recognizer = load()
    rate = recognizer.model.sample_rate
    groups = ((recognizer.job(i, audio.from_file(i.audio, rate, i.channel, track)) for i in batch) for batch in batches)
    for item, found in recognizer.run(groups, boost, None):
        yield _failure(item, found) if isinstance(found, Exception) else (item, transcripts.as_alignment(found))
