"""Joining the hypotheses of a recording's windows."""

import bisect
import dataclasses
import heapq
from collections.abc import Sequence

from pathsum.search.hypotheses import TimedHypothesis

_PER_TOKEN = ("tokens", "frames", "durations", "confidences")


def shifted(found: TimedHypothesis, frames: int) -> TimedHypothesis:
    return dataclasses.replace(found, frames=[frame + frames for frame in found.frames]) if frames else found


def between(found: TimedHypothesis, start: float, end: float) -> TimedHypothesis:
    """Its tokens of these frames."""
    kept = slice(bisect.bisect_left(found.frames, start), bisect.bisect_left(found.frames, end))
    return dataclasses.replace(found, **{name: getattr(found, name)[kept] for name in _PER_TOKEN})


def seam(left: TimedHypothesis, right: TimedHypothesis, low: int, high: int, word_breaks: frozenset[int]) -> int:
    """The frame at which the later of two windows takes over. Both hold the frames from `low` to `high`.

    Best is the edge of a word that both have, nearest the middle. Next best is the frame furthest from any token.
    """
    margin = (high - low) // 4
    frames = sorted(range(low + margin, high - margin), key=lambda frame: abs(2 * frame - low - high))
    for frame in frames:
        i, j = (bisect.bisect_left(side.frames, frame) for side in (left, right))
        pair = left.tokens[i - 1 : i + 1]
        if len(pair) == 2 and pair == right.tokens[j - 1 : j + 1] and pair[1] in word_breaks:
            return frame
    taken = [*between(left, low, high).frames, *between(right, low, high).frames]
    return max(frames, key=lambda frame: min((abs(frame - other) for other in taken), default=0), default=low)


def best_choices(windows: Sequence[Sequence[TimedHypothesis]], count: int) -> list[tuple[float, list[TimedHypothesis]]]:
    """The best ways to take one hypothesis from each window, with their scores. Each window's best comes first."""
    # A way notes only the windows in which it does not take the best, so this is linear in their number.
    ways: list[tuple[float, dict[int, TimedHypothesis]]] = [(0.0, {})]
    for k, (best, *others) in enumerate(windows):
        texts = {other.text: other for other in reversed(others) if other.text != best.text}
        longer = [(score + best.score, chosen) for score, chosen in ways]
        longer += [(score + other.score, chosen | {k: other}) for score, chosen in ways for other in texts.values()]
        ways = heapq.nlargest(count, longer, key=lambda way: way[0])
    return [(score, [chosen.get(k, each[0]) for k, each in enumerate(windows)]) for score, chosen in ways]
