"""Lists of indices on the host."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]


def as_indices(name: str, values: Any, limit: int = 2**31, *, least: int = 0, item: str = "") -> Array:
    """A list of integers from `least` to `limit` − 1, as int32. `item` is what an error calls an entry."""
    try:
        array = values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)
    except (TypeError, ValueError):
        array = np.array(None)
    if array.ndim != 1 or array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be a list of integers")
    for i in np.flatnonzero(~((array >= least) & (array < limit) & (array == np.round(array)))):
        where = f"{item} {i}: " if item else ""
        raise ValueError(f"{where}{name}[{i}] is {array[i]}, but must be an integer from {least} to {limit - 1}")
    return array.astype(np.int32)


def ranges(firsts: Array, counts: Array) -> Array:
    """range(first, first + count) for each pair, joined."""
    ends = np.cumsum(counts, dtype=np.int64)
    joined: Array = np.repeat(firsts - ends + counts, counts) + np.arange(ends[-1] if len(ends) else 0)
    return joined


def starts(counts: Array) -> Array:
    """Where each run begins, if runs of these lengths are joined."""
    firsts: Array = np.cumsum(counts, dtype=np.int64) - counts
    return firsts
