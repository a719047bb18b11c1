"""What live streams have decoded so far."""

import array
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, overload

from pathsum._core import checks
from pathsum.kernels.wfst.layout import READY
from pathsum.wfst.fst import Array
from pathsum.wfst.labels import WordTable


@dataclasses.dataclass(frozen=True, kw_only=True)
class EndpointRule:
    """One way to tell that an utterance is over: all its conditions hold. Times are in seconds."""

    silence: float = 0.0
    """The least silence at the end of the best path."""
    final_cost: float = math.inf
    """The most that the best path into a final state may cost above the best path."""
    length: float = 0.0
    """The least length of the stream."""
    needs_speech: bool = True


KALDI_RULES = (
    EndpointRule(silence=5, needs_speech=False),
    EndpointRule(silence=0.5, final_cost=2),
    EndpointRule(silence=1, final_cost=8),
    EndpointRule(silence=2),
    EndpointRule(length=20, needs_speech=False),
)


@dataclasses.dataclass(slots=True, repr=False)
class Partial:
    """One stream's best path so far, whatever the final weights say."""

    _word_table: WordTable
    _symbols: "array.array[int]"
    """Word ids, with −1 − column for each token of an unknown word."""
    stable: int
    """How many of the words can no longer change."""
    failed: bool
    """No token survived, or a score was NaN. The stream reads no more frames, and `finish` says which."""

    @property
    def words(self) -> tuple[int, ...]:
        symbols = self._symbols
        return tuple(symbols if self._word_table.alphabet.pieces is None else [word for word in symbols if word > 0])

    @property
    def spellings(self) -> tuple[str, ...]:
        pieces, spelled = self._word_table.alphabet.pieces, list[str]()
        for symbol in self._symbols:
            if symbol > 0:
                spelled.append("")
            elif spelled and pieces:
                spelled[-1] += pieces[-1 - symbol]
        return tuple(text or self._word_table.name(word) for word, text in zip(self.words, spelled, strict=True))

    @property
    def text(self) -> str:
        return " ".join(self.spellings)

    def __reduce__(self) -> tuple[Any, ...]:
        return Partial, (self._word_table.only(self._symbols), self._symbols, self.stable, self.failed)

    def __repr__(self) -> str:
        return f"Partial({self.text!r}, stable={self.stable}, failed={self.failed})"


class Partials(Sequence[Partial]):
    """A `Partial` for each stream of a call. Later calls do not change it.

    Each is made when it is asked for, so that thousands of streams do not keep Python's garbage collector busy.
    """

    def __init__(
        self, word_table: WordTable, streams: Array, released: "list[array.array[int]]", tails: Array, summary: Array
    ) -> None:
        """`released` holds each stream's fixed symbols, which only grow. `update_partials` gives the rest."""
        self._word_table, self._streams, self._released, self._speech_end = word_table, streams, released, summary[2]
        (self._ends, self._stable), self._sizes = summary[:2].tolist(), streams["num_symbols"].tolist()
        self._begins, self._failed = [0, *self._ends[:-1]], (streams["status"] != READY).tolist()
        self._tails = array.array("i", tails[: summary[0].max(initial=0)].tobytes())

    def __len__(self) -> int:
        return len(self._released)

    @overload
    def __getitem__(self, index: int) -> Partial: ...
    @overload
    def __getitem__(self, index: slice) -> list[Partial]: ...
    def __getitem__(self, index: int | slice) -> Partial | list[Partial]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        if self._failed[index]:
            return Partial(self._word_table, self._tails[:0], 0, True)
        symbols = self._released[index][: self._sizes[index]] + self._tails[self._begins[index] : self._ends[index]]
        return Partial(self._word_table, symbols, self._stable[index], False)

    def __iter__(self) -> Iterator[Partial]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"Partials({self[:]})"

    def endpoints(self, frame_seconds: float, rules: Sequence[EndpointRule] = KALDI_RULES) -> list[bool]:
        """Whether each stream's utterance is over, by any of the rules. The blank and the separator are silence."""
        if self._word_table.alphabet.blank is None:
            raise ValueError("endpoints need a graph that knows its blank: give blank= when making it")
        if checks.as_float("frame_seconds", frame_seconds) == 0:
            raise ValueError("frame_seconds is 0, but must be the length of a frame")
        streams, speech_end = self._streams, self._speech_end
        # Half a frame keeps 25 × 0.02 from falling short of 0.5.
        length, silence = (
            (frames + 0.5) * frame_seconds for frames in (streams["frame"], streams["frame"] - speech_end)
        )
        is_over = streams["status"] != READY
        for rule in rules:
            is_near = streams["best_final_cost"] - streams["best_cost"] <= rule.final_cost
            is_over |= is_near & (silence >= rule.silence) & (length >= rule.length) & (speech_end >= rule.needs_speech)
        found: list[bool] = is_over.tolist()
        return found
