import math

import pytest
import torch
from torch.testing import assert_close

import pathsum
from pathsum.search import step as module
from tests.batches import layouts
from tests.tracing import captured, compiled, host_syncs


def reference(logits, totals, temperature=1.0, normalize=True, bias=None):
    """Every candidate's score in float64: B×(K·V)."""
    scores = logits.cpu().double() / temperature
    if normalize:
        scores = scores.log_softmax(-1).masked_fill((scores == -math.inf).all(-1, keepdim=True), -math.inf)
    return (scores + (0 if bias is None else bias.cpu().double()) + totals.cpu().double()[..., None]).flatten(1)


def check(logits, totals, k, exact=False, **options):
    """The picks are distinct, in order, and score as the k best do. Without rounding they are a stable sort's."""
    scores, beams, tokens = (part.cpu() for part in pathsum.beam_step(logits, totals, k, **options))
    assert scores.dtype == (torch.float64 if logits.dtype == torch.float64 else torch.float32)
    assert ((tokens >= 0) & (tokens < logits.shape[2])).all()
    true, places = reference(logits, totals, **options), beams * logits.shape[2] + tokens
    best = true.sort(descending=True, stable=True)
    tolerance = 8 * torch.finfo(scores.dtype).eps
    for expected in (true.gather(1, places), best.values[:, :k]):
        assert_close(scores.double(), expected, rtol=tolerance, atol=2 * tolerance, equal_nan=True)
    assert not ((scores.diff() > 0) | ((scores.diff() == 0) & (places.diff() <= 0))).any()
    assert (places.sort().values.diff() > 0).all()
    assert not exact or torch.equal(places, best.indices[:, :k])


SIZES = [(1, 1, 1), (3, 2, 6), (4, 9, 5), (10, 70, 20), (4, 700, 8), (2, 4500, 4), (3, 1001, 300)]


@pytest.mark.parametrize(("beams", "vocabulary", "k"), SIZES)
def test_random_logits(device, beams, vocabulary, k):
    logits, totals = 3 * torch.randn(2, beams, vocabulary, device=device), torch.randn(2, beams, device=device)
    check(logits, totals, k)
    bias = torch.randn_like(logits).masked_fill(torch.rand_like(logits) < 0.3, -math.inf)
    check(logits, totals, k, temperature=0.7, bias=bias)


@pytest.mark.parametrize(("beams", "vocabulary", "k"), SIZES[1:])
def test_ties_go_to_the_lower_beam_and_token(device, beams, vocabulary, k):
    logits = torch.randint(40, (2, beams, vocabulary), device=device).float()
    logits[1] = -math.inf
    check(logits, logits[:1, :, 0].expand(2, -1) % 2, k, exact=True, normalize=False, temperature=2.0)


@pytest.mark.parametrize("shape", [(8, 4, 32128), (2, 5, 256_000), (1, 100, 50_257), (1, 2, 600_000)])
def test_full_sizes(native, shape):
    check(torch.randn(shape, device=native).half(), torch.randn(shape[:2], device=native), 2 * shape[1])


def test_every_type_and_stride(device, dtype):
    logits, totals = torch.randn(2, 2, 136, device=device).to(dtype), torch.randn(2, 2, device=device).to(dtype)
    for strided in [logits, logits[:1].expand_as(logits), *layouts(logits)]:
        check(strided, totals.T, 4, bias=strided)


@pytest.mark.parametrize("shape", [(), (1,), (600,), (3, 1), (2, 1, 600), (2, 3, 1)])
@pytest.mark.parametrize("kind", [torch.float32, torch.float64], ids=str)
def test_the_bias_broadcasts(device, shape, kind):
    logits, totals = torch.randn(2, 3, 600, device=device), torch.randn(2, 3, device=device)
    check(logits, totals, 6, bias=torch.randn(shape, device=device).to(kind))


def test_infinities_nan_and_large_offsets(device):
    logits, totals = torch.randn(7, 2, 600, device=device), torch.zeros(7, 2, device=device)
    bias = torch.zeros_like(logits)
    logits[0, 0], logits[1, 1, 500], logits[2, 0, 3], totals[3, 0] = -math.inf, math.nan, math.inf, -math.inf
    logits[4], bias[6, 1, 77] = torch.finfo().min, math.nan
    logits[5] += 1e4
    check(logits, totals, 4, bias=bias)
    check(logits, totals, 4, normalize=False)
    check(logits, totals, 4)


@pytest.mark.parametrize(("shape", "k"), [((0, 2, 3), 4), ((2, 2, 3), 0), ((2, 0, 3), 0), ((2, 3, 0), 0)])
def test_empty_input(device, shape, k):
    result = pathsum.beam_step(torch.zeros(shape, device=device), torch.zeros(shape[:2], device=device), k)
    assert [part.shape for part in result] == [(shape[0], k)] * 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logits": torch.zeros(2, 5)}, "logits must be B×K×V"),
        ({"beam_scores": torch.zeros(3, 2)}, "beam_scores must be 2×3"),
        ({"beam_scores": torch.zeros(2, 3, device="meta")}, "beam_scores is on meta, but logits is on cpu"),
        ({"k": 16}, "k is 16, but must be from 0 to 15"),
        ({"temperature": 0}, "temperature is 0, but must be above 0"),
        ({"bias": torch.zeros(4)}, r"bias has shape \(4,\), which does not broadcast"),
        ({"bias": torch.zeros(5, dtype=torch.bool)}, "bias must be float16"),
        ({"logits": torch.zeros(1).expand(2, 3, 2**28)}, r"at most 2\*\*29"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pathsum.beam_step(**{"logits": torch.zeros(2, 3, 5), "beam_scores": torch.zeros(2, 3), "k": 2} | change)


def test_compiles_and_passes_opcheck(native):
    def step(logits, totals, bias):
        return pathsum.beam_step(logits, totals, 4, temperature=0.5, bias=bias)

    fast = compiled(step, native)
    for shape in [(2, 3, 50), (4, 2, 77)]:
        call = [torch.randn(size, device=native) for size in (shape, shape[:2], shape[2:])]
        assert_close(fast(*call), step(*call), rtol=0, atol=0)
    assert set(torch.library.opcheck(module._step.traced, (*call, 4, 1.0, True)).values()) == {"SUCCESS"}


def test_cuda_graph_no_sync_and_no_temporary(gpu):
    logits, totals = torch.randn(8, 5, 100_000, device=gpu), torch.randn(8, 5, device=gpu)
    replay = captured(lambda: pathsum.beam_step(logits, totals, 10))
    logits.normal_()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with host_syncs() as syncs:
        direct = pathsum.beam_step(logits, totals, 10)
    assert not syncs
    assert torch.cuda.max_memory_allocated() - before < logits.nbytes / 20
    assert_close(replay(), direct, rtol=0, atol=0)
