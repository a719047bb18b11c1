"""A Hugging Face CTC model: from samples to each frame's log-probabilities."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from pathsum.speech.audio import Samples
from pathsum.speech.spelling import Speller

DEFAULT_MODEL = "facebook/wav2vec2-base-960h"
SHORTEST_SECONDS = 0.1
WINDOW_SECONDS = 20
CONTEXT_SECONDS = 2
"""Heard on each side of a window, and then dropped."""
_PROBE_SAMPLES = (10_240, 40_960)
"""Their difference is a multiple of every usual frame length."""

Progress = Callable[[float, float], None]
"""Called with the seconds of audio done, and the seconds in all."""


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub, the file formats and each model class raise their own kinds.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise ValueError(f"model {name}: cannot be loaded as a CTC model with safetensors weights: {reason}") from error


def _speller(name: str, config: Any, columns: int) -> Speller:
    blank = getattr(config, "pad_token_id", None)
    if blank is None or not 0 <= blank < columns:
        raise ValueError(f"model {name}: its blank (pad_token_id) is {blank}, not one of its {columns} outputs")
    with _loading(name):
        return Speller(transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False), columns, blank)


def load_speller(name: str) -> Speller:
    """A model's tokens, without its weights."""
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        columns = config.vocab_size
    return _speller(name, config, columns)


class AcousticModel:
    """A model with its tokenizer. Its frame length and its number of columns are measured, not assumed."""

    def __init__(self, name: str | os.PathLike[str], device: torch.device) -> None:
        name, self.device = os.fspath(name), device
        with _loading(name):
            network, report = transformers.AutoModelForCTC.from_pretrained(
                name, use_safetensors=True, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
            )
            self.extractor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
        if missing := sorted(key for key in report["missing_keys"] if "masked_spec_embed" not in key):
            raise ValueError(f"model {name}: is not trained for CTC: it has no weights for {missing[0]}")
        self.network = network.to(device).eval()
        self.rate: int = self.extractor.sampling_rate
        short, long = (self._run(np.zeros(count, np.float32)) for count in _PROBE_SAMPLES)
        self.hop, rest = divmod(_PROBE_SAMPLES[1] - _PROBE_SAMPLES[0], max(len(long) - len(short), 1))
        if rest or len(long) <= len(short):
            raise ValueError(f"model {name}: its frames are not a fixed number of samples apart")
        self.columns = long.shape[1]
        self.speller = _speller(name, network.config, self.columns)

    def seconds(self, frames: int) -> float:
        return round(frames * self.hop / self.rate, 6)

    @torch.inference_mode()
    def _run(self, samples: Samples) -> Tensor:
        features = self.extractor(samples, sampling_rate=self.rate, return_tensors="pt").to(self.device)
        logits: Tensor = self.network(**features).logits[0]
        return logits.log_softmax(-1)

    def scores(self, samples: Samples) -> Tensor:
        """T×V, for one window."""
        scores = self._run(samples)
        if not scores.amax(1).isfinite().all():
            raise ValueError("the model gives no finite scores for this audio")
        return scores

    def emissions(self, samples: Samples, progress: Progress | None = None) -> Tensor:
        """T×V scores. Every window starts on a whole frame, so frame t begins at sample t × hop throughout."""
        kept, context = (round(seconds * self.rate / self.hop) for seconds in (WINDOW_SECONDS, CONTEXT_SECONDS))
        # Small results kept between the model's large buffers would stop the heap from shrinking.
        whole = torch.empty(len(samples) // self.hop + context, self.columns, device=self.device)
        first, is_last = 0, False
        while not is_last:
            if progress:
                progress(first * self.hop / self.rate, len(samples) / self.rate)
            lead, end = min(first, context), (first + kept + context) * self.hop
            is_last = end >= len(samples)
            scores = self.scores(samples[(first - lead) * self.hop : end])
            own = scores[lead:] if is_last else scores[lead : lead + kept]
            whole[first : first + len(own)] = own
            first += len(own)
            del scores, own
        if progress:
            progress(len(samples) / self.rate, len(samples) / self.rate)
        return whole[:first]
