"""Other kinds of model, tiny and untrained, and how words are spelled for them."""

import json

import numpy as np
import pytest
import torch

speech = pytest.importorskip("pathsum.speech", exc_type=ImportError)
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

LETTERS = [*"abcdeknpsuwé'", "|", "<unk>", "<pad>"]
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def letter_tokenizer(folder):
    """Its added `<s>` and `</s>` lie past the model's columns."""
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(LETTERS)}))
    return transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))


def piece_tokenizer():
    pieces = ["<unk>", "▁", "▁bad", "▁a", "ed", *"abcde", "<pad>"]
    model = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=model, unk_token="<unk>", pad_token="<pad>")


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
    tokens = speech.spelling.Speller(letter_tokenizer(tmp_path), 16, 15).spell(word)
    assert tokens == (None if spelled is None else [LETTERS.index(c) for c in spelled])


@pytest.mark.parametrize(("word", "tokens"), [("Baded!", [2, 4]), ("à-c", [3, 1, 7]), ("<pad>", None), ("…", [])])
def test_spelling_by_piece(word, tokens):
    assert speech.spelling.Speller(piece_tokenizer(), 11, 10).spell(word) == tokens


def mel_model_with_adapter(folder):
    config = transformers.Wav2Vec2BertConfig(
        vocab_size=16, pad_token_id=15, add_adapter=True, output_hidden_size=16, **TINY
    )
    return transformers.Wav2Vec2BertForCTC(config), transformers.SeamlessM4TFeatureExtractor(), letter_tokenizer(folder)


def subword_model_at_8_khz(folder):
    config = transformers.HubertConfig(
        vocab_size=11, pad_token_id=10, conv_dim=[8] * 7, conv_stride=[5, 3, 2, 2, 2, 2, 2], **TINY
    )
    return (
        transformers.HubertForCTC(config),
        transformers.Wav2Vec2FeatureExtractor(sampling_rate=8000),
        piece_tokenizer(),
    )


@pytest.mark.parametrize(("build", "frame_seconds"), [(mel_model_with_adapter, 0.04), (subword_model_at_8_khz, 0.06)])
def test_frame_length_rate_and_blank_come_from_the_model(tmp_path, build, frame_seconds):
    network, *others = build(tmp_path)
    # With the blank far ahead on every frame, all paths tie, and the words go to the very end.
    torch.nn.init.zeros_(network.lm_head.weight)
    network.lm_head.bias.data[-1] = 9
    for part in (network, *others):
        part.save_pretrained(tmp_path)
    noise = np.random.default_rng(0).normal(size=45 * 22050)
    (word,) = speech.Aligner(tmp_path).align(noise, "A", sample_rate=22050).words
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
