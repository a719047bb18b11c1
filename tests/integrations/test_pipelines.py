"""transformers' speech pipeline, on a model that hears what the test says."""

from types import SimpleNamespace

import numpy as np
import pytest

import pathsum
from tests.models import LETTERS, TINY, letter_tokenizer, transformers
from tests.spoken import spoken, write_arpa

AUDIO = np.zeros(8 * 320 + 80, np.float32)


@pytest.fixture
def pipe(tmp_path):
    config = transformers.Wav2Vec2Config(
        **TINY, conv_dim=[8] * 7, vocab_size=len(LETTERS), pad_token_id=LETTERS.index("<pad>")
    )
    model = transformers.Wav2Vec2ForCTC(config).eval()
    logits = 5 + spoken(LETTERS, "<pad>", "a", "|", "b", "b", {"e": 0.6, "a": 0.3, "u": 0.1}, "d", "<pad>", floor=1e-9)
    model.lm_head.register_forward_hook(lambda *_: logits)
    parts = {"tokenizer": letter_tokenizer(tmp_path), "feature_extractor": transformers.Wav2Vec2FeatureExtractor()}
    return transformers.pipeline("automatic-speech-recognition", model, device="cpu", **parts)


def test_the_pipeline_takes_a_model_and_phrases_and_gives_word_times(pipe, tmp_path):
    greedy = pipe(AUDIO, return_timestamps="word")
    assert pathsum.patch_pipeline(pipe) is pipe
    assert pipe(AUDIO, return_timestamps="word") == greedy
    assert greedy["text"] == "a bed"
    lm = write_arpa(tmp_path / "lm.arpa", {"<s>": -99, "</s>": -1, "A": -1, "BAD": -1, "BED": -4}, {"A BAD": -0.1})
    assert pathsum.patch_pipeline(pipe, lm)([AUDIO, AUDIO]) == [{"text": "a bad"}] * 2
    assert pathsum.patch_pipeline(pipe, boost=iter(["Bud"]), beam_size=4)(AUDIO) == pipe(AUDIO) == {"text": "a bud"}


def test_a_call_takes_pyctcdecodes_arguments(pipe):
    pathsum.patch_pipeline(pipe)
    assert pipe(AUDIO, decoder_kwargs={"hotwords": ["bud"], "beam_width": 100})["text"] == "a bud"
    assert pipe(AUDIO, decoder_kwargs={"hotwords": ["bud"], "hotword_weight": 1.0})["text"] == "a bed"
    with pytest.raises(TypeError, match="token_min_logp"):
        pipe(AUDIO, decoder_kwargs={"token_min_logp": -5})


def test_a_mistake_leaves_the_pipeline_as_it_was(pipe):
    with pytest.raises(ValueError, match="'zoo', which the tokens cannot spell"):
        pathsum.patch_pipeline(pipe, boost=["zoo"])
    assert pipe.type == "ctc"
    with pytest.raises(TypeError, match="speech pipeline of a CTC model, not Wav2Vec2ForCTC"):
        pathsum.patch_pipeline(pipe.model)
    with pytest.raises(ValueError, match="which would be lost"):
        pathsum.patch_pipeline(SimpleNamespace(type="ctc_with_lm", decoder=object()))


@pytest.mark.slow
def test_parakeet_gets_times_in_seconds():
    from tests.recordings import SAMPLE, read_audio

    pipe, audio = transformers.pipeline("automatic-speech-recognition", "nvidia/parakeet-ctc-0.6b"), read_audio(SAMPLE)
    found = pathsum.patch_pipeline(pipe, SAMPLE.with_suffix(".arpa"))(audio, return_timestamps="word")
    assert found["text"].startswith("this voice is synthetic")
    assert found["chunks"][-1]["timestamp"][1] == pytest.approx(len(audio) / 16000, abs=1)
