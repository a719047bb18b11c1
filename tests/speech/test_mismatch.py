"""Audio that the text does not match, on real emissions."""

import itertools

import numpy as np
import pytest
import torch

from tests.clips import FRAME_SECONDS, SILLY

joined = pytest.importorskip("benchmarks.joined", exc_type=ImportError)


@pytest.mark.parametrize("case", joined.CASES)
def test_joined_clips_keep_their_times(native, shared, emissions, texts, tokens, case):
    parts, changes = [emissions[name] for name in texts], joined.CASES[case]
    lines = joined.lines_of(shared, np.cumsum([0, *map(len, parts)]) * FRAME_SECONDS)
    scores = [
        joined.ours(torch.cat(parts).to(native), tokens, joined.altered(lines, seed, **changes)) for seed in range(4)
    ]
    errors, marked, wrongly_marked = (np.concatenate(column) for column in zip(*scores, strict=True))
    assert (errors <= 0.0401).mean() >= 0.99
    assert errors.max() <= 0.5 or "thin" in changes
    assert (marked.sum(), wrongly_marked.sum()) == (20 * ("add" in changes), 0)


def test_every_other_clips_text_draws_the_warning_and_its_own_does_not(align_scores, emissions, texts):
    def verdict(name, other):
        try:
            return " ".join(align_scores(emissions[name], texts[other]).warnings)
        except ValueError as error:  # It is too long for the audio.
            return str(error)

    names = list(texts)
    assert [verdict(name, name) for name in names] == [""] * len(names)
    pairs = [(name, names[(i + step) % len(names)]) for i, name in enumerate(names) for step in (1, 7, 20)]
    assert [pair for pair in pairs if "belong to another recording" not in verdict(*pair)] == []


def test_unwritten_speech_is_listed_and_lowers_its_lines_confidence(native, align_scores, emissions, texts):
    whole = align_scores(emissions[SILLY], texts[SILLY])
    found = align_scores(emissions[SILLY].to(native), "You don't mean so silly")
    assert [(w.start, w.end) for w in found.words] == [(w.start, w.end) for w in whole.words[:3] + whole.words[-2:]]
    assert [tuple(vars(gap).values()) for gap in found.gaps] == [
        (whole.words[3].start, whole.words[6].end, "THAT YOU THOUGHT ME")
    ]
    assert found.lines[0].confidence < 0.6 < 0.95 < whole.lines[0].confidence


def test_a_wrong_word_is_the_doubtful_one(align_scores, emissions):
    words = align_scores(emissions[SILLY], "You don't mean that you called me so silly").words
    assert [word.word for word in words if word.confidence < 0.5] == ["called"]


def test_an_unspoken_line_keeps_its_words_and_can_be_forced(align_scores, emissions):
    text = "You don't mean\nperhaps not\nthat you thought me so silly"
    first, unspoken, last = align_scores(emissions[SILLY], text).lines
    assert (first.spoken, unspoken.spoken, last.spoken, unspoken.confidence) == (True, False, True, 0)
    assert {(w.kind, w.start, w.end) for w in unspoken.words} == {("unspoken", first.end, first.end)}
    assert all(word.end > word.start for word in align_scores(emissions[SILLY], text, skip_lines=False).words)


def test_numbers_and_wildcards_on_each_back_end(native, align_scores, emissions, texts):
    name = "3005-163389-0006"
    plain = align_scores(emissions[name], texts[name]).words
    words = align_scores(
        emissions[name].to(native), texts[name].replace("A HUNDRED", "100").replace(plain[2].word, "X42", 1)
    ).words
    at = [word.word for word in words].index("100")
    assert (words[2].kind, words[at].reading, words[at].end) == ("wildcard", "a hundred", 6.08)
    assert [word.start for word in words] == [word.start for word in plain[: at + 1] + plain[at + 2 :]]


def test_no_spoken_word_is_skipped_when_each_is_a_line(align_scores, emissions, texts):
    found = [align_scores(emissions[name], text.replace(" ", "\n")) for name, text in texts.items()]
    assert [line.text for each in found for line in each.lines if not line.spoken] == []


def test_unspoken_lines_of_one_word_are_still_found(align_scores, emissions, texts):
    marked = []
    for (name, text), word in zip(texts.items(), itertools.cycle(["Yes.", "Never!", "Why?", "Look."]), strict=False):
        words = text.split()
        for at in (0, len(words) // 2):
            lines = align_scores(emissions[name], "\n".join([" ".join(words[:at]), word, " ".join(words[at:])])).lines
            marked.append([line.text for line in lines if not line.spoken] == [word])
    assert sum(marked) >= 0.95 * len(marked)


@pytest.mark.parametrize("every", [8, pytest.param(1, marks=pytest.mark.slow)])
def test_a_spoken_word_in_brackets_has_the_times_of_the_plain_text(align_scores, emissions, texts, every):
    """The first clip is the one with the most words that the model misrecognises."""
    for name in dict.fromkeys(["1998-15444-0000", *list(texts)[::every]]):
        words, plain = texts[name].split(), align_scores(emissions[name], texts[name]).words
        for i, word in enumerate(words):
            found = align_scores(emissions[name], " ".join([*words[:i], f"({word})", *words[i + 1 :]])).words
            assert [(w.start, w.end) for w in found] == [(w.start, w.end) for w in plain], (name, word)


def test_names_and_notes_that_nobody_said_move_no_word(align_scores, emissions, texts):
    for name, text in texts.items():
        words, plain = text.split(), align_scores(emissions[name], text).words
        found = align_scores(emissions[name], " ".join(["Q:", *words[:2], "(laughs)", *words[2:], "[1]"])).words
        assert [(w.word, w.start, w.end) for w in found if w.kind != "silent"] == [
            (w.word, w.start, w.end) for w in plain
        ]


def test_a_lines_confidence_forgives_the_model_but_not_the_text(align_scores, emissions, texts):
    def confidence(name, every):
        words = [word if (i + 1) % every else "WINDOW" for i, word in enumerate(texts[name].split())]
        return align_scores(emissions[name], " ".join(words), skip_lines=False).lines[0].confidence

    assert max(confidence(name, 3) for name in texts) < 0.8 < min(confidence(name, 1000) for name in texts)
