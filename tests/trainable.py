"""Tiny models of transformers for every loss that `pathsum.patch` knows, and a batch for each."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

CTC_FAMILIES = list(transformers.models.auto.modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES)
TRANSDUCERS = {"parakeet_rnnt": "ParakeetForRNNT", "parakeet_tdt": "ParakeetForTDT"}
SMALL = {
    "hidden_size": 16,
    "output_hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "conv_dim": None,
    "subsampling_conv_channels": 4,
    "decoder_hidden_size": 16,
    "vocab_size": 12,
    "initializer_range": 0.3,
}


def _shrink(config):
    for key, value in config.to_dict().items():
        if key in SMALL:
            setattr(config, key, SMALL[key] or [8] * len(value))
        elif isinstance(value, float) and ("drop" in key or key.startswith("mask_")):
            setattr(config, key, 0.0)
    for key in config.sub_configs:
        _shrink(getattr(config, key))


def tiny_model(family, **options):
    """Without dropout or masking, so that a step in training mode repeats."""
    _shrink(config := transformers.AutoConfig.for_model(family))
    config.update({"pad_token_id": 2} | ({"blank_token_id": 11} if hasattr(config, "blank_token_id") else {}) | options)
    if family in TRANSDUCERS:
        return getattr(transformers, TRANSDUCERS[family])(config)
    return transformers.AutoModelForCTC.from_config(config)


def batch_for(model, labels=((3, 4, 4, 7), (5, 9)), seed=0):
    config, name = model.config, model.main_input_name
    encoder = getattr(config, "encoder_config", config)
    width = getattr(encoder, "feature_projection_input_dim", None) or getattr(encoder, "num_mel_bins", None)
    shapes = {"granite_speech5_ctc": (96, 320), "omniasr_ctc": (1, 6000)}
    shape = len(labels), *shapes.get(config.model_type, (6000,) if name == "input_values" else (96, width))
    size = 6000 if name == "input_values" else 96
    batch = {name: torch.randn(shape, generator=torch.Generator().manual_seed(seed))}
    batch["attention_mask"] = (torch.arange(size) < size * torch.linspace(1, 0.7, len(labels))[:, None]).long()
    if config.model_type == "omniasr_ctc":
        batch["padding_mask"] = batch.pop("attention_mask")
    padding = {"parakeet_rnnt": 11, "parakeet_tdt": 2}.get(config.model_type, -100)
    batch["labels"] = torch.tensor([[*row, *[padding] * (max(map(len, labels)) - len(row))] for row in labels])
    if config.model_type in TRANSDUCERS:
        batch["decoder_input_ids"] = torch.nn.functional.pad(batch["labels"], (1, 0), value=11)
    return {key: value.to(model.device) for key, value in batch.items()}
