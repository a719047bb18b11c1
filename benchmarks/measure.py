"""Time and memory of one call."""

import ctypes
import gc
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

TURNS, SECONDS_PER_TURN = 5, 0.15
"""The sides take turns, so that a slow spell of the machine falls on all of them."""
SLOW_SECONDS = 3.0
"""A call this slow is timed once: its warm-up is lost in it."""


class Destructive(NamedTuple):
    """A call that destroys its input, and the untimed step that restores it."""

    call: Callable
    restore: Callable

    def __call__(self):
        return self.call()


class Meter:
    def __init__(self, device, turns=TURNS, profiles=True):
        self.device, self.turns, self.profiles = device, turns, profiles
        self.on_gpu = device.type == "cuda"
        if self.on_gpu:
            self.cache_flusher = torch.zeros(64 << 20, dtype=torch.int32, device=device)
        source = torch.randn(128 << 20, device=device)
        target = source.clone()
        copy = self.measure({"copy": lambda: torch.neg(source, out=target)})["copy"]
        self.bytes_per_second = 2 * source.nbytes / (copy["gpu_seconds"] or copy["wall_seconds"])

    def _flush(self):
        if self.on_gpu:
            self.cache_flusher.bitwise_not_()
            torch.cuda.synchronize()

    def _wall_seconds(self, call):
        if isinstance(call, Destructive):
            self._flush()
            call.restore()
        self._flush()
        start = time.perf_counter()
        call()
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def _kernel_seconds(self, call, repeats):
        """For each repeat, the time of every kernel and copy, by name. Empty if the profiler is refused."""
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            for _ in range(repeats + 1):
                self._wall_seconds(call)
        runs = []
        events = [event for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        for event in sorted(events, key=lambda event: event.time_range.start):
            if "bitwise_not" in event.name:
                runs.append(defaultdict(float))
            elif runs:
                runs[-1][event.name[:48]] += event.time_range.elapsed_us() / 1e6
        flushes = 2 if isinstance(call, Destructive) else 1
        if len(runs) > flushes * (repeats + 1):  # The call launches the flush's kernel too, so its runs cannot be told.
            return []
        return runs[::-flushes][:repeats]

    def _with_peak(self, call):
        """The call's wall time, and the most memory that it adds, results included."""
        gc.collect()
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            return self._wall_seconds(call), torch.cuda.max_memory_allocated() - before
        if not Path("/proc/self/clear_refs").exists():
            return self._wall_seconds(call), None
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = _resident_peak()
        return self._wall_seconds(call), _resident_peak() - before

    def _turn(self, call):
        samples, end = [], time.perf_counter() + SECONDS_PER_TURN
        while not samples or (len(samples) < 100 and time.perf_counter() < end):
            samples.append(self._wall_seconds(call))
        return samples

    def measure(self, calls, unprofiled=()):
        """Medians, by name, for calls that have been made before. The `unprofiled` get no GPU time."""
        firsts = {name: self._with_peak(call) for name, call in calls.items()}
        samples = {name: [] for name in calls if firsts[name][0] < SLOW_SECONDS}
        for name in list(samples) * self.turns:
            samples[name] += self._turn(calls[name])
        return {
            name: self._result(calls[name], statistics.median(samples.get(name, [first])), peak, name not in unprofiled)
            for name, (first, peak) in firsts.items()
        }

    def _result(self, call, wall, peak, profiled):
        # A slow peer makes so many launches that the profiler would take minutes.
        is_profiled = self.on_gpu and self.profiles and profiled and wall < 0.1
        runs = self._kernel_seconds(call, 9 if wall < 0.03 else 1) if is_profiled else []
        runs.sort(key=lambda run: sum(run.values()))
        kernels = runs[len(runs) // 2] if runs else {}
        return {
            "wall_seconds": wall,
            "gpu_seconds": sum(kernels.values()) or None,
            "peak_bytes": peak,
            "kernels": dict(kernels),
        }

    def row(self, case, shape, floor_bytes, calls, errors=None, unprofiled=()):
        """Measure `calls`, ours first, whose results have been checked."""
        measured = self.measure(calls, unprofiled)
        results = {name: found | {"error": (errors or {}).get(name)} for name, found in measured.items()}
        for peer in list(results)[1:]:
            del results[peer]["kernels"]
        return {
            "case": case,
            "shape": shape,
            "floor_seconds": floor_bytes and floor_bytes / self.bytes_per_second,
            "results": results,
        }


def _resident_peak():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def ragged(batch, most, device):
    """Lengths uniform over 60–100 % of the maximum, which the first utterance has."""
    lengths = torch.randint(round(0.6 * most), most + 1, (batch,))
    lengths[0] = most
    return lengths.to(device)


def relative_error(found, true):
    return ((found.double() - true).norm() / true.norm()).item()


def require(condition, message):
    if not condition:
        raise SystemExit(f"not timed, because the results differ: {message}")
