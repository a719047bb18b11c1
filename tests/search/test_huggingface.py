"""The hook against `generate` itself, on pretrained models."""

import functools
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from pathsum.search import hf_beam_search

transformers = pytest.importorskip("transformers")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPTS = {
    "google-t5/t5-small": ["translate English to German: The house is small.", "translate English to French: Yes."],
    "distilbert/distilgpt2": ["The best thing about the sea is", "Hello"],
}
EVERYTHING = dict.fromkeys(["return_dict_in_generate", "output_scores", "output_logits", "output_hidden_states"], True)


@functools.cache
def loaded(name):
    kind = transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForCausalLM
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right" if "t5" in name else "left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(PROMPTS[name], padding=True, return_tensors="pt").to(DEVICE)
    return kind.from_pretrained(name, attn_implementation="eager").to(DEVICE), inputs, tokenizer


def compare(model, **options):
    results = []
    for hook in ({}, {"custom_generate": hf_beam_search}):
        torch.manual_seed(0)
        results.append(model.generate(**options, **hook))
    true, found = results
    assert type(found) is type(true)
    if isinstance(true, dict):
        assert found.keys() == true.keys()
        true, found = (
            {key: part for key, part in result.items() if key not in ("cache", "past_key_values")} for result in results
        )
    assert_close(found, true, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", PROMPTS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"return_dict_in_generate": True, "num_return_sequences": 5, "eos_token_id": [1, 5, 13], "length_penalty": 0.0},
        EVERYTHING | {"output_attentions": True, "num_return_sequences": 3, "early_stopping": True},
        EVERYTHING | {"no_repeat_ngram_size": 2, "min_new_tokens": 6, "repetition_penalty": 1.3},
        {"early_stopping": "never", "length_penalty": 2.0, "use_cache": False, "num_beams": 2},
        {"num_beams": 1},
        {"do_sample": True, "num_beams": 2},
    ],
    ids=["plain", "ends", "records", "processors", "never", "greedy", "sampling"],
)
def test_text_models(name, options):
    model, inputs, _ = loaded(name)
    compare(model, **inputs, **{"num_beams": 5, "max_new_tokens": 8} | options)


def test_stop_strings():
    """`generate` withholds its `tokenizer` from a hook, and says that it has none. The criterion itself works."""
    model, inputs, tokenizer = loaded("distilbert/distilgpt2")
    options = {**inputs, "num_beams": 2, "max_new_tokens": 6}
    compare(model, **options, stopping_criteria=[transformers.StopStringCriteria(tokenizer, ["that", "."])])
    with pytest.raises(ValueError, match="could not locate a tokenizer"):
        model.generate(**options, stop_strings=".", tokenizer=tokenizer, custom_generate=hf_beam_search)


def test_a_streamer_gets_every_token_and_its_end():
    model, inputs, _ = loaded("distilbert/distilgpt2")
    streamer, prompt = mock.Mock(), inputs.input_ids[:1]
    found = model.generate(prompt, max_new_tokens=3, streamer=streamer, custom_generate=hf_beam_search)
    assert [name for name, *_ in streamer.mock_calls] == ["put"] * 4 + ["end"]
    assert torch.cat([call.args[0].flatten() for call in streamer.put.mock_calls]).tolist() == found[0].tolist()


def test_synced_gpus_go_on_until_the_others_are_done(monkeypatch):
    model, inputs, _ = loaded("distilbert/distilgpt2")
    others_running = [1] * 5 + [0]
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda flag, op: flag.add_(others_running.pop(0)))
    options = {**inputs, "num_beams": 2, "max_new_tokens": 3}
    found = model.generate(**options, synced_gpus=True, custom_generate=hf_beam_search)
    assert not others_running
    assert torch.equal(found, model.generate(**options))


def test_what_the_hook_cannot_do_is_refused():
    model, inputs, _ = loaded("distilbert/distilgpt2")
    for options, message in [
        ({"prompt_lookup_num_tokens": 2}, "assisted_generation: leave custom_generate out"),
        ({"assistant_model": model}, "assistant_model: leave custom_generate out"),
        ({"streamer": mock.Mock(), "num_beams": 2}, "streamer cannot be used with beam search"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.generate(inputs.input_ids[:1], max_new_tokens=2, custom_generate=hf_beam_search, **options)


def test_another_version_of_transformers_is_refused(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "6.0.0")
    with pytest.raises(RuntimeError, match=r"below 6, not 6\.0\.0"):
        hf_beam_search(None, None, None, None, None)


@pytest.mark.parametrize(
    "options",
    [
        {"return_dict_in_generate": True, "output_scores": True},
        {"return_timestamps": True, "temperature": (0.0, 0.4), "logprob_threshold": 0.0},
    ],
    ids=["scores", "fallback"],
)
def test_whisper(shared, options):
    name = "openai/whisper-tiny"
    sound = pytest.importorskip("pathsum.speech.audio").read_audio(
        shared / "speech" / "audio" / "1688-142285-0002.flac", 16_000
    )
    features = transformers.AutoProcessor.from_pretrained(name)(sound, sampling_rate=16_000, return_tensors="pt")
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name).to(DEVICE)
    compare(model, **features.to(DEVICE), num_beams=5, language="en", max_new_tokens=16, **options)
