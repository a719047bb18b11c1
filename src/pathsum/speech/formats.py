"""A transcript as text, JSON, CTM or subtitles."""

import collections
import dataclasses
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pathsum.speech.alignment import Word
from pathsum.speech.transcript import HeardWord, Transcript

JSON_VERSION = 1
_ALTERNATIVE = ("text", "cost", "graph_cost", "acoustic_cost", "bonus")
CUE_CHARACTERS, CUE_SECONDS, CUE_PAUSE = 42, 7.0, 0.7
"""A cue ends before it would grow longer than the first two, and at a pause as long as the third."""


def names_of(paths: Sequence[Path]) -> list[str]:
    """Each recording's name in the output: its file's stem, or its whole path where stems are equal."""
    stems = collections.Counter(path.stem for path in paths)
    names = [re.sub(r"\s", "_", path.stem if stems[path.stem] == 1 else str(path)) for path in paths]
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise ValueError(f"{name}: is the name of {count} of the recordings")
    return names


def _cues(words: Sequence[Word]) -> Iterator[list[Word]]:
    cue: list[Word] = []
    for word in words:
        is_long = sum(len(each.word) + 1 for each in cue) + len(word.word) > CUE_CHARACTERS
        if cue and (is_long or word.end - cue[0].start > CUE_SECONDS or word.start - cue[-1].end >= CUE_PAUSE):
            yield cue
            cue = []
        cue.append(word)
    if cue:
        yield cue


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02},{milliseconds % 1000:03}"


def _subtitles(words: Sequence[Word]) -> Iterator[str]:
    for number, cue in enumerate(_cues(words), 1):
        # SRT has no escapes. An invisible joiner keeps players from reading a tag, an entity or a time.
        text = re.sub(r"[<{&\\]|--(?=>)", "\\g<0>\u2060", " ".join(" ".join(word.word for word in cue).split()))
        yield f"{number}\n{_clock(cue[0].start)} --> {_clock(cue[-1].end)}\n{text}\n\n"


def _ctm(name: str, words: Sequence[HeardWord]) -> Iterator[str]:
    for word in words:
        confidence = "" if word.confidence is None else f" {word.confidence:.3f}"
        yield f"{name} 1 {word.start:.3f} {word.end - word.start:.3f} {'_'.join(word.word.split())}{confidence}\n"


def write(kind: str, name: str, transcript: Transcript, is_alone: bool, nbest: int | None = None) -> str:
    """Whole lines, so that several recordings can follow one another."""
    others = transcript.lattice.nbest(nbest) if nbest and transcript.lattice else []
    if kind == "json":
        content = {"version": JSON_VERSION, "name": name, "text": transcript.text}
        content |= {"reached_final": transcript.reached_final, "words": list(map(dataclasses.asdict, transcript.words))}
        if nbest:
            content["nbest"] = [{key: getattr(other, key) for key in _ALTERNATIVE} for other in others]
        return json.dumps(content, allow_nan=False) + "\n"
    if kind == "text":
        lines = [f"{name}-{rank} {other.text}" for rank, other in enumerate(others, 1)]
        return "".join(
            " ".join(line.split()) + "\n" for line in lines or [f"{name * (not is_alone)} {transcript.text}"]
        )
    return "".join(_ctm(name, transcript.words) if kind == "ctm" else _subtitles(transcript.words))
