"""Turn recordings, or audio as it arrives, into words with times."""

import argparse
import collections
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pathsum._core import writing
from pathsum.cli import common, report

if TYPE_CHECKING:
    from pathsum.speech import Transcriber, Transcript

USUAL_BONUS = 5.0
USUAL_LATTICE_BEAM = 6.0
_SEARCH = {
    "beam": (float, "how far behind the best a path may fall (default: 17)"),
    "max_active": (int, "the most paths kept from frame to frame (default: 10000)"),
    "acoustic_scale": (float, "the weight of the audio against the language model (default: 2)"),
    "word_penalty": (float, "what each word costs (default: 0)"),
    "lattice_beam": (float, "how far behind the best an alternative may be (default: 6)"),
    "skip_blanks_above": (float, "skip frames whose blank is more probable than this (default: 1, which skips none)"),
}
_LATTICE_SUFFIXES = {"kaldi": ".lat", "openfst": ".fst", "graphviz": ".dot"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("audio", metavar="AUDIO", type=Path, nargs="+", help="WAV, FLAC, MP3, Ogg or M4A files")
    common.add_model(parser)
    common.add_device(parser)
    parser.add_argument("--format", choices=["text", "json", "ctm", "srt"], default="text", help="(default: text)")
    parser.add_argument("--reference", metavar="FILE", type=Path, help="the true words: print the word error rate")
    parser.add_argument("--stream", action="store_true", help="with - for AUDIO: read 16-bit PCM from standard input")
    parser.add_argument("--rate", metavar="HZ", type=int, help="that input's sample rate (default: 16000)")
    search = parser.add_argument_group("with a language model")
    search.add_argument("--graph", metavar="GRAPH", type=Path, help="from `pathsum graph build`, or an OpenFst file")
    search.add_argument("--words", metavar="FILE", type=Path, help="the words of an OpenFst file")
    search.add_argument("--boost", metavar="WORD[:BONUS]", action="append", help="favour a word (default bonus: 5)")
    search.add_argument("--nbest", metavar="N", type=int, help="give up to N texts for each recording")
    search.add_argument("--lattice-dir", metavar="DIR", type=Path, help="write each recording's lattice here")
    search.add_argument("--lattice-format", choices=list(_LATTICE_SUFFIXES), help="(default: kaldi)")
    for name, (kind, meaning) in _SEARCH.items():
        search.add_argument(common.flag(name), metavar="X", type=kind, help=meaning)


def _check(options: argparse.Namespace) -> None:
    from pathsum.wfst.lattice import MAX_ALTERNATIVES

    needs = dict.fromkeys((*_SEARCH, "words", "boost", "nbest", "lattice_dir"), "graph")
    common.check_needs(options, needs | {"lattice_format": "lattice_dir", "rate": "stream"})
    if options.stream != (Path("-") in options.audio) or (options.stream and len(options.audio) > 1):
        raise ValueError("--stream goes with - as the only AUDIO")
    if options.format == "srt" and (len(options.audio) > 1 or options.stream):
        raise ValueError("--format srt holds one recording: give one AUDIO file")
    if options.nbest is not None and not 1 <= options.nbest <= MAX_ALTERNATIVES:
        raise ValueError(f"--nbest is {options.nbest}, but must be from 1 to {MAX_ALTERNATIVES:,}")
    if options.nbest and options.format not in ("json", *["text"] * (not options.stream)):
        raise ValueError("--nbest goes with --format json, or with the text of files")
    if options.rate is not None and not 1000 <= options.rate <= 10**6:
        raise ValueError(f"--rate is {options.rate}, but must be from 1000 to 1000000")
    for path in filter(None, (*options.audio[options.stream :], options.graph, options.words, options.reference)):
        path.stat()


def _names(paths: list[Path]) -> list[str]:
    """Each recording's name in the output: its file's stem, or its whole path where stems are equal."""
    stems = collections.Counter(path.stem for path in paths)
    names = [re.sub(r"\s", "_", path.stem if stems[path.stem] == 1 else str(path)) for path in paths]
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise ValueError(f"{name}: is the name of {count} of the recordings")
    return names


def _bonuses(given: list[str] | None) -> dict[str, float] | None:
    """A word may hold a colon itself: only a number after the last one is a bonus."""
    pairs = (re.fullmatch(r"(.*?)(?::([-+]?(?:\d+\.?\d*|\.\d+)))?", each, re.DOTALL) for each in given or [])
    return {pair[1]: float(pair[2] or USUAL_BONUS) for pair in pairs if pair} or None


def _save_words(options: argparse.Namespace, transcriber: "Transcriber") -> None:
    """Beside the lattices, unless the user has them in a file already."""
    if options.lattice_dir and not options.words and transcriber._decoder is not None:
        names = {0: "<eps>"} | dict(transcriber._decoder._graph.words or {})
        text = "".join(f"{'_'.join(name.split())} {key}\n" for key, name in names.items()).encode()
        if (path := options.lattice_dir / "words.txt").exists() and path.read_bytes() != text:
            raise ValueError(f"{path}: holds the words of another graph: choose another --lattice-dir")
        with writing.atomic_write(path) as file:
            file.write(text)


def _report(options: argparse.Namespace, name: str, transcript: "Transcript") -> None:
    if not transcript.reached_final:
        report.say(f"{name}: no complete sentence survived, so its last word may be missing")
    if options.lattice_dir and transcript.lattice is not None:
        path = options.lattice_dir / (
            re.sub(r"[/\\:]", "_", name) + _LATTICE_SUFFIXES[options.lattice_format or "kaldi"]
        )
        writing.check_output(path, options.graph)
        transcript.lattice.save(path, key=name)


def _from_files(
    options: argparse.Namespace, transcriber: "Transcriber", names: list[str], lengths: list[float]
) -> list[str]:
    from pathsum.speech.output import transcripts

    texts = []
    for name, path, seconds in zip(names, options.audio, lengths, strict=True):
        with common.progress_bar("Transcribing") as progress:
            transcript = transcriber.transcribe(path, boost=_bonuses(options.boost), progress=progress)
        _report(options, name, transcript)
        written = transcripts.write(options.format, name, transcript, len(names) == 1, options.nbest, seconds)
        print(written, end="", flush=True)
        texts.append(transcript.text)
    return texts


def _from_standard_input(options: argparse.Namespace, transcriber: "Transcriber", name: str) -> list[str]:
    """Text comes word by word, with a line for each utterance. The other formats wait for an utterance's end."""
    from pathsum.speech import live
    from pathsum.speech.output import transcripts

    source: Any = sys.stdin.buffer
    pieces, texts, gap = live.read_pcm(source, options.rate or 16_000, transcriber._model.rate), list[str](), ""
    for words, ended in live.listen(transcriber, pieces, _bonuses(options.boost)):
        if words and options.format == "text":
            print(gap + " ".join(words), end="", flush=True)
            gap = " "
        if ended is not None and ended.words:
            texts.append(ended.text)
            _report(options, f"{name}-{len(texts)}", ended)
            rest = transcripts.write(options.format, name, ended, True, options.nbest)
            print("\n" if options.format == "text" else rest, end="", flush=True)
            gap = ""
    return [" ".join(texts)]


def run(options: argparse.Namespace) -> None:
    _check(options)
    common.quiet_transformers()
    from pathsum.speech import Transcriber, scoring

    names = ["stream"] if options.stream else _names(options.audio)
    references = options.reference and scoring.read_references(options.reference, names)
    lengths = [common.check_audio(path) for path in options.audio[options.stream :]]
    search = {name: value for name in (*_SEARCH, "words") if (value := getattr(options, name)) is not None}
    if options.graph and (options.nbest or options.lattice_dir or options.format in ("json", "ctm")):
        search.setdefault("lattice_beam", USUAL_LATTICE_BEAM)
    transcriber = Transcriber(common.model_of(options), graph=options.graph, device=options.device, **search)
    if options.lattice_dir:
        options.lattice_dir.mkdir(parents=True, exist_ok=True)
        _save_words(options, transcriber)
    texts = (
        _from_standard_input(options, transcriber, names[0])
        if options.stream
        else _from_files(options, transcriber, names, lengths)
    )
    if references:
        errors = sum(map(scoring.edit_distance, references, map(scoring.plain_words, texts)))
        words = sum(map(len, references))
        line = f"word error rate: {100 * errors / words:.1f} % ({errors} of {words} words)"
        print(line, file=sys.stdout if options.format == "text" else sys.stderr)
