"""Align every recording of a folder, a manifest or a Kaldi data directory."""

import argparse
import functools
import os
from pathlib import Path

from pathsum._core import writing
from pathsum.cli import aligning, common, report

FORMATS = {name.lower(): f".{name}" for name in ("json", "srt", "vtt", "ass", "TextGrid", "ctm", "html")}
FORMATS |= {"audacity": ".labels.txt", "nemo": ".jsonl", "lhotse": ".jsonl.gz"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", type=Path, help="a folder, or a manifest in JSON Lines or CSV")
    parser.add_argument("-o", "--output", metavar="DIR", type=Path, required=True, help="the folder for the results")
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=list(FORMATS),
        action="append",
        default=[],
        help="write this beside the JSON",
    )
    aligning.add_options(parser)
    parser.add_argument(
        "--ray", metavar="ADDRESS", nargs="?", const="local", help="run on Ray (default: a new cluster on this machine)"
    )
    parser.add_argument("--workers", metavar="N", type=int, help="on Ray (default: one a GPU, or one for 4 cores)")


def run(options: argparse.Namespace) -> int:
    common.check_needs(options, {"workers": "ray"})
    if options.workers is not None and options.workers < 1:
        raise ValueError(f"--workers is {options.workers}, but must be 1 or more")
    if options.ray and options.device not in (None, "cpu", "cuda"):
        raise ValueError("with --ray, --device is cpu or cuda: Ray chooses each worker's GPU")
    options.source.stat()
    writing.check_folder(options.output)
    common.quiet_transformers()
    from pathsum.speech import aligner
    from pathsum.speech.corpus import on_ray, running, sources, store, work

    search, name = aligning.search_of(options), common.model_of(options)
    search["language"] = aligner.Options.of(**search).language
    settings = work.Settings(os.path.abspath(name) if os.path.isdir(name) else name, options.device, search)
    corpus = sources.read(options.source, options.output, options.channel)
    endings = list(dict.fromkeys(FORMATS[kind] for kind in options.format if kind != "json"))
    results = store.Store(options.output, endings, settings, corpus.items, options.source)
    runner = functools.partial(work.in_one_process, settings=settings)
    if options.ray:
        runner = functools.partial(on_ray.on_ray, settings=settings, address=options.ray, workers=options.workers)
    with common.progress_bar("Aligning", log_every=30) as progress:
        summary = running.run(corpus, results, runner, progress)
    where = f"in {options.output / store.SUMMARY}"
    report.first_few([f"warning: {each['name']}: {each['warning']}" for each in summary.warnings], where)
    report.first_few([f"failed: {each['name']}: {each['cause']}" for each in summary.failures], where)
    print(
        f"{summary.aligned} aligned, {summary.reused} finished before, {len(summary.failures)} failed: listed {where}"
    )
    return 1 if summary.failures else 0
