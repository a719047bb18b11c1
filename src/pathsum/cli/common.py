"""What several commands share."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pathsum.extras import needs_extra


def add_command(commands: Any, name: str, summary: str | None, **defaults: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(**defaults)
    return parser


def add_model(parser: Any) -> None:
    parser.add_argument(
        "--model", metavar="NAME", help="a Hugging Face CTC model or its folder (default: facebook/wav2vec2-base-960h)"
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="D", help="cpu, cuda, cuda:1, ... (default: the GPU, if there is one)")


def quiet_transformers() -> None:
    with needs_extra("speech"):
        import transformers
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


def check_audio(path: Path) -> None:
    """Find what is plainly wrong before the model's slow load. A pipe can be read only once."""
    from pathsum.speech.audio import open_audio

    if not path.is_fifo():
        with open_audio(path):
            pass


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float, float], None]]:
    """On a terminal only, and gone afterwards."""
    with needs_extra("speech"):
        from rich.console import Console
        from rich.progress import Progress
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
