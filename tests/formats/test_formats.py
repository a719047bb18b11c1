"""A stored sample of each format: it opens whole, and is still what we write. docs/compatibility.md has the rules."""

import dataclasses
import json
import math
import os
import shutil
import wave
from pathlib import Path

import numpy as np
import pytest
import torch

import pathsum
from pathsum.cli import main
from pathsum.search import NgramLM
from pathsum.wfst import Decoder, Graph
from tests.graphs import frames

SAMPLES = Path(__file__).with_name("samples")
FOLDER = "/audio"
"""Where the samples with absolute paths say that their recording is."""


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(written, sample):
    assert Path(written).read_bytes() == (SAMPLES / sample).read_bytes()


def restore(sample, path):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes((SAMPLES / sample).read_bytes().replace(FOLDER.encode(), os.getcwdb()))


@pytest.fixture
def speech():
    return pytest.importorskip("pathsum.speech", exc_type=ImportError)


@pytest.fixture
def alignment(speech):
    """With its recording, a.wav, in the working folder. Its size and time of change are part of a fingerprint."""
    with wave.open("a.wav", "wb") as sound:
        sound.setparams((2, 2, 8000, 7040, "NONE", ""))
        sound.writeframes(np.zeros((7040, 2), np.int16).data)
    os.utime("a.wav", (10**9, 10**9))
    restore("alignment-1.json", "stored.json")
    return speech.Alignment.load("stored.json")


@pytest.fixture
def lattice():
    arcs = [(0, 1, 1, 1, 1.0), (0, 1, 2, 2, 3.0), (1, 2, 3, 0, 0.5)]
    graph = Graph.from_arcs(*zip(*arcs, strict=True), {2: 0.25}, words={1: "two", 2: "tö"})
    decoder = Decoder(graph, acoustic_scale=2, word_penalty=0.125, lattice_beam=6)
    return decoder.decode(torch.tensor([[[-1.5, -1, -9], [-9, -9, -0.25]]]), boost={"tö": 0.5})[0].lattice


@pytest.mark.parametrize("sample", ["graph-1.graph", "graph-1-with-scale.graph"])
def test_a_graph(sample):
    graph = Graph.read(SAMPLES / sample)
    (found,) = Decoder(graph).decode(frames("_ A B | B B _ B A |", ["_", "|", "A", "B"]))
    assert (found.text, found.spans, found.reached_final) == ("ab bba", ((1, 3), (4, 9)), True)
    assert ([graph.words[word] for word in found.words], graph.acoustic_scale) == (["ab", "<unk>"], 2)
    graph.save("again")
    check("again", "graph-1-with-scale.graph")


def test_an_ngram_model():
    lm = NgramLM(SAMPLES / "lm-1.ngram")
    assert lm.word_scores("a tö a") == pytest.approx([math.log(10) * x for x in (-0.25, -0.125, -1.25, -1.25)])
    lm.save("again.arpa")
    check("again.arpa", "lm.arpa")
    NgramLM(SAMPLES / "lm.arpa").save("again")
    check("again", "lm-1.ngram")


def test_an_alignment(speech, alignment):
    assert (alignment.words[1].reading, alignment.words[1].characters[1].start) == ("two", 0.44)
    assert [(line.spoken, len(line.words)) for line in alignment.lines] == [(True, 2), (False, 1)]
    assert alignment.gaps == (speech.Gap(0.62, 0.7, "SO"),)
    assert alignment.audio == speech.Recording(os.path.abspath("a.wav"), 8000, 7040, 2, 1)
    alignment.save("again.json")
    check("again.json", "alignment-1-relative.json")
    assert speech.Alignment.load("again.json") == alignment


@pytest.mark.usefixtures("alignment")
def test_an_alignment_with_tokens(speech):
    shutil.copy(SAMPLES / "alignment-1-tokens.json", "a.json")
    found = speech.Alignment.load("a.json")
    assert found.words[1].tokens[1] == speech.Token("W", 0.44, 0.46, 0.999828)
    for ending, sample in (("json", "alignment-1-tokens.json"), ("TextGrid", "alignment-tokens.TextGrid")):
        found.save(f"again.{ending}")
        check(f"again.{ending}", sample)


def test_an_alignment_of_bare_words(speech):
    (line,) = speech.Alignment.load(SAMPLES / "words-1.json").lines
    assert (line.text, [(w.start, w.end, w.score) for w in line.words]) == ("Hi you", [(0.5, 1, 0.9), (1.25, 2, 0.5)])


@pytest.mark.parametrize("ending", ["srt", "vtt", "ass", "TextGrid", "ctm", "txt", "jsonl", "cuts.jsonl"])
def test_an_alignment_in_the_formats_of_others(alignment, ending):
    alignment.save(f"a.{ending}")
    check(f"a.{ending}", f"alignment.{ending}")


@pytest.mark.parametrize("ending", ["lat", "fst", "dot"])
def test_a_lattice_in_the_formats_of_others(lattice, ending):
    lattice.save(f"a.{ending}")
    check(f"a.{ending}", f"lattice.{ending}")


def test_a_transcript(speech, lattice):
    from pathsum.speech import transcripts

    transcript = speech.Transcript((speech.HeardWord("two", 0.0, 0.04, 0.5, 0.625),), True, lattice)
    Path("a.jsonl").write_bytes(transcripts.render("json", "a", transcript, True, 2).encode())
    check("a.jsonl", "transcript-1.jsonl")


@pytest.mark.usefixtures("alignment")
def test_the_manifest_of_clips():
    shutil.copy(SAMPLES / "alignment-1.json", "a.json")
    assert main(["cut", "a.wav", "a.json", "-o", "new"]) == 0
    check("new/manifest.jsonl", "clips-1-checksum.jsonl")
    restore("clips-1.jsonl", "old/manifest.jsonl")
    shutil.copy("new/a-1-0001.wav", "old")
    assert main(["cut", "a.wav", "a.json", "-o", "old", "--channel", "0"]) == 0
    kept, _ = map(json.loads, Path("old/manifest.jsonl").read_bytes().splitlines())
    assert kept == json.loads((SAMPLES / "clips-1.jsonl").read_bytes()) | {"source": "../a.wav"}
    assert main(["cut", "a.wav", "a.json", "-o", "old"]) == 0


@pytest.fixture
def align_corpus(alignment, monkeypatch):
    """Runs the command with a model that gives the stored alignment and a warning."""
    found = dataclasses.replace(alignment, warnings=("a warning",))
    monkeypatch.setattr("pathsum.speech.corpus.store.pathsum_revision", lambda: "1")
    monkeypatch.setattr("pathsum.speech.models.hub.revision_of", lambda name: "1")
    monkeypatch.setattr(
        "pathsum.speech.corpus.worker.in_one_process", lambda batches, config: ((i, found) for b in batches for i in b)
    )
    Path("list.csv").write_text("id,audio,text,channel\na,a.wav,Go 2,1\nb,a.wav,,1\n")
    return lambda *options: main(["align-corpus", "list.csv", "-o", "out", *options])


def test_the_results_of_a_corpus(speech, align_corpus, alignment):
    assert align_corpus() == 1
    check("out/a.json", "result-1-edges.json")
    check("out/_summary.json", "summary-1.json")
    assert speech.Alignment.load(SAMPLES / "result-1.json").lines == alignment.lines


@pytest.mark.parametrize(
    ("sample", "reused"), [("result-1.json", 0), ("result-1-checksum.json", 0), ("result-1-edges.json", 1)]
)
def test_a_run_knows_a_stored_result_and_its_other_formats(align_corpus, capsys, sample, reused):
    """One of another pathsum is done again."""
    restore(sample, "out/a.json")
    restore("summary-1.json", "out/_summary.json")
    restore("alignment.ctm", "out/a.ctm")
    assert align_corpus("--format", "ctm") == 1
    assert f"{1 - reused} aligned, {reused} finished before" in capsys.readouterr().out
    assert sorted(path.name for path in Path("out").glob("a.*")) == ["a.ctm", "a.json"]
    check("out/a.ctm", "alignment.ctm")


def test_a_later_version_is_neither_read_nor_overwritten(align_corpus, capsys):
    later = {"out/a.json": "result-1.json", "clips/manifest.jsonl": "clips-1.jsonl"}
    for path, sample in later.items():
        Path(path).parent.mkdir()
        Path(path).write_bytes((SAMPLES / sample).read_bytes().replace(b'"version": 1', b'"version": 2'))
    assert align_corpus("--gap-penalty", "2") == 1
    assert main(["cut", "a.wav", str(SAMPLES / "alignment-1.json"), "-o", "clips"]) == 1
    errors = capsys.readouterr().err
    for path in later:
        assert f"{path}: its version is 2, and this pathsum reads version 1" in errors
        assert b'"version": 2' in Path(path).read_bytes()


def test_the_keys_of_a_checkpoint():
    assert list(pathsum.nn.JointRNNTLoss(4, 3, 0).state_dict()) == ["linear.weight", "linear.bias"]
