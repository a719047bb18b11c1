"""A transcript as text, JSON, CTM or subtitles."""

import collections
import dataclasses
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pathsum.speech.alignment import Word
from pathsum.speech.output.captions import as_srt_text, clock
from pathsum.speech.output.labels import ctm_row
from pathsum.speech.transcript import Transcript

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


def _subtitles(words: Sequence[Word]) -> Iterator[str]:
    for number, cue in enumerate(_cues(words), 1):
        text = as_srt_text(" ".join(" ".join(word.word for word in cue).split()))
        yield f"{number}\n{clock(cue[0].start)} --> {clock(cue[-1].end)}\n{text}\n\n"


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
    if kind == "ctm":
        return "".join(ctm_row(name, 1, word, word.word, word.confidence) for word in transcript.words)
    return "".join(_subtitles(transcript.words))
