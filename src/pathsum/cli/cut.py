"""Cut a recording into a clip for each line of its text, with a manifest."""

import argparse
from pathlib import Path

from pathsum._core import writing
from pathsum.cli import align, common, report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("audio", metavar="AUDIO", type=Path, help="audio or video")
    parser.add_argument("text", metavar="TEXT", type=Path, help="plain text, SRT, WebVTT, TextGrid, or a saved .json")
    parser.add_argument("-o", "--output", metavar="DIR", type=Path, required=True, help="the folder for the clips")
    parser.add_argument(
        "--min-confidence", metavar="X", type=float, default=0.8, help="leave out lines below this (default: 0.8)"
    )
    align.add_options(parser)
    align.add_emissions(parser)


def run(options: argparse.Namespace) -> None:
    align.inputs_of(options)
    if not 0 <= options.min_confidence <= 1:
        raise ValueError(f"--min-confidence is {options.min_confidence}, but must be from 0 to 1")
    if options.audio.is_fifo():
        raise ValueError(f"{options.audio}: is a pipe, but must be read twice")
    writing.check_folder(options.output)
    common.quiet_transformers()
    from pathsum.speech import clips

    clips.read_manifest(options.output, options.overwrite)  # One that is not ours is refused before the slow work.
    if options.text.suffix.lower() == ".json":
        found = clips.load_alignment(options.text, options.audio, options.channel, options.track)
    else:
        found = align.align(options)
    kept, doubtful = clips.cut(found, options.output, options.min_confidence, options.overwrite)
    report.mismatches(found)
    print(f"clips written: {len(kept)}, listed in {options.output / clips.MANIFEST}")
    print(f"lines left out: {doubtful} doubtful, {sum(not line.spoken for line in found.lines)} not spoken")
