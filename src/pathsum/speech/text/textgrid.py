"""Praat's TextGrid as a transcript: its intervals are lines, and its tiers speakers.

Praat reads the long and the short format by one rule, which is followed here: only free-standing numbers, quoted texts
and flags count. praatio looks for `item [` and the like instead, even inside a text.
"""

import re
from typing import NamedTuple

LINES, WORDS, TOKENS, GAPS, UNSPOKEN = "lines", "words", "tokens", "gaps", "unspoken"
"""The tiers that pathsum writes. With speakers, the first two are `NAME` and `NAME - words`, as MFA has them."""

_HEADER = re.compile(r'\s*(File type = )?"ooTextFile')
_VALUE = re.compile(r'"((?:[^"]|"")*)"|![^\r\n]*|(?<!\S)([-+]?[\d.]+(?:[eE][-+]?\d+)?)(?!\S)')


class Interval(NamedTuple):
    start: float
    text: str
    speaker: str | None


def is_textgrid(text: str) -> bool:
    return _HEADER.match(text) is not None


def _tiers(text: str) -> list[tuple[str, bool, list[tuple[float, str]]]]:
    """Each tier's name, whether it has intervals or points, and their starts and texts."""
    values = (found for found in _VALUE.finditer(text) if found.lastindex)

    def take(kinds: str) -> list[str]:
        """A letter for each value: t for a text, n for a number."""
        taken = []
        for kind in kinds:
            if (found := next(values, None)) is None:
                raise ValueError("is a TextGrid that is cut short")
            if (value := found[1 + (kind == "n")]) is None:
                line = len(text[: found.start() + 1].splitlines())
                raise ValueError(f"line {line}: the TextGrid needs a {'number' if kind == 'n' else 'quoted text'} here")
            taken.append(value.replace('""', '"'))
        return taken

    if (kind := take("tt")[1]) != "TextGrid":
        raise ValueError(f"is a Praat {kind[:40]}, not a TextGrid")
    tiers = []
    for _ in range(int(take("nnn")[2])):
        kind, name, _, _, size = take("ttnnn")
        entries = [take("nnt" if kind == "IntervalTier" else "nt") for _ in range(int(size))]
        tiers.append((name, kind == "IntervalTier", [(float(entry[0]), entry[-1]) for entry in entries]))
    if next(values, None):
        raise ValueError("is a TextGrid with more tiers or intervals than its sizes say")
    return tiers


def read_intervals(text: str) -> list[Interval]:
    """Those with a text, by their starts. The words, tokens and phones that an aligner made from them are left out."""
    tiers, intervals = _tiers(text), []
    names = {name.lower() for name, _, _ in tiers}
    for name, has_intervals, entries in tiers:
        speaker, _, level = name.rpartition(" - ")
        if level == TOKENS and name.removesuffix(TOKENS).lower() + WORDS in names:
            continue
        if level.lower() not in (LINES, "utterances", WORDS, "phones", GAPS, UNSPOKEN):
            speaker, level = name, LINES
        owner = f"{speaker} - ".lower() if speaker else ""
        has_lines = bool(names & {speaker.lower() or LINES, owner + LINES, owner + "utterances"})
        if level.lower() in ("phones", GAPS) or (level.lower() == WORDS and has_lines):
            continue
        if has_intervals:
            intervals += [Interval(start, label.strip(), speaker or None) for start, label in entries]
        elif level == UNSPOKEN:  # Such a point stands just before the line that follows it.
            intervals += [
                Interval(at - 1e-9, line, speaker or None) for at, mark in entries for line in mark.split("\n")
            ]
    return sorted((interval for interval in intervals if interval.text), key=lambda interval: interval.start)
