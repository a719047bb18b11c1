import json
import shutil

import numpy as np
import pytest

from pathsum.cli import main
from pathsum.wfst import Graph
from tests.clips import FRAME_SECONDS, SILLY, read_clips
from tests.recordings import SAMPLE

speech = pytest.importorskip("pathsum.speech")
formats, scoring = (pytest.importorskip(f"pathsum.speech.{name}") for name in ("formats", "scoring"))


@pytest.fixture
def silly(shared):
    return shared / "speech" / "audio" / f"{SILLY}.flac"


def test_greedy_text_of_several_recordings_with_its_error_rate(silly, shared, tmp_path, capsys):
    shutil.copy(silly, tmp_path / "a b.flac")
    (tmp_path / "text").write_text(
        (shared / "speech" / "text").read_text() + "a_b You don’t mean, that I thought so silly!\n"
    )
    assert main(["transcribe", str(silly), str(tmp_path / "a b.flac"), "--reference", str(tmp_path / "text")]) == 0
    said = read_clips(shared)[SILLY].text
    expected = [f"{SILLY} {said}", f"a_b {said}", "word error rate: 11.8 % (2 of 17 words)"]
    assert capsys.readouterr().out.splitlines() == expected


def test_an_openfst_graph_gives_the_expected_word_times(silly, shared, capsys):
    graph = ["--graph", str(shared / "graph" / "TLG.fst.xz"), "--words", str(shared / "graph" / "words.txt")]
    assert main(["transcribe", str(silly), *graph, "--format", "json", "--beam", "12"]) == 0
    saved, clip = json.loads(capsys.readouterr().out), read_clips(shared)[SILLY]
    assert (saved["version"], saved["name"], saved["text"], saved["reached_final"]) == (1, SILLY, clip.text, True)
    times = [(word["start"], word["end"]) for word in saved["words"]]
    # The expected path may not end in a separator, so its last word covers the one that the model gives.
    np.testing.assert_allclose(np.ravel(times)[:-1], FRAME_SECONDS * np.ravel(clip.spans)[:-1], atol=1e-6)
    greedy = speech.Transcriber().transcribe(silly)
    assert [(word.start, word.end) for word in greedy.words] == times
    assert [word.score for word in greedy.words] == [word["score"] for word in saved["words"]]


def test_a_graph_must_fit_the_model_and_the_audio():
    def graph(label, **options):
        return Graph.from_arcs([0], [1], [label], [0], [0], {1: 0}, **options)

    for bad, message in [(graph(1), "has no names"), (graph(33, words={}), "reads 33 columns, but the model has 32")]:
        with pytest.raises(ValueError, match=message):
            speech.Transcriber(graph=bad)
    transcriber = speech.Transcriber(graph=graph(1, words={}))
    assert transcriber.transcribe(np.zeros(10), sample_rate=8000).words == ()
    with pytest.raises(ValueError, match=r"no path of the graph survived past 0\.02 s"):
        transcriber.transcribe(np.zeros(4000), sample_rate=8000)


def test_words_stay_text_in_each_format():
    timed = [("<i>", 0.0, 0.5), ("a-->b", 0.5, 1.0), ("new\nyork", 3661.25, 3662.0)]
    transcript = speech.Transcript(tuple(speech.Word(*word, 1.0) for word in timed))
    written = {kind: formats.write(kind, "x", transcript, is_alone=True) for kind in ("text", "json", "ctm", "srt")}
    assert written["text"] == "<i> a-->b new york\n"
    assert [word["word"] for word in json.loads(written["json"])["words"]] == [word for word, _, _ in timed]
    assert written["ctm"] == "x 1 0.000 0.500 <i>\nx 1 0.500 0.500 a-->b\nx 1 3661.250 0.750 new_york\n"
    assert written["srt"] == (
        "1\n00:00:00,000 --> 00:00:01,000\n<\u2060i> a--\u2060>b\n\n2\n01:01:01,250 --> 01:01:02,000\nnew york\n\n"
    )


@pytest.mark.parametrize(
    ("reference", "heard", "errors"), [("", "ab", 2), ("ab", "", 2), ("kitten", "sitting", 3), ("abcd", "bcda", 2)]
)
def test_edit_distance(reference, heard, errors):
    assert scoring.edit_distance(reference, heard) == errors


def test_one_recordings_reference_needs_no_name(tmp_path):
    for text in ("Hello,\nworld.\n", "other words\ntake1 hello world\n"):
        (tmp_path / "text").write_text(text)
        assert scoring.read_references(tmp_path / "text", ["take1"]) == [["hello", "world"]]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([SAMPLE, "missing.wav"], "missing.wav: No such file"),
        ([SAMPLE, "text"], "text: is damaged, or is not audio"),
        ([SAMPLE, SAMPLE], "is the name of 2 of the recordings"),
        ([SAMPLE, "text", "--format", "srt"], "holds one recording"),
        ([SAMPLE, "--beam", "3"], "--beam needs --graph"),
        ([SAMPLE, "--graph", "text"], "text: is not a graph"),
        ([SAMPLE, "--reference", "text"], "text: has no line for sample"),
    ],
)
def test_bad_input_gives_one_line(tmp_path, monkeypatch, capfd, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text("take1 some words\ntake2 more\n")
    assert main(["transcribe", *map(str, words)]) == 1
    out, err = capfd.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert message in err
