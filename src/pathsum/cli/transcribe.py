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
    from pathsum.wfst import Graph

DEFAULT_BONUS = 5.0
DEFAULT_LATTICE_BEAM = 6.0
_SEARCH = {
    "beam": (float, "how far behind the best a path may fall (default: 17)"),
    "max_active": (int, "the most paths kept from frame to frame (default: 10000)"),
    "acoustic_scale": (float, "the weight of the audio against the language model (default: the graph's)"),
    "word_penalty": (float, "what each word costs (default: 0)"),
    "lattice_beam": (float, "how far behind the best an alternative may be (default: 6)"),
    "skip_blanks_above": (float, "skip frames whose blank is more probable than this (default: 1, which skips none)"),
}
_LATTICE_ENDINGS = {"kaldi": ".lat", "openfst": ".fst", "graphviz": ".dot"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("audio", metavar="AUDIO", type=Path, nargs="+", help="audio or video files")
    common.add_speech_options(parser, language="for an MMS model's adapter")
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
    search.add_argument("--lattice-format", choices=list(_LATTICE_ENDINGS), help="(default: kaldi)")
    for name, (kind, meaning) in _SEARCH.items():
        search.add_argument(common.flag(name), metavar="X", type=kind, help=meaning)


def _check(options: argparse.Namespace) -> None:
    from pathsum.wfst.lattice import MAX_ALTERNATIVES

    needs = dict.fromkeys((*_SEARCH, "words", "boost", "nbest", "lattice_dir"), "graph")
    common.check_needs(options, needs | {"lattice_format": "lattice_dir", "rate": "stream"})
    if options.stream != (Path("-") in options.audio) or (options.stream and len(options.audio) > 1):
        raise ValueError("--stream goes with - as the only AUDIO")
    if options.stream and (options.track or options.channel is not None):
        raise ValueError("--channel and --track go with files: a stream is one channel already")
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
    return {pair[1]: float(pair[2] or DEFAULT_BONUS) for pair in pairs if pair} or None


def _lattice_path(options: argparse.Namespace, name: str, ending: str | None = None) -> Path:
    folder: Path = options.lattice_dir
    return folder / (re.sub(r"[/\\:]", "_", name) + (ending or _LATTICE_ENDINGS[options.lattice_format or "kaldi"]))


def _earlier_lattices(options: argparse.Namespace, names: list[str]) -> list[Path]:
    """Our own of these recordings, in any format. Anybody else's file in a new one's place is refused."""
    if options.stream:
        names = [path.stem for path in options.lattice_dir.glob("stream-*") if path.stem[7:].isdecimal()]
    for path in filter(Path.exists, (_lattice_path(options, name) for name in names)):
        writing.check_output(path, options.graph, options.words, options.reference, overwrite=options.overwrite)
    paths = {_lattice_path(options, name, ending) for name in names for ending in _LATTICE_ENDINGS.values()}
    return [path for path in paths if writing.is_ours(path) and not path.samefile(options.graph)]


def _save_words(options: argparse.Namespace, graph: "Graph") -> None:
    """Beside the lattices. Replacing another graph's would leave its lattices with the wrong words."""
    names, path = {0: "<eps>"} | dict(graph.words or {}), options.lattice_dir / "words.txt"
    text = "".join(f"{name.replace(' ', '_')} {key}\n" for key, name in names.items()).encode()
    if path.exists() and path.read_bytes() == text:
        return
    if path.exists() and not options.overwrite:
        raise ValueError(f"{path}: holds other words than this graph's: choose another --lattice-dir, or --overwrite")
    writing.write_bytes(path, text, overwrite=options.overwrite)


def _report(options: argparse.Namespace, name: str, transcript: "Transcript") -> None:
    for warning in transcript.warnings:
        report.say(f"warning: {name}: {warning}")
    if not transcript.reached_final:
        report.say(f"{name}: no complete sentence survived, so its last word may be missing")
    if options.lattice_dir and transcript.lattice is not None:
        transcript.lattice.save(_lattice_path(options, name), key=name, overwrite=options.overwrite)


def _from_files(options: argparse.Namespace, transcriber: "Transcriber", seconds: dict[str, float]) -> list[str]:
    from pathsum.speech.formats import transcripts

    texts, chosen = [], {"channel": options.channel, "track": options.track}
    for name, path in zip(seconds, options.audio, strict=True):
        with common.progress_bar("Transcribing") as progress:
            found = transcriber.transcribe(path, boost=_bonuses(options.boost), progress=progress, **chosen)
        _report(options, name, found)
        text = transcripts.render(options.format, name, found, len(seconds) == 1, options.nbest, seconds[name])
        print(text, end="", flush=True)
        texts.append(found.text)
    return texts


def _from_standard_input(options: argparse.Namespace, transcriber: "Transcriber", name: str) -> list[str]:
    """Text comes word by word, with a line for each utterance. The other formats wait for an utterance's end."""
    from pathsum.speech import streaming
    from pathsum.speech.formats import transcripts

    source: Any = sys.stdin.buffer
    pieces, texts, gap = streaming.read_pcm(source, options.rate or 16_000, transcriber.model.sample_rate), [], ""
    for words, ended in streaming.transcribe_stream(transcriber, pieces, _bonuses(options.boost)):
        if words and options.format == "text":
            print(gap + " ".join(words), end="", flush=True)
            gap = " "
        if ended is not None and ended.words:
            texts.append(ended.text)
            _report(options, f"{name}-{len(texts)}", ended)
            rest = transcripts.render(options.format, name, ended, True, options.nbest)
            print("\n" if options.format == "text" else rest, end="", flush=True)
            gap = ""
    return [" ".join(texts)]


def run(options: argparse.Namespace) -> None:
    _check(options)
    names = ["stream"] if options.stream else _names(options.audio)
    stale = _earlier_lattices(options, names) if options.lattice_dir else []
    common.quiet_transformers()
    from pathsum.speech import Transcriber, audio, wer

    references = options.reference and wer.read_references(options.reference, names, options.encoding)
    files = zip(names, options.audio[options.stream :], strict=False)
    seconds = {name: audio.probe(path, options.channel, options.track) for name, path in files}
    keys = (*_SEARCH, "graph", "words", "device", "language", "encoding")
    given = {key: value for key in keys if (value := getattr(options, key)) is not None}
    if options.graph and (options.nbest or options.lattice_dir or options.format in ("json", "ctm")):
        given.setdefault("lattice_beam", DEFAULT_LATTICE_BEAM)
    transcriber = Transcriber(common.model_of(options), **given)
    if options.lattice_dir and transcriber.decoder is not None:
        options.lattice_dir.mkdir(parents=True, exist_ok=True)
        if not options.words:
            _save_words(options, transcriber.decoder.graph)
        for path in stale:
            path.unlink()
    if options.stream:
        texts = _from_standard_input(options, transcriber, names[0])
    else:
        texts = _from_files(options, transcriber, seconds)
    if references:
        errors, words = sum(map(wer.word_errors, references, map(wer.plain_words, texts))), sum(map(len, references))
        line = f"word error rate: {100 * errors / words:.1f} % ({errors} of {words} words)"
        print(line, file=sys.stdout if options.format == "text" else sys.stderr)
