"""A text as lines of words, with what is known of each before any audio is heard."""

import dataclasses
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

import regex

from pathsum._core import errors
from pathsum.speech import subtitles
from pathsum.speech.text import decoded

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
_ASIDE = re.compile(
    r"\[[^\[\]]{0,200}\]|\u3010[^\u3010\u3011]{0,200}\u3011|<[^<>\s]{1,40}>|\{[^{}]{0,40}\}|(?<!\S)\*[^*\s][^*]{0,40}\*(?!\w)"
    r"|[(\uff08]\s?(?:[^()\s\uff09]{1,30}\s){0,3}[^()\s\uff09]{0,30}[)\uff09]|(?<!\S)\d{1,2}:\d\d:\d\d(?:[.,]\d+)?(?!\S)"
)


@dataclasses.dataclass(frozen=True)
class Written:
    """A word, by its offsets in the text."""

    start: int
    end: int
    said: str
    """Without its markup, and without an aside that clings to it."""
    is_aside: bool
    """A speaker's name or a note in brackets, which takes frames only if it is heard."""
    is_joined: bool
    """No space parts it from the word before."""


@dataclasses.dataclass(frozen=True)
class Script:
    name: str
    """What to call it in an error."""
    text: str
    lines: list[list[Written]]

    @staticmethod
    def of(given: str | os.PathLike[str]) -> "Script":
        """From a string of text, or a file."""
        if isinstance(given, str):
            return Script.parse(given, "the text")
        return Script.parse(decoded(Path(given)), str(given))

    @staticmethod
    def parse(text: str, name: str) -> "Script":
        kind = subtitles.kind_of(text)
        try:
            spans = (
                [cue[:2] for cue in subtitles.cues_of(text, kind)] if kind else map(re.Match.span, _LINE.finditer(text))
            )
        except ValueError as error:
            raise errors.in_file(name, error) from None
        lines = (list(_words(subtitles.without_tags(text[start:end]), start, kind)) for start, end in spans)
        if not (kept := list(filter(None, lines))):
            raise ValueError(f"{name}: holds no words")
        return Script(name, text, kept)


def _pieces(word: str) -> list[tuple[int, int]]:
    """In a script without spaces, each character is a word, with the marks around it."""
    starts = [found.start() for found in _CHARACTER_OR_WORD.finditer(word)] if _HAS_UNSPACED.search(word) else []
    return list(itertools.pairwise([0, *starts[1:], len(word)]))


def _words(line: str, offset: int, kind: str | None) -> Iterator[Written]:
    def hide(found: re.Match[str]) -> str:
        return subtitles.HIDDEN * len(found[0])

    plain = _ASIDE.sub(hide, _SPEAKER.sub(hide, line))
    for found in re.finditer(r"\S+", line):
        for start, end in _pieces(found[0]):
            place = slice(found.start() + start, found.start() + end)
            said, whole = (subtitles.visible(form[place], kind) for form in (plain, line))
            is_aside = said != whole and not any(map(str.isalnum, said))
            # Brackets inside a word, as in "colo(u)r", hold letters. At its end they hold a footnote or a noise.
            is_inner = subtitles.HIDDEN in plain[place].strip(subtitles.HIDDEN + ".,;:!?\"'’”")
            yield Written(
                offset + place.start, offset + place.stop, whole if is_aside or is_inner else said, is_aside, start > 0
            )
