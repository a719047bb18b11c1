"""A damaged file is refused with an error that names it, or else it works. It never crashes or hangs."""

import json
import math
import os
import random
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from pathsum.cli import main
from pathsum.search import NgramLM
from pathsum.wfst import Decoder, Graph
from tests.formats.fuzzing import altered, mangled
from tests.formats.test_formats import SAMPLES, align_corpus, alignment, restore, speech  # noqa: F401

TOKENS = ["<eps>", "<blk>", "a", "b"]
OPENFST = ["vector.fst", "const.fst", "vector_symbols.fst", "const_symbols.fst", "tiny.txt", "tiny_symbols.txt"]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture(params=[300, pytest.param(3000, marks=pytest.mark.slow)])
def trials(request):
    return request.param


@pytest.fixture
def chance(request):
    return random.Random(request.node.name)


def check_each(files, read, use, name="damaged"):
    """Some files must be read, and some refused."""
    outcomes = set()
    for data in files:
        Path(name).unlink(missing_ok=True)  # The last one may still be mapped.
        Path(name).write_bytes(data)
        try:
            found, outcome = read(name), "read"
        except ValueError as error:
            outcome = "refused" if str(error).startswith(name) else str(error)
        else:
            use(found)
        outcomes.add(outcome)
    assert outcomes == {"read", "refused"}


def look_up(lm):
    log_probs, states = lm.advance(torch.arange(lm.num_states)[:, None], torch.arange(lm.num_words))
    assert 0 <= states.min() <= states.max() < lm.num_states
    assert (len(lm.words), len(lm.word_scores("a tö x"))) == (lm.num_words, 4)
    return log_probs


def test_arpa(trials, chance):
    def use(lm):
        assert look_up(lm).isfinite().all()
        lm.save("again.arpa")
        assert NgramLM("again.arpa").score("a tö a") == pytest.approx(lm.score("a tö a"), rel=1e-5, abs=1e-3)

    original = (SAMPLES / "lm.arpa").read_bytes()
    check_each((mangled(original, chance, True) for _ in range(trials)), NgramLM, use)


def test_our_ngram_file(trials, chance):
    """The checksums are made right again, so that the damage gets past them."""

    def resealed(data):
        if len(data) < end:
            return data
        checks = zlib.crc32(data[end:]), np.frombuffer(data[64:end], np.uint64).sum()
        return data[:20] + struct.pack("<IQ", *checks) + data[32:]

    def read(name):
        look_up(lm := NgramLM(name))
        try:
            lm.save("again.arpa")
        except ValueError as error:
            raise ValueError(f"{name}: {error}" if "is damaged" in str(error) else error) from None
        return lm

    original = (SAMPLES / "lm-1.ngram").read_bytes()
    end = 64 + 8 * struct.unpack_from("<Q", original, 32)[0]
    check_each((resealed(mangled(original, chance, False)) for _ in range(trials)), read, NgramLM.arcs)


def decode(graph):
    if graph.num_columns <= 300:
        (found,) = Decoder(graph).decode(torch.randn(1, 4, max(graph.num_columns, 1)))
        assert len(found.labels) == (4 if math.isfinite(found.cost) else 0)


@pytest.mark.parametrize("name", OPENFST)
def test_openfst(trials, chance, shared, name):
    tiny = shared / "graph" / "tiny"
    original = (tiny / name).read_bytes()
    files = (mangled(original, chance, name.endswith(".txt")) for _ in range(trials))
    check_each(files, lambda path: Graph.read(path, tiny / "words.txt", tokens=TOKENS), decode)


def resealed_graph(data):
    return data[:20] + struct.pack("<I", zlib.crc32(data[32:])) + data[24:]


def test_our_graph_file(trials, chance):
    original = (SAMPLES / "graph-1-with-scale.graph").read_bytes()
    check_each((resealed_graph(mangled(original, chance, False)) for _ in range(trials)), Graph.read, decode)


def test_our_graph_files_description(trials, chance):
    original = (SAMPLES / "graph-1-with-scale.graph").read_bytes()
    end = 32 + struct.unpack_from("<Q", original, 24)[0]

    def with_description(content):
        text = json.dumps(content).encode()
        head = original[:24] + struct.pack("<Q", len(text)) + text
        return resealed_graph(head + bytes(-len(head) % 64) + original[end + -end % 64 :])

    contents = altered(json.loads(original[32:end]), chance, trials)
    check_each((with_description(content) for content, _ in contents), Graph.read, decode)


def altered_files(sample, chance, count):
    content = json.loads((SAMPLES / sample).read_bytes().replace(b'"/audio', json.dumps(os.getcwd())[:-1].encode()))
    return (json.dumps(changed).encode() + b"\n" for changed, _ in altered(content, chance, count))


@pytest.mark.usefixtures("alignment")
@pytest.mark.parametrize("sample", ["alignment-1.json", "words-1.json"])
def test_an_alignment(trials, chance, speech, sample):  # noqa: F811
    def read(name):
        found = speech.Alignment.load(name)
        for ending in ["json", "srt", "vtt", "ass", "TextGrid", "ctm", "txt", "jsonl", "cuts.jsonl"]:
            try:
                found.save(f"{name}.{ending}")
            except ValueError as error:
                assert type(error) is ValueError  # noqa: PT017
        return found

    def use(found):
        assert speech.Alignment.load("damaged.json") == found

    check_each(altered_files(sample, chance, trials), read, use)


@pytest.mark.parametrize(("key", "value"), [("rate", 0), ("rate", 10**30), ("samples", 10**30), ("channels", 2**31)])
def test_a_recording_that_cannot_be(speech, tmp_path, key, value):  # noqa: F811
    content = json.loads((SAMPLES / "alignment-1.json").read_bytes())
    (tmp_path / "a").write_text(json.dumps(content | {"audio": content["audio"] | {key: value}}))
    with pytest.raises(ValueError, match=f"is not an alignment: audio.{key} is"):
        speech.Alignment.load(tmp_path / "a")


@pytest.mark.parametrize(
    ("sample", "path"),
    [
        ("alignment-1.json", "a.json"),
        ("clips-1-checksum.jsonl", "out/manifest.jsonl"),
        ("result-1-checksum.json", "out/a.json"),
        ("summary-1.json", "out/_summary.json"),
    ],
)
def test_a_command_meets_a_stored_file(trials, chance, align_corpus, capsys, sample, path):  # noqa: F811
    """The command turns only the errors that it expects into a status."""
    restore("alignment-1.json", "a.json")
    Path("out").mkdir()
    for data in altered_files(sample, chance, trials // 5):
        Path(path).write_bytes(data)
        is_cut = sample.startswith(("alignment", "clips"))
        status = main(["cut", "a.wav", "a.json", "-o", "out"]) if is_cut else align_corpus("--format", "ctm")
        assert status == 0 or capsys.readouterr().err.startswith("pathsum: ")
        for written in Path("out").iterdir():
            written.unlink()
