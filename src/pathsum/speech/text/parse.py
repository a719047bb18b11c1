"""A transcript as lines of words, with what is known of each without the audio."""

import dataclasses
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

import regex

from pathsum._core import errors
from pathsum.speech.text import files, subtitles, textgrid

_LINE = re.compile(r"[^\n\r\v\f\x85\u2028\u2029]+")
_UNSPACED = r"[[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\u30fc]&&\p{L}]"
_HAS_UNSPACED = regex.compile(_UNSPACED, regex.V1)
_CHARACTER_OR_WORD = regex.compile(
    rf"[\p{{Ps}}\p{{Pi}}\p{{Sc}}]{{0,4}}(?:{_UNSPACED}|[[\p{{L}}\p{{N}}]--{_UNSPACED}][[\p{{L}}\p{{N}}\p{{M}}'’.,:-]--{_UNSPACED}]*)",
    regex.V1,
)
_NAME = r"[\p{Lu}\p{Lo}\d#][\w.'’#-]{0,30}"
_SPEAKER = regex.compile(
    rf"(?m)^[\0 \t>–\u2014-]{{0,200}}(?:\[?[\d:.]{{4,12}}\]? )?({_NAME}(?:[ _]{_NAME}){{0,2}})"
    r"(?: ?\([^()\n]{0,40}\))?\0{0,200} ?(?::(?=[\s\0]|$)|\uff1a)"
)
_NOTE = re.compile(
    r"\[[^\[\]]{0,200}\]|\u3010[^\u3010\u3011]{0,200}\u3011|<[^<>\s]{1,40}>|\{[^{}]{0,40}\}|(?<!\S)\*[^*\s][^*]{0,40}\*(?!\w)"
    r"|[(\uff08]\s?(?:[^()\s\uff09]{1,30}\s){0,3}[^()\s\uff09]{0,30}[)\uff09]|(?<!\S)\d{1,2}:\d\d:\d\d(?:[.,]\d+)?(?!\S)"
)


@dataclasses.dataclass(frozen=True)
class TextWord:
    """A word, by its offsets in the text."""

    start: int
    end: int
    forms: tuple[str, ...]
    """Without its markup. If a bracket clings to it, as in "day[1]", it comes first without that and then with it."""
    is_optional: bool
    """It looks like a speaker's name or a note in brackets, so it may not be said though its line is."""
    after_space: bool


@dataclasses.dataclass(frozen=True)
class ParsedText:
    name: str
    """What to call it in an error."""
    text: str
    lines: list[list[TextWord]]
    speakers: list[str | None]
    """One for each line."""


def parse(text: str, name: str) -> ParsedText:
    """Plain text, SRT, WebVTT or a TextGrid."""
    kind, speakers = None, dict[int, str | None]()
    try:
        if textgrid.is_textgrid(text):
            intervals = textgrid.read_intervals(text)
            starts = list(itertools.accumulate((len(interval.text) + 1 for interval in intervals), initial=0))
            text = "\n".join(interval.text for interval in intervals)
            spans = [(start, end - 1) for start, end in itertools.pairwise(starts)]
            speakers = {start: interval.speaker for start, interval in zip(starts, intervals, strict=False)}
        elif kind := subtitles.kind_of(text):
            spans = [(cue.start, cue.end) for cue in subtitles.cues_of(text, kind)]
        else:
            spans = [line.span() for line in _LINE.finditer(text)]
    except ValueError as error:
        raise errors.in_file(name, error) from None
    lines = {start: words for start, end in spans if (words := list(_words(text[start:end], start, kind)))}
    if not lines:
        raise ValueError(f"{name}: holds no words")
    return ParsedText(name, text, list(lines.values()), list(map(speakers.get, lines)))


def load(given: "str | os.PathLike[str] | ParsedText", encoding: str | None = None) -> ParsedText:
    """From a string of text, or a file."""
    if isinstance(given, ParsedText):
        return given
    if not isinstance(given, str):
        return parse(files.read_text(Path(given), encoding), str(given))
    if files.is_file_name(given) or (re.search(r"[./\\]\w", given) and os.path.isfile(given)):
        raise ValueError(f"text is {given!r}, which looks like a file's name: pass Path({given!r}) to read that file")
    return parse(given, "the text")


def _split_unspaced(word: str) -> list[tuple[int, int]]:
    """In a script without spaces, each character is a word, with the marks around it."""
    starts = [found.start() for found in _CHARACTER_OR_WORD.finditer(word)] if _HAS_UNSPACED.search(word) else []
    return list(itertools.pairwise([0, *starts[1:], len(word)]))


def _words(line: str, offset: int, kind: str | None) -> Iterator[TextWord]:
    def hide(found: re.Match[str]) -> str:
        return subtitles.HIDDEN * len(found[0])

    line = subtitles.without_tags(line)
    certain = _NOTE.sub(hide, _SPEAKER.sub(hide, line))
    for found in re.finditer(r"\S+", line):
        for start, end in _split_unspaced(found[0]):
            span = slice(found.start() + start, found.start() + end)
            bare, whole = (subtitles.visible(form[span], kind) for form in (certain, line))
            is_optional = bare != whole and not any(map(str.isalnum, bare))
            # Brackets inside a word, as in "colo(u)r", hold letters. At its end they may hold a footnote or a noise.
            is_inner = subtitles.HIDDEN in certain[span].strip(subtitles.HIDDEN + ".,;:!?\"'’”")
            forms = (whole,) if is_optional or is_inner or bare == whole else (bare, whole)
            yield TextWord(offset + span.start, offset + span.stop, forms, is_optional, start == 0)
