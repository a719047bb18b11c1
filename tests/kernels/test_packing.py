import itertools

import pytest
import torch

from pathsum import kernels


@pytest.mark.parametrize("shape", [(0, 20), (5,), (16, 65), (2, 67, 130), (17, 3, 64), (2, 2, 16, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
def test_every_order_of_axes_is_copied(device, monkeypatch, shape, dtype):
    monkeypatch.setattr("pathsum.kernels.packing.cpu.SLAB", 1)
    x = torch.randint(-100, 100, shape, dtype=dtype, device=device)
    for order in itertools.permutations(range(x.dim())):
        for source in (x.permute(order), x[..., 1:].permute(order)):
            copy = kernels.load("packing", device).packed(source)
            assert copy.is_contiguous()
            assert torch.equal(copy, source)
