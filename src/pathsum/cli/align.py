"""Find when each word of a text is said in a recording."""

import argparse
from pathlib import Path

from pathsum._core import writing
from pathsum.cli import aligning, common, report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "audio", metavar="AUDIO", type=Path, help="WAV, FLAC, MP3, Ogg or M4A; optional with --emissions"
    )
    # With nargs="?", argparse would refuse an option between the two files.
    parser.add_argument("text", metavar="TEXT", type=Path, help="plain text, SRT or WebVTT").required = False
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        type=Path,
        action="append",
        default=[],
        help="write .json, .srt, .vtt, .ass, .TextGrid, .ctm, .html, .txt (Audacity), .jsonl (NeMo) "
        "or .jsonl.gz (Lhotse); may be repeated",
    )
    aligning.add_options(parser)
    aligning.add_emissions(parser)


def run(options: argparse.Namespace) -> None:
    if options.text is None:
        options.audio, options.text = None, options.audio
    inputs = aligning.inputs_of(options)
    common.quiet_transformers()
    from pathsum.speech import output

    for path in options.output:
        ending = output.ending_of(path, has_audio=bool(options.audio and not options.audio.is_fifo()))
        writing.check_output(path, *inputs)
        if ending == ".html":
            output.page.check_length(common.check_audio(options.audio))
    found = aligning.align(options)
    for path in options.output:
        found.save(path)
    print(f"{'start':>9} {'end':>9} {'score':>6}  word")
    for word in found.words:
        print(f"{word.start:9.2f} {word.end:9.2f} {word.score:6.2f}  {word.word}")
    report.mismatches(found)
