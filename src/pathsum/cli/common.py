"""What several commands share.

Every command's module is loaded for `--help`, so none imports torch or numpy before it runs.
"""

import argparse
import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from pathsum._core.errors import needs_extra


def add_command(commands: Any, name: str, summary: str | None, **defaults: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(**defaults)
    return parser


def add_model(parser: Any, default: str = "facebook/wav2vec2-base-960h") -> None:
    parser.add_argument("--model", metavar="NAME", help=f"a Hugging Face model or its folder (default: {default})")


def model_of(options: argparse.Namespace) -> str:
    """The option has no default of its own, because some commands must know whether it was given."""
    from pathsum.speech.models import hub

    return options.model or hub.DEFAULT_CTC_MODEL


def dtype_of(options: argparse.Namespace) -> Any:
    import torch

    return options.dtype and getattr(torch, options.dtype)


def add_special_tokens(parser: Any) -> None:
    parser.add_argument("--blank", metavar="TOKEN", help="its token or column (default: <blk>, <pad> or the like)")
    parser.add_argument("--separator", metavar="TOKEN", help="the token between words (default: | or the like)")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="D", help="cpu, cuda, cuda:1, ... (default: the GPU, if there is one)")


def add_encoding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--encoding", metavar="NAME", help="of text files without a byte-order mark (default: utf-8)")


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace files that pathsum did not write")


def _channel(given: str) -> int:
    if (name := {"left": "0", "right": "1"}.get(given.lower(), given)).isdecimal():
        return int(name)
    raise argparse.ArgumentTypeError(f"{given!r} is not left, right or a number from 0")


def add_speech_options(parser: argparse.ArgumentParser, language: str, **model: str) -> None:
    """Those of every command that runs a model on audio."""
    add_model(parser, **model)
    add_device(parser)
    parser.add_argument(
        "--dtype",
        choices=["float16", "bfloat16", "float32"],
        help="the model's (default: float16 on a GPU, or float32)",
    )
    parser.add_argument("--language", metavar="CODE", help=language)
    parser.add_argument("--channel", metavar="N", type=_channel, help="left, right, 0, 1, ... (default: their mean)")
    parser.add_argument("--track", metavar="N", help="a video's audio track: 0, 1, ... or a language, such as de")
    parser.add_argument(
        "--no-refine-edges",
        dest="refine_edges",
        action="store_false",
        help="give a word just the frames of its tokens, and not all of its sound",
    )
    add_encoding(parser)
    add_overwrite(parser)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_needs(options: argparse.Namespace, needs: dict[str, str]) -> None:
    for name, other in needs.items():
        if getattr(options, name) is not None and not getattr(options, other):
            raise ValueError(f"{flag(name)} needs {flag(other)}")


def quiet_transformers() -> None:
    with needs_extra("speech"):
        import transformers
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


@contextlib.contextmanager
def progress_bar(title: str, log_every: float = math.inf) -> Iterator[Callable[[float, float], None]]:
    """A terminal gets a bar, which is gone afterwards. A log gets a line every so many seconds."""
    with needs_extra("speech"):
        from rich.console import Console
        from rich.progress import Progress
    # Results that are printed meanwhile stay on standard output, unless that is the same terminal.
    console, is_shared = Console(stderr=True, soft_wrap=True), sys.stdout.isatty()
    with Progress(console=console, transient=True, disable=not sys.stderr.isatty(), redirect_stdout=is_shared) as bar:
        task, logged = bar.add_task(title, total=None), time.monotonic()

        def update(done: float, total: float) -> None:
            nonlocal logged
            bar.update(task, completed=done, total=total)
            if bar.disable and time.monotonic() - logged >= log_every:
                logged = time.monotonic()
                print(f"{title}: {done:,.0f} of {total:,.0f}", file=sys.stderr)

        yield update
