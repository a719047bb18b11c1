"""SRT, WebVTT and ASS."""

import bisect
import functools
import html
import re
from collections.abc import Callable

from pathsum.speech.formats.cues import Cue, cues_of
from pathsum.speech.results import AlignedText
from pathsum.speech.text import subtitles

_STYLE = re.compile(r"</?[ibu]>", re.IGNORECASE)
_UNSPOKEN_NOTE = "NOTE unspoken"
_ASS_HEAD = """[Script Info]
ScriptType: v4.00+
PlayResX: 1280
PlayResY: 720
ScaledBorderAndShadow: yes

[V4+ Styles]
Format: Name, Fontname, Fontsize, PrimaryColour, SecondaryColour, OutlineColour, BackColour, Bold, Italic, Underline, \
StrikeOut, ScaleX, ScaleY, Spacing, Angle, BorderStyle, Outline, Shadow, Alignment, MarginL, MarginR, MarginV, Encoding
Style: Default,Arial,44,&H0000D7FF,&H00FFFFFF,&H00000000,&H80000000,0,0,0,0,100,100,0,0,1,2,1,2,40,40,36,1

[Events]
Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text
"""


def _clock(seconds: float, point: str = ",") -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{point}{milliseconds % 1000:03}"


def _as_srt_text(text: str) -> str:
    """SRT has no escapes. An invisible joiner keeps players from reading a tag, an entity or a time."""
    return re.sub(r"[<{\\]|&(?=\S)|--(?=>)", "\\g<0>\u2060", text)


def _text(cue: Cue, source: str | None, target: str, escape: Callable[[str], str]) -> str:
    """Subtitles keep their markup in their own format, and their italics, bold and underlines in the other."""
    if source is None:
        return escape("".join(shown.before + shown.text for shown in cue.words))
    text = subtitles.INNER_TIME.sub("", "\n".join(line.text for line in cue.lines))
    if source != target:
        parts = (escape(subtitles.visible(subtitles.without_tags(part), source)) for part in _STYLE.split(text))
        text = "".join(part + tag.lower() for part, tag in zip(parts, [*_STYLE.findall(text), ""], strict=True))
    return "\n".join(filter(None, map(str.strip, text.replace("-->", escape("-->")).splitlines())))


def _with_unix_line_ends(text: str) -> str:
    return re.sub(r"\r*\n|\r", "\n", text.strip())


def srt(alignment: AlignedText) -> str:
    """SRT that is timed anew keeps its title. It has no way to mark a cue."""
    text, source = alignment.text, subtitles.kind_of(alignment.text)
    title = text[: subtitles.cues_of(text, source)[0].opening] if source == "srt" else ""
    blocks = [_with_unix_line_ends(title)] + [
        f"{number}\n{_clock(cue.start)} --> {_clock(cue.end)}\n{_text(cue, source, 'srt', _as_srt_text)}"
        for number, cue in enumerate(cues_of(alignment), 1)
    ]
    return "".join(f"{block}\n\n" for block in blocks if block)


def vtt(alignment: AlignedText) -> str:
    """WebVTT that is timed anew keeps its header, styles and comments, and its cues' identifiers and settings."""
    text, source = alignment.text, subtitles.kind_of(alignment.text)
    given, escape = (
        subtitles.cues_of(text, source) if source == "vtt" else [],
        functools.partial(html.escape, quote=False),
    )
    starts, blocks, passed = [cue.start for cue in given], ["WEBVTT"] * (not given), 0

    def keep(between: str) -> None:
        blocks.extend(b for b in re.split(r"\n\s*\n", _with_unix_line_ends(between)) if b and b != _UNSPOKEN_NOTE)

    for cue in cues_of(alignment):
        identifier, settings, speaker = "", "", cue.lines[0].speaker
        if given:
            own = given[bisect.bisect(starts, cue.lines[0].offsets[0]) - 1]
            keep(text[passed : own.opening])
            identifier, settings, passed = text[own.opening : own.start].splitlines()[0], own.settings, own.end
        times = f"{_clock(cue.start, '.')} --> {_clock(cue.end, '.')} {settings}".rstrip()
        body = (f"<v {escape(' '.join(speaker.split()))}>" if speaker else "") + _text(cue, source, "vtt", escape)
        blocks += [_UNSPOKEN_NOTE] * cue.is_unspoken
        blocks.append("\n".join([*[identifier] * (bool(identifier) and ">" not in identifier), times, body]))
    keep(text[passed:] if given else "")
    return "\n\n".join(blocks) + "\n"


def _as_ass_text(text: str) -> str:
    """Renderers share no escape for braces, so their full-width forms stand in."""
    return text.replace("\\", "\\\u2060").replace("{", "\uff5b").replace("}", "\uff5d")


def ass(alignment: AlignedText) -> str:
    """Karaoke: each word changes colour at its start. Times are hundredths of a second."""
    events = []
    for cue in cues_of(alignment):
        start, end = round(100 * cue.start), round(100 * cue.end)
        marks = [min(max(round(100 * shown.word.start), start), end) for shown in cue.words] + [end]
        text = f"{{\\k{marks[0] - start}}}" + "".join(
            shown.before.replace("\n", "\\N") + f"{{\\k{until - since}}}{_as_ass_text(shown.text)}"
            for shown, since, until in zip(cue.words, marks, marks[1:], strict=False)
        )
        times = ",".join(_clock(time / 100, ".")[:-1].removeprefix("0") for time in (start, end))
        speaker = " ".join((cue.lines[0].speaker or "").replace(",", "\uff0c").split())
        events.append(f"Dialogue: 0,{times},Default,{speaker},0,0,0,{'unspoken' * cue.is_unspoken},{text}\n")
    return _ASS_HEAD + "".join(events)
