"""The same tasks on a Ray cluster. Workers read the files and return alignments; only the driver writes."""

import collections
import contextlib
import os
import re
import socket
import threading
from collections.abc import Generator, Iterator
from typing import Any
from unittest import mock

import torch

from pathsum._core import errors
from pathsum._core.errors import needs_extra
from pathsum.speech.corpus.work import Outcome, Settings, Task, Worker

MAX_DEATHS = 3
"""Of workers with one task in hand, or in a row while loading the model."""
CORES_A_WORKER = 4
CONNECT_SECONDS = 10
SLOTS = 2
"""Tasks in a worker's hands: one is read while the other is aligned."""


class Remote:
    def __init__(self) -> None:
        self._lock = threading.Lock()

    def load(self, settings: Settings, threads: int) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        self._worker, self._threads = Worker(settings), threads

    def align(self, task: Task) -> list[Outcome]:
        loaded = self._worker.read(task)
        with self._lock:
            torch.set_num_threads(self._threads)
            return list(self._worker.align(loaded))


def _check_reachable(address: str) -> None:
    """Ray itself would try for minutes."""
    try:
        if place := re.fullmatch(r"(?:ray://)?\[?([^/\]]+)\]?:(\d{1,5})", address):
            socket.create_connection((place[1], int(place[2])), CONNECT_SECONDS).close()
    except OSError as error:
        raise ValueError(f"--ray {address}: no cluster answers there: {error.strerror or error}") from None


@contextlib.contextmanager
def connected(address: str) -> Iterator[Any]:
    """Ray, at an address. "local" starts a cluster that talks to nothing beyond this machine."""
    _check_reachable(address)
    with contextlib.ExitStack() as stack:
        if address == "local":
            quiet = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
            stack.enter_context(mock.patch.dict(os.environ, quiet))
        with needs_extra("ray"):
            import ray
        if address == "local":
            # Even with the dashboard and the statistics off, this process asks cloud providers where it runs.
            stack.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
        try:
            ray.init(address, logging_level="error", log_to_driver=False)
        except (OSError, RuntimeError, ValueError, ImportError) as error:
            raise ValueError(f"--ray {address}: {errors.describe(error)}") from None
        stack.callback(ray.shutdown)
        yield ray


def _shares(resources: dict[str, float], device: str | None, workers: int | None) -> tuple[int, dict[str, float]]:
    """How many workers, and what each one holds: a GPU or part of one, or else some cores."""
    cores, cards = int(resources.get("CPU", 0)), int(resources.get("GPU", 0)) * (device != "cpu")
    if not cores or (device == "cuda" and not cards) or (workers or 1) > cores:
        raise ValueError(f"the Ray cluster has {cores} cores and {cards} GPUs, too few for --workers or --device")
    count = workers or min(cards, cores) or max(cores // CORES_A_WORKER, 1)
    each_card = cards and int(1000 / -(-count // cards)) / 1000
    return count, {"num_cpus": min(cores // count, CORES_A_WORKER), "num_gpus": each_card}


class _Pool:
    """Only a worker that has loaded its model gets tasks, so one that finds no room in the cluster holds up nothing."""

    def __init__(self, ray: Any, settings: Settings, workers: int | None) -> None:
        count, self.share = _shares(ray.cluster_resources(), settings.device, workers)
        self.ray, self.settings, self.failed_loads = ray, settings, 0
        self.kind = ray.remote(Remote).options(max_concurrency=SLOTS, **self.share)
        self.running: dict[Any, tuple[Any, Task | None, int]] = {}
        self.alive, self.idle, self.again = set[Any](), list[Any](), collections.deque[tuple[Task, int]]()
        for _ in range(count):
            self._start()

    def _start(self) -> None:
        self.alive.add(worker := self.kind.remote())
        self.running[worker.load.remote(self.settings, self.share["num_cpus"])] = (worker, None, 0)

    def _bury(self, worker: Any, task: Task | None, deaths: int) -> list[Outcome]:
        """A task that keeps killing workers is split, until one item is left to blame."""
        if worker in self.alive:
            self.alive.remove(worker)
            self.ray.kill(worker)
            self.idle = [other for other in self.idle if other in self.alive]
            self._start()
        if task is None:
            self.failed_loads += 1
            if self.failed_loads > MAX_DEATHS * len(self.alive):
                raise ValueError("Ray's workers die while loading the model: they need memory, and pathsum installed")
        elif deaths + 1 < MAX_DEATHS:
            self.again.append((task, deaths + 1))
        elif len(task) > 1:
            self.again += [(half, 1) for half in (task[: len(task) // 2], task[len(task) // 2 :])]
        else:
            return [(task[0], f"{task[0].audio}: its worker died {MAX_DEATHS} times")]
        return []

    def _collect(self) -> list[Outcome]:
        (done,), _ = self.ray.wait(list(self.running))
        worker, task, deaths = self.running.pop(done)
        try:
            outcomes = self.ray.get(done)
        except self.ray.exceptions.RayTaskError as error:
            if task is None:
                raise ValueError(errors.describe(error.cause)) from None
            return self._bury(worker, task, deaths)
        except self.ray.exceptions.RayError:
            return self._bury(worker, task, deaths)
        self.failed_loads = 0
        self.idle += [worker] * (SLOTS if task is None else worker in self.alive)
        return outcomes or []

    def outcomes(self, tasks: Iterator[Task]) -> Iterator[Outcome]:
        coming = next(tasks, None)
        while coming or self.again or any(task for _, task, _ in self.running.values()):
            yield from self._collect()
            while self.idle and (self.again or coming):
                if not self.again and coming:
                    self.again.append((coming, 0))
                    coming = next(tasks, None)
                worker, (task, deaths) = self.idle.pop(), self.again.popleft()
                self.running[worker.align.remote(task)] = (worker, task, deaths)


def on_ray(
    tasks: Iterator[Task], settings: Settings, address: str, workers: int | None
) -> Generator[Outcome, None, None]:
    with connected(address) as ray:
        yield from _Pool(ray, settings, workers).outcomes(tasks)
