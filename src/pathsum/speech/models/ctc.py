"""wav2vec 2.0 and its kin, and any other CTC model of transformers."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pathsum.speech.audio import Samples
from pathsum.speech.models import hub
from pathsum.speech.models.base import Model, Padded, centered, noise

_PADDING_TOLERANCE = 0.02
"""Well above a GPU's rounding, and well below what padding does to a model that cannot ignore it."""


class _Unpadded(torch.nn.Module):
    """Wav2vec 2's first convolution is normalised over the whole clip, so it must not see any padding."""

    def __init__(self, encoder: torch.nn.Module, lengths: list[int]) -> None:
        super().__init__()
        self.encoder, self.lengths = encoder, lengths

    def forward(self, waves: Tensor) -> Tensor:
        """`lengths` turns from samples into frames."""
        parts = [self.encoder(wave[None, :length])[0].T for wave, length in zip(waves, self.lengths, strict=True)]
        self.lengths[:] = map(len, parts)
        return pad_sequence(parts, batch_first=True).transpose(1, 2)


class CtcModel(Model):
    """Whether it can ignore padding is measured, not assumed."""

    def __init__(self, name: str, device: torch.device, language: str | None, dtype: torch.dtype) -> None:
        self._lock = threading.Lock()
        super().__init__(name, device, language, torch.float32)
        self.ignores_padding = self._is_same_when_padded()
        self.set_dtype(dtype)

    def _load_network(self, name: str) -> Any:
        return hub.pretrained_network(name, transformers.AutoModelForCTC, "CTC")

    def features(self, clips: Sequence[Samples]) -> Padded:
        if type(self.extractor) is not transformers.Wav2Vec2FeatureExtractor:
            each = (self.extractor(clip, sampling_rate=self.sample_rate, return_tensors="pt") for clip in clips)
            return self._to_device([found[self.network.main_input_name][0].numpy() for found in each])
        waves = self._to_device(clips)
        if not self.extractor.do_normalize:
            return waves
        values, variance = centered(waves)
        return Padded(values / (variance + 1e-7).sqrt(), waves.lengths)

    def encode(self, features: Padded) -> Padded:
        mask, lengths, base = features.mask_if_ragged(), list(features.lengths), self.network.base_model
        with self._lock:
            encoder = None if mask is None else getattr(base, "feature_extractor", None)
            if encoder:
                base.feature_extractor = _Unpadded(encoder, lengths)
            try:
                logits = self.network(features.values.to(self.dtype), attention_mask=mask).logits
            finally:
                if encoder:
                    base.feature_extractor = encoder
        return Padded(logits.float().log_softmax(-1), [logits.shape[1]] * len(logits) if mask is None else lengths)

    def _is_same_when_padded(self) -> bool:
        clips = [noise(8001), noise(5555)]
        with contextlib.suppress(AttributeError, TypeError, ValueError, RuntimeError):
            together, (alone,) = self.forward(clips)[1], self.forward(clips[1:])
            return together.shape == alone.shape and bool((together - alone).abs().max() < _PADDING_TOLERANCE)
        return False
