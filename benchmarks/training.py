"""A whole training step of a transformers model, patched and not. The models have real sizes and random weights."""

import copy
import functools

import torch

import pathsum
from benchmarks.measure import relative_error, require
from benchmarks.peers import torchaudio_functional, transformers

SHAPE = "clips, seconds, labels"
CASES = ["Parakeet TDT 0.6B", "Parakeet RNN-T 0.6B", "Parakeet CTC 0.6B", "wav2vec 2.0 base"]


def parakeet_config(case):
    library = transformers()
    encoder = {"layerdrop": 0.0, "attention_bias": False, "convolution_bias": False, "scale_input": False}
    if "TDT" in case:
        return library.ParakeetTDTConfig(encoder_config=encoder | {"num_mel_bins": 128})
    return library.ParakeetRNNTConfig(encoder_config=encoder, vocab_size=1025, blank_token_id=1024)


def _model(case):
    """Without layer drop, so that every step does the same work."""
    library = transformers()
    if case == "wav2vec 2.0 base":
        return library.Wav2Vec2ForCTC(library.Wav2Vec2Config(layerdrop=0.0))
    if "CTC" in case:
        return library.ParakeetForCTC(library.ParakeetCTCConfig(encoder_config={"layerdrop": 0.0}))
    return (library.ParakeetForTDT if "TDT" in case else library.ParakeetForRNNT)(parakeet_config(case))


def _batch(model, clips, seconds, labels):
    config, is_raw = model.config, model.main_input_name == "input_values"
    shape = (clips, 16_000 * seconds) if is_raw else (clips, 100 * seconds + 1, config.encoder_config.num_mel_bins)
    inputs = {model.main_input_name: torch.randn(shape), "attention_mask": torch.ones(shape[:2], dtype=torch.long)}
    targets = {"labels": torch.randint(4, config.vocab_size - 1, (clips, labels))}
    if hasattr(model, "joint"):
        targets["decoder_input_ids"] = torch.nn.functional.pad(targets["labels"], (1, 0), value=config.blank_token_id)
    return inputs, targets


def _step(model, forward):
    """Forward under autocast, and backward. Returns the loss and the last layer's gradient."""
    with torch.autocast(model.device.type, torch.bfloat16):
        loss = forward()
    loss.backward()
    gradient = [each for each in model.parameters() if each.dim() > 1][-1].grad
    model.zero_grad()
    return loss.detach(), gradient


def run(meter, case):
    if not meter.on_gpu or not transformers() or ("RNN-T" in case and not torchaudio_functional()):
        return None
    shape = 16, 15, 200 if case == "wav2vec 2.0 base" else 67
    with meter.device:
        inputs, targets = _batch(model := _model(case).to(meter.device), *shape)
    patched = pathsum.patch(copy.copy(model))  # It shares the layers, and so their memory.
    encoder = model.wav2vec2 if case == "wav2vec 2.0 base" else model.encoder
    forwards = {
        "pathsum": lambda: patched(**inputs, **targets).loss,
        "transformers": lambda: model(**inputs, **targets).loss,
        "the encoder alone": lambda: encoder(**inputs).last_hidden_state.float().square().mean(),
    }
    calls = {name: functools.partial(_step, model, forward) for name, forward in forwards.items()}
    results = []
    for call in calls.values():
        transformers().set_seed(0)  # For the same dropout and masks.
        results.append(call())
    errors = [relative_error(ours, theirs.double()) for ours, theirs in zip(*results[:2], strict=True)]
    require(errors[0] < 2e-3 and errors[1] < 0.03, f"{case}: the loss and the gradient differ by {errors}")
    return meter.row(case, shape, None, calls)
