"""Aligning through a transducer's lattice, and the real Parakeet models."""

import functools
import json
import math

import numpy as np
import pytest
import torch

from pathsum.cli import main
from tests import models
from tests.clips import FRAME_SECONDS, read_clips
from tests.recordings import read_audio, write_audio

speech = pytest.importorskip("pathsum.speech", exc_type=ImportError)
lattice = speech.transducer_alignment


@pytest.fixture(scope="module", params=["RNNT", "TDT"])
def folder(request, tmp_path_factory):
    torch.manual_seed(0)
    return models.saved(models.PARAKEETS[request.param], tmp_path_factory.mktemp("model"))


def best_by_recursion(model, frames, labels, lows, highs):
    """The frames of the labels, from transformers' whole table of logits."""
    network, columns, blank = model.network, len(model.vocabulary.names), model.vocabulary.blank
    predictions = network.decoder(torch.tensor([[blank, *labels]], device=model.device))[0]
    logits = network.joint(predictions[None], frames[:, None]).double()
    tokens, durations = (each.log_softmax(-1).tolist() for each in (logits[..., :columns], logits[..., columns:]))

    @functools.cache
    def onward(t, u):
        if u == len(labels):
            return 0.0, ()
        if t > highs[u]:
            return -math.inf, ()
        steps = [(d, e, durations[t][u][j]) for j, d in enumerate(model.durations) for e in (0, 1) if d + e]
        ways = []
        for d, e, weight in steps or [(1, 0, 0), (0, 1, 0)]:
            score, rest = onward(t + d, u + e)
            if e and t >= lows[u]:
                ways.append((score + weight + tokens[t][u][labels[u]], (t, *rest)))
            elif not e:  # The frames before the first label cost nothing.
                ways.append((score + (weight + tokens[t][u][blank]) * (u > 0), rest))
        return max(ways)

    return list(onward(0, 0)[1])


@pytest.mark.parametrize("reach", [2, 99])
@torch.no_grad()
def test_the_band_holds_the_lattices_best_path(folder, monkeypatch, reach):
    model, random = speech.models.families.load(folder, dtype=torch.float32), np.random.default_rng(reach)
    monkeypatch.setattr(lattice, "MAX_LOGITS", 200)
    for _ in range(5):
        frames, labels = torch.randn(30, 16).to(model.device), random.integers(1, 10, 9)
        lows, highs = ((np.arange(9) * 3 + side * reach).clip(0, 29) for side in (-1, 1))
        found = lattice.best_path(model, frames, lattice.Band(labels, lows, highs, np.arange(9) == 0))
        assert found.frames.tolist() == best_by_recursion(model, frames, labels.tolist(), lows, highs)


@pytest.mark.parametrize("count", [1, 6, 7, 10, 11, 23])
def test_the_predictors_chunks_cover_each_label_once(monkeypatch, count):
    class LastLabel:
        device = "cpu"

        @staticmethod
        def predict(tokens):
            return torch.nn.functional.pad(tokens, (1, 0), value=-1)

    for name, value in {"CHUNK_LABELS": 4, "CONTEXT_LABELS": 2, "CHUNKS_AT_ONCE": 2}.items():
        monkeypatch.setattr(lattice, name, value)
    assert torch.cat(list(lattice._predictions(LastLabel, torch.arange(count)))).tolist() == list(range(-1, count - 1))


def test_a_models_own_transcript_aligns_and_an_added_line_is_unspoken(folder):
    samples = speech.models.base.noise(30 * 16000)
    heard = speech.Transcriber(folder).transcribe(samples, sample_rate=16000).words
    half, words = len(heard) // 2, [word.word.upper() for word in heard]
    text = "\n".join([" ".join(words[:half]), "dd cc dd cc dd cc dd cc dd cc", " ".join(words[half:])])
    found = speech.Aligner(folder).align(samples, text, sample_rate=16000)
    assert ([line.spoken for line in found.lines], found.gaps, len(heard) > 10) == ([True, False, True], (), True)
    placed = [word for word in found.words if word.kind == "spelled"]
    assert np.abs([a.start - b.start for a, b in zip(placed, heard, strict=True)]).max() < 0.7
    times = np.ravel([(word.start, word.end) for word in placed])
    assert (np.diff(times) >= 0).all()


@pytest.mark.parametrize("kind", models.PARAKEETS)
def test_every_command_works_with_each_family(tmp_path, monkeypatch, capsys, kind):
    monkeypatch.chdir(tmp_path)
    model = ["--model", str(models.saved(models.PARAKEETS[kind], tmp_path / "model"))]
    (tmp_path / "in").mkdir()
    write_audio("in/a.wav", speech.models.base.noise(5 * 16000), 16000, "pcm_s16le")
    assert main(["transcribe", "in/a.wav", *model, "-o", "in/a.txt", "-o", "a.json"]) == 0
    words = capsys.readouterr().out.split()
    assert words == (tmp_path / "in/a.txt").read_text().split() != []
    assert main(["align", "in/a.wav", "in/a.txt", *model, "-o", "b.json"]) == 0
    assert main(["align-corpus", "in", *model, "-o", "out"]) == 0
    for name in "a.json", "b.json", "out/a.json":
        assert [word.word for word in speech.Alignment.load(name).words] == words
    assert main(["cut", "in/a.wav", "in/a.txt", *model, "-o", "clips", "--min-confidence", "0"]) == 0
    assert (tmp_path / "clips/a-0001.wav").exists()
    pytest.importorskip("kaldifst")
    (tmp_path / "lm").write_text("\\data\\\nngram 1=3\n\\1-grams:\n-1 <s>\n-1 </s>\n-1 bad\n\\end\\\n")
    assert main(["graph", "build", "--lm", "lm", *model, "-o", "g"]) == (kind != "CTC")
    assert ("a graph needs a CTC model" in capsys.readouterr().err) == (kind != "CTC")


@pytest.fixture(scope="module")
def joined(shared, tmp_path_factory):
    """The shared clips as one MP3, and where each begins."""
    parts = [read_audio(shared / "speech" / "audio" / f"{name}.flac") for name in read_clips(shared)]
    path = write_audio(tmp_path_factory.mktemp("joined") / "talk.mp3", np.concatenate(parts), 16000, "libmp3lame")
    return path, np.cumsum([0, *map(len, parts)]) / 16000


@pytest.mark.slow
def test_the_default_model_on_the_shared_clips_singly(shared, capsys):
    folder = shared / "speech"
    assert main(["transcribe", str(folder / "audio"), "--reference", str(folder / "text")]) == 0
    *lines, rate = capsys.readouterr().out.splitlines()
    expected = json.loads((folder / "parakeet_tdt.json").read_text())
    assert sum(line != f"{line.split()[0]} {expected[line.split()[0]]['text']}" for line in lines) <= 2
    assert float(rate.split()[3]) <= 5.2


@pytest.mark.slow
def test_the_default_model_gives_punctuated_subtitles_of_the_clips_joined(shared, joined, tmp_path, capsys):
    (tmp_path / "text").write_text("\n".join(clip.text for clip in read_clips(shared).values()))
    assert (
        main(["transcribe", str(joined[0]), "-o", str(tmp_path / "a.srt"), "--reference", str(tmp_path / "text")]) == 0
    )
    assert float(capsys.readouterr().out.splitlines()[-1].split()[3]) <= 5.2
    assert "\nHow are your nerves tonight?\n\n" in (tmp_path / "a.srt").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nvidia/parakeet-tdt-0.6b-v3", "nvidia/parakeet-ctc-0.6b"])
def test_parakeet_aligns_a_text_that_does_not_match(shared, name):
    clips = list(read_clips(shared).items())[2:7]
    parts = [read_audio(shared / "speech" / "audio" / f"{key}.flac") for key, _ in clips]
    offsets, lines = np.cumsum([0, *map(len, parts)]) / 16000, [clip.text for _, clip in clips]
    lines[2] = "NOBODY EVER SAID A WORD OF THIS SENTENCE ABOUT PURPLE GIRAFFES"
    found = speech.Aligner(name).align(np.concatenate(parts), "\n".join(lines), sample_rate=16000)
    assert [line.spoken for line in found.lines] == [True, True, False, True, True]
    assert [(offsets[2] < gap.start, gap.end < offsets[3]) for gap in found.gaps] == [(True, True)]
    for i in 0, 1, 3, 4:
        expected = [offsets[i] + FRAME_SECONDS * start for start, _ in clips[i][1].spans]
        assert np.abs(np.subtract([word.start for word in found.lines[i].words], expected)).max() < 0.45
        assert found.lines[i].confidence > 0.8
