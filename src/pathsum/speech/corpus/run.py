"""One run over a corpus: what is finished is kept, and a bad file stops nothing."""

import contextlib
import dataclasses
import errno
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence

from pathsum._core import errors
from pathsum.speech.corpus import sources, worker
from pathsum.speech.corpus.items import Failure, Item
from pathsum.speech.corpus.store import Store
from pathsum.speech.pipeline import Progress

Runner = Callable[[Iterator[worker.Batch]], Generator[worker.Outcome, None, None]]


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
    def catching_failure(self, item: Item) -> Iterator[None]:
        """A full disk is no fault of one item, and ends the run."""
        try:
            yield
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
                raise OSError(f"{errors.describe(error)}; the same command goes on from here") from None
            self.fail(item.name, errors.describe(error))


def run_corpus(corpus: sources.Corpus, store: Store, runner: Runner, device: str | None, progress: Progress) -> Summary:
    summary, readable, waiting = Summary(), [], []

    def report() -> None:
        progress(summary.aligned + summary.reused + len(summary.failures), len(corpus.entries))

    for entry in corpus.entries:
        if isinstance(entry, Failure):
            summary.fail(*entry)
    for item in itertools.chain.from_iterable(worker.by_recording(corpus.items)):
        with summary.catching_failure(item):
            store.fingerprint(item)
            readable.append(item)
    store.check(readable)
    if corpus.holds_results:
        raise ValueError(f"{store.folder}: is the corpus itself, where results could pass for texts: choose another")
    with store.locked():
        store.set_aside_stale()
        for item in readable:
            with summary.catching_failure(item):
                if (warnings := store.reuse(item)) is None:
                    waiting.append(item)
                else:
                    summary.reused += 1
                    summary.warn(item.name, warnings)
            report()
        with contextlib.closing(runner(worker.batches_of(waiting, device))) as outcomes:
            for item, found in outcomes if waiting else ():
                with summary.catching_failure(item):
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
