"""Notes for the user, on standard error."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathsum.speech.results import AlignedText

MAX_NOTES = 10


def say(message: str) -> None:
    print(f"pathsum: {message}", file=sys.stderr)


def _short(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= 60 else text[:57] + "..."


def first_few(notes: list[str], where: str) -> None:
    """`where` is the place that lists them all."""
    for each in notes[:MAX_NOTES] + [f"and {len(notes) - MAX_NOTES} more, {where}"] * (len(notes) > MAX_NOTES):
        say(each)


def mismatches(alignment: "AlignedText") -> None:
    from pathsum.speech.confidence import MISMATCH
    from pathsum.speech.formats.display import is_unspoken
    from pathsum.speech.results import WILDCARD

    for warning in alignment.warnings:
        say(f"warning: {warning}")
    if not any(line.spoken for line in alignment.lines):
        say("no line counts as spoken; --keep-lines gives them all times anyway")
    if not any(warning.startswith(MISMATCH) for warning in alignment.warnings):
        first_few(
            [f"never spoken: {_short(line.text)}" for line in filter(is_unspoken, alignment.lines)], "in the JSON"
        )
        gaps = [f"not in the text, {gap.start:.2f} to {gap.end:.2f} s: {_short(gap.heard)}" for gap in alignment.gaps]
        first_few(gaps, "in the JSON")
        if wild := [word.word for word in alignment.words if word.kind == WILDCARD]:
            say(f"timed without a spelling ({len(wild)}): {_short(' '.join(wild))}")
