"""CTC among torch's machinery: autograd modes, autocast, compilation, graphs and threads."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import pathsum
from pathsum.kernels.ctc.layout import CtcConfig
from pathsum.losses.ctc import ctc_operator
from tests.batches import batch_of
from tests.tracing import captured, check_operator, compiled


def loss_of(scores, targets, frames, labels, blank=0, **options):
    return pathsum.ctc_loss(scores, targets, frames, labels, blank, from_logits=True, batch_first=True, **options)


def step(batch, function=loss_of, **options):
    scores = batch.scores.detach().requires_grad_()
    loss = function(scores, *batch[1:], **options)
    return loss.detach(), torch.autograd.grad(loss, scores)[0]


def test_no_occupancies_without_a_gradient(device, monkeypatch):
    module, states = pathsum.kernels.load("ctc", device), []
    forward = module.forward
    monkeypatch.setattr(module, "forward", lambda *call: states.append(call[1]) or forward(*call))
    batch = batch_of([9, 5], [3, 2], 6).to(device)
    with_gradient = loss_of(batch.scores.requires_grad_(), *batch[1:])
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert loss_of(*batch) == with_gradient
    assert [len(states[0]) - len(state) for state in states] == [0, 2 * 9 * 4, 2 * 9 * 4]


def test_backward_twice_but_no_second_derivative(device):
    batch = batch_of([5], [2], 4).to(device)
    scores = batch.scores.requires_grad_()
    loss = loss_of(*batch)
    (first,) = torch.autograd.grad(loss, scores, retain_graph=True)
    (second,) = torch.autograd.grad(loss, scores, create_graph=True)
    assert torch.equal(first, second)
    with pytest.raises(RuntimeError, match="no second derivative"):
        second.square().sum().backward()


def test_scores_changed_before_the_backward_pass_are_noticed(device):
    batch = batch_of([5], [2], 4).to(device)
    scores = batch.scores.requires_grad_() * 1
    loss = loss_of(scores, *batch[1:])
    scores.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_autocast(device):
    batch, layer = batch_of([6, 6], [2, 1], 8).to(device), torch.nn.Linear(8, 8, device=device)
    with torch.autocast(device.type, torch.float16):
        logits = layer(batch.scores)
        loss = loss_of(logits, *batch[1:])
    assert (logits.dtype, loss.dtype) == (torch.float16, torch.float32)
    exact = loss_of(logits.float(), *batch[1:])
    assert_close(loss, exact)
    assert_close(
        *[torch.autograd.grad(x, layer.weight, retain_graph=True) for x in (loss, exact)], atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("concatenated", [False, True])
def test_compiles_as_one_graph(native, concatenated):
    def model(scores, *call):
        occupancy = pathsum.ctc_occupancy(scores.transpose(0, 1), *call)
        return pathsum.nn.CTCLoss(from_logits=True)(2 * scores.transpose(0, 1), *call[:3]) + occupancy[0, 0, 0]

    fast = compiled(model, native)
    for frames, labels in [([9, 5], [3, 2]), ([12, 7, 8], [4, 2, 0])]:
        batch = batch_of(frames, labels, 6).to(native)
        if concatenated:
            batch = batch.concatenated()
        assert_close(step(batch, fast), step(batch, model))


def test_compiles_with_lists_for_lengths(native):
    def model(scores, targets, *_):
        return loss_of(scores, targets, (9, 5), [3, 2])

    batch = batch_of([9, 5], [3, 2], 6).to(native)
    assert_close(step(batch, compiled(model, native)), step(batch))


@pytest.mark.parametrize("batch_first", [False, True])
def test_opcheck(native, batch_first):
    batch = batch_of([6, 4], [2, 1], 5).to(native)
    scores = batch.scores.nan_to_num() if batch_first else batch.scores.nan_to_num().transpose(0, 1)
    config = CtcConfig(2, 6, 5, 2, 6, 0, batch_first, batch_first, "mean" if batch_first else "none", False, True)
    check_operator(ctc_operator, [scores], [], batch[1:4], config)


def test_cuda_graph_replays_on_new_values(gpu):
    batch, other = batch_of([40, 30], [9, 4], 12).to(gpu), batch_of([17, 40], [2, 9], 12).to(gpu)
    replay = captured(lambda: step(batch))
    for held, new in zip(batch[:4], other[:4], strict=True):
        held.copy_(new)
    assert_close(replay(), step(other), rtol=0, atol=0)


def test_changing_shapes_compile_nothing(native):
    module = pathsum.kernels.load("ctc", native)
    found = [value for name, value in vars(module).items() if name.endswith("_kernel")]

    def compilations():
        return [len(kernel.compiled if native.type == "cuda" else kernel.signatures) for kernel in found]

    step(batch_of([90, 80], [30, 5], 32).to(native))
    before = compilations()
    for size in range(1, 20):
        step(batch_of([size * 7 - 6] * size, [size - 1] * size, 32).to(native))
    assert compilations() == before
    assert min(before) > 0


def _large_step(seed):
    torch.set_num_threads(2)
    scores = torch.from_numpy(np.random.default_rng(seed).normal(size=(8, 300, 100)))
    return loss_of(scores, [[1, 2, 3] * 20] * 8, [300] * 8, [60] * 8).item()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_forked_children():
    threads = torch.get_num_threads()
    alone = [_large_step(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(_large_step, range(4))) == alone
    if "fork" in multiprocessing.get_all_start_methods():
        # Deterministic mode fills scratch on torch's OpenMP threads, which do not survive a fork.
        torch.use_deterministic_algorithms(False)
        with multiprocessing.get_context("fork").Pool(1) as children:
            assert children.map_async(_large_step, range(4)).get(120) == alone
    torch.set_num_threads(threads)
