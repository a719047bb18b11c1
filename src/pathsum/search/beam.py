"""A complete beam search around a function that gives the next logits."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pathsum._core import checks
from pathsum.search.state import BeamState, NBest
from pathsum.search.step import beam_step

State = TypeVar("State")

STEPS_BETWEEN_SYNCS = 4


@dataclasses.dataclass(frozen=True)
class Hypothesis:
    """One result of `beam_search`."""

    tokens: tuple[int, ...]
    """Without the start token; with the prefix and the end token."""
    score: float
    """`log_prob` over len(tokens) ** length_penalty, by which hypotheses are ranked."""
    log_prob: float
    token_scores: tuple[float, ...]
    """Each token's log-probability."""
    ended: bool
    """False if it was cut off at `max_length`."""


def _as_tokens(name: str, values: Sequence[int] | Tensor) -> list[int]:
    items = values.tolist() if isinstance(values, Tensor) else values
    if not hasattr(items, "__iter__"):
        raise TypeError(f"{name} must be a list of tokens, not {values!r}")
    return [checks.as_int(f"{name}[{i}]", token) for i, token in enumerate(items)]


class _Constraints:
    """Minimum length, repeated n-grams, and forced prefixes, which override the other two, as a bias for the step."""

    def __init__(
        self, end_tokens: int | Sequence[int] | Tensor, min_length: int, max_length: int, no_repeat_ngram: int,
        prefixes: Sequence[Sequence[int] | Tensor] | Tensor | None, batch: int, device: torch.device,
    ) -> None:  # fmt: skip
        ends = torch.atleast_1d(checks.as_tensor("end_tokens", end_tokens))
        self.tokens = {"end_tokens": _as_tokens("end_tokens", ends)}
        self.ends = torch.tensor(self.tokens["end_tokens"], dtype=torch.int64, device=device)
        self.min_length, self.ngram, self.batch = min_length, no_repeat_ngram, batch
        if prefixes is not None and len(prefixes) != batch:
            raise ValueError(f"prefixes has {len(prefixes)} entries, but the batch has {batch} sentences")
        forced = []
        for b, prefix in enumerate([] if prefixes is None else prefixes):
            self.tokens[f"prefixes[{b}]"] = tokens = _as_tokens(f"prefixes[{b}]", prefix)
            if len(tokens) > max_length:
                raise ValueError(f"prefixes[{b}] has {len(tokens)} tokens, but max_length is {max_length}")
            if set(tokens[:-1]) & set(self.tokens["end_tokens"]):
                raise ValueError(f"prefixes[{b}] goes on after an end token")
            forced.append(tokens)
        longest = max(map(len, forced), default=0)
        padded = [tokens + [-1] * (longest - len(tokens)) for tokens in forced]
        self.forced = torch.tensor(padded, dtype=torch.int64, device=device).reshape(batch, longest)

    def check(self, vocabulary: int) -> None:
        for name, tokens in self.tokens.items():
            for i, token in enumerate(tokens):
                if not 0 <= token < vocabulary:
                    size = f"the vocabulary has {vocabulary} entries (0 to {vocabulary - 1})"
                    raise ValueError(f"{name}[{i}] is {token}, but {size}")

    def bias(self, generated: Tensor, vocabulary: int) -> Tensor | None:
        """For B·K rows of the tokens so far. It is only as large as the bans need."""
        length, device, bias = generated.shape[1], generated.device, None
        if length + 1 < self.min_length:
            bias = torch.zeros(vocabulary, dtype=torch.float32, device=device).index_fill_(0, self.ends, -math.inf)
        if 0 < self.ngram <= length:
            grams = generated.unfold(1, self.ngram, 1)
            repeats = (grams[..., :-1] == generated[:, None, length - self.ngram + 1 :]).all(-1)
            bans = torch.zeros(len(generated), vocabulary, dtype=torch.float32, device=device)
            bans.scatter_reduce_(1, grams[..., -1], torch.where(repeats, -math.inf, 0.0).float(), "amin")
            bias = (bans if bias is None else bans.add_(bias)).view(self.batch, -1, vocabulary)
        if length < self.forced.shape[1]:
            due = self.forced[:, length, None, None]
            only = torch.where(torch.arange(vocabulary, device=device) == due, 0.0, -math.inf)
            bias = torch.where(due >= 0, only, 0.0 if bias is None else bias)
        return bias


def _reorder_tree(state: State, rows: Tensor, count: int) -> State:
    def reorder(path: Any, leaf: Any) -> Any:
        if leaf is None or isinstance(leaf, numbers.Number | str) or (isinstance(leaf, Tensor) and leaf.dim() == 0):
            return leaf
        if not isinstance(leaf, Tensor):
            raise TypeError(f"state{pytree.keystr(path)} is a {type(leaf).__name__}: pass reorder= to reorder it")
        if len(leaf) != count:
            raise ValueError(f"state{pytree.keystr(path)} has shape {tuple(leaf.shape)}, but must have {count} rows")
        return leaf.index_select(0, rows.to(leaf.device))

    reordered: State = pytree.tree_map_with_path(reorder, state)
    return reordered


def _start_tokens(start: Tensor | Sequence[int], state: Any) -> Tensor:
    tokens = checks.as_tensor("start", start)
    if tokens.dim() != 1 or (tokens.is_floating_point() and len(tokens)):
        raise ValueError(f"start must hold one integer for each sentence, but is {tokens.dtype}, {tuple(tokens.shape)}")
    tensors = [leaf for leaf in pytree.tree_leaves(state) if isinstance(leaf, Tensor) and leaf.dim()]
    return tokens.to(tensors[0].device if tensors and not isinstance(start, Tensor) else None, torch.int64)[:, None]


def _checked_logits(result: Any, rows: Tensor, vocabulary: int | None) -> Tensor:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"step must return (logits, state), not {type(result).__name__}")
    logits: Tensor = result[0]
    checks.check_float("step's logits", logits)
    if logits.dim() != 2 or logits.shape != (len(rows), vocabulary or max(logits.shape[1], 1)):
        raise ValueError(f"step's logits must be {len(rows)}×{vocabulary or 'V'}, but have shape {tuple(logits.shape)}")
    if logits.device != rows.device:
        raise ValueError(f"step's logits are on {logits.device}, but start is on {rows.device}")
    return logits


def _hypotheses(nbest: NBest, end_tokens: Sequence[int]) -> list[list[Hypothesis]]:
    totals = nbest.steps.scores.double()
    own = totals.diff(prepend=torch.zeros_like(totals[..., :1]))
    columns = (part.tolist() for part in (nbest.lengths, nbest.scores, nbest.steps.tokens, totals, own))
    return [
        [
            Hypothesis(tuple(tokens[:n]), score, running[n - 1], tuple(each[:n]), tokens[n - 1] in end_tokens)
            for n, score, tokens, running, each in zip(*sentence, strict=True)
            if n
        ]
        for sentence in zip(*columns, strict=True)
    ]


@torch.no_grad()
def beam_search(
    step: Callable[[Tensor, State], tuple[Tensor, State]],
    state: State,
    start: Tensor | Sequence[int],
    *,
    end_tokens: int | Sequence[int],
    max_length: int,
    beam_size: int = 5,
    n_best: int = 1,
    min_length: int = 0,
    length_penalty: float = 1.0,
    prefixes: Sequence[Sequence[int] | Tensor] | Tensor | None = None,
    no_repeat_ngram: int = 0,
    early_stopping: bool = False,
    reorder: Callable[[State, Tensor], State] | None = None,
) -> list[list[Hypothesis]]:
    """Search B sentences at once, with K beams each. Lengths count a hypothesis's tokens, its end token too.

    Args:
        step: from (tokens, state) to (logits, state). `tokens` is B·K rows of everything so far, the
            start token first; row b·K + i is sentence b's beam i. `logits` is B·K×V.
        state: any pytree of tensors with B rows. `step` gets and returns it with B·K rows.
        start: each sentence's start token. A list goes to the state's device.
        end_tokens: the tokens that end a hypothesis, if any.
        max_length: hypotheses are cut off at this length.
        beam_size: K.
        n_best: how many hypotheses to return, at most K.
        min_length: no hypothesis ends sooner.
        length_penalty: hypotheses rank by log-probability over length ** length_penalty.
        prefixes: for each sentence, the tokens that it must begin with. They are scored like any others.
        no_repeat_ngram: if above 0, no n-gram of this size comes twice.
        early_stopping: stop a sentence once K hypotheses have ended, rather than when no beam could do better.
        reorder: from (state, rows) to the state of those rows, for one that is no pytree with rows first.

    Returns:
        For each sentence its hypotheses, best first; fewer than `n_best` if no more were possible.

    >>> table = torch.tensor([[0.1, 0.5, 0.4], [0.3, 0.4, 0.3], [0.9, 0.1, 0.0]]).log()
    >>> bigrams = lambda tokens, state: (table[tokens[:, -1]], state)
    >>> beam_search(bigrams, None, [0], end_tokens=0, max_length=9, beam_size=2)[0][0].tokens
    (2, 0)
    """
    size = checks.int_in_range("beam_size", beam_size, 1)
    n_best = checks.int_in_range("n_best", n_best, 1, size)
    max_length = checks.int_in_range("max_length", max_length, 1)
    min_length = checks.int_in_range("min_length", min_length, 0, max_length)
    ngram = checks.int_in_range("no_repeat_ngram", no_repeat_ngram, 0)
    penalty = checks.as_float("length_penalty", length_penalty, -math.inf)
    if abs(penalty) * math.log(max_length) > 60:
        raise ValueError(f"length_penalty is {penalty}, but max_length to that power is beyond float32")
    rows = _start_tokens(start, state)
    batch, device = len(rows), rows.device
    constraints = _Constraints(end_tokens, min_length, max_length, ngram, prefixes, batch, device)
    if batch == 0:
        return []
    origins = torch.arange(batch * size, device=device) // size
    scores = torch.zeros(batch, size, dtype=torch.float32, device=device)
    scores[:, 1:] = -math.inf
    beams = BeamState(rows[origins], scores, size if early_stopping else n_best, penalty, bool(early_stopping))
    vocabulary = None
    for length in range(1, max_length + 1):
        held = batch if length == 1 else batch * size
        result = step(beams.rows, reorder(state, origins) if reorder else _reorder_tree(state, origins, held))
        logits, state = _checked_logits(result, beams.rows, vocabulary), result[1]
        if vocabulary is None:
            constraints.check(vocabulary := logits.shape[1])
        successors = beam_step(
            logits.unflatten(0, (batch, size)), beams.scores, size * min(len(constraints.ends) + 1, vocabulary),
            bias=constraints.bias(beams.rows[:, 1:], vocabulary),
        )  # fmt: skip
        ended = (successors.tokens[..., None] == constraints.ends).any(-1) | (length == max_length)
        origins = beams.advance(successors, ended, max_length if penalty > 0 else length + 1)
        if (device.type == "cpu" or length % STEPS_BETWEEN_SYNCS == 0) and beams.is_done():
            break
    return _hypotheses(beams.nbest(n_best), constraints.tokens["end_tokens"])
