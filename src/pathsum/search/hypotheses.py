"""What the CTC and transducer searches return."""

import dataclasses
import functools
from typing import NamedTuple

from pathsum.text.vocabulary import Vocabulary


class Word(NamedTuple):
    """A word of a hypothesis. It lasts from frame `start` to just before `end`."""

    text: str
    start: int
    end: int
    confidence: float
    """The mean of its tokens'."""


@dataclasses.dataclass(frozen=True)
class TimedHypothesis:
    """A sequence of tokens without blanks. The first four fields have an entry for each token."""

    tokens: list[int]
    frames: list[int]
    """Where each is emitted."""
    durations: list[int]
    """In frames: a CTC token's run, or what a transducer advances with the token."""
    confidences: list[float]
    """The model's probability of each, at its frame."""
    score: float
    """The log-probability, with the language model's share and any bonuses."""
    vocabulary: Vocabulary | None = dataclasses.field(default=None, repr=False, compare=False)

    @functools.cached_property
    def words(self) -> list[Word]:
        if (vocabulary := self.vocabulary) is None:
            raise ValueError("a hypothesis has words and text only if its decoder was given `tokens`")
        return [
            Word(
                vocabulary.decode(self.tokens[i] for i in word),
                self.frames[word[0]],
                self.frames[word[-1]] + max(self.durations[word[-1]], 1),
                sum(self.confidences[i] for i in word) / len(word),
            )
            for word in vocabulary.split_words(self.tokens)
        ]

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)
