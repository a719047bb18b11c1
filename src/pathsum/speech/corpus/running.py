"""One run over a corpus: what is finished is kept, and a bad file stops nothing."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence

from pathsum._core import errors
from pathsum.speech.corpus import work
from pathsum.speech.corpus.items import Failure, Item
from pathsum.speech.corpus.sources import Corpus
from pathsum.speech.corpus.store import Store, is_disk_full
from pathsum.speech.model import Progress

Runner = Callable[[Iterator[work.Task]], Generator[work.Outcome, None, None]]


@dataclasses.dataclass
class Summary:
    aligned: int = 0
    reused: int = 0
    failures: list[dict[str, str]] = dataclasses.field(default_factory=list)
    warnings: list[dict[str, str]] = dataclasses.field(default_factory=list)

    def fail(self, name: str, cause: str) -> None:
        self.failures.append({"name": name, "cause": cause})

    def warn(self, name: str, warnings: Sequence[str]) -> None:
        self.warnings += [{"name": name, "warning": warning} for warning in warnings]

    @contextlib.contextmanager
    def recording_failure(self, item: Item) -> Iterator[None]:
        """A full disk is no fault of one item, and ends the run."""
        try:
            yield
        except (OSError, ValueError) as error:
            if is_disk_full(error):
                raise OSError(f"{errors.describe(error)}; the same command goes on from here") from None
            self.fail(item.name, errors.describe(error))


def run(corpus: Corpus, store: Store, runner: Runner, progress: Progress) -> Summary:
    summary, waiting = Summary(), []

    def report() -> None:
        progress(summary.aligned + summary.reused + len(summary.failures), len(corpus.entries))

    with store.opened():
        for entry in corpus.entries:
            if isinstance(entry, Failure):
                summary.fail(*entry)
        for item in itertools.chain.from_iterable(work.by_recording(corpus.items)):
            with summary.recording_failure(item):
                if (warnings := store.finished(item)) is None:
                    waiting.append(item)
                else:
                    summary.reused += 1
                    summary.warn(item.name, warnings)
            report()
        with contextlib.closing(runner(work.tasks_of(waiting))) as outcomes:
            for item, found in outcomes if waiting else ():
                with summary.recording_failure(item):
                    if isinstance(found, str):
                        raise ValueError(found)
                    store.save(item, found)
                    summary.aligned += 1
                    summary.warn(item.name, found.warnings)
                report()
        for path in corpus.unpaired:
            summary.warn(path, ["has no audio beside it"])
        for listed in (summary.failures, summary.warnings):
            listed.sort(key=lambda each: each["name"])
        store.save_summary(vars(summary))
    return summary
