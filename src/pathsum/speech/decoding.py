"""From a search's tokens, or a graph's best path, to words with times."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pathsum.align.spans import merge_tokens
from pathsum.search.hypotheses import TimedHypothesis
from pathsum.speech import seams
from pathsum.speech.results import HeardWord
from pathsum.speech.text.tokenize import spoken_parts
from pathsum.speech.transcripts import Alternative, Transcript
from pathsum.text.vocabulary import Vocabulary
from pathsum.wfst import Graph, Hypothesis

WordSpans = list[tuple[str, tuple[int, int]]]
_SHARE_OF_A_FRAME = 0.25


def greedy_words(vocabulary: Vocabulary, path: Tensor) -> tuple[WordSpans, bool]:
    """The words of a token for each frame, and whether the last of them has ended."""
    spans = merge_tokens(path, path, vocabulary.blank)
    words = vocabulary.split_words(tokens := [span.token for span in spans])
    timed = [
        (vocabulary.decode(tokens[i] for i in word), (spans[word[0]].start, spans[word[-1]].end)) for word in words
    ]
    return timed, has_ended(vocabulary, tokens, words)


def has_ended(vocabulary: Vocabulary, tokens: Sequence[int], words: list[list[int]]) -> bool:
    """Whether no further token could lengthen the last of these words."""
    return not words or not vocabulary.word_breaks.isdisjoint(tokens[words[-1][-1] + 1 :])


class Clock(NamedTuple):
    frame_seconds: float
    start: float = 0.0

    def seconds(self, frame: float) -> float:
        return round(self.start + frame * self.frame_seconds, 6)


class Heard(NamedTuple):
    """A word of a hypothesis. Its frames leave out its punctuation, which a model may emit much later."""

    text: str
    start: int
    end: int
    score: float
    positions: list[int]
    """Those of all its tokens."""


@functools.cache
def is_spoken(piece: str) -> bool:
    """Part of a character counts as spoken."""
    return "\ufffd" in piece or piece == "'" or bool(spoken_parts(piece))


def heard_words(found: TimedHypothesis) -> Iterator[Heard]:
    if not (tokens := found.tokens):
        return
    vocabulary, frames, durations, confidences = found.vocabulary, found.frames, found.durations, found.confidences
    assert vocabulary is not None
    for word in vocabulary.split_words(tokens):
        spoken = [i for i in word if is_spoken(vocabulary.pieces[tokens[i]])] or word
        weights = [durations[i] or 1 for i in spoken]
        score = sum([confidences[i] * weight for i, weight in zip(spoken, weights, strict=True)]) / sum(weights)
        start, end = frames[spoken[0]], frames[spoken[-1]] + weights[-1]
        yield Heard(vocabulary.decode([tokens[i] for i in word]), start, end, score, word)


def transcript_of(
    heard: Sequence[Heard], windows: Sequence[Sequence[TimedHypothesis]], clock: Clock, nbest: int | None
) -> Transcript:
    """From the best words, and each window's hypotheses. A transducer may put several words in a frame, to share it."""
    words, free = [], math.inf
    for text, start, end, score, _ in reversed(heard):
        last = min(end, free)
        free = start if start < last else max(last - _SHARE_OF_A_FRAME, 0)
        words.append(HeardWord(text, clock.seconds(free), clock.seconds(last), round(score, 6)))
    choices = seams.best_choices(windows, nbest) if nbest else []
    others = (Alternative(" ".join(filter(None, (part.text for part in parts))), score) for score, parts in choices)
    return Transcript(tuple(reversed(words)), nbest=tuple(others))


@dataclasses.dataclass(frozen=True)
class Emissions:
    """T×V log-probabilities, what their columns stand for, and when their frames are."""

    log_probs: Tensor
    vocabulary: Vocabulary
    frame_seconds: float
    start: float = 0.0

    def seconds(self, frame: int) -> float:
        return round(self.start + frame * self.frame_seconds, 6)


def _timed(emissions: Emissions, words: WordSpans, path: Tensor) -> list[HeardWord]:
    probs, vocabulary = (
        emissions.log_probs.gather(1, path[:, None])[:, 0].double().exp().cpu().numpy(),
        emissions.vocabulary,
    )
    pauses = [vocabulary.blank, -1 if vocabulary.separator is None else vocabulary.separator]
    is_letter, timed = ~np.isin(path.cpu().numpy(), pauses), []
    for text, (start, end) in words:
        own = probs[start:end][is_letter[start:end]]
        score = round(float(own.mean()), 6) if len(own) else 0.0
        timed.append(HeardWord(text, emissions.seconds(start), emissions.seconds(end), score))
    return timed


def graph_transcript(emissions: Emissions, graph: Graph, found: Hypothesis, name: str) -> Transcript:
    if not math.isfinite(found.cost):
        raise ValueError(f"{name}: no path of the graph survived past {emissions.seconds(found.statistics.frames)} s")
    # Of two paths that differ by rounding, the lattice may prefer the other, and its confidences are for its own.
    best = found if found.lattice is None else found.lattice.nbest(1)[0]
    assert best.spans is not None, "the model gives a graph its blank"
    path = torch.from_numpy(graph.columns_of(best.labels)).to(emissions.log_probs.device)
    words = _timed(emissions, list(zip(best.spellings, best.spans, strict=True)), path)
    if found.lattice is not None:
        pairs = zip(words, found.lattice.confidences(), strict=True)
        words = [dataclasses.replace(word, confidence=round(confidence, 6)) for word, confidence in pairs]
    return Transcript(tuple(words), found.reached_final, found.lattice)
