import itertools
import math
import random
import shutil
import subprocess

import pytest
import torch

from pathsum.cli import main
from pathsum.search import NgramLM
from pathsum.text import kneser_ney, ngram
from tests.reference import ngram as reference

pytestmark = pytest.mark.filterwarnings("ignore:the text has too few")
SETTINGS = [[0], [1], [0, 0], [0, 0, 0], [0, 0, 1], [1, 1, 2], [0, 1, 1, 1], [0, 0, 0, 0, 0], [0, 0, 1, 2, 2]]


def random_text(seed, lines):
    """Zipf's law, with repeated phrases and an empty line now and then."""
    chance, size = random.Random(seed), 2 + 3 * lines
    weights = list(itertools.accumulate(1 / rank for rank in range(1, size + 1)))

    def draw(items, count):
        return " ".join(chance.choices(items, cum_weights=weights, k=count))

    words = [f"w{i}" for i in range(size)]
    phrases = [draw(words, 1 + i % 4) for i in range(size)]
    return [draw(phrases, chance.randrange(not line, 6)) for line in range(lines)]


def built(tmp_path, lines, thresholds):
    (tmp_path / "text").write_text("".join(f"{line}\n" for line in lines))
    options = ["--order", str(len(thresholds)), "--prune", *map(str, thresholds)]
    assert main(["lm", "build", str(tmp_path / "text"), "-o", str(tmp_path / "lm.arpa"), *options]) == 0
    return reference.parse((tmp_path / "lm.arpa").read_text())


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    weights = (torch.tensor([model[ngram] for ngram in expected], dtype=torch.float64) for model in (found, expected))
    torch.testing.assert_close(*weights, rtol=0, atol=2e-6)


@pytest.mark.parametrize("thresholds", SETTINGS, ids=str)
def test_probabilities_are_the_references(tmp_path, thresholds):
    for seed, count in enumerate([1, 2, 10, 40, 300]):
        lines = random_text(seed, count)
        assert_same(built(tmp_path, lines, thresholds), reference.kneser_ney(lines, thresholds))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("lmplz"), reason="needs KenLM's lmplz")
@pytest.mark.parametrize("thresholds", SETTINGS, ids=str)
def test_probabilities_are_those_of_lmplz(tmp_path, thresholds):
    for seed, count in enumerate([3, 10, 10, 40, 300, 3000]):
        ours = built(tmp_path, random_text(seed, count), thresholds)
        options = ["-o", len(thresholds), "--prune", *thresholds, "--text", tmp_path / "text", "-T", tmp_path]
        command = ["lmplz", "--discount_fallback", "-S", "100M", *map(str, options)]
        assert_same(ours, reference.parse(subprocess.run(command, capture_output=True, text=True, check=True).stdout))


@pytest.mark.parametrize("prune", [0, [0, 1], [2, 2, 3]])
def test_every_state_has_a_distribution(prune):
    lm = NgramLM.from_text(random_text(0, 100), 4, prune=prune)
    probs = lm.log_probs(torch.arange(lm.num_states)).double().exp()
    probs[:, lm.bos_id] = 0
    torch.testing.assert_close(probs.sum(1), torch.ones(lm.num_states, dtype=torch.float64), rtol=0, atol=1e-5)


def test_how_the_text_is_cut_into_batches_does_not_matter(tmp_path, monkeypatch):
    monkeypatch.setattr(ngram, "_SENTENCES_AT_ONCE", 3)
    monkeypatch.setattr(kneser_ney, "BATCH", 7)
    lines = random_text(1, 200)
    NgramLM.from_text((f"{line}\r\n" for line in lines), 3, prune=[0, 1]).save(tmp_path / "lm.arpa")
    assert_same(reference.parse((tmp_path / "lm.arpa").read_text()), reference.kneser_ney(lines, [0, 1, 1]))


def test_a_small_text_gets_fixed_discounts_and_a_warning():
    with pytest.warns(UserWarning, match="order 1, 2 to estimate discounts, so they are 0.5, 1, 1.5"):
        lm = NgramLM.from_text(["a"], 2)
    assert lm.score("a") == pytest.approx(2 * math.log(0.5 + 0.5 * (0.25 + 0.5 / 3)))


def test_an_order_may_be_longer_than_every_sentence(tmp_path):
    assert_same(built(tmp_path, ["a", "b a"], [0] * 7), reference.kneser_ney(["a", "b a"], [0] * 7))
    assert NgramLM(tmp_path / "lm.arpa").order == 7


def test_marks_of_sentences_are_ignored_and_unk_is_a_word(tmp_path):
    found = built(tmp_path, ["<s> a <unk> </s>", "<s> b <unk> a </s>"], [0, 0])
    assert_same(found, reference.kneser_ney(["a <unk>", "b <unk> a"], [0, 0]))


@pytest.mark.parametrize(
    ("sentences", "options", "kind", "message"),
    [
        ("a b", {}, TypeError, "not one string"),
        (["a", ["b"]], {}, TypeError, "sentence 1 must be a string, not list"),
        (["a\0"], {}, ValueError, "sentence 0 holds a NUL"),
        ([], {}, ValueError, "the text has no words"),
        (["", " "], {}, ValueError, "the text has no words"),
        (["a"], {"order": 0}, ValueError, "order is 0, but must be from 1 to 64"),
        (["a"], {"prune": [0, 1, 0]}, ValueError, "no count may be lower"),
        (["a"], {"prune": [0] * 4}, ValueError, "prune has 4 counts, but the order is 3"),
        (["a"], {"prune": 1e-7}, TypeError, "prune must be a whole number"),
    ],
)
def test_bad_arguments(sentences, options, kind, message):
    with pytest.raises(kind, match=message):
        NgramLM.from_text(sentences, **options)
