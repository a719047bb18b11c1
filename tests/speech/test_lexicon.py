"""Phones from a pronouncing dictionary. The scores are constructed, and the model is tiny and untrained."""

import gzip
import json
import wave
from pathlib import Path

import numpy as np
import pytest
import torch

from pathsum.cli import main
from tests import models
from tests.utterances import FRAME_SECONDS, LETTERS, hearing

speech = pytest.importorskip("pathsum.speech", exc_type=ImportError)

PHONES = ["<blk>", *"dlmnrstw", "aa", "ah", "ay", "dh", "eh", "er", "ey", "iy", "ow", "uw"]
ENTRIES = [
    ("the", "DH AH0"), ("the", "DH IY1"), ("tomato", "T AH0 M EY1 T OW2"), ("tomato", "T AH0 M AA1 T OW2"),
    ("read", "R EH1 D"), ("read", "R IY1 D"), ("either", "IY1 DH ER0"), ("either", "AY1 DH ER0"), ("two", "T UW1"),
    ("twenty", "T W EH1 N T IY0"), ("twenty", "T W EH1 N IY0"), ("a.m.", "EY2 EH1 M"), ("don't", "D OW1 N T"),
    ("don't", "D OW1 N"), ("sea", "S IY1"), ("azure", "AE1 ZH ER0"),
]  # fmt: skip
STYLES = {
    "CMUdict 0.7": (";;; A comment\n", lambda word, n, phones: f"{word.upper()}{f'({n})' * bool(n)}  {phones}"),
    "CMUdict": ("", lambda word, n, phones: f"{word}{f'({n + 1})' * bool(n)} {phones}" + " # name, french" * n),
    "NLTK's CMUdict": ("", lambda word, n, phones: f"{word.upper()} {n + 1} {phones}"),
    "MFA": ("", lambda word, n, phones: f"{word}\t" + "0.99\t0.1\t1.0\t1.0\t" * n + phones),
    "Kaldi": ("<unk> SPN\n!SIL SIL\n", lambda word, n, phones: f"{word} {phones}"),
    "Kaldi's lexiconp": ("", lambda word, n, phones: f"{word} {('1', '5e-05')[n]} {phones}"),
}


def written(style="Kaldi"):
    head, line = STYLES[style]
    numbers = [[word for word, _ in ENTRIES[:i]].count(word) for i, (word, _) in enumerate(ENTRIES)]
    return head + "".join(line(word, n, phones) + "\n" for (word, phones), n in zip(ENTRIES, numbers, strict=True))


@pytest.fixture(autouse=True)
def _with_a_lexicon(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lexicon").write_text(written())


def align(said, text, names=PHONES, device="cpu", **options):
    scores = hearing(said.split(), names).to(device)
    return speech.align_emissions(scores, text, names, FRAME_SECONDS, lexicon="lexicon", **options)


def phones(alignment):
    return [" ".join(token.token for token in word.tokens) for word in alignment.words]


@pytest.mark.parametrize("style", STYLES)
def test_the_audio_chooses_among_the_pronunciations_of_each_style(style):
    Path("lexicon").write_text(written(style))
    said = ["d ow n", "r iy d", "dh iy", "t ah m aa t ow", "dh ah", "t ah m ey t ow", "ay dh er"]
    found = align(" ".join(said), "Don’t read “the” tomato,\nthe tomato. Either!")
    assert (phones(found), found.warnings, found.gaps) == (said, (), ())
    assert min(word.confidence for word in found.words) > 0.99


@pytest.mark.parametrize(
    "saved",
    [lambda text: text.replace("\n", "\r\n").encode("utf-16"), lambda text: gzip.compress(text.encode("utf-8-sig"))],
)
def test_a_lexicon_as_people_save_it(saved):
    Path("lexicon").write_bytes(saved(written("MFA").rstrip()))
    assert phones(align("dh iy s iy", "the sea")) == ["dh iy", "s iy"]


@pytest.mark.parametrize("separator", ["", "|"])
def test_numbers_compounds_and_optional_words_have_their_pronunciations(native, separator):
    parts = [["t w eh n iy", "t uw"], ["ey eh m"], ["r iy d"], [], ["dh iy", "s iy"]]
    said = f" {separator} ".join(part for word in parts for part in word)
    found = align(said, "22 a.m. (read) [either] the-sea", PHONES + list(separator), native)
    assert (phones(found), found.words[0].reading) == (list(map(" ".join, parts)), "twenty-two")
    assert min(word.confidence for word in found.words) > 0.99


def test_a_long_text_with_gaps_and_unspoken_lines(native, monkeypatch):
    monkeypatch.setattr("pathsum.speech.pronunciations.BATCH_FRAMES", 1000)
    random = np.random.default_rng(0)
    chosen = [ENTRIES[i] for i in random.integers(len(ENTRIES) - 1, size=300)]
    said, words = [each.lower().translate(dict.fromkeys(b"012")) for _, each in chosen], [word for word, _ in chosen]
    lines = [words[:100], ["tomato"] * 9, words[100:130], words[130:]]
    audio = " ".join([*said[:100], ".", *said[100:130], ". l l l l .", *said[130:]])
    found = align(audio, "\n".join(map(" ".join, lines)), device=native, refine_edges=False)
    assert (phones(found), [gap.heard for gap in found.gaps]) == ([*said[:100], *[""] * 9, *said[100:]], ["l l l l"])
    starts = [round(token.start / FRAME_SECONDS) for word in found.words for token in word.tokens]
    path = hearing(audio.split(), PHONES).argmax(1)
    assert starts == ((path > 0) & (path != PHONES.index("l"))).nonzero()[:, 0].tolist()


def test_a_word_without_a_pronunciation_is_a_wildcard_and_is_named():
    found = align("dh iy t ah m aa t ow l aa l r iy d w aa s iy", "The tomato Lal, read azure sea", refine_edges=False)
    assert phones(found) == ["dh iy", "t ah m aa t ow", "", "r iy d", "", "s iy"]
    assert [(w.word, w.start, w.end) for w in found.words if w.kind == "wildcard"] == [
        ("Lal,", 0.68, 0.82),
        ("azure", 1.04, 1.12),
    ]
    (warning,) = found.warnings
    assert warning.endswith("which are wildcards: lal, azure (the model has no 'AE1')")


def test_ipa_may_have_stress_and_phones_of_several_tokens():
    Path("lexicon").write_text("go\t\u0261 \u02c8oʊ\nchew\tt\u0361ʃ u\n", encoding="utf-8")
    assert phones(align("g o ʊ tʃ u", "go chew", ["<blk>", "g", "o", "ʊ", "tʃ", "u"])) == ["g o ʊ", "tʃ u"]


def test_a_digit_may_be_a_phone():
    Path("lexicon").write_text("eux 2\ndeux d 2\n")
    assert phones(align("2 d 2", "eux deux", ["<blk>", "d", "2"])) == ["2", "d 2"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"the DH AH\n\nsea\n", "lexicon, line 3: must be a word and then 1 to 1,000 phones"),
        (b"the 0.5\n", "lexicon, line 1: must be a word"),
        (b";;; nothing\n", "lexicon: holds no pronunciations"),
        (b"the DH AH\nd\xe9j\xe0 D EY\n", "lexicon.*line 2"),
        (b"the D @\n", "not the model's tokens, such as '@' in 'the'"),
        (b"two T UW\n", "the text: lexicon lacks most of its words, such as 'the'"),
        ("".join(f"the DH{' AH' * n}\n" for n in range(300)).encode(), "line 257: a word may have 256"),
    ],
    ids=["no phones", "only a number", "empty", "Latin-1", "other phones", "other words", "too many"],
)
def test_a_bad_lexicon(content, message):
    Path("lexicon").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        align("dh iy s iy", "the sea")


def test_arpabet_is_not_taken_for_letters():
    with pytest.raises(ValueError, match="choose a model of the same phones"):
        align("T H E", "the", LETTERS)


def phone_model(folder):
    (folder / "vocab.json").write_text(json.dumps({name: i for i, name in enumerate(["<pad>", *PHONES[1:], "<unk>"])}))
    transformers = models.transformers
    config = transformers.Wav2Vec2Config(vocab_size=len(PHONES) + 1, conv_dim=[8] * 7, **models.TINY)
    tokenizer = transformers.Wav2Vec2PhonemeCTCTokenizer(str(folder / "vocab.json"))
    return transformers.Wav2Vec2ForCTC(config), transformers.Wav2Vec2FeatureExtractor(), tokenizer


def test_the_commands_with_a_phone_model_and_a_corpus_that_notices_changes(tmp_path, capsys):
    torch.manual_seed(0)
    for folder in ("model", "corpus"):
        Path(folder).mkdir()
    models.saved(phone_model, tmp_path / "model")
    with wave.open("corpus/a.wav", "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(np.random.default_rng(0).integers(-999, 999, 16_000, np.int16))
    Path("corpus/a.txt").write_text("Two sea")
    options = ["--model", "model", "--lexicon", "lexicon", "--keep-lines"]
    assert main(["align", "corpus/a.wav", "corpus/a.txt", *options, "-o", "a.json"]) == 0
    assert phones(speech.Alignment.load("a.json")) == ["t uw", "s iy"]

    def aligned_again(*more):
        capsys.readouterr()
        assert main(["align-corpus", "corpus", "-o", "out", *options, *more]) == 0
        return capsys.readouterr().out.startswith("1 aligned")

    assert [aligned_again(), aligned_again(), aligned_again("--no-refine-edges")] == [True, False, True]
    Path("lexicon").write_text(written().replace("S IY1", "S EY1"))
    assert (aligned_again("--no-refine-edges"), phones(speech.Alignment.load("out/a.json"))) == (True, ["t uw", "s ey"])


def test_a_transducer_takes_no_lexicon(tmp_path):
    with pytest.raises(ValueError, match="a lexicon needs a CTC model"):
        speech.Aligner(models.saved(models.PARAKEETS["TDT"], tmp_path), lexicon="lexicon")
