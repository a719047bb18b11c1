"""`generate` in a patched model against transformers' own."""

import copy
import json
import pickle
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import pathsum
from pathsum.search import TransducerStream, huggingface
from tests.trainable import TRANSDUCERS, batch_for, tiny_model, transformers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PARAKEET = "nvidia/parakeet-tdt-0.6b-v3"
pytestmark = pytest.mark.filterwarnings("ignore:Using the model-agnostic default")


@pytest.fixture(params=TRANSDUCERS)
def parakeet(request):
    """It emits both blanks and labels, and TDT never stays on a frame for long: transformers sets no limit there."""
    model = tiny_model(request.param, max_symbols_per_step=3 if request.param == "parakeet_rnnt" else 10).eval()
    model.joint.head.bias.data[11], model.joint.head.bias.data[12:13] = 2, -2
    model.joint.head.bias.data[[0, 2]] = -99
    suppressed = list(range(12, model.joint.head.out_features)) or None
    model.generation_config.update(
        decoder_start_token_id=11, eos_token_id=0, pad_token_id=2, suppress_tokens=suppressed
    )
    with torch.backends.cudnn.flags(enabled=False):  # Its LSTM would round to TensorFloat-32.
        yield model.to(DEVICE)


def both(model, **options):
    """transformers' result, the patched model's, and whether that one ran our search."""
    expected, steps = model.generate(**options), TransducerStream.steps
    with mock.patch.object(TransducerStream, "steps", autospec=True, side_effect=steps) as spy:
        return expected, pathsum.patch(copy.deepcopy(model)).generate(**options), spy.called


def inputs_for(model):
    batch = batch_for(model, [[3]] * 4)
    return {name: batch[name] for name in ("input_features", "attention_mask")}


def test_parakeet_generates_what_it_did(parakeet):
    inputs = inputs_for(parakeet)
    labels = [token for token in parakeet.generate(**inputs).sequences.flatten().tolist() if token not in (2, 11)]
    assert labels
    for options in [{}, {"max_new_tokens": 3}, {"eos_token_id": labels[-1]}, {"decoder_start_token_id": 5}]:
        expected, found, is_ours = both(parakeet, **inputs, **options)
        assert is_ours
        assert type(found) is type(expected)
        assert_close(found.sequences, expected.sequences)
        assert_close(found.durations, expected.durations * (expected.sequences != 2))


def test_what_the_search_cannot_do_goes_to_transformers(parakeet):
    for options in [{"suppress_tokens": [4, *range(12, 17)]}, {"repetition_penalty": 1.5}, {"max_time": 1e3}]:
        expected, found, is_ours = both(parakeet, **inputs_for(parakeet), **options)
        assert not is_ours
        assert_close(dict(found), dict(expected))


def test_a_decoder_needs_a_parakeet():
    from pathsum.integrations.parakeet import decoder_for

    with pytest.raises(TypeError, match="must be a ParakeetForRNNT or a ParakeetForTDT, not Linear"):
        decoder_for(torch.nn.Linear(1, 1))


def test_a_text_model_searches_with_our_step_until_it_is_unpatched():
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, initializer_range=0.5)
    model, prompts = transformers.GPT2LMHeadModel(config).eval().to(DEVICE), torch.tensor([[3, 4], [5, 6]]).to(DEVICE)

    def generate(model, **options):
        torch.manual_seed(0)
        with mock.patch.object(huggingface, "beam_step", side_effect=huggingface.beam_step) as spy:
            return model.generate(
                prompts, max_new_tokens=5, eos_token_id=1, pad_token_id=0, **options
            ).tolist(), spy.called

    calls = [{"num_beams": 3}, {"num_beams": 3, "do_sample": True}, {}]
    expected = [generate(model, **options)[0] for options in calls]
    copied = pickle.loads(pickle.dumps(pathsum.patch(pathsum.patch(model))))
    assert [generate(copied, **options) for options in calls] == list(zip(expected, [True, False, False], strict=True))
    assert type(pathsum.unpatch(model)) is transformers.GPT2LMHeadModel
    assert generate(model, num_beams=3) == (expected[0], False)


@pytest.mark.slow
def test_the_real_parakeet_gives_the_known_tokens_also_through_the_pipeline(shared):
    from pathsum.integrations.parakeet import decoder_for
    from pathsum.speech import audio

    pipeline = transformers.pipeline("automatic-speech-recognition", PARAKEET, device=DEVICE, dtype=torch.float32)
    model, known = pathsum.patch(pipeline.model), json.loads((shared / "speech" / "parakeet_tdt.json").read_text())
    decoder = decoder_for(model, tokens=pipeline.tokenizer.convert_ids_to_tokens(range(model.config.vocab_size)))
    for name in list(known)[2::13]:
        samples = audio.read_audio(shared / "speech" / "audio" / f"{name}.flac", 16_000)
        with torch.no_grad():
            features = pipeline.feature_extractor(samples, sampling_rate=16_000, return_tensors="pt").to(DEVICE)
            encoded = model.get_audio_features(**features)
        ((best,),) = decoder.decode(encoded.pooler_output, encoded.attention_mask.sum(-1))
        assert {field: getattr(best, field) for field in known[name]} == known[name]
    with mock.patch.object(TransducerStream, "steps", autospec=True, side_effect=TransducerStream.steps) as spy:
        assert pipeline(samples)["text"] == known[name]["text"]
    assert spy.called
