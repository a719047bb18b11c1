"""Forced alignment on the CPU, an utterance to a thread."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from pathsum.kernels.align.cpu_band import read_path_kernel, search_kernel
from pathsum.kernels.align.layout import BestPaths
from pathsum.kernels.common.cpu.launch import Array, array, flat, int64_array, parallel_for

LEAST_SPAN = 1024
"""An utterance of at most this many frames takes one pass."""


@functools.cache
def _nan(dtype: torch.dtype) -> Array:
    return array(torch.full((1,), math.nan, dtype=dtype, device="cpu"))


def best_paths(scores: Tensor, targets: Tensor, frames: Tensor | None, labels: Tensor | None, blank: int) -> BestPaths:
    """Align B×T×V scores with B×S targets. Lengths that are None are the full ones."""
    batch, max_frames, vocabulary = scores.shape
    paths = BestPaths.allocate(scores, targets)
    states, path_labels, picked, failed = map(array, paths)
    memory, strides = flat(scores), scores.stride()
    tokens = int64_array(targets)
    frame_counts = np.full(batch, max_frames, np.int64) if frames is None else int64_array(frames)
    label_counts = np.full(batch, tokens.shape[1], np.int64) if labels is None else int64_array(labels)
    parallel_for(
        search_kernel, batch, batch * max_frames * (targets.shape[1] + 1),
        memory, strides, vocabulary, blank, tokens, frame_counts, label_counts, LEAST_SPAN, states, failed,
    )  # fmt: skip
    read_path_kernel(
        memory, strides, blank, tokens, frame_counts, states, failed, path_labels, picked, _nan(scores.dtype)
    )
    return paths
