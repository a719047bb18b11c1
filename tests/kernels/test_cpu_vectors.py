"""The CPU's vector steps: conversions and the exponential."""

import numba
import pytest
import torch
from torch.testing import assert_close

from pathsum.kernels.common.cpu import memory
from pathsum.kernels.common.cpu.launch import array
from pathsum.kernels.common.cpu.memory import load_masked, store_masked
from pathsum.kernels.common.cpu.powers import exp2
from pathsum.kernels.common.cpu.simd import WIDTH


def convert(source, out, power):
    for i in range(0, len(source), WIDTH):
        x = load_masked(source, i, len(source) - i, 0.0)
        store_masked(out, i, len(source) - i, exp2(x) if power else x)


def converted(source, dtype, power=False):
    out = torch.full((len(source) + WIDTH,), 7, dtype=dtype)
    numba.njit(convert)(array(source), array(out), power)
    assert (out[len(source) :] == 7).all()
    return out[: len(source)]


@pytest.mark.parametrize(("half", "portable"), [(torch.float16, False), (torch.float16, True), (torch.bfloat16, True)])
def test_every_half_value_and_every_rounding_boundary(monkeypatch, half, portable):
    if portable:
        monkeypatch.setattr(memory, "_HAS_F16C", False)
    values = torch.arange(-(2**15), 2**15).short().view(half)
    assert_close(converted(values, torch.float32), values.float(), rtol=0, atol=0, equal_nan=True)
    wide = torch.cat([values[1:].float() / 2 + values[:-1].float() / 2, torch.tensor([65520.0, 1e38, -1e-40])])
    wide = torch.cat([wide, wide.nextafter(wide * 2), wide.nextafter(wide / 2), values.float()])
    assert_close(converted(wide, half), wide.to(half), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("real", "lowest"), [(torch.float32, -125), (torch.float64, -1021)])
def test_exp2_is_right_to_the_last_bits(real, lowest):
    x = torch.linspace(lowest, 20, 100_003, dtype=real)
    assert_close(converted(x, real, True).double(), x.double().exp2(), rtol=2 * torch.finfo(real).eps, atol=0)
    edges = torch.tensor([-torch.inf, -1e30, 0, torch.nan], dtype=real)
    assert_close(converted(edges, real, True), edges.exp2(), rtol=0, atol=0, equal_nan=True)
