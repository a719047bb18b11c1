"""Estimating an interpolated modified Kneser-Ney model from text, with the results of KenLM's lmplz.

Chen and Goodman (1998) define it. With a the adjusted count of an n-gram, and D(a) its order's discount:

    P(w | h) = (a(hw) − D(a(hw))) / Σv a(hv) + B(h) P(w | h without its first word)

The back-off weight B(h) is the share that discounting and pruning took from h. Unigrams back off to equal chances.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pathsum import kernels
from pathsum._core import checks
from pathsum.kernels.ngram.layout import CONTEXT, COUNT, MAX_NGRAMS, MAX_ORDER, SUFFIX
from pathsum.text.arpa import BATCH, Listing, Ngrams

Array = NDArray[Any]

UNK, BOS, EOS = range(3)
FALLBACK_DISCOUNTS = (0.5, 1.0, 1.5)
"""For adjusted counts of 1, 2, and 3 or more, where an order has too few rare n-grams to estimate its own."""
_LINE_END = -1


class Estimate(NamedTuple):
    listing: Listing
    fallback_orders: list[int]

    def to_table(self) -> tuple[Array, bytes]:
        """The table and the words of the model."""
        spellings, (words, *counts), batches = self.listing
        builder = kernels.on_host("ngram.cpu_build").TableBuilder(1 + len(counts), words, sum(counts), sum(counts))
        for batch in batches:
            builder.add(*batch)
        return builder.finish(BOS, EOS, UNK), spellings

    @property
    def note(self) -> str:
        return (
            f"the text has too few rare n-grams of order {', '.join(map(str, self.fallback_orders))} to estimate "
            f"discounts, so they are {', '.join(f'{discount:g}' for discount in FALLBACK_DISCOUNTS)}"
        )


def thresholds_of(order: int, prune: int | Sequence[int]) -> list[int]:
    """For each order, the highest count that is pruned. The last one given serves the orders after it."""
    order = checks.int_in_range("order", order, 1, MAX_ORDER)
    given = [checks.int_in_range("prune", count, 0, 2**31 - 1) for count in np.ravel(prune).tolist()] or [0]
    if len(given) > order:
        raise ValueError(f"prune has {len(given)} counts, but the order is {order}")
    if given != sorted(given):
        raise ValueError(f"prune is {' '.join(map(str, given))}, but no count may be lower than the one before it")
    return given + given[-1:] * (order - len(given))


def _sentences(ids: Array) -> Array:
    """Each line as <s>, its words, </s> and a gap of −1. The text's own <s> and </s> are ignored."""
    ids = ids[(ids != BOS) & (ids != EOS)]
    ends = np.flatnonzero(ids == _LINE_END)
    places = np.stack([np.append(0, ends[:-1] + 1), ends], 1).ravel()
    return np.insert(ids, places, np.tile([BOS, EOS], len(ends)))


def _count(blocks: Iterable[bytes], order: int) -> tuple[bytes, list[Array]]:
    """The words, and each order's rows. A unigram's context and suffix are row 0 of an order below."""
    index, unigrams = kernels.on_host("ngram.cpu_words").WordIndex(), np.zeros(3, np.int64)
    counters = [kernels.on_host("ngram.cpu_count").NgramCounter() for _ in range(order - 1)]
    index.number(b"<unk> <s> </s>\n", add=True)
    for block in blocks:
        ids = _sentences(index.number(block if block.endswith(b"\n") else block + b"\n", add=True))
        found = np.bincount(ids + 1, minlength=1 + len(index))[1:]
        found[: len(unigrams)] += unigrams
        unigrams = found
        if unigrams.max() >= 2**31:
            raise ValueError("the text holds one word, or a line's end, over 2,147,483,647 times: give less")
        if len(index) + sum(counter.used for counter in counters) > MAX_NGRAMS:
            raise ValueError(f"the text has over {MAX_NGRAMS:,} n-grams: give less, or a lower order")
        for counter in counters:
            ids = counter.add(ids)
    if len(index) == 3:
        raise ValueError("the text has no words")
    rows = np.zeros((len(index), 3), np.int32)
    rows[:, COUNT], rows[BOS, COUNT] = unigrams, 0
    return index.spellings(), [rows, *(counter.finish() for counter in counters)]


def _batches(count: int) -> Iterator[slice]:
    return (slice(begin, begin + BATCH) for begin in range(0, count, BATCH))


def _adjusted_counts(rows: Array, longer: Array | None) -> Array:
    """How many different words come before each n-gram; but its plain count if none can."""
    if longer is None:
        return rows[:, COUNT]
    adjusted = np.zeros(len(rows), np.int32)
    np.add.at(adjusted, longer[:, SUFFIX], np.int32(1))
    np.copyto(adjusted, rows[:, COUNT], where=adjusted == 0)
    return adjusted


def _words_of(orders: list[Array], ids: Array) -> Array:
    """The words of some rows of the last of these orders."""
    columns = [ids]
    for rows in orders[:0:-1]:
        columns = [*(rows[column, CONTEXT] for column in columns), rows[columns[-1], SUFFIX]]
    return np.stack(columns, 1).astype(np.int32)


def _last_by_suffix(orders: list[Array]) -> Iterator[int]:
    """Below the highest order, the rows of the suffixes of the n-gram that sorts last, read from right to left."""
    last = len(orders[0]) - 1
    for order in range(1, len(orders)):
        yield last
        if not len(longer := np.flatnonzero(orders[order][:, SUFFIX] == last)):
            return
        last = longer[_words_of(orders[: order + 1], longer)[:, 0].argmax()]


def _discounts(rows: Array, adjusted: Array, last: int | None) -> list[float] | None:
    """For 1, 2, and 3 or more. lmplz tallies one n-gram, `last`, by its plain count, which shows in a small text."""
    tally = np.array([np.count_nonzero(adjusted == count) for count in range(5)])
    if last is not None:
        tally += (np.arange(5) == rows[last, COUNT]).astype(int) - (np.arange(5) == adjusted[last])
    if not tally[1:4].all():
        return None
    discounts = [k - (k + 1) * tally[1] / (tally[1] + 2 * tally[2]) * tally[k + 1] / tally[k] for k in (1, 2, 3)]
    return discounts if min(discounts) > 1e-6 else None


def _interpolate(
    rows: Array, adjusted: Array, is_kept: Array, discounts: Sequence[float], shorter: Array
) -> tuple[Array, Array]:
    """An order's probabilities, and the back-off weights of the order below, whose probabilities are `shorter`."""
    discount_of = np.array([0, *discounts])

    def retained(batch: slice) -> Array:
        return (adjusted[batch] - discount_of[np.minimum(adjusted[batch], 3)]) * is_kept[batch]  # type: ignore[no-any-return]

    totals, freed = np.zeros((2, len(shorter)))
    for batch in _batches(len(rows)):
        np.add.at(totals, rows[batch, CONTEXT], adjusted[batch].astype(float))
        np.add.at(freed, rows[batch, CONTEXT], adjusted[batch] - retained(batch))
    backoffs = np.divide(freed, totals, out=np.ones(len(shorter), np.float32), where=totals > 0)
    probs = np.empty(len(rows), np.float32)
    for batch in _batches(len(rows)):
        contexts = rows[batch, CONTEXT]
        probs[batch] = retained(batch) / totals[contexts] + backoffs[contexts] * shorter[rows[batch, SUFFIX]]
    return probs, backoffs


def _list(orders: list[Array], kept: list[Array], probs: list[Array], backoffs: list[Array]) -> Iterator[Ngrams]:
    new_ids = np.cumsum(kept[0], dtype=np.int32) - 1
    for order, rows in enumerate(orders):
        for batch in _batches(len(rows)):
            ids = batch.start + np.flatnonzero(kept[order][batch])
            weights = probs[order][ids], backoffs[order][ids] if order < len(backoffs) else np.ones(len(ids), "f4")
            yield Ngrams(new_ids[_words_of(orders[: order + 1], ids)], *map(np.log, weights))


def estimate(blocks: Iterable[bytes], thresholds: list[int]) -> Estimate:
    """From runs of whole lines in UTF-8, a sentence a line. The order is the number of `thresholds`."""
    spellings, orders = _count(blocks, len(thresholds))
    kept = [rows[:, COUNT] > threshold for rows, threshold in zip(orders, thresholds, strict=True)]
    kept[0][[UNK, BOS, EOS]] = True
    probs, backoffs, fallback_orders = [np.array([1 / (kept[0].sum() - 1)])], [], []
    for order, (rows, longer, last) in enumerate(itertools.zip_longest(orders, orders[1:], _last_by_suffix(orders))):
        adjusted = _adjusted_counts(rows, longer)
        discounts = _discounts(rows, adjusted, last)
        fallback_orders += [order + 1] * (discounts is None)
        found = _interpolate(rows, adjusted, kept[order], discounts or FALLBACK_DISCOUNTS, probs[-1])
        probs.append(found[0])
        backoffs.append(found[1])
    probs[1][BOS] = 1
    if not kept[0].all():
        spellings = b"".join(word + b"\n" for word in itertools.compress(spellings.split(b"\n"), kept[0]))
    counts = [int(np.count_nonzero(is_kept)) for is_kept in kept]
    return Estimate(Listing(spellings, counts, _list(orders, kept, probs[1:], backoffs[1:])), fallback_orders)
