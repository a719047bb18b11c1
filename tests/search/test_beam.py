import itertools
import math
from typing import NamedTuple

import pytest
import torch

import pathsum
from tests.tracing import host_syncs


class Memory(NamedTuple):
    hidden: torch.Tensor
    note: str = "unchanged"


class Model:
    """A small recurrent model whose state is a nested pytree."""

    def __init__(self, batch, vocabulary, device="cpu"):
        self.inputs, self.outputs = torch.randn(2, vocabulary, 8, dtype=torch.float64).to(device)
        self.state = {"layers": [Memory(torch.randn(batch, 8, dtype=torch.float64).to(device))], "nothing": None}
        self.calls = 0

    def step(self, tokens, state):
        self.calls += 1
        hidden = (state["layers"][0].hidden.roll(1, 1) + self.inputs[tokens[:, -1]]).tanh()
        return hidden @ self.outputs.T / 2, {"layers": [Memory(hidden)], "nothing": None}

    def token_scores(self, b, tokens):
        state, scores = {"layers": [Memory(self.state["layers"][0].hidden[b : b + 1])]}, []
        for previous, token in itertools.pairwise([0, *tokens]):
            logits, state = self.step(torch.tensor([[previous]]), state)
            scores.append(logits.log_softmax(-1)[0, token].item())
        return scores

    def search(self, **options):
        return pathsum.beam_search(self.step, self.state, [0] * len(self.state["layers"][0].hidden), **options)


def every_sequence(vocabulary, end_tokens, max_length, min_length=0, prefix=(), no_repeat_ngram=0, **_):
    for length in range(max(min_length, len(prefix), 1), max_length + 1):
        for tokens in itertools.product(range(vocabulary), repeat=length):
            grams = [tokens[i : i + no_repeat_ngram] for i in range(length - no_repeat_ngram + 1) if no_repeat_ngram]
            whole = (tokens[-1] in end_tokens or length == max_length) and not set(tokens[:-1]) & set(end_tokens)
            if whole and tokens[: len(prefix)] == tuple(prefix) and len(set(grams)) == len(grams):
                yield tokens


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"length_penalty": 0.0},
        {"length_penalty": -0.5},
        {"length_penalty": 2.0, "end_tokens": [1, 3]},
        {"end_tokens": []},
        {"min_length": 3},
        {"no_repeat_ngram": 1},
        {"no_repeat_ngram": 2, "min_length": 2, "prefixes": [[2, 0], []]},
        {"prefixes": [[3], [0, 2, 2, 1]]},
    ],
    ids=str,
)
def test_a_beam_as_wide_as_the_space_is_exhaustive(native, options):
    options = {"end_tokens": [1], "max_length": 4, "length_penalty": 1.0} | options
    model = Model(2, 4, native)
    for b, found in enumerate(model.search(beam_size=4**4, n_best=6, **options)):
        allowed = every_sequence(4, prefix=options.get("prefixes", [(), ()])[b], **options)
        scored = {tokens: model.token_scores(b, tokens) for tokens in allowed}
        ranks = {tokens: sum(each) / len(each) ** options["length_penalty"] for tokens, each in scored.items()}
        assert [hypothesis.tokens for hypothesis in found] == sorted(ranks, key=ranks.get, reverse=True)[:6]
        for hypothesis in found:
            assert hypothesis.score == pytest.approx(ranks[hypothesis.tokens], abs=1e-9)
            assert hypothesis.token_scores == pytest.approx(scored[hypothesis.tokens], abs=1e-9)
            assert hypothesis.log_prob == pytest.approx(sum(hypothesis.token_scores))
            assert hypothesis.ended == (hypothesis.tokens[-1] in options["end_tokens"])


def test_one_beam_is_greedy(device):
    model = Model(1, 9, device)
    tokens = ()
    while len(tokens) < 4:
        tokens += (max(range(9), key=lambda token: model.token_scores(0, (*tokens, token))[-1]),)
    assert model.search(end_tokens=[], max_length=4, beam_size=1)[0][0].tokens == tokens


@pytest.mark.parametrize("early_stopping", [False, True])
def test_a_sentence_does_not_depend_on_its_batch(native, early_stopping):
    model = Model(6, 12, native)
    options = {"end_tokens": [1, 2], "max_length": 200, "beam_size": 3, "n_best": 2, "length_penalty": 0.0}
    together = model.search(early_stopping=early_stopping, **options)
    assert model.calls < 50
    for hidden, found in zip(model.state["layers"][0].hidden.split(1), together, strict=True):
        model.state = {"layers": [Memory(hidden)]}
        alone = model.search(early_stopping=early_stopping, **options)[0]
        assert [hypothesis.tokens for hypothesis in alone] == [hypothesis.tokens for hypothesis in found]


def test_early_stopping_settles_for_the_first_to_end():
    table = torch.tensor([[0.5, 0.4, 0.1], [0.3, 0.7, 0.0], [1.0, 0.0, 0.0]]).log()

    def search(early):
        options = {"end_tokens": 0, "max_length": 30, "beam_size": 2, "early_stopping": early}
        return pathsum.beam_search(lambda tokens, _: (table[tokens[:, -1]], None), None, [0], **options)[0][0].tokens

    assert (search(True), search(False)) == ((0,), (1,) * 30)


def test_a_state_of_ones_own():
    model, options = Model(2, 7), {"end_tokens": 1, "max_length": 6}

    def step(tokens, columns):
        logits, state = model.step(tokens, {"layers": [Memory(columns.T)]})
        return logits, state["layers"][0].hidden.T

    columns = model.state["layers"][0].hidden.T
    found = pathsum.beam_search(step, columns, [0, 0], reorder=lambda state, rows: state[:, rows], **options)
    assert [best.tokens for (best,) in found] == [best.tokens for (best,) in model.search(**options)]


def test_nan_no_path_and_no_sentences(device):
    logits = torch.tensor([[0, 1.0], [math.nan, 0], [-math.inf, -math.inf]], device=device)
    options = {"end_tokens": 1, "max_length": 2, "beam_size": 2}
    (good,), (poisoned,), none = pathsum.beam_search(lambda _, state: (state, state), logits, [0] * 3, **options)
    assert (good.tokens, math.isnan(poisoned.score), none) == ((1,), True, [])
    assert pathsum.beam_search(None, None, [], **options) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"beam_size": 0}, "beam_size is 0, but must be 1 or more"),
        ({"n_best": 6}, "n_best is 6, but must be from 1 to 5"),
        ({"min_length": 5}, "min_length is 5, but must be from 0 to 4"),
        ({"length_penalty": 500}, "length_penalty is 500"),
        ({"end_tokens": [1, 3]}, r"end_tokens\[1\] is 3, but the vocabulary has 3 entries"),
        ({"prefixes": [[0]]}, "prefixes has 1 entries, but the batch has 2"),
        ({"prefixes": [[], [0, -1]]}, r"prefixes\[1\]\[1\] is -1"),
        ({"prefixes": [[], [1, 0]]}, r"prefixes\[1\] goes on after an end token"),
        ({"prefixes": [[0] * 5, []]}, "has 5 tokens, but max_length is 4"),
        ({"prefixes": [0, 0]}, r"prefixes\[0\] must be a list of tokens"),
        ({"start": [[0], [0]]}, "start must hold one integer for each sentence"),
        ({"state": {"keys": torch.zeros(3, 1)}}, r"state\['keys'\] has shape \(3, 1\), but must have 2 rows"),
        ({"state": [object()]}, r"state\[0\] is a object: pass reorder="),
        ({"step": lambda tokens, state: torch.zeros(10, 3)}, r"step must return \(logits, state\)"),
        ({"step": lambda tokens, state: (torch.zeros(10, 1, 3), state)}, "step's logits must be 10×V"),
    ],
)
def test_bad_input(change, message):
    call = {"step": lambda _, state: (torch.zeros(10, 3), state), "state": None, "start": [0, 0]}
    with pytest.raises((TypeError, ValueError), match=message):
        pathsum.beam_search(**call | {"end_tokens": 1, "max_length": 4} | change)


def test_the_host_waits_on_few_steps(gpu):
    model, counts = Model(2, 100, gpu), []
    for length in (40, 80):
        with host_syncs() as syncs:
            model.search(end_tokens=1, max_length=length, min_length=length, no_repeat_ngram=3, prefixes=[[2], []])
        counts.append(len(syncs))
    assert counts[1] - counts[0] == 40 / 4
