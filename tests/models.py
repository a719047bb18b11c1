"""Models of several kinds, tiny and untrained."""

import functools
import json

import pytest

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


def sentence_tokenizer(kind):
    """Only its pieces for "the" and "ends" are longer than a character or a byte."""
    if kind == "byte level":
        singles, merges = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), ["t h", "th e", "Ġ e", "Ġe n", "Ġ c"]
        splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    elif kind == "byte fallback":
        singles, merges = [*"▁thecafnds", *(f"<0x{byte:02X}>" for byte in range(256))], ["▁ t", "▁t h", "▁ e"]
        splitter = tokenizers.pre_tokenizers.Metaspace()
    else:
        singles, merges, splitter = list(" thecafnds日本語é"), [], None
    names = ["<pad>", *singles, *(merge.replace(" ", "") for merge in merges)]
    vocab, pairs = {name: i for i, name in enumerate(names)}, [tuple(merge.split()) for merge in merges]
    model = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, pairs, byte_fallback=True))
    model.pre_tokenizer = splitter
    return transformers.PreTrainedTokenizerFast(tokenizer_object=model, pad_token="<pad>")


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


def letter_model(folder):
    """Like the default model, it normalises its first convolution over the whole clip."""
    config = transformers.Wav2Vec2Config(
        vocab_size=16, pad_token_id=15, conv_dim=[8] * 7, initializer_range=0.5, **TINY
    )
    return transformers.Wav2Vec2ForCTC(config), transformers.Wav2Vec2FeatureExtractor(), letter_tokenizer(folder)


def parakeet(folder, kind):
    """`kind` is CTC, RNNT or TDT. It emits a token every few frames."""
    tokenizer, encoder = (
        piece_tokenizer(),
        {"subsampling_conv_channels": 4, "num_mel_bins": 16, "initializer_range": 0.5},
    )
    options = {"encoder_config": TINY | encoder, "vocab_size": 11, "initializer_range": 0.5}
    if kind == "CTC":
        options["pad_token_id"] = 10
    else:
        options |= {"pad_token_id": 0, "blank_token_id": 10, "decoder_hidden_size": 16, "max_symbols_per_step": 2}
    network = getattr(transformers, f"ParakeetFor{kind}")(getattr(transformers, f"Parakeet{kind}Config")(**options))
    bias = (network.ctc_head if kind == "CTC" else network.joint.head).bias.data
    bias[0], bias[10] = -30, 2
    for layer in network.encoder.layers:
        for each in layer.conv.norm.running_mean, layer.conv.norm.running_var, layer.conv.depthwise_conv.bias.data:
            each.uniform_(0.5, 1.5)
    for layer in network.encoder.subsampling.layers[0], *network.encoder.subsampling.layers[2:4]:
        layer.bias.data.uniform_(0, 0.5)
    return network, transformers.ParakeetFeatureExtractor(feature_size=16), tokenizer


PARAKEETS = {kind: functools.partial(parakeet, kind=kind) for kind in ("CTC", "RNNT", "TDT")}


def remembering(model):
    """Has a loaded model encode the same batch only once."""
    encode, known = model.encode, {}

    def remembered(features):
        if (key := features.values.cpu().numpy().tobytes()) not in known:
            known[key] = encode(features)
        return known[key]

    model.encode = remembered
    return model


def saved(build, folder):
    for part in build(folder):
        part.save_pretrained(folder)
    return folder
