"""Turn recordings, or audio as it arrives, into words with times."""

import argparse
import collections
import functools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pathsum._core import writing
from pathsum.cli import common, folders, lattices, report

if TYPE_CHECKING:
    from pathsum.speech import Transcript
    from pathsum.speech.corpus.sources import Corpus
    from pathsum.speech.transcriber import Boost, Recognizer

FORMATS = {"text": ".txt"} | folders.FORMATS
PRINTED = ("text", "json", "ctm", "srt")
DEFAULT_LATTICE_BEAM = 6.0
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)"
_BEAM_SEARCH = {
    "beam_size": (int, "the hypotheses kept (default: 16 for CTC, 4 for a transducer)"),
    "lm_weight": (float, "the weight of the language model"),
    "word_bonus": (float, "what each word earns, beside the language model"),
    "boost_weight": (float, "what each letter of a boosted phrase earns"),
}
_GRAPH_SEARCH = {
    "beam": (float, "how far behind the best a path may fall (default: 17)"),
    "max_active": (int, "the most paths kept from frame to frame (default: 10000)"),
    "acoustic_scale": (float, "the weight of the audio against the language model (default: the graph's)"),
    "word_penalty": (float, "what each word costs (default: 0)"),
    "lattice_beam": (float, "how far behind the best an alternative may be (default: 6)"),
    "skip_blanks_above": (float, "skip frames whose blank is more probable than this (default: 1, which skips none)"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("audio", metavar="AUDIO", type=Path, nargs="+", help="audio or video files, or folders of them")
    parser.add_argument(
        "-o",
        "--output",
        metavar="PATH",
        dest="outputs",
        type=Path,
        action="append",
        default=[],
        help="for one file: write .txt or any format of `align`, and may be repeated; for more: the folder for them",
    )
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=list(FORMATS),
        action="append",
        default=[],
        help="print text (the default), json, ctm or srt; or write this beside each JSON in a folder",
    )
    default = "nvidia/parakeet-tdt-0.6b-v3, a download of 2.5 GB; with --graph, facebook/wav2vec2-base-960h"
    common.add_speech_options(parser, language="for an MMS model's adapter", default=default)
    parser.add_argument("--reference", metavar="FILE", type=Path, help="the true words: print the word error rate")
    parser.add_argument("--stream", action="store_true", help="with - for AUDIO: read 16-bit PCM from standard input")
    parser.add_argument("--rate", metavar="HZ", type=int, help="that input's sample rate (default: 16000)")
    beam = parser.add_argument_group("beam search")
    beam.add_argument("--lm", metavar="FILE", type=Path, help="an n-gram model: ARPA, or from `pathsum lm build`")
    beam.add_argument("--boost", metavar="PHRASE[:BONUS]", action="append", help="favour a phrase, or a graph's word")
    beam.add_argument("--boost-file", metavar="FILE", type=Path, action="append", help="a phrase on each line")
    beam.add_argument("--nbest", metavar="N", type=int, help="give up to N texts for each recording")
    graph = parser.add_argument_group("with a graph")
    graph.add_argument("--graph", metavar="GRAPH", type=Path, help="from `pathsum graph build`, or an OpenFst file")
    graph.add_argument("--words", metavar="FILE", type=Path, help="the words of an OpenFst file")
    graph.add_argument("--lattice-dir", metavar="DIR", type=Path, help="write each recording's lattice here")
    graph.add_argument("--lattice-format", choices=list(lattices.ENDINGS), help="(default: kaldi)")
    for group, table in (beam, _BEAM_SEARCH), (graph, _GRAPH_SEARCH):
        for name, (kind, meaning) in table.items():
            group.add_argument(common.flag(name), metavar="X", type=kind, help=meaning)


def _inputs(options: argparse.Namespace) -> list[Path]:
    others = options.graph, options.words, options.lm, options.reference, *(options.boost_file or ())
    return [*options.audio[options.stream :], *filter(None, others)]


def _fills_folder(options: argparse.Namespace) -> bool:
    paths = [*options.audio, *options.outputs]
    return bool(options.outputs) and (len(options.audio) > 1 or any(map(Path.is_dir, paths)))


def _check_search(options: argparse.Namespace) -> None:
    from pathsum.wfst.lattice import MAX_ALTERNATIVES

    needs = dict.fromkeys((*_GRAPH_SEARCH, "words", "lattice_dir"), "graph") | {"lattice_format": "lattice_dir"}
    common.check_needs(options, needs | {"lm_weight": "lm", "word_bonus": "lm", "rate": "stream"})
    for name in (*_BEAM_SEARCH, "lm") if options.graph else ():
        if getattr(options, name) is not None:
            raise ValueError(f"{common.flag(name)} does not go with --graph, which has a search of its own")
    if options.boost_weight is not None and not (options.boost or options.boost_file):
        raise ValueError("--boost-weight needs --boost or --boost-file")
    most = MAX_ALTERNATIVES if options.graph else 128
    if options.nbest is not None and not 1 <= options.nbest <= most:
        raise ValueError(f"--nbest is {options.nbest}, but must be from 1 to {most:,}")


def _check_outputs(options: argparse.Namespace) -> None:
    if _fills_folder(options):
        if len(options.outputs) > 1 or options.outputs[0].suffix.lower() in map(str.lower, FORMATS.values()):
            raise ValueError("several recordings need one folder for -o, and --format for their formats")
        for name in "nbest", "lattice_dir", "reference":
            if getattr(options, name):
                raise ValueError(f"{common.flag(name)} goes with printed results, not with a folder for -o")
        writing.check_folder(options.outputs[0])
        return
    if len(set(options.format)) > 1 or (kind := (*options.format, "text")[0]) not in PRINTED:
        raise ValueError(f"one of {', '.join(PRINTED)} can be printed: for other formats, name their files with -o")
    if kind == "srt" and (len(options.audio) > 1 or options.stream or options.audio[0].is_dir()):
        raise ValueError("--format srt holds one recording: give one AUDIO file, or a folder for -o")
    if options.nbest and kind not in ("json", *["text"] * (not options.stream)):
        raise ValueError("--nbest goes with --format json, or with the text of files")
    for path in options.outputs:
        writing.check_output(path, *_inputs(options), overwrite=options.overwrite)
    options.format = kind


def _check(options: argparse.Namespace) -> None:
    _check_search(options)
    if options.stream != (Path("-") in options.audio) or (options.stream and len(options.audio) > 1):
        raise ValueError("--stream goes with - as the only AUDIO")
    if options.stream and (options.track or options.channel is not None or options.outputs):
        raise ValueError("--channel, --track and -o go with files: a stream is one channel, and is printed")
    if options.rate is not None and not 1000 <= options.rate <= 10**6:
        raise ValueError(f"--rate is {options.rate}, but must be from 1000 to 1000000")
    for path in _inputs(options):
        path.stat()
    _check_outputs(options)


def _check_distinct(names: list[str]) -> None:
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise ValueError(f"{name}: is the name of {count} of the recordings")


def _listed_phrases(path: Path, encoding: str | None) -> Iterator[tuple[str, str | None]]:
    from pathsum.speech.text.files import read_text

    if not (text := read_text(path, encoding, "list of phrases")).strip():
        raise ValueError(f"{path}: holds no phrases")
    for number, line in enumerate(text.splitlines(), 1):
        phrase, _, bonus = (" ".join(part.split()) for part in line.strip().partition("\t"))
        if (bonus and not re.fullmatch(_NUMBER, bonus)) or re.search(rf"\D[,;]{_NUMBER}$", phrase):
            raise ValueError(f"{path}, line {number}: must be a phrase, and perhaps a tab and a bonus such as 2.5")
        if phrase:
            yield phrase, bonus or None


def _given_phrases(options: argparse.Namespace) -> Iterator[tuple[str, str | None]]:
    """Each with its bonus, if it has one. A phrase may hold a colon: only a number after the last one is a bonus."""
    pairs = (re.fullmatch(rf"(?s)(.*?)(?::({_NUMBER}))?", each) for each in options.boost or ())
    yield from ((pair[1], pair[2]) for pair in pairs if pair)
    for path in options.boost_file or ():
        yield from _listed_phrases(path, options.encoding)


def _boost(options: argparse.Namespace) -> "Boost":
    from pathsum.speech.transcriber import GRAPH_BONUS

    given = dict(_given_phrases(options))
    if not any(given.values()):
        return list(given)
    if not options.graph and not all(given.values()):
        raise ValueError("without a graph, give every boosted phrase a bonus, or none: --boost-weight scales them all")
    return {phrase: float(bonus or GRAPH_BONUS) for phrase, bonus in given.items()}


def _model(options: argparse.Namespace) -> str:
    from pathsum.speech.models import hub

    return options.model or hub.default_for_transcribing(options.graph is not None)


def _search_options(options: argparse.Namespace) -> dict[str, Any]:
    keys = (*_BEAM_SEARCH, *_GRAPH_SEARCH, "graph", "words", "lm", "language", "encoding", "refine_edges")
    given = {key: value for key in keys if (value := getattr(options, key)) is not None}
    has_confidences = options.outputs or options.format in ("json", "ctm")
    if options.graph and (options.nbest or options.lattice_dir or has_confidences):
        given.setdefault("lattice_beam", DEFAULT_LATTICE_BEAM)
    return given | {"dtype": common.dtype_of(options)}


def _load(options: argparse.Namespace) -> "Recognizer":
    from pathsum.speech.transcriber import Recognizer

    return Recognizer(_model(options), device=options.device, **_search_options(options))


def _report(options: argparse.Namespace, name: str, transcript: "Transcript") -> None:
    for warning in transcript.warnings:
        report.say(f"warning: {name}: {warning}")
    if not transcript.reached_final:
        report.say(f"{name}: no complete sentence survived, so its last word may be missing")
    if options.lattice_dir and transcript.lattice is not None:
        transcript.lattice.save(lattices.path_of(options, name), key=name, overwrite=options.overwrite)


def _from_files(
    options: argparse.Namespace, recognizer: "Recognizer", boost: "Boost", files: dict[str, tuple[Path, float]]
) -> list[str]:
    """`files` has each recording's name, file and expected seconds."""
    from pathsum.speech import audio, transcripts

    texts, done, total = [], 0.0, sum(seconds for _, seconds in files.values())
    rate, nbest = recognizer.model.sample_rate, None if options.graph else options.nbest
    with common.progress_bar("Transcribing") as progress:

        def job(name: str) -> Any:
            source = audio.from_file(files[name][0], rate, options.channel, options.track)
            return recognizer.job(name, source, lambda seconds, _: progress(done + seconds, total))

        for name, found in recognizer.run([map(job, files)], boost, nbest):
            if isinstance(found, Exception):
                raise found
            _report(options, name, found)
            for path in options.outputs:
                found.save(path, overwrite=options.overwrite)
            is_alone = len(files) == 1 and not options.audio[0].is_dir()
            print(transcripts.render(options.format, name, found, is_alone, options.nbest), end="", flush=True)
            texts.append(found.text)
            done += files[name][1]
    return texts


def _from_standard_input(options: argparse.Namespace, recognizer: "Recognizer", boost: "Boost", name: str) -> list[str]:
    """Text comes word by word, with a line for each utterance. The other formats wait for an utterance's end."""
    from pathsum.speech import streaming, transcripts

    source: Any = sys.stdin.buffer
    pieces, texts, gap = streaming.read_pcm(source, options.rate or 16_000, recognizer.model.sample_rate), [], ""
    for words, ended in streaming.transcribe_stream(
        recognizer, pieces, boost, None if options.graph else options.nbest
    ):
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


def _into_folder(options: argparse.Namespace, corpus: "Corpus", boost: "Boost") -> int:
    from pathsum.speech.corpus import worker
    from pathsum.speech.models import hub

    _check_distinct([entry.name for entry in corpus.entries])
    search = {
        key: (value.stat().st_size, value.stat().st_mtime_ns) if isinstance(value, Path) else value
        for key, value in _search_options(options).items()
    }
    settings = ["transcribe", hub.revision_of(_model(options)), search, boost, options.track]
    runner = functools.partial(worker.transcribed, load=lambda: _load(options), track=options.track, boost=boost)
    source = options.audio[0] if len(options.audio) == 1 and options.audio[0].is_dir() else None
    return folders.fill(options, source, corpus, runner, settings, FORMATS, ("Transcribing", "transcribed"))


def _named_files(options: argparse.Namespace, corpus: "Corpus") -> dict[str, tuple[Path, float]]:
    """What is plainly wrong with a recording or an output is found here, before the model's slow load."""
    from pathsum.speech import audio, formats
    from pathsum.speech.corpus.items import Failure

    for entry in corpus.entries:
        if isinstance(entry, Failure):
            raise ValueError(entry.cause)
    _check_distinct(names := [re.sub(r"\s", "_", item.name) for item in corpus.items])
    seconds = [audio.probe(item.audio, options.channel, options.track) for item in corpus.items]
    for path in options.outputs:
        if formats.ending_of(path, has_audio=not options.audio[0].is_fifo()) == ".html":
            formats.html.check_length(seconds[0])
    return {name: (item.audio, each) for name, item, each in zip(names, corpus.items, seconds, strict=True)}


def run(options: argparse.Namespace) -> int:
    _check(options)
    common.quiet_transformers()
    from pathsum.speech import wer
    from pathsum.speech.corpus import sources

    options.output, boost = options.outputs[0] if _fills_folder(options) else None, _boost(options)
    corpus = sources.recordings(options.audio[options.stream :], options.output, options.channel)
    if options.output:
        return _into_folder(options, corpus, boost)
    names = list(files := _named_files(options, corpus)) or ["stream"]
    stale = lattices.earlier(options, names) if options.lattice_dir else []
    references = options.reference and wer.read_references(options.reference, names, options.encoding)
    recognizer = _load(options)
    if options.lattice_dir and recognizer.graph_decoder is not None:
        options.lattice_dir.mkdir(parents=True, exist_ok=True)
        if not options.words:
            lattices.save_words(options, recognizer.graph_decoder.graph)
        for path in stale:
            path.unlink()
    if options.stream:
        texts = _from_standard_input(options, recognizer, boost, names[0])
    else:
        texts = _from_files(options, recognizer, boost, files)
    if references:
        errors, words = sum(map(wer.word_errors, references, map(wer.plain_words, texts))), sum(map(len, references))
        line = f"word error rate: {100 * errors / words:.1f} % ({errors} of {words} words)"
        print(line, file=sys.stdout if options.format == "text" else sys.stderr)
    return 0
