import functools

import numpy as np
import pytest
import torch

from tests.clips import FRAME_SECONDS, read_clips, read_tokens


@pytest.fixture(scope="session")
def emissions(shared):
    return {name: torch.tensor(rows) for name, rows in np.load(shared / "speech" / "emissions.npz").items()}


@pytest.fixture(scope="session")
def texts(shared):
    return {name: clip.text for name, clip in read_clips(shared).items()}


@pytest.fixture(scope="session")
def tokens(shared):
    return list(read_tokens(shared))


@pytest.fixture(scope="session")
def align_scores(tokens):
    """Its times are the frames that the search found."""
    speech = pytest.importorskip("pathsum.speech", exc_type=ImportError)
    return functools.partial(speech.align_emissions, tokens=tokens, frame_seconds=FRAME_SECONDS, refine_edges=False)
