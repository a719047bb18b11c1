"""The same batches in several processes, on this machine or on a Ray cluster. Only the caller's process writes."""

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import re
import socket
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent import futures

import torch
import transformers

from pathsum._core import errors
from pathsum.speech.corpus.worker import Batch, Outcome, Worker, WorkerConfig

CORES_PER_WORKER = 4
CONNECT_SECONDS = 10
PREFETCH = 2
"""Batches that a worker holds: it need not wait for the second when the first is done."""

Submit = Callable[[Batch], futures.Future[list[Outcome]]]


class _RemoteWorker:
    """The model loads in the first call, whose error, unlike a constructor's, comes back as it is."""

    def __init__(self, config: WorkerConfig, threads: int) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._load, self._threads, self._lock = functools.cache(lambda: Worker(config)), threads, threading.Lock()

    def align(self, batch: Batch) -> list[Outcome]:
        with self._lock:
            torch.set_num_threads(self._threads)
            return list(self._load().align([batch]))


def _distribute(batches: Iterator[Batch], workers: list[Submit], death: type[Exception]) -> Iterator[Outcome]:
    """Only a worker that has loaded its model gets batches, so one that finds no room holds up nothing.

    A dead worker's batches are done again at the end, one at a time, and then item by item to find the culprit.
    """
    running = {submit([]): (submit, Batch()) for submit in workers}
    loads, lost = dict[Submit, int](), list[Batch]()
    for attempt, capacity in enumerate((PREFETCH, 1, 1)):
        coming = next(batches, None)
        while coming or any(loads.values()):
            while coming and loads and loads[submit := min(loads, key=loads.__getitem__)] < capacity:
                running[submit(coming)], coming = (submit, coming), next(batches, None)
                loads[submit] += 1
            for future in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                submit, batch = running.pop(future)
                loads[submit] = loads.get(submit, 1) - 1
                try:
                    yield from future.result()
                except death:
                    if not batch:
                        raise ValueError("a worker died loading the model: it needs memory, and pathsum") from None
                    lost.append(batch)
        batches, lost = iter(lost if attempt == 0 else [[item] for batch in lost for item in batch]), []
    yield from ((item, f"{item.audio}: its worker died each time") for (item,) in batches)


def _worker_count(cores: int, gpus: int, workers: int | None) -> int:
    return workers or min(gpus, cores) or max(cores // CORES_PER_WORKER, 1)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


@functools.cache
def _process_worker(config: WorkerConfig, threads: int) -> _RemoteWorker:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    return _RemoteWorker(config, threads)


def _align_in_process(config: WorkerConfig, threads: int, batch: Batch) -> list[Outcome]:
    return _process_worker(config, threads).align(batch)


def in_processes(batches: Iterator[Batch], config: WorkerConfig, workers: int | None) -> Generator[Outcome, None, None]:
    """Each has an executor of its own, so that its death ends no other's work."""
    cores, gpus = torch.get_num_threads(), torch.cuda.device_count() * (config.device in (None, "cuda"))
    count, executors = _worker_count(cores, gpus, workers), dict[int, futures.Executor]()

    def submit(number: int, batch: Batch) -> futures.Future[list[Outcome]]:
        own = dataclasses.replace(config, device=f"cuda:{number % gpus}") if gpus else config
        call = functools.partial(_align_in_process, own, max(cores // count, 1), batch)
        with contextlib.suppress(KeyError, futures.BrokenExecutor):
            return executors[number].submit(call)
        executors[number] = futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        return executors[number].submit(call)

    try:
        yield from _distribute(batches, [functools.partial(submit, i) for i in range(count)], futures.BrokenExecutor)
    finally:
        for executor in executors.values():
            executor.shutdown(cancel_futures=True)


def _check_reachable(address: str) -> None:
    """Ray itself would try for minutes."""
    if place := re.fullmatch(r"(?:ray://)?\[?([^/\]]+)\]?:(\d{1,5})", address):
        socket.create_connection((place[1], int(place[2])), CONNECT_SECONDS).close()


def on_ray(
    batches: Iterator[Batch], config: WorkerConfig, workers: int | None, address: str
) -> Generator[Outcome, None, None]:
    """It only joins a cluster. Starting one would ask cloud providers where this machine runs, whatever the options."""
    with errors.needs_extra("ray"):
        import ray
    try:
        _check_reachable(address)
        ray.init(address, logging_level="error", log_to_driver=False)
    except (OSError, RuntimeError, ValueError, ImportError) as error:
        raise ValueError(f"--ray {address}: {errors.describe(error)}") from None
    try:
        resources = ray.cluster_resources()
        cores, gpus = int(resources.get("CPU", 0)), int(resources.get("GPU", 0)) * (config.device != "cpu")
        if (count := _worker_count(cores, gpus, workers)) > cores or (config.device == "cuda" and not gpus):
            raise ValueError(f"the Ray cluster has {cores} cores and {gpus} GPUs, too few for --workers or --device")
        threads, share = min(cores // count, CORES_PER_WORKER), gpus and int(1000 / -(-count // gpus)) / 1000
        options = {"max_concurrency": PREFETCH, "max_restarts": -1, "max_task_retries": 2}
        kind = ray.remote(_RemoteWorker).options(num_cpus=threads, num_gpus=share, **options)
        actors = [kind.remote(config, threads) for _ in range(count)]
        submits = [functools.partial(lambda actor, batch: actor.align.remote(batch).future(), each) for each in actors]
        yield from _distribute(batches, list(submits), ray.exceptions.RayActorError)
    except ray.exceptions.RayTaskError as error:
        raise ValueError(errors.describe(error.cause)) from None
    finally:
        ray.shutdown()
