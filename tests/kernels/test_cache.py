"""Compiled CPU kernels on disk, and the command that puts them there."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import grimp
import numba
import pytest

import pathsum
from pathsum.cli import main
from pathsum.kernels.common.cpu.cache import SOURCES, DiskCache
from pathsum.kernels.common.cpu.launch import kernel, step

AT_ONCE = """
import multiprocessing, numba, torch, pathsum
import pathsum.kernels.logsumexp.cpu

def work(dtype):
    start.wait()
    with numba.core.event.install_recorder("numba:compile") as compiles:
        assert abs(pathsum.logsumexp(torch.zeros(2, 100, dtype=dtype))[1] - 4.605) < 0.01
    return len(compiles.buffer)

context = multiprocessing.get_context("fork")
start = context.Barrier(8)
with context.Pool(8) as pool:
    print(sum(pool.map(work, [torch.float32, torch.float64] * 4, 1)), pathsum.__file__)
"""


def double(x):
    return 2 * x


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(DiskCache, "unsaved", [])
    return tmp_path / "pathsum"


def compiles(*values):
    fresh = kernel(double)
    assert [fresh(value) for value in values] == [2 * value for value in values]
    return fresh.stats.cache_misses.total()


def test_the_key_covers_every_file_that_a_cpu_kernel_can_depend_on():
    graph, root = grimp.build_graph("pathsum", cache_dir=None), Path(pathsum.__file__).parents[1]
    hashed = {".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__") for path in SOURCES}
    compiled = graph.find_modules_that_directly_import("pathsum.kernels.common.cpu.launch")
    assert {"pathsum.kernels.topk.cpu", "pathsum.kernels.wfst.cpu"} <= compiled <= hashed
    imported = set().union(*map(graph.find_modules_directly_imported_by, hashed - {DiskCache.__module__}))
    assert imported <= hashed
    assert not [name for name in hashed if ".gpu" in name]


def test_a_damaged_file_is_replaced(folder):
    assert [compiles(3, 0.25), compiles(0.25, 3)] == [2, 0]
    cut, changed = folder.iterdir()
    cut.write_bytes(cut.read_bytes()[:100])
    changed.write_bytes(changed.read_bytes()[:-9] + b"123456789")
    assert [compiles(3, 0.25), compiles(3, 0.25)] == [2, 0]


def test_without_a_folder_kernels_work_and_a_warmup_fails(folder, capsys):
    folder.touch()
    assert [compiles(3), compiles(3)] == [1, 1]
    assert main(["warmup", "logsumexp", "--device", "cpu"]) == 1
    assert f"could not be saved in {folder}" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_eight_processes_compile_at_once_in_a_read_only_install(tmp_path):
    """Permissions do not bind root, so a file stands where the package's cache would be."""
    package = tmp_path / "pathsum"
    shutil.copytree(Path(pathsum.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "kernels" / "__pycache__").touch()
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "home"), "NUMBA_CACHE_DIR": "", "PYTHONPATH": ""}
    first, second = (
        subprocess.check_output([sys.executable, "-c", AT_ONCE], env=environment, cwd=tmp_path, text=True, timeout=300)
        for _ in range(2)
    )
    assert int(first.split()[0]) > 0
    assert second.split() == ["0", str(package / "__init__.py")]
    assert {path.suffix for path in (tmp_path / "home" / "pathsum").iterdir()} == {".kernel"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["ctc"], "no function 'ctc' to warm up: choose from ctc_loss"),
        (["--vocabulary", "1"], "--vocabulary is 1, but must be from 5"),
        (["--labels", "0"], "--labels is 0"),
        (["--device", "cuda:99"], "'cuda:99' is not available"),
    ],
)
def test_a_bad_warmup_is_refused(words, message, capsys):
    assert main(["warmup", *words]) == 1
    assert message in capsys.readouterr().err


def test_a_step_is_compiled_once_whatever_constants_it_gets():
    after = step(lambda count: count + 1)
    assert numba.njit(lambda count: after(0) * after(1) * after(count))(4) == 10
    assert after.signatures == [(numba.int64,)]
