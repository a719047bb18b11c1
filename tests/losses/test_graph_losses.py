"""`mmi_loss` and `otc_loss`."""

import itertools
import math
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import pathsum
from pathsum import mmi_loss, otc_loss
from pathsum.fsa import Fsa, wildcard_graphs
from pathsum.search import NgramLM
from tests.acceptors import relative_error
from tests.reference import fsa as reference

pytestmark = pytest.mark.filterwarnings("ignore:.*discounts")

TARGETS, FRAMES, LABELS = [[1, 1], [2, -1], [-1, 99]], [4, 3, 2], [2, 1, 0]


@pytest.fixture(scope="module")
def lm():
    return NgramLM.from_text(["1 2 1 2 2", "2 1 1", "1 2"], order=3)


def loss_and_gradient(loss_of, scores):
    leaf = scores.detach().requires_grad_()
    loss = loss_of(leaf)
    return loss.detach(), torch.autograd.grad(loss.sum(), leaf)[0]


def with_nan_padding(scores):
    return scores.masked_fill(torch.arange(4)[:, None] >= torch.tensor(FRAMES)[:, None, None], math.nan)


def plain_mmi(scores, lm):
    """Over every labelling of the frames."""
    losses = []
    for x, target, frames, labels in zip(scores, TARGETS, FRAMES, LABELS, strict=True):
        paths = list(itertools.product(range(3), repeat=frames))
        texts = [[token for token, _ in itertools.groupby(path) if token] for path in paths]
        totals = x[range(frames), torch.tensor(paths)].sum(1) + torch.tensor(
            [lm.score(list(map(str, text))) for text in texts]
        )
        losses.append(totals.logsumexp(0) - totals[[text == target[:labels] for text in texts]].logsumexp(0))
    return torch.stack(losses)


@pytest.mark.slow_if_interpreted
def test_mmi_is_the_targets_share_of_all_texts(device, lm):
    scores = torch.randn(3, 4, 3) * 2 + 50
    expected = loss_and_gradient(lambda x: plain_mmi(x, lm), scores.double())
    found = loss_and_gradient(
        lambda x: mmi_loss(x, TARGETS, FRAMES, LABELS, lm, reduction="none"), with_nan_padding(scores).to(device)
    )
    assert max(map(relative_error, found, expected)) < 2e-5
    assert not found[1][2, 2:].any()


@pytest.mark.slow_if_interpreted
def test_otc_is_the_total_of_wildcard_graphs(device):
    options, logits = {"missing_weight": -0.5, "wrong_weight": -2.0}, torch.randn(3, 4, 3) * 2

    def plain(x):
        x = x.log_softmax(-1)
        x = torch.cat([x, x[..., 1:].exp().mean(-1, keepdim=True).log()], -1)
        return -reference.totals(x, FRAMES, wildcard_graphs(TARGETS, LABELS, wildcard=3, **options))

    module = pathsum.nn.OTCLoss(reduction="none", from_logits=True, **options)
    found = loss_and_gradient(lambda x: module(x, TARGETS, FRAMES, LABELS), with_nan_padding(logits).to(device))
    assert max(map(relative_error, found, loss_and_gradient(plain, logits.double()))) < 2e-5
    assert not found[1][2, 2:].any()


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("zero_infinity", [False, True])
def test_both_reduce_to_ctc(native, dtype, reduction, zero_infinity):
    """One without wildcards, and the other with a denominator that weighs all texts alike. The first has no path."""
    logits, call = torch.randn(3, 4, 3, device=native).to(dtype), ([[0, 0], [1, -1], [-1, 99]], [2, 3, 2], LABELS)
    flat, options = Fsa.from_arcs([0, 0], [0, 0], [0, 1], [0, 0], {0: 0}), (-1, reduction, zero_infinity)
    never = {"missing_weight": -math.inf, "wrong_weight": -math.inf}
    expected = loss_and_gradient(
        lambda x: pathsum.ctc_loss(x, *call, *options, from_logits=True, batch_first=True), logits
    )
    for loss_of in (
        lambda x: mmi_loss(x, *call, flat, *options),
        lambda x: otc_loss(x, *call, *options, from_logits=True, **never),
    ):
        torch.testing.assert_close(loss_and_gradient(loss_of, logits), expected)


def test_a_confident_models_small_mmi_gradient_is_accurate(native):
    lm = NgramLM.from_text([" ".join(map(str, row)) for row in torch.randint(1, 20, (50, 30)).tolist()], order=2)
    targets = torch.randint(1, 20, (8, 100))
    scores = (F.one_hot(F.pad(targets[..., None], (1, 2)).flatten(1), 20) * 9 + torch.randn(8, 400, 20)).log_softmax(-1)
    found, expected = (
        loss_and_gradient(lambda x: mmi_loss(x, targets, [400] * 8, [100] * 8, lm), x)
        for x in (scores.to(native), scores.double())
    )
    assert max(map(relative_error, found, expected)) < 2e-5


def test_mmis_module_trains_the_denominator(native):
    weights = torch.nn.Parameter(torch.randn(4, dtype=torch.float64))
    module = pathsum.nn.MMILoss(
        Fsa.from_arcs([0, 0, 1, 1], [0, 1, 0, 1], [1, 2, 1, 2], weights, [0, -1]), topology="compact"
    ).to(native)
    scores = torch.randn(3, 4, 3, dtype=torch.float64, device=native)
    assert list(module.state_dict()) == ["weights"]
    assert torch.autograd.gradcheck(lambda _: module(scores, TARGETS, FRAMES, LABELS), (module.weights,))


def test_a_target_that_the_denominator_lacks_has_no_path():
    ones = Fsa.from_arcs([0], [0], [1], [0.0], {0: 0.0})
    losses, gradient = loss_and_gradient(
        lambda x: mmi_loss(x, TARGETS, FRAMES, LABELS, ones, reduction="none"), torch.randn(3, 4, 3)
    )
    assert losses.isinf().tolist() == [False, True, False]
    assert gradient.flatten(1).any(1).tolist() == [True, False, True]


def test_bad_input_is_named_and_an_empty_batch_is_zero(native, lm):
    scores, nothing = torch.zeros(3, 4, 3, device=native), torch.zeros(0, dtype=torch.long)
    for loss in pathsum.nn.MMILoss(lm), pathsum.nn.OTCLoss():
        with pytest.raises(ValueError, match=r"targets\[1, 0\] is 3, but the vocabulary has 3 entries"):
            loss(scores, torch.tensor([[1], [3], [1]], device=native), FRAMES, [1, 1, 1])
        with pytest.raises(ValueError, match=r"input_lengths\[0\] is 5, but the scores have 4 frames"):
            loss(scores, TARGETS, [5, 1, 1], LABELS)
        assert loss(scores[:0], nothing.view(0, 2), nothing, nothing) == 0
        assert loss(scores, [[], [], []], FRAMES, [0, 0, 0]).isfinite()
        loss.validate, loss.reduction = False, "none"
        assert loss(scores, [[1], [3], [1]], [4, 4, 5], [1, 1, 1]).isnan().tolist() == [False, True, True]
    with pytest.raises(TypeError, match="denominator must be an NgramLM or an Fsa, not str"):
        mmi_loss(scores, TARGETS, FRAMES, LABELS, "bigram.arpa")


@pytest.mark.slow
def test_the_example_learns_from_flawed_transcripts_where_ctc_does_worse():
    true, ctc, otc = runpy.run_path(Path(__file__).parents[2] / "examples" / "train_flawed.py")["main"]().values()
    assert true < otc < min(0.3, 0.7 * ctc)
