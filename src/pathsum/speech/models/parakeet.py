"""NVIDIA's Parakeet: one encoder, under a CTC layer or a transducer."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from pathsum.speech import windows
from pathsum.speech.audio import Samples
from pathsum.speech.models import hub
from pathsum.speech.models.base import Model, Padded, centered
from pathsum.speech.models.conformer import Conformer


class _Parakeet(Model):
    """The layer after the encoder stays in float32, like the frames that it makes."""

    needs_utterances = True

    @functools.cached_property
    def _encoder(self) -> Conformer:
        """It is first used, and so made, while the weights are in float32."""
        seconds, config = windows.LATEST_CUT + windows.CONTEXT_SECONDS, self.network.config.encoder_config
        frames = int(seconds * self.sample_rate / self.extractor.hop_length / config.subsampling_factor) + 2
        return Conformer(self.network.encoder, frames).eval()

    @functools.cached_property
    def _filters(self) -> tuple[Tensor, Tensor]:
        window = torch.hann_window(self.extractor.win_length, periodic=False, device=self.device)
        return window, self.extractor.mel_filters.T.to(self.device)

    def features(self, clips: Sequence[Samples]) -> Padded:
        """The extractor's normalised log-mel spectrogram, made on the device."""
        waves, (window, mel_filters), extractor = self._to_device(clips), self._filters, self.extractor
        samples = waves.values
        samples[:, 1:] = samples[:, 1:] - (extractor.preemphasis or 0) * samples[:, :-1]
        spectra = torch.stft(
            samples * waves.mask(),
            extractor.n_fft,
            extractor.hop_length,
            len(window),
            window,
            pad_mode="constant",
            return_complex=True,
        ).mT
        lengths = [length // extractor.hop_length for length in waves.lengths]
        mels = (spectra.real.square() + spectra.imag.square())[:, : max(lengths)] @ mel_filters
        values, variance = centered(Padded((mels + 2**-24).log(), lengths), correction=1)
        return Padded(values / (variance.sqrt() + 1e-5), lengths)

    def set_dtype(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._encoder.to(dtype)

    def _hidden_states(self, features: Padded) -> Padded:
        hidden, lengths = self._encoder(features.values.to(self.dtype), features.lengths)
        return Padded(hidden.float(), lengths)


class ParakeetCtc(_Parakeet):
    def _load_network(self, name: str) -> Any:
        return hub.pretrained_network(name, transformers.ParakeetForCTC, "CTC")

    def encode(self, features: Padded) -> Padded:
        hidden, lengths = self._hidden_states(features)
        head = self.network.ctc_head
        return Padded(torch.nn.functional.linear(hidden, head.weight[..., 0], head.bias).log_softmax(-1), lengths)


class ParakeetTransducer(_Parakeet):
    """RNN-T or TDT."""

    is_transducer = True

    def _load_network(self, name: str) -> Any:
        is_tdt = hub.config_of(name).model_type == "parakeet_tdt"
        kind = transformers.ParakeetForTDT if is_tdt else transformers.ParakeetForRNNT
        return hub.pretrained_network(name, kind, "TDT" if is_tdt else "RNN-T")

    def encode(self, features: Padded) -> Padded:
        hidden, lengths = self._hidden_states(features)
        return Padded(self.network.encoder_projector(hidden), lengths)

    def set_dtype(self, dtype: torch.dtype) -> None:
        super().set_dtype(dtype)
        for part in self.network.decoder, self.network.joint:
            part.to(dtype)

    @property
    def durations(self) -> tuple[int, ...]:
        """TDT's. RNN-T has none."""
        return tuple(getattr(self.network.config, "durations", ()))

    def predict(self, tokens: Tensor) -> Tensor:
        """B×U tokens to B×(U+1)×`width`: the joiner's other input before each token, and after the last."""
        predictions: Tensor = self.network.decoder(torch.nn.functional.pad(tokens, (1, 0), value=self.vocabulary.blank))
        return predictions

    def join(self, frames: Tensor, predictions: Tensor) -> Tensor:
        """Two of N×`width` to N rows of logits: the tokens', and then the durations'."""
        logits: Tensor = self.network.joint(predictions, frames.to(self.dtype)).float()
        return logits
