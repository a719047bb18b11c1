"""Cut a recording into a clip for each line of its text, with a manifest."""

import argparse
import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING

from pathsum._core import writing
from pathsum.cli import aligning, common, report

if TYPE_CHECKING:
    from pathsum.speech import Alignment


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("audio", metavar="AUDIO", type=Path, help="a WAV, FLAC, MP3, Ogg or M4A file")
    parser.add_argument("text", metavar="TEXT", type=Path, help="plain text, SRT, WebVTT, or an alignment's .json")
    parser.add_argument("-o", "--output", metavar="DIR", type=Path, required=True, help="the folder for the clips")
    parser.add_argument(
        "--min-confidence", metavar="X", type=float, default=0.8, help="leave out lines below this (default: 0.8)"
    )
    aligning.add_options(parser)
    aligning.add_emissions(parser)


def _saved(options: argparse.Namespace) -> "Alignment":
    """The audio may have moved since, or be another copy."""
    from pathsum.speech import Alignment, audio

    found = Alignment.load(options.text)
    channel = found.audio.channel if found.audio and options.channel is None else options.channel
    recording = audio.read_recording(options.audio, None, channel)[1]
    seconds, then = recording.seconds, found.audio.seconds if found.audio else None
    if max(found.end - seconds, abs((then or seconds) - seconds)) > audio.SLACK_SECONDS:
        raise ValueError(f"{options.audio}: lasts {seconds:.2f} s, but {options.text} is of {then or found.end:.2f} s")
    return dataclasses.replace(found, audio=recording, end=found.end if found.audio else seconds)


def run(options: argparse.Namespace) -> None:
    aligning.inputs_of(options)
    if not 0 <= options.min_confidence <= 1:
        raise ValueError(f"--min-confidence is {options.min_confidence}, but must be from 0 to 1")
    if options.audio.is_fifo():
        raise ValueError(f"{options.audio}: is a pipe, but must be read twice")
    writing.check_folder(options.output)
    common.quiet_transformers()
    from pathsum.speech import cutting

    cutting.other_entries(options.output, os.path.abspath(options.audio), options.channel)
    found = _saved(options) if options.text.suffix.lower() == ".json" else aligning.align(options)
    kept, left = cutting.cut(found, options.output, options.min_confidence)
    report.mismatches(found)
    print(f"clips written: {len(kept)}, listed in {options.output / cutting.MANIFEST}")
    print(f"lines left out: {len(left)} doubtful, {sum(not line.spoken for line in found.lines)} not spoken")
