"""A stream's bonuses for words."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pathsum._core import checks
from pathsum.kernels.wfst.layout import OLABEL
from pathsum.wfst.fst import Array
from pathsum.wfst.graph import Graph

Bonuses = Mapping[str, float] | Mapping[int, float] | Mapping[str | int, float]
MAX_BONUS = 1000.0


def _ids(graph: Graph, word: Any) -> list[int]:
    if isinstance(word, str):
        found = graph.word_index.find(word)
    else:
        key = checks.as_int("a word in boost", word)
        found = [key] if 0 < key < 2**31 and (graph.words is None or key in graph.words) else []
    if not found:
        raise ValueError(
            f"boost has the word {word!r}, which the graph lacks: add it with `pathsum graph build --add-word`"
        )
    return found


@dataclasses.dataclass(frozen=True)
class Boost:
    bonuses: dict[int, float]
    table: Tensor

    @staticmethod
    def of(graph: Graph, given: Bonuses | None, penalty: float) -> "Boost | None":
        if given is not None and not isinstance(given, Mapping):
            raise TypeError(f"boost must map words to bonuses, not be {type(given).__name__}")
        if not given:
            return None
        bonuses: dict[int, float] = {}
        for word, value in given.items():
            if abs(bonus := checks.as_float(f"boost[{word!r}]", value, -math.inf)) > MAX_BONUS:
                raise ValueError(f"boost[{word!r}] is {value}, but must be from {-MAX_BONUS:g} to {MAX_BONUS:g}")
            bonuses |= dict.fromkeys(_ids(graph, word), bonus)
        words = sorted(bonuses)
        table = np.stack(
            [np.array(words, np.int32), np.array([bonuses[w] for w in words], np.float32).view(np.int32)], 1
        )
        boost = Boost(bonuses, torch.from_numpy(table).to(graph.device))
        check_cycles(graph, "boost", penalty, boost)
        return boost

    @staticmethod
    def record_fields(boosts: Sequence["Boost | None"]) -> dict[str, list[Any]]:
        """What to add to the streams' records.

        A word's label may come long after its first token, or long before its last. A beam that is wider by the largest
        bonus keeps the word until it has its bonus, and its rivals until it has paid for its tokens.
        """
        return {
            "boosts": [boost.table.data_ptr() if boost else 0 for boost in boosts],
            "num_boosts": [len(boost.table) if boost else 0 for boost in boosts],
            "beam": [max(0.0, *boost.bonuses.values()) if boost else 0.0 for boost in boosts],
        }

    def of_words(self, words: Array) -> Array:
        """The bonus of each of some output labels."""
        distinct, places = np.unique(words, return_inverse=True)
        bonuses: Array = np.array([self.bonuses.get(word, 0.0) for word in distinct.tolist()])[places]
        return bonuses


def check_cycles(graph: Graph, name: str, penalty: float, boost: Boost | None = None) -> None:
    """Refuse what makes words so cheap that a cycle of epsilons with words on it has a negative weight."""
    cyclic, arcs = graph.fst.cyclic, graph.fst.arcs
    if cyclic is not None and (penalty < 0 or boost):
        words = arcs[cyclic.indices, OLABEL]
        extra = np.float32(penalty) * (words != 0) - (boost.of_words(words).astype(np.float32) if boost else 0)
        if (state := cyclic.negative_at(arcs, extra)) is not None:
            raise ValueError(f"{name} makes an epsilon cycle negative, at state {state}")
