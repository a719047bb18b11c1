"""Find when each word of a text is said in a recording."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from pathsum._core import writing
from pathsum.cli import common, report

if TYPE_CHECKING:
    from pathsum.speech.aligner import AlignConfig, Alignment

_NEEDS = {"tokens": "emissions", "frame_seconds": "emissions", "blank": "tokens", "separator": "tokens"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("audio", metavar="AUDIO", type=Path, help="audio or video; optional with --emissions")
    # With nargs="?", argparse would refuse an option between the two files.
    parser.add_argument("text", metavar="TEXT", type=Path, help="plain text, SRT, WebVTT or TextGrid").required = False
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
    add_options(parser)
    add_emissions(parser)


def add_options(parser: argparse.ArgumentParser) -> None:
    """Those of every command that aligns."""
    common.add_speech_options(parser, language="for reading numbers (default: en), and for an MMS model's adapter")
    parser.add_argument("--keep-lines", action="store_true", help="give every line times, spoken or not")
    parser.add_argument(
        "--gap-penalty", metavar="X", type=float, default=3.0, help="higher values skip fewer lines (default: 3)"
    )
    parser.add_argument("--lexicon", metavar="FILE", type=Path, help="pronunciations, for a model of phones")


def add_emissions(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("with another model's emissions")
    group.add_argument("--emissions", metavar="FILE", type=Path, help="frames × tokens, in .npy, .npz or .safetensors")
    group.add_argument("--tokens", metavar="FILE", type=Path, help="their tokens (default: those of --model)")
    common.add_special_tokens(group)
    group.add_argument("--frame-seconds", metavar="S", type=float, help="a frame's length (default: from AUDIO)")


def config_of(options: argparse.Namespace) -> "AlignConfig":
    from pathsum.speech.aligner import AlignConfig
    from pathsum.speech.text.lexicon import Lexicon

    lexicon = Lexicon.load(options.lexicon, options.encoding)
    return AlignConfig(options.language, not options.keep_lines, options.gap_penalty, options.refine_edges, lexicon)


def inputs_of(options: argparse.Namespace) -> list[Path]:
    """The files that were named, once they are known to exist and the options to agree."""
    common.check_needs(options, _NEEDS)
    if options.audio is None and (options.emissions is None or options.channel is not None or options.track):
        raise ValueError("give AUDIO and TEXT")
    if options.emissions and bool(options.tokens) == bool(options.model):
        raise ValueError("--emissions needs either --tokens or --model, to tell what its columns stand for")
    paths = [path for path in (options.audio, options.text, options.emissions, options.tokens, options.lexicon) if path]
    for path in paths:
        path.stat()
    return paths


def align(options: argparse.Namespace) -> "Alignment":
    from pathsum.speech import aligner, audio
    from pathsum.speech.models.emissions import EmissionsFile
    from pathsum.speech.text import parse

    text, config = parse.load(options.text, options.encoding), config_of(options)
    if options.emissions:
        sound = options.audio and audio.from_file(options.audio, aligner.ENVELOPE_RATE, options.channel, options.track)
        described = {key: getattr(options, key) for key in (*_NEEDS, "model", "encoding")}
        file = EmissionsFile(options.emissions, **described)
        return aligner.align_emissions_file(file, text, sound, config, options.device)
    audio.probe(options.audio, options.channel, options.track)  # Before the model's slow load.
    model = aligner.Aligner(
        common.model_of(options), device=options.device, dtype=common.dtype_of(options), **vars(config)
    )
    with common.progress_bar("Aligning") as progress:
        return model.align(options.audio, text, channel=options.channel, track=options.track, progress=progress)


def run(options: argparse.Namespace) -> None:
    if options.text is None:
        options.audio, options.text = None, options.audio
    inputs = inputs_of(options)
    for path in options.output:
        writing.check_output(path, *inputs, overwrite=options.overwrite)
    common.quiet_transformers()
    from pathsum.speech import audio, formats

    for path in options.output:
        if formats.ending_of(path, has_audio=bool(options.audio and not options.audio.is_fifo())) == ".html":
            formats.html.check_length(audio.probe(options.audio, track=options.track))
    found = align(options)
    for path in options.output:
        found.save(path, overwrite=options.overwrite)
    print(f"{'start':>9} {'end':>9} {'score':>6}  word")
    for word in found.words:
        print(f"{word.start:9.2f} {word.end:9.2f} {word.score:6.2f}  {word.word}")
    report.mismatches(found)
