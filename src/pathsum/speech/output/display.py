"""Lines as a reader sees them. Markup in subtitles is hidden; in a plain text, everything is text."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pathsum.speech import subtitles
from pathsum.speech.alignment import UNSPOKEN, AlignedWord, Alignment, Line


class Shown(NamedTuple):
    before: str
    """What parts it from the word before: nothing, a space, or a line break."""
    text: str
    word: AlignedWord

    @property
    def is_timed(self) -> bool:
        return self.word.end > self.word.start


def was_skipped(line: Line) -> bool:
    """Unlike a line such as [music], which has nothing to be spoken."""
    return any(word.kind == UNSPOKEN for word in line.words)


def lines_of(alignment: Alignment) -> Iterator[tuple[Line, list[Shown]]]:
    kind = subtitles.kind_of(alignment.text)
    for line in alignment.lines:
        text, origin = subtitles.without_tags(line.text) if kind else line.text, line.offsets[0]
        words, passed = list[Shown](), 0
        for word in line.words:
            start, end = (offset - origin for offset in word.offsets)
            if seen := " ".join(subtitles.visible(text[start:end], kind).split()):
                between = text[passed:start] if words else ""
                before = "\n" if "\n" in between or "\r" in between else " " * any(map(str.isspace, between))
                words.append(Shown(before, seen, word))
                passed = end
        if words:
            yield line, words


def spoken_lines(alignment: Alignment) -> list[tuple[Line, list[Shown]]]:
    return [(line, words) for line, words in lines_of(alignment) if line.spoken and line.end > line.start]


def one_row(words: Sequence[Shown]) -> str:
    return "".join(" " * len(shown.before) + shown.text for shown in words).lstrip()
