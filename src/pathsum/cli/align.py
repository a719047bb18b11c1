"""Find when each word of a text is said in a recording."""

import argparse
import sys
from pathlib import Path

from pathsum.extras import needs_extra


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("audio", metavar="AUDIO", type=Path, help="a WAV, FLAC, MP3, Ogg or M4A file")
    parser.add_argument("text", metavar="TEXT", type=Path, help="a plain text file of the words spoken")
    parser.add_argument(
        "--model", metavar="NAME", help="a Hugging Face CTC model or its folder (default: facebook/wav2vec2-base-960h)"
    )
    parser.add_argument("--device", metavar="D", help="cpu, cuda, cuda:1, ... (default: the GPU, if there is one)")
    parser.add_argument("-o", "--output", metavar="OUT.json", type=Path, help="also write the words as JSON")


def run(options: argparse.Namespace) -> None:
    for path in (options.audio, options.text):
        path.stat()
        if options.output and options.output.exists() and options.output.samefile(path):
            raise ValueError(f"{options.output}: is an input, and would be overwritten")
    with needs_extra("speech"):
        import transformers
        from rich.console import Console
        from rich.progress import Progress
    from pathsum.speech import Aligner
    from pathsum.speech.alignment import check_destination
    from pathsum.speech.audio import open_audio
    from pathsum.speech.text import read_text

    # Find what is plainly wrong before the model's slow load. A pipe can be read only once.
    if not options.text.is_fifo():
        read_text(options.text)
    if not options.audio.is_fifo():
        with open_audio(options.audio):
            pass
    if options.output:
        check_destination(options.output)
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    aligner = Aligner(*[options.model] if options.model else [], device=options.device)
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("Aligning", total=None)
        alignment = aligner.align(
            options.audio, options.text, progress=lambda done, total: bar.update(task, completed=done, total=total)
        )
    if options.output:
        alignment.save(options.output)
    print(f"{'start':>9} {'end':>9} {'score':>6}  word")
    for word in alignment.words:
        print(f"{word.start:9.2f} {word.end:9.2f} {word.score:6.2f}  {word.word}")
