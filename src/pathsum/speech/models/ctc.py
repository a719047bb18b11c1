"""A Hugging Face CTC model: from samples to each frame's log-probabilities."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pathsum.speech import languages
from pathsum.speech.audio import Samples
from pathsum.speech.text.tokenize import ModelTokenizer

DEFAULT_MODEL = "facebook/wav2vec2-base-960h"
MIN_SECONDS = 0.1
CHUNK_SECONDS, CONTEXT_SECONDS = 20, 2
BATCH_SECONDS, MAX_PADDING = 80.0, 0.25
_PROBE_SAMPLES = (10_240, 40_960)
"""Their difference is a multiple of every usual frame length."""
_PADDING_TOLERANCE = 0.02
"""Well above a GPU's rounding, and well below what padding does to a model that cannot ignore it."""

Progress = Callable[[float, float], None]
"""Called with the work done, and the work in all."""


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub, the file formats and each model class raise their own kinds.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise ValueError(f"model {name}: cannot be loaded as a CTC model with safetensors weights: {reason}") from error


def revision_of(name: str) -> object:
    """What changes when the model does: its commit on the hub, or its files' sizes and times."""
    if os.path.isdir(name):
        found = {path.name: path.stat() for path in sorted(Path(name).iterdir()) if path.is_file()}
        return [(file, status.st_size, status.st_mtime_ns) for file, status in found.items()]
    with _loading(name):
        return Path(huggingface_hub.hf_hub_download(name, "config.json")).parent.name


def _load_pretrained_tokenizer(name: str, language: str | None) -> tuple[Any, str | None]:
    """With the adapter to load, if the model is one like MMS and is not set to that language already."""
    with _loading(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if language is None or not getattr(tokenizer, "target_lang", None):
        return tokenizer, None
    if len(adapters := languages.matching(language, list(tokenizer.vocab))) != 1:
        others = ", ".join(adapters or list(tokenizer.vocab)[:20])
        raise ValueError(f"model {name}: has {len(adapters)} adapters for {language!r}: name one, such as {others}")
    if adapters[0] == tokenizer.target_lang:
        return tokenizer, None
    tokenizer.set_target_lang(adapters[0])
    return tokenizer, adapters[0]


def _blank_of(name: str, config: Any, columns: int) -> int:
    """transformers' CTC models train with their padding as the blank, unless they name another."""
    key = "pad_token_id" if getattr(config, "blank_token_id", None) is None else "blank_token_id"
    if (blank := getattr(config, key, None)) is None or not 0 <= blank < columns:
        raise ValueError(f"model {name}: its blank ({key}) is {blank}, not one of its {columns} outputs")
    return int(blank)


def load_tokenizer(name: str, language: str | None = None) -> ModelTokenizer:
    """A model's tokens, without its weights."""
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        columns = config.vocab_size
    tokenizer, adapter = _load_pretrained_tokenizer(name, language)
    columns = tokenizer.vocab_size if adapter else columns
    return ModelTokenizer(tokenizer, columns, _blank_of(name, config, columns))


def batches(seconds: Sequence[float]) -> Iterator[list[int]]:
    """Indices of clips of like length, the longest first. What is longer than a chunk goes alone."""
    batch: list[int] = []
    for i in sorted(range(len(seconds)), key=lambda i: -seconds[i]):
        longest = seconds[batch[0]] if batch else 0.0
        is_full = longest * (len(batch) + 1) > BATCH_SECONDS or longest > CHUNK_SECONDS + CONTEXT_SECONDS
        if is_full or seconds[i] < (1 - MAX_PADDING) * longest:
            yield batch
            batch = []
        batch.append(i)
    if batch:
        yield batch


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


class CtcModel:
    """A model with its tokenizer. Its hop and its number of columns are measured, not assumed."""

    def __init__(self, name: str | os.PathLike[str], device: torch.device, language: str | None = None) -> None:
        name, self.device = os.fspath(name), device
        with _loading(name):
            network, report = transformers.AutoModelForCTC.from_pretrained(
                name, use_safetensors=True, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
            )
            self._extractor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
        if missing := sorted(key for key in report["missing_keys"] if "masked_spec_embed" not in key):
            raise ValueError(f"model {name}: is not trained for CTC: it has no weights for {missing[0]}")
        tokenizer, adapter = _load_pretrained_tokenizer(name, language)
        self.has_adapters = bool(getattr(tokenizer, "target_lang", None))
        if adapter:
            with _loading(name):
                network.load_adapter(adapter, use_safetensors=True)
        self.network = network.to(device).eval()
        self.sample_rate: int = self._extractor.sampling_rate
        short, long = (self._run(np.zeros(count, np.float32)) for count in _PROBE_SAMPLES)
        self.hop, rest = divmod(_PROBE_SAMPLES[1] - _PROBE_SAMPLES[0], max(len(long) - len(short), 1))
        if rest or len(long) <= len(short):
            raise ValueError(f"model {name}: its frames are not a fixed number of samples apart")
        self.frame_seconds = self.hop / self.sample_rate
        self.tokenizer = ModelTokenizer(tokenizer, long.shape[1], _blank_of(name, network.config, long.shape[1]))
        self.vocabulary = self.tokenizer.vocabulary

    def _features(self, samples: Samples) -> Any:
        return self._extractor(samples, sampling_rate=self.sample_rate, return_tensors="pt")

    @torch.inference_mode()
    def _run(self, samples: Samples) -> Tensor:
        logits: Tensor = self.network(**self._features(samples).to(self.device)).logits[0]
        return logits.log_softmax(-1)

    def forward(self, samples: Samples) -> Tensor:
        """T×V, for one chunk."""
        log_probs = self._run(samples)
        if not log_probs.amax(1).isfinite().all():
            raise ValueError("the model gives no finite scores for this audio")
        return log_probs

    def chunked(self, pieces: Iterable[Samples], seconds: float, left: float, right: float) -> Iterator[Tensor]:
        """The emissions of so many seconds at a time, each computed with `left` and `right` seconds of context.

        Chunks start on whole frames, so frame t begins at sample t × hop however the samples came.
        """
        size, before, after = (round(each * self.sample_rate / self.hop) for each in (seconds, left, right))
        held, lead, tail = np.zeros(0, np.float32), 0, None
        for piece in filter(len, pieces):
            held, tail = np.append(held, piece) if len(held) else piece, None
            while len(held) >= (end := (lead + size + after) * self.hop):
                log_probs = self.forward(held[:end])
                yield log_probs[lead : lead + size]
                tail = log_probs[lead + size :] if len(held) == end else None
                held, lead = held[max(lead + size - before, 0) * self.hop :], min(lead + size, before)
                del log_probs
        if tail is not None:
            yield tail
        elif len(held) >= MIN_SECONDS * self.sample_rate:
            yield self.forward(held)[lead:]

    def emissions(self, samples: Samples, progress: Progress | None = None) -> Tensor:
        """T×V, for a recording of any length. `progress` counts seconds."""
        report, seconds = progress or (lambda *_: None), len(samples) / self.sample_rate
        # Small results kept between the model's large buffers would stop the heap from shrinking.
        whole = torch.empty(len(samples) // self.hop + 100, len(self.vocabulary.names), device=self.device)
        report(done := 0, seconds)
        for chunk in self.chunked([samples], CHUNK_SECONDS, CONTEXT_SECONDS, CONTEXT_SECONDS):
            whole[done : done + len(chunk)] = chunk
            done += len(chunk)
            del chunk
            report(min(done * self.hop / self.sample_rate, seconds), seconds)
        report(seconds, seconds)
        return whole[:done]

    @torch.inference_mode()
    def _run_batch(self, clips: Sequence[Samples]) -> list[Tensor]:
        inputs = [self._features(clip)[self.network.main_input_name][0] for clip in clips]
        lengths, base = list(map(len, inputs)), self.network.base_model
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long().to(self.device)
        if encoder := getattr(base, "feature_extractor", None):
            base.feature_extractor = _Unpadded(encoder, lengths)
        try:
            logits = self.network(pad_sequence(inputs, batch_first=True).to(self.device), attention_mask=mask).logits
        finally:
            if encoder:
                base.feature_extractor = encoder
        return [rows[:length].log_softmax(-1) for rows, length in zip(logits, lengths, strict=True)]

    @functools.cached_property
    def ignores_padding(self) -> bool:
        """Whether two clips of noise get the same emissions together as alone."""
        noise = [np.random.default_rng(0).normal(size=count).astype(np.float32) for count in (16_001, 11_111)]
        with contextlib.suppress(AttributeError, TypeError, ValueError, RuntimeError):
            pairs = zip(self._run_batch(noise), map(self.forward, noise), strict=True)
            return all(a.shape == b.shape and (a - b).abs().max() < _PADDING_TOLERANCE for a, b in pairs)
        return False

    def batch_emissions(self, clips: Sequence[Samples]) -> list[Tensor]:
        """For one of `batches`: each clip gets the emissions that it would get alone."""
        return self._run_batch(clips) if len(clips) > 1 and self.ignores_padding else list(map(self.emissions, clips))
