"""A CTC model marks a sound with a spike, so cues and clips reach past their words, into the pauses."""

import bisect

from pathsum.speech.alignment import Alignment


class Pauses:
    """The room around an alignment's speech, written or not."""

    def __init__(self, alignment: Alignment) -> None:
        speech = [(word.start, word.end) for word in alignment.words if word.end > word.start]
        speech += [(gap.start, gap.end) for gap in alignment.gaps]
        self._starts, self._ends = sorted(start for start, _ in speech), sorted(end for _, end in speech)
        self._first, self._last = alignment.start, alignment.end

    def widened(self, start: float, end: float, lead: float, tail: float) -> tuple[float, float]:
        """A lead takes at most half a pause, and a tail leaves room for the next lead. So neighbours never overlap."""
        before, after = bisect.bisect_right(self._ends, start), bisect.bisect_left(self._starts, end)
        low, high = (self._ends[before - 1] + start) / 2 if before else self._first, max(self._last, end)
        if after < len(self._starts):
            high = max((end + self._starts[after]) / 2, self._starts[after] - lead)
        return round(max(start - lead, low), 6), round(min(end + tail, high), 6)
