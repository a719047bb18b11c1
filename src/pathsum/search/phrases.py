"""The forms of `boost`, and what a phrase is worth."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pathsum._core import checks

Phrases = Iterable[str] | Mapping[str, float]
Boost = Phrases | Iterable[Phrases | None]
"""Phrases for all utterances, or for each. A mapping gives each phrase its own bonus."""

MAX_BONUS = 1000.0
REWARDED_LETTERS = 10
"""A longer phrase earns no more, or it would replace phrases that differ from it by a whole word."""
SHORT_LIST = 100
"""In a longer list each phrase is less likely to be said, and its bonus falls with the tenth root of the length."""


class PhraseList(NamedTuple):
    phrases: tuple[str, ...]
    bonuses: tuple[float, ...] | None

    def bonuses_for(self, letters: NDArray[Any], weight: float) -> NDArray[np.float64]:
        """Those that were given, or else by each phrase's number of letters."""
        if self.bonuses is None:
            dilution: float = min(SHORT_LIST / max(len(letters), 1), 1.0) ** 0.1
            return weight * dilution * letters.clip(max=REWARDED_LETTERS).astype(np.float64)
        return np.array(self.bonuses, np.float64)


def _as_bonus(name: str, phrase: str, given: Any) -> float:
    if isinstance(given, float | int) and abs(given) <= MAX_BONUS:
        return given
    if abs(bonus := checks.as_float(f"{name}[{phrase!r}]", given, -np.inf)) > MAX_BONUS:
        raise ValueError(f"{name}[{phrase!r}] is {bonus}, but must be within ±{MAX_BONUS:g}")
    return bonus


def _as_list(name: str, given: Any) -> PhraseList:
    if isinstance(given, str | bytes) or not isinstance(given, Iterable | None):
        raise TypeError(f"{name} must be a list of phrases, not {given!r:.60}")
    phrases = () if given is None else tuple(given)
    try:
        "".join(phrases)  # Ten times quicker than looking at each.
    except TypeError:
        wrong = next(phrase for phrase in phrases if not isinstance(phrase, str))
        raise TypeError(f"{name} must hold strings, not {wrong!r:.60}") from None
    if not isinstance(given, Mapping):
        return PhraseList(phrases, None)
    return PhraseList(phrases, tuple([_as_bonus(name, phrase, bonus) for phrase, bonus in given.items()]))


def phrase_lists(boost: Boost | None, batch: int) -> tuple[tuple[PhraseList, ...], NDArray[np.int32]]:
    """The distinct lists, and which of them each utterance has. There are none if all are empty."""
    given: Any = boost if isinstance(boost, str | bytes | Mapping) or not isinstance(boost, Iterable) else tuple(boost)
    if not isinstance(given, tuple) or not given or isinstance(given[0], str):
        lists, chosen = [_as_list("boost", given)], [0] * batch
    elif len(given) != batch:
        raise ValueError(f"boost has {len(given)} lists, but the batch has {batch} utterances")
    else:
        numbers, by_identity = dict[PhraseList, int](), dict[int, int]()
        for b, each in enumerate(given):
            if id(each) not in by_identity:
                by_identity[id(each)] = numbers.setdefault(_as_list(f"boost[{b}]", each), len(numbers))
        lists, chosen = list(numbers), [by_identity[id(each)] for each in given]
    return tuple(lists) if any(each.phrases for each in lists) else (), np.array(chosen, np.int32)
