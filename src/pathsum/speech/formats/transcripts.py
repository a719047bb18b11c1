"""A transcript as text, JSON, CTM or subtitles."""

import dataclasses
import json

from pathsum.speech.formats import subtitles
from pathsum.speech.formats.labels import ctm_row
from pathsum.speech.results import Transcript, as_one_line

JSON_VERSION = 1
_ALTERNATIVE = ("text", "cost", "graph_cost", "acoustic_cost", "bonus")


def render(
    kind: str, name: str, transcript: Transcript, is_alone: bool, nbest: int | None = None, seconds: float = 0.0
) -> str:
    """Whole lines, so that several recordings can follow one another. The last cue may last until `seconds`."""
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
    return subtitles.srt(as_one_line(transcript.words, seconds))
