import itertools
import math

import pytest
import torch
from torch.testing import assert_close

import pathsum
from pathsum import kernels
from pathsum.ops import topk as module
from tests.batches import layouts
from tests.tracing import captured, compiled, host_syncs

SIZES = [
    (5, 5), (31, 7), (100, 12), (1000, 9), (2052, 5), (300, 70), (4200, 30), (9001, 3), (5200, 300), (400, 400),
    (2003, 280),
]  # fmt: skip


def bits(x):
    return x.cpu().view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()])


def check(x, k, dim=-1, largest=True):
    """Against a stable sort on the CPU, bit for bit."""
    before, host = x.clone(), x.cpu()
    values, indices = pathsum.topk(x, k, dim, largest)
    true = host.sort(dim=dim, descending=largest, stable=True).indices.narrow(dim, 0, k)
    assert torch.equal(indices.cpu(), true)
    assert torch.equal(bits(values), bits(host).gather(dim, true))
    assert torch.equal(bits(x), bits(before))
    assert values.is_contiguous()


def awkward_rows(count, dtype):
    tiny = torch.finfo(dtype).tiny
    specials = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, -math.nan, tiny / 4, -tiny / 2, 1], dtype=dtype)
    noise, ramp = torch.randn(count).to(dtype), torch.arange(count).to(dtype)
    in_one_block = noise.clone()
    in_one_block[count // 2 : count // 2 + 40] += 9
    sprinkled = torch.where(torch.rand(count) < 0.02, specials[torch.randint(9, (count,))], noise)
    return torch.stack([
        noise, (2 * noise).round(), ramp, -ramp, in_one_block, sprinkled, specials[torch.randint(9, (count,))],
        specials[torch.tensor([0, 1, 6, 7])][torch.randint(4, (count,))], noise.where(ramp % 2 == 0, -math.inf),
        *(specials[i].expand(count) for i in (3, 5, 8)),
    ])  # fmt: skip


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(("count", "k"), SIZES)
def test_awkward_rows(device, interpreted, count, k, largest):
    rows = awkward_rows(count, torch.float32)
    check((rows[[1, 4, 5, 7, 9 + largest]] if interpreted else rows).to(device), k, largest=largest)


@pytest.mark.parametrize("largest", [True, False])
def test_every_float_type(device, interpreted, dtype, largest):
    for count, k in [(31, 7), (1000, 4), (4200, 5)]:
        check(awkward_rows(count, dtype)[slice(5, 8) if interpreted else slice(None)].to(device), k, largest=largest)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", module.INT_DTYPES, ids=str)
def test_every_integer_type(device, dtype, largest):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    for count, k in [(20, 20), (131, 9), (4200, 5)]:
        extremes = torch.tensor([[low], [high]], dtype=dtype).repeat(1, count)
        extremes[:, -3:] = 3
        x = torch.cat([torch.randint(low, high, (1, count), dtype=dtype), extremes])
        check(x.to(device), k, largest=largest)


@pytest.mark.parametrize(("count", "k", "largest"), [(17_001, 5, True), (4201, 70, False)])
def test_selecting_while_other_rows_are_read(device, monkeypatch, count, k, largest):
    if kernels.backend(device) == "cpu":
        pytest.skip("only the GPU overlaps")
    monkeypatch.setattr(kernels.load("topk", device), "prefers_overlap", lambda *_: True)
    check(awkward_rows(count, torch.float32)[:6].to(device), k, largest=largest)


@pytest.fixture
def _by_radix(device, interpreted, monkeypatch):
    if kernels.backend(device) == "cpu":
        pytest.skip("only the GPU selects by radix")
    backend = kernels.load("topk", device)
    monkeypatch.setattr(backend, "prefers_radix", lambda *_: True)
    if interpreted:
        monkeypatch.setattr(backend.gpu_radix, "BLOCK", 128)


@pytest.mark.usefixtures("_by_radix")
@pytest.mark.parametrize("largest", [True, False])
def test_selecting_floats_by_radix(device, interpreted, dtype, largest):
    for count, k in [(300, 170)] if interpreted else [(300, 300), (4201, 70), (70_001, 5000)]:
        for rows in awkward_rows(count, dtype)[slice(5, 8) if interpreted else slice(None)].split(7):
            check(rows.to(device), k, largest=largest)


@pytest.mark.usefixtures("_by_radix")
@pytest.mark.parametrize("largest", [True, False])
def test_selecting_groups_by_radix_first(device, interpreted, monkeypatch, largest):
    monkeypatch.setattr(kernels.load("topk", device), "RADIX_ELEMENTS", 0)
    for count, k in [(4201, 20)] if interpreted else [(4201, 20), (70_001, 4000), (300_007, 300)]:
        rows = awkward_rows(count, torch.float32)
        rows[0, -2:] = torch.tensor([9.0, -9.0])
        check((rows[[0, 5, 9]] if interpreted else rows).to(device), k, largest=largest)
        check(torch.full((1, count), -(2**31) + (not largest) * (2**32 - 1)).int().to(device), k, largest=largest)


@pytest.mark.usefixtures("_by_radix")
@pytest.mark.parametrize("dtype", module.INT_DTYPES, ids=str)
def test_selecting_integers_by_radix(device, dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    extremes = torch.tensor([low, high, 3], dtype=dtype)[torch.randint(3, (260,))]
    for largest in (True, False):
        check(torch.stack([torch.randint(low, high, (260,), dtype=dtype), extremes]).to(device), 200, largest=largest)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(("count", "k"), [(1000, 9), (9001, 3), (20_000, 300)])
def test_contiguous_columns(native, dtype, count, k, largest):
    columns = awkward_rows(count, dtype).repeat(3, 1).T.contiguous().to(native)
    for x in columns, columns[::2, 1:], columns[:, :1]:
        check(x, k, 0, largest)


def test_a_group_that_is_used_up_loses_to_the_lowest_integer(device):
    check(torch.full((1, 200), -(2**31), dtype=torch.int32, device=device), 35)


@pytest.mark.parametrize("seed", range(40))
def test_random_sizes(native, seed):
    torch.manual_seed(seed)
    count = int(10 ** (5.3 * torch.rand(())))
    k = int(count ** torch.rand(()))
    check(awkward_rows(count, torch.float32).to(native), k, largest=seed % 2 == 0)


@pytest.mark.parametrize(
    ("shape", "k"), [((1, 3_000_000), 10), ((1, 2_000_001), 150_000), ((300_000, 5), 2), ((3000, 4100), 8)]
)
def test_full_sizes(native, shape, k):
    check(torch.randn(shape, device=native), k)


@pytest.mark.parametrize(("shape", "k"), [((1, 100_000_000), 50), ((10_000_000, 8), 3), ((9000, 256_000), 4)])
def test_huge_sizes(gpu, shape, k):
    x = torch.randn(shape, device=gpu, dtype=torch.float16)
    values, indices = pathsum.topk(x, k)
    assert torch.equal(values, x.topk(k).values)
    assert torch.equal(values, x.gather(1, indices))
    assert ((values.diff() < 0) | (indices.diff() > 0)).all()


def test_every_axis_and_stride(device):
    x = torch.randint(9, (3, 4, 132), device=device).float()
    for strided, dim in itertools.product([x[:1].expand_as(x), *layouts(x)], [0, -2, 2]):
        check(strided[:2] if dim else strided[..., :9], 2, dim)
    check(x[0, 0], 3)


def test_ties_go_to_the_lower_index(device):
    x = torch.tensor([7.0, 9, 9, 1, 9], device=device)
    assert [pathsum.topk(x, k).indices.tolist() for k in (1, 2, 3)] == [[1], [1, 2], [1, 2, 4]]


@pytest.mark.parametrize("k", [3, 300])
def test_unsorted_holds_the_same_elements(device, k):
    x = torch.randint(50, (2, 700), device=device)
    values, indices = pathsum.topk(x, k, sorted=False)
    assert torch.equal(indices.sort().values, pathsum.topk(x, k).indices.sort().values)
    assert torch.equal(values, x.gather(1, indices))


@pytest.mark.parametrize(("shape", "k"), [((), 1), ((0,), 0), ((0, 3), 2), ((3, 0), 0), ((2, 3), 0), ((2, 0, 3), 1)])
def test_scalars_and_empty_axes(device, shape, k):
    x = torch.randn(shape, device=device)
    assert_close(tuple(pathsum.topk(x, k)), tuple(torch.topk(x, k)))


def test_gradient(device):
    x = torch.randn(5, 3, dtype=torch.float64, device=device, requires_grad=True)
    for derivative in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert derivative(lambda x: pathsum.topk(x, 2, 0).values ** 2, x, fast_mode=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (([1.0], 1), "x must be a tensor"),
        ((torch.ones(3, dtype=torch.bool), 1), "not torch.bool"),
        ((torch.ones(2, 3), 4), "k is 4, but must be from 0 to 3, the length of axis 1"),
        ((torch.ones(3), -1), "k is -1"),
        ((torch.ones(3), 1.0), "k must be a whole number"),
        ((torch.ones(2, 3), 1, 2), "dim is 2, but must be from -2 to 1"),
        ((torch.ones(1).expand(2**30 + 1), 1), r"at most 2\*\*30"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        pathsum.topk(*call)


def test_compiles_and_passes_opcheck(native):
    fast = compiled(pathsum.topk, native)
    for shape in [(4, 20, 3), (5, 31, 2)]:
        x = torch.randn(shape, device=native, requires_grad=True)
        results = fast(x, 3, 1), torch.topk(x, 3, 1)
        assert_close(*[(*result, torch.autograd.grad(result[0].square().sum(), x)) for result in results])
    assert set(
        torch.library.opcheck(module._select.traced, (x[0].detach().requires_grad_(), 2, True, True)).values()
    ) == {"SUCCESS"}


@pytest.mark.parametrize("k", [8, 500])
def test_cuda_graph_and_no_sync(gpu, k):
    x = torch.randn(2, 100_000, device=gpu)
    replay = captured(lambda: pathsum.topk(x, k))
    assert torch.equal(x.normal_().topk(k).values, replay().values)
    with host_syncs() as syncs:
        pathsum.topk(x, k)
    assert not syncs


def test_new_sizes_compile_nothing(gpu):
    from pathsum.kernels.topk.gpu import maxima_kernel, select_kernel

    pathsum.topk(torch.randn(3, 32_000, device=gpu), 8)
    before = len(maxima_kernel.compiled), len(select_kernel.compiled)
    for rows, count, k in [(1, 128_256, 50), (64, 151_936, 8), (700, 256_000, 10), (9, 50_304, 1)]:
        pathsum.topk(torch.randn(rows, count, device=gpu), k)
    assert (len(maxima_kernel.compiled), len(select_kernel.compiled)) == before
