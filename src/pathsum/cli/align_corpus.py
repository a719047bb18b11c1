"""Align every recording of a folder, a manifest or a Kaldi data directory."""

import argparse
import functools
from pathlib import Path

from pathsum._core import writing
from pathsum.cli import align, common, folders

MAX_WORKERS = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", type=Path, help="a folder, or a manifest in JSON Lines or CSV")
    parser.add_argument("-o", "--output", metavar="DIR", type=Path, required=True, help="the folder for the results")
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=list(folders.FORMATS),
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
    from pathsum.speech.corpus import parallel, sources, worker
    from pathsum.speech.corpus.run import Runner

    model = str(Path(name).absolute()) if Path(name := common.model_of(options)).is_dir() else name
    config = worker.WorkerConfig(
        model, options.device, align.config_of(options), options.track, options.encoding, common.dtype_of(options)
    )
    corpus = sources.read(options.source, options.output, options.channel, options.encoding)
    runner: Runner = functools.partial(worker.in_one_process, config=config)
    if on_cluster:
        runner = functools.partial(parallel.on_ray, config=config, workers=options.workers, address=options.ray)
    elif options.ray or options.workers:
        runner = functools.partial(parallel.in_processes, config=config, workers=options.workers)
    return folders.fill(
        options, options.source, corpus, runner, config.settings(), folders.FORMATS, ("Aligning", "aligned")
    )
