"""Text as people write it."""

import random

import numpy as np
import pytest
import torch

from tests.utterances import FRAME_SECONDS, LETTERS, aligned, hearing

speech = pytest.importorskip("pathsum.speech", exc_type=ImportError)


def times(words):
    return [(word.start, word.end) for word in words]


@pytest.mark.parametrize(
    ("written", "said", "language"),
    [
        ("1984,", "nineteen eighty four", "en"),
        ("1984", "one thousand nine hundred and eighty four", "en"),
        ("007", "oh oh seven", "en"),
        ("21st", "twenty first", "en"),
        ("$5.50", "five dollars and fifty cents", "en"),
        ("$5.50", "five fifty", "en"),
        ("£1,200", "twelve hundred pounds", "en-GB"),
        ("12.5%", "twelve point five per cent", "en"),
        ("9:05", "nine oh five", "en"),
        ("1990s", "nineteen nineties", "en"),
        ("&", "and", "en"),
        ("5€", "funf euro", "de"),
        ("3,5", "trois virgule cinq", "fr"),
    ],
)
def test_the_audio_chooses_a_numbers_reading(written, said, language):
    plain = aligned(f"it was {said} in all", f"it was {said} in all").words
    words = aligned(f"it was {said} in all", f"It was {written} in all.", language=language).words
    assert times(words) == [*times(plain[:2]), (plain[2].start, plain[-3].end), *times(plain[-2:])]
    assert (words[2].kind, words[2].confidence) == ("spelled", 1)
    assert "".join(c.character for c in words[2].characters).replace("ü", "u").lower() == said.replace(" ", "")


def test_a_reading_that_we_lack_moves_no_neighbour():
    said = "about a dozen or so came"
    plain, words = aligned(said, said).words, aligned(said, "about 12 came").words
    assert times(words) == [times(plain)[0], (plain[1].start, plain[4].end), times(plain)[-1]]
    assert words[1].kind == "wildcard"


@pytest.mark.parametrize(
    ("text", "silent"),
    [
        ("ANNA: good day\nDr. Who: to you", ["ANNA:", "Dr.", "Who:"]),
        ("[loud music] good day (laughs) to — you ♪", ["[loud", "music]", "(laughs)", "—", "♪"]),
        ("[music]\n<i>good</i> {\\an8}day[1] to you", ["[music]"]),
        ("Good: day (to you)", []),
        ("A: good day\nB: to you (a)", ["A:", "B:", "(a)"]),
        ("WEBVTT\n\n00:01.000 --> 00:02.000\n<v Mary Ann>good <00:01.500>day\n&lt;to you&gt;", ["<v", "Mary"]),
    ],
)
def test_labels_and_notes_take_frames_only_if_they_are_heard(text, silent):
    found = aligned("good day to you", text)
    assert [word.word for word in found.words if word.kind == "silent"] == silent
    assert times(w for w in found.words if w.kind != "silent") == times(
        aligned("good day to you", "good day to you").words
    )


def test_a_bracket_that_clings_to_a_word_is_timed_if_it_is_said():
    for said in ("the item of note", "the item two of note"):
        plain, words = aligned(said, said).words, aligned(said, "the item[2] of note").words
        assert times(words) == [times(plain)[0], (plain[1].start, plain[-3].end), *times(plain[-2:])]


def test_a_script_without_spaces_aligns_by_character():
    names = ["<blk>", *"今日は晴れOK"]
    found = speech.align_emissions(
        hearing("今日は晴れOK", names), "「今日は、晴れ」OK。", names, FRAME_SECONDS, refine_edges=False
    )
    assert [word.word for word in found.words] == ["「今", "日", "は、", "晴", "れ」", "OK。"]
    assert [word.start for word in found.words] == pytest.approx([0.2 + 0.06 * i for i in range(6)])


def test_subwords_are_parted_as_the_model_parts_them():
    names = ["<blk>", "▁the", "▁", "▁cat", "▁c", "at", "s", "▁sat", "▁on", *"acte"]
    scores = hearing(["▁the", "▁c", "at", "s", "▁on", "▁the", "▁sat"], names)
    found = speech.align_emissions(scores.exp().numpy(), "The cats sat.", names, 0.04, refine_edges=False)
    assert times(found.words) == [(0.4, 0.44), (0.52, 0.8), (1.12, 1.16)]
    assert [(c.character, c.start) for c in found.words[1].characters] == [
        ("c", 0.52),
        ("a", 0.64),
        ("t", 0.64),
        ("s", 0.76),
    ]
    assert [gap.heard for gap in found.gaps] == ["on the"]


def test_any_text_comes_back_whole_and_in_order():
    pieces = [
        "good",
        "day",
        "to",
        "you",
        "42",
        "$3",
        "X9",
        "Bob:",
        "[x]",
        "(so)",
        "<i>",
        "—",
        "é",
        "日本",
        "\n",
        "\r\n",
        "-->",
    ]
    for seed in range(150):
        rng = random.Random(seed)
        text = "good day " + "".join(rng.choice(pieces) + rng.choice(["", " ", " "]) for _ in range(rng.randrange(14)))
        found = aligned("good day to . you forty two so three dollars good day to you all", text)
        assert "".join(word.word for word in found.words) == "".join(text.split())
        assert all(text[slice(*word.offsets)] == word.word and 0 <= word.confidence <= 1 for word in found.words)
        flat = [time for pair in times(found.words) for time in pair]
        assert flat == sorted(flat), text


SRT = "1\n00:00:09,000 --> 00:00:10,000\nGood\nday\n\n2\n00:00:11,000 --> 00:00:12,000\nto you 2\n"


@pytest.mark.parametrize(
    "text",
    [
        SRT,
        SRT.replace("\n", "\r\n"),
        SRT.replace("\n", "\r"),
        SRT.replace("\n\n", "\n"),
        SRT.replace("\n", "\n\n"),
        "My film\n\n" + SRT.replace(",", ".").replace(" --> ", "-->"),
        "WEBVTT\n\nNOTE a note\n\nfirst\n00:09.000 --> 00:10.000 line:0\nGood\nday\n\n"
        "NOTE more\n\n00:11.000 --> 00:12.000\nto you 2",
    ],
)
def test_subtitles_as_editors_save_them(text):
    lines = aligned("good day to you two", text).lines
    assert [line.text.split() for line in lines] == [["Good", "day"], ["to", "you", "2"]]


def test_a_broken_time_is_named():
    with pytest.raises(ValueError, match=r"line 7: .* is not a cue's start and end"):
        aligned("good day", SRT.replace("00:00:12,000", "soon"))


def test_text_above_the_first_cue_is_not_dropped(tmp_path):
    aligned("good day to you two", "My film\n\n" + SRT).save(tmp_path / "a.srt")
    assert (tmp_path / "a.srt").read_text().startswith("My film\n\n1\n")
    with pytest.raises(ValueError, match="line 6: holds a cue's times, but the text above it is in no cue"):
        aligned("good day", "a line\n" * 4 + SRT)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scores": np.zeros((9, 5))}, "has 5 columns, but there are 29 tokens"),
        ({"scores": np.zeros((9, 29), int)}, "floating-point"),
        ({"scores": torch.full((9, 29), torch.nan)}, "frame 0 holds NaN"),
        ({"scores": torch.zeros(29)}, "frames × tokens"),
        ({"frame_seconds": 0}, "frame_seconds is 0"),
        ({"language": "xx"}, "language is 'xx'"),
        ({"gap_penalty": -1}, "gap_penalty"),
        ({"blank": "<b>"}, "has no token '<b>'"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        speech.align_emissions(
            **{"scores": hearing("A"), "text": "a", "tokens": LETTERS, "frame_seconds": 0.02} | changes
        )
