"""Language models, lexicons and boosted phrases, through the CTC search."""

import gzip
import math
import random

import pytest
import torch

from pathsum import kernels
from pathsum.search import CTCDecoder, NgramLM
from tests.reference.fusion import fusion_score
from tests.spoken import log_likelihood, spoken, write_arpa

LETTERS = ["", " ", *"abcdefghijklmnopqrstuvwxyz'-"]
PIECES = ["", "▁a", "▁A", "n", "▁", "t", "▁at", ",", "▁t.a", "a", "▁an", "▁zq"]
UNIGRAMS = {"<s>": -99, "</s>": -1, "A": -0.7, "AN": -1.2, "AT": -1.4, "T": -3.9, "TAN": -2.5, "CAT": -1.5, "CAP": -4}
BIGRAMS = {"<s> A": -0.2, "A AN": -2.9, "AT A": -0.1, "AN </s>": -0.3, "AT CAP": -0.01}
PHRASES = {"a": 1.0, "a a": 2.0, "A at": 3.0, "at a an": 0.5, "ant": 7.0, "zq a": 2.5, "t, a a": 4.0, "a zq": -1.0}
WEIGHTS = {"lm_weight": 0.7, "word_bonus": 0.3, "unknown_penalty": 0.9}


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    return NgramLM(write_arpa(tmp_path_factory.mktemp("lm") / "words.arpa", UNIGRAMS, BIGRAMS))


def few_paths(labels, batch, frames=8):
    """Scores with 16 paths each, so that the default beam holds them all."""
    draw, scores = random.Random(0), torch.full((batch, frames, len(labels)), -math.inf)
    for b in range(batch):
        for t in range(frames):
            chosen = draw.sample(range(len(labels)), 1 + t % 2)
            scores[b, t, chosen] = torch.randn(len(chosen)).log_softmax(0)
    return scores


def texts(decoder, scores, boost=None):
    return [each.text for each in decoder.decode(scores, boost=boost)[0]]


@pytest.mark.parametrize(
    ("has_lm", "lexicon", "boost"),
    [
        (True, None, PHRASES),
        pytest.param(True, None, {}, marks=pytest.mark.slow_if_interpreted),
        pytest.param(False, None, PHRASES, marks=pytest.mark.slow_if_interpreted),
        pytest.param(True, ["a", "At", "an", "t", "zq", "ant"], PHRASES, marks=pytest.mark.slow_if_interpreted),
        pytest.param(False, ["a", "at", "an", "t", "zq"], {}, marks=pytest.mark.slow_if_interpreted),
    ],
)
def test_a_score_is_the_sum_of_its_parts(device, interpreted, lm, has_lm, lexicon, boost):
    lm, scores = lm if has_lm else None, few_paths(PIECES, 3 if interpreted else 30)
    lists = [{"an": 2.0, "an a t": 3.0} if b % 3 == 2 and boost else boost for b in range(len(scores))]
    everything = CTCDecoder(PIECES).decode(scores.to(device)) if lexicon else None
    decoder = CTCDecoder(PIECES, lm, lexicon=lexicon, beam_threshold=math.inf, **WEIGHTS)
    for b, hypotheses in enumerate(decoder.decode(scores.to(device), boost=lists)):
        found = [each for each in hypotheses if each.score > -math.inf]
        assert [each.score for each in found] == sorted((each.score for each in found), reverse=True)
        for each in found:
            expected = log_likelihood(scores[b], each.tokens) + fusion_score(
                each.text, lm, lexicon, lists[b], **WEIGHTS
            )
            assert each.score == pytest.approx(expected, abs=1e-4)
        allowed = (
            [each for each in everything[b] if fusion_score(each.text, None, lexicon) == 0] if lexicon else hypotheses
        )
        assert len(found) == len(allowed)


def test_a_model_over_tokens_scores_each(device, tmp_path):
    unigrams = {
        "<s>": -99,
        "</s>": -1,
        **{piece: -0.3 * i for i, piece in enumerate(PIECES[:-1]) if piece not in ("", ",")},
    }
    lm = NgramLM(write_arpa(tmp_path / "tokens.arpa", unigrams, {"▁a n": -0.1, "t a": -0.2, "<s> ▁an": -0.1}))
    decoder, scores = CTCDecoder(PIECES, lm, beam_threshold=math.inf, **WEIGHTS), few_paths(PIECES, 2)
    for utterance, hypotheses in zip(scores, decoder.decode(scores.to(device), boost=PHRASES), strict=True):
        for each in hypotheses:
            runs = [run.split() for run in " ".join(PIECES[t] for t in each.tokens).replace(",", "").split("▁zq")]
            log_prob = sum(lm.score(run, bos=i == 0, eos=i == len(runs) - 1) for i, run in enumerate(runs))
            log_prob += (len(runs) - 1) * -3 * math.log(10)
            expected = 0.7 * log_prob + 0.3 * sum(PIECES[token] != "," for token in each.tokens)
            expected += log_likelihood(utterance, each.tokens) + fusion_score(each.text, boost=PHRASES)
            assert each.score == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("separator", ["|", "<space>"])
def test_a_model_over_characters_may_name_the_separator_and_the_case_otherwise(tmp_path, separator):
    unigrams = {"<s>": -99, "</s>": -1, "A": -0.5, "B": -0.7, separator: -0.9}
    lm = NgramLM(write_arpa(tmp_path / "letters.arpa", unigrams, {f"A {separator}": -0.1}))
    best = CTCDecoder(LETTERS, lm, lm_weight=1, word_bonus=0).decode(spoken(LETTERS, *"ba b"))[0][0]
    assert best.score == pytest.approx(lm.score(["B", "A", separator, "B"]))
    with pytest.raises(ValueError, match="lm is over another model's tokens"):
        CTCDecoder(PIECES, lm)


@pytest.mark.parametrize("beam_size", [12, pytest.param(50, marks=pytest.mark.slow)])
def test_both_back_ends_prune_alike_and_streams_do_too(device, interpreted, lm, monkeypatch, beam_size):
    scores = (3 * torch.randn((1, 14, len(PIECES)) if interpreted else (8, 200, len(PIECES)))).log_softmax(-1)
    decoder = CTCDecoder(PIECES, lm, beam_size, beam_threshold=11)
    stream = decoder.open(len(scores), PHRASES)
    for chunk in scores.to(device).split(9, 1):
        stream.advance(chunk)
    found = stream.finish()
    monkeypatch.setattr(kernels, "backend", lambda device: "cpu")
    for ours, expected in zip(found, decoder.decode(scores, boost=PHRASES), strict=True):
        assert [(each.tokens, each.frames, each.durations) for each in ours] == [
            (each.tokens, each.frames, each.durations) for each in expected
        ]
        assert [each.score for each in ours] == pytest.approx([each.score for each in expected], abs=1e-4)


def test_the_model_settles_a_doubt_by_the_context_and_spells_what_it_lacks(lm):
    decoder, doubt = CTCDecoder(LETTERS, lm), ("c", "a", {"t": 0.5, "p": 0.5})
    assert texts(decoder, spoken(LETTERS, *"an ", *doubt))[0] == "an cat"
    assert texts(decoder, spoken(LETTERS, *"at ", *doubt))[0] == "at cap"
    assert texts(decoder, spoken(LETTERS, *"a zyzygy at", floor=1e-5))[0] == "a zyzygy at"


def test_old_doubts_do_not_crowd_out_a_boosted_word():
    doubts = [{"a": 0.55, "e": 0.45}, " "] * 8
    scores = spoken(LETTERS, *doubts, {"c": 0.999, "k": 0.001}, *"atya")
    assert texts(CTCDecoder(LETTERS), scores, ["Katya"])[0].endswith("a katya")


@pytest.mark.parametrize(("bonus", "text"), [(2, "cat sat"), (4, "cap sat"), (15, "cap sat"), (500, "cap sat")])
def test_a_bonus_counts_once_for_a_whole_word(bonus, text):
    scores = spoken(LETTERS, "c", "a", {"t": 1, "p": math.exp(-3)}, *" sat", floor=1e-10)
    assert texts(CTCDecoder(LETTERS), scores, {"CAP": bonus})[0] == text


@pytest.mark.parametrize("phrase", ["the united states of north america", "the united state", "nited", "armys"])
def test_a_partial_match_keeps_no_bonus(lm, phrase):
    scores = spoken(LETTERS, *"the united states of north army", floor=1e-7)
    for decoder in (CTCDecoder(LETTERS), CTCDecoder(LETTERS, lm)):
        plain, boosted = decoder.decode(scores)[0][0], decoder.decode(scores, boost={phrase: 9})[0][0]
        assert (boosted.text, boosted.score) == (plain.text, pytest.approx(plain.score, abs=1e-3))


@pytest.mark.parametrize(
    ("labels", "said", "phrase"),
    [
        (["", " ", "S", "T", "R", "A", "E"], "STRAS.SE", "Straße"),
        (["", " ", "É", "T"], "ÉTÉ", "e\u0301te\u0301"),
        (["", "▁", "t", "<0xC3>", "<0xA9>"], ["▁", "<0xC3>", "<0xA9>", "t"], "Ét"),
        (["", "▁O", "'", "Neil", "▁Jr", "."], ["▁O", "'", "Neil", "▁Jr", "."], "  o\u2019neil,\tJR. "),
        (["", "▁Anne", "-", "Marie", "▁"], ["▁Anne", "-", "Marie"], "anne marie"),
        (["", "▁", "去北", "京了", "京"], ["▁", "去北", "京了"], "北京"),
        (["", "去", "北", "京"], "去北京", "北京"),
    ],
)
def test_phrases_match_whatever_the_case_accents_and_punctuation(labels, said, phrase):
    scores = spoken(labels, *(label if label in labels else "" for label in said))
    assert CTCDecoder(labels).decode(scores, boost={phrase: 3})[0][0].score == pytest.approx(3)


def test_hyphens_are_letters_if_the_model_has_them(tmp_path):
    lm = NgramLM(
        write_arpa(tmp_path / "fr.arpa", {"<s>": -99, "</s>": -1, "peut-on": -1, "on": -1}, {"<s> peut-on": -0.5})
    )
    best = CTCDecoder(LETTERS, lm, lm_weight=1, word_bonus=0).decode(spoken(LETTERS, *"peut-on"))[0][0]
    assert best.score == pytest.approx(lm.score("peut-on"))
    decoder, scores = CTCDecoder(LETTERS[:-1], lm), spoken(LETTERS[:-1], *"on on")
    assert decoder.decode(scores, boost=["on-on"])[0][0].score == pytest.approx(decoder.decode(scores)[0][0].score + 6)


def test_the_default_bonus_grows_with_the_letters_and_falls_in_a_long_list():
    draw, decoder = random.Random(0), CTCDecoder(LETTERS)
    others = ["".join(draw.choices("bcdfg ", k=12)) + "x" for _ in range(19_999)]

    def bonus(text, others=()):
        return decoder.decode(spoken(LETTERS, *text), boost=[*others, text])[0][0].score

    assert [bonus("ab c"), bonus("ab c", others[:99]), bonus("abcdefghijklm")] == pytest.approx([4.5, 4.5, 15])
    assert bonus("ab c", others) == pytest.approx(4.5 * 0.005**0.1)


def test_each_utterance_has_its_own_list_and_a_changed_list_is_read_again():
    decoder, scores = CTCDecoder(LETTERS), spoken(LETTERS, "c", "a", {"t": 0.6, "p": 0.2, "b": 0.2}).expand(4, -1, -1)
    mine = ["cap"]
    assert [each[0].text for each in decoder.decode(scores, boost=[mine, None, {"cab"}, mine])] == [
        "cap",
        "cat",
        "cab",
        "cap",
    ]
    assert texts(decoder, scores, mine)[0] == "cap"
    mine[0] = "cab"
    assert texts(decoder, scores, mine)[0] == texts(decoder, scores, iter(mine))[0] == "cab"
    assert decoder.decode(scores, boost=[]) == decoder.decode(scores, boost=[[]] * 4) == decoder.decode(scores)


def test_a_lexicon_holds_even_at_the_end_and_comes_from_a_file(tmp_path):
    (path := tmp_path / "lexicon.txt.gz").write_bytes(gzip.compress("\ufeffCAT C A T |\r\n\r\nSAT\r\n".encode()))
    decoder = CTCDecoder(LETTERS, lexicon=path)
    assert texts(decoder, spoken(LETTERS, *"cot sat", floor=1e-6))[0] == "cat sat"
    assert [(each.text, each.score) for each in decoder.decode(spoken(LETTERS, *"cat sa"))[0]] == [("cat", -math.inf)]
    with pytest.raises(ValueError, match="'cat mat', with a word that the lexicon lacks"):
        decoder.open(boost=["cat", "cat mat"])


@pytest.mark.parametrize(
    ("labels", "boost", "error", "message"),
    [
        (LETTERS, ["fine", "R2D2"], ValueError, "'R2D2', which the tokens cannot spell"),
        (LETTERS, ["a café"], ValueError, "'a café', which the tokens cannot spell"),
        (LETTERS, ["fine", " ?"], ValueError, r"' \?', which the tokens cannot spell"),
        (LETTERS, ["a\0b"], ValueError, "with a NUL"),
        (PIECES, ["zqa", "az"], ValueError, "'az', which the tokens cannot spell"),
        (LETTERS, "fine", TypeError, "boost must be a list of phrases"),
        (LETTERS, ["fine", 3], TypeError, "boost must hold strings, not 3"),
        (LETTERS, [["fine"], "too"], TypeError, r"boost\[1\] must be a list of phrases"),
        (LETTERS, [["fine"]], ValueError, "boost has 1 lists, but the batch has 2"),
        (LETTERS, {"fine": math.nan}, ValueError, r"boost\['fine'\] is nan"),
        (LETTERS, {"fine": [1]}, TypeError, r"boost\['fine'\] must be a number"),
        (LETTERS, {"fine": 1e9}, ValueError, "must be within"),
    ],
)
def test_bad_phrases_are_named(labels, boost, error, message):
    with pytest.raises(error, match=message):
        CTCDecoder(labels).open(2, boost)


def test_words_that_the_tokens_cannot_spell_are_refused(lm):
    with pytest.raises(ValueError, match="lm has no word that the tokens can spell"):
        CTCDecoder(["", " ", "ж"], lm)
    with pytest.raises(ValueError, match="lexicon has no word that the tokens can spell"):
        CTCDecoder(LETTERS, lexicon=[])
