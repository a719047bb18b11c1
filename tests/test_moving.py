"""The calls of docs/moving.md, against the packages that it names. Each runs where its package is installed."""

import pytest
import torch
from torch.testing import assert_close

import pathsum
from benchmarks import peers

TARGETS, LENGTHS = torch.tensor([[1, 2, 2, 4], [3, 1, 1, 1]]).int(), torch.tensor([[9, 7], [4, 2]]).int()
BATCH = TARGETS, *LENGTHS


def assert_same(ours, theirs, *shapes):
    """Two functions of random inputs, in value and in gradient."""
    inputs, sides = [torch.randn(shape, requires_grad=True) for shape in shapes], []
    for function in (ours, theirs):
        loss = function(*(each.clone() for each in inputs))
        sides.append([loss.detach().flatten().cpu(), *torch.autograd.grad(loss.sum(), inputs)])
    assert_close(*sides, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("options", [{}, {"blank": 0, "clamp": 0.1, "reduction": "sum"}, {"fused_log_softmax": False}])
def test_torchaudios_loss(options):
    torchaudio = pytest.importorskip("torchaudio")
    for ours, theirs in [
        (
            lambda x: pathsum.rnnt_loss(x, *BATCH, **options),
            lambda x: torchaudio.functional.rnnt_loss(x, *BATCH, **options),
        ),
        (
            lambda x: pathsum.nn.RNNTLoss(**options)(x, *BATCH),
            lambda x: torchaudio.transforms.RNNTLoss(**options)(x, *BATCH),
        ),
    ]:
        assert_same(ours, theirs, (2, 9, 5, 6))


@pytest.mark.parametrize("lengths", [[[9, 7], [4, 0]], [[9, 1], [4, 2]]], ids=["an empty target", "one frame"])
def test_a_lattice_of_one_line_is_as_on_torchaudios_cpu(lengths):
    torchaudio, batch = pytest.importorskip("torchaudio"), (TARGETS, *torch.tensor(lengths).int())
    assert_same(
        lambda x: pathsum.rnnt_loss(x, *batch), lambda x: torchaudio.functional.rnnt_loss(x, *batch), (2, 9, 5, 6)
    )


def test_torchaudios_alignment():
    functional, log_probs = pytest.importorskip("torchaudio.functional"), torch.randn(1, 30, 6).log_softmax(-1)
    found = [package.forced_align(log_probs, TARGETS[:1]) for package in (pathsum, functional)]
    assert_close(*found)
    tokens, scores = (each[0] for each in found[0])
    ours, theirs = (package.merge_tokens(tokens=tokens, scores=scores) for package in (pathsum, functional))
    assert [(s.token, s.start, s.end, len(s), pytest.approx(s.score)) for s in ours] == [
        (s.token, s.start, s.end, len(s), s.score) for s in theirs
    ]


@pytest.fixture
def nemo():
    return peers.nemo_transducers() or pytest.skip("needs NeMo")


def nemo_loss(module, device="cpu"):
    return lambda x: module(x.to(device), *(each.long().to(device) for each in BATCH))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_nemos_rnnt_loss(nemo, reduction):
    ours = pathsum.nn.RNNTLoss(0, -1, reduction, fastemit_lambda=0.01)
    theirs = nemo.RNNTLossNumba(0, reduction, 0.01, -1)
    assert_same(lambda x: ours(x, *BATCH), nemo_loss(theirs), (2, 9, 5, 6))


@pytest.mark.parametrize(
    ("reduction", "reduce"),
    [
        ("mean_batch", lambda losses: losses.mean()),
        ("mean", lambda losses: (losses / LENGTHS[1]).mean()),
        ("mean_volume", lambda losses: losses.sum() / LENGTHS[1].sum()),
    ],
)
def test_nemos_reductions(reduction, reduce):
    theirs = pytest.importorskip("nemo.collections.asr.losses.rnnt").RNNTLoss(5, reduction)
    names = dict(zip(("targets", "input_lengths", "target_lengths"), BATCH, strict=True))
    ours = pathsum.nn.RNNTLoss(blank=5, reduction="none")
    assert_same(lambda x: reduce(ours(x, *BATCH)), lambda x: theirs(log_probs=x, **names), (2, 9, 5, 6))


@pytest.mark.parametrize("variant", ["multi-blank", "TDT", "omega"])
def test_nemos_variants(gpu, nemo, variant):
    """NeMo has them for a GPU alone."""
    durations = [0, 1, 2]
    if variant == "multi-blank":
        ours = pathsum.nn.MultiblankRNNTLoss([2, 4], 8, sigma=0.05)
        theirs = nemo.MultiblankRNNTLossNumba(8, [2, 4], sigma=0.05)
    elif variant == "TDT":
        ours, theirs = pathsum.nn.TDTLoss(durations, 5, sigma=0.05), nemo.TDTLossNumba(5, durations, sigma=0.05)
    else:
        theirs = nemo.TDTLossNumba(5, durations, omega=1.0)

        def ours(logits, *batch):
            return pathsum.rnnt_loss(logits[..., : -len(durations)], *batch)

    assert_same(lambda x: ours(x, *BATCH), nemo_loss(theirs, gpu), (2, 9, 5, 9))


@pytest.fixture
def k2():
    return pytest.importorskip("k2")


BOUNDARY = torch.nn.functional.pad(LENGTHS.flip(0).T.long(), (2, 0))


@pytest.mark.parametrize("scales", [{}, {"lm_only_scale": 0.25, "am_only_scale": 0.0}])
def test_k2s_simple_loss(k2, scales):
    loss = k2.rnnt_loss_smoothed if scales else k2.rnnt_loss_simple
    assert_same(
        lambda am, lm: pathsum.simple_rnnt_loss(am, lm, *BATCH, blank=0, **scales),
        lambda am, lm: loss(lm, am, TARGETS.long(), 0, boundary=BOUNDARY, **scales),
        (2, 9, 6),
        (2, 5, 6),
    )


def test_k2s_pruned_recipe(k2):
    def ours(am, lm):
        _, occupancy = pathsum.simple_rnnt_loss(am, lm, *BATCH, blank=0, return_occupancy=True)
        ranges = pathsum.prune_ranges(occupancy, *LENGTHS, 3)
        return pathsum.pruned_rnnt_loss(sum(pathsum.prune(am, lm, ranges)).tanh(), TARGETS, ranges, *LENGTHS, blank=0)

    def theirs(am, lm):
        _, gradients = k2.rnnt_loss_simple(lm, am, TARGETS.long(), 0, boundary=BOUNDARY, return_grad=True)
        ranges = k2.get_rnnt_prune_ranges(*gradients, BOUNDARY, 3)
        return k2.rnnt_loss_pruned(sum(k2.do_rnnt_pruning(am, lm, ranges)).tanh(), TARGETS.long(), ranges, 0, BOUNDARY)

    assert_same(ours, theirs, (2, 9, 6), (2, 5, 6))
