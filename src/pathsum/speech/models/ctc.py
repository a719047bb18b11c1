"""wav2vec 2.0 and its kin, and any other CTC model of transformers."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from pathsum.speech.audio import Samples
from pathsum.speech.models import hub
from pathsum.speech.models.base import Model, Padded, attention_kernels, centered, noise

_PADDING_TOLERANCE = 0.02
"""Well above a GPU's rounding, and well below what padding does to a model that cannot ignore it."""


class _MaskedGroupNorm(torch.nn.Module):
    """Wav2vec 2 normalises each channel of its first convolution over the whole clip, and must not count padding."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.norm, (self.kernel,), (self.stride,) = layer.layer_norm, layer.conv.kernel_size, layer.conv.stride
        self.samples: list[int] | None = None
        """Each clip's, while a batch with padding runs."""

    def forward(self, channels: Tensor) -> Any:
        if self.samples is None:
            return self.norm(channels)
        mask = Padded(channels.mT, [(count - self.kernel) // self.stride + 1 for count in self.samples]).mask()[:, None]
        counts = mask.sum(2, keepdim=True)
        mean = channels.mul_(mask).sum(2, keepdim=True, dtype=torch.float32) / counts
        power = torch.linalg.vector_norm(channels, dim=2, keepdim=True, dtype=torch.float32).square() / counts
        scale = self.norm.weight[:, None] * ((power - mean.square()).clamp(min=0) + self.norm.eps).rsqrt()
        return torch.addcmul(self.norm.bias[:, None] - mean * scale, channels, scale, out=channels)


class CtcModel(Model):
    """Whether it can ignore padding is measured, not assumed."""

    def __init__(self, name: str, device: torch.device, language: str | None, dtype: torch.dtype) -> None:
        self._lock = threading.Lock()
        self._norm: _MaskedGroupNorm | None = None
        super().__init__(name, device, language, torch.float32)
        self.ignores_padding = self._is_same_when_padded()
        self.set_dtype(dtype)

    def _load_network(self, name: str) -> Any:
        network = hub.pretrained_network(name, transformers.AutoModelForCTC, "CTC")
        for layer in getattr(getattr(network.base_model, "feature_extractor", None), "conv_layers", [])[:1]:
            if isinstance(getattr(layer, "layer_norm", None), torch.nn.GroupNorm):
                layer.layer_norm = self._norm = _MaskedGroupNorm(layer)
        return network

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
        mask = features.mask_if_ragged()
        with self._lock, attention_kernels(), torch.no_grad():
            if self._norm is not None:
                self._norm.samples = None if mask is None else features.lengths
            try:
                logits = self.network(features.values.to(self.dtype), attention_mask=mask).logits
            finally:
                if self._norm is not None:
                    self._norm.samples = None
        lengths = [logits.shape[1]] * len(logits)
        if mask is not None:
            lengths = self.network._get_feat_extract_output_lengths(torch.tensor(features.lengths)).tolist()  # noqa: SLF001
        return Padded(logits.float().log_softmax(-1), lengths)

    def _is_same_when_padded(self) -> bool:
        clips = [noise(8001), noise(5555)]
        with contextlib.suppress(AttributeError, TypeError, ValueError, RuntimeError):
            together, (alone,) = self.forward(clips)[1], self.forward(clips[1:])
            return together.shape == alone.shape and bool((together - alone).abs().max() < _PADDING_TOLERANCE)
        return False
