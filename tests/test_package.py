import subprocess
import sys
from unittest import mock

import pytest
import torch

from pathsum._core import dispatch


def test_importing_loads_no_compiler_and_the_cpu_needs_no_triton():
    script = """
import sys
sys.modules["triton"] = None
import torch, pathsum
assert not {"numba", "transformers", "torch._dynamo"} & set(sys.modules)
print(pathsum.ctc_loss(torch.zeros(1, 2), [1], 1, 1).item())
try:
    pathsum.kernels.load("ctc", torch.device("cuda"))
except RuntimeError as error:
    print(error)
"""
    loss, message = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert loss == "0.0"
    assert "need Triton" in message


def test_the_commands_help_loads_neither_torch_nor_numpy():
    script = """
import atexit, sys
sys.argv = ["/usr/bin/pathsum", "--help"]
atexit.register(lambda: print(sorted({"torch", "numpy"} & set(sys.modules))))
from pathsum.cli import main
main()
"""
    *usage, loaded = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert (usage[0].startswith("usage: pathsum"), loaded) == (True, "[]")


def test_another_device_goes_through_the_cpu_with_one_warning():
    scores = mock.Mock(is_cuda=False, is_cpu=False, is_meta=False, device=torch.device("xpu"))
    with pytest.warns(UserWarning, match="no kernels for xpu") as caught:
        moved = [dispatch.to_backend(scores) for _ in range(2)]
    assert (moved, len(caught)) == ([scores.cpu()] * 2, 1)
