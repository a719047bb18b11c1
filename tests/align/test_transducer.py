import math

import pytest
import torch

import pathsum
from pathsum.align.transducer import align_operator
from tests.lattices import lattice_of, utterances
from tests.reference import transducer as reference
from tests.tracing import compiled


def check(batch, device):
    found = pathsum.rnnt_align(*batch.to(device))
    assert found.dtype == torch.int64
    for frames, (logits, target) in zip(found.tolist(), utterances(batch), strict=True):
        best = reference.best_frames(logits, target, batch.blank) or []
        assert frames == best + [-1] * (len(frames) - len(best))


def test_random_batches(device, interpreted, dtype):
    sizes = ([7, 2, 1, 0, 3], [3, 18, 2, 1, 0]) if interpreted else ([90, 5, 1, 0, 3], [40, 600, 2, 1, 0])
    check(lattice_of(*sizes, 7, dtype=dtype, blank=2), device)


def test_scores_of_minus_infinity(device):
    batch = lattice_of([6] * 6, [3] * 6, 4)
    batch.scores[torch.rand(batch.scores.shape) < 0.2] = -math.inf
    check(batch, device)


def test_the_reference_finds_the_best_of_every_path():
    ((logits, target),) = utterances(lattice_of([5], [3], 4))
    assert reference.best_frames(logits, target, -1) == list(max(reference.every_path(logits, target, -1))[1])


def test_a_tie_goes_to_the_earliest_frame(device):
    """Every row is the same, so all paths tie, in whatever order their weights are added."""
    logits = torch.randn(4, 1, 1, 6, device=device).repeat(1, 9, 4, 1)
    assert pathsum.rnnt_align(logits, [[0, 1, 2]] * 4, [9] * 4, [3] * 4, -1).tolist() == [[0, 0, 0]] * 4


def test_nan_stays_in_its_utterance(device):
    logits = torch.zeros(2, 3, 2, 3, device=device)
    logits[1, 2, 0, 1] = math.nan
    assert pathsum.rnnt_align(logits, [[0], [0]], [3, 3], [1, 1], -1).tolist() == [[0], [-1]]


@pytest.mark.parametrize("shape", [(0, 3, 2, 3), (2, 3, 1, 3)])
def test_empty_input(device, shape):
    found = pathsum.rnnt_align(
        torch.zeros(shape, device=device), torch.zeros(shape[0], 0), [3] * shape[0], [0] * shape[0], -1
    )
    assert found.shape == (shape[0], 0)


def test_compiles_and_passes_opcheck(native):
    batch = lattice_of([9, 6], [3, 2], 5, blank=4).to(native)
    batch = batch._replace(scores=batch.scores.nan_to_num())
    assert torch.equal(compiled(pathsum.rnnt_align, native)(*batch), pathsum.rnnt_align(*batch))
    assert set(torch.library.opcheck(align_operator.traced, tuple(batch)).values()) == {"SUCCESS"}
