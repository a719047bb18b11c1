"""Finding the cues of SRT and WebVTT, and the markup in any text."""

import html
import re
from typing import NamedTuple

HIDDEN = "\0"
MAX_TITLE_ROWS = 3
_TIME = r"(?:\d+[ \t]*:[ \t]*){1,2}\d+(?:[.,:]\d+)?"
_TIMING = re.compile(rf"[ \t]*-?{_TIME}[ \t]*(?:--+|[–\u2014] ?)>[ \t]*-?{_TIME}(.*)")
_ROW = re.compile(r"([^\r\n]*)(?:\r*\n|\r|\Z)")
_WEBVTT = re.compile(r"\s*WEBVTT\b")
INNER_TIME = re.compile(r"<\d[\d:.]*>")
_TAG = re.compile(
    rf"</?(?:[ibuscv]|font|lang|ruby|span|br)(?:[. \t][^<>\r\n]{{0,200}})?/?>|<rt>[^<\r\n]{{0,200}}</rt>"
    rf"|{INNER_TIME.pattern}|\{{\\[^{{}}\r\n]{{0,200}}\}}",
    re.IGNORECASE,
)


class Cue(NamedTuple):
    start: int
    end: int
    """The offsets of its text."""
    settings: str
    """What follows its times."""
    opening: int
    """The offset of its identifier, or of its times."""


def kind_of(text: str) -> str | None:
    """ "vtt", "srt", or None for plain text."""
    if _WEBVTT.match(text):
        return "vtt"
    return "srt" if ">" in text and any(_TIMING.match(row[1]) for row in _ROW.finditer(text)) else None


def cues_of(text: str, kind: str) -> list[Cue]:
    """A cue runs up to the next one, since editors leave blank lines inside cues and none between them."""
    rows, cues = list(_ROW.finditer(text)), list[Cue]()
    timings = {i: found for i, row in enumerate(rows) if (found := _TIMING.match(row[1]))}

    def is_blank(i: int) -> bool:
        return i < 0 or not rows[i][1].strip()

    def opening(i: int) -> int:
        if kind == "vtt" and not is_blank(i - 1) and is_blank(i - 2) and i > 1:
            return i - 1
        above = next((j for j in (i - 1, i - 2) if not is_blank(j)), i)
        is_numbered = rows[above][1].strip().isdecimal() and (above == i - 1 or is_blank(above - 1))
        return above if is_numbered and above - 1 not in timings else i

    openings = [*map(opening, timings), len(rows)]
    for (i, timing), first, following in zip(timings.items(), openings, openings[1:], strict=False):
        body = []
        for j in range(i + 1, following):
            if kind == "vtt" and is_blank(j - 1) and re.match(r"(NOTE|STYLE|REGION|WEBVTT)(\s|$)", rows[j][1]):
                break
            if re.match(r"\s*\d+:\d.*->", rows[j][1]):
                raise ValueError(f"line {j + 1}: {rows[j][1].strip()[:40]!r} is not a cue's start and end")
            body += [rows[j]] * (not is_blank(j))
        if body:
            cues.append(Cue(body[0].start(1), body[-1].end(1), timing[1].strip(), rows[first].start()))
    if kind == "srt" and (stray := next((j for j in range(openings[0]) if "->" in rows[j][1]), None)) is not None:
        raise ValueError(f"line {stray + 1}: {rows[stray][1].strip()[:40]!r} is not a cue's start and end")
    if kind == "srt" and sum(not is_blank(j) for j in range(openings[0])) > MAX_TITLE_ROWS:
        raise ValueError(f"line {min(timings) + 1}: holds a cue's times, but the text above it is in no cue")
    return cues


def without_tags(text: str) -> str:
    """The same length, with HIDDEN for each character of a tag but its spaces."""
    return _TAG.sub(lambda tag: re.sub(r"\S", HIDDEN, tag[0]), text)


def visible(part: str, kind: str | None) -> str:
    """Part of `without_tags`, as a player would show it."""
    part = part.replace(HIDDEN, "")
    return re.sub(r"&#?\w{1,8};", lambda entity: html.unescape(entity[0]), part) if kind and "&" in part else part
