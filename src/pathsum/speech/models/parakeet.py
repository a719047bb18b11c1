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
from pathsum.speech.models.base import Model, Padded, attention_kernels, centered


class _ProjectedPositions(torch.nn.Module):
    """A layer's projection of the relative positions, made once. For each clip anew it is a twelfth of the encoder.

    The positions of a shorter clip are the middle of a longer one's.
    """

    def __init__(self, projection: torch.nn.Module, positions: Tensor) -> None:
        super().__init__()
        self.projection, self.table = projection, torch.nn.Buffer(projection(positions).detach(), persistent=False)

    def forward(self, positions: Tensor) -> Any:
        if (spare := self.table.shape[1] - positions.shape[1]) < 0:
            return self.projection(positions)
        return self.table.narrow(1, spare // 2, positions.shape[1]).expand(len(positions), -1, -1)


class _Parakeet(Model):
    """Only the encoder takes half precision. What follows it is small, and decides between near ties."""

    def __init__(self, name: str, device: torch.device, language: str | None, dtype: torch.dtype) -> None:
        super().__init__(name, device, language, torch.float32)
        frames = int((windows.LATEST_CUT + windows.CONTEXT_SECONDS) / self.frame_seconds) + 2
        positions = self.network.encoder.encode_positions(torch.empty(1, frames, 0, device=device))
        for layer in self.network.encoder.layers:
            layer.self_attn.relative_k_proj = _ProjectedPositions(layer.self_attn.relative_k_proj, positions)
        self.set_dtype(dtype)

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
        self.dtype, encoder = dtype, self.network.encoder
        for part in encoder.subsampling, encoder.layers:  # The frequencies of the positions stay exact.
            part.to(dtype)

    def _hidden_states(self, features: Padded) -> Padded:
        encoder = self.network.encoder
        with attention_kernels():
            hidden = encoder(features.values.to(self.dtype), features.mask_if_ragged()).last_hidden_state
        lengths = encoder._get_subsampling_output_length(torch.tensor(features.lengths))  # noqa: SLF001
        return Padded(hidden.float(), lengths.tolist())


class ParakeetCtc(_Parakeet):
    def _load_network(self, name: str) -> Any:
        return hub.pretrained_network(name, transformers.ParakeetForCTC, "CTC")

    def encode(self, features: Padded) -> Padded:
        hidden, lengths = self._hidden_states(features)
        return Padded(self.network.ctc_head(hidden).log_softmax(-1), lengths)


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
        logits: Tensor = self.network.joint(predictions, frames)
        return logits
