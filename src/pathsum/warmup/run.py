"""Compiling kernels ahead of their first use."""

import contextlib
import dataclasses
from collections.abc import Iterator

import torch

from pathsum import kernels
from pathsum.warmup.sample_inputs import EXERCISES, Inputs

MAX_LABELS = 2000
"""Longer targets use the kernels of this length."""
_ONE_FOR_EACH_FRAME = {"forced_align", "align_lines", "ctc_loss", "ctc_occupancy"}


def _label_counts(most: int) -> Iterator[int]:
    """A GPU kernel serves a range of lengths whose ends are a factor of two apart, or more. These meet each range."""
    count = min(most, MAX_LABELS)
    while count:
        yield count
        count = 2 * count // 3


def warm(function: str, largest: Inputs) -> None:
    """Call a function as training and inference do, on targets of up to the given length."""
    counts = list(_label_counts(largest.labels))
    for labels in counts if kernels.backend(largest.device) == "gpu" else [min(counts[0], 20)]:
        frames = 2 * labels if function in _ONE_FOR_EACH_FRAME else labels // 2 + 2 if "pruned" in function else 8
        for are_logits in (True, False):
            call = EXERCISES[function](
                dataclasses.replace(largest, frames=frames, labels=labels, are_logits=are_logits)
            )
            for mode in (contextlib.nullcontext, torch.no_grad):
                with mode():
                    call()
    cache = kernels.on_host("common.cpu.cache")
    if cache.DiskCache.unsaved:
        folders = " or ".join(map(str, cache.folders()))
        raise OSError(f"the kernels could not be saved in {folders}: set NUMBA_CACHE_DIR to a folder that allows it")
