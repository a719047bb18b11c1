"""Praat's TextGrid, CTM and Audacity's labels."""

import itertools
from collections.abc import Iterator

from pathsum.speech.formats.display import DisplayWord, is_unspoken, lines_of, one_row
from pathsum.speech.results import AlignedText, Word
from pathsum.speech.text.textgrid import GAPS, LINES, TOKENS, UNSPOKEN, WORDS

Interval = tuple[float, float, str]


def _quoted(text: str) -> str:
    return '"{}"'.format(text.replace('"', '""'))


def _interval_rows(labelled: list[Interval], last: float) -> Iterator[str]:
    """A tier's intervals cover the whole recording."""
    intervals, passed = [], 0.0
    for start, end, text in [*labelled, (last, last, "")]:
        intervals += [each for each in ((passed, start, ""), (start, end, text)) if each[1] > each[0]]
        passed = end
    yield f"intervals: size = {len(intervals)}"
    for i, (start, end, text) in enumerate(intervals, 1):
        yield from (f"intervals [{i}]:", f"    xmin = {start:f}", f"    xmax = {end:f}", f"    text = {_quoted(text)}")


def _point_rows(labelled: list[Interval]) -> Iterator[str]:
    """Praat has one point for each time, so lines at the same time share it."""
    points = [(at, "\n".join(text for *_, text in own)) for at, own in itertools.groupby(labelled, lambda x: x[0])]
    yield f"points: size = {len(points)}"
    for i, (at, text) in enumerate(points, 1):
        yield from (f"points [{i}]:", f"    number = {at:f}", f"    mark = {_quoted(text)}")


def textgrid(alignment: AlignedText) -> str:
    """Praat has no interval of length 0, so a word without frames is only in its line, and such a line is a point."""
    tiers, rows = dict[tuple[str | None, str], list[Interval]](), list[str]()
    for line, words in lines_of(alignment):
        lines, timed = (tiers.setdefault((line.speaker, level), []) for level in (LINES, WORDS))
        if line.end > line.start and not is_unspoken(line):
            lines.append((line.start, line.end, one_row(words)))
            timed += [(shown.word.start, shown.word.end, shown.text) for shown in words if shown.is_timed]
            if tokens := [(each.start, each.end, each.token) for shown in words for each in shown.word.tokens]:
                tiers.setdefault((line.speaker, TOKENS), []).extend(tokens)
        else:
            tiers.setdefault((line.speaker, UNSPOKEN), []).append((line.start, line.start, one_row(words)))
    tiers[None, GAPS] = [(gap.start, gap.end, gap.heard) for gap in alignment.gaps]
    # Praat's scripts take tiers by number, and those of tokens came last into this format.
    order = sorted(tiers, key=lambda tier: (tier[1] == TOKENS, tier[1] == UNSPOKEN))
    for number, (speaker, level) in enumerate(order, 1):
        name = level if speaker is None else speaker if level == LINES else f"{speaker} - {level}"
        kind, labelled = "TextTier" if level == UNSPOKEN else "IntervalTier", tiers[speaker, level]
        own = [f'class = "{kind}"', f"name = {_quoted(name)}", "xmin = 0", f"xmax = {alignment.end:f}"]
        own += _point_rows(labelled) if level == UNSPOKEN else _interval_rows(labelled, alignment.end)
        rows += [f"    item [{number}]:\n", *(f"        {row}\n" for row in own)]
    head = f'File type = "ooTextFile"\nObject class = "TextGrid"\n\nxmin = 0\nxmax = {alignment.end:f}\n'
    return f"{head}tiers? <exists>\nsize = {len(tiers)}\nitem []:\n{''.join(rows)}"


def _words(alignment: AlignedText) -> list[DisplayWord]:
    return [shown for _, words in lines_of(alignment) for shown in words]


def ctm_row(name: str, channel: int, word: Word, text: str, confidence: float | None) -> str:
    fields = [name, str(channel), f"{word.start:.3f}", f"{word.end - word.start:.3f}", text]
    fields += [] if confidence is None else [f"{confidence:.3f}"]
    return " ".join("_".join(field.split()) for field in fields) + "\n"


def ctm(alignment: AlignedText, name: str) -> str:
    channel = 1 + ((alignment.audio and alignment.audio.channel) or 0)
    return "".join(ctm_row(name, channel, shown.word, shown.text, shown.word.confidence) for shown in _words(alignment))


def audacity(alignment: AlignedText) -> str:
    return "".join(f"{shown.word.start:f}\t{shown.word.end:f}\t{shown.text}\n" for shown in _words(alignment))
