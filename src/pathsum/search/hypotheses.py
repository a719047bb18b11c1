"""What the CTC and transducer searches return."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pathsum.text.vocabulary import Vocabulary

_PER_TOKEN = ("tokens", "frames", "durations", "confidences")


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

    @staticmethod
    def deferred(
        rows: Callable[[int], NDArray[np.int32]], number: int, score: float, vocabulary: Vocabulary | None
    ) -> "TimedHypothesis":
        """One whose lists are made when they are first read: making them all would take longer than a search.

        `rows(number)` has a row for each token, with the four fields. The confidence is a float32's bits. A search's
        hypotheses share `rows`, because the garbage collector's time grows with their objects.
        """
        hypothesis = object.__new__(TimedHypothesis)
        fields = hypothesis.__dict__
        fields["_rows"], fields["_number"], fields["score"], fields["vocabulary"] = rows, number, score, vocabulary
        return hypothesis

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name not in _PER_TOKEN or "_rows" not in vars(self):
                raise AttributeError(f"'TimedHypothesis' object has no attribute {name!r}")
            column = self._rows(self._number)[:, _PER_TOKEN.index(name)]
            return vars(self).setdefault(name, (column.view(np.float32) if name == "confidences" else column).tolist())

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def _required_vocabulary(self) -> Vocabulary:
        if self.vocabulary is None:
            raise ValueError("a hypothesis has words and text only if its decoder was given `tokens`")
        return self.vocabulary

    @functools.cached_property
    def words(self) -> list[Word]:
        vocabulary = self._required_vocabulary()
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
        return self._required_vocabulary().text(self.tokens)
