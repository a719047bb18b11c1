"""What the labels on a graph's arcs mean."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from pathsum._core import checks
from pathsum.kernels.wfst.layout import BEGINS_WORD, ENDS_WORD, SILENT, SPELLS
from pathsum.wfst.arcs import Array


def as_indices(name: str, values: Any, most: int = 2**31) -> Array:
    """A list of whole numbers from 0 to `most` − 1, as int32."""
    try:
        array = values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)
    except (TypeError, ValueError):
        array = np.array(None)
    if array.ndim != 1 or array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be a list of whole numbers")
    for i in np.flatnonzero(~((array >= 0) & (array < most) & (array == np.round(array)))):
        raise ValueError(f"{name}[{i}] is {array[i]}, but must be a whole number from 0 to {most - 1}")
    return array.astype(np.int32)


def _column(name: str, value: int | None) -> int | None:
    if value is not None and not 0 <= (value := checks.as_int(name, value)) < 2**30:
        raise ValueError(f"{name} is {value}, but must be a column of the scores, counted from 0")
    return value


class Alphabet(NamedTuple):
    """Tables indexed by the label on an arc. A built graph has a label for each role that a token plays."""

    columns: Array
    roles: Array
    labels: Array
    """The label that users see."""
    blank: int | None
    tokens: tuple[str, ...] | None = None
    """A built graph's tokens, by column."""
    pieces: tuple[str, ...] | None = None
    """What each of them adds to the text of an unknown word."""

    @property
    def has_word_edges(self) -> bool:
        return bool((self.roles & (BEGINS_WORD | ENDS_WORD)).any())

    def columns_of(self, labels: Iterable[int]) -> Array:
        """From the labels that users see."""
        table = np.zeros(self.labels.max() + 1, np.int64)
        table[self.labels] = self.columns
        columns: Array = table[list(labels)]
        return columns

    def spells(self, labels: Array) -> bool:
        return bool((self.roles & SPELLS != 0)[labels].any())

    @staticmethod
    def of(
        most_label: int, columns: Any, blank: int | None, separator: int | None, word_starts: Iterable[int]
    ) -> "Alphabet":
        """For a graph from elsewhere, by its user's options."""
        labels = np.arange(most_label + 1, dtype=np.int32)
        if columns is None:
            table = labels - 1
        else:
            given = columns.tolist() if hasattr(columns, "tolist") else list(columns)
            if len(given) <= most_label:
                raise ValueError(f"columns has {len(given)} entries, but the graph has the label {most_label}")
            table = as_indices("columns", [0, *given[1 : most_label + 1]], 2**30)
        table[0] = -1
        blank, separator = _column("blank", blank), _column("separator", separator)
        if blank is not None and blank == separator:
            raise ValueError(f"blank and separator are both {blank}")
        roles = BEGINS_WORD * np.isin(table, as_indices("word_starts", list(word_starts))).astype(np.int32)
        roles[table == blank], roles[table == separator], roles[0] = SILENT, SILENT | ENDS_WORD, SILENT
        return Alphabet(table, roles, labels, blank)
