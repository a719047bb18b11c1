"""Align every recording of a folder, a manifest or a Kaldi data directory."""

import argparse
import functools
from pathlib import Path

from pathsum._core import writing
from pathsum.cli import align, common, report

FORMATS = {name.lower(): f".{name}" for name in ("json", "srt", "vtt", "ass", "TextGrid", "ctm", "html")}
FORMATS |= {"audacity": ".labels.txt", "nemo": ".jsonl", "lhotse": ".jsonl.gz"}
MAX_WORKERS = 4096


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
    align.add_options(parser)
    parser.add_argument("--workers", metavar="N", type=int, help="run so many processes, each with a model")
    parser.add_argument(
        "--ray",
        metavar="ADDRESS",
        nargs="?",
        const="local",
        help="use a whole Ray cluster (auto or HOST:PORT), or without an address this whole machine",
    )


def run(options: argparse.Namespace) -> int:
    if options.workers is not None and not 1 <= options.workers <= MAX_WORKERS:
        raise ValueError(f"--workers is {options.workers}, but must be from 1 to {MAX_WORKERS:,}")
    if (on_cluster := options.ray not in (None, "", "local")) and options.device not in (None, "cpu", "cuda"):
        raise ValueError("with --ray, --device is cpu or cuda: Ray chooses each worker's GPU")
    options.source.stat()
    writing.check_folder(options.output)
    common.quiet_transformers()
    from pathsum.speech.corpus import parallel, sources, store, worker
    from pathsum.speech.corpus.run import Runner, align_corpus

    model = str(Path(name).absolute()) if Path(name := common.model_of(options)).is_dir() else name
    config = worker.WorkerConfig(model, options.device, align.config_of(options), options.track, options.encoding)
    corpus = sources.read(options.source, options.output, options.channel, options.encoding)
    endings = list(dict.fromkeys(FORMATS[kind] for kind in options.format if kind != "json"))
    results = store.Store(options.output, options.source, corpus.entries, endings, config, options.overwrite)
    runner: Runner = functools.partial(worker.in_one_process, config=config)
    if on_cluster:
        runner = functools.partial(parallel.on_ray, config=config, workers=options.workers, address=options.ray)
    elif options.ray or options.workers:
        runner = functools.partial(parallel.in_processes, config=config, workers=options.workers)
    with common.progress_bar("Aligning", log_every=30) as progress:
        summary = align_corpus(corpus, results, runner, progress)
    where = f"in {options.output / store.SUMMARY}"
    report.first_few([f"warning: {each['name']}: {each['warning']}" for each in summary.warnings], where)
    report.first_few([f"failed: {each['name']}: {each['cause']}" for each in summary.failures], where)
    print(
        f"{summary.aligned} aligned, {summary.reused} finished before, {len(summary.failures)} failed: listed {where}"
    )
    return 1 if summary.failures else 0
