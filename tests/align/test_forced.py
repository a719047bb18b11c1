"""Forced alignment, against a float64 search."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import pathsum
from pathsum.align.forced import best_paths_operator
from tests.batches import Batch, batch_of, layouts, random_batch, seeds
from tests.reference import ctc as reference
from tests.tracing import captured, compiled, host_syncs


def check(batch, device):
    labels, scores = (part.cpu() for part in pathsum.forced_align(*batch.to(device)))
    assert scores.dtype == batch.scores.dtype
    for b, (emissions, target) in enumerate(batch.utterances()):
        frames, blank = len(emissions), batch.blank % emissions.shape[1]
        path, padding = reference.best_path(emissions, target, blank)[1], labels.shape[1] - frames
        assert reference.collapse(path, blank) == list(target)
        assert labels[b].tolist() == path + [-1] * padding
        assert scores[b].tolist() == emissions[range(frames), path].tolist() + [0] * padding


@pytest.fixture(params=["one pass", "tiles", "groups of tiles"])
def scheme(request, device, interpreted, monkeypatch):
    """Shrink the tiles and the memory budget, so that small inputs take the routes of long ones."""
    module = pathsum.kernels.load("align", device)
    if pathsum.kernels.backend(device) == "cpu":
        if request.param == "groups of tiles":
            pytest.skip("only the GPU groups its tiles")
        monkeypatch.setattr(module, "MIN_SPAN", 1024 if request.param == "one pass" else 1)
    elif request.param != "one pass":
        monkeypatch.setattr(module, "MAX_LANES", 0)
        monkeypatch.setattr(module, "TILE_LANES", 4 if interpreted else 32)
        monkeypatch.setattr(module, "strip_shape", lambda lanes: (2, 1))
        monkeypatch.setattr(module, "TILE_FRAMES", 8 if interpreted else 24)
        monkeypatch.setattr(module, "TRACED_ROWS", 1 if interpreted else 3)
        monkeypatch.setattr(module, "BOUNDARY_BYTES", 2**30 if request.param == "tiles" else 0)


@pytest.mark.parametrize("seed", seeds(12))
def test_random_batches_with_ties(device, interpreted, scheme, seed):
    batch = random_batch(seed, 36 if interpreted else 900, must_fit=True)
    check(batch._replace(scores=batch.scores.round()) if seed % 4 else batch, device)


@pytest.mark.parametrize("spare", [0, 1, 5])
def test_a_path_with_no_frames_to_spare(device, interpreted, scheme, spare):
    labels = 32 if interpreted else 640
    batch = batch_of([labels + spare], [labels], 3)
    check(batch._replace(targets=torch.tensor([[1, 2] * (labels // 2)])), device)


def test_the_reference_finds_the_best_of_every_path():
    for table in itertools.product([0.0, -1.0], repeat=9):
        scores = np.reshape(table, (3, 3))
        score, path = reference.best_path(scores, [1, 2], 0)
        assert score == scores[range(3), path].sum() == max(reference.every_path(scores, [1, 2], 0))


def test_every_small_table_of_ties(native):
    scores = torch.tensor(list(itertools.product([0.0, -1.0, -math.inf], repeat=9))).view(-1, 3, 3)[::7]
    count = len(scores)
    check(Batch(scores, torch.tensor([[1, 2]] * count), torch.full((count,), 3), torch.full((count,), 2), 0), native)


@pytest.mark.parametrize(
    ("probs", "best"),
    [([[0.1, 0.8, 0.1], [0.45, 0.45, 0.1], [0.1, 0.1, 0.8]], 0.288), ([[0, 1, 0], [0.5, 0.5, 0], [0, 0, 1]], 0.5)],
)
def test_stepping_and_skipping_tie(device, probs, best):
    labels, scores = pathsum.forced_align(torch.tensor([probs], device=device).log(), [[1, 2]])
    assert labels.tolist() == [[1, 1, 2]]
    assert scores.sum().exp().item() == pytest.approx(best)


def test_every_float_type_and_stride(device, dtype):
    batch = batch_of([11, 7], [4, 2], 9, blank=-1, dtype=dtype)
    check(batch, device)
    for scores in layouts(batch.scores.to(device)):
        check(batch._replace(scores=scores), device)


@pytest.mark.parametrize("labels", [63, 64, 511, 512, 1023, 1024, 1280, pytest.param(4500, marks=pytest.mark.slow)])
def test_full_sizes(native, labels):
    check(batch_of([labels * 10 // 3, labels * 2], [labels, labels - 1], 32), native)


def test_more_than_two_to_the_31_cells(native):
    labels, scores = pathsum.forced_align(torch.zeros(1, 72_000, 3, device=native), [[1, 2] * 7500])
    assert reference.collapse(labels[0].tolist(), 0) == [1, 2] * 7500
    assert not scores.any()


@pytest.mark.slow
def test_an_hour_loses_nothing_to_rounding(native):
    """The planted path wins each frame by 1e-4, far below float32's step at the path's total."""
    frames, count = 180_000, 50_000
    target = (torch.randint(1, 31, (count,)).cumsum(0) % 31) + 1
    path = torch.zeros(frames, dtype=torch.long)
    path[torch.randperm(frames)[:count].sort().values] = target
    scores = torch.full((frames, 32), -7.0).scatter_(1, path[:, None], -6.9999)
    assert torch.equal(pathsum.forced_align(scores[None].to(native), target[None])[0][0].cpu(), path)


def test_a_target_that_cannot_fit(device, scheme):
    scores, targets = torch.zeros(2, 4, 3, device=device), [[1, 2, 2]] * 2
    with pytest.raises(ValueError, match="utterance 1 has 3 frames, but needs 4"):
        pathsum.forced_align(scores, targets, [4, 3])
    labels, picked = pathsum.forced_align(scores, targets, [4, 3], validate=False)
    assert labels.tolist() == [[1, 2, 0, 2], [-1] * 4]
    assert picked.isnan().tolist() == [[False] * 4, [True, True, True, False]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (([[1, 2], [1, 2**40]],), r"targets\[1, 1\] is 1099511627776,"),
        (([[1, 2], [0, 2]],), r"targets\[1, 0\] is 0, which is a blank"),
        (([[1, 2]] * 2, [4, 2**40]), r"input_lengths\[1\]"),
        (([[1, 2]] * 2, [4, -1]), r"input_lengths\[1\]"),
        (([[1, 2]] * 2, [4, 0]), "utterance 1 has 0 frames, but needs 2"),
        (([[1, 2]] * 2, None, [2, 900]), r"target_lengths\[1\]"),
    ],
)
def test_a_bad_value_is_named_or_gives_nan(device, scheme, call, message):
    scores = torch.zeros(2, 4, 3, device=device)
    with pytest.raises(ValueError, match=message):
        pathsum.forced_align(scores, *call)
    labels, picked = pathsum.forced_align(scores, *call, validate=False)
    assert labels.tolist() == [[0, 0, 1, 2], [-1] * 4]
    assert picked.isnan().all(1).tolist() == [False, True]


def test_a_bad_shape_is_named():
    with pytest.raises(ValueError, match="log_probs must be B×T×V"):
        pathsum.forced_align(torch.zeros(4, 3), [[1]])
    with pytest.raises(ValueError, match="targets must be 1×S"):
        pathsum.forced_align(torch.zeros(1, 4, 3), [1])


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nan_stays_in_its_utterance(device, scheme, poison):
    scores, targets = torch.zeros(4, 20, 12, device=device), [list(range(1, 11))] * 4
    scores[0, 3, 11] = scores[1, 19, 1] = scores[2, 0, 10] = scores[3, 9, 0] = poison
    labels, picked = pathsum.forced_align(scores, targets)
    assert labels.tolist() == [[0] * 10 + targets[0]] + [[-1] * 20] * 3
    assert picked.isnan().all(1).tolist() == [False, True, True, True]


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 0, 3), (2, 4, 3)])
def test_empty_input(device, shape):
    labels, scores = pathsum.forced_align(torch.ones(shape, device=device), torch.zeros(shape[0], 0).int())
    assert_close(labels, torch.zeros(shape[:2], dtype=torch.int32, device=device))
    assert_close(scores, torch.ones(shape[:2], device=device))


def test_compiles_and_passes_opcheck(native):
    batch = batch_of([9, 6], [3, 2], 5).to(native)
    batch = batch._replace(scores=batch.scores.nan_to_num())
    assert_close(compiled(pathsum.forced_align, native)(*batch), pathsum.forced_align(*batch), rtol=0, atol=0)
    assert set(torch.library.opcheck(best_paths_operator.traced, tuple(batch)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("labels", [20, 1500])
def test_the_trace_back_needs_no_host(gpu, labels):
    batch = batch_of([3000, 2500], [labels, 9], 30).to(gpu)
    replay = captured(lambda: pathsum.forced_align(*batch))
    batch.scores.neg_()
    with host_syncs() as syncs:
        eager = pathsum.forced_align(*batch)
    assert len(syncs) == 1
    assert_close(replay(), eager, rtol=0, atol=0)
