"""The pruned recipe against known answers, and against the full loss on the same lattice."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import pathsum
from pathsum.losses.transducer.ranges import _widened_ranges
from tests.batches import layouts
from tests.lattices import lattice_of, run
from tests.reference import transducer as reference
from tests.tracing import captured, compiled, host_syncs, launches_and_waits

TRANSCRIPTS = ("targets", "logit_lengths", "target_lengths")


def case_of(shared, name, device):
    return {
        key: torch.tensor(value, device=device) for key, value in np.load(shared / "vectors" / f"{name}.npz").items()
    }


def options_of(case):
    return {
        key: case[key].item() for key in ("blank", "lm_only_scale", "am_only_scale", "delay_penalty") if key in case
    }


def simple(am, lm, *transcripts, blank=-1, **options):
    leaves = [each.detach().requires_grad_() for each in (am, lm)]
    losses, occupancy = pathsum.simple_rnnt_loss(
        *leaves, *transcripts, blank, reduction="none", return_occupancy=True, **options
    )
    return [losses.detach(), *torch.autograd.grad(losses.sum(), leaves), occupancy]


def pruned(logits, targets, *rest, blank=-1, **options):
    leaf = logits.detach().requires_grad_()
    losses = pathsum.pruned_rnnt_loss(leaf, targets, *rest, blank, reduction="none", **options)
    return losses.detach(), torch.autograd.grad(losses.sum(), leaf)[0]


@pytest.mark.parametrize(
    "name", ["simple", "simple_smoothed_am", "simple_smoothed_lm", "simple_smoothed_lm_delay_penalty"]
)
def test_known_simple_losses_and_ranges(device, shared, name):
    case = case_of(shared, name, device)
    transcripts, frames, labels = [case[key] for key in TRANSCRIPTS], case["logit_lengths"], case["target_lengths"]
    case["am"][torch.arange(case["am"].shape[1], device=device) >= frames[:, None]] = math.nan
    case["lm"][torch.arange(case["lm"].shape[1], device=device) > labels[:, None]] = math.nan
    occupancy = torch.stack([case["blank_occupancy"], case["label_occupancy"]], 3)
    for dtype, error in [(torch.float64, 1e-10), (torch.float32, 1e-5)]:
        found = simple(case["am"].to(dtype), case["lm"].to(dtype), *transcripts, **options_of(case))
        known = [each.to(dtype) for each in (case["loss"], case["grad_am"], case["grad_lm"], occupancy)]
        assert_close(found, known, rtol=error, atol=error)
    if "ranges" in case:
        assert_close(pathsum.prune_ranges(found[3], frames, labels, case["s_range"].item()), case["ranges"])


@pytest.mark.parametrize("name", ["pruned", "pruned_delay_penalty"])
def test_known_pruned_losses(device, interpreted, shared, name):
    case = case_of(shared, name, device)
    for logits in [case["logits"], *([] if interpreted else layouts(case["logits"]))]:
        found = pruned(
            logits, case["targets"], case["ranges"], case["logit_lengths"], case["target_lengths"], **options_of(case)
        )
        assert_close(found, (case["loss"].float(), case["grad"].float()), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("spread", [1, 150])
def test_the_simple_loss_is_exact_even_where_the_product_underflows(device, interpreted, spread):
    frames, labels, vocabulary = (3, 2, 5) if interpreted else (11, 6, 300)
    am, lm = spread * torch.randn(1, frames, vocabulary), spread * torch.randn(1, labels + 1, vocabulary)
    am[0, 0, 1], lm[0, 1, 2] = -math.inf, -math.inf
    target = torch.randint(3, vocabulary - 1, (1, labels))
    loss, gradient = reference.loss_and_gradient((am.double()[0, :, None] + lm[0]).numpy(), target[0].tolist(), -1)
    found = [each[0].cpu().double() for each in simple(am.to(device), lm.to(device), target, [frames], [labels])]
    assert found[0] == pytest.approx(loss, rel=1e-6)
    assert_close(found[1:3], [torch.tensor(gradient.sum(axis)) for axis in (1, 0)], rtol=0, atol=4e-6 * spread)


def test_the_simple_loss_over_several_tiles(device, dtype):
    frames, labels, options = [35, 2, 0], [3, 33, 1], {"delay_penalty": 0.1}
    am, lm = torch.randn(3, 70, 35).mT.to(dtype), torch.randn(3, 34, 70).to(dtype)
    targets = torch.randint(69, (3, 33))
    losses, gradient = np.zeros(3), np.zeros((3, 35, 34, 70))
    for b, (t, u) in enumerate(zip(frames, labels, strict=True)):
        am[b, t:] = lm[b, u + 1 :] = math.nan
        logits = (am[b, :t, None].double() + lm[b, : u + 1]).numpy()
        losses[b], gradient[b, :t, : u + 1] = reference.loss_and_gradient(
            logits, targets[b, :u].tolist(), -1, **options
        )
    found = simple(am.to(device), lm.to(device), targets, frames, labels, **options)
    true = [torch.tensor(each) for each in (losses, gradient.sum(2), gradient.sum(1))]
    assert_close([each.cpu() for each in found[:3]], [true[0].to(found[0].dtype), true[1].to(dtype), true[2].to(dtype)])


@pytest.mark.parametrize("scales", [(0.25, 0.25), (0.5, 0.5)])
def test_smoothing_equals_its_formula(device, scales):
    am, lm = (torch.randn(1, size, 6, dtype=torch.float64, requires_grad=True) for size in (4, 3))
    (lm_only, am_only), transcripts = scales, ([[1, 2]], [4], [2])
    logprobs = (1 - sum(scales)) * (am[:, :, None] + lm[:, None]).log_softmax(3) + lm_only * lm.log_softmax(2)[:, None]
    logprobs += am_only * (am + lm.softmax(2).mean((0, 1)).log()).log_softmax(2)[:, :, None]
    loss, gradient = reference.loss_and_gradient(logprobs[0].detach().numpy(), [1, 2], -1, softmax=False)
    found = simple(am.to(device), lm.to(device), *transcripts, lm_only_scale=lm_only, am_only_scale=am_only)
    assert found[0].item() == pytest.approx(loss, rel=1e-12)
    true = torch.autograd.grad(logprobs, (am, lm), torch.tensor(gradient)[None])
    assert_close([each.cpu() for each in found[1:3]], list(true))


def test_low_precision_settings_do_not_reach_the_simple_loss(native):
    call = (
        torch.randn(2, 40, 256, device=native),
        torch.randn(2, 9, 256, device=native),
        torch.ones(2, 8),
        [40, 9],
        [8, 3],
    )
    expected = simple(*call)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(native.type, torch.bfloat16):
            assert_close(simple(*call), expected, rtol=1e-5, atol=1e-5)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_nan_a_void_row_and_a_bad_label_stay_in_their_utterance(device):
    am, lm = torch.randn(2, 4, 3, 5, device=device)
    call, options = [torch.ones(4, 2), [3] * 4, [2] * 4], {"lm_only_scale": 0.25}
    sound = simple(am, lm, *call, **options)
    am[1, 1, 0], lm[2, 1], call[0][3, 1] = math.nan, -math.inf, 7
    with pytest.raises(ValueError, match=r"targets\[3, 1\] is 7, but the vocabulary has 5"):
        simple(am, lm, *call)
    found = simple(am, lm, *call, **options, validate=False)
    assert_close([each[0] for each in found], [each[0] for each in sound])
    np.testing.assert_equal(found[0][1:].tolist(), [math.nan, math.inf, math.nan])
    assert not any(each[2].any() for each in found[1:])


def test_a_range_over_all_labels_gives_the_full_loss(device, interpreted, dtype):
    batch = lattice_of(*([3, 1], [2, 0], 5) if interpreted else ([19, 1, 0, 7], [17, 0, 0, 9], 40), dtype=dtype).to(
        device
    )
    options = {"fastemit_lambda": 0.1, "clamp": 0.3, "delay_penalty": 0.05}
    occupancy = torch.rand(*batch.scores.shape[:3], 2, device=device)
    ranges = pathsum.prune_ranges(occupancy, batch.frames, batch.labels, 99)
    found = pruned(batch.scores, batch.targets, ranges, batch.frames, batch.labels, **options)
    assert_close([each.cpu() for each in found], run(batch, **options))


@pytest.mark.parametrize("least_frames", [1, 8])
def test_random_ranges_keep_a_path(least_frames):
    frames, labels = torch.randint(least_frames, 13, (200,)), torch.randint(16, (200,))
    ranges = pathsum.prune_ranges(torch.rand(200, 12, 16, 2), frames, labels, 3)
    starts, most = ranges[..., 0], ranges.shape[2] - 1
    assert most == max(2, (labels / frames).ceil().max())
    assert (starts[:, 0] == 0).all()
    assert ((starts.diff(dim=1) >= 0) & (starts.diff(dim=1) <= most)).all()
    assert torch.equal(starts[torch.arange(200), frames - 1], (labels - most).clamp(0))


@pytest.mark.parametrize("width", [2, 5])
def test_ranges_equal_the_reference(device, dtype, width):
    """Sixteenths add up exactly, and tie often."""
    frames, labels = [140, 45, 1, 0], [39, 20, 1, 3]
    occupancy = torch.randint(16, (4, 140, 40, 2)) / 16
    occupancy[0, :, :, 0] += 2 * (torch.arange(40) == torch.arange(140)[:, None] // 18 * 5)
    found = pathsum.prune_ranges(occupancy.to(device, dtype), frames, labels, width)
    for b, (t, u) in enumerate(zip(frames, labels, strict=True)):
        starts = reference.range_starts(occupancy[b, :t, : u + 1].double().numpy(), width)
        assert found[b, :t].tolist() == [list(range(start, start + width)) for start in starts]
    assert 0 <= found.min() <= found.max() < 40


def test_the_kernel_reports_the_width_that_each_utterance_needs(device):
    """The public function takes this way only for lengths on a GPU."""
    occupancy, frames = torch.zeros(3, 4, 9, 2, device=device), torch.tensor([4, 2, 0], device=device)
    for labels, width, are_valid in [([8, 4, 8], 3, True), ([8, 7, 0], 5, True), ([9, 7, 0], 5, False)]:
        found = _widened_ranges(occupancy, frames, torch.tensor(labels, device=device), 3)
        assert (found[0].shape[2], found[1]) == (width, are_valid)


def recipe(encoder, predictor, targets, frames, labels, width=3, **options):
    scales = {"lm_only_scale": 0.25, "am_only_scale": 0.1}
    first, occupancy = pathsum.simple_rnnt_loss(
        encoder, predictor, targets, frames, labels, -1, return_occupancy=True, **scales, **options
    )
    ranges = pathsum.prune_ranges(occupancy, frames, labels, width, **options)
    logits = torch.add(*pathsum.prune(encoder, predictor, ranges, **options)).tanh()
    return first, pathsum.pruned_rnnt_loss(logits, targets, ranges, frames, labels, -1, **options)


def batch_on(device, frames, labels, dtype=torch.float32):
    leaves = [torch.randn(len(frames), size, 5, dtype=dtype, device=device) for size in (max(frames), max(labels) + 1)]
    return [*leaves, *lattice_of(frames, labels, 5).to(device)[1:4]]


def trained(function, batch, **options):
    leaves = [each.detach().requires_grad_() for each in batch[:2]]
    losses = function(*leaves, *batch[2:], **options)
    return [*(loss.detach() for loss in losses), *torch.autograd.grad(sum(losses), leaves)]


def test_gradcheck(native):
    batch = batch_on(native, [5, 3], [4, 2], torch.float64)
    assert torch.autograd.gradcheck(
        lambda *leaves: recipe(*leaves, *batch[2:]), [e.requires_grad_() for e in batch[:2]]
    )


def test_compiles_as_one_graph(native):
    batch = batch_on(native, [9, 5], [6, 2])
    assert_close(trained(compiled(recipe, native, builds=False), batch), trained(recipe, batch))


def test_syncs_graph_capture_and_the_same_bits(gpu):
    torch.use_deterministic_algorithms(False)
    batch, other = batch_on(gpu, [400, 300] * 8, [90, 40] * 8), batch_on(gpu, [170, 400] * 8, [20, 90] * 8)
    first = trained(recipe, batch)
    for validate in (True, False):
        with host_syncs() as syncs:
            again = trained(recipe, batch, validate=validate)
        assert len(syncs) == 2 * validate
        assert_close(again, first, rtol=0, atol=0)
    replay = captured(lambda: trained(recipe, batch))
    for held, new in zip(batch, other, strict=True):
        held.copy_(new)
    assert_close(replay(), trained(recipe, other))


def test_the_host_waits_only_after_a_loss_is_queued(gpu):
    am, lm, targets, *lengths = batch_on(gpu, [9, 5], [6, 2])
    on_host, logits = [each.cpu() for each in lengths], torch.randn(2, 9, 3, 5, device=gpu)
    occupancy = simple(am, lm, targets, *lengths)[3]
    ranges = pathsum.prune_ranges(occupancy, *lengths, 3)
    for call in [
        lambda: pathsum.simple_rnnt_loss(am, lm, targets, *lengths, -1),
        lambda: pathsum.pruned_rnnt_loss(logits, targets, ranges, *lengths, -1),
        lambda: pathsum.joint_rnnt_loss(am, lm, logits[0, :5, 0], None, targets, *lengths, -1, ranges=ranges),
    ]:
        call()
        with launches_and_waits() as steps:
            call()
        assert steps[steps.index("wait") - 1 :] == ["recursion_kernel", "wait"]
    with launches_and_waits() as steps:
        pathsum.prune_ranges(occupancy, *on_host, 3)
    assert steps == ["ranges_kernel"]


def test_empty_targets_frames_and_batches(native):
    zeros = torch.zeros(1, 3, 4, device=native)
    assert [loss.item() for loss in recipe(zeros, zeros[:, :1], [[]], [3], [0])] == pytest.approx([3 * math.log(4)] * 2)
    assert [loss.item() for loss in recipe(zeros[:, :0], zeros, [[1, 1]], [0], [0])] == [0, 0]
    assert [loss.item() for loss in recipe(zeros[:0], zeros[:0], torch.zeros(0, 2), [], [])] == [0, 0]


@pytest.mark.parametrize("validate", [True, False])
def test_too_many_labels_for_the_range_widen_it(native, validate):
    batch = [torch.zeros(1, 2, 4, device=native), torch.zeros(1, 8, 4, device=native), [[1] * 7], [2], [7]]
    assert pathsum.prune_ranges(simple(*batch)[3], [2], [7], 3, validate=validate).shape == (1, 2, 5)
    assert [loss.item() for loss in recipe(*batch, validate=validate)] == pytest.approx([10.39721, 11.78350], abs=1e-4)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="a whole graph cannot have a size that depends on values")
@pytest.mark.parametrize("builds", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["traced", "built"])
def test_compiled_code_widens_the_range_too(native, builds):
    fast = compiled(recipe, native, builds)
    for frames, labels in [([9, 2], [3, 7]), ([9, 8], [3, 7]), ([3, 12, 5], [11, 0, 2])]:
        batch = batch_on(native, frames, labels)
        found = trained(fast, batch)
        assert found[1].isfinite()
        assert_close(found, trained(recipe, batch))


def test_ranges_that_are_too_narrow_are_bad_input(device):
    call = torch.zeros(2, 2, 3, 4, device=device), [[1] * 7] * 2, [[[0, 1, 2]] * 2] * 2, [2, 2], [2, 7]
    with pytest.raises(ValueError, match="width of 3, but utterance 1 has 7 labels in 2 frames, and needs 5"):
        pruned(*call)
    assert pruned(*call, validate=False)[0].isnan().tolist() == [False, True]
    losses, gradient = pruned(*call, zero_infinity=True)
    assert losses.tolist() == pytest.approx([4 * math.log(4) - math.log(3), 0])
    assert not gradient[1].any()


def test_a_position_that_the_predictor_lacks_is_nan_without_validation():
    gathered = pathsum.prune(torch.zeros(1, 2, 1), torch.ones(1, 2, 1), [[[0, 1], [1, 2]]], validate=False)[1]
    np.testing.assert_equal(gathered.flatten().tolist(), [1, 1, 1, math.nan])


def test_a_bad_length_reaches_every_loss_that_shares_its_unigram(native):
    call = *torch.randn(2, 2, 3, 5, device=native), torch.ones(2, 2), [3, 3], [2, 9]
    assert simple(*call, validate=False)[0].isnan().tolist() == [False, True]
    assert simple(*call, am_only_scale=0.1, validate=False)[0].isnan().all()


def test_bad_arguments():
    logits, zeros, call = torch.zeros(2, 2, 2, 4), torch.zeros(2, 3, 4), ([2, 2], [2, 2])
    ranges, targets = torch.tensor([[[0, 1], [1, 2]], [[0, 1], [1, 3]]]), [[1, 1]] * 2
    for bad, message in [
        (
            lambda: pathsum.pruned_rnnt_loss(logits, targets, ranges, *call, 0),
            r"ranges\[1, 1\] is \[1, 3\], but must count",
        ),
        (lambda: pathsum.pruned_rnnt_loss(logits, targets, ranges[:, :1], *call, 0), "ranges must be 2×2×2"),
        (
            lambda: pathsum.prune(zeros[:, :2], zeros, ranges),
            r"ranges\[1, 1, 1\] is 3, but predictor_out has 3 positions",
        ),
        (
            lambda: pathsum.prune_ranges(logits[..., :2], *call, 2),
            r"target_lengths\[0\] is 2, but occupancy has room for 1",
        ),
        (lambda: pathsum.prune_ranges(logits[..., :2], *call, 1), "width is 1"),
        (lambda: pathsum.simple_rnnt_loss(zeros, zeros[..., :3], targets, *call, 0), r"lm must be 2×\(U\+1\)×4"),
        (
            lambda: pathsum.simple_rnnt_loss(zeros, zeros, targets, *call, 0, lm_only_scale=1, am_only_scale=0.5),
            "add up to 1.5",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            bad()
    assert pruned(logits, targets, ranges, *call, validate=False)[0].isnan().tolist() == [False, True]
