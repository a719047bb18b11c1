"""Build an n-gram language model from text, convert one, or describe one."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from pathsum._core import reading, writing
from pathsum.cli import common, report

if TYPE_CHECKING:
    from pathsum.text.ngram_tokens import TokenWriter

WORD_ORDER, TOKEN_ORDER = 3, 6
_WORDS_SHOWN = 20
_OUTPUT = "ARPA if the name ends in .arpa, .gz or .xz; otherwise our format, which opens at once"
_INPUT = "an ARPA file, plain, .gz or .xz, or a file of ours"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    build = common.add_command(commands, "build", _build.__doc__, action=_build)
    build.add_argument("texts", metavar="TEXT", type=Path, nargs="+", help="a sentence a line; plain, .gz or .xz")
    build.add_argument(
        "--order",
        metavar="N",
        type=int,
        help=f"the length of the longest n-grams (default: {WORD_ORDER} for words, {TOKEN_ORDER} for tokens)",
    )
    build.add_argument(
        "--prune",
        metavar="COUNT",
        type=int,
        nargs="+",
        default=[],
        help="for each order from 1, drop the n-grams seen at most so often; the last count serves the higher orders",
    )
    source = build.add_mutually_exclusive_group()
    source.add_argument("--model", metavar="NAME", help="model this Hugging Face model's tokens, and not words")
    source.add_argument("--tokens", metavar="FILE", type=Path, help="model these characters: lines of a token and id")
    build.add_argument("--language", metavar="CODE", help="of a model with a vocabulary for each, such as MMS")
    common.add_special_tokens(build)

    convert = common.add_command(commands, "convert", _convert.__doc__, action=_convert)
    info = common.add_command(commands, "info", _info.__doc__, action=_info)
    for command in (convert, info):
        command.add_argument("lm", metavar="LM", type=Path, help=_INPUT)
    for command in (build, convert):
        command.add_argument("-o", "--output", metavar="FILE", type=Path, required=True, help=_OUTPUT)
        common.add_overwrite(command)
    for command in (build, convert, info):
        common.add_encoding(command)


def run(options: argparse.Namespace) -> None:
    options.action(options)


def _token_writer(options: argparse.Namespace) -> "TokenWriter | None":
    from pathsum.text.ngram_tokens import TokenWriter
    from pathsum.text.vocabulary import Vocabulary

    if options.model:
        common.quiet_transformers()
        from pathsum.speech.models.hub import load_tokenizer

        tokenizer = load_tokenizer(options.model, options.language)
        return TokenWriter(tokenizer.vocabulary, tokenizer.tokenize)
    if not options.tokens:
        return None
    vocabulary = Vocabulary.read(options.tokens, options.blank, options.separator, options.encoding)
    if not vocabulary.are_characters:
        raise ValueError(
            f"{options.tokens}: its tokens are not characters: give --model, "
            "or a text that is already split into tokens, without --tokens"
        )
    return TokenWriter(vocabulary)


def _blocks(options: argparse.Namespace, writer: "TokenWriter | None") -> Iterator[bytes]:
    for path in options.texts:
        with reading.open_compressed(path) as file:
            for _, block in reading.text_blocks(file, options.encoding):
                yield block if writer is None else writer.rewrite(block)
    if writer and (words := writer.left_out):
        shown = " ".join(word[:40] for word in words[:_WORDS_SHOWN]) + " ..." * (len(words) > _WORDS_SHOWN)
        report.say(f"left out {len(words):,} word{'s' * (len(words) > 1)} with no spelling: {shown}")


def _build(options: argparse.Namespace) -> None:
    """Estimate a modified Kneser-Ney model over words, or over a speech model's tokens."""
    common.check_needs(options, {"blank": "tokens", "separator": "tokens", "language": "model"})
    for path in options.texts:
        path.stat()
    writing.check_output(options.output, *options.texts, options.tokens, overwrite=options.overwrite)
    from pathsum.text import kneser_ney, ngram_file

    default_order = TOKEN_ORDER if options.model or options.tokens else WORD_ORDER
    thresholds = kneser_ney.thresholds_of(default_order if options.order is None else options.order, options.prune)
    estimate = kneser_ney.estimate(_blocks(options, _token_writer(options)), thresholds)
    if ngram_file.is_named_arpa(options.output):
        ngram_file.write_arpa(options.output, estimate.listing, overwrite=options.overwrite)
    else:
        ngram_file.write(options.output, *estimate.to_table(), overwrite=options.overwrite)
    counts = estimate.listing.counts
    _print_summary(len(counts), counts[0], sum(counts))
    if estimate.fallback_orders:
        print(f"{'note':<10}{estimate.note}")


def _convert(options: argparse.Namespace) -> None:
    """Save a model in our format, or as ARPA."""
    writing.check_output(options.output, options.lm, overwrite=options.overwrite)
    from pathsum.text.ngram import NgramLM

    lm = NgramLM(options.lm, encoding=options.encoding)
    lm.save(options.output, overwrite=options.overwrite)
    _print_summary(lm.order, lm.num_words, lm.num_ngrams)


def _info(options: argparse.Namespace) -> None:
    """Check a model, and describe it."""
    from pathsum.text.ngram import NgramLM

    lm = NgramLM(options.lm, encoding=options.encoding)
    _print_summary(lm.order, lm.num_words, lm.num_ngrams)
    print(f"{'memory':<10}{lm.table.nbytes / 1e6:,.1f} MB")


def _print_summary(order: int, words: int, ngrams: int) -> None:
    for name, value in {"order": order, "words": words, "n-grams": ngrams}.items():
        print(f"{name:<10}{value:,}")
