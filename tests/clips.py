"""The shared recordings' transcripts and expected word times."""

import json
from typing import NamedTuple

FRAME_SECONDS = 0.02
SILLY = "1688-142285-0002"
"""YOU DON'T MEAN THAT YOU THOUGHT ME SO SILLY"""


class Clip(NamedTuple):
    text: str
    score: float
    spans: list[tuple[int, int]]


def read_clips(shared):
    expected = json.loads((shared / "speech" / "expected_words.json").read_text())
    return {
        name: Clip(
            " ".join(word["word"] for word in clip["words"]),
            clip["score"],
            [(word["start_frame"], word["end_frame"]) for word in clip["words"]],
        )
        for name, clip in expected.items()
    }


def read_tokens(shared):
    lines = (shared / "speech" / "tokens.txt").read_text().splitlines()
    return {token: int(index) for token, index in map(str.split, lines)}
