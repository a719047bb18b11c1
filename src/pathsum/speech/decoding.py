"""From emissions to a transcript: along the greedy path, or a graph's best one."""

import dataclasses
import math

import numpy as np
import torch
from torch import Tensor

from pathsum.align.spans import merge_tokens
from pathsum.speech.results import HeardWord, Transcript
from pathsum.text.vocabulary import Vocabulary
from pathsum.wfst import Graph, Hypothesis

WordSpans = list[tuple[str, tuple[int, int]]]


def greedy_words(vocabulary: Vocabulary, path: Tensor) -> tuple[WordSpans, bool]:
    """The words of a token for each frame, and whether the last of them has ended."""
    words, has_ended, starts = list[tuple[list[int], list[int]]](), True, set(vocabulary.word_starts)
    # Without separators or marks, nothing tells where words end, so each token stands alone.
    are_alone = vocabulary.separator is None and not starts
    for span in merge_tokens(path, path, vocabulary.blank):
        has_ended |= are_alone or span.token == vocabulary.separator or span.token in starts
        if vocabulary.piece_bytes[span.token]:
            if has_ended:
                words.append(([], [span.start, 0]))
            words[-1][0].append(span.token)
            words[-1][1][1], has_ended = span.end, False
    return [(vocabulary.decode(tokens), (start, end)) for tokens, (start, end) in words], has_ended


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
    probs, vocabulary = emissions.log_probs.gather(1, path[:, None])[:, 0].exp().cpu().numpy(), emissions.vocabulary
    pauses = [vocabulary.blank, -1 if vocabulary.separator is None else vocabulary.separator]
    is_letter, timed = ~np.isin(path.cpu().numpy(), pauses), []
    for text, (start, end) in words:
        own = probs[start:end][is_letter[start:end]]
        score = round(float(own.mean()), 6) if len(own) else 0.0
        timed.append(HeardWord(text, emissions.seconds(start), emissions.seconds(end), score))
    return timed


def greedy_transcript(emissions: Emissions) -> Transcript:
    path = emissions.log_probs.argmax(1)
    return Transcript(tuple(_timed(emissions, greedy_words(emissions.vocabulary, path)[0], path)))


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
