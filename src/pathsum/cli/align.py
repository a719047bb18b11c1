"""Find when each word of a text is said in a recording."""

import argparse
from pathlib import Path

from pathsum.cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("audio", metavar="AUDIO", type=Path, help="a WAV, FLAC, MP3, Ogg or M4A file")
    parser.add_argument("text", metavar="TEXT", type=Path, help="a plain text file of the words spoken")
    common.add_model(parser)
    common.add_device(parser)
    parser.add_argument("-o", "--output", metavar="OUT.json", type=Path, help="also write the words as JSON")


def run(options: argparse.Namespace) -> None:
    for path in (options.audio, options.text):
        path.stat()
    common.quiet_transformers()
    from pathsum.speech import Aligner
    from pathsum.speech.alignment import check_destination
    from pathsum.speech.text import read_text

    if not options.text.is_fifo():
        read_text(options.text)
    common.check_audio(options.audio)
    if options.output:
        check_destination(options.output, options.audio, options.text)
    aligner = Aligner(*[options.model] if options.model else [], device=options.device)
    with common.progress_bar("Aligning") as progress:
        alignment = aligner.align(options.audio, options.text, progress=progress)
    if options.output:
        alignment.save(options.output)
    print(f"{'start':>9} {'end':>9} {'score':>6}  word")
    for word in alignment.words:
        print(f"{word.start:9.2f} {word.end:9.2f} {word.score:6.2f}  {word.word}")
