import pytest

from pathsum import kernels


@pytest.fixture(params=["alone", "split", "sharing"])
def regime(request, device, monkeypatch):
    """Sends small graphs each of the kernels' ways: a team of one, in one program or several, or a team of many."""
    backend = kernels.load("fsa", device)
    monkeypatch.setattr(backend, "MIN_SHARING", 2 if request.param == "sharing" else 10**6)
    if kernels.backend(device) == "gpu":
        monkeypatch.setattr(backend, "MAX_ARCS_ALONE", 10**6 if request.param == "alone" else -1)
        if request.param != "alone":
            monkeypatch.setattr(backend, "MAX_CHAIN_STATES", 0)
        if device.type == "cpu":  # The interpreter is slow over large blocks, and small ones make more tiles.
            monkeypatch.setattr(backend, "SHARING", backend.SHARING._replace(slots=16))
            monkeypatch.setattr(backend, "ALONE", backend.ALONE._replace(slots=16))
    elif request.param == "split":
        pytest.skip("the CPU splits no graph")
    return request.param
