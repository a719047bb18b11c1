"""Build a decoding graph from a language model, or describe one."""

import argparse
import math
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from pathsum import files
from pathsum.cli import common
from pathsum.kernels.searches import LABEL
from pathsum.wfst.building import lexicon
from pathsum.wfst.graph import Graph
from pathsum.wfst.tokens import Tokens, is_marker

UNKNOWN_COST = 3.0
_WORDS_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    build, info = (common.add_command(actions, a.__name__[1:], a.__doc__, action=a) for a in (_build, _info))
    build.add_argument("--lm", metavar="LM.arpa", type=Path, required=True, help="an ARPA file, plain, .gz or .xz")
    build.add_argument(
        "--lexicon", metavar="FILE", type=Path, help="lines of a word and its tokens (default: spell them)"
    )
    source = build.add_mutually_exclusive_group()
    source.add_argument(
        "--tokens", metavar="FILE", type=Path, help="the model's tokens, as lines of a token and its id"
    )
    common.add_model(source)
    build.add_argument("--blank", metavar="TOKEN", help="the blank in --tokens (default: <blk>, <pad> or the like)")
    build.add_argument(
        "--separator", metavar="TOKEN", help="the token between words in --tokens (default: | if it is one)"
    )
    build.add_argument(
        "--unknown-cost",
        metavar="COST",
        type=float,
        default=UNKNOWN_COST,
        help="what a word outside the language model costs beside its spelling; inf forbids it (default: %(default)s)",
    )
    build.add_argument("--add-word", metavar="WORD", action="append", default=[], help="a word that the model lacks")
    build.add_argument("--left-out", metavar="FILE", type=Path, help="list here all the words that have no spelling")
    build.add_argument("-o", "--output", metavar="GRAPH", type=Path, required=True, help="the file to write")
    info.add_argument("graph", metavar="GRAPH", type=Path, help="a graph of ours, or an OpenFst file")
    info.add_argument("--words", metavar="FILE", type=Path, help="the words of an OpenFst file")
    info.add_argument("--tokens", metavar="FILE", type=Path, help="its input labels, if it is text that names them")


def run(options: argparse.Namespace) -> None:
    options.action(options)


def _tokens_and_speller(options: argparse.Namespace) -> tuple[Tokens, lexicon.Spell]:
    by_tokenizer: Callable[[str], list[int] | None] | None = None
    if options.tokens:
        tokens = Tokens.read(options.tokens, options.blank, options.separator)
    elif options.blank or options.separator:
        raise ValueError("--blank and --separator go with --tokens: a model knows its own")
    else:
        common.quiet_transformers()
        from pathsum.speech.model import DEFAULT_MODEL, load_speller

        speller = load_speller(options.model or DEFAULT_MODEL)
        tokens, by_tokenizer = speller.tokens, speller.spell
    if not options.lexicon and by_tokenizer is None and not tokens.are_characters:
        raise ValueError(
            f"{options.tokens}: its tokens are not characters, so spelling words needs --lexicon or --model"
        )

    def spell(word: str) -> list[lexicon.Spelling]:
        found = tokens.by_character(word) if tokens.are_characters else None
        found = found or (by_tokenizer(word) if by_tokenizer else None)
        return [tuple(found)] if found and not is_marker(word) else []

    if not options.lexicon:
        return tokens, spell
    listed = lexicon.read(options.lexicon, tokens)
    return tokens, lambda word: listed(word) or (spell(word) if word in options.add_word else [])


def _build(options: argparse.Namespace) -> None:
    """Build a CTC model's graph from an ARPA language model."""
    if not (0 <= options.unknown_cost <= 1000 or options.unknown_cost == math.inf):
        raise ValueError(f"--unknown-cost is {options.unknown_cost}, but must be from 0 to 1000, or inf")
    options.lm.stat()
    for output in filter(None, (options.output, options.left_out)):
        files.check_writable(output, options.lm, options.lexicon, options.tokens)
    if options.left_out and options.left_out.resolve() == options.output.resolve():
        raise ValueError(f"{options.output}: is named for both the graph and --left-out")
    from pathsum.wfst.building.recipe import build

    unknown_cost = options.unknown_cost if options.unknown_cost < math.inf else None
    graph, left_out = build(options.lm, *_tokens_and_speller(options), unknown_cost, options.add_word)
    graph.save(options.output)
    if options.left_out:
        with files.written_whole(options.left_out) as file:
            file.writelines(f"{word}\n".encode() for word in left_out)
    if left_out:
        more = " ... (--left-out lists them all)" if len(left_out) > _WORDS_SHOWN else ""
        count = f"{len(left_out):,} word{'s' * (len(left_out) > 1)}"
        print(f"pathsum: left out {count} with no spelling: {' '.join(left_out[:_WORDS_SHOWN])}{more}", file=sys.stderr)
    _describe(graph)


def _info(options: argparse.Namespace) -> None:
    """Describe a graph."""
    _describe(Graph.read(options.graph, options.words, tokens=options.tokens))


def _describe(graph: Graph) -> None:
    layout, alphabet = graph._layout, graph._alphabet
    epsilons = np.count_nonzero(layout.arcs[:-1, LABEL] == 0)
    lines = {
        "states": f"{graph.num_states:,}, of which {np.isfinite(layout.finals).sum():,} are final",
        "arcs": f"{graph.num_arcs:,}, and at most {np.diff(layout.bounds[:-1:2]).max():,} from one state",
        "epsilons": f"{epsilons:,}, {'with' if layout.cyclic else 'without'} cycles",
        "columns": f"{graph._most_column + 1:,}",
        "blank": "not known" if alphabet.blank is None else f"column {alphabet.blank}",
        "words": "not named" if graph.words is None else f"{len(graph.words.keys() - {0}):,}",
        "open": "yes: it spells unknown words" if alphabet.spells(layout.arcs[:, LABEL]) else "no",
        "memory": f"{sum(table.nbytes for table in graph._tables) / 1e6:,.1f} MB",
    }
    for name, value in lines.items():
        print(f"{name:<10}{value}")
