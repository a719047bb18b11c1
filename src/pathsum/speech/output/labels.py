"""Praat's TextGrid, CTM and Audacity's labels."""

from collections.abc import Iterator

from pathsum.speech.alignment import Alignment, Word
from pathsum.speech.output.display import Shown, one_row, spoken_lines

Interval = tuple[float, float, str]


def _words(alignment: Alignment) -> list[Shown]:
    return [shown for _, words in spoken_lines(alignment) for shown in words]


def _tier(number: int, name: str, labelled: list[Interval], last: float) -> Iterator[str]:
    """A tier's intervals cover the whole recording."""
    intervals, passed = [], 0.0
    for start, end, text in [*labelled, (last, last, "")]:
        intervals += [each for each in ((passed, start, ""), (start, end, text)) if each[1] > each[0]]
        passed = end
    yield f'    item [{number}]:\n        class = "IntervalTier"\n        name = "{name}"\n'
    yield f"        xmin = 0\n        xmax = {last:f}\n        intervals: size = {len(intervals)}\n"
    for i, (start, end, text) in enumerate(intervals, 1):
        yield f"        intervals [{i}]:\n            xmin = {start:f}\n            xmax = {end:f}\n"
        yield '            text = "{}"\n'.format(text.replace('"', '""'))


def text_grid(alignment: Alignment, name: str) -> str:
    """Praat has no interval of length 0, so a word that takes no frames stands only in its line."""
    lines = spoken_lines(alignment)
    timed = [shown for _, words in lines for shown in words if shown.is_timed]
    tiers = {
        "lines": [(line.start, line.end, one_row(words)) for line, words in lines],
        "words": [(shown.word.start, shown.word.end, shown.text) for shown in timed],
        "gaps": [(gap.start, gap.end, gap.heard) for gap in alignment.gaps],
    }
    head = f'File type = "ooTextFile"\nObject class = "TextGrid"\n\nxmin = 0\nxmax = {alignment.end:f}\n'
    rows = (row for i, tier in enumerate(tiers.items(), 1) for row in _tier(i, *tier, alignment.end))
    return f"{head}tiers? <exists>\nsize = {len(tiers)}\nitem []:\n{''.join(rows)}"


def ctm_row(name: str, channel: int, word: Word, text: str, confidence: float | None) -> str:
    fields = [name, str(channel), f"{word.start:.3f}", f"{word.end - word.start:.3f}", text]
    fields += [] if confidence is None else [f"{confidence:.3f}"]
    return " ".join("_".join(field.split()) for field in fields) + "\n"


def ctm(alignment: Alignment, name: str) -> str:
    channel = 1 + ((alignment.audio and alignment.audio.channel) or 0)
    timed = (shown for shown in _words(alignment) if shown.is_timed)
    return "".join(ctm_row(name, channel, shown.word, shown.text, shown.word.confidence) for shown in timed)


def audacity(alignment: Alignment, name: str) -> str:
    return "".join(f"{shown.word.start:f}\t{shown.word.end:f}\t{shown.text}\n" for shown in _words(alignment))
