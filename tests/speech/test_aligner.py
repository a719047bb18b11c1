"""The default model on real recordings. Times are the frames that the search found."""

import os

import numpy as np
import pytest

from tests.clips import FRAME_SECONDS, SILLY, read_clips
from tests.models import remembering
from tests.recordings import read_audio, write_video
from tests.utterances import aligned

speech = pytest.importorskip("pathsum.speech", exc_type=ImportError)


@pytest.fixture(scope="module")
def aligner():
    """Many tests align other texts with the same clips, so the model hears each window once."""
    remembering((made := speech.Aligner(refine_edges=False))._aligner.model)
    return made


@pytest.fixture
def align(aligner, shared):
    def words(name, old="", new=""):
        clip = read_clips(shared)[name]
        text = clip.text.replace(old, new) if old else new or clip.text
        found = aligner.align(shared / "speech" / "audio" / f"{name}.flac", text).words
        assert [word.word for word in found] == text.split()
        return found

    return words


def frames_of(words):
    return [(round(word.start / FRAME_SECONDS), round(word.end / FRAME_SECONDS)) for word in words]


def test_word_times_are_the_expected_ones(align, shared, emissions, tokens):
    for name, clip in list(read_clips(shared).items())[::8]:
        words = align(name)
        # The expected path may not end in a separator, so its last word covers the one that the model gives.
        (*found, end), (*expected, latest) = (np.ravel(spans).tolist() for spans in (frames_of(words), clip.spans))
        assert found == expected
        assert end == 1 + int((emissions[name].argmax(1) > tokens.index("|")).nonzero().max()) <= latest
        assert all(0 < word.score <= 1 for word in words)


@pytest.mark.slow
def test_long_audio_does_not_drift(aligner, shared):
    clips, reports = list(read_clips(shared).items())[:8], []
    parts = [read_audio(shared / "speech" / "audio" / f"{name}.flac", 16000) for name, _ in clips]
    text = "\n".join(clip.text for _, clip in clips)
    words = aligner.align(np.concatenate(parts), text, sample_rate=16000, progress=lambda *r: reports.append(r)).words
    offsets = np.cumsum([0, *map(len, parts)]) / 16000
    alone = [
        offset + start * FRAME_SECONDS for offset, (_, c) in zip(offsets, clips, strict=False) for start, _ in c.spans
    ]
    errors = np.array([word.start for word in words]) - alone
    assert (abs(errors) <= 0.0401).mean() >= 0.99
    assert abs(errors[-50:].mean()) < 0.01
    assert (len(reports) > 3, reports == sorted(reports), reports[-1]) == (True, True, (offsets[-1],) * 2)


def test_text_as_people_write_it_gets_the_plain_texts_times(align):
    assert frames_of(align(SILLY, new="“You don’t mean that you thought me so sílly?”")) == frames_of(align(SILLY))


def test_lone_punctuation_takes_no_frames(align):
    spans = frames_of(align(SILLY, new="« You don't mean — that you thought me so silly ?"))
    plain = frames_of(align(SILLY))
    assert spans == [(plain[0][0],) * 2, *plain[:3], (plain[2][1],) * 2, *plain[3:], (plain[-1][1],) * 2]


def test_a_pause_belongs_to_no_word(align):
    words = align("2033-164914-0000", "REPLIED HE OF", 'Replied he, "Of')
    assert (words[1].end, words[2].start) == (1.2, 2.7)


@pytest.mark.parametrize(
    ("name", "spoken", "written", "times"),
    [
        ("1998-15444-0000", " TWO ", " 2 ", (5.38, 5.52)),
        (SILLY, "MEAN THAT YOU THOUGHT ME", "X42", (0.62, 1.48)),
        ("3005-163389-0006", "A HUNDRED", "100", None),
    ],
)
def test_a_number_or_a_code_covers_what_was_said(align, name, spoken, written, times):
    words, plain = align(name, spoken, written), align(name)
    at, count = [word.word for word in words].index(written.strip()), len(spoken.split())
    assert (words[at].start, words[at].end) == pytest.approx(times or (plain[at].start, 6.08), abs=0.021)
    assert (words[at].kind, words[at].score > 0) == (("wildcard", False) if written == "X42" else ("spelled", True))
    assert frames_of(words[:at] + words[at + 1 :]) == frames_of(plain[:at] + plain[at + count :])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("नमस्ते दुनिया", "the model cannot spell most of this script"),
        ("— ?", "holds no words"),
        ("word " * 200, r"needs 999 frames \(19.98 s\), and the audio lasts 2.8"),
        ("ab" * 71, "needs 142 frames"),
    ],
    ids=["script", "no words", "far too long", "one frame too long"],
)
def test_a_text_that_cannot_be_aligned(align, text, message):
    with pytest.raises(ValueError, match=message):
        align(SILLY, new=text)


@pytest.mark.parametrize(
    ("samples", "rate", "message"),
    [
        (np.zeros(9000), None, "need a sample_rate"),
        (np.zeros((2, 9000)), 16000, "one channel"),
        (np.full(9000, np.nan), 16000, "finite"),
        (np.zeros(100), 16000, "too short"),
        ("a.wav", 16000, "samples only"),
    ],
)
def test_bad_samples_are_named(aligner, samples, rate, message):
    with pytest.raises(ValueError, match=message):
        aligner.align(samples, "a", sample_rate=rate)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "out.json"
    (old := aligned("good", "Good")).save(path)

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"out\.json"):
        aligned("day", "day").save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert speech.Alignment.load(path) == old


def test_a_videos_words_are_on_the_players_clock_and_a_mismatch_names_its_other_tracks(aligner, shared, tmp_path):
    silly, text = read_audio(shared / "speech" / "audio" / f"{SILLY}.flac"), read_clips(shared)[SILLY].text
    path = write_video(tmp_path / "a.mkv", [(0, silly[::-1])], [(4, silly)], languages=["eng", "ger"])
    (warning,) = aligner.align(path, text).warnings
    assert warning.endswith("this is audio track 0, and --track chooses another: 1 (ger)")
    found = aligner.align(path, text, track="de")
    assert (found.words[0].start, found.words[-1].start, found.warnings) == (4.24, 5.82, ())
    found.save(tmp_path / "a.json")
    assert speech.Alignment.load(tmp_path / "a.json") == found
    with pytest.raises(ValueError, match=r"a\.jsonl: a manifest cannot point into"):
        found.save(tmp_path / "a.jsonl")


@pytest.mark.parametrize("name", ["a.txt", "talks/a.TextGrid", __file__])
def test_a_files_name_is_not_taken_as_the_text(aligner, name):
    with pytest.raises(ValueError, match="pass Path"):
        aligner.align("a.wav", name)
