"""The transducers' values and gradients, against float64 and known answers."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import pathsum
from tests.batches import Batch, layouts
from tests.lattices import VARIANTS, lattice_of, loss_of, run, utterances
from tests.reference import transducer as reference

each_variant = pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
MODELS = [
    *VARIANTS.values(),
    {"softmax": False},
    {"big_blanks": (8, 2, 3)},
    {"big_blanks": ()},
    {"durations": (0, 2, 3)},
    {"durations": (0, 2, 1)},
    {"durations": (4, 1, 2)},
    {"durations": (2,)},
    {"durations": (0, 1, 2, 3, 4)},
]


def expected(batch, **options):
    losses, gradient = [], np.zeros(batch.scores.shape)
    for b, (logits, target) in enumerate(utterances(batch)):
        loss, gradient[b, : len(logits), : len(target) + 1] = reference.loss_and_gradient(
            logits, target, batch.blank, **options
        )
        losses.append(loss)
    return torch.tensor(losses, dtype=torch.float64), torch.tensor(gradient)


def check(batch, device, **options):
    losses, gradient = run(batch.to(device), **options)
    true_losses, true_gradient = expected(batch, **options)
    tolerance = 1e-11 if batch.scores.dtype == torch.float64 else 1e-5
    assert_close(losses.double(), true_losses, rtol=tolerance / 5, atol=tolerance)
    assert (gradient - true_gradient).norm() <= tolerance * true_gradient.norm()
    assert not gradient[batch.scores.isnan()].any()


@pytest.mark.parametrize("seed", range(2 * len(MODELS)))
def test_random_batches(device, interpreted, seed):
    torch.manual_seed(seed)
    model, most = MODELS[seed % len(MODELS)], 7 if interpreted else 30
    vocabulary, dtype = [5, 20, 37][seed % 3], torch.float64 if seed % 5 == 0 else torch.float32
    frames, labels = torch.randint(most + 1, (3,)).tolist(), torch.randint(most, (3,)).tolist()
    batch = lattice_of(frames, labels, vocabulary, model, dtype, blank=[-1, 3][seed % 2])
    if seed >= len(MODELS):
        batch.scores[(torch.rand(batch.scores.shape) < 0.05) & ~batch.scores.isnan()] = -math.inf
        model = model | {"fastemit_lambda": 0.3, "delay_penalty": 0.1, "clamp": [0.2, -1][seed % 2]}
    check(batch, device, **model)


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_equals_the_sum_over_every_path(device, model):
    batch = lattice_of([6, 2], [2, 3], 6, model, torch.float64)
    paths = [reference.every_path(*utterance, -1, **model) for utterance in utterances(batch)]
    sums = [np.logaddexp.reduce([score for score, _ in found], initial=-np.inf) for found in paths]
    assert paths[0]
    assert_close(
        loss_of(*batch.to(device), reduction="none", **model).cpu(), -torch.tensor(sums), rtol=1e-12, atol=1e-12
    )


@pytest.mark.parametrize(
    "name",
    [
        *(f"rnnt{case}" for case in ["", "_blank_inside", "_clamp", "_unfused", "_fastemit", "_delay_penalty"]),
        *["multiblank", "multiblank_fastemit_clamp", "tdt", "tdt_no_zero", "tdt_fastemit_clamp"],
    ],
)
@pytest.mark.parametrize(
    "some", [slice(1, 3), pytest.param(slice(None), marks=pytest.mark.slow_if_interpreted)], ids=["two", "all"]
)
def test_known_answers(device, shared, name, some):
    known, keys = dict(np.load(shared / "vectors" / f"{name}.npz")), ["logits", "targets", "logit_lengths"]
    loss, gradient, *call = (torch.tensor(known.pop(key)[some]) for key in ["loss", "grad", *keys, "target_lengths"])
    renamed = {"fused_log_softmax": "softmax", "durations": "durations" if "tdt" in name else "big_blanks"}
    options = {renamed.get(key, key): value.tolist() for key, value in known.items()}
    found = run(Batch(call[0].double(), *call[1:], options.pop("blank")).to(device), **options)
    tolerance = 2e-5 if loss.dtype == torch.float32 else 1e-11
    assert_close(found, (loss.double(), gradient.double()), rtol=0, atol=tolerance)


@each_variant
def test_gradcheck(device, variant):
    batch = lattice_of([4, 3], [2, 1], 5, variant, torch.float64).to(device)
    logits = batch.scores.nan_to_num().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x: loss_of(x, *batch[1:], delay_penalty=0.2, **variant), logits, fast_mode=True
    )


def test_reductions_and_clamp_before_the_incoming_gradient(device):
    batch = lattice_of([5, 3], [2, 3], 4).to(device)
    true_losses, true_gradient = expected(batch, clamp=0.1)
    for reduction, share in [("sum", 1), ("mean", 0.5)]:
        logits = batch.scores.detach().requires_grad_()
        loss = pathsum.rnnt_loss(logits, *batch[1:], 0.1, reduction)
        (64 * loss).backward()
        assert loss.item() == pytest.approx(share * true_losses.sum().item())
        assert_close(logits.grad.cpu().double() / 64, share * true_gradient, rtol=0, atol=1e-6)


def test_modules_pass_their_options_on(device):
    options = {"reduction": "sum", "clamp": 0.1, "fastemit_lambda": 0.5, "delay_penalty": 0.2, "zero_infinity": True}
    for module, model in [
        (pathsum.nn.RNNTLoss(3, fused_log_softmax=False, **options), {"softmax": False}),
        (pathsum.nn.MultiblankRNNTLoss((2, 4), 3, 0.05, **options), VARIANTS["multiblank"]),
        (pathsum.nn.TDTLoss((0, 1, 3), 3, 0.05, **options), VARIANTS["tdt"]),
    ]:
        batch = lattice_of([4, 0], [2, 1], 5, model, blank=3).to(device)
        losses = module(batch.scores.requires_grad_(), *batch[1:4]), loss_of(*batch, **model, **options)
        assert_close(*[(loss, torch.autograd.grad(loss, batch.scores)) for loss in losses], rtol=0, atol=0)


@each_variant
def test_gradient_is_rounded_once_after_a_loss_scale(device, dtype, variant):
    batch, weights = lattice_of([5, 3], [2, 1], 37, variant, dtype, spread=4), torch.tensor([4096.0, -0.5])
    losses, gradient = run(batch.to(device), weights, **variant)
    true_losses, true_gradient = expected(batch, **variant)
    assert (losses.dtype, gradient.dtype) == (torch.promote_types(dtype, torch.float32), dtype)
    assert_close(losses.double(), true_losses, rtol=2e-6, atol=0)
    half_step = torch.finfo(dtype).eps / 2
    assert_close(gradient.double() / weights.view(2, 1, 1, 1), true_gradient, rtol=half_step + 1e-5, atol=2e-6)
    rare = (true_gradient[0, ..., :34] > 2e-8) & (true_gradient[0, ..., :34] < 1e-6)
    assert rare.any()
    assert_close(
        gradient[0, ..., :34][rare].double() / 4096, true_gradient[0, ..., :34][rare], rtol=half_step + 1e-4, atol=0
    )


@each_variant
def test_any_strides(device, variant):
    batch = lattice_of([4, 3], [2, 1], 24, variant).to(device)
    plain = run(batch, **variant)
    for logits in layouts(batch.scores):
        before = logits.clone()
        assert_close(run(batch._replace(scores=logits), **variant), plain, rtol=1e-6, atol=1e-6)
        assert_close(logits, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("vocabulary", [130, 4100])
def test_rows_of_several_blocks(device, vocabulary):
    check(lattice_of([3, 2], [2, 1], vocabulary), device)


@pytest.mark.parametrize("model", MODELS[:4], ids=str)
@pytest.mark.parametrize("vocabulary", [67, 129, 1025])
def test_rows_at_every_alignment(device, model, vocabulary):
    """The labels and the blanks lie in the columns before a row's first whole vector, and after its last."""
    batch = lattice_of([3], [3], vocabulary, model)._replace(targets=torch.tensor([[0, 2, vocabulary - 4]]))
    check(batch, device, fastemit_lambda=0.3, clamp=0.4, **model)


@pytest.mark.parametrize("inplace", [False, True])
def test_long_odd_rows_of_any_type_and_strides(device, dtype, inplace):
    batch = lattice_of([3, 1], [2, 1], 131, dtype=dtype, blank=1)
    true_losses, true_gradient = expected(batch)
    leaf = batch.scores.to(device).requires_grad_()
    for logits in [leaf * 1, *layouts(leaf)]:
        losses = loss_of(logits, *batch[1:], reduction="none", inplace=inplace)
        assert_close(losses.double().cpu(), true_losses, rtol=2e-6, atol=0)
        gradient = torch.autograd.grad(losses.sum(), leaf)[0].double().cpu()
        assert_close(gradient, true_gradient, rtol=torch.finfo(dtype).eps / 2 + 1e-5, atol=2e-6)


@pytest.mark.parametrize("vocabulary", [6, 129])
def test_tdt_takes_tokens_and_durations_apart(device, vocabulary):
    options = VARIANTS["tdt"] | {"fastemit_lambda": 0.3, "clamp": 0.2}
    batch = lattice_of([4, 3, 0], [2, 1, 1], vocabulary, options)
    true_losses, true_gradient = expected(batch, **options)
    leaf = batch.scores.to(device).requires_grad_()
    tokens, durations = leaf[..., :vocabulary], leaf[..., vocabulary:]
    for pair in [(tokens, durations), (tokens.contiguous(), durations.mT.contiguous().mT)]:
        losses = loss_of(pair, *batch[1:], reduction="none", **options)
        assert_close(losses.double().cpu(), true_losses, rtol=2e-6, atol=0)
        gradient = torch.cat(torch.autograd.grad(losses.sum(), pair), -1).cpu()
        assert (gradient - true_gradient).norm() <= 1e-5 * true_gradient.norm()
    loss = loss_of((tokens.detach(), durations), *batch[1:], reduction="sum", **options)
    assert_close(torch.autograd.grad(loss, durations)[0].cpu(), gradient[..., vocabulary:], rtol=1e-6, atol=1e-6)


@each_variant
@pytest.mark.parametrize("labels", [15, 16, 33])
def test_cells_and_strips_join_up(device, monkeypatch, variant, labels):
    if pathsum.kernels.backend(device) == "gpu":
        monkeypatch.setattr(pathsum.kernels.load("transducer", device), "MAX_LANES", 16 if device.type == "cpu" else 32)
    check(lattice_of([5], [labels], 6, variant), device, **variant)


@pytest.mark.parametrize("labels", [31, 32, 59, 60])
def test_halos_join_up(device, labels):
    check(lattice_of([9], [labels], 6), device)


@each_variant
@pytest.mark.parametrize(("frames", "labels"), [(400, 150), (12, 2500), (3000, 3), (30, 451), (30, 511), (30, 512)])
def test_full_sizes(native, variant, frames, labels):
    check(lattice_of([frames, frames // 3], [labels, labels // 2], 8, variant), native, **variant)


def test_the_longest_duration(native):
    check(lattice_of([70], [3], 5, {"big_blanks": (64,)}), native, big_blanks=(64,))


def test_padding_beyond_the_longest_utterance(device, dtype):
    logits = torch.zeros(1, 6, 4, 5, dtype=dtype, device=device, requires_grad=True)
    for targets in ([[1, 2, 0]], [[1, 2]], [[1, 2, 9, 9, 9]]):
        loss = pathsum.rnnt_loss(logits, targets, [4], [2])
        (gradient,) = torch.autograd.grad(loss, logits)
        assert loss.item() == pytest.approx(6 * math.log(5) - math.log(10))
        assert gradient[:, :4, :3].all()
        assert gradient.count_nonzero() == 4 * 3 * 5


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_no_path_leaves_the_neighbours_alone(device, zero_infinity):
    model = {"durations": (1, 2, 3)}
    batch = lattice_of([6, 2, 5, 0, 0], [2, 2, 1, 1, 0], 4, model)
    batch.scores[2, 0, 0] = -math.inf
    losses, gradient = run(
        batch.to(device), torch.tensor([1, math.inf, math.nan, 1, 1]), zero_infinity=zero_infinity, **model
    )
    assert losses[1:].tolist() == [0 if zero_infinity else math.inf] * 3 + [0]
    assert_close(gradient.double(), expected(batch, **model)[1], rtol=0, atol=1e-6)
    assert not gradient[1:].any()


@each_variant
def test_a_row_of_minus_infinity_has_no_arcs_and_no_gradient(device, variant):
    batch = lattice_of([5], [2], 6, variant)
    batch.scores[0, 1, 1] = -math.inf
    check(batch, device, **variant)
    assert not run(batch.to(device), **variant)[1][0, 1, 1].any()


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("model", MODELS[:4], ids=str)
def test_nan_stays_in_its_utterance(device, model, poison):
    batch = lattice_of([4, 3, 4], [2, 1, 2], 20, model)._replace(targets=torch.ones(3, 2).long())
    clean = run(batch.to(device), **model)
    batch.scores[1, 1, 1, -1] = batch.scores[2, 3, 0, 7] = poison
    losses, gradient = run(batch.to(device), zero_infinity=True, clamp=9.0, **model)
    assert losses.isnan().tolist() == [False, True, model.get("softmax", True)]
    assert gradient[1, :3, :2].isnan().all()
    assert gradient[1].count_nonzero() == gradient[1, :3, :2].numel()
    assert_close((losses[0], gradient[0]), (clean[0][0], clean[1][0]), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(0, 4, 2, 3), (2, 0, 1, 3)])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_empty_input(device, shape, reduction):
    logits, zeros = torch.zeros(shape, device=device, requires_grad=True), [0] * shape[0]
    loss = pathsum.rnnt_loss(logits, torch.zeros(shape[0], 0), zeros, zeros, reduction=reduction)
    assert loss.tolist() == (zeros if reduction == "none" else 0)
    assert torch.autograd.grad(loss.sum(), logits)[0].shape == shape


@each_variant
def test_every_run_gives_the_same_bits(native, variant):
    batch = lattice_of([90] * 6, [40] * 6, 50, variant).to(native)
    first = run(batch, **variant)
    for _ in range(5):
        assert_close(run(batch, **variant), first, rtol=0, atol=0)


def test_more_than_two_to_the_31_logits(gpu):
    logits = torch.randn(36, 300, 100, 2048, dtype=torch.float16, device=gpu)
    logits[-1] = 0
    batch = Batch(logits, torch.randint(2047, (36, 99)), torch.full((36,), 300), torch.full((36,), 99), -1)
    losses = loss_of(logits.requires_grad_(), *batch[1:], reduction="none")
    (gradient,) = torch.autograd.grad(losses.sum(), logits)
    assert losses[-1].item() == pytest.approx(2822.039, abs=1e-3)
    for b in range(36):
        alone = loss_of(own := logits[b : b + 1], *(part[b : b + 1] for part in batch[1:4]))
        assert alone == losses[b]
        assert torch.equal(torch.autograd.grad(alone, own)[0][0], gradient[b])
