"""Turn recordings into words with times."""

import argparse
import sys
from pathlib import Path

from pathsum.cli import common

_SEARCH = {
    "beam": (float, "how far behind the best a path may fall (default: 17)"),
    "max_active": (int, "the most paths kept from frame to frame (default: 10000)"),
    "acoustic_scale": (float, "the weight of the audio against the language model (default: 2)"),
    "word_penalty": (float, "what each word costs (default: 0)"),
    "skip_blanks_above": (float, "skip frames whose blank is more probable than this (default: 1, which skips none)"),
}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("audio", metavar="AUDIO", type=Path, nargs="+", help="WAV, FLAC, MP3, Ogg or M4A files")
    common.add_model(parser)
    common.add_device(parser)
    parser.add_argument("--format", choices=["text", "json", "ctm", "srt"], default="text", help="(default: text)")
    parser.add_argument("--reference", metavar="FILE", type=Path, help="the true words: print the word error rate")
    search = parser.add_argument_group("with a language model")
    search.add_argument("--graph", metavar="GRAPH", type=Path, help="from `pathsum graph build`, or an OpenFst file")
    search.add_argument("--words", metavar="FILE", type=Path, help="the words of an OpenFst file")
    for name, (kind, meaning) in _SEARCH.items():
        search.add_argument(_flag(name), metavar="X", type=kind, help=meaning)


def run(options: argparse.Namespace) -> None:
    search = {name: value for name in (*_SEARCH, "words") if (value := getattr(options, name)) is not None}
    if search and not options.graph:
        raise ValueError(f"{_flag(next(iter(search)))} needs --graph")
    if options.format == "srt" and len(options.audio) > 1:
        raise ValueError("--format srt holds one recording: give one AUDIO")
    for path in filter(None, (*options.audio, options.graph, options.words, options.reference)):
        path.stat()
    common.quiet_transformers()
    from pathsum.speech import Transcriber, formats, scoring

    names = formats.names_of(options.audio)
    references = options.reference and scoring.read_references(options.reference, names)
    for path in options.audio:
        common.check_audio(path)
    transcriber = Transcriber(
        *[options.model] if options.model else [], graph=options.graph, device=options.device, **search
    )
    transcripts = []
    for name, path in zip(names, options.audio, strict=True):
        with common.progress_bar("Transcribing") as progress:
            transcripts.append(transcript := transcriber.transcribe(path, progress=progress))
        if not transcript.reached_final:
            print(f"pathsum: {path}: no complete sentence survived, so its last word may be missing", file=sys.stderr)
        print(formats.write(options.format, name, transcript, is_alone=len(names) == 1), end="", flush=True)
    if references:
        errors = sum(map(scoring.edit_distance, references, (scoring.plain_words(t.text) for t in transcripts)))
        words = sum(map(len, references))
        line = f"word error rate: {100 * errors / words:.1f} % ({errors} of {words} words)"
        print(line, file=sys.stdout if options.format == "text" else sys.stderr)
