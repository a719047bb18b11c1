"""A recording's power in three bands, every 10 ms: all that is kept of its sound once the model has heard it."""

import contextlib
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray

BANDS_HZ = (100, 800, 3000, 8000)
"""The bounds of voicing, the formants, and hiss."""
_BLOCK_STEPS = 1024

Samples = NDArray[np.float32]
Result = TypeVar("Result")


def _wait_for(pending: Future[None] | None) -> None:
    if pending is not None:
        pending.result()


class Envelope:
    """Takes one channel of samples, in pieces of any length. An hour takes 4 MB."""

    def __init__(self, sample_rate: int, samples: Samples | None = None) -> None:
        self._hop = max(round(sample_rate / 100), 1)
        self.step_seconds = self._hop / sample_rate
        self._window = np.square(np.sin(np.arange(self._hop, dtype=np.float32) * (np.pi / self._hop)))
        bins = (min(round(hertz * self.step_seconds), self._hop // 2) for hertz in BANDS_HZ)
        self._bounds = [2 * each for each in bins]  # Each has a real and an imaginary part.
        self._powers, self._rest, self._count = bytearray(), np.zeros(0, np.float32), 0
        if samples is not None:
            self.add(samples)

    def add(self, samples: Samples) -> None:
        """The next piece of the recording."""
        self._count += len(samples)
        for first in range(0, len(samples), size := _BLOCK_STEPS * self._hop):
            block = np.append(self._rest, samples[first : first + size])
            steps = block[: len(block) // self._hop * self._hop].reshape(-1, self._hop)
            self._rest = block[steps.size :].copy()
            if len(steps):
                steps *= self._window
                parts = torch.fft.rfft(torch.from_numpy(steps)).numpy().view(np.float32)
                with np.errstate(over="ignore"):
                    squares = np.square(parts, out=parts)
                    self._powers += np.add.reduceat(squares, self._bounds, axis=1)[:, :-1].tobytes()

    def follow(self, pieces: Generator[Samples, None, Result]) -> Generator[Samples, None, Result]:
        """Add the samples as they pass. A long piece goes in parts, so that its reader need not wait.

        Another thread adds a long part while the next is read.
        """
        pending: Future[None] | None = None
        with contextlib.closing(pieces), ThreadPoolExecutor(1) as helper:
            while True:
                try:
                    piece = next(pieces)
                except StopIteration as end:
                    _wait_for(pending)
                    return cast(Result, end.value)
                for first in range(0, len(piece), size := 8 * _BLOCK_STEPS * self._hop):
                    _wait_for(pending)
                    part = piece[first : first + size]
                    if len(part) > size // 4:
                        pending = helper.submit(self.add, part)
                    else:
                        self.add(part)
                    yield part

    @property
    def seconds(self) -> float:
        return self._count / self._hop * self.step_seconds

    @property
    def powers(self) -> NDArray[np.float32]:
        """Bands × steps."""
        return np.frombuffer(self._powers, np.float32).reshape(-1, len(BANDS_HZ) - 1).T.copy()
