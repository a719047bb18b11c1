"""Several short clips through a model at once, each with the scores that it would get alone."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pathsum.speech.audio import Samples
from pathsum.speech.model import CONTEXT_SECONDS, WINDOW_SECONDS, AcousticModel

BATCH_SECONDS, MAX_PADDING = 80.0, 0.25
_PROBE_TOLERANCE = 0.02
"""Well above a GPU's rounding, and well below what padding does to a model that hears it."""


def batches(seconds: Sequence[float]) -> Iterator[list[int]]:
    """Indices of like lengths, the longest first. What is longer than the model's window goes alone."""
    batch: list[int] = []
    for i in sorted(range(len(seconds)), key=lambda i: -seconds[i]):
        longest = seconds[batch[0]] if batch else 0.0
        is_full = longest * (len(batch) + 1) > BATCH_SECONDS or longest > WINDOW_SECONDS + CONTEXT_SECONDS
        if is_full or seconds[i] < (1 - MAX_PADDING) * longest:
            yield batch
            batch = []
        batch.append(i)
    if batch:
        yield batch


class _EachAlone(torch.nn.Module):
    """Wav2vec 2's first convolution is normalised over the whole clip, so it must not see any padding."""

    def __init__(self, inner: torch.nn.Module, lengths: list[int]) -> None:
        super().__init__()
        self.inner, self.lengths = inner, lengths

    def forward(self, waves: Tensor) -> Tensor:
        parts = [self.inner(wave[None, :length])[0].T for wave, length in zip(waves, self.lengths, strict=True)]
        return pad_sequence(parts, batch_first=True).transpose(1, 2)


class Batcher:
    """A probe tells whether the model can ignore padding. If it cannot, its clips run one by one."""

    def __init__(self, model: AcousticModel) -> None:
        self.model, self.can_pad = model, False
        noise = [np.random.default_rng(0).normal(size=count).astype(np.float32) for count in (16_001, 11_111)]
        with contextlib.suppress(AttributeError, TypeError, ValueError, RuntimeError):
            pairs = zip(self._together(noise), map(model.scores, noise), strict=True)
            self.can_pad = all(a.shape == b.shape and (a - b).abs().max() < _PROBE_TOLERANCE for a, b in pairs)

    @torch.inference_mode()
    def _together(self, clips: Sequence[Samples]) -> list[Tensor]:
        model, network = self.model, self.model.network
        features = (model.extractor(clip, sampling_rate=model.rate, return_tensors="pt") for clip in clips)
        inputs = [each[network.main_input_name][0] for each in features]
        lengths = torch.tensor(list(map(len, inputs)))
        mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long().to(model.device)
        if front := getattr(network.base_model, "feature_extractor", None):
            network.base_model.feature_extractor = _EachAlone(front, lengths.tolist())
        try:
            logits = network(pad_sequence(inputs, batch_first=True).to(model.device), attention_mask=mask).logits
        finally:
            if front:
                network.base_model.feature_extractor = front
        frames = network._get_feat_extract_output_lengths(lengths).tolist()
        return [rows[:count].log_softmax(-1) for rows, count in zip(logits, frames, strict=True)]

    def emissions(self, clips: Sequence[Samples]) -> list[Tensor]:
        """For one of `batches`."""
        if self.can_pad and len(clips) > 1:
            return self._together(clips)
        return list(map(self.model.emissions, clips))
