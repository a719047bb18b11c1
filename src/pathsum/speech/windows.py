"""Cutting audio into the windows that a model takes. Each begins on a whole frame, so times do not drift."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pathsum.speech.audio import NO_SAMPLES, Samples

MIN_SECONDS = 0.1
"""No model takes less."""
EARLIEST_CUT, LATEST_CUT, CONTEXT_SECONDS = 8.0, 20.0, 2.0
"""Models are trained on utterances of such lengths. Given more, Parakeet leaves out whole sentences."""
BLOCK_SECONDS, PAUSE_BLOCKS, PAUSE_DB = 0.08, 7, 12.0
"""Levels are measured by blocks. A pause is the quietest run of so many, and its middle lies this far below speech."""
SILENCE_SECONDS, SILENCE_DB, STEADY_DB, FLOOR_DB = 4.0, 30.0, 8.0, -80.0
"""Silence lasts this long. It is steady and far below the loudest sound so far, or else under the floor."""
HOLE_SECONDS = 2.5
"""So long a stretch of speech without a token was missed."""

Levels = NDArray[np.float32]


class Window(NamedTuple):
    first: int
    """The frame at which it begins."""
    samples: Samples


class Buffer:
    """The samples from frame `first` on, read only as far as they are needed."""

    def __init__(self, pieces: Iterable[Samples], hop: int) -> None:
        self._pieces, self._hop, self._held, self.first = iter(pieces), hop, NO_SAMPLES, 0

    def peek(self, count: int) -> Samples:
        """Fewer only at the end."""
        parts = [self._held] * bool(held := len(self._held))
        while held < count and (piece := next(self._pieces, None)) is not None:
            parts.append(piece)
            held += len(piece)
        if parts:
            self._held = np.concatenate(parts) if len(parts) > 1 else parts[0]
        return self._held[:count]

    def drop(self, frames: int) -> None:
        self._held, self.first = self._held[frames * self._hop :], self.first + frames


def _block_frames(rate: int, hop: int) -> int:
    return max(round(BLOCK_SECONDS * rate / hop), 1)


def _levels(samples: Samples, block: int) -> Levels:
    """In decibels of full scale."""
    blocks = samples[: len(samples) // block * block].reshape(-1, block)
    levels: Levels = 10 * np.log10(np.einsum("ij,ij->i", blocks, blocks).clip(max=1e30) / block + 1e-10)
    return levels


def _leading_silence(levels: Levels, loudest: float) -> int:
    most, least = np.maximum.accumulate(levels), np.minimum.accumulate(levels)
    return int(((most < FLOOR_DB) | ((most < loudest - SILENCE_DB) & (most - least < STEADY_DB))).sum())


def _quietest(levels: Levels, low: int, high: int) -> tuple[int, bool]:
    """The block to cut at, and whether it lies in a pause."""
    at = low + int(np.convolve(levels, np.ones(PAUSE_BLOCKS), "same")[low:high].argmin())
    speech = np.sort(levels)[len(levels) * 4 // 5]
    return at, bool(levels[at - 1 : at + 2].max() < speech - PAUSE_DB)


def quietest_frame(samples: Samples, hop: int, first: int, last: int) -> int:
    """Of these, or the end of the samples if they lie beyond it."""
    levels = _levels(samples[first * hop : (last + 1) * hop], hop)
    return first + int(levels.argmin()) if len(levels) else len(samples) // hop


def at_pauses(pieces: Iterable[Samples], rate: int, hop: int) -> Iterator[Window]:
    """A recording as utterances, without its long silences. Where no pause is found, two windows overlap.

    Each begins at a quiet point, for Parakeet may hear nothing in one that begins inside a word. They do not
    depend on how the samples were divided into pieces.
    """
    frames = _block_frames(rate, hop)
    block, buffer, loudest = frames * hop, Buffer(pieces, hop), -np.inf
    low, high, context, silence = (
        round(seconds * rate / block) for seconds in (EARLIEST_CUT, LATEST_CUT, CONTEXT_SECONDS, SILENCE_SECONDS)
    )
    while len(samples := buffer.peek(longest := (high + context) * block)) >= MIN_SECONDS * rate:
        levels, is_last = _levels(samples, block), len(samples) < longest
        loudest = levels.max(initial=loudest)
        if (silent := _leading_silence(levels, loudest)) >= silence:
            if is_last and silent == len(levels):
                return
            buffer.drop((silent - PAUSE_BLOCKS) * frames)
        elif is_last:
            yield Window(buffer.first, samples)
            return
        else:
            at, is_pause = _quietest(levels, low, high)
            yield Window(buffer.first, samples[: (at + context * (not is_pause)) * block])
            buffer.drop(at * frames)


def halves(window: Window, heard: Sequence[int], rate: int, hop: int) -> list[Window]:
    """Two windows in place of one in which speech seems to have been missed, or else none.

    `heard` has the frames of its tokens. Speech is sound that is loud for this window, and whose level keeps changing.
    """
    edges, (first, samples) = [0, *heard, len(window.samples) // hop], window
    holes = [(start, end) for start, end in itertools.pairwise(edges) if (end - start) * hop >= HOLE_SECONDS * rate]
    if not holes or len(samples) < 2 * HOLE_SECONDS * rate:
        return []
    frames = _block_frames(rate, hop)
    levels = _levels(samples, frames * hop)
    ranges = (np.percentile(levels[start // frames : end // frames], [10, 70]) for start, end in holes)
    if not any(loud > max(quiet + STEADY_DB, np.percentile(levels, 80) - SILENCE_DB / 2) for quiet, loud in ranges):
        return []
    at = _quietest(levels, len(levels) // 4, len(levels) * 3 // 4)[0] * frames
    return [Window(first, samples[: at * hop]), Window(first + at, samples[at * hop :])]


def sliding(
    pieces: Iterable[Samples], rate: int, hop: int, seconds: float, left: float, right: float
) -> Iterator[tuple[Window, slice]]:
    """For live audio: a window as soon as it has come, and which of its frames are new. The others are context."""
    size, before, after = (round(each * rate / hop) for each in (seconds, left, right))
    buffer, lead = Buffer(pieces, hop), 0
    while len(samples := buffer.peek(wanted := (lead + size + after) * hop)) == wanted:
        yield Window(buffer.first, samples), slice(lead, lead + size)
        buffer.drop(max(lead + size - before, 0))
        lead = min(lead + size, before)
    if len(samples) >= MIN_SECONDS * rate:
        yield Window(buffer.first, samples), slice(lead, None)
