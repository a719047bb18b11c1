"""The `pathsum` command."""

import argparse
import gc
import io
import os
import sys
from collections.abc import Sequence

import pathsum
from pathsum._core import errors, reading
from pathsum.cli import align, align_corpus, common, cut, graph, info, lm, transcribe, warmup


def _never_fail_to_print() -> None:
    """An ASCII locale says nothing of the user's text, so it gets UTF-8; any other escapes what it lacks."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8" if stream.encoding == "ascii" else None, errors="backslashreplace")


def main(words: Sequence[str] | None = None) -> int:
    _never_fail_to_print()
    # Results are many small objects, and each full collection walks all of torch and transformers.
    gc.set_threshold(50_000)
    parser = argparse.ArgumentParser("pathsum", description=pathsum.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"pathsum {pathsum.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (align, cut, align_corpus, transcribe, lm, graph, warmup, info):
        name = command.__name__.rpartition(".")[2].replace("_", "-")
        command.add_arguments(common.add_command(commands, name, command.__doc__, run=command.run))
    options, status = parser.parse_args(words), 0
    try:
        reading.check_encoding(getattr(options, "encoding", None))
        status = options.run(options) or 0
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (OSError, ValueError, ModuleNotFoundError, MemoryError) as error:
        print(f"pathsum: {errors.describe(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
