"""Breaking a text into cues that can be read, and timing them."""

import bisect
import dataclasses
import itertools
import math
import unicodedata

from pathsum.speech.formats.display import DisplayWord, Pauses, is_unspoken, lines_of
from pathsum.speech.results import AlignedText, Line
from pathsum.speech.text import subtitles

ROW_COLUMNS, MAX_SECONDS, MAX_PAUSE = 42, 7.0, 1.5
LEAD, TAIL, MIN_SECONDS = 0.1, 0.5, 1.0
"""A cue shows this long before and after its words, and this long in all, if the pauses allow."""
SHORTEST_UNTIMED, _TICK = 0.2, 0.02
_MAX_WORDS = 2 * ROW_COLUMNS


@dataclasses.dataclass
class Cue:
    start: float
    end: float
    words: list[DisplayWord]
    lines: list[Line]
    """Those that its words come from."""

    @property
    def is_unspoken(self) -> bool:
        return any(map(is_unspoken, self.lines))


def _columns(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))


class _LineBreaker:
    """One line's best breaks: few, at punctuation and pauses, and into parts of like length."""

    def __init__(self, words: list[DisplayWord]) -> None:
        self.words = words
        self.edges = list(itertools.accumulate((len(w.before) + _columns(w.text) for w in words), initial=0))
        self.times = [(w.word.start, w.word.end) if w.is_timed else None for w in words]
        self.costs = [0.0, *itertools.starmap(self._break_cost, itertools.pairwise(words)), 0.0]

    @staticmethod
    def _break_cost(left: DisplayWord, right: DisplayWord) -> float:
        if not any(map(str.isalnum, right.text)) and right.word.start <= left.word.end:
            return 5.0
        mark = left.text.rstrip("\"'’”»)")[-1:] or " "
        cost = 0.0 if mark in ".?!…\u3002\uff1f\uff01" else 0.3 if mark in ",;:\u2014\u3001\uff0c" else 1.0
        return 5.0 if not left.is_timed and left.word.start == right.word.start else cost

    def _width(self, first: int, last: int) -> int:
        return self.edges[last] - self.edges[first] - len(self.words[first].before)

    def _rows(self, first: int, last: int) -> list[int]:
        """Where two rows may meet."""
        fits = itertools.takewhile(lambda i: self._width(first, i) <= ROW_COLUMNS, range(first + 1, last))
        return [i for i in fits if self._width(i, last) <= ROW_COLUMNS]

    def _last_fit(self, first: int) -> int:
        """The end of the longest row from this word, which may be too long by itself."""
        limit = ROW_COLUMNS + self.edges[first] + len(self.words[first].before)
        return max(bisect.bisect_right(self.edges, limit) - 1, first + 1)

    def _ends(self, first: int) -> tuple[int, int]:
        """The last place where a cue from `first` may end, and the first where it holds a word with times."""
        count, latest = len(self.words), self._last_fit(first)
        if latest < count and self._width(first, first + 1) <= ROW_COLUMNS >= self._width(latest, latest + 1):
            latest = self._last_fit(latest)
        latest, start, end, timed = min(latest, first + _MAX_WORDS), math.inf, math.inf, count + 1
        for i, times in enumerate(self.times[first:latest], first):
            if times:
                if i > first and (times[1] - start > MAX_SECONDS - LEAD - TAIL or times[0] - end > MAX_PAUSE):
                    return i, timed
                if timed > count or times[0] < start:
                    start, timed = times[0], min(timed, i + 1)
                end = times[1]
        return latest, timed

    def parts(self) -> list[list[DisplayWord]]:
        count, edges, costs = len(self.words), self.edges, self.costs
        pauses = [0, *(min(b.word.start - a.word.end, 0.5) for a, b in itertools.pairwise(self.words)), 0]
        totals, origins = [0.0] + [math.inf] * count, [0] * (count + 1)
        for first in range(count):
            (latest, timed), left = self._ends(first), edges[first] + len(self.words[first].before)
            for last in range(first + 1, latest + 1):
                slack = 1 - (edges[last] - left) / (2 * ROW_COLUMNS)
                cost = 0.5 + (slack * slack if slack > 0 else 0) + costs[last] - pauses[last] + 100 * (last < timed)
                if totals[first] + cost < totals[last]:
                    totals[last], origins[last] = totals[first] + cost, first
        bounds = [count]
        while bounds[-1]:
            bounds.append(origins[bounds[-1]])
        return list(itertools.starmap(self._wrapped, itertools.pairwise(reversed(bounds))))

    def _wrapped(self, first: int, last: int) -> list[DisplayWord]:
        def cost(i: int) -> float:
            return self.costs[i] + 2 * abs(self._width(first, i) - self._width(i, last)) / ROW_COLUMNS

        turn = min(self._rows(first, last), key=cost, default=0) if self._width(first, last) > ROW_COLUMNS else 0
        return [w._replace(before="\n") if i and i == turn else w for i, w in enumerate(self.words[first:last], first)]


def _stacked(cues: list[Cue], start: float, end: float) -> Cue:
    words = [shown for cue in cues for shown in (cue.words[0]._replace(before="\n"), *cue.words[1:])]
    return Cue(start, end, [words[0]._replace(before=""), *words[1:]], [line for cue in cues for line in cue.lines])


def _fill_pause(run: list[Cue], before: list[Cue], after: list[Cue], alignment: AlignedText, may_join: bool) -> None:
    """Cues without times, such as [music] or a line that nobody said, share the pause that they stand in."""
    low, high = before[-1].end if before else alignment.start, after[0].start if after else alignment.end
    if may_join and high - low < MIN_SECONDS * len(run) and after:
        after[0] = _stacked([*run, after[0]], after[0].start, after[0].end)
        return
    if may_join and high - low < MIN_SECONDS * len(run) and before:
        before[-1] = _stacked([before[-1], *run], before[-1].start, before[-1].end)
        return
    if (lacking := SHORTEST_UNTIMED * len(run) - (high - low)) > 0:  # A neighbour gives up to half of its time.
        if before:
            low = before[-1].end = max(low - lacking, (before[-1].start + low) / 2)
        elif after:
            high = after[0].start = min(high + lacking, (high + after[0].end) / 2)
    share = min((high - low) / len(run), MAX_SECONDS)
    before += [_stacked([cue], low + i * share, low + i * share + max(share, _TICK)) for i, cue in enumerate(run)]


def cues_of(alignment: AlignedText) -> list[Cue]:
    """Subtitles keep their cues, one for one."""
    pauses, are_cues, cues = Pauses(alignment), subtitles.kind_of(alignment.text), []
    for line, words in lines_of(alignment):
        for part in [words] if are_cues else _LineBreaker(words).parts():
            start = end = 0.0
            if timed := [shown.word for shown in part if shown.is_timed]:
                tail = max(TAIL, MIN_SECONDS - (timed[-1].end - timed[0].start))
                start, end = pauses.widened(timed[0].start, timed[-1].end, LEAD, tail)
            cues.append(Cue(start, end, [part[0]._replace(before=""), *part[1:]], [line]))
    runs, done = [list(run) for _, run in itertools.groupby(cues, lambda cue: cue.end > cue.start)], list[Cue]()
    for run, following in itertools.pairwise([*runs, []]):
        if run[0].end > run[0].start:
            done += run
        else:
            _fill_pause(run, done, following, alignment, not are_cues and not any(cue.is_unspoken for cue in run))
    return done
