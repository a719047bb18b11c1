"""A batch's graphs from its transcripts."""

import bisect
import contextlib
import itertools
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pathsum._core import checks
from pathsum._core.checks import IntsLike
from pathsum._core.indexing import Array, ranges, starts
from pathsum.fsa.acceptor import from_host
from pathsum.fsa.arcs import EPSILON, MAX_LABELS, MAX_STATES, Arcs, remove_epsilons
from pathsum.fsa.batch import ChainBatch, FsaBatch
from pathsum.fsa.topology import as_column, expand, is_compact
from pathsum.kernels.fsa.layout import Chain

Spelling = Sequence[int]
Word = Spelling | Sequence[Spelling] | Mapping[tuple[int, ...], float]


def _as_weight(name: str, value: float) -> float:
    return -math.inf if value == -math.inf else checks.as_float(name, value, -math.inf)


def _rule(blank: int, topology: str, wildcard: int | None, missing_weight: float, wrong_weight: float) -> Chain:
    blank, column = as_column("blank", blank), -1 if wildcard is None else as_column("wildcard", wildcard)
    if column == blank:
        raise ValueError(f"blank and wildcard are both {blank}")
    weights = _as_weight("missing_weight", missing_weight), _as_weight("wrong_weight", wrong_weight)
    return Chain(blank, column, int(is_compact(topology)), *weights)


def chain_batch(targets: IntsLike, target_lengths: IntsLike | None, chain: Chain) -> ChainBatch:
    if isinstance(targets, (list, tuple)) and all(isinstance(row, Sequence) for row in targets):
        rows: Sequence[Any] = targets
        target_lengths, width = (
            list(map(len, rows)) if target_lengths is None else target_lengths,
            max(map(len, [[], *rows])),
        )
        padded = checks.as_tensor("targets", [[*row, *[-1] * (width - len(row))] for row in rows])
        targets = padded.reshape(len(rows), width)
    targets = checks.as_tensor("targets", targets)
    if targets.dim() != 2:
        raise ValueError(f"targets must be B×S, or a list of lists, but has shape {tuple(targets.shape)}")
    batch, width = targets.shape
    if chain.num_states(width) > MAX_STATES:
        raise ValueError(f"targets has {width:,} columns, but a graph may have {MAX_STATES:,} states")
    if target_lengths is None:
        target_lengths = torch.full((batch,), width, device=targets.device)
    return ChainBatch(targets, checks.as_lengths("target_lengths", target_lengths, batch), chain)


def ctc_graphs(
    targets: IntsLike, target_lengths: IntsLike | None = None, blank: int = 0, topology: str = "standard"
) -> FsaBatch:
    """Each target's CTC graph. Nothing is computed or checked until the graphs are used.

    Args:
        targets: B×S labels with any padding, or lists of any lengths.
        target_lengths: each utterance's labels; by default, all of its row.
        topology: in "standard", equal neighbours need a blank between them. In "compact" they do not.

    >>> list(ctc_graphs([[3, 3], [5]]))
    [Fsa(5 states, 9 arcs, on cpu), Fsa(3 states, 5 arcs, on cpu)]
    """
    return chain_batch(targets, target_lengths, _rule(blank, topology, None, 0.0, 0.0))


def wildcard_graphs(
    targets: IntsLike,
    target_lengths: IntsLike | None = None,
    blank: int = 0,
    topology: str = "standard",
    *,
    wildcard: int,
    missing_weight: float = 0.0,
    wrong_weight: float = 0.0,
) -> FsaBatch:
    """`ctc_graphs` for flawed targets: wildcards may come between the labels, and in place of any of them.

    Args:
        wildcard: the column of the scores that a wildcard reads. It is a token like the others.
        missing_weight: the log-weight of each wildcard between labels; −inf forbids them.
        wrong_weight: that of each wildcard in a label's place.

    >>> wildcard_graphs([[3]], wildcard=9)[0]
    Fsa(6 states, 16 arcs, on cpu)
    """
    chain = _rule(blank, topology, as_column("wildcard", wildcard), missing_weight, wrong_weight)
    return chain_batch(targets, target_lengths, chain)


def _spellings(word: Any, where: str) -> list[tuple[Any, float]]:
    word = word.tolist() if isinstance(word, (Tensor, np.ndarray)) else word
    if isinstance(word, Mapping):
        found = [(spelling, _as_weight(f"a weight in {where}", weight)) for spelling, weight in word.items()]
    elif isinstance(word, (list, tuple)):
        found = [(word, 0.0)] if word and isinstance(word[0], numbers.Number) else [(each, 0.0) for each in word]
    else:
        found = []
    if not found or not all(isinstance(spelling, (list, tuple)) for spelling, _ in found):
        raise TypeError(f"{where} must be a list of tokens, a list of such lists, or a mapping from tuples to weights")
    return found


class _Branch(NamedTuple):
    """One way from a word's first state to its last."""

    first: int
    inner: int
    """The first of the states between its tokens."""
    last: int
    word: int
    weight: float
    tokens: Spelling
    """If there are none, it has one arc with the label `instead`."""
    instead: int = EPSILON


def _branches(words: Sequence[Word], b: int, first: int, rule: Chain) -> Iterator[_Branch]:
    """Each boundary has a wildcard's loop, whose weight is −inf if there are no wildcards. The last branch is one."""
    missing, wrong = (rule.missing_weight, rule.wrong_weight) if rule.wildcard >= 0 else (-math.inf, -math.inf)
    yield _Branch(first, 0, first, -1, missing, (), rule.wildcard)
    for index, word in enumerate(words):
        spellings = _spellings(word, f"transcripts[{b}][{index}]")
        *inner, last = itertools.accumulate((max(len(each) - 1, 0) for each, _ in spellings), initial=first + 1)
        for (spelling, weight), state in zip(spellings, inner, strict=True):
            yield _Branch(first, state, last, index, weight, spelling)
        yield _Branch(first, 0, last, index, wrong, (), rule.wildcard)
        yield _Branch(first := last, 0, last, -1, missing, (), rule.wildcard)


def _checked_tokens(branches: Sequence[_Branch], bounds: Sequence[int], rule: Chain) -> Array:
    """All the spellings, joined. Only after a failure are they gone through, for the word to name."""
    with contextlib.suppress(ValueError):
        tokens = np.array(list(itertools.chain.from_iterable(branch.tokens for branch in branches)))
        is_whole = tokens.ndim == 1 and (tokens.dtype.kind in "iu" or not len(tokens))
        if is_whole and ((tokens >= 0) & (tokens < MAX_LABELS) & ~np.isin(tokens, rule[:2])).all():
            return tokens
    for branch, token in [(each, token) for each in branches for token in each.tokens]:
        if not np.issubdtype(type(token), np.integer) or not 0 <= token < MAX_LABELS or token in rule[:2]:
            raise ValueError(
                f"transcripts[{bisect.bisect(bounds, branch.first) - 1}][{branch.word}] holds {token!r}, but a token "
                f"is a column of the scores other than the blank{' and the wildcard' * (rule.wildcard >= 0)}"
            )
    return np.array([int(token) for branch in branches for token in branch.tokens])


def _token_acceptors(transcripts: Sequence[Sequence[Word]], rule: Chain) -> tuple[Arcs, Array]:
    """All utterances as one graph, with epsilons, and where each one's states begin."""
    branches: list[_Branch] = []
    bounds = [0]
    for b, words in enumerate(transcripts):
        if not isinstance(words, Sequence):
            raise TypeError(f"transcripts[{b}] must be a list of words, not {type(words).__name__}")
        branches += _branches(words, b, bounds[-1], rule)
        bounds.append(branches[-1].last + 1)
    finals = np.full(bounds[-1], -np.inf)
    finals[np.array(bounds[1:]) - 1] = 0.0
    *fields, spellings, instead = zip(*branches, strict=True)
    (first, inner, last, word, weight), lengths = map(np.array, fields), np.array(list(map(len, spellings)))
    counts = np.maximum(lengths, 1)
    labels, heads, destinations = np.repeat(instead, counts), starts(counts), ranges(inner, counts)
    labels[np.repeat(lengths > 0, counts)] = _checked_tokens(branches, bounds, rule)
    sources, weights = destinations - 1, np.zeros(len(labels))
    sources[heads], destinations[heads + counts - 1], weights[heads] = first, last, weight
    kept = weights != -np.inf
    arcs = sources[kept], destinations[kept], labels[kept], weights[kept]
    return Arcs(*arcs, finals, np.repeat(word, counts)[kept]), np.array(bounds)


def word_graphs(
    transcripts: Sequence[Sequence[Word]],
    blank: int = 0,
    topology: str = "standard",
    *,
    wildcard: int | None = None,
    missing_weight: float = 0.0,
    wrong_weight: float = 0.0,
) -> FsaBatch:
    """CTC graphs of words that may have several spellings or pronunciations, and may be optional.

    An arc's `aux_labels` entry is the index of its word, or −1 if it reads a blank or a wildcard between words.

    Args:
        transcripts: each utterance's words. A word is a list of tokens, a list of such spellings, or a mapping from
            tuples of tokens to their log-probabilities. An empty spelling makes the word optional.
        wildcard, missing_weight, wrong_weight: as for `wildcard_graphs`, but a wildcard stands for a whole word.

    >>> either, optional = [[4, 5], [4, 6, 5]], {(7,): -0.1, (): -2.3}
    >>> word_graphs([[[1, 2], either, optional]])[0]
    Fsa(15 states, 37 arcs, on cpu)
    """
    rule = _rule(blank, topology, wildcard, missing_weight, wrong_weight)
    if not len(transcripts):
        return FsaBatch([])
    tokens, bounds = _token_acceptors(transcripts, rule)
    (sources, destinations, labels, weights, finals, words), origins, _ = expand(
        remove_epsilons(tokens), rule.blank, bool(rule.compact)
    )
    assert words is not None
    states, graphs = np.searchsorted(origins, bounds), []
    for first, end in itertools.pairwise(states):
        own = slice(*np.searchsorted(sources, [first, end]))
        ends = sources[own] - first, destinations[own] - first
        graphs.append(from_host(Arcs(*ends, labels[own], weights[own], finals[first:end], words[own])))
    return FsaBatch(graphs)
