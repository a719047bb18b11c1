import os
import subprocess
import sys
from pathlib import Path

import pytest

WHOLE = [pytest.param(target, "all", marks=pytest.mark.slow) for target in ("sm_80", "sm_90", "gfx942")]


@pytest.mark.parametrize(("target", "share"), [("sm_90", "first"), ("gfx942", "second"), *WHOLE])
def test_every_kernel_compiles(target, share):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-Werror::UserWarning", Path(__file__).with_name("compile_ahead.py"), target, share]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
