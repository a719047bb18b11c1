"""CTC's values and gradients, against float64 and torch."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import pathsum
from pathsum._core.targets import TargetBatch
from pathsum.kernels.ctc.layout import CtcConfig
from pathsum.losses.ctc import ctc_operator
from tests.batches import Batch, batch_of, layouts, random_batch, seeds
from tests.reference import ctc as reference


def run(batch, weights=None, **options):
    """Each utterance's loss, and the gradient of their weighted sum."""
    scores = batch.scores.detach().requires_grad_()
    losses = pathsum.ctc_loss(scores, *batch[1:], "none", batch_first=True, **options)
    weights = torch.ones_like(losses) if weights is None else weights.to(losses)
    return losses.detach().cpu(), torch.autograd.grad(losses, scores, weights)[0].cpu()


def expected(batch, from_logits):
    losses, gradient = [], np.zeros(batch.scores.shape)
    for b, (scores, target) in enumerate(batch.utterances()):
        if from_logits:
            scores = torch.tensor(scores).log_softmax(-1).nan_to_num(-np.inf, None, -np.inf).numpy()
        loss, occupancy = reference.loss_and_occupancy(scores, target, batch.blank % scores.shape[1])
        losses.append(loss)
        gradient[b, : len(scores)] = (np.exp(scores) if from_logits and loss < np.inf else 0) - occupancy
    return torch.tensor(losses, dtype=torch.float64), torch.tensor(gradient)


def check(batch, device, from_logits=True, concatenated=False):
    losses, gradient = run((batch.concatenated() if concatenated else batch).to(device), from_logits=from_logits)
    true_losses, true_gradient = expected(batch, from_logits)
    tolerance = 1e-11 if batch.scores.dtype == torch.float64 else 1e-5
    assert_close(losses.double(), true_losses, rtol=tolerance / 5, atol=tolerance)
    assert (gradient - true_gradient).norm() <= tolerance * true_gradient.norm()
    assert not gradient[torch.arange(gradient.shape[1]) >= batch.frames[:, None]].any()


@pytest.mark.parametrize("seed", seeds(18))
def test_random_batches(device, interpreted, seed):
    batch = random_batch(seed, 20 if interpreted else 300)
    check(batch._replace(scores=batch.scores.double()) if seed % 5 == 4 else batch, device, seed % 4 < 2)


def test_equals_the_sum_over_every_path(device):
    batch = batch_of([5, 4, 5, 1], [2, 2, 3, 1], 3, dtype=torch.float64)
    sums = [np.logaddexp.reduce(reference.every_path(*utterance, 0)) for utterance in batch.utterances()]
    assert_close(run(batch.to(device))[0], -torch.tensor(sums), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("name", ["ctc", "ctc_blank_last", "ctc_unnormalised", "ctc_no_path"])
def test_known_answers(device, shared, name):
    known = {key: torch.tensor(value) for key, value in np.load(shared / "vectors" / f"{name}.npz").items()}
    from_logits = "logits" in known
    scores = known["logits" if from_logits else "log_probs"].double().to(device).requires_grad_()
    call = (scores, known["targets"], known["input_lengths"], known["target_lengths"], known["blank"].item())
    losses = pathsum.ctc_loss(*call, "none", from_logits=from_logits)
    found = {
        "loss": losses,
        "grad": torch.autograd.grad(losses.sum(), scores)[0],
        "loss_mean": pathsum.ctc_loss(*call, "mean", True, from_logits=from_logits),
        "occupancy": pathsum.ctc_occupancy(*call, from_logits=from_logits),
    }
    for key, value in found.items():
        assert_close(value.cpu(), known[key], rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("form", ["padded", "concatenated", "tuples", "unbatched", "unbatched row", "float targets"])
def test_stands_in_for_torch(device, form, reduction):
    logits = torch.randn(7, 3, 5, dtype=torch.float64, requires_grad=True)
    targets, frames, labels = torch.randint(1, 5, (3, 4)), torch.tensor([7, 5, 6]), torch.tensor([3, 0, 2])
    call = {
        "padded": (targets, frames, labels),
        "concatenated": (torch.cat([targets[0, :3], targets[2, :2]]).int(), frames.int(), labels.int()),
        "tuples": (targets, (7, 5, 6), (3, 0, 2)),
        "unbatched": (targets[0, :3], frames[0], labels[0]),
        "unbatched row": (targets[:1], (7,), (3,)),
        "float targets": (targets.float(), frames, labels),
    }[form]
    scores = (logits[:, 0] if "unbatched" in form else logits).log_softmax(-1)
    ours, theirs = (
        pathsum.ctc_loss(scores.to(device), *call, 0, reduction).cpu(),
        F.ctc_loss(scores, *call, 0, reduction),
    )
    assert_close(ours, theirs, rtol=1e-12, atol=1e-12)
    gradients = [torch.autograd.grad(loss.sum(), logits, retain_graph=True)[0] for loss in (ours, theirs)]
    assert_close(*gradients, rtol=1e-12, atol=1e-12)


def test_module_passes_its_options_on(device):
    batch = batch_of([6, 2], [2, 3], 4, blank=3).to(device)
    module = pathsum.nn.CTCLoss(3, "sum", True, from_logits=True, batch_first=True)
    assert module(*batch[:4]).item() == pytest.approx(expected(batch, True)[0][0].item())


@pytest.mark.parametrize("from_logits", [False, True])
def test_gradcheck(device, from_logits):
    scores = torch.randn(5, 2, 3, dtype=torch.float64, device=device, requires_grad=True)
    call = ([[1, 1], [2, 0]], [5, 3], [2, 1])
    assert torch.autograd.gradcheck(
        lambda x: pathsum.ctc_loss(x, *call, from_logits=from_logits), scores, fast_mode=True
    )


@pytest.mark.parametrize("from_logits", [False, True])
def test_gradient_is_rounded_once_after_a_loss_scale(device, dtype, from_logits):
    batch, weights = batch_of([12, 9], [5, 2], 37, dtype=dtype, spread=4), torch.tensor([4096.0, -0.5])
    losses, gradient = run(batch.to(device), weights, from_logits=from_logits)
    true_losses, true_gradient = expected(batch, from_logits)
    assert (losses.dtype, gradient.dtype) == (torch.promote_types(dtype, torch.float32), dtype)
    assert_close(losses.double(), true_losses, rtol=2e-6, atol=0)
    half_step = torch.finfo(dtype).eps / 2
    assert_close(gradient.double() / weights[:, None, None], true_gradient, rtol=half_step + 1e-5, atol=2e-6)
    if from_logits:
        rare = (true_gradient[0] > 1e-7) & (true_gradient[0] < 1e-5)
        assert rare.any()
        assert_close(gradient[0][rare].double() / 4096, true_gradient[0][rare], rtol=half_step + 1e-4, atol=0)


@pytest.mark.parametrize("from_logits", [False, True])
def test_any_strides(device, from_logits):
    batch = batch_of([7, 4], [3, 1], 24).to(device)
    plain = run(batch, from_logits=from_logits)
    strided = batch._replace(targets=batch.targets.T.contiguous().T, frames=batch.frames.repeat_interleave(2)[::2])
    for scores in layouts(batch.scores):
        before = scores.clone()
        assert_close(run(strided._replace(scores=scores), from_logits=from_logits), plain, rtol=1e-6, atol=1e-6)
        assert_close(scores, before, rtol=0, atol=0, equal_nan=True)
    check(batch.to("cpu")._replace(scores=batch.scores[:1, :1].cpu().expand(2, 7, 24)), device, from_logits)


def test_large_transposed_rows(device):
    batch = batch_of([17], [3], 1025)
    check(batch._replace(scores=batch.scores.mT.contiguous().mT), device)


@pytest.mark.parametrize("vocabulary", [65, 1025, 8200])
def test_rows_of_several_blocks(device, vocabulary):
    check(batch_of([5, 3], [2, 1], vocabulary, blank=-1), device)


@pytest.fixture
def small_tiles(device, monkeypatch):
    """Small tiles put every seam of the GPU kernels within the interpreter's reach."""
    if pathsum.kernels.backend(device) == "gpu":
        gpu = pathsum.kernels.load("ctc", device)
        monkeypatch.setattr(gpu, "WARP", 16)
        monkeypatch.setattr(gpu, "MAX_WARPS", 2)
        monkeypatch.setattr(gpu, "STRIP_WARPS", 2)
        monkeypatch.setattr(gpu, "WINDOWS", (32, 32))
        monkeypatch.setattr(gpu, "row_tile", lambda _: gpu.RowTile(8, 16, 16, 1))


@pytest.mark.parametrize("labels", [[15], [16], [27], [28, 27], [31], [32], [48, 3]], ids=str)
def test_halos_strips_and_windows_join_up(device, small_tiles, labels):
    check(batch_of([count * 3 // 2 for count in labels], labels, 6), device)


def test_concatenated_targets_of_very_different_lengths(device, small_tiles):
    """Among them an empty one, one of several strips, and one that is cut because it has more labels than frames."""
    check(batch_of([3, 44, 40, 9], [0, 30, 60, 2], 6), device, concatenated=True)


@pytest.mark.parametrize(("frames", "labels"), [([750, 600, 700], [200, 0, 500]), ([9] * 300, [1, 3, 0] * 100)])
def test_concatenated_targets_at_full_size_with_lengths_on_either_device(native, frames, labels):
    batch = batch_of(frames, labels, 32)
    check(batch, native, concatenated=True)
    joined = batch.concatenated().to(native)
    assert_close(run(joined._replace(labels=batch.labels)), run(joined), rtol=1e-6, atol=1e-6)


def test_concatenated_targets_take_only_the_room_that_they_fill(device, monkeypatch):
    states, new_state = [], CtcConfig.new_state
    monkeypatch.setattr(CtcConfig, "new_state", lambda *call: states.append(new_state(*call)) or states[-1])
    batch = batch_of([9, 9, 9], [4, 1, 0], 4).to(device)
    run(batch), run(batch.concatenated())
    assert len(states[0]) - len(states[1]) == (3 * 4 - 5) * (9 + 2)


def test_nan_in_an_early_strip_reaches_the_loss(device, small_tiles):
    """At the last frame it has no time to travel along the target."""
    batch = batch_of([55, 55], [50, 50], 4)._replace(targets=torch.tensor([[3] + [1, 2] * 24 + [1]] * 2))
    batch.scores[1, -1, 3] = math.nan
    assert pathsum.ctc_loss(*batch.to(device), "none", batch_first=True).isnan().tolist() == [False, True]


def test_more_strips_than_the_gpu_runs_at_once(gpu):
    one = batch_of([1300, 900], [1100, 700], 30)
    many = Batch(*(torch.cat([part] * 200) for part in one[:4]), one.blank)
    for found, alone in zip(run(many.to(gpu)), run(one.to(gpu)), strict=True):
        assert torch.equal(found.unflatten(0, (200, 2)), alone.expand(200, *alone.shape))


@pytest.mark.parametrize(
    ("frames", "labels", "vocabulary"),
    [(750, 200, 32), (400, 80, 1024), (400, 60, 8192), (4000, 1000, 512), (9, 3, 300_000)],
)
def test_full_sizes(native, frames, labels, vocabulary):
    check(batch_of([frames, frames * 2 // 3], [labels, labels // 2], vocabulary), native)


@pytest.mark.slow
def test_five_thousand_labels(native):
    check(batch_of([6000, 4000], [5000, 2500], 40), native)


@pytest.mark.parametrize("labels", [59, 60, 63, 111, 112, 115, 116, 227, 228, 240, 451, 452, 547, 548, 2048])
def test_lengths_at_the_edges_of_tiles(native, labels):
    check(batch_of([labels * 5 // 4, labels * 3 // 2], [labels, labels - 1], 30), native)


def test_scores_far_from_zero_keep_their_digits(device):
    batch = batch_of([12, 12], [4, 5], 6, spread=30)
    check(batch, device, from_logits=False)
    batch.scores[0] += 1e6
    batch.scores[1, 3] = torch.finfo(torch.float32).min
    check(batch, device)


@pytest.mark.parametrize("mask", [-1e4, -1e9, -1e30])
def test_a_path_forced_through_a_masked_score_stays_finite(device, mask):
    batch = batch_of([12], [3], 6)
    batch.scores[..., batch.targets[0, 1]] = mask
    losses, gradient = run(batch.to(device), from_logits=True)
    assert_close(losses.double(), expected(batch, True)[0], rtol=1e-6, atol=0)
    assert gradient.isfinite().all()


def test_tiny_occupancies_are_right_to_their_own_scale(device):
    """Behind `probs.log()` each is divided by a tiny probability, so an absolute error would explode."""
    batch = batch_of([10], [3], 5, spread=8)
    occupancy = pathsum.ctc_occupancy(*batch.to(device), batch_first=True).cpu().double()
    assert_close(occupancy, -expected(batch, False)[1], rtol=2e-5, atol=1e-30)
    assert not occupancy.signbit().any()


def test_alpha_and_beta_give_the_same_total_at_every_frame(device, interpreted):
    """A frame's mass is its sum of alpha × beta, over the total that alpha ends with."""
    frames = 30 if interpreted else 2000
    batch = batch_of([frames] * 2, [frames // 4, 3], 9).to(device)
    config = CtcConfig(*batch.scores.shape, frames // 4, 2 * (frames // 4 + 1), 0, True, True, "sum", False, True)
    _, (state,) = ctc_operator([batch.scores], [], TargetBatch(*batch[1:4]), config)
    masses = state[slice(*config.offsets()[2:4])].view(2, frames)
    assert_close(masses, masses.new_ones(2, frames), rtol=1e-5, atol=0)


def test_the_small_gradient_of_a_confident_model(device, interpreted):
    frames = 30 if interpreted else 2000
    batch = batch_of([frames], [frames // 4], 32)
    path = reference.best_path(*next(batch.utterances()), 0)[1]
    batch.scores[0, range(frames), path] += 8
    check(batch, device)


@pytest.mark.parametrize(
    ("probs", "target", "loss", "gradient"),
    [
        ([[1 / 3] * 3] * 2, [1], math.log(3), [-1 / 3, -2 / 3, 0]),
        ([[1 / 3] * 3] * 2, [1, 1], math.inf, [0, 0, 0]),
        ([[1 / 4] * 4] * 3, [], 3 * math.log(4), [-1, 0, 0, 0]),
        ([[1 / 2, 1 / 2, 0]] * 2, [1], math.log(4 / 3), [-1 / 3, -2 / 3, 0]),
    ],
    ids=["true gradient", "cannot fit", "empty target", "score of -inf"],
)
def test_cases_that_torch_got_wrong(device, probs, target, loss, gradient):
    scores = torch.tensor(probs, device=device).log().requires_grad_()
    found = pathsum.ctc_loss(scores, target, len(probs), len(target))
    found.backward()
    assert found.item() == pytest.approx(loss)
    assert_close(scores.grad.cpu(), torch.tensor([gradient] * len(probs), dtype=torch.float32))


def test_a_target_longer_than_cudnn_takes(native):
    loss = pathsum.ctc_loss(torch.zeros(600, 3, device=native), [1, 2] * 150, 600, 300, 0, "sum", from_logits=True)
    assert loss.item() == pytest.approx(600 * math.log(3) - math.log(math.comb(900, 600)), rel=1e-6)


def test_every_run_gives_the_same_bits(native):
    batch = batch_of([200] * 8, [80] * 8, 3)._replace(targets=torch.tensor([[1, 2] * 40] * 8)).to(native)
    first = run(batch, from_logits=True)
    for _ in range(10):
        assert_close(run(batch, from_logits=True), first, rtol=0, atol=0)


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_no_path_leaves_the_neighbours_alone(device, zero_infinity):
    batch = batch_of([6, 2, 6, 0, 0], [2, 3, 2, 1, 0], 4)
    batch.scores[2, 3] = -math.inf
    weights = torch.tensor([1, math.inf, math.nan, 1, 1])
    losses, gradient = run(batch.to(device), weights, from_logits=True, zero_infinity=zero_infinity)
    assert losses[1:].tolist() == [0 if zero_infinity else math.inf] * 3 + [0]
    assert_close(gradient.double(), expected(batch, True)[1], rtol=0, atol=1e-6)
    assert not gradient[1:].any()


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("from_logits", [False, True])
def test_nan_stays_in_its_utterance(device, poison, from_logits):
    batch = batch_of([9, 6, 7], [3, 2, 2], 20)._replace(targets=torch.tensor([[1, 2, 3]] * 3))
    clean = run(batch.to(device), from_logits=from_logits)
    batch.scores[1, 5, 1] = batch.scores[2, 0, 19] = poison
    losses, gradient = run(batch.to(device), from_logits=from_logits, zero_infinity=True)
    assert losses.isnan().tolist() == [False, True, from_logits]
    assert gradient[1, :6].isnan().all()
    assert not gradient[1, 6:].any()
    assert_close((losses[0], gradient[0]), (clean[0][0], clean[1][0]), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(4, 0, 3), (0, 2, 3), (0, 0, 3)])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_empty_input(device, shape, reduction):
    scores, zeros = torch.zeros(shape, device=device, requires_grad=True), [0] * shape[1]
    for targets in (torch.zeros(shape[1], 0), []):
        loss = pathsum.ctc_loss(scores, targets, zeros, zeros, 0, reduction, from_logits=True)
        assert loss.tolist() == (zeros if reduction == "none" else 0)
        assert torch.autograd.grad(loss.sum(), scores)[0].shape == shape


def test_offsets_past_two_to_the_31(gpu):
    scores = torch.zeros(700, 100, 2**15, dtype=torch.float16, device=gpu, requires_grad=True)
    losses = pathsum.ctc_loss(scores, [[5, 9]] * 100, [700] * 100, [2] * 100, 0, "none", from_logits=True)
    (gradient,) = torch.autograd.grad(losses.sum(), scores)
    assert_close(losses.cpu(), torch.full((100,), 700 * math.log(2**15) - math.log(math.comb(702, 4))))
    assert torch.equal(gradient[:, 0], gradient[:, -1])
    assert gradient[-1, -1, 0].item() == pytest.approx(2**-15 - 698 / 702, abs=1e-3)
