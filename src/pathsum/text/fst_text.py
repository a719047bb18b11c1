"""OpenFst's text: lines of `source destination input output [weight]`, and of `state [weight]` for final states.

An acceptor has one label on a line. k2 writes the same lines, with scores for costs and −1 among its labels.
"""

import collections
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from pathsum import kernels
from pathsum._core.errors import quote
from pathsum._core.indexing import Array
from pathsum._core.reading import split_fields, text_blocks

MAX_STATES = 10**9


class Dialect(NamedTuple):
    labels: int = 2
    """On each arc."""
    k2: bool = False


class TextFst(NamedTuple):
    """The arcs in the order of their lines. Weights are costs, in every dialect."""

    sources: Array
    destinations: Array
    inputs: Array
    outputs: Array
    costs: Array
    lines: Array
    finals: Array
    start: int
    """The first line's state."""


TRANSDUCER = Dialect()


def _numbers(convert: Callable[[bytes], Any], fields: Array, lines: Array, is_good: Any, what: str) -> Array:
    """Convert a column at once. Only after a failure is it gone through, for the line to name."""
    try:
        values = np.fromiter(map(convert, fields), np.float64, len(fields))
        if is_good(values).all():
            return values
    except (ValueError, OverflowError):
        pass
    for field, line in zip(fields, lines, strict=True):
        try:
            if is_good(float(convert(field))):
                continue
        except (ValueError, OverflowError):
            pass
        raise ValueError(f"line {line}: {quote(field)} is not {what}")
    raise AssertionError("a column failed, and none of its fields did")


def _states(fields: Array, lines: Array) -> Array:
    what = f"a state: an integer from 0 to {MAX_STATES - 1:,}"
    return _numbers(int, fields, lines, lambda x: (x >= 0) & (x < MAX_STATES), what).astype(np.int32)


class _Labels:
    """One column of labels. Whether they are numbers or names shows only once all have been seen."""

    def __init__(self, option: str, table: Mapping[int, str] | None) -> None:
        self.option, self.table = option, table
        self.seen: dict[bytes, int] = collections.defaultdict(itertools.count().__next__)
        self.places: list[Array] = []

    def add(self, fields: Array) -> None:
        self.places.append(np.fromiter(map(self.seen.__getitem__, fields), np.int32, len(fields)))

    def add_numbers(self, numbers: Array) -> None:
        distinct = np.unique(numbers)
        places = np.array([self.seen[b"%d" % number] for number in distinct.tolist()], np.int32)
        self.places.append(places[np.searchsorted(distinct, numbers)])

    def resolve(self, lines: Array, dialect: Dialect) -> Array:
        places = np.concatenate(self.places)
        known = {name: int(name) for name in self.seen if name.isdigit() and len(name) <= 10 and int(name) < 2**31}
        if dialect.k2:
            known[b"-1"] = -1
        if self.table is not None:
            # As in OpenFst, a name that is listed twice has its first id.
            named = {name.encode(errors="replace"): label for label, name in reversed(list(self.table.items()))}
            matches = self.seen.keys() & named
            if len(known) < len(self.seen):
                # A file of numbers with one slip in it should be told of that slip.
                known = named if len(matches) >= len(known) else known
            elif len(matches) == len(known) and any(named[name] != label for name, label in known.items()):
                if all(label in self.table for label in known.values()):
                    raise ValueError(f"its labels could be either names or ids of {self.option}: use fstcompile on it")
                known = named
        for place, name in enumerate(self.seen):
            if name not in known:
                lack = f"no table of {self.option} was given" if self.table is None else f"is not in {self.option}"
                raise ValueError(f"line {lines[np.argmax(places == place)]}: {quote(name)} is no label, and {lack}")
        labels: Array = np.array([known[name] for name in self.seen], np.int32)[places]
        return labels


def _field_counts(block: bytes) -> Array:
    data = np.frombuffer(b" " + block + b"\n", np.uint8)
    is_space = (data == 32) | (data == 9) | (data == 10)
    starts = np.flatnonzero(is_space[:-1] & ~is_space[1:])
    return np.diff(np.searchsorted(starts, np.flatnonzero(data == 10)), prepend=0)


def _parse_numeric(first: int, block: bytes, inputs: _Labels, outputs: _Labels) -> tuple[Array, ...] | None:
    """Sources, destinations, weights, which lines are arcs, and their numbers; or None, unless all is plain numbers."""
    counts = np.zeros(block.count(b"\n") + 2, np.int64)
    values = np.zeros((len(counts), 5))
    if not kernels.on_host("wfst.cpu_fst").read_numbers(np.frombuffer(block + b"\n\n", np.uint8), counts, values):
        return None
    lines = np.flatnonzero(counts)
    values, is_arc = values.take(lines, 0), counts[lines] >= 4
    arcs = values.compress(is_arc, 0)[:, 1:4].astype(np.int32)
    inputs.add_numbers(arcs[:, 1])
    outputs.add_numbers(arcs[:, 2])
    weights = np.where(is_arc, values[:, 4], values[:, 1])
    return values[:, 0].astype(np.int32), arcs[:, 0].copy(), weights, is_arc, first + lines


def _parse_general(
    first: int, block: bytes, inputs: _Labels, outputs: _Labels, dialect: Dialect = TRANSDUCER
) -> tuple[Array, ...]:
    """The same, several times slower, for names, for rarer forms of numbers, and to say what is wrong."""
    counts = _field_counts(block)
    lines, counts = first + np.flatnonzero(counts), counts[counts > 0]
    least, sign = 2 + dialect.labels, -1 if dialect.k2 else 1
    for i in np.flatnonzero((counts > 2) & ((counts < least) | (counts > least + 1))):
        form = f"{'k2' if dialect.k2 else 'OpenFst'}'s text{' of an acceptor' * (dialect.labels == 1)}"
        raise ValueError(
            f"line {lines[i]}: has {counts[i]} fields, but in {form} an arc has {least} or {least + 1}, and a final "
            "state 1 or 2"
        )
    fields, at = np.array(split_fields(block.replace(b"\n", b" ")), object), np.cumsum(counts) - counts
    is_arc, has_weight, weights = counts >= least, (counts == 2) | (counts > least), np.zeros(len(counts))
    sources, destinations = _states(fields[at], lines), _states(fields[at[is_arc] + 1], lines[is_arc])
    last = fields[(at + counts - 1)[has_weight]]
    weights[has_weight] = sign * _numbers(float, last, lines[has_weight], lambda x: sign * x > -3e38, "a weight")
    inputs.add(fields[at[is_arc] + 2])
    outputs.add(fields[at[is_arc] + least - 1])
    return sources, destinations, np.where(weights > 3e38, np.inf, weights), is_arc, lines


def read(
    file: Any, tokens: Mapping[int, str] | None, words: Mapping[int, str] | None, encoding: str | None,
    dialect: Dialect = TRANSDUCER,
) -> TextFst:  # fmt: skip
    """An acceptor's outputs are its inputs."""
    inputs, outputs = _Labels("tokens", tokens), _Labels("words", words if dialect.labels == 2 else tokens)
    pieces = [
        (dialect == TRANSDUCER and _parse_numeric(*block, inputs, outputs))
        or _parse_general(*block, inputs, outputs, dialect)
        for block in text_blocks(file, encoding)
    ]
    if not any(len(piece[0]) for piece in pieces):
        raise ValueError("is empty")
    sources, destinations, weights, is_arc, lines = map(np.concatenate, zip(*pieces, strict=True))
    if max(sources.max(), destinations.max(initial=0)) > 2 * len(sources) + 1000:
        # Numbers far apart would cost memory for each one between them.
        dense = np.unique(np.concatenate([sources, destinations]), return_inverse=True)[1]
        sources, destinations = dense[: len(sources)], dense[len(sources) :]
    finals = np.full(max(sources.max(), destinations.max(initial=0)) + 1, np.inf)
    finals[sources[~is_arc]], lines = weights[~is_arc], lines[is_arc]
    labels = inputs.resolve(lines, dialect), outputs.resolve(lines, dialect)
    return TextFst(sources[is_arc], destinations, *labels, weights[is_arc], lines, finals, int(sources[0]))
