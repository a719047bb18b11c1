"""Checking the ranges that a pruned loss is given."""

from typing import NamedTuple

import torch
from torch import Tensor

from pathsum import transducers
from pathsum._core import checks
from pathsum._core.checks import IntsLike, Ready
from pathsum.kernels.transducer.layout import Transducer


def as_ranges(ranges: IntsLike, like: Tensor, width: int | None = None) -> Tensor:
    found = checks.as_tensor("ranges", ranges)
    if (
        found.dim() != 3
        or found.shape[:2] != like.shape[:2]
        or found.shape[2] == 0
        or (width is not None and found.shape[2] != width)
    ):
        shape = f"{like.shape[0]}×{like.shape[1]}×{width or 'R'}"
        raise ValueError(f"ranges must be {shape}, with R at least 1, but has shape {tuple(found.shape)}")
    return checks.for_kernels("ranges", found, like.device).long()


class Ranges(NamedTuple):
    positions: Tensor
    is_broken: Tensor
    """B×T: the live frames whose positions do not count up by 1, or are too few for their utterance."""

    @staticmethod
    def of(ranges: IntsLike, lattice: Tensor, ready: Ready, zero_infinity: bool, width: int | None = None) -> "Ranges":
        positions = as_ranges(ranges, lattice, width)
        is_live = torch.arange(lattice.shape[1], device=lattice.device) < ready.frames[:, None]
        is_broken = (positions.diff(dim=2) != 1).any(2) | (positions[..., 0] < 0)
        if not zero_infinity:
            is_broken |= (ready.labels > (positions.shape[2] - 1) * ready.frames)[:, None]
        return Ranges(positions, is_broken & is_live)

    def labels(self, ready: Ready) -> Tensor:
        """For the kernels, to which a broken range makes the utterance's length bad."""
        return ready.labels.masked_fill(self.is_broken.any(1), -1)

    def explain(self, lattice: Tensor, ready: Ready, scales: Tensor, model: Transducer) -> None:
        """After the loss: raise for what was bad."""
        if ready.unchecked is None or (scales > 0).all():
            return
        transducers.explain(lattice, ready, scales, model)
        for b, t in self.is_broken.nonzero()[:1].tolist():
            frames, labels, width = int(ready.frames[b]), int(ready.labels[b]), self.positions.shape[2]
            if labels > (width - 1) * frames:
                raise ValueError(
                    f"ranges has a width of {width}, but utterance {b} has {labels} labels in {frames} frames, "
                    f"and needs {-(-labels // frames) + 1}: prune_ranges gives ranges that are wide enough"
                )
            raise ValueError(
                f"ranges[{b}, {t}] is {self.positions[b, t].tolist()}, but must count up by 1 from 0 or more"
            )
