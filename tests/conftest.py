"""Fixtures that run a test on each back end, and find the shared data."""

import gc
import importlib.util
import os
from pathlib import Path

import pytest
import torch

from pathsum import kernels

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # The workers fill the cores; more threads would only spin.
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
# Compilers and the interpreter make many small objects, and each full collection walks all of torch.
gc.set_threshold(50_000)


def pytest_itemcollected(item):
    """Runs before `-m` selects."""
    if item.get_closest_marker("slow_if_interpreted") and item.callspec.params["device"] == "triton" and not HAS_GPU:
        item.add_marker("slow")


@pytest.fixture(autouse=True)
def _seeded_with_poisoned_scratch():
    """In deterministic mode torch fills every `empty` tensor with NaN, or the largest integer."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)


@pytest.fixture(scope="session")
def _quick_interpreter():
    importlib.import_module("tests.interpreter").prepare()


@pytest.fixture(params=["numba", "triton"])
def device(request, monkeypatch):
    """Where to put tensors. Without a GPU, "triton" sends CPU tensors to Triton's interpreter."""
    if request.param == "triton":
        if not HAS_TRITON:
            pytest.skip("Triton is not installed")
        if HAS_GPU:
            return torch.device("cuda")
        request.getfixturevalue("_quick_interpreter")
        monkeypatch.setattr(kernels, "backend", lambda device: "gpu")
    return torch.device("cpu")


@pytest.fixture
def interpreted(device):
    return device.type == "cpu" and kernels.backend(device) == "gpu"


@pytest.fixture
def native(device, interpreted):
    """`device`, for sizes that the interpreter would take minutes over."""
    if interpreted:
        pytest.skip("too large for Triton's interpreter")
    return device


@pytest.fixture
def gpu():
    if not HAS_GPU:
        pytest.skip("needs a GPU")
    return torch.device("cuda")


@pytest.fixture(params=[torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def dtype(request, interpreted):
    if interpreted and request.param == torch.bfloat16:
        pytest.skip("the interpreter's bfloat16 casts are wrong")
    return request.param


@pytest.fixture
def _small_default_model(monkeypatch):
    """In place of the 2.5 GB that `transcribe` would download."""
    hub = pytest.importorskip("pathsum.speech.models.hub", exc_type=ImportError)
    monkeypatch.setattr(hub, "DEFAULT_RECOGNIZER", hub.DEFAULT_CTC_MODEL)


@pytest.fixture(scope="session")
def shared():
    """The folder of recordings and known answers."""
    folder = Path(os.environ.get("PATHSUM_SHARED", Path(__file__).parents[2] / "shared"))
    if not (folder / "speech").is_dir():
        reason = f"no shared data in {folder}: set PATHSUM_SHARED"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return folder
