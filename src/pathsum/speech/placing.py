"""Giving frames to the words of a script.

One search finds the lines. In it a word without a sure spelling, such as a number, is a wildcard of a frame or two with
a trail that scores like a gap, and an aside is absent. So neither can move its neighbours. Each is then settled in the
room they leave: by the spelling that explains the speech there best, or else by taking that speech.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pathsum.align.lines import align_lines
from pathsum.align.spans import TokenSpan
from pathsum.speech import readings
from pathsum.speech.script import Script, Written
from pathsum.speech.spelling import Speller
from pathsum.speech.transcript import greedy_words
from pathsum.text.vocabulary import Vocabulary

WILDCARD_PENALTY = 1.0
"""A wildcard scores this much less than the best token that is not a pause."""
TRAIL_PENALTY = 0.05
"""The rest of its speech costs this much more than between lines, so a long number cannot get its line skipped."""
SECONDS_A_LETTER, PAUSE_SECONDS = 0.15, 0.5
"""At a line's edge, a word is sought this far out for each letter, and a wildcard ends at such a pause."""
LETTERS_A_SIGN = 5
NEIGHBOURS = 2
"""How many unsettled words on each side move with the one being settled."""


class Option(NamedTuple):
    labels: tuple[int, ...]
    reading: str | None = None


ABSENT, WILD, WILD_WITH_TRAIL = Option(()), Option((-1,)), Option((-1, -2))


@dataclasses.dataclass
class Unit:
    """A word, what it may be said as, and where it stands now."""

    written: Written
    line: int
    options: list[Option]
    chosen: Option
    spans: Sequence[TokenSpan] = ()

    @property
    def is_open(self) -> bool:
        return self.options[0] is WILD or len(self.options) > 1

    @property
    def letters(self) -> int:
        """About how many it has when it is said."""
        return LETTERS_A_SIGN * len(self.written.said) if self.chosen is WILD else len(self.written.said)


def _options(word: Written, speller: Speller, language: str) -> list[Option]:
    """The first is what the search for lines takes."""
    spelled, needs_reading = speller.spell(word.said, word.is_joined), readings.needs_reading(word.said)
    if spelled == [] or (word.is_aside and sum(map(str.isalnum, word.said)) < 2):
        return [ABSENT]
    if spelled and not needs_reading and not word.is_aside:
        return [Option(tuple(spelled))]
    said = [(speller.spell(text), text) for text in readings.readings(word.said, language)] if needs_reading else []
    found = [Option(tuple(labels), text) for labels, text in [*said, (spelled, None)] if labels]
    return [ABSENT if word.is_aside else WILD, *found]


def units_of(script: Script, speller: Speller, language: str) -> list[list[Unit]]:
    lines = [
        [Unit(word, k, options := _options(word, speller, language), options[0]) for word in line]
        for k, line in enumerate(script.lines)
    ]
    units = [unit for line in lines for unit in line if unit.options != [ABSENT]]
    if not units:
        raise ValueError(f"{script.name}: holds no words")
    lost = [unit.written.said for unit in units if unit.options == [WILD]]
    letters, letters_lost = (sum(map(str.isalpha, "".join(said))) for said in ([u.written.said for u in units], lost))
    if letters_lost > letters / 2 or len(lost) == len(units):
        raise ValueError(
            f"{script.name}: the model cannot spell most of this script, such as {lost[0][:40]!r}: "
            "choose a model for its language"
        )
    return lines


def joined(units: Sequence[Unit], choices: Sequence[Option], separator: int | None) -> tuple[list[int], list[slice]]:
    """A line's labels, and each word's place in them."""
    labels, places = list[int](), []
    for unit, option in zip(units, choices, strict=True):
        if labels and option.labels and separator is not None and not unit.written.is_joined:
            labels.append(separator)
        places.append(slice(len(labels), len(labels) + len(option.labels)))
        labels += option.labels
    return labels, places


def first_labels(units: Sequence[Unit], separator: int | None) -> tuple[list[int], list[slice]]:
    """Those of the search for lines."""
    return joined(units, [WILD_WITH_TRAIL if unit.options[0] is WILD else unit.options[0] for unit in units], separator)


def frames_needed(labels: Sequence[int]) -> int:
    return len(labels) + sum(a == b for a, b in itertools.pairwise(labels))


@dataclasses.dataclass(frozen=True)
class Search:
    """The options of `align_lines`."""

    gap_penalty: float
    word_gap_penalty: float
    skip_lines: bool


class Placer:
    def __init__(
        self, scores: Tensor, tokens: Vocabulary, frame_seconds: float, lines: list[list[Unit]], gap_penalty: float
    ) -> None:
        self.tokens, self.frame_seconds, self.lines, self.heard = tokens, frame_seconds, lines, scores
        self.scores, self.wildcard = scores, scores.shape[1]
        units = [unit for line in lines for unit in line]
        if any(unit.chosen is WILD for unit in units):
            pauses = [tokens.blank, *[tokens.separator] * (tokens.separator is not None)]
            self.scores = torch.nn.functional.pad(scores, (0, 2), value=-math.inf)
            self.scores[:, pauses] = -math.inf
            best = self.scores.amax(1)
            self.scores[:, -2] = best - WILDCARD_PENALTY
            self.scores[:, -1] = torch.maximum(scores[:, pauses].amax(1), best - gap_penalty - TRAIL_PENALTY)
            self.scores[:, pauses] = scores[:, pauses]
        bare = [unit for unit in units if tokens.separator is None or unit.written.is_joined]
        self.word_starts = self._columns(sorted({o.labels[0] for unit in bare for o in unit.options if o.labels}))

    def _columns(self, labels: list[int]) -> list[int]:
        return [self.wildcard - 1 - label if label < 0 else label for label in labels]

    def _search(
        self, lines: list[list[int]], low: int, high: int, search: Search
    ) -> tuple[float, Sequence[Sequence[TokenSpan]]]:
        found = align_lines(
            self.scores[low:high], list(map(self._columns, lines)), self.tokens.blank,
            separator=self.tokens.separator, word_starts=self.word_starts, **vars(search),
        )  # fmt: skip
        return found.score, found.spans

    def place(self, search: Search) -> None:
        """Set every unit's choice and spans."""
        for unit in itertools.chain(*self.lines):
            unit.chosen = unit.options[0]
        labels, places = zip(*(first_labels(line, self.tokens.separator) for line in self.lines), strict=True)
        live, found = [], self._search(list(labels), 0, len(self.scores), search)[1]
        for line, own, spans, where in zip(self.lines, labels, found, places, strict=True):
            for unit, place in zip(line, where, strict=True):
                unit.spans = spans[place][: len(unit.chosen.labels)]
            live += [unit for unit in line if unit.options != [ABSENT] and (spans or not own)]
        inner = Search(search.word_gap_penalty, search.word_gap_penalty, skip_lines=False)
        for first, last in _runs([unit.is_open for unit in live]):
            self._settle(live[first:last], *self._room(live, first, last), inner)
        placed = [unit for unit in live if unit.spans]
        for first, last in _runs([unit.chosen is WILD and unit.line + 1 for unit in placed]):
            self._spread(placed, first, last)

    def _room(self, units: list[Unit], first: int, last: int) -> tuple[int, int]:
        """The frames between a run's neighbours. From a neighbour in its own line, it reaches only so far."""
        before, after = units[first - 1] if first else None, units[last] if last < len(units) else None
        low, high = before.spans[-1].end if before else 0, after.spans[0].start if after else len(self.scores)
        follows, leads = (
            other is not None and other.line == own.line
            for other, own in ((before, units[first]), (after, units[last - 1]))
        )
        letters = sum(max(unit.letters, *(len(o.labels) for o in unit.options)) for unit in units[first:last])
        reach = round((2 + SECONDS_A_LETTER * letters) / self.frame_seconds)
        spans = [span for unit in units[first:last] for span in unit.spans]
        if leads and not follows:
            low = max(low, (spans[0].start if spans else high) - reach)
        if follows and not leads:
            high = min(high, (spans[-1].end if spans else low) + reach)
        return low, high

    def _try(self, units: list[Unit], trials: list[list[Option]], low: int, high: int, search: Search) -> None:
        """Keep the best of several choices for some units. The first wins a tie."""
        best = -math.inf
        for choices in trials:
            labels, places = joined(units, choices, self.tokens.separator)
            if frames_needed(labels) <= high - low:
                score, (spans,) = self._search([labels], low, high, search)
                if score > best:
                    best = score
                    for unit, option, place in zip(units, choices, places, strict=True):
                        moved = [TokenSpan(s.token, low + s.start, low + s.end, s.score) for s in spans[place]]
                        unit.chosen, unit.spans = option, moved

    def _settle(self, run: list[Unit], low: int, high: int, search: Search) -> None:
        if all(len(unit.options) == 1 for unit in run) or not self._words(low, high):
            return
        if len(run) > 1:
            likeliest = [unit.options[len(unit.options) > 1] for unit in run]
            self._try(run, [[unit.chosen for unit in run], likeliest], low, high, search)
        starts = [unit.spans[0].start if unit.spans else high for unit in run] + [high] * (NEIGHBOURS + 1)
        limits = np.minimum.accumulate(starts[::-1])[::-1].tolist()
        for i, unit in enumerate(run):
            if i > NEIGHBOURS and (passed := run[i - NEIGHBOURS - 1].spans):
                low = passed[-1].end
            near = run[max(i - NEIGHBOURS, 0) : i + NEIGHBOURS + 1]
            trials = [[option if other is unit else other.chosen for other in near] for option in unit.options]
            if len(trials) > 1:
                self._try(near, trials, low, limits[i + NEIGHBOURS + 1], search)

    def _words(self, low: int, high: int) -> list[tuple[int, int]]:
        """The frames of the words that the model hears."""
        words = greedy_words(self.tokens, self.heard[low:high])[0] if high > low else []
        return [(low + start, low + end) for _, (start, end) in words]

    def _spread(self, placed: list[Unit], first: int, last: int) -> None:
        """Share out the words heard among one line's run of wildcards, by their lengths."""
        run, words = placed[first:last], self._words(*self._room(placed, first, last))
        pause = PAUSE_SECONDS / self.frame_seconds
        breaks = [i for i in range(1, len(words)) if words[i][0] - words[i - 1][1] >= pause]
        if last == len(placed) or placed[last].line != run[0].line:
            words = words[: next((i for i in breaks if words[i][0] >= run[-1].spans[-1].end), None)]
        if first == 0 or placed[first - 1].line != run[0].line:
            words = words[
                max((i for i in breaks if i < len(words) and words[i - 1][1] <= run[0].spans[0].start), default=0) :
            ]
        if 0 < len(words) < len(run):
            words = [(frame, frame + 1) for frame in range(words[0][0], words[-1][1])]
        if len(words) < len(run):
            return
        shares = np.cumsum([0, *(unit.letters for unit in run)])
        cuts = np.arange(len(shares)) + (shares / shares[-1] * (len(words) - len(run))).round().astype(int)
        for unit, (begin, end) in zip(run, itertools.pairwise(cuts), strict=True):
            unit.spans = [TokenSpan(self.wildcard, words[begin][0], words[end - 1][1], 0.0)]


def _runs(keys: Sequence[int]) -> list[tuple[int, int]]:
    """The bounds of each run of equal keys other than 0."""
    groups = [(key, len(list(group))) for key, group in itertools.groupby(keys)]
    bounds = itertools.pairwise(itertools.accumulate((count for _, count in groups), initial=0))
    return [bound for (key, _), bound in zip(groups, bounds, strict=True) if key]
