"""Keys: whole numbers in the order of the values, on which all selection works.

Every NaN has one key, the highest, and both zeros have the key 0. Flipping its bits reverses the order.
"""

import functools
import math
from typing import Any

import numpy as np
import torch

from pathsum.kernels.common.cpu.launch import step
from pathsum.kernels.common.cpu.simd import Lanes, where
from pathsum.kernels.topk.layout import key_dtype

Order = tuple[int, int, int, int, int]
"""The mask of a value's size, the bound below which its bits mean minus, infinity's size, the flip, the lowest key."""

WHOLE_OF_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@functools.cache
def key_type(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype(f"i{key_dtype(dtype).itemsize}")


@functools.cache
def order_of(dtype: torch.dtype, largest: bool) -> Order:
    keys = torch.iinfo(key_dtype(dtype))
    if not dtype.is_floating_point:
        return -1, keys.min, keys.max, largest - 1, keys.min
    whole = WHOLE_OF_SIZE[dtype.itemsize]
    infinity = int(torch.tensor(math.inf, dtype=dtype, device="cpu").view(whole))
    return torch.iinfo(whole).max, 0, infinity, largest - 1, keys.min


@step
def to_keys(bits: Lanes, order: Order) -> Lanes:
    """From the values' bits, widened with their sign."""
    size = bits & order[0]
    return where(size > order[2], order[0], where(bits < order[1], 0 - size, size)) ^ order[3]
