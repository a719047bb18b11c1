import importlib
import json

import numpy as np
import pytest
import torch

from pathsum.wfst import Graph


@pytest.fixture
def few_lanes(interpreted, monkeypatch):
    """In the interpreter, make small lists span several of a program's blocks."""
    if interpreted:
        kernels = importlib.import_module("pathsum.kernels.gpu.wfst")
        monkeypatch.setattr(kernels, "_shape", lambda *_: (16, 1, 2))
        monkeypatch.setattr(kernels, "SETTLING_LANES", 16)
        monkeypatch.setattr("pathsum.kernels.gpu.wfst_candidates.LEAST_BITS", kernels.tl.constexpr(4))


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
