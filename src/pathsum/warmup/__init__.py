"""Compiling kernels ahead of their first use."""

import contextlib
import dataclasses
from collections.abc import Iterator

import torch

from pathsum import kernels
from pathsum.warmup.sample_inputs import SAMPLE_CALLS, Inputs

MAX_LABELS = 2000
"""Longer targets use the kernels of this length."""
_CTC_FUNCTIONS = {"forced_align", "align_lines", "ctc_loss", "ctc_occupancy"}


def _label_counts(maximum: int) -> Iterator[int]:
    """A GPU kernel serves a range of lengths whose ends are a factor of two apart, or more. These meet each range."""
    count = min(maximum, MAX_LABELS)
    while count:
        yield count
        count = 2 * count // 3


def warm_up(function: str, largest: Inputs) -> None:
    """Call a function as training and inference do, on targets of up to the given length."""
    counts = list(_label_counts(largest.labels))
    for labels in counts if kernels.backend(largest.device) == "gpu" else [min(counts[0], 20)]:
        frames = 2 * labels if function in _CTC_FUNCTIONS else labels // 2 + 2 if "pruned" in function else 8
        for from_logits in (True, False):
            call = SAMPLE_CALLS[function](
                dataclasses.replace(largest, frames=frames, labels=labels, from_logits=from_logits)
            )
            for mode in (contextlib.nullcontext, torch.no_grad):
                with mode():
                    call()
    cache = kernels.on_host("common.cpu.cache")
    if cache.DiskCache.unsaved:
        folders = " or ".join(map(str, cache.folders()))
        raise OSError(f"the kernels could not be saved in {folders}: set NUMBA_CACHE_DIR to a folder that allows it")
