"""A search whose frames come in chunks."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pathsum._core import checks
from pathsum._core.checks import IntsLike
from pathsum.search.hypotheses import TimedHypothesis
from pathsum.search.transducer.beams import HostBeams, Search

MAX_FRAMES = 2**31 - 2**8


class TransducerStream:
    """From `TransducerDecoder.open`. It ends with what `decode` gives for all the frames at once."""

    def __init__(self, beams: HostBeams, begin: Callable[[Tensor], Search]) -> None:
        self.batch_size, self._beams, self._begin = beams.batch, beams, begin
        self._search: Search | None = None
        self._kind: tuple[int, torch.device] | None = None
        self._why_closed = ""

    def advance(self, chunk: Tensor, lengths: IntsLike | None = None) -> list[list[TimedHypothesis]]:
        """Search B×T×H more frames, or `lengths` of them, and return the hypotheses so far."""
        self.feed(chunk, lengths)
        return self._beams.results(has_ended=False)

    def feed(self, chunk: Tensor, lengths: IntsLike | None = None) -> None:
        """`advance` without its result, whose cost grows with the text so far."""
        self._check_open()
        checks.check_scores("chunk", chunk, (3,), "B×T×H")
        (batch, frames, width), counts = chunk.shape, np.full(len(chunk), chunk.shape[1])
        if batch != self.batch_size:
            raise ValueError(f"chunk has {batch} utterances, but the stream has {self.batch_size}")
        if self._kind not in (None, (width, chunk.device)):
            raise ValueError(f"chunk has {width} features on {chunk.device}, unlike the chunks before it")
        if lengths is not None:
            counts = checks.lengths_on_host("lengths", lengths, batch, frames)
        if (self._beams.frames + counts).max() > MAX_FRAMES:
            raise ValueError(f"an utterance may have at most {MAX_FRAMES:,} frames")
        if counts.any():
            with torch.inference_mode(False), torch.no_grad():  # States must outlive a caller's inference mode.
                self._search = self._search or self._begin(chunk)
                self._kind, self._why_closed = (width, chunk.device), "was interrupted by an error"
                self._beams.advance(self._search, chunk, counts)
            self._why_closed = ""

    def steps(self) -> list[list[tuple[int, int]]]:
        """Each utterance's best path so far, blanks included: each step's token, and the frames that it advances."""
        return self._beams.best_steps()

    def finish(self) -> list[list[TimedHypothesis]]:
        """End the utterances, and return their hypotheses, best first."""
        self._check_open()
        self._search, self._why_closed = None, "has finished"
        return self._beams.results(has_ended=True)

    def _check_open(self) -> None:
        if self._why_closed:
            raise RuntimeError(f"the stream {self._why_closed}: open a new one")
