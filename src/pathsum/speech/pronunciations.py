"""Letting the audio choose among the pronunciations of words that have their frames.

The text is cut into short stretches, each a graph of its words' alternatives. A batch of them is one best-path search.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pathsum import fsa
from pathsum.align.spans import TokenSpan
from pathsum.speech.decoding import Emissions
from pathsum.speech.text.lexicon import LexiconTokenizer, Pronunciation
from pathsum.speech.word_alignment import WILDCARD, WordPath

REACH_SECONDS = 0.5
"""How far a stretch may grow at each end. It ends where its words are twice that far apart."""
STRETCH_WORDS = 16
"""After so many it ends between two words without alternatives, and after twice as many anywhere."""
BATCH_FRAMES = 1 << 16


class _Word(NamedTuple):
    path: WordPath
    parts: list[list[Pronunciation]]
    """Each with its alternatives. A wildcard has none."""

    @property
    def has_choice(self) -> bool:
        return any(len(ways) > 1 for ways in self.parts)

    def separated(self, separator: int | None) -> list[list[Pronunciation]]:
        between: list[list[Pronunciation]] = [] if separator is None else [[(separator,)]]
        return [ways for part in self.parts for ways in (*between, part)][len(between) :]


class _Stretch(NamedTuple):
    words: list[_Word]
    low: int
    high: int


def _stretches(words: list[_Word], frames: int, reach: int) -> Iterator[_Stretch]:
    """Those with a choice to make. No two share a frame."""
    first, low = 0, max(words[0].path.spans[0].start - reach, 0)
    for last, (word, following) in enumerate(itertools.pairwise([*words, None]), 1):
        assert word is not None
        end, start = word.path.spans[-1].end, following.path.spans[0].start if following else frames
        is_full = last - first >= STRETCH_WORDS * (1 + (word.has_choice or bool(following and following.has_choice)))
        if following and word.parts and following.parts and start - end <= 2 * reach and not is_full:
            continue
        border = (end + start) // 2 if following else frames
        if any(each.has_choice for each in words[first:last]):
            yield _Stretch(words[first:last], low, min(end + reach, border))
        first, low = last, max(start - reach, border)


def _search(batch: Sequence[_Stretch], emissions: Emissions, gap_penalty: float) -> None:
    """A blank scores like a gap between words, so it takes separators and unwritten speech too."""
    log_probs, blank, separator = emissions.log_probs, emissions.vocabulary.blank, emissions.vocabulary.separator
    parts = [[(word.path, ways) for word in words for ways in word.separated(separator)] for words, _, _ in batch]
    graphs = fsa.word_graphs([[ways for _, ways in own] for own in parts], blank)
    lows, lengths = torch.tensor([(low, high - low) for _, low, high in batch]).T
    rows = (lows[:, None] + torch.arange(int(lengths.max()))).clamp(max=len(log_probs) - 1)
    scores: Tensor = log_probs[rows.to(log_probs.device)]
    pauses = scores[..., [blank, blank if separator is None else separator]].amax(2)
    scores[..., blank] = torch.maximum(pauses, scores.amax(2) - gap_penalty)
    best = fsa.best_path(scores, lengths, graphs)
    probs = scores.gather(2, best.labels.clamp(min=0)[..., None])[..., 0].exp().cpu().double()
    sums = np.pad(probs.cumsum(1).numpy(), ((0, 0), (1, 0)))
    for b, (spans, score) in enumerate(zip(best.spans(blank), best.scores.tolist(), strict=True)):
        if not math.isfinite(score):
            continue
        owners, low, total = graphs[b].aux_labels, batch[b].low, sums[b].tolist()
        assert owners is not None
        for word in batch[b].words:
            word.path.spans = []
        for span, part in zip(spans, owners[[span.arc for span in spans]].tolist(), strict=True):
            mean, path = (total[span.end] - total[span.start]) / (span.end - span.start), parts[b][part][0]
            path.spans = [*path.spans, TokenSpan(span.label, low + span.start, low + span.end, mean)]


def choose(lines: list[list[WordPath]], tokenizer: LexiconTokenizer, emissions: Emissions, gap_penalty: float) -> None:
    """Give each word that has frames the spans of its best pronunciation. The first one wins a tie."""
    placed = (path for line in lines for path in line if path.spans)
    words = [_Word(p, [] if p.chosen is WILDCARD else tokenizer.pronunciations(p.chosen.text) or []) for p in placed]
    reach = round(REACH_SECONDS / emissions.frame_seconds)
    stretches = sorted(
        _stretches(words, len(emissions.log_probs), reach) if words else (), key=lambda s: s.low - s.high
    )
    first = 0
    while first < len(stretches):
        count = max(BATCH_FRAMES // (stretches[first].high - stretches[first].low), 1)
        _search(stretches[first : first + count], emissions, gap_penalty)
        first += count
