"""What was said in a recording, as it is printed and saved."""

import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pathsum._core import writing
from pathsum.speech import formats
from pathsum.speech.formats import html, subtitles
from pathsum.speech.formats.labels import ctm_row
from pathsum.speech.results import SILENT, SPELLED, AlignedText, AlignedWord, HeardWord, Line, Recording
from pathsum.wfst import Lattice

JSON_VERSION = 1
LINE_PAUSE, LONG_LINE, SHORT_PAUSE = 1.5, 15.0, 0.25
"""In seconds. A line ends with its sentence or at a pause, and once it is long, at a short one."""
_SENTENCE_ENDS = tuple(".?!…\u3002\uff1f\uff01\u037e")
_TITLES = frozenset(("Mr.", "Mrs.", "Ms.", "Dr.", "Prof.", "St.", "Sr.", "Sra.", "Nr."))
_COSTS = ("text", "cost", "graph_cost", "acoustic_cost", "bonus")


class Alternative(NamedTuple):
    """One of the best texts. Its score is a log-probability, with the language model's share and any bonuses."""

    text: str
    score: float


@dataclasses.dataclass(frozen=True)
class Transcript:
    """What was said. `reached_final` is false if a graph's search ended inside a word or a sentence."""

    words: tuple[HeardWord, ...]
    reached_final: bool = True
    lattice: Lattice | None = dataclasses.field(default=None, compare=False, repr=False)
    warnings: tuple[str, ...] = ()
    nbest: tuple[Alternative, ...] = ()
    """The best texts, if they were asked for. With a graph, the lattice has them."""
    start: float = 0.0
    end: float = 0.0
    audio: Recording | None = None

    @property
    def text(self) -> str:
        return " ".join(word.word for word in self.words)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write any format that an alignment has. `.txt` is plain text, and `.labels.txt` Audacity's labels."""
        formats.ending_of(path := Path(path), self.audio is not None)
        writing.check_output(path, Path(self.audio.path) if self.audio else None, overwrite=overwrite)
        writing.write_bytes(path, render_file(as_alignment(self), path), overwrite=overwrite)


class Update(NamedTuple):
    """News from a live stream."""

    words: tuple[str, ...]
    """Those that have become stable since the last update."""
    ended: Transcript | None
    """The whole utterance, if it is over."""


def ends_sentence(word: str, following: str) -> bool:
    is_initial = len(word) == 2 and word[0].isupper() and word != "I."
    has_mark = word.rstrip("\"'’”»)").endswith(_SENTENCE_ENDS) and word not in _TITLES and not is_initial
    return has_mark and not following[:1].islower() and any(map(str.isalnum, following))


def _sentences(words: Sequence[HeardWord]) -> Iterator[Sequence[HeardWord]]:
    first = 0
    for i in range(1, len(words)):
        last, pause = words[i - 1], words[i].start - words[i - 1].end
        is_long = last.end - words[first].start >= LONG_LINE
        if pause >= (SHORT_PAUSE if is_long else LINE_PAUSE) or ends_sentence(last.word, words[i].word):
            yield words[first:i]
            first = i
    if words:
        yield words[first:]


def as_alignment(transcript: Transcript) -> AlignedText:
    """With a line for each sentence. A word's confidence is its score, unless a lattice gave it one."""
    lines, at = list[Line](), 0
    for sentence in _sentences(transcript.words):
        words = []
        for word in sentence:
            confidence = word.score if word.confidence is None else word.confidence
            kind, offsets = SPELLED if word.end > word.start else SILENT, (at, at + len(word.word))
            words.append(AlignedWord(word.word, word.start, word.end, word.score, confidence, kind, offsets))
            at = offsets[1] + 1
        text, confidence = " ".join(w.word for w in words), round(sum(w.confidence for w in words) / len(words), 6)
        offsets = words[0].offsets[0], at - 1
        lines.append(Line(text, words[0].start, words[-1].end, confidence, True, offsets, tuple(words)))
    return AlignedText(
        tuple(word for line in lines for word in line.words),
        tuple(lines),
        warnings=transcript.warnings,
        text="\n".join(line.text for line in lines),
        start=transcript.start,
        end=max(transcript.end, lines[-1].end if lines else 0),
        audio=transcript.audio,
    )


def render_file(found: AlignedText, path: Path, name: str | None = None, cache: html.AudioCache | None = None) -> bytes:
    """As `formats.render`, but that `.txt` is plain text unless it follows `.labels`."""
    if path.name.lower().endswith(".txt") and not path.name.lower().endswith(".labels.txt"):
        return "".join(f"{line.text}\n" for line in found.lines).encode()
    return formats.render(found, path, name, cache)


def render(kind: str, name: str, transcript: Transcript, is_alone: bool, nbest: int | None = None) -> str:
    """For standard output: whole lines, so that several recordings can follow one another."""
    others = [other._asdict() for other in transcript.nbest]
    if nbest and transcript.lattice:
        others = [{key: getattr(other, key) for key in _COSTS} for other in transcript.lattice.nbest(nbest)]
    if kind == "json":
        content = {"version": JSON_VERSION, "name": name, "text": transcript.text}
        content |= {"reached_final": transcript.reached_final, "words": list(map(vars, transcript.words))}
        return json.dumps(content | ({"nbest": others} if nbest else {}), allow_nan=False) + "\n"
    if kind == "text":
        lines = [f"{name}-{rank} {other['text']}" for rank, other in enumerate(others, 1)]
        return "".join(
            " ".join(line.split()) + "\n" for line in lines or [f"{name * (not is_alone)} {transcript.text}"]
        )
    if kind == "ctm":
        return "".join(ctm_row(name, 1, word, word.word, word.confidence) for word in transcript.words)
    return subtitles.srt(as_alignment(transcript))
