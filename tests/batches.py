"""Seeded random batches for CTC and alignment."""

from typing import NamedTuple

import pytest
import torch


class Batch(NamedTuple):
    scores: torch.Tensor
    """B×T×V, with NaN in the padding."""
    targets: torch.Tensor
    """B×S, with nonsense in the padding."""
    frames: torch.Tensor
    labels: torch.Tensor
    blank: int

    def to(self, device):
        return Batch(*(part.to(device) for part in self[:4]), self.blank)

    def concatenated(self):
        """With its targets in one axis."""
        live = torch.arange(self.targets.shape[1], device=self.labels.device) < self.labels[:, None]
        return self._replace(targets=self.targets[live])

    def utterances(self):
        """Each one's float64 scores and target, without padding."""
        scores, targets = self.scores.detach().cpu().double().numpy(), self.targets.cpu().numpy()
        for b, (frames, labels) in enumerate(zip(self.frames.tolist(), self.labels.tolist(), strict=True)):
            yield scores[b, :frames], targets[b, :labels]


def batch_of(frames, labels, vocabulary, blank=0, dtype=torch.float32, spread=1.0):
    frames, labels = torch.tensor(frames), torch.tensor(labels)
    scores = (spread * torch.randn(len(frames), int(frames.max()), vocabulary, dtype=torch.float64)).to(dtype)
    scores[torch.arange(scores.shape[1]) >= frames[:, None]] = torch.nan
    targets = torch.randint(vocabulary - 1, (len(frames), int(labels.max())))
    targets += targets >= blank % vocabulary
    padding = torch.arange(targets.shape[1]) >= labels[:, None]
    targets[padding] = torch.tensor([-1, 2**40, 0])[torch.randint(3, (int(padding.sum()),))]
    return Batch(scores, targets, frames, labels, blank)


def seeds(count):
    """The interpreter is slow, so `make test` gives it only the first six."""
    return [seed if seed < 6 else pytest.param(seed, marks=pytest.mark.slow_if_interpreted) for seed in range(count)]


def random_batch(seed, most_frames, must_fit=False):
    """Any small shape and blank, with scores of −inf for every third seed."""
    torch.manual_seed(seed)
    vocabulary = [2, 3, 5, 17, 40, 150][seed % 6]
    frames = torch.randint(most_frames + 1, (3,))
    labels = (torch.rand(3) * (frames + 1) * (0.5 if must_fit else 0.8)).long()
    batch = batch_of(frames.tolist(), labels.tolist(), vocabulary, int(torch.randint(-vocabulary, vocabulary, ())))
    if seed % 3 == 0:
        batch.scores[torch.rand(batch.scores.shape) < 0.05] = -torch.inf
    return batch


def layouts(scores):
    """The same values under other strides, and at an odd address."""
    reverse = list(range(scores.dim()))[::-1]
    yield scores.transpose(0, 1).contiguous().transpose(0, 1)
    yield scores.permute(reverse).contiguous().permute(reverse)
    yield scores.repeat_interleave(2, -1)[..., ::2]
    yield torch.cat([scores[..., :1], scores], -1)[..., 1:]
