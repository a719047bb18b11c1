"""Other kinds of model, tiny and untrained, and how words are spelled for them."""

import numpy as np
import pytest
import torch

from tests import models
from tests.models import LETTERS, letter_tokenizer, mel_model_with_adapter, piece_tokenizer, subword_model_at_8_khz

speech = pytest.importorskip("pathsum.speech", exc_type=ImportError)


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


@pytest.mark.parametrize("build", [models.letter_model, mel_model_with_adapter, subword_model_at_8_khz])
def test_a_batch_gives_each_clip_its_own_scores(tmp_path, build):
    from pathsum.speech import batching

    model = speech.Aligner(models.saved(build, tmp_path))._model
    batcher = batching.Batcher(model)
    clips = [np.random.default_rng(0).normal(size=count).astype(np.float32) for count in (30_000, 27_777, 23_456)]
    # The adapter's strided convolution hears the padding.
    assert batcher.can_pad or build is mel_model_with_adapter
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for together, clip in zip(batcher.emissions(clips), clips, strict=True):
            torch.testing.assert_close(together, model.emissions(clip), atol=1e-3, rtol=0)


def test_batches_hold_like_lengths():
    from pathsum.speech import batching

    assert list(batching.batches([1, 20, 30, 20, 1.2, 19, 20, 20, 29])) == [[2], [8], [1, 3, 6, 7], [5], [4, 0]]
