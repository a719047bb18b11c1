"""Each function's first call in a new process: with an empty compile cache, and then with that cache."""

import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pathsum.warmup.sample_inputs import SAMPLE_CALLS

CASES = ["import pathsum", "pathsum --help", *SAMPLE_CALLS]
IMPORT = """
import time, torch
start = time.perf_counter()
import pathsum
print(time.perf_counter() - start)
"""
FIRST_CALL = """
import time, torch
from pathsum.warmup.sample_inputs import SAMPLE_CALLS, Inputs
x = torch.randn(8, 8, device="{device}", requires_grad=True)
(x @ x).backward(x)
start = time.perf_counter()
assert all(result.isfinite().all() for result in SAMPLE_CALLS["{function}"](Inputs(x.device))())
print(time.perf_counter() - start)
"""
CORES_A_PROCESS = 2


def _printed(script, **environment):
    return float(subprocess.check_output([sys.executable, "-c", script], env=os.environ | environment))


def _help_seconds(command):
    start = time.perf_counter()
    subprocess.check_output([command, "--help"])
    return time.perf_counter() - start


def _first_calls(function, device):
    with tempfile.TemporaryDirectory() as cache:
        script = FIRST_CALL.format(function=function, device=device)
        cold, warm = (_printed(script, TRITON_CACHE_DIR=cache, NUMBA_CACHE_DIR=cache) for _ in range(2))
    return {"case": function, "cold_seconds": cold, "warm_seconds": warm}


def rows(device, cases):
    found, command = [], Path(sysconfig.get_path("scripts"), "pathsum")
    for case, seconds in zip(CASES, (lambda: _printed(IMPORT), lambda: _help_seconds(command)), strict=False):
        if case in cases and device.type == "cpu":
            found.append({"case": case, "warm_seconds": statistics.median(seconds() for _ in range(5))})
    with ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) // CORES_A_PROCESS, 1)) as pool:
        return [*found, *pool.map(lambda case: _first_calls(case, device), filter(SAMPLE_CALLS.get, cases))]
