import json
import os
import subprocess
import sys

import pytest
import torch

from pathsum.cli import main
from tests.recordings import SAMPLE, SAMPLE_TEXT


def test_align_prints_and_saves_the_words_as_written_in_any_locale(tmp_path):
    text = SAMPLE_TEXT.read_text().replace("voice", "“vóice”").replace("word", "[word]")
    (tmp_path / "a.txt").write_bytes(text.encode())
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "pathsum.cli", "align", SAMPLE, tmp_path / "a.txt", "-o", tmp_path / "a.json"]
    done = subprocess.run(command, env=environment, capture_output=True, check=True)
    saved = json.loads((tmp_path / "a.json").read_bytes())
    assert saved["version"] == 1
    assert [word["word"] for word in saved["words"]] == text.split()
    table = [[f"{word[key]:.2f}" for key in ("start", "end", "score")] + [word["word"]] for word in saved["words"]]
    assert [line.split() for line in done.stdout.decode().splitlines()] == [["start", "end", "score", "word"], *table]
    times = [word[key] for word in saved["words"] for key in ("start", "end")]
    assert times == sorted(times)
    assert min(word["score"] for word in saved["words"]) > 0.8


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.wav", SAMPLE_TEXT], "missing.wav: No such file"),
        ([SAMPLE, "missing.txt"], "missing.txt: No such file"),
        (["empty", SAMPLE_TEXT], "empty: is empty"),
        ([SAMPLE, "empty"], "empty: holds no words"),
        ([SAMPLE_TEXT, SAMPLE], "sample.flac, line 1: the byte"),
        ([SAMPLE_TEXT, SAMPLE_TEXT], "sample.txt: is damaged, or is not audio"),
        ([".", SAMPLE_TEXT], ".: Is a directory"),
        ([SAMPLE, "words.json", "-o", "words.json"], "words.json: is an input"),
        ([SAMPLE, "words.json", "-o", "words.json", "--overwrite"], "words.json: is an input"),
        ([SAMPLE, SAMPLE_TEXT, "-o", "words.json"], "words.json: exists, and is not pathsum's own"),
        ([SAMPLE, SAMPLE_TEXT, "--encoding", "rot13"], "encoding is 'rot13'"),
        ([SAMPLE, SAMPLE_TEXT, "--track", "de"], "has no audio track 'de': it has 0"),
        ([SAMPLE, SAMPLE_TEXT, "-o", "nowhere/a.json"], "does not exist"),
        ([SAMPLE, SAMPLE_TEXT, "-o", "a.doc"], "must end in .json, .srt"),
        ([SAMPLE, SAMPLE_TEXT, "--device", "cuda:99"], "device 'cuda:99' is not available"),
        ([SAMPLE, SAMPLE_TEXT, "--device", "gpu"], "device 'gpu' is not available"),
        ([SAMPLE, SAMPLE_TEXT, "--channel", "right"], "sample.flac: has no channel 1"),
        ([SAMPLE, SAMPLE_TEXT, "--language", "xx"], "language is 'xx'"),
        ([SAMPLE, SAMPLE_TEXT, "--tokens", "empty"], "--tokens needs --emissions"),
        ([SAMPLE, SAMPLE_TEXT, "--emissions", "empty"], "needs either --tokens or --model"),
        ([SAMPLE_TEXT, "--emissions", "words.json", "--tokens", "empty"], "words.json: is not .npy"),
        ([SAMPLE_TEXT], "give AUDIO and TEXT"),
        ([SAMPLE, SAMPLE_TEXT, "--model", "."], "model .: cannot be loaded"),
    ],
)
def test_bad_input_gives_one_line(tmp_path, monkeypatch, capfd, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").touch()
    (tmp_path / "words.json").write_text("some words")
    assert main(["align", *map(str, words)]) == 1
    out, err = capfd.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert message in err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty", "words.json"]


def test_a_missing_extra_names_the_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["align", str(SAMPLE), str(SAMPLE_TEXT)]) == 1
    assert 'transformers is not installed: run pip install ".[speech]"' in capsys.readouterr().err


def test_info(capsys):
    assert main(["info"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert lines["torch"] == torch.__version__
    assert lines["cpu"].endswith("Numba kernels")
    assert ("cuda:0" in lines) == torch.cuda.is_available()
