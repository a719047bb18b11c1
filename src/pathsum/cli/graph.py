"""Build a decoding graph from a language model, or describe one."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from pathsum._core import writing
from pathsum.cli import common, report

if TYPE_CHECKING:
    from pathsum.text.vocabulary import Vocabulary
    from pathsum.wfst import Graph

_WORDS_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    build = common.add_command(commands, "build", _build.__doc__, action=_build)
    build.add_argument("--lm", metavar="LM", type=Path, required=True, help="an ARPA file, or one from `pathsum lm`")
    build.add_argument(
        "--lexicon", metavar="FILE", type=Path, help="lines of a word and its tokens (default: spell them)"
    )
    source = build.add_mutually_exclusive_group()
    source.add_argument(
        "--tokens", metavar="FILE", type=Path, help="the model's tokens, as lines of a token and its id"
    )
    common.add_model(source)
    build.add_argument("--language", metavar="CODE", help="of a model with a vocabulary for each, such as MMS")
    common.add_special_tokens(build)
    build.add_argument(
        "--unknown-cost",
        metavar="COST",
        type=float,
        default=3.0,
        help="the cost of an out-of-vocabulary word, beside its spelling's; inf forbids them (default: %(default)s)",
    )
    build.add_argument(
        "--add-word", metavar="WORD", action="append", default=[], help="a word that the language model lacks"
    )
    build.add_argument("--left-out", metavar="FILE", type=Path, help="list here all the words that have no spelling")
    build.add_argument("-o", "--output", metavar="GRAPH", type=Path, required=True, help="the file to write")
    common.add_encoding(build)
    common.add_overwrite(build)

    info = common.add_command(commands, "info", _info.__doc__, action=_info)
    info.add_argument("graph", metavar="GRAPH", type=Path, help="a graph of ours, or an OpenFst file")
    info.add_argument("--words", metavar="FILE", type=Path, help="the output symbols of an OpenFst file")
    info.add_argument("--tokens", metavar="FILE", type=Path, help="its input symbols, if it is text that names them")
    common.add_encoding(info)


def run(options: argparse.Namespace) -> None:
    options.action(options)


def _check_build(options: argparse.Namespace) -> None:
    from pathsum.wfst.io import graph_file

    if not (0 <= options.unknown_cost <= 1000 or options.unknown_cost == math.inf):
        raise ValueError(f"--unknown-cost is {options.unknown_cost}, but must be from 0 to 1000, or inf")
    if not options.tokens and (options.blank or options.separator):
        raise ValueError("--blank and --separator go with --tokens: a model knows its own")
    options.lm.stat()
    inputs = options.lm, options.lexicon, options.tokens
    writing.check_output(options.output, *inputs, overwrite=options.overwrite or graph_file.is_intact(options.output))
    if options.left_out:
        writing.check_output(options.left_out, *inputs, overwrite=options.overwrite)
        if options.left_out.resolve() == options.output.resolve():
            raise ValueError(f"{options.output}: is named for both the graph and --left-out")


def _vocabulary(options: argparse.Namespace) -> tuple["Vocabulary", Callable[[str], list[int] | None] | None]:
    """With the model's way to tokenize a word, if there is a model."""
    from pathsum.text.vocabulary import Vocabulary

    if not options.tokens:
        common.quiet_transformers()
        from pathsum.speech.models.hub import TRANSDUCERS, config_of, load_tokenizer

        if config_of(name := common.model_of(options)).model_type in TRANSDUCERS:
            raise ValueError(f"model {name}: is a transducer, and a graph needs a CTC model: use `transcribe --lm`")
        tokenizer = load_tokenizer(name, options.language)
        return tokenizer.vocabulary, tokenizer.tokenize
    vocabulary = Vocabulary.read(options.tokens, options.blank, options.separator, options.encoding)
    if not options.lexicon and not vocabulary.are_characters:
        raise ValueError(
            f"{options.tokens}: its tokens are not characters, so spelling words needs --lexicon or --model"
        )
    return vocabulary, None


def _build(options: argparse.Namespace) -> None:
    """Build a CTC model's graph from an n-gram language model."""
    _check_build(options)
    from pathsum.wfst.builder import lexicon, tlg

    vocabulary, tokenize = _vocabulary(options)
    spell = lexicon.speller(vocabulary, tokenize, options.lexicon, added=options.add_word, encoding=options.encoding)
    graph, left_out = tlg.build(
        options.lm,
        vocabulary,
        spell,
        unknown_cost=options.unknown_cost,
        added=options.add_word,
        encoding=options.encoding,
    )
    graph.save(options.output, overwrite=options.overwrite)
    if options.left_out:
        with writing.atomic_write(options.left_out, overwrite=options.overwrite) as file:
            file.writelines(f"{word}\n".encode() for word in left_out)
    if left_out:
        more = " ... (--left-out lists them all)" if len(left_out) > _WORDS_SHOWN else ""
        count = f"{len(left_out):,} word{'s' * (len(left_out) > 1)}"
        report.say(f"left out {count} with no spelling: {' '.join(left_out[:_WORDS_SHOWN])}{more}")
    _print_summary(graph)


def _info(options: argparse.Namespace) -> None:
    """Describe a graph."""
    from pathsum.wfst import Graph

    _print_summary(Graph.read(options.graph, options.words, tokens=options.tokens, encoding=options.encoding))


def _print_summary(graph: "Graph") -> None:
    from pathsum.wfst.graph import summary

    for name, value in summary(graph).items():
        print(f"{name:<10}{value}")
