import gzip
import itertools
import lzma
import math
import pickle
import random

import numpy as np
import pytest
import torch

from pathsum._core import reading
from pathsum.kernels.ngram import layout
from pathsum.search import NgramLM
from tests.graphs import BIGRAMS, SAVED_AS
from tests.reference import ngram as reference

LN_10 = math.log(10)


@pytest.fixture
def load(tmp_path):
    def run(text, **options):
        (tmp_path / "lm").write_bytes(text.encode() if isinstance(text, str) else text)
        return NgramLM(tmp_path / "lm", **options)

    return run


@pytest.mark.parametrize("order", [1, 2, 3, 4, 7])
def test_scores_follow_the_definition_whatever_ngrams_are_missing(load, device, order):
    for seed in range(3):
        chance = random.Random(seed)
        model = reference.random_model(chance, order, num_words=2 + 2 * seed)
        lm = load(reference.to_arpa(model)).to(device)
        listed = list(model)
        sentences = [[word for _ in range(12) for word in chance.choice(listed)][:12] for _ in range(40)]
        sentences[0][3] = "unheard"
        expected = torch.tensor(
            [
                [reference.log_prob(model, order, ["<s>", *s[:i]], w) for i, w in enumerate([*s, "</s>"])]
                for s in sentences
            ]
        )
        states, found = lm.start_state, []
        for words in zip(*sentences, strict=True):
            log_probs, states = lm.advance(states, lm.word_ids(words))
            found.append(log_probs)
        torch.testing.assert_close(torch.stack([*found, lm.final_log_probs(states)], 1).cpu(), expected)
        torch.testing.assert_close(torch.tensor([lm.word_scores(sentence) for sentence in sentences]), expected)
        every = [[reference.log_prob(model, order, s, word) for word in lm.words] for s in sentences[:3]]
        torch.testing.assert_close(lm.log_probs(states[:3]).cpu(), torch.tensor(every))


def test_a_sentence_is_a_string_or_words_with_or_without_its_ends(load):
    lm = load(BIGRAMS)
    for sentence, options, expected in [
        ("a\tan\n", {}, [0.1, 0.2, 0.3]),
        (["a", "an"], {"bos": False}, [0.5, 0.2, 0.3]),
        (" café  A \0a", {"eos": False}, [1.75, 2.1, 2]),
        ("", {}, [1.5]),
        ("", {"eos": False}, []),
    ]:
        assert lm.word_scores(sentence, **options) == pytest.approx([-x * LN_10 for x in expected])
        assert lm.score(sentence, **options) == pytest.approx(-sum(expected) * LN_10)
    assert (lm.order, lm.num_ngrams, lm.words[lm.unk_id], "a" in lm, "A" in lm) == (2, 10, "<unk>", True, False)


def test_shapes_broadcast_and_numbers_out_of_range_are_refused_or_harmless(load, device):
    lm = load(BIGRAMS).to(device)
    states = torch.arange(lm.num_states, dtype=torch.int32, device=device)
    assert torch.equal(lm.advance(states[:, None], list(range(lm.num_words)))[0], lm.log_probs(states))
    assert lm.advance([], [])[1].shape == (0,)
    assert lm.advance(0, 3)[0].shape == ()
    wild = torch.tensor([-1, 7, 2**32 + 3, -(2**63)], device=device)
    assert all(map(torch.equal, lm.advance(wild, wild, validate=False), lm.advance([0] * 4, lm.unk_id)))
    for states, words, kind, message in [
        (0, wild[:1], ValueError, r"words holds -1, but the model has 7 words \(0 to 6\)"),
        ([0, 5], 0, ValueError, "states holds 5, but the model has 5 states"),
        ([0, 1], [0, 1, 2], ValueError, "do not broadcast"),
        (0.5, 0, TypeError, "states must hold whole numbers"),
        (0, ["a"], TypeError, "words must be a tensor"),
    ]:
        with pytest.raises(kind, match=message):
            lm.advance(states, words)


def test_a_device_gets_one_copy(load, gpu):
    lm = load(BIGRAMS)
    moved = lm.to("cuda")
    assert (lm.device.type, moved.device.type, moved.score("a")) == ("cpu", "cuda", lm.score("a"))
    assert lm.to(gpu).table is moved.table
    assert moved.to("cpu").table is lm.table


def test_the_back_ends_give_the_same_bits_on_a_real_model(shared, gpu):
    lm = NgramLM(shared / "graph" / "lm.arpa.gz")
    states = torch.randint(lm.num_states, (300,))
    call = states[:, None], torch.arange(lm.num_words)
    assert all(torch.equal(a, b.cpu()) for a, b in zip(lm.advance(*call), lm.to(gpu).advance(*call), strict=True))


def test_the_listed_arcs_and_back_offs_are_the_model(load):
    lm = load(reference.to_arpa(reference.random_model(random.Random(0), 4)))
    arcs = {(state, word): rest for state, word, *rest in zip(*(part.tolist() for part in lm.arcs()), strict=True)}
    weights, shorter = (part.tolist() for part in lm.backoffs())
    assert list(arcs) == sorted(arcs)
    for first, word in itertools.product(range(lm.num_states), range(lm.num_words)):
        state, total = first, 0.0
        while (state, word) not in arcs:
            state, total = shorter[state], total + weights[state]
        expected = total + arcs[state, word][0], arcs[state, word][1]
        assert tuple(each.item() for each in lm.advance(first, word)) == pytest.approx(expected, abs=1e-5)


def test_histories_that_the_model_cannot_tell_apart_share_a_state(load):
    lm = load(BIGRAMS)
    assert lm.advance(lm.start_state, lm.word_ids(["all", "unheard"]))[1].tolist() == [0, 0]


def random_sentences(model, count=100):
    chance, listed = random.Random(0), list(model)
    return [" ".join(word for _ in range(4) for word in chance.choice(listed)) for _ in range(count)]


@pytest.mark.parametrize("name", ["lm.ngram", "lm.arpa", "lm.arpa.gz", "LM.ARPA.XZ"])
def test_a_saved_model_scores_the_same(load, tmp_path, name):
    model = reference.random_model(random.Random(1), 5)
    lm = load(reference.to_arpa(model))
    lm.save(tmp_path / name)
    assert (tmp_path / name).read_bytes()[:2] == {"m": b"\x89p", "a": b"\\d", "z": b"\x1f\x8b", "Z": b"\xfd7"}[name[-1]]
    for again in (NgramLM(str(tmp_path / name)), pickle.loads(pickle.dumps(lm))):
        assert (again.words, again.num_ngrams) == (lm.words, lm.num_ngrams)
        for sentence in random_sentences(model):
            assert again.word_scores(sentence) == pytest.approx(lm.word_scores(sentence), rel=1e-6, abs=1e-6)
    again.save(tmp_path / name)
    with pytest.raises(FileExistsError):
        lm.save(tmp_path / "lm")


def test_a_table_grows_for_missing_contexts_and_for_a_well_compressed_file(load):
    ngrams = itertools.product(["a", "b", "c"], repeat=8)
    model = dict.fromkeys([("<s>",), ("</s>",), ("a",), ("b",), ("c",), *ngrams], (-0.5, 0))
    lm = load(lzma.compress(reference.to_arpa(model).encode()))
    assert lm.num_ngrams == 3 + sum(3**n for n in range(1, 9))
    assert len(lm.table) < 5 * lm.num_ngrams
    sparse = reference.random_model(random.Random(0), 6, num_words=50, per_order=500)
    sparse = {ngram: weights for ngram, weights in sparse.items() if len(ngram) in (1, 6)}
    lm = load(reference.to_arpa(sparse))
    for words in map(str.split, random_sentences(sparse)):
        expected = [reference.log_prob(sparse, 6, words[:i], word) for i, word in enumerate(words)]
        assert lm.word_scores(words, bos=False, eos=False) == pytest.approx(expected, rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("how", SAVED_AS)
@pytest.mark.parametrize("block_bytes", [7, 1 << 20])
def test_however_the_file_was_saved_and_wherever_a_block_ends(load, monkeypatch, how, block_bytes):
    expected = load(BIGRAMS)
    monkeypatch.setattr(reading, "_BLOCK_BYTES", block_bytes)
    lm = load(gzip.compress(SAVED_AS[how]("A title\n" + BIGRAMS)))
    assert (lm.words, lm.table.tolist()) == (expected.words, expected.table.tolist())


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *(
            (text, float(text))
            for text in ["-1e-3", "+.5", "-2.", "-1.5E+1", "0", "-99", "-1.234567890123456789012345"]
        ),
        *((text, -100) for text in ["-inf", "-Infinity", "-1e999", "-250"]),
        ("-1e-400", 0),
    ],
)
def test_numbers(load, text, value):
    for old, sentence, rest in [("-1.5\t", "all", 0), ("-0.2\t", "a an", -0.5), ("-0.25\n", "a all", -2)]:
        lm = load(BIGRAMS.replace(old, text + old[-1]))
        assert lm.score(sentence, bos=False, eos=False) == pytest.approx((rest + value) * LN_10, rel=1e-6)


def test_an_ngram_may_be_repeated_only_with_the_same_weights(load):
    twice = BIGRAMS.replace("2=3", "2=4").replace("an </s>\n", "an </s>\n\n-0.2 a an\n")
    assert load(twice).num_ngrams == 10
    with pytest.raises(ValueError, match="lm, line 19: the 2-gram 'a an' is listed twice, with different weights"):
        load(twice.replace("-0.2 a", "-0.3 a"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (BIGRAMS, "", "is not an ARPA file"),
        (BIGRAMS, "mmap lm http://kheafield.com/code format version 5\n\0\0", "is a KenLM binary.*give the ARPA file"),
        ("\\end\\\n", "", "is cut short: it has no"),
        ("\\2-grams:", "\\3-grams:", r"line 14: expected \\2-grams:"),
        ("ngram 2", "ngram 3", "line 3: 'ngram 3=3' is not ngram 2=COUNT"),
        ("ngram 2=3", "\n".join(f"ngram {n}=0" for n in range(2, 66)), "line 66: claims 65-grams"),
        ("2=3", "2=1999999990", "line 19: the header claims 1,999,999,990 2-grams, and there are only 3"),
        ("1=7", "1=1999999990", "line 14: the header claims 1,999,999,990 1-grams, and there are only 7"),
        ("a an", "a", "line 16: has 2 fields, but a 2-gram has 3 or 4"),
        ("a an", "a an -1 -1", "line 16: has 5 fields"),
        ("a an", "a an a", "line 16: 'a' is not the logarithm"),
        *(
            ("-0.2\t", f"{bad} ", f"line 16: '{bad}' is not the")
            for bad in ["-0,2", "-", "1e", ".", "inf", "1e5", "-1_"]
        ),
        ("</s>", "end", "has no 1-gram for </s>"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_is_refused_with_its_line(load, old, new, message):
    with pytest.raises(ValueError, match=message):
        load(BIGRAMS.replace(old, new))


@pytest.fixture
def saved(load, tmp_path):
    load(reference.to_arpa(reference.random_model(random.Random(0), 3, per_order=10))).save(tmp_path / "saved")
    return (tmp_path / "saved").read_bytes()


def test_our_file_is_checked(load, saved):
    assert load(gzip.compress(saved)).order == 3
    damaged = saved[:200] + bytes([saved[200] ^ 1]) + saved[201:]
    assert load(damaged, verify=False).order == 3
    for data, message in [
        (damaged, "checksum is wrong"),
        (saved[:-2] + b"!\n", "checksum is wrong"),
        (saved[:-1], "cut short"),
        (saved[:30], "cut short"),
        (saved[:16] + b"\2" + saved[17:], "has version 2 of the format"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(data)


def test_lookups_stay_in_range_whatever_the_table_holds(load, device, saved):
    lm = load(saved)
    body = lm.table[layout.HEADER :]
    for halves in (
        torch.randint(-2, lm.num_states + 2, (2 * len(body),)),
        torch.randint(-(2**31), 2**31, (2 * len(body),)),
    ):
        body[:] = halves.int().view(torch.int64)
        fresh = pickle.loads(pickle.dumps(lm)).to(device)
        with np.errstate(all="ignore"):
            states = fresh.advance(torch.arange(lm.num_states)[:, None], torch.arange(lm.num_words))[1]
        assert 0 <= states.min() <= states.max() < lm.num_states
        for listed in (lm.arcs, lm.backoffs):
            with pytest.raises(ValueError, match="is damaged"):
                listed()


@pytest.mark.slow
@pytest.mark.parametrize("model", ["shared", "estimated"])
def test_scores_are_kenlms(shared, tmp_path, model):
    kenlm = pytest.importorskip("kenlm")
    sentences = [line.partition(" ")[2] for line in (shared / "speech" / "text").read_text().splitlines()]
    path = shared / "graph" / "lm.arpa.gz"
    if model == "estimated":
        with pytest.warns(UserWarning, match="discounts"):
            NgramLM.from_text(sentences[::2], 5).save(path := tmp_path / "lm.arpa")
    ours, theirs = NgramLM(path), kenlm.Model(str(path))
    for sentence, bos in itertools.product(sentences, [True, False]):
        expected = [LN_10 * score for score, _, _ in theirs.full_scores(sentence, bos=bos)]
        assert ours.word_scores(sentence, bos=bos) == pytest.approx(expected, rel=1e-6)
