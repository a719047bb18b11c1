import importlib
import json

import numpy as np
import pytest
import torch

from pathsum import kernels
from pathsum.wfst import Graph, search


@pytest.fixture
def few_lanes(interpreted, monkeypatch):
    """In the interpreter, make small lists span several of a program's blocks."""
    if interpreted:
        gpu = importlib.import_module("pathsum.kernels.wfst.gpu")
        monkeypatch.setattr(gpu, "_shape", lambda *_: (16, 1, 2))
        monkeypatch.setattr(gpu, "TRACEBACK_LANES", 16)
        monkeypatch.setattr("pathsum.kernels.wfst.gpu_frame.MIN_TABLE_BITS", gpu.tl.constexpr(4))
        monkeypatch.setattr("pathsum.kernels.wfst.gpu_frame.MARKED", gpu.tl.constexpr(2))
        monkeypatch.setattr("pathsum.kernels.wfst.gpu_frame.MARKED_FROM", gpu.tl.constexpr(1))
        monkeypatch.setattr("pathsum.kernels.common.gpu.scans.ROW", gpu.tl.constexpr(4))
        monkeypatch.setattr("pathsum.kernels.common.gpu.scans.TWO_LEVEL", gpu.tl.constexpr(16))


@pytest.fixture
def shrink_buffers(device, monkeypatch):
    """Called, it makes every buffer start too small, and stay as small as it can."""

    def shrink():
        sizes = {"MIN_SCRATCH": 4, "MIN_CAPACITY": 2, "NODES_PER_FRAME": 0, "LINKS_PER_FRAME": 0}
        for name, value in sizes.items():
            monkeypatch.setattr(search, name, value)
        monkeypatch.setattr(kernels.load("wfst", device), "HISTORY_SOFT_LIMIT", 32)

    return shrink


@pytest.fixture(scope="session")
def real_graph(shared):
    return Graph.read(shared / "graph" / "TLG.fst.xz", shared / "graph" / "words.txt", blank=0, separator=4)


@pytest.fixture(scope="session")
def real_scores(shared):
    """The clips' names, their padded scores and their lengths."""
    clips = {name: torch.tensor(scores) for name, scores in np.load(shared / "speech" / "emissions.npz").items()}
    padded = torch.nn.utils.rnn.pad_sequence(list(clips.values()), batch_first=True, padding_value=torch.nan)
    return list(clips), padded, [len(scores) for scores in clips.values()]


@pytest.fixture(scope="session")
def kaldi(shared):
    return json.loads((shared / "graph" / "kaldi_results.json").read_text())
