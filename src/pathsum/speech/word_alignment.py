"""Giving frames to the words of a transcript.

One search over the whole recording finds the lines. In it a word without a sure spelling, such as a number, is a
wildcard of a frame or two with a trail that scores like a gap, and an optional word is absent. Small searches then
settle each doubt where it arises: a short line that was skipped, the reading of a number, a word in brackets.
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
from pathsum.speech.decoding import greedy_words
from pathsum.speech.text import verbalize
from pathsum.speech.text.lexicon import LexiconTokenizer
from pathsum.speech.text.parse import ParsedText, TextWord
from pathsum.speech.text.tokenize import Tokenizer
from pathsum.text.vocabulary import Vocabulary

WILDCARD_PENALTY = 1.0
"""A wildcard scores this much less than the best token that is not a pause."""
TRAIL_PENALTY = 0.05
"""The rest of its speech costs this much more than between lines, so a long number cannot get its line skipped."""
SECONDS_PER_LETTER, PAUSE_SECONDS = 0.15, 0.5
"""At a line's edge, a word is sought this far out for each letter, and a wildcard ends at such a pause."""
LETTERS_PER_SIGN = 5
CONTEXT_WORDS = 2
"""How many words on each side may move with the one being settled."""
MISRECOGNITION_GAP_SCALE, MISRECOGNITION_BONUS = 2, 5
"""In gap penalties: what unexplained speech costs beside a word that may be misrecognised, and that word's bonus."""
MAX_RESTORED_LINES, MAX_RESTORED_WORDS = 3, 12
"""More skipped lines or optional words in a row than this are a passage that was left out."""


class Spelling(NamedTuple):
    labels: tuple[int, ...]
    text: str = ""
    is_reading: bool = False
    is_phones: bool = False


ABSENT, WILDCARD = Spelling(()), Spelling((-1,))
_TRAIL = -2


@dataclasses.dataclass
class WordPath:
    """A word, the ways in which it may be said, and the way and the frames that it has now."""

    word: TextWord
    line: int
    spellings: list[Spelling]
    """The search for lines takes the first."""
    chosen: Spelling
    spans: Sequence[TokenSpan] = ()

    @property
    def is_ambiguous(self) -> bool:
        return self.spellings[0] is WILDCARD or len(self.spellings) > 1

    @property
    def letters(self) -> int:
        """About how many it has when it is said."""
        return len(self.word.forms[0]) * (LETTERS_PER_SIGN if self.chosen is WILDCARD else 1)


def _spellings(word: TextWord, starts_line: bool, tokenizer: Tokenizer, language: str) -> list[Spelling]:
    def spelled(text: str, is_reading: bool = False, after_space: bool = word.after_space) -> list[Spelling]:
        labels = tokenizer.tokenize(text, after_space)
        return [Spelling(tuple(labels), text, is_reading, is_phones)] if labels else []

    first, is_phones = word.forms[0], isinstance(tokenizer, LexiconTokenizer)
    if (labels := tokenizer.tokenize(first, word.after_space)) == []:
        return [ABSENT]
    is_sure = bool(labels) and not verbalize.needs_reading(first)
    found = [Spelling(tuple(labels or ()), first, False, is_phones)] * is_sure
    for form in word.forms[is_sure:]:
        for reading in verbalize.verbalize(form, language) if verbalize.needs_reading(form) else ():
            found += spelled(reading, is_reading=True)
        found += spelled(form)
    if starts_line and tokenizer.vocabulary.is_byte_level:  # An utterance's first word may lack its space.
        found += spelled(first, after_space=False)
    return [ABSENT, *found] if word.is_optional else found if is_sure else [WILDCARD, *found]


def spell_lines(text: ParsedText, tokenizer: Tokenizer, language: str) -> list[list[WordPath]]:
    lines = [
        [
            WordPath(word, k, each := _spellings(word, i == 0, tokenizer, language), each[0])
            for i, word in enumerate(line)
        ]
        for k, line in enumerate(text.lines)
    ]
    words = [path for line in lines for path in line if path.spellings != [ABSENT]]
    if not words:
        raise ValueError(f"{text.name}: holds no words")
    said, lost = ([p.word.forms[0] for p in some] for some in (words, [p for p in words if p.spellings == [WILDCARD]]))
    if len(lost) == len(said) or sum(map(str.isalpha, "".join(lost))) > sum(map(str.isalpha, "".join(said))) / 2:
        if isinstance(tokenizer, LexiconTokenizer):
            raise ValueError(f"{text.name}: {tokenizer.lexicon.name} lacks most of its words, such as {lost[0][:40]!r}")
        raise ValueError(
            f"{text.name}: the model cannot spell most of this script, such as {lost[0][:40]!r}: "
            "choose a model for its language"
        )
    return lines


def join_labels(
    words: Sequence[WordPath], choices: Sequence[Spelling], separator: int | None, trails: bool
) -> tuple[list[int], list[slice]]:
    """One line's labels, and each word's slice of them."""
    labels, slices = list[int](), []
    for path, spelling in zip(words, choices, strict=True):
        if labels and spelling.labels and separator is not None and path.word.after_space:
            labels.append(separator)
        slices.append(slice(len(labels), len(labels) + len(spelling.labels)))
        labels += [*spelling.labels, _TRAIL] if trails and spelling is WILDCARD else spelling.labels
    return labels, slices


def frames_needed(labels: Sequence[int]) -> int:
    return len(labels) + sum(a == b for a, b in itertools.pairwise(labels))


def _runs(keys: Sequence[int]) -> list[tuple[int, int]]:
    """The bounds of each run of equal keys other than 0."""
    groups = [(key, len(list(group))) for key, group in itertools.groupby(keys)]
    bounds = itertools.pairwise(itertools.accumulate((count for _, count in groups), initial=0))
    return [bound for (key, _), bound in zip(groups, bounds, strict=True) if key]


_Ways = list[list[Spelling]]
_Doubt = tuple[list[WordPath], _Ways]
"""Some words that are said together or not at all, and the ways to say them."""


class _Trial(NamedTuple):
    """Some words, each with a spelling and the spans that a search gave it."""

    score: float
    words: Sequence[WordPath] = ()
    choices: Sequence[Spelling] = ()
    spans: Sequence[Sequence[TokenSpan]] = ()

    def keep(self) -> None:
        for path, spelling, spans in zip(self.words, self.choices, self.spans, strict=True):
            path.chosen, path.spans = spelling, spans


class WordAligner:
    def __init__(
        self,
        log_probs: Tensor,
        vocabulary: Vocabulary,
        frame_seconds: float,
        lines: list[list[WordPath]],
        gap_penalty: float,
    ) -> None:
        self.vocabulary, self.frame_seconds, self.lines = vocabulary, frame_seconds, lines
        self.gap_penalty, self.greedy = gap_penalty, log_probs.argmax(1).cpu()
        self.scores, self.wildcard = log_probs, log_probs.shape[1]
        words = [path for line in lines for path in line]
        if any(path.chosen is WILDCARD for path in words):
            pauses = [vocabulary.blank, *[vocabulary.separator] * (vocabulary.separator is not None)]
            self.scores = torch.nn.functional.pad(log_probs, (0, 2), value=-math.inf)
            self.scores[:, pauses] = -math.inf
            best = self.scores.amax(1)
            self.scores[:, -2] = best - WILDCARD_PENALTY
            self.scores[:, -1] = torch.maximum(log_probs[:, pauses].amax(1), best - gap_penalty - TRAIL_PENALTY)
            self.scores[:, pauses] = log_probs[:, pauses]
        bare = [path for path in words if vocabulary.separator is None or not path.word.after_space]
        self.word_starts = self._columns(sorted({s.labels[0] for path in bare for s in path.spellings if s.labels}))

    def align(self, skip_lines: bool) -> None:
        """Set every word's spelling and spans."""
        words, window = [path for line in self.lines for path in line], (0, len(self.scores))
        self._search(words, [path.spellings[0] for path in words], window, skip_lines=skip_lines).keep()
        self._restore_lines(words)
        kept = (line for line in self.lines if not self._is_skipped(line))
        words = [path for line in kept for path in line if path.spellings != [ABSENT]]
        for first, last in _runs([path.is_ambiguous for path in words]):
            self._choose_spellings(words[first:last], *self._window(words, first, last))
        for first, last in _runs([path.word.is_optional for path in words]):
            # While optional words were absent, their neighbours may have taken their speech.
            doubts = [([path], [[spelling] for spelling in path.spellings[1:]]) for path in words[first:last]]
            if len(doubts) <= MAX_RESTORED_WORDS:
                self._restore(words, first, last, doubts)
        placed = [path for path in words if path.spans]
        for first, last in _runs([path.chosen is WILDCARD and path.line + 1 for path in placed]):
            self._spread_wildcards(placed, first, last)

    def _columns(self, labels: list[int]) -> list[int]:
        return [self.wildcard - 1 - label if label < 0 else label for label in labels]

    def _search(
        self,
        words: Sequence[WordPath],
        choices: Sequence[Spelling],
        window: tuple[int, int],
        *,
        skip_lines: bool = False,
        gap_scale: float = 1,
        as_one_line: bool = False,
    ) -> _Trial:
        """A gap inside a line costs more than one between lines, or a line could reach out for words elsewhere."""
        (low, high), separator, penalty = window, self.vocabulary.separator, gap_scale * self.gap_penalty
        bounds = _runs([as_one_line or path.line + 1 for path in words])
        lines = [join_labels(words[a:b], choices[a:b], separator, trails=not as_one_line) for a, b in bounds]
        if not skip_lines and frames_needed([label for labels, _ in lines for label in labels]) > high - low:
            return _Trial(-math.inf)
        found = align_lines(
            self.scores[low:high],
            [self._columns(labels) for labels, _ in lines],
            self.vocabulary.blank,
            separator=separator,
            word_starts=self.word_starts,
            gap_penalty=penalty + as_one_line,
            word_gap_penalty=penalty + 1,
            skip_lines=skip_lines,
        )
        spans = [own[each] for own, (_, slices) in zip(found.spans, lines, strict=True) for each in slices]
        if low:
            spans = [tuple(TokenSpan(s.token, low + s.start, low + s.end, s.score) for s in own) for own in spans]
        return _Trial(found.score, words, choices, spans)

    def _recognized(self, low: int, high: int) -> list[tuple[str, tuple[int, int]]]:
        """The words of the greedy path."""
        words = greedy_words(self.vocabulary, self.greedy[low:high])[0] if high > low else []
        return [(text, (low + start, low + end)) for text, (start, end) in words]

    def _window(self, words: list[WordPath], first: int, last: int) -> tuple[int, int]:
        """The frames between a run's neighbours. From a neighbour in its own line, it reaches only so far."""
        before, after = words[first - 1] if first else None, words[last] if last < len(words) else None
        low, high = before.spans[-1].end if before else 0, after.spans[0].start if after else len(self.scores)
        follows, leads = (
            other is not None and other.line == own.line
            for other, own in ((before, words[first]), (after, words[last - 1]))
        )
        letters = sum(max(path.letters, *(len(s.labels) for s in path.spellings)) for path in words[first:last])
        reach = round((2 + SECONDS_PER_LETTER * letters) / self.frame_seconds)
        spans = [span for path in words[first:last] for span in path.spans]
        if leads and not follows:
            low = max(low, (spans[0].start if spans else high) - reach)
        if follows and not leads:
            high = min(high, (spans[-1].end if spans else low) + reach)
        return low, high

    def _choose_spellings(self, run: list[WordPath], low: int, high: int) -> None:
        """Among the frames that the neighbours leave. The first spelling wins a tie."""

        def keep_best(words: list[WordPath], trials: list[list[Spelling]], window: tuple[int, int]) -> None:
            searched = (self._search(words, choices, window, as_one_line=True) for choices in trials)
            if (best := max(searched, key=lambda trial: trial.score)).score > -math.inf:
                best.keep()

        if all(len(path.spellings) == 1 for path in run) or not self._recognized(low, high):
            return
        if len(run) > 1:
            likeliest = [next((s for s in p.spellings if s not in (ABSENT, WILDCARD)), p.chosen) for p in run]
            keep_best(run, [[path.chosen for path in run], likeliest], (low, high))
        starts = [path.spans[0].start if path.spans else high for path in run] + [high] * (CONTEXT_WORDS + 1)
        limits = np.minimum.accumulate(starts[::-1])[::-1].tolist()
        for i, path in enumerate(run):
            if i > CONTEXT_WORDS and (passed := run[i - CONTEXT_WORDS - 1].spans):
                low = passed[-1].end
            near = run[max(i - CONTEXT_WORDS, 0) : i + CONTEXT_WORDS + 1]
            trials = [[spelling if other is path else other.chosen for other in near] for spelling in path.spellings]
            if len(trials) > 1:
                keep_best(near, trials, (low, limits[i + CONTEXT_WORDS + 1]))

    @staticmethod
    def _is_skipped(line: list[WordPath]) -> bool:
        return any(path.chosen.labels and not path.spans for path in line)

    def _restore_lines(self, words: list[WordPath]) -> None:
        lines = [line for line in self.lines if any(path.chosen.labels for path in line)]
        offsets = list(itertools.accumulate(map(len, self.lines), initial=0))
        for first, last in _runs(list(map(self._is_skipped, lines))):
            if last - first <= MAX_RESTORED_LINES:
                doubts = [(line, [[path.chosen for path in line]]) for line in lines[first:last]]
                self._restore(words, offsets[lines[first][0].line], offsets[lines[last - 1][0].line + 1], doubts)

    def _restore(self, words: list[WordPath], first: int, last: int, doubts: list[_Doubt]) -> None:
        """Give frames to those of the doubtful words, from `first` to `last`, that the model only misrecognised.

        That takes speech which nothing else explains, no more of it than they could be, and a score not much worse.
        """

        def neighbours(indices: range) -> list[WordPath]:
            return list(itertools.islice((words[i] for i in indices if words[i].spans), CONTEXT_WORDS + 1))

        before, after = neighbours(range(first - 1, -1, -1))[::-1], neighbours(range(last, len(words)))
        low, high = before[-1].spans[-1].end if before else 0, after[0].spans[0].start if after else len(self.scores)
        doubtful = [path for own, _ in doubts for path in own]
        if sum(len(text) for text, _ in self._recognized(low, high)) > 2 * sum(path.letters for path in doubtful) + 4:
            return
        # The outermost neighbour on each side anchors the search. At the text's ends there is none.
        left, right = (side[i].spans if len(side) > CONTEXT_WORDS else () for side, i in ((before, 0), (after, -1)))
        window = left[0].start if left else 0, right[-1].end if right else len(self.scores)
        near, at = [*before, *doubtful, *after], len(before)
        choices = [path.chosen if path.spans else ABSENT for path in near]
        for own, ways in doubts:
            if ways and not any(path.spans for path in own):
                choices = self._with_misrecognized(near, choices, slice(at, at + len(own)), ways, window)
            at += len(own)
        if not any(choice.labels for choice in choices[len(before) : at]):
            return
        spans = list(self._search(near, choices, window).spans)
        placed = list(filter(None, spans))
        if left and placed and left[-1].end <= placed[1][0].start:
            spans[0] = left
        if right and placed and placed[-2][-1].end <= right[0].start:
            spans[-1] = right
        for path, choice, own_spans in zip(near, choices, spans, strict=False):
            if choice.labels:
                path.chosen, path.spans = choice, own_spans

    def _with_misrecognized(
        self, words: list[WordPath], choices: list[Spelling], own: slice, ways: _Ways, window: tuple[int, int]
    ) -> list[Spelling]:
        """The choices with the best of the ways to say `words[own]`, if it is good enough."""
        trials = [choices, *([*choices[: own.start], *way, *choices[own.stop :]] for way in ways)]
        without, *others = (self._search(words, each, window, gap_scale=MISRECOGNITION_GAP_SCALE) for each in trials)
        best = max(others, key=lambda trial: trial.score)
        if best.score + MISRECOGNITION_BONUS * self.gap_penalty <= without.score:
            return choices
        low = max((spans[0].start for spans in best.spans[: own.start] if spans), default=window[0])
        high = min((spans[-1].end for spans in best.spans[own.stop :] if spans), default=window[1])
        explained = {(t, span.token) for spans in without.spans for span in spans for t in range(span.start, span.end)}
        greedy = set(enumerate(self.greedy[low:high].tolist(), low))
        has_speech = any(self.vocabulary.piece_bytes[token] for _, token in greedy - explained)
        return list(best.choices) if has_speech else choices

    def _spread_wildcards(self, placed: list[WordPath], first: int, last: int) -> None:
        """Share out the recognised words among one line's run of wildcards, by their lengths."""
        run, words = placed[first:last], [span for _, span in self._recognized(*self._window(placed, first, last))]
        pause = PAUSE_SECONDS / self.frame_seconds
        breaks = [i for i in range(1, len(words)) if words[i][0] - words[i - 1][1] >= pause]
        if last == len(placed) or placed[last].line != run[0].line:
            words = words[: next((i for i in breaks if words[i][0] >= run[-1].spans[-1].end), None)]
        if first == 0 or placed[first - 1].line != run[0].line:
            earlier = (i for i in breaks if i < len(words) and words[i - 1][1] <= run[0].spans[0].start)
            words = words[max(earlier, default=0) :]
        if 0 < len(words) < len(run):
            words = [(frame, frame + 1) for frame in range(words[0][0], words[-1][1])]
        if len(words) < len(run):
            return
        shares = np.cumsum([0, *(path.letters for path in run)])
        cuts = np.arange(len(shares)) + (shares / shares[-1] * (len(words) - len(run))).round().astype(int)
        for path, (begin, end) in zip(run, itertools.pairwise(cuts), strict=True):
            path.spans = [TokenSpan(self.wildcard, words[begin][0], words[end - 1][1], 0.0)]
