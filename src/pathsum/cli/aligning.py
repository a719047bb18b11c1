"""What the commands that align share: their options, and the alignment that those ask for."""

import argparse
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pathsum.cli import common

if TYPE_CHECKING:
    from pathsum.speech import Alignment
    from pathsum.speech.script import Script

_NEEDS = {"tokens": "emissions", "frame_seconds": "emissions", "blank": "tokens", "separator": "tokens"}


def _channel(given: str) -> int:
    if (name := {"left": "0", "right": "1"}.get(given.lower(), given)).isdecimal():
        return int(name)
    raise argparse.ArgumentTypeError(f"{given!r} is not left, right or a number from 0")


def add_options(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser)
    common.add_device(parser)
    parser.add_argument("--language", metavar="CODE", default="en", help="in which numbers are read (default: en)")
    parser.add_argument("--channel", metavar="N", type=_channel, help="left, right, 0, 1, ... (default: their mean)")
    parser.add_argument("--keep-lines", action="store_true", help="give every line times, spoken or not")
    parser.add_argument(
        "--gap-penalty", metavar="X", type=float, default=3.0, help="higher values skip fewer lines (default: 3)"
    )


def add_emissions(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("with another model's scores")
    group.add_argument("--emissions", metavar="FILE", type=Path, help="frames × tokens, in .npy, .npz or .safetensors")
    group.add_argument("--tokens", metavar="FILE", type=Path, help="their tokens (default: those of --model)")
    common.add_special_tokens(group)
    group.add_argument("--frame-seconds", metavar="S", type=float, help="a frame's length (default: from AUDIO)")


def search_of(options: argparse.Namespace) -> dict[str, Any]:
    return {"language": options.language, "skip_lines": not options.keep_lines, "gap_penalty": options.gap_penalty}


def inputs_of(options: argparse.Namespace) -> list[Path]:
    """The files that were named, once they are known to exist and the options to agree."""
    common.check_needs(options, _NEEDS)
    if options.audio is None and (options.emissions is None or options.channel is not None):
        raise ValueError("give AUDIO and TEXT")
    if options.emissions and bool(options.tokens) == bool(options.model):
        raise ValueError("--emissions needs either --tokens or --model, to tell what its columns stand for")
    paths = [path for path in (options.audio, options.text, options.emissions, options.tokens) if path]
    for path in paths:
        path.stat()
    return paths


def _with_emissions(options: argparse.Namespace, script: "Script") -> "Alignment":
    from pathsum._core.checks import choose_device
    from pathsum.speech import aligner, audio, emissions, model, spelling
    from pathsum.text.vocabulary import Vocabulary

    name, device = str(options.emissions), choose_device(options.device)
    scores = emissions.read(options.emissions, (options.audio or options.text).stem).to(device)
    recording = audio.read_recording(options.audio, None, options.channel)[1] if options.audio else None
    seconds = recording.seconds if recording else None
    frame_seconds = emissions.frame_seconds(options.frame_seconds, len(scores), seconds, name)
    if options.tokens:
        tokens = Vocabulary.read(options.tokens, options.blank, options.separator)
        speller: spelling.Speller = spelling.ListSpeller(emissions.fitted(tokens, scores, name), scores)
    else:
        speller = model.load_speller(options.model)
        if len(speller.tokens.names) != scores.shape[1]:
            raise ValueError(f"{name}: has {scores.shape[1]} columns, but the model has {len(speller.tokens.names)}")
    target = aligner.Target(script, speller, frame_seconds, aligner.Options.of(**search_of(options)))
    return dataclasses.replace(target.align(scores, seconds or len(scores) * frame_seconds), audio=recording)


def align(options: argparse.Namespace) -> "Alignment":
    from pathsum.speech import Aligner
    from pathsum.speech.script import Script

    script = Script.of(options.text)
    if options.audio:
        common.check_audio(options.audio, options.channel)
    if options.emissions:
        return _with_emissions(options, script)
    aligner = Aligner(common.model_of(options), device=options.device, **search_of(options))
    with common.progress_bar("Aligning") as progress:
        return aligner._align(options.audio, script, None, options.channel, progress)
