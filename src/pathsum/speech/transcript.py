"""What was said in a recording, and reading it from a model's scores."""

import dataclasses
import math

import numpy as np
import torch
from torch import Tensor

from pathsum.align.spans import merge_tokens
from pathsum.speech.alignment import Word
from pathsum.speech.model import AcousticModel
from pathsum.text.vocabulary import Vocabulary
from pathsum.wfst import Graph, Hypothesis, Lattice
from pathsum.wfst.paths import Sentence

Spans = list[tuple[str, tuple[int, int]]]


@dataclasses.dataclass(frozen=True)
class HeardWord(Word):
    """A word with its posterior probability in the lattice, if there is one."""

    confidence: float | None = None


@dataclasses.dataclass(frozen=True)
class Transcript:
    """What was said. `reached_final` is false if the graph's search ended inside a word or a sentence."""

    words: tuple[HeardWord, ...]
    reached_final: bool = True
    lattice: Lattice | None = dataclasses.field(default=None, compare=False, repr=False)

    @property
    def text(self) -> str:
        return " ".join(word.word for word in self.words)


def greedy_words(tokens: Vocabulary, scores: Tensor) -> tuple[Spans, bool]:
    """The words of each frame's likeliest token, and whether the last of them is over."""
    return words_of(tokens, scores.argmax(1))


def words_of(tokens: Vocabulary, columns: Tensor) -> tuple[Spans, bool]:
    words, is_apart, starts = Spans(), True, set(tokens.word_starts)
    # Without separators or marks, nothing tells where words end, so each token stands alone.
    are_alone = tokens.separator is None and not starts
    for span in merge_tokens(columns, columns, tokens.blank):
        is_apart |= are_alone or span.token == tokens.separator or span.token in starts
        if piece := tokens.pieces[span.token]:
            text, (start, _) = ("", (span.start, 0)) if is_apart else words.pop()
            words.append((text + piece, (start, span.end)))
            is_apart = False
    return words, is_apart


def _timed(model: AcousticModel, words: Spans, columns: Tensor, scores: Tensor, first: int) -> list[HeardWord]:
    tokens = model.speller.tokens
    chances = scores.gather(1, columns[:, None])[:, 0].exp().cpu().numpy()
    is_heard = ~np.isin(columns.cpu().numpy(), [tokens.blank, -1 if tokens.separator is None else tokens.separator])
    timed = []
    for text, (start, end) in words:
        heard = chances[start:end][is_heard[start:end]]
        score = round(float(heard.mean()), 6) if len(heard) else 0.0
        timed.append(HeardWord(text, model.seconds(first + start), model.seconds(first + end), score))
    return timed


def greedy(model: AcousticModel, scores: Tensor, first: int = 0) -> Transcript:
    """`first` is the recording's frame at which the scores begin."""
    return Transcript(
        tuple(_timed(model, greedy_words(model.speller.tokens, scores)[0], scores.argmax(1), scores, first))
    )


def searched(
    model: AcousticModel, graph: Graph, found: Hypothesis, scores: Tensor, name: str, first: int = 0
) -> Transcript:
    if not math.isfinite(found.cost):
        raise ValueError(
            f"{name}: no path of the graph survived past {model.seconds(first + found.statistics.frames)} s"
        )
    # Of two paths that differ by rounding, the lattice may prefer the other, and its confidences are for its own.
    best: Sentence = found if found.lattice is None else found.lattice.nbest(1)[0]
    columns = torch.from_numpy(graph._alphabet.columns_of(best.labels)).to(scores.device)
    words = _timed(model, list(zip(best.spellings, best.spans, strict=True)), columns, scores, first)
    if found.lattice is not None:
        pairs = zip(words, found.lattice.confidences(), strict=True)
        words = [dataclasses.replace(word, confidence=round(confidence, 6)) for word, confidence in pairs]
    return Transcript(tuple(words), found.reached_final, found.lattice)
