"""A loss queues all of its kernels before it waits for the GPU, and waits only to check values that the GPU holds."""

from functools import partial

import pytest
import torch

import pathsum
from pathsum._core import targets
from tests.batches import batch_of
from tests.lattices import VARIANTS, lattice_of, loss_of
from tests.tracing import launches_and_waits

each_loss = pytest.mark.parametrize("name", ["ctc", "concatenated ctc", *VARIANTS])
PLACES = {
    "gpu": lambda targets, *lengths: (targets, *lengths),
    "lengths as lists": lambda targets, *lengths: (targets, *(each.tolist() for each in lengths)),
    "host": lambda *parts: [each.cpu() for each in parts],
    "pinned": lambda *parts: [each.cpu().pin_memory() for each in parts],
}


def loss_and_batch(name, device):
    if name in VARIANTS:
        return partial(loss_of, **VARIANTS[name]), lattice_of([6, 4], [2, 1], 6, VARIANTS[name]).to(device)
    batch = batch_of([6, 4], [2, 1], 6).to(device)
    return partial(pathsum.ctc_loss, batch_first=True), batch if name == "ctc" else batch.concatenated()


@each_loss
def test_values_are_read_only_after_the_recursion_is_queued(device, monkeypatch, name):
    loss, batch = loss_and_batch(name, device)
    backend, steps = pathsum.kernels.load("transducer" if name in VARIANTS else "ctc", device), []
    last_stage = "sum_paths" if name in VARIANTS else "forward"
    for owner, step in (backend, last_stage), (targets, "check_targets"):
        function = getattr(owner, step)
        monkeypatch.setattr(owner, step, lambda *call, s=step, f=function: steps.append(s) or f(*call))
    batch.targets.view(-1)[0] = 99
    with pytest.raises(ValueError, match="is 99, but the vocabulary"):
        loss(*batch)
    assert steps == [last_stage, "check_targets"]
    batch.targets.view(-1)[0] = 1
    loss(*batch)
    assert steps[2:] == [last_stage]


@each_loss
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("validate", [False, True])
def test_the_only_wait_ends_the_forward_pass(gpu, name, place, validate):
    loss, batch = loss_and_batch(name, gpu)
    scores, call = batch.scores.requires_grad_(), PLACES[place](*batch[1:4])
    expected = loss(*batch)
    with launches_and_waits() as steps:
        found = loss(scores, *call, validate=validate)
        found.backward()
    waits = ["wait"] * (validate and place in ("gpu", "lengths as lists"))
    assert steps[1:] == ["logprobs_kernel", "recursion_kernel", "occupancy_kernel", *waits, "gradient_kernel"]
    assert found == expected


@each_loss
@pytest.mark.parametrize("place", PLACES)
def test_a_bad_label_is_named_behind_a_busy_gpu(gpu, name, place):
    loss, batch = loss_and_batch(name, gpu)
    loss(*batch)
    batch.targets.view(-1)[0] = 99
    call = PLACES[place](*batch[1:4])
    torch.cuda._sleep(10**7)
    with pytest.raises(ValueError, match="is 99, but the vocabulary"):
        loss(batch.scores, *call)


@pytest.mark.parametrize("padding", [0, 10**5])
def test_the_caller_may_reuse_pinned_memory_at_once(gpu, padding):
    loss, batch = loss_and_batch("rnnt", gpu)
    call = PLACES["pinned"](torch.nn.functional.pad(batch.targets, (0, padding)), *batch[2:4])
    expected = loss(batch.scores, *call)
    torch.cuda._sleep(10**7)
    found = loss(batch.scores, *call)
    for each in call:
        each.zero_()
    assert found == expected
