"""Build a CTC model's graph from an ARPA language model."""

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING

from pathsum._core import writing
from pathsum.cli import common, graph_info, report

if TYPE_CHECKING:
    from pathsum.text.vocabulary import Vocabulary
    from pathsum.wfst.building.lexicon import Spell

UNKNOWN_COST = 3.0
_WORDS_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lm", metavar="LM.arpa", type=Path, required=True, help="an ARPA file, plain, .gz or .xz")
    parser.add_argument(
        "--lexicon", metavar="FILE", type=Path, help="lines of a word and its tokens (default: spell them)"
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--tokens", metavar="FILE", type=Path, help="the model's tokens, as lines of a token and its id"
    )
    common.add_model(source)
    common.add_special_tokens(parser)
    parser.add_argument(
        "--unknown-cost",
        metavar="COST",
        type=float,
        default=UNKNOWN_COST,
        help="what a word outside the language model costs beside its spelling; inf forbids it (default: %(default)s)",
    )
    parser.add_argument("--add-word", metavar="WORD", action="append", default=[], help="a word that the model lacks")
    parser.add_argument("--left-out", metavar="FILE", type=Path, help="list here all the words that have no spelling")
    parser.add_argument("-o", "--output", metavar="GRAPH", type=Path, required=True, help="the file to write")


def _tokens_and_speller(options: argparse.Namespace) -> tuple["Vocabulary", "Spell"]:
    from pathsum.text.vocabulary import Vocabulary
    from pathsum.wfst.building import lexicon

    if options.tokens:
        tokens, by_tokenizer = Vocabulary.read(options.tokens, options.blank, options.separator), None
        if not options.lexicon and not tokens.are_characters:
            raise ValueError(
                f"{options.tokens}: its tokens are not characters, so spelling words needs --lexicon or --model"
            )
    elif options.blank or options.separator:
        raise ValueError("--blank and --separator go with --tokens: a model knows its own")
    else:
        common.quiet_transformers()
        from pathsum.speech.model import load_speller

        speller = load_speller(common.model_of(options))
        tokens, by_tokenizer = speller.tokens, speller.spell
    return tokens, lexicon.speller(tokens, by_tokenizer, options.lexicon, options.add_word)


def run(options: argparse.Namespace) -> None:
    if not (0 <= options.unknown_cost <= 1000 or options.unknown_cost == math.inf):
        raise ValueError(f"--unknown-cost is {options.unknown_cost}, but must be from 0 to 1000, or inf")
    options.lm.stat()
    for output in filter(None, (options.output, options.left_out)):
        writing.check_output(output, options.lm, options.lexicon, options.tokens)
    if options.left_out and options.left_out.resolve() == options.output.resolve():
        raise ValueError(f"{options.output}: is named for both the graph and --left-out")
    from pathsum.wfst.building.recipe import build

    unknown_cost = options.unknown_cost if options.unknown_cost < math.inf else None
    graph, left_out = build(options.lm, *_tokens_and_speller(options), unknown_cost, options.add_word)
    graph.save(options.output)
    if options.left_out:
        with writing.atomic_write(options.left_out) as file:
            file.writelines(f"{word}\n".encode() for word in left_out)
    if left_out:
        more = " ... (--left-out lists them all)" if len(left_out) > _WORDS_SHOWN else ""
        count = f"{len(left_out):,} word{'s' * (len(left_out) > 1)}"
        report.say(f"left out {count} with no spelling: {' '.join(left_out[:_WORDS_SHOWN])}{more}")
    graph_info.describe(graph)
