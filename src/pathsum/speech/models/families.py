"""Choosing the adapter for a model."""

import os

import torch
import transformers

from pathsum._core import checks
from pathsum.speech.models import hub
from pathsum.speech.models.base import Model
from pathsum.speech.models.ctc import CtcModel
from pathsum.speech.models.parakeet import ParakeetCtc, ParakeetTransducer

_ADAPTERS: dict[str, type[Model]] = {"parakeet_ctc": ParakeetCtc, **dict.fromkeys(hub.TRANSDUCERS, ParakeetTransducer)}


def load(
    name: str | os.PathLike[str],
    device: str | torch.device | None = None,
    language: str | None = None,
    dtype: torch.dtype | None = None,
) -> Model:
    """A model of another kind is refused before its weights are fetched."""
    if dtype not in (None, torch.float16, torch.bfloat16, torch.float32):
        raise ValueError(f"dtype is {dtype!r}, but must be torch.float16, torch.bfloat16 or torch.float32")
    place, config = checks.choose_device(device), hub.config_of(name := os.fspath(name))
    if config.model_type not in _ADAPTERS and type(config) not in transformers.MODEL_FOR_CTC_MAPPING:
        raise ValueError(
            f"model {name}: is a {config.model_type} model, which pathsum cannot run: choose a CTC model, "
            "such as wav2vec 2.0, MMS or Parakeet CTC, or Parakeet RNN-T or TDT"
        )
    dtype = dtype or (torch.float16 if place.type == "cuda" else torch.float32)
    return _ADAPTERS.get(config.model_type, CtcModel)(name, place, language, dtype)
