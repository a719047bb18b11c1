import itertools
import math

import pytest
import torch
from torch.testing import assert_close

import pathsum
from pathsum.ops import logsumexp as module
from tests.batches import layouts
from tests.tracing import captured, compiled


def check(x, dim=-1, keepdim=False):
    """Against float64, allowing float32 sums and one rounding."""
    x, exact = x.detach().requires_grad_(), x.detach().cpu().double().requires_grad_()
    found, true = pathsum.logsumexp(x, dim, keepdim), torch.logsumexp(exact, dim, keepdim)
    assert found.dtype == x.dtype
    tolerance = 1e-13 if x.dtype == torch.float64 else 3e-6 + torch.finfo(x.dtype).eps / 2
    assert_close(found.cpu().double(), true, rtol=tolerance, atol=tolerance)
    assert torch.equal(pathsum.logsumexp(x.detach(), dim, keepdim), found)
    incoming = torch.randn(true.shape).to(found)
    (gradient,), (true_gradient,) = (
        torch.autograd.grad(found, x, incoming),
        torch.autograd.grad(true, exact, incoming.cpu()),
    )
    assert_close(gradient.cpu().double(), true_gradient, rtol=tolerance, atol=max(torch.finfo(x.dtype).tiny, 1e-30))


@pytest.mark.parametrize("columns", [1, 2, 7, 15, 16, 32, 33, 500, 4100, 70_000])
def test_any_width(device, columns):
    check(3 * torch.randn(3 if columns > 500 else 300, columns, device=device))


@pytest.mark.parametrize("shape", [(1, 2_000_003), (1_000_000, 2), (700, 900)])
@pytest.mark.parametrize("dim", [0, 1])
def test_full_sizes(native, shape, dim):
    check(torch.randn(shape, device=native), dim)


def test_every_type_axis_and_stride(device, dtype):
    x = torch.randn(3, 18, 20, device=device).to(dtype)
    for strided, dim in itertools.product([x, x[:1].expand_as(x), *layouts(x)], range(3)):
        check(strided, dim, keepdim=dim == 1)


@pytest.mark.parametrize("dim", [(0, 2), [-1, 1], (0, 1, 2)])
def test_several_axes(device, dim):
    check(torch.randn(3, 4, 5, device=device), dim, keepdim=len(dim) == 2)


@pytest.mark.parametrize("repeats", [1, 9, 40_000])
def test_infinities_and_nan_are_torchs(device, interpreted, repeats):
    pairs = torch.tensor(list(itertools.product([-math.inf, -1e30, 0, 200, math.inf, math.nan], repeat=2)))
    x = pairs.repeat_interleave(min(repeats, 9000) if interpreted else repeats, 1)
    assert_close(pathsum.logsumexp(x.to(device)).cpu(), torch.logsumexp(x, -1), equal_nan=True)


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_row_of_minus_infinity_has_a_zero_gradient(device, create_graph):
    x = torch.tensor([[-math.inf, -math.inf], [-math.inf, 1e30]], device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(pathsum.logsumexp(x), x, torch.ones(2, device=device), create_graph=create_graph)
    assert gradient.tolist() == [[0, 0], [0, 1]]


def test_second_derivative(device):
    x = torch.randn(2, 3, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradgradcheck(pathsum.logsumexp, x, fast_mode=True)


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0)])
def test_scalars_and_empty_axes(device, shape):
    check(torch.randn(shape, device=device))


def test_whole_numbers_and_bad_input():
    assert pathsum.logsumexp(torch.tensor([3, 3])).item() == pytest.approx(3 + math.log(2))
    for call, message in [
        (([1.0],), "x must be a tensor"),
        ((torch.ones(2), 1), "dim is 1, but must be from -1 to 0"),
        ((torch.ones(2), (0, -1)), "none twice"),
        ((torch.ones(2), None), "dim must be a whole number"),
    ]:
        with pytest.raises((TypeError, ValueError, IndexError), match=message):
            pathsum.logsumexp(*call)


def test_compiles_and_passes_opcheck(native):
    x = torch.randn(4, 20, 3, device=native, requires_grad=True)
    results = compiled(pathsum.logsumexp, native)(x, 1), torch.logsumexp(x, 1)
    assert_close(*[(result, torch.autograd.grad(result.square().sum(), x)) for result in results])
    assert set(torch.library.opcheck(module._reduce.traced, (x, True)).values()) == {"SUCCESS"}


def test_cuda_graph(gpu):
    x = torch.randn(2, 100_000, device=gpu)
    replay = captured(lambda: pathsum.logsumexp(x))
    assert_close(x.normal_().logsumexp(-1), replay())
