"""What the commands that fill a folder with results share."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from pathsum.cli import common, report

if TYPE_CHECKING:
    from pathsum.speech.corpus.run import Runner
    from pathsum.speech.corpus.sources import Corpus

FORMATS = {name.lower(): f".{name}" for name in ("json", "srt", "vtt", "ass", "TextGrid", "ctm", "html")}
FORMATS |= {"audacity": ".labels.txt", "nemo": ".jsonl", "lhotse": ".jsonl.gz"}


def fill(
    options: argparse.Namespace,
    source: Path | None,
    corpus: "Corpus",
    runner: "Runner",
    settings: list[object],
    formats: dict[str, str],
    verbs: tuple[str, str],
) -> int:
    """Do what is not yet done, and return the exit status. `verbs` is such as "Aligning" and "aligned"."""
    from pathsum.speech.corpus import run, store

    endings = {ending: kind in options.format for kind, ending in formats.items() if kind != "json"}
    results = store.Store(options.output, source, corpus.entries, endings, settings, options.overwrite)
    with common.progress_bar(verbs[0], log_every=30) as progress:
        summary = run.run_corpus(corpus, results, runner, options.device, progress)
    where = f"in {options.output / store.SUMMARY}"
    report.first_few([f"warning: {each['name']}: {each['warning']}" for each in summary.warnings], where)
    report.first_few([f"failed: {each['name']}: {each['cause']}" for each in summary.failures], where)
    counts = f"{summary.aligned} {verbs[1]}, {summary.reused} finished before, {len(summary.failures)} failed"
    print(f"{counts}: listed {where}")
    return 1 if summary.failures else 0
