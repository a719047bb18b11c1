"""A model's parts, from the Hugging Face hub or a folder."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers

from pathsum.speech import languages
from pathsum.speech.text.tokenize import ModelTokenizer

DEFAULT_CTC_MODEL = "facebook/wav2vec2-base-960h"
"""For aligning and for graphs: it is small, and its frames are 20 ms apart."""
DEFAULT_RECOGNIZER = "nvidia/parakeet-tdt-0.6b-v3"
TRANSDUCERS = ("parakeet_rnnt", "parakeet_tdt")


@contextlib.contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub, the file formats and each model class raise their own kinds.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise ValueError(
            f"model {name}: cannot be loaded as a speech model with safetensors weights: {reason}"
        ) from error


def default_for_transcribing(has_graph: bool) -> str:
    return DEFAULT_CTC_MODEL if has_graph else DEFAULT_RECOGNIZER


def revision_of(name: str) -> object:
    """What changes when the model does: its commit on the hub, or its files' sizes and times."""
    if os.path.isdir(name):
        found = {path.name: path.stat() for path in sorted(Path(name).iterdir()) if path.is_file()}
        return [(file, status.st_size, status.st_mtime_ns) for file, status in found.items()]
    with loading(name):
        return Path(huggingface_hub.hf_hub_download(name, "config.json")).parent.name


def config_of(name: str) -> Any:
    with loading(name):
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def pretrained_network(name: str, auto_class: Any, task: str) -> Any:
    """In float32. No code is fetched or run: neither the model's own, nor the Hub's kernels."""
    with loading(name):
        network, report = auto_class.from_pretrained(
            name, use_safetensors=True, trust_remote_code=False, use_kernels=False, dtype=torch.float32,
            output_loading_info=True,
        )  # fmt: skip
    if missing := sorted(key for key in report["missing_keys"] if "masked_spec_embed" not in key):
        raise ValueError(f"model {name}: is not trained for {task}: it has no weights for {missing[0]}")
    return network.eval()


def pretrained_tokenizer(name: str, language: str | None) -> tuple[Any, str | None]:
    """With the adapter to load, if the model is one like MMS and is not set to that language already."""
    with loading(name):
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


def blank_of(name: str, config: Any, columns: int) -> int:
    """transformers' CTC models train with their padding as the blank, unless they name another."""
    key = "pad_token_id" if getattr(config, "blank_token_id", None) is None else "blank_token_id"
    if (blank := getattr(config, key, None)) is None or not 0 <= blank < columns:
        raise ValueError(f"model {name}: its blank ({key}) is {blank}, not one of its {columns} outputs")
    return int(blank)


def load_tokenizer(name: str, language: str | None = None) -> ModelTokenizer:
    """A model's tokens, without its weights."""
    config = config_of(name)
    with loading(name):
        columns = config.vocab_size
    tokenizer, adapter = pretrained_tokenizer(name, language)
    columns = tokenizer.vocab_size if adapter else columns
    return ModelTokenizer(tokenizer, columns, blank_of(name, config, columns))
