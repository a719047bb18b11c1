"""What the rest of `speech` needs of a model. Each family has an adapter."""

import abc
import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pathsum.speech.audio import Samples
from pathsum.speech.edges import Timing
from pathsum.speech.models import hub
from pathsum.speech.text.tokenize import ModelTokenizer

_PROBE_SAMPLES = (10_240, 40_960)
"""Their difference is a multiple of every usual frame length."""


class Padded(NamedTuple):
    """B×T×…, on the model's device, and how much of each row counts."""

    values: Tensor
    lengths: list[int]

    def mask(self) -> Tensor:
        """B×T: what is not padding. It does not wait for the device."""
        device = self.values.device
        lengths = torch.tensor(self.lengths, pin_memory=self.values.is_cuda).to(device, non_blocking=True)
        return torch.arange(self.values.shape[1], device=device) < lengths[:, None]

    def mask_if_ragged(self) -> Tensor | None:
        """A model is faster without a mask."""
        return self.mask().long() if min(self.lengths) < self.values.shape[1] else None


def attention_kernels() -> contextlib.AbstractContextManager[object]:
    """All but cuDNN's, which is compiled anew for each shape. Nearly every batch has a new one."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def noise(count: int) -> Samples:
    return np.random.default_rng(0).normal(0, 0.1, count).astype(np.float32)


class Model(abc.ABC):
    """A network with its tokens. An adapter says how samples become features, and features frames.

    A CTC model's frames are log-probabilities, and a transducer's are the input of its joiner.
    """

    is_transducer = False
    needs_utterances = False
    """Whether it loses words in short windows that begin anywhere."""
    ignores_padding = True
    """Whether a clip gets the same frames beside a longer one as alone."""

    def __init__(self, name: str, device: torch.device, language: str | None, dtype: torch.dtype) -> None:
        self.name, self.device, self.dtype, self.network = name, device, torch.float32, self._load_network(name)
        with hub.loading(name):
            self.extractor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
        tokenizer, adapter = hub.pretrained_tokenizer(name, language)
        self.has_adapters = bool(getattr(tokenizer, "target_lang", None))
        if adapter:
            with hub.loading(name):
                self.network.load_adapter(adapter, use_safetensors=True)
        self.network.to(device)
        self.sample_rate: int = self.extractor.sampling_rate
        self.hop, self.width = self._measure()
        """The samples from one frame to the next, and the numbers in a frame."""
        self.frame_seconds = self.hop / self.sample_rate
        columns = self.network.config.vocab_size if self.is_transducer else self.width
        self.tokenizer = ModelTokenizer(tokenizer, columns, hub.blank_of(name, self.network.config, columns))
        self.vocabulary = self.tokenizer.vocabulary
        self.set_dtype(dtype)

    @property
    def timing(self) -> Timing:
        return Timing.of(self.frame_seconds, has_durations=bool(getattr(self.network.config, "durations", ())))

    @abc.abstractmethod
    def _load_network(self, name: str) -> Any: ...

    @abc.abstractmethod
    def features(self, clips: Sequence[Samples]) -> Padded:
        """In float32."""

    @abc.abstractmethod
    def encode(self, features: Padded) -> Padded:
        """B×T×`width`, in float32. Frame t begins at sample t × `hop`."""

    def set_dtype(self, dtype: torch.dtype) -> None:
        """That of the network's arithmetic."""
        self.dtype = dtype
        self.network.to(dtype)

    def checked(self, clips: Sequence[Samples], frames: Padded) -> Padded:
        """These clips' frames, once they are known to be finite. A model that overflows float16 gives it up."""
        if (frames.values.amax(2).isfinite() | ~frames.mask()).all():
            return frames
        if self.dtype != torch.float16:
            raise ValueError("the model gives no finite scores for this audio")
        self.set_dtype(torch.float32)
        return self.checked(clips, self.encode(self.features(clips)))

    @torch.no_grad()
    def forward(self, clips: Sequence[Samples]) -> list[Tensor]:
        """The frames of each of one batch of short clips."""
        frames = self.checked(clips, self.encode(self.features(clips)))
        return [rows[:length] for rows, length in zip(*frames, strict=True)]

    def _measure(self) -> tuple[int, int]:
        short, long = (self.forward([noise(count)])[0] for count in _PROBE_SAMPLES)
        hop, rest = divmod(_PROBE_SAMPLES[1] - _PROBE_SAMPLES[0], max(len(long) - len(short), 1))
        if rest or len(long) <= len(short):
            raise ValueError(f"model {self.name}: its frames are not a fixed number of samples apart")
        return hop, long.shape[1]

    def _to_device(self, rows: Sequence[Samples]) -> Padded:
        """With zeros for padding. From pinned memory, the copy does not wait for a GPU's earlier work."""
        shape = len(rows), max(map(len, rows)), *rows[0].shape[1:]
        staged = torch.empty(shape, dtype=torch.float32, pin_memory=self.device.type == "cuda")
        for padded, row in zip(staged.numpy(), rows, strict=True):
            padded[: len(row)], padded[len(row) :] = row, 0
        return Padded(staged.to(self.device, non_blocking=staged.is_pinned()), list(map(len, rows)))


def centered(given: Padded, correction: int = 0) -> tuple[Tensor, Tensor]:
    """Each row less its mean over time, with zeros for padding; and its variance over time, as `torch.var` has it."""
    mask = given.mask().view(*given.values.shape[:2], *[1] * (given.values.dim() - 2))
    counts = mask.sum(1, keepdim=True)
    values = (given.values - (given.values * mask).sum(1, keepdim=True) / counts) * mask
    return values, values.square().sum(1, keepdim=True) / (counts - correction)
