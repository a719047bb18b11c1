"""What the formats share: lines as a reader sees them, and the pauses around them."""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pathsum.speech.results import UNSPOKEN, AlignedText, AlignedWord, Line
from pathsum.speech.text import subtitles


class DisplayWord(NamedTuple):
    before: str
    """What separates it from the word before: nothing, a space, or a line break."""
    text: str
    word: AlignedWord

    @property
    def is_timed(self) -> bool:
        return self.word.end > self.word.start


def is_unspoken(line: Line) -> bool:
    """Unlike a line such as [music], which has nothing to be spoken."""
    return any(word.kind == UNSPOKEN for word in line.words)


def lines_of(alignment: AlignedText) -> Iterator[tuple[Line, list[DisplayWord]]]:
    """Markup in subtitles is hidden. In a plain text, everything is text."""
    kind = subtitles.kind_of(alignment.text)
    for line in alignment.lines:
        text, origin = subtitles.without_tags(line.text) if kind else line.text, line.offsets[0]
        words, passed = list[DisplayWord](), 0
        for word in line.words:
            start, end = (offset - origin for offset in word.offsets)
            if seen := " ".join(subtitles.visible(text[start:end], kind).split()):
                between = text[passed:start] if words else ""
                before = "\n" if "\n" in between or "\r" in between else " " * any(map(str.isspace, between))
                words.append(DisplayWord(before, seen, word))
                passed = end
        if words:
            yield line, words


def one_row(words: Sequence[DisplayWord]) -> str:
    return "".join(" " * len(shown.before) + shown.text for shown in words).lstrip()


class Pauses:
    """Cues and clips reach past their words, into the pauses."""

    def __init__(self, alignment: AlignedText) -> None:
        speech = [(word.start, word.end) for word in alignment.words if word.end > word.start]
        speech += [(gap.start, gap.end) for gap in alignment.gaps]
        self._starts, self._ends = sorted(start for start, _ in speech), sorted(end for _, end in speech)
        self._first, self._last = alignment.start, alignment.end

    def widened(self, start: float, end: float, lead: float, tail: float) -> tuple[float, float]:
        """A lead takes at most half a pause, and a tail leaves room for the next lead. So neighbours never overlap."""
        before, after = bisect.bisect_right(self._ends, start), bisect.bisect_left(self._starts, end)
        low, high = (self._ends[before - 1] + start) / 2 if before else self._first, max(self._last, end)
        if after < len(self._starts):
            high = max((end + self._starts[after]) / 2, self._starts[after] - lead)
        return round(max(start - lead, low), 6), round(min(end + tail, high), 6)
