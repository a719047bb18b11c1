"""Other kinds of model, tiny and untrained, and how words are spelled for them."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests import models
from tests.models import LETTERS, letter_tokenizer, mel_model_with_adapter, piece_tokenizer, subword_model_at_8_khz
from tests.utterances import hearing

speech = pytest.importorskip("pathsum.speech", exc_type=ImportError)
ModelTokenizer, hub, load = speech.text.tokenize.ModelTokenizer, speech.models.hub, speech.models.families.load


@pytest.mark.parametrize(
    ("word", "spelled"),
    [
        ("“Cab,”", "cab"),
        ("CAFÉ", None),
        ("CE\u0301de", "céde"),
        ("ça", "ca"),
        ("ßæ", "ssae"),
        ("‘we’d’", "we'd"),
        ("sea-bed", "sea|bed"),
        ("sea\u00adbed", "seabed"),
        ("<pad>", "pad"),
        ("<unk>", "unk"),
        ("</s>", "s"),
        ("|", ""),
        ("a2", None),
        ("да", None),
    ],
)
def test_spelling_by_letter(tmp_path, word, spelled):
    tokens = ModelTokenizer(letter_tokenizer(tmp_path), 16, 15).tokenize(word)
    assert tokens == (None if spelled is None else [LETTERS.index(c) for c in spelled])


@pytest.mark.parametrize(("word", "tokens"), [("Baded!", [2, 4]), ("à-c", [3, 1, 7]), ("<pad>", None), ("…", [])])
def test_spelling_by_piece(word, tokens):
    assert ModelTokenizer(piece_tokenizer(), 11, 10).tokenize(word) == tokens


@pytest.mark.parametrize(("build", "frame_seconds"), [(mel_model_with_adapter, 0.04), (subword_model_at_8_khz, 0.06)])
def test_frame_length_rate_and_blank_come_from_the_model(tmp_path, build, frame_seconds):
    network, *others = build(tmp_path)
    # With the blank far ahead on every frame, all paths tie, and the words go to the very end.
    torch.nn.init.zeros_(network.lm_head.weight)
    network.lm_head.bias.data[-1] = 9
    for part in (network, *others):
        part.save_pretrained(tmp_path)
    noise = np.random.default_rng(0).normal(size=45 * 22050)
    (word,) = speech.Aligner(tmp_path, refine_edges=False).align(noise, "A", sample_rate=22050).words
    assert word.end - word.start == pytest.approx(frame_seconds)
    assert word.end == pytest.approx(45, abs=1.5 * frame_seconds)


def test_a_model_that_cannot_serve_is_named(tmp_path):
    network, *others = subword_model_at_8_khz(tmp_path)
    for part in (network.hubert, *others):
        part.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="is not trained for CTC"):
        speech.Aligner(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(network.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="safetensors"):
        speech.Aligner(tmp_path)


def test_no_kernels_are_taken_from_the_hub(tmp_path):
    """transformers would fetch and run them unasked."""
    assert not load(models.saved(models.letter_model, tmp_path), None).network.use_kernels


def test_a_model_of_another_kind_is_refused_by_name(tmp_path):
    models.transformers.WhisperConfig().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="is a whisper model, which pathsum cannot run"):
        speech.Transcriber(tmp_path)


@pytest.mark.parametrize(
    "build", [models.letter_model, mel_model_with_adapter, subword_model_at_8_khz, *models.PARAKEETS.values()]
)
def test_a_batch_gives_each_clip_what_transformers_gives_it_alone(tmp_path, build):
    model = load(models.saved(build, tmp_path), dtype=torch.float32)
    clips = [np.random.default_rng(0).normal(size=count).astype(np.float32) for count in (30_000, 27_777, 23_456)]
    # The adapter's strided convolution hears the padding.
    assert model.ignores_padding or build is mel_model_with_adapter
    clips = clips if model.ignores_padding else clips[:1]
    network = type(model.network).from_pretrained(tmp_path).to(model.device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), torch.no_grad():
        for found, clip in [*zip(model.forward(clips), clips, strict=True), (model.forward(clips[-1:])[0], clips[-1])]:
            given = model.extractor(clip, sampling_rate=model.sample_rate, return_tensors="pt").to(model.device)
            if model.is_transducer:
                expected = network.get_audio_features(**given).pooler_output[0]
            else:
                expected = network(**given).logits[0].log_softmax(-1)
            torch.testing.assert_close(found, expected[: len(found)], atol=2e-3, rtol=0)
            assert len(expected) - len(found) <= ("parakeet" in network.config.model_type)


def test_a_model_that_overflows_float16_goes_on_in_float32(tmp_path):
    network, *others = models.letter_model(tmp_path)
    network.lm_head.weight.data[3] = 6e4 * network.lm_head.weight.data[3].sign()
    for part in (network, *others):
        part.save_pretrained(tmp_path)
    model = load(tmp_path, dtype=torch.float16)
    assert model.forward([speech.models.base.noise(8000)])[0].amax(1).isfinite().all()
    assert model.dtype == torch.float32


def test_the_blank_is_the_models_own_and_not_its_padding(tmp_path):
    network, *others = models.letter_model(tmp_path)
    network.config.blank_token_id = 14
    for part in (network, *others):
        part.save_pretrained(tmp_path)
    assert load(tmp_path).vocabulary.blank == hub.load_tokenizer(str(tmp_path)).vocabulary.blank == 14


@pytest.mark.parametrize("kind", ["space", "byte level", "byte fallback"])
@pytest.mark.parametrize("by_model", [True, False])
def test_words_are_spelled_as_the_tokenizer_spells_a_sentence(kind, by_model):
    text, tokenizer = "the café 日本語 ends", models.sentence_tokenizer(kind)
    names = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    scores = hearing([names[i] for i in tokenizer.encode(text)], names, space=" ")
    if by_model:
        audio, aligner = speech.audio.Audio("a", None, 0, len(scores) / 50), speech.aligner
        parts = speech.text.parse.load(text), audio, ModelTokenizer(tokenizer, len(names), 0)
        found = aligner.AlignmentTask(*parts, 0.02, aligner.AlignConfig()).align(scores)
    else:
        found = speech.align_emissions(scores, text, names, 0.02)
    assert [(word.kind, word.confidence) for word in found.words] == [("spelled", 1)] * 6
    greedy = speech.searches.GreedyCtc(ModelTokenizer(tokenizer, len(names), 0).vocabulary)
    heard = speech.decoding.heard_words(greedy.decode(scores[None], [len(scores)])[0][0])
    assert " ".join(word.text for word in heard) == text


@pytest.fixture
def mms(tmp_path):
    """Each language's adapter gives one token, whatever the audio."""
    letters = {"eng": "e", "deu": "abd", "yor": "ay", "srp-script_latin": "s", "srp-script_cyrillic": "\u0448"}
    vocab = {code: {name: i for i, name in enumerate(["<pad>", "<unk>", "|", *own])} for code, own in letters.items()}
    for code in reversed(vocab):
        config = models.transformers.Wav2Vec2Config(
            vocab_size=len(vocab[code]), conv_dim=[8] * 7, adapter_attn_dim=4, do_stable_layer_norm=True, **models.TINY
        )
        network = models.transformers.Wav2Vec2ForCTC(config)
        network.lm_head.bias.data[-1] = 99
        weights = {key: value for key, value in network.state_dict().items() if "adapter" in key or "lm_head" in key}
        save_file(weights, tmp_path / f"adapter.{code}.safetensors")
    (tmp_path / "vocab.json").write_text(json.dumps(vocab))
    tokenizer = models.transformers.Wav2Vec2CTCTokenizer(str(tmp_path / "vocab.json"), target_lang="eng")
    for part in (network, tokenizer, models.transformers.Wav2Vec2FeatureExtractor()):
        part.save_pretrained(tmp_path)
    return tmp_path


def test_an_mms_models_adapter_is_chosen_by_language(mms):
    noise = np.random.default_rng(0).normal(size=8000)
    for language, letter in {None: "e", "de-AT": "d", "deu": "d", "yo": "y", "srp-script_latin": "s"}.items():
        assert speech.Transcriber(mms, language=language).transcribe(noise, sample_rate=16000).text == letter
        assert hub.load_tokenizer(str(mms), language).vocabulary.names[-1] == letter
    assert speech.Aligner(mms, language="yor").align(noise, "y", sample_rate=16000).words[0].score == 1
    for language, message in {"sr": "2 adapters for 'sr': name one, such as srp-", "fr": "0 adapters"}.items():
        with pytest.raises(ValueError, match=message):
            speech.Aligner(mms, language=language)
