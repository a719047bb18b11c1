import concurrent.futures
import functools
import itertools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from pathsum.cli import main
from tests import models
from tests.recordings import write_audio

speech = pytest.importorskip("pathsum.speech", exc_type=ImportError)
COUNT = 14


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(models.saved(models.letter_model, tmp_path_factory.mktemp("model")))


@pytest.fixture
def command(tmp_path, monkeypatch, model):
    """Over a folder of pairs, whose lengths make several batches."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pathsum.speech.corpus.worker.CPU_BATCH_SECONDS", 8)
    Path("in").mkdir()
    for i in range(COUNT):
        write_audio(f"in/{i}.wav", np.random.default_rng(i).normal(size=int(9000 * 1.15**i)) / 9, 16000, "pcm_s16le")
        Path(f"in/{i}.txt").write_text("A bad cab,\nsped up.")
    return ["align-corpus", "in", "--model", model, "--device", "cpu", "--keep-lines", "--format", "ctm", "-o"]


def results(folder):
    return {
        path.name: path.read_bytes() for path in Path(folder).iterdir() if path.name not in ("_summary.json", ".lock")
    }


def stamps(folder):
    return {name: Path(folder, name).stat().st_ino for name in results(folder) if not name.startswith(".")}


def summary(folder="out"):
    return json.loads(Path(folder, "_summary.json").read_bytes())


def test_bad_files_are_recorded_and_the_rest_equals_single_runs(command, model, capsys):
    Path("in/0.wav").write_bytes(b"")
    Path("in/1.txt").write_text("bad " * 200)
    Path("in/2.txt").unlink()
    os.mkfifo("in/2.lab")
    assert main([*command, "out"]) == 1
    assert f"{COUNT - 3} aligned, 0 finished before, 3 failed" in capsys.readouterr().out
    causes = {each["name"]: each["cause"].split(": ")[1] for each in summary()["failures"]}
    assert causes == {"0": "is empty", "1": "is too long for the audio", "2": "is not an ordinary file"}
    aligner = speech.Aligner(model, device="cpu", skip_lines=False)
    for i in range(3, COUNT):
        alone, found = aligner.align(f"in/{i}.wav", Path(f"in/{i}.txt")), speech.Alignment.load(f"out/{i}.json")
        assert [(w.start, w.end) for w in found.words] == [(w.start, w.end) for w in alone.words]


def test_only_what_changed_is_done_again(command):
    assert main([*command, "out"]) == 0
    before = stamps("out")
    Path("in/3.txt").write_text("A cab")
    write_audio("in/4.wav", np.ones(9000) / 9, 16000, "pcm_s16le")
    Path("out/5.ctm").unlink()
    Path("out/6.json").unlink()
    assert main([*command, "out"]) == 0
    assert (summary()["aligned"], summary()["reused"], len(stamps("out"))) == (3, COUNT - 3, 2 * COUNT)
    assert {name for name, stamp in stamps("out").items() if stamp != before.get(name)} <= {
        f"{i}.{ending}" for i in (3, 4, 5, 6) for ending in ("json", "ctm")
    } - {"5.json"}
    assert main([*command, "out", "--gap-penalty", "2"]) == 0
    assert summary()["aligned"] == COUNT


def test_a_resumed_run_parses_each_result_once(command, monkeypatch):
    assert main([*command, "out"]) == 0
    monkeypatch.setattr(speech.formats.native, "loads", loads := mock.Mock(wraps=speech.formats.native.loads))
    assert (main([*command, "out"]), summary()["reused"], loads.call_count) == (0, COUNT, COUNT + 1)


def test_a_full_disk_stops_the_run_and_the_next_goes_on(command, monkeypatch, capsys):
    calls = iter(range(7))

    def fsync(_):
        if next(calls, None) is None:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert main([*command, "out"]) == 1
    assert "No space left on device; the same command goes on from here" in capsys.readouterr().err
    assert len(results("out")) == 7
    assert main([*command, "out"]) == 0
    assert (summary()["reused"], len(results("out"))) == (4, 2 * COUNT)


def test_a_killed_run_resumes(command):
    """It dies with its sixth file written, but not yet renamed."""
    script = """
import itertools, os, sys
from pathsum.cli import main
calls = itertools.count(1)
os.fsync = lambda _: next(calls) == 6 and os.kill(os.getpid(), 9)
main(sys.argv[1:])
"""
    assert subprocess.run([sys.executable, "-c", script, *command, "out"]).returncode == -signal.SIGKILL
    before = stamps("out")
    assert (len(before), len(results("out"))) == (5, 6)
    assert main([*command, "out"]) == 0
    assert (summary()["reused"], len(results("out"))) == (3, 2 * COUNT)
    assert before.items() <= stamps("out").items()


def test_segments_have_the_recordings_times_and_names_stay_inside(command):
    rows = [("../up", 1, 2), ("_summary", 2, 3.3), ("late", 3, 9), ("a/b", 0, 1), ("A/B", 0, 1)]
    Path("m.csv").write_text("id,audio,text,start,end\n" + "".join(f"{n},in/13.wav,cab,{a},{b}\n" for n, a, b in rows))
    assert main([command[0], "m.csv", *command[2:], "out"]) == 1
    assert [each["name"] for each in summary()["failures"]] == ["late"]
    assert len(list(Path("out").rglob("*.ctm"))) == 4
    found = speech.Alignment.load("out/%2E./up.json")
    assert found.start == 1 <= found.words[0].start < found.words[0].end <= found.end == 2


@pytest.mark.parametrize("held_seconds", [600, 0])
def test_the_pages_of_segments_decode_a_recording_once(command, monkeypatch, held_seconds):
    """With room for one recording alone, the pages are made from finished results, whose rows alternate."""
    rows = [f"{i}-{start},in/{i}.wav,cab,{start},{start + 0.5}\n" for start in (0.5, 1, 1.5) for i in (12, 13)]
    Path("m.csv").write_text("id,audio,text,start,end\n" + "".join(rows))
    command = [command[0], "m.csv", *command[2:], "out"]
    assert held_seconds or main(command) == 0
    monkeypatch.setattr(speech.audio, "pieces_of", decode := mock.Mock(wraps=speech.audio.pieces_of))
    monkeypatch.setattr("pathsum.speech.formats.html.CACHED_SECONDS", held_seconds)
    assert main([*command, "--format", "html"]) == 0
    assert (decode.call_count, len(list(Path("out").glob("*.html")))) == (2, 6)
    speech.Alignment.load("out/13-1.json").save("alone.html")
    assert Path("out/13-1.html").read_bytes() == Path("alone.html").read_bytes().replace(b'"13"', b'"13-1"')


def test_a_second_run_on_one_folder_is_refused(command, capsys):
    Path("out").mkdir()
    with pytest.importorskip("filelock").FileLock("out/.lock"):
        assert main([*command, "out"]) == 1
    assert "another run is writing here" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "old", "new"), [("3.ctm", b"bad", b"sad"), ("3.json", b"bad", b"sad"), ("_summary.json", b"{", b"mine")]
)
def test_a_file_that_the_user_changed_is_refused_before_any_work(command, capsys, name, old, new):
    assert main([*command, "out"]) == 0
    (path := Path("out", name)).write_bytes(edited := path.read_bytes().replace(old, new))
    before, again = stamps("out"), [*command, "out", "--gap-penalty", "2"]
    assert (main(again), stamps("out"), path.read_bytes()) == (1, before, edited)
    assert f"{path}: exists, and is not pathsum's own" in capsys.readouterr().err
    assert (main([*again, "--overwrite"]), summary()["aligned"], len(results("out"))) == (0, COUNT, 2 * COUNT)


@pytest.mark.parametrize("is_kaldi", [False, True])
def test_a_corrected_textgrid_in_the_corpus_stays(command, capsys, is_kaldi):
    if is_kaldi:
        Path("in/wav.scp").write_text("1 in/1.wav")
        Path("in/text").write_text("1 a cab")
    Path("in/1.TextGrid").write_text("corrected")
    before = results("in")
    assert (main([*command, "in", "--format", "textgrid"]), results("in")) == (1, before)
    assert "in/1.TextGrid: exists" in capsys.readouterr().err


def test_no_stale_result_looks_current(command):
    assert main([*command, "out", "--format", "srt"]) == 0
    Path("in/1.txt").write_text("bad " * 200)
    Path("in/2.txt").write_text("A cab")
    Path("in/3.wav").rename("3.wav")
    assert main([*command, "out"]) == 1
    changed = {name for name in results("out") if name.partition(".")[0] in ("1", "2", "3")}
    assert changed == {"2.json", "2.ctm"} | {f"{i}.{ending}.stale" for i in "13" for ending in ("json", "ctm", "srt")}
    assert os.getcwd() not in Path("out/_summary.json").read_text() + Path("out/2.json").read_text()
    Path("3.wav").rename("in/3.wav")
    Path("in/1.txt").write_text("A bad cab,\nsped up.")
    assert (main([*command, "out"]), summary()["reused"], list(Path("out").glob("*.stale"))) == (0, COUNT, [])


def test_a_copied_folder_resumes_and_a_new_pathsum_or_model_does_it_again(command, monkeypatch):
    assert main([*command, "first"]) == 0
    shutil.copytree("first", "out", copy_function=shutil.copy)
    assert (main([*command, "out"]), summary()["reused"]) == (0, COUNT)
    for revision in ("corpus.store.pathsum_revision", "models.hub.revision_of"):
        monkeypatch.setattr(f"pathsum.speech.{revision}", lambda *_: "new")
        assert (main([*command, "out"]), summary()["aligned"], len(results("out"))) == (0, COUNT, 2 * COUNT)


def test_a_hub_models_revision_is_its_commit():
    assert re.fullmatch("[0-9a-f]{40}", speech.models.hub.revision_of(speech.models.hub.DEFAULT_CTC_MODEL))


def test_only_the_item_that_kills_its_workers_fails():
    from pathsum.speech.corpus import parallel

    def submit(batch):
        future = concurrent.futures.Future()
        is_fatal = any(item.audio == "c" for item in batch)
        future.set_exception(MemoryError()) if is_fatal else future.set_result([(item, "done") for item in batch])
        return future

    batches = ([SimpleNamespace(audio=name) for name in names] for names in ("ab", "cde", "f"))
    outcomes = sorted((item.audio, end) for item, end in parallel._distribute(batches, [submit], MemoryError))
    assert outcomes == [(name, "c: its worker died each time" if name == "c" else "done") for name in "abcdef"]


@pytest.fixture
def cluster(monkeypatch):
    """On this machine. Without the process of its dashboard, Ray asks no cloud provider where it runs."""
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    clusters = pytest.importorskip("ray.cluster_utils")
    monkeypatch.setattr("ray._private.node.Node.start_api_server", mock.Mock())
    made = clusters.Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "node_ip_address": "127.0.0.1"})
    yield made.address
    made.shutdown()


@pytest.mark.parametrize("on_ray", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_workers_give_the_same_files_though_one_is_killed(command, monkeypatch, request, on_ray):
    from pathsum.speech.corpus import parallel

    psutil, distribute, killed = pytest.importorskip("psutil"), parallel._distribute, []

    def kill_on_the_way(batches, workers, death):
        """The worker stops before it gets its second batch, and dies holding it."""

        def submit(batch, calls=itertools.count()):  # noqa: B008
            if next(calls) != 2:
                return workers[0](batch)
            mark = "ray::_RemoteWorker" if on_ray else "spawn_main"
            killed.extend(p for p in psutil.Process().children(True) if mark in " ".join(p.cmdline()))
            killed[0].suspend()
            future = workers[0](batch)
            killed[0].kill()
            return future

        return distribute(batches, [submit], death)

    monkeypatch.setattr(parallel, "_distribute", kill_on_the_way)
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # Equal bits need equal threads.
    Path("in/0.wav").write_bytes(b"")
    options = ["--ray", request.getfixturevalue("cluster")] if on_ray else ["--workers", "1"]
    assert [main([*command, "one"]), main([*command, "two", *options])] == [1, 1]
    assert (results("two"), summary("two"), len(killed)) == (results("one"), summary("one"), 1)


def test_an_address_without_a_cluster_is_named_at_once(command, capsys):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert main([*command, "out", "--ray", address := f"127.0.0.1:{deaf.getsockname()[1]}"]) == 1
    assert f"--ray {address}: " in capsys.readouterr().err
