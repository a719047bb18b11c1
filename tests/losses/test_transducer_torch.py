"""The transducers among torch's machinery: writing in place, autocast, compilation and graphs."""

import runpy
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pathsum
from pathsum.kernels.transducer.layout import TransducerConfig
from pathsum.losses.transducer.op import transducer_loss
from tests.batches import layouts
from tests.lattices import VARIANTS, lattice_of, loss_of, run
from tests.tracing import captured, check_operator, compiled

each_variant = pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)


def step(batch, function=loss_of, **options):
    leaf = batch.scores.detach().requires_grad_()
    loss = function(leaf * 1, *batch[1:], **options)
    return loss.detach(), torch.autograd.grad(loss, leaf)[0]


@each_variant
def test_in_place_leaves_the_same_gradient_in_the_logits(device, interpreted, variant):
    batch = lattice_of(*([4, 3], [2, 1], 24) if interpreted else ([60, 31], [20, 9], 133), variant).to(device)
    expected = run(batch, **variant)[1]
    leaf = batch.scores.requires_grad_()
    for logits in [leaf * 1, *layouts(leaf)]:
        loss = loss_of(logits, *batch[1:], reduction="sum", inplace=True, **variant)
        assert_close(logits, leaf, rtol=0, atol=0, equal_nan=True)
        assert_close(torch.autograd.grad(loss, leaf)[0].cpu(), expected, rtol=1e-5, atol=1e-6)
        assert_close(logits.detach().cpu(), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: x, "a leaf"),
        (lambda x: x.transpose(1, 2), "a leaf, or a view of one"),
        (lambda x: (x * 1)[:, :1].expand(1, 3, 3, 4), "share memory"),
        (lambda x: (x * 1).as_strided((1, 3, 3, 4), (0, 12, 2, 1)), "share memory"),
        (lambda x: x.tanh(), "TanhBackward0, which made them, needs them"),
        (lambda x: x.log_softmax(-1)[..., :3], "LogSoftmaxBackward0, which made them"),
    ],
)
def test_in_place_is_refused_at_once_where_unsafe(make, message):
    with pytest.raises(RuntimeError, match=message):
        loss_of(make(torch.randn(1, 3, 3, 4, requires_grad=True)), [[0, 1]], [3], [2], inplace=True)


def test_in_place_never_gives_a_wrong_gradient(device):
    leaf, call = torch.randn(1, 3, 3, 4, device=device, requires_grad=True), ([[0, 1]], [3], [2])
    logits = leaf * 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        (logits.square().sum() + loss_of(logits, *call, inplace=True)).backward()
    with pytest.raises(RuntimeError, match="without create_graph"):
        torch.autograd.grad(loss_of(leaf * 1, *call, inplace=True), leaf, create_graph=True)
    with pytest.raises(RuntimeError, match="checkpointing"):
        checkpoint(lambda x: loss_of(x * 1, *call, inplace=True), leaf, use_reentrant=False)
    logits = leaf * 1
    loss = loss_of(logits, *call, inplace=True) + logits.square().sum()
    (found,) = torch.autograd.grad(loss, leaf, retain_graph=True)
    assert_close(found, torch.autograd.grad(loss_of(leaf, *call), leaf)[0] + 2 * leaf)
    loss = loss_of(leaf * 1, *call, inplace=True)
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="one backward pass"):
        loss.backward()


def test_without_a_gradient_nothing_is_overwritten(device):
    batch = lattice_of([4], [2], 5).to(device)
    before, with_gradient = batch.scores.clone(), step(batch)[0]
    with torch.inference_mode():
        assert loss_of(*batch, inplace=True) == with_gradient
    assert torch.equal(batch.scores, before)


def test_no_second_derivative(device):
    batch = lattice_of([3], [1], 4).to(device)
    (gradient,) = torch.autograd.grad(
        loss_of(batch.scores.requires_grad_(), *batch[1:]), batch.scores, create_graph=True
    )
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.square().sum().backward()


def test_autocast(device):
    batch, layer = lattice_of([4], [2], 8).to(device), torch.nn.Linear(8, 8, device=device)
    gradients = []
    for cast, inplace in [(torch.Tensor.float, False), (torch.Tensor.half, True)]:
        with torch.autocast(device.type, torch.float16):
            loss = loss_of(cast(layer(batch.scores)), *batch[1:], inplace=inplace)
        assert loss.dtype == torch.float32
        gradients.append(torch.autograd.grad(loss, layer.weight))
    assert_close(*gradients, atol=1e-3, rtol=1e-3)


@each_variant
@pytest.mark.parametrize("builds", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["traced", "built"])
def test_compiles_as_one_graph(native, variant, builds):
    def model(logits, *call):
        return loss_of(2 * logits, *call, clamp=0.5, fastemit_lambda=0.1, inplace=True, **variant)

    fast = compiled(model, native, builds)
    for frames, labels in [([9, 5], [3, 2]), ([12, 7, 8], [20, 2, 0])]:
        batch = lattice_of(frames, labels, 7, variant).to(native)
        assert_close(step(batch, fast), step(batch, model))


def test_a_module_compiles(native):
    batch, module = lattice_of([9, 5], [3, 2], 7).to(native), pathsum.nn.RNNTLoss(delay_penalty=0.1)
    assert_close(step(batch, compiled(lambda *call: module(*call[:4]), native)), step(batch, delay_penalty=0.1))


@each_variant
def test_opcheck(native, variant):
    batch = lattice_of([6, 4], [2, 1], 6, variant).to(native)
    config = TransducerConfig(3, 6, 5, **variant, reduction="mean", needs_grad=True)
    check_operator(transducer_loss, [batch.scores.nan_to_num()], [batch.targets], batch[1:4], config)


@pytest.mark.parametrize("source", ["pruned", "joiner"])
def test_opcheck_of_the_other_sources(native, source):
    batch = lattice_of([6, 4], [2, 1], 6).to(native)
    shapes = {"pruned": [(2, 6, 3, 6)], "joiner": [(2, 6, 8), (2, 3, 8), (6, 8), (6,)]}[source]
    node_ids_or_seed = torch.arange(36, dtype=torch.int32) if source == "pruned" else torch.tensor([1, 2])
    inputs, constants = (
        [torch.randn(shape, device=native) for shape in shapes],
        [batch.targets, node_ids_or_seed.to(native)],
    )
    check_operator(
        transducer_loss, inputs, constants, batch[1:4], TransducerConfig(3, 6, 5, needs_grad=True, source=source)
    )


@each_variant
def test_cuda_graph_replays_on_new_values(gpu, variant):
    batch, other = (lattice_of(*sizes, 12, variant).to(gpu) for sizes in [([40, 30], [9, 4]), ([17, 40], [2, 9])])
    replay = captured(lambda: step(batch, inplace=True, **variant))
    for held, new in zip(batch[:4], other[:4], strict=True):
        held.copy_(new)
    assert_close(replay(), step(other, **variant), rtol=0, atol=0)


@pytest.mark.parametrize("make", [lambda x: (x[..., :6], x[..., 6:]), lambda x: x.split(6, -1)], ids=["slice", "split"])
@pytest.mark.parametrize("copies", [False, True])
def test_in_place_over_two_tensors(device, make, copies):
    variant = VARIANTS["tdt"]
    batch = lattice_of([4, 3], [2, 1], 6, variant).to(device)
    expected, leaf = run(batch, **variant)[1], batch.scores.requires_grad_()
    pair = [part.mT.contiguous().mT if copies else part for part in make(leaf * 1)]
    loss = loss_of(pair, *batch[1:], reduction="sum", inplace=True, **variant)
    assert_close(torch.autograd.grad(loss, leaf)[0].cpu(), expected, rtol=1e-5, atol=1e-6)
    assert_close(torch.cat([part.detach() for part in pair], -1).cpu(), expected, rtol=1e-5, atol=1e-6)


def test_in_place_is_refused_for_two_tensors_that_are_unsafe():
    leaf = torch.randn(1, 3, 3, 6, requires_grad=True)
    logits = leaf * 1
    for pair, message in [
        ((logits[..., :4], logits[..., 3:5]), "may share memory"),
        ((logits[..., 1:], logits[..., :2]), "may share memory"),
        ((logits[..., :4], logits.transpose(1, 2)[..., 4:]), "may share memory"),
        ((logits[..., :4], leaf[..., 4:]), "a leaf"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            loss_of(pair, [[0, 1]], [3], [2], durations=(0, 1), inplace=True)


def test_two_tensors_compile_and_pass_opcheck(native):
    def model(logits, *call):
        return pathsum.nn.TDTLoss((0, 1, 3))((logits[..., :6], 2 * logits[..., 6:]), *call[:3])

    batch = lattice_of([6, 4], [2, 1], 6, VARIANTS["tdt"]).to(native)
    assert_close(step(batch, compiled(model, native, builds=False)), step(batch, model))
    config = TransducerConfig(3, 6, 5, **VARIANTS["tdt"], needs_grad=True)
    check_operator(transducer_loss, list(batch.scores.nan_to_num().split(6, -1)), [batch.targets], batch[1:4], config)


@pytest.mark.parametrize(
    "loss", ["rnnt", *(pytest.param(name, marks=pytest.mark.slow) for name in ["multiblank", "tdt", "joint", "pruned"])]
)
def test_the_example_learns_its_task(loss):
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "train_transducer.py")
    losses, accuracy = example["train"](loss)
    assert losses[-1] < losses[0] / 10
    assert accuracy >= 0.95
