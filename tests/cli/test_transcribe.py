import io
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from pathsum.cli import main
from pathsum.cli.transcribe import FORMATS
from pathsum.wfst import Graph
from tests import models
from tests.clips import FRAME_SECONDS, SILLY, read_clips
from tests.recordings import SAMPLE, read_audio, write_audio
from tests.utterances import aligned

speech = pytest.importorskip("pathsum.speech")
streaming, transcripts, wer = (
    pytest.importorskip(f"pathsum.speech.{name}") for name in ("streaming", "transcripts", "wer")
)
pytestmark = pytest.mark.usefixtures("_small_default_model")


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
    assert main(["transcribe", str(silly), *graph, "--format", "json", "--beam", "12", "--no-refine-edges"]) == 0
    saved, clip = json.loads(capsys.readouterr().out), read_clips(shared)[SILLY]
    assert (saved["version"], saved["name"], saved["text"], saved["reached_final"]) == (1, SILLY, clip.text, True)
    times = [(word["start"], word["end"]) for word in saved["words"]]
    # The expected path may not end in a separator, so its last word covers the one that the model gives.
    np.testing.assert_allclose(np.ravel(times)[:-1], FRAME_SECONDS * np.ravel(clip.spans)[:-1], atol=1e-6)
    greedy = speech.Transcriber(refine_edges=False).transcribe(silly)
    assert [(word.start, word.end) for word in greedy.words] == times
    assert [word.score for word in greedy.words] == [word["score"] for word in saved["words"]]


@pytest.fixture(scope="module")
def small_graph(tmp_path_factory):
    """It lacks SO, and has a rival for MEAN."""
    pytest.importorskip("kaldifst")
    folder, words = tmp_path_factory.mktemp("graph"), "<s> </s> you don't mean meen that thought me silly"
    listed = "".join(f"-1 {word}\n" for word in words.split())
    (folder / "lm").write_text(f"\\data\\\nngram 1=10\n\\1-grams:\n{listed}\\end\\\n")
    assert main(["graph", "build", "--lm", str(folder / "lm"), "-o", str(folder / "g")]) == 0
    return ["--graph", str(folder / "g")]


def test_alternatives_lattices_confidences_and_boosts(silly, small_graph, tmp_path, capsys):
    said = "you don't mean that you thought me so silly"
    options = ["transcribe", str(silly), *small_graph, "--acoustic-scale", "0.5", "--lattice-beam", "12"]
    capsys.readouterr()
    assert main([*options, "--format", "json", "--nbest", "3", "--lattice-dir", str(tmp_path / "new")]) == 0
    saved = json.loads(capsys.readouterr().out)
    assert saved["text"] == saved["nbest"][0]["text"] == said
    assert len({each["text"] for each in saved["nbest"]}) == 3
    assert all(each["cost"] == pytest.approx(each["graph_cost"] + each["acoustic_cost"]) for each in saved["nbest"])
    assert (tmp_path / "new" / f"{SILLY}.lat").read_text().startswith(f"{SILLY} \n")
    assert "\nmeen 4\n" in (tmp_path / "new" / "words.txt").read_text()
    (mine := tmp_path / "new" / f"{SILLY}.dot").write_text("mine")
    again = [*options, "--format", "ctm", "--lattice-dir", str(mine.parent), "--lattice-format", "graphviz"]
    assert (main(again), mine.read_text()) == (1, "mine")
    assert main([*again, "--overwrite"]) == 0
    assert sorted(path.name for path in mine.parent.iterdir()) == [mine.name, "words.txt"]
    confidences = [float(line.split()[5]) for line in capsys.readouterr().out.splitlines()]
    assert confidences == pytest.approx([word["confidence"] for word in saved["words"]], abs=1e-3)
    assert 0.3 < min(confidences) < 1
    assert main([*options, "--boost", "MEEN:12", "--nbest", "1"]) == 0
    assert capsys.readouterr().out == f"{SILLY}-1 {said.replace('mean', 'meen')}\n"
    assert main([*options, "--boost", "12:30:2"]) == 1
    assert "the word '12:30', which the graph lacks" in capsys.readouterr().err


def test_a_folder_is_transcribed_like_a_corpus(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = ["transcribe", "in", "--model", str(models.saved(models.PARAKEETS["TDT"], tmp_path / "model"))]
    Path("in/deep").mkdir(parents=True)
    for seconds, name in enumerate(["a", "deep/b", "c"], 2):
        write_audio(f"in/{name}.wav", speech.models.base.noise(seconds * 16000), 16000, "pcm_s16le")
    assert main(command) == 0
    printed = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert list(printed) == ["a", "c", "deep/b"]
    Path("in/c.wav").write_bytes(b"")
    kinds = [word for kind in FORMATS for word in ("--format", kind)]
    assert main([*command, "-o", "out", *kinds]) == 1
    assert "2 transcribed, 0 finished before, 1 failed" in capsys.readouterr().out
    assert sorted(path.name for path in Path("out/deep").iterdir()) == sorted(f"b{end}" for end in FORMATS.values())
    assert Path("out/deep/b.txt").read_text().split() == printed["deep/b"].split()
    for ending in FORMATS.values():
        assert main(["transcribe", "in/a.wav", *command[2:], "-o", f"out/one{ending}"]) == 0
    for ending in ".txt", ".srt", ".vtt", ".ass", ".labels.txt":  # The others hold scores, which a batch may round.
        assert Path(f"out/one{ending}").read_bytes() == Path(f"out/a{ending}").read_bytes()
    Path("in/c.wav").unlink()
    assert main([*command, "-o", "out"]) == 0
    assert "0 transcribed, 2 finished before" in capsys.readouterr().out
    assert main([*command, "-o", "out", "--boost", "cab"]) == 0
    assert ("2 transcribed" in capsys.readouterr().out, Path("out/a.txt").exists()) == (True, False)


def test_a_line_is_a_sentence():
    text = "Mr. J. Hale came, e.g. today. “Did he?” So did I. Then | a pause"
    words, start = [], 0.0
    for word in text.split():
        start += 2 if word == "|" else 0.3
        words += [speech.HeardWord(word, start, start + 0.3, 1.0)] * (word != "|")
    found = transcripts.as_alignment(speech.Transcript(tuple(words)))
    assert found.text.split("\n") == ["Mr. J. Hale came, e.g. today.", "“Did he?”", "So did I.", "Then", "a pause"]
    assert all(found.text[slice(*word.offsets)] == word.word for word in found.words)


def test_a_language_model_and_phrases_need_no_graph(silly, tmp_path, monkeypatch, capsys):
    said, words = (
        read_clips(silly.parents[2])[SILLY].text,
        ["<s>", "</s>", "you", "don't", "men", "that", "thought", "me", "so", "silly"],
    )
    (lm := tmp_path / "lm").write_text(
        "\\data\\\nngram 1=12\n\\1-grams:\n-30 mean\n" + "".join(f"-1 {word}\n" for word in [*words, "a"]) + "\\end\\\n"
    )
    (phrases := tmp_path / "phrases").write_bytes("\ufeffdon't men\t40\r\n\r\n".encode("utf-16-le"))
    for options in ["--lm", str(lm)], ["--boost", "Don't Men:40"], ["--boost-file", str(phrases)]:
        assert main(["transcribe", str(silly), *options]) == 0
        assert capsys.readouterr().out == said.replace("MEAN", "MEN") + "\n"
    assert main(["transcribe", str(silly), "--nbest", "3", "--format", "json"]) == 0
    texts, scores = zip(*(each.values() for each in json.loads(capsys.readouterr().out)["nbest"]), strict=True)
    assert (texts[0], len(set(texts)), list(scores)) == (said, 3, sorted(scores, reverse=True))
    samples = io.BufferedReader(io.BytesIO(speech.audio.as_pcm(read_audio(silly))))
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=samples))
    assert main(["transcribe", "--stream", "-", "--lm", str(lm)]) == 0
    assert capsys.readouterr().out == said.replace("MEAN", "MEN") + "\n"


@pytest.mark.parametrize("kind", models.PARAKEETS)
def test_each_family_boosts_and_streams(tmp_path, kind):
    folder, samples = models.saved(models.PARAKEETS[kind], tmp_path), speech.models.base.noise(6 * 16000)
    transcriber, boost = speech.Transcriber(folder), {"CC": 30}
    plain, boosted = (transcriber.transcribe(samples, sample_rate=16000, boost=each, nbest=2) for each in (None, boost))
    assert boosted.text.split().count("cc") > plain.text.split().count("cc")
    assert boosted.nbest[0].text == boosted.text
    for phrases in None, boost:
        updates = list(streaming.transcribe_stream(transcriber._recognizer, [samples], phrases))
        ended = [word.word for update in updates if update.ended for word in update.ended.words]
        assert [word for update in updates for word in update.words] == ended != []


class Trickle(io.BufferedReader):
    """Gives an odd number of bytes at a time, and notes what had been printed by then."""

    def __init__(self, data, capsys):
        super().__init__(io.BytesIO(data))
        self.capsys, self.printed = capsys, [""]

    def read1(self, size):
        self.printed.append(self.printed[-1] + self.capsys.readouterr().out)
        return super().read1(9001)


@pytest.mark.parametrize("has_graph", [False, True])
def test_a_stream_prints_words_before_it_ends(silly, small_graph, monkeypatch, capsys, has_graph):
    rate = 16_000 if has_graph else 22_050
    samples = read_audio(silly, rate)
    joined = np.concatenate([samples, np.random.default_rng(0).normal(0, 1e-3, 3 * rate), samples[: rate * 11 // 10]])
    capsys.readouterr()
    source = Trickle((joined * 32767).astype("<i2").tobytes(), capsys)
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=source))
    assert main(["transcribe", "--stream", "-", "--rate", str(rate), *small_graph * has_graph]) == 0
    whole = (source.printed[-1] + capsys.readouterr().out).lower()
    assert whole == "you don't mean that you thought me so silly\nyou don't mean that you\n"
    assert source.printed[len(source.printed) // 2].lower().startswith("you don't mean that")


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
    transcript = speech.Transcript(tuple(speech.HeardWord(*word, 1.0) for word in timed), end=3662.2)
    written = {kind: transcripts.render(kind, "x", transcript, True) for kind in ("text", "json", "ctm", "srt")}
    assert written["text"] == "<i> a-->b new york\n"
    assert [word["word"] for word in json.loads(written["json"])["words"]] == [word for word, _, _ in timed]
    assert written["ctm"] == "x 1 0.000 0.500 <i>\nx 1 0.500 0.500 a-->b\nx 1 3661.250 0.750 new_york\n"
    assert written["srt"] == (
        "1\n00:00:00,000 --> 00:00:01,500\n<\u2060i> a--\u2060>b\n\n2\n01:01:01,150 --> 01:01:02,200\nnew york\n\n"
    )


def test_a_transcripts_cues_are_those_of_its_alignment(tmp_path):
    said = "good day to you all . . " + "the words go on and on without a pause " * 4
    (found := aligned(said, said.replace(" .", ""))).save(tmp_path / "a.srt")
    transcript = speech.Transcript(
        tuple(speech.HeardWord(w.word, w.start, w.end, w.score) for w in found.words), end=found.end
    )
    written = transcripts.render("srt", "a", transcript, True)
    assert written == (tmp_path / "a.srt").read_text()
    assert written.count("-->") > 2
    assert transcripts.render("srt", "a", speech.Transcript((), end=1), True) == ""


@pytest.mark.parametrize(
    ("reference", "heard", "errors"), [("", "ab", 2), ("ab", "", 2), ("kitten", "sitting", 3), ("abcd", "bcda", 2)]
)
def test_word_errors(reference, heard, errors):
    assert wer.word_errors(reference, heard) == errors


@pytest.mark.parametrize("line", ["New York\t3,5", "New York;3.5", "New York,3", "New York\tNaN"])
def test_a_bonus_that_cannot_be_read_is_not_taken_for_a_phrase(tmp_path, capsys, line):
    (tmp_path / "list").write_text(f"Paris, 1968\n{line}\n")
    assert main(["transcribe", str(SAMPLE), "--boost-file", str(tmp_path / "list")]) == 1
    assert "list, line 2: must be a phrase" in capsys.readouterr().err


def test_one_recordings_reference_needs_no_name(tmp_path):
    for text in ("Hello,\nworld.\n", "other words\ntake1 hello world\n"):
        (tmp_path / "text").write_text(text)
        assert wer.read_references(tmp_path / "text", ["take1"]) == [["hello", "world"]]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([SAMPLE, "missing.wav"], "missing.wav: No such file"),
        ([SAMPLE, "text"], "text: is damaged, or is not audio"),
        ([SAMPLE, SAMPLE], "is the name of 2 of the recordings"),
        ([SAMPLE, "text", "--format", "srt"], "holds one recording"),
        ([SAMPLE, "--language", "de"], "the model has no adapters"),
        ([SAMPLE, "--lm", "text"], "text"),
        ([SAMPLE, "--lm", "text", "--graph", "text"], "--lm does not go with --graph"),
        ([SAMPLE, "--lm-weight", "1"], "--lm-weight needs --lm"),
        ([SAMPLE, "--boost", "да"], "'да', which the tokens cannot spell"),
        ([SAMPLE, "--boost-file", "missing"], "missing: No such file"),
        ([SAMPLE, "-o", "a.doc"], "a.doc: must end in .json"),
        ([SAMPLE, "-o", "text"], "text: exists, and is not pathsum's own"),
        ([SAMPLE, "text", "-o", "a.srt"], "several recordings need one folder"),
        ([SAMPLE, "--format", "html"], "name their files with -o"),
        (["."], ".: holds no recordings"),
        ([SAMPLE, "--beam", "3"], "--beam needs --graph"),
        (["-"], "--stream goes with - as the only AUDIO"),
        ([SAMPLE, "--graph", "text", "--nbest", "2", "--format", "ctm"], "--nbest goes with --format json"),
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
