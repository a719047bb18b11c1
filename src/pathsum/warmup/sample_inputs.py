"""A call of each public function on random input of a given size, for `pathsum warmup`, benchmarks and tests."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pathsum import wfst
from pathsum.align.forced import forced_align
from pathsum.align.lines import align_lines
from pathsum.align.transducer import rnnt_align
from pathsum.losses.ctc import ctc_loss, ctc_occupancy
from pathsum.losses.transducer.full import multiblank_rnnt_loss, rnnt_loss, tdt_loss
from pathsum.losses.transducer.joint import joint_rnnt_loss
from pathsum.losses.transducer.pruned import prune_ranges, pruned_rnnt_loss
from pathsum.losses.transducer.simple import simple_rnnt_loss
from pathsum.ops.logsumexp import logsumexp
from pathsum.ops.topk import topk
from pathsum.search.beam import beam_search
from pathsum.search.step import beam_step

Call = Callable[[], Sequence[Tensor]]
"""It returns its results and, unless gradients are off, its inputs' gradients."""

BEAMS, HIDDEN, RANGE, MAX_STATES = 4, 512, 5, 80
BIG_BLANKS, DURATIONS = (2, 4, 8), (0, 1, 2, 3, 4)
LEAST_VOCABULARY = 2 + len(BIG_BLANKS)


@dataclass(frozen=True)
class Inputs:
    """The CTC and alignment calls need twice as many frames as labels."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    batch: int = 2
    frames: int = 50
    labels: int = 9
    vocabulary: int = 32
    are_logits: bool = True

    def scores(self, *shape: int) -> Tensor:
        """For each utterance."""
        return torch.randn(self.batch, *shape, device=self.device, dtype=self.dtype, requires_grad=True)

    def lengths(self, most: int) -> Tensor:
        return torch.full((self.batch,), most, device=self.device)

    def transcripts(self) -> tuple[Tensor, Tensor, Tensor]:
        """No label is the first token, or one of the last few: those are blanks."""
        targets = torch.randint(1, self.vocabulary - 1 - len(BIG_BLANKS), (self.batch, self.labels), device=self.device)
        return targets, self.lengths(self.frames), self.lengths(self.labels)


def _with_gradients(function: Callable[..., Tensor], *leaves: Tensor) -> Call:
    def call() -> Sequence[Tensor]:
        result = function(*leaves)
        gradients = torch.autograd.grad(result, leaves, result.detach()) if result.requires_grad else ()
        return result.detach(), *gradients

    return call


def _ctc_loss(given: Inputs) -> Call:
    scores, transcripts = given.scores(given.frames, given.vocabulary), given.transcripts()
    return _with_gradients(lambda x: ctc_loss(x, *transcripts, from_logits=given.are_logits, batch_first=True), scores)


def _ctc_occupancy(given: Inputs) -> Call:
    scores, transcripts = given.scores(given.frames, given.vocabulary), given.transcripts()
    return lambda: [ctc_occupancy(scores, *transcripts, from_logits=given.are_logits, batch_first=True)]


def _forced_align(given: Inputs) -> Call:
    return functools.partial(forced_align, given.scores(given.frames, given.vocabulary).detach(), *given.transcripts())


def _align_lines(given: Inputs) -> Call:
    scores = given.scores(given.frames, given.vocabulary).detach()[0].log_softmax(-1)
    lines = [line.tolist() for line in given.transcripts()[0][0].split(30)]
    return lambda: [torch.tensor(align_lines(scores, lines).score)]


def _nodes(given: Inputs, more_columns: int = 0) -> Tensor:
    return given.scores(given.frames, given.labels + 1, given.vocabulary + more_columns)


def _rnnt_loss(given: Inputs) -> Call:
    transcripts = given.transcripts()
    return _with_gradients(lambda x: rnnt_loss(x, *transcripts, fused_log_softmax=given.are_logits), _nodes(given))


def _multiblank_rnnt_loss(given: Inputs) -> Call:
    transcripts = given.transcripts()
    return _with_gradients(lambda x: multiblank_rnnt_loss(x, *transcripts, BIG_BLANKS), _nodes(given))


def _tdt_loss(given: Inputs) -> Call:
    transcripts = given.transcripts()
    return _with_gradients(lambda x: tdt_loss(x, *transcripts, DURATIONS), _nodes(given, len(DURATIONS)))


def _rnnt_align(given: Inputs) -> Call:
    logits, transcripts = _nodes(given).detach(), given.transcripts()
    return lambda: [rnnt_align(logits, *transcripts, 0)]


def _joint_rnnt_loss(given: Inputs) -> Call:
    sides, transcripts = (
        (given.scores(given.frames, HIDDEN), given.scores(given.labels + 1, HIDDEN)),
        given.transcripts(),
    )
    layer = torch.nn.Linear(HIDDEN, given.vocabulary, device=given.device, dtype=given.dtype)
    leaves = *sides, layer.weight, layer.bias
    return _with_gradients(lambda *_: joint_rnnt_loss(*leaves, *transcripts, 0), *leaves)


def _simple_rnnt_loss(given: Inputs) -> Call:
    am, lm = given.scores(given.frames, given.vocabulary), given.scores(given.labels + 1, given.vocabulary)
    transcripts = given.transcripts()
    return _with_gradients(lambda am, lm: simple_rnnt_loss(am, lm, *transcripts, 0, return_occupancy=True)[0], am, lm)


def _pruned_rnnt_loss(given: Inputs) -> Call:
    targets, frames, labels = given.transcripts()
    with torch.no_grad():
        _, occupancy = simple_rnnt_loss(
            given.scores(given.frames, given.vocabulary), given.scores(given.labels + 1, given.vocabulary),
            targets, frames, labels, 0, return_occupancy=True,
        )  # fmt: skip
    ranges = prune_ranges(occupancy, frames, labels, RANGE)
    logits = given.scores(*ranges.shape[1:], given.vocabulary)
    return _with_gradients(lambda x: pruned_rnnt_loss(x, targets, ranges, frames, labels, 0), logits)


def _logsumexp(given: Inputs) -> Call:
    return _with_gradients(logsumexp, given.scores(given.frames, given.vocabulary))


def _topk(given: Inputs) -> Call:
    scores = given.scores(given.frames, given.vocabulary).detach()
    return functools.partial(topk, scores, min(2 * BEAMS, given.vocabulary))


def _beam_step(given: Inputs) -> Call:
    logits, totals = given.scores(BEAMS, given.vocabulary).detach(), given.scores(BEAMS).detach()
    return functools.partial(beam_step, logits, totals, 2 * BEAMS, normalize=given.are_logits)


def _beam_search(given: Inputs) -> Call:
    table = given.scores(given.vocabulary).detach()

    def call() -> Sequence[Tensor]:
        found = beam_search(
            lambda rows, state: (table[rows[:, -1] % len(table)], state), None, given.lengths(1),
            end_tokens=0, max_length=4, min_length=2, beam_size=BEAMS,
        )  # fmt: skip
        return [torch.tensor([best.score for (best,) in found])]

    return call


def _decoding(given: Inputs, lattice_beam: float | None = None) -> tuple[wfst.Decoder, Tensor]:
    """A graph with a state for each label, and an arc between any two."""
    states = min(given.labels + 1, MAX_STATES)
    sources, destinations = np.divmod(np.arange(states**2), states)
    graph = wfst.Graph.from_arcs(
        sources, destinations, destinations % given.vocabulary + 1, destinations * (destinations < 3),
        (sources - destinations) % 7, np.zeros(states), words={1: "a", 2: "b"}, blank=0,
    )  # fmt: skip
    scores = given.scores(given.frames, given.vocabulary).detach()
    return wfst.Decoder(graph.to(given.device), lattice_beam=lattice_beam), scores


def _decoder(given: Inputs) -> Call:
    (decoder, scores), lengths = _decoding(given), given.lengths(given.frames)
    return lambda: [torch.tensor([best.cost for best in decoder.decode(scores, lengths)])]


def _stream(given: Inputs) -> Call:
    decoder, scores = _decoding(given)

    def call() -> Sequence[Tensor]:
        streams = [decoder.open() for _ in scores]
        stable = [partial.stable for half in scores.chunk(2, 1) for partial in decoder.advance(streams, half)]
        return torch.tensor(stable), torch.tensor([best.cost for best in decoder.finish(streams)])

    return call


def _lattice(given: Inputs) -> Call:
    decoder, scores = _decoding(given, 0.5)

    def call() -> Sequence[Tensor]:
        lattices = [best.lattice for best in decoder.decode(scores) if best.lattice is not None]
        return [torch.tensor([*each.confidences(), *(other.cost for other in each.nbest(2))]) for each in lattices[:1]]

    return call


EXERCISES: dict[str, Callable[[Inputs], Call]] = {
    "ctc_loss": _ctc_loss,
    "ctc_occupancy": _ctc_occupancy,
    "rnnt_loss": _rnnt_loss,
    "multiblank_rnnt_loss": _multiblank_rnnt_loss,
    "tdt_loss": _tdt_loss,
    "joint_rnnt_loss": _joint_rnnt_loss,
    "simple_rnnt_loss": _simple_rnnt_loss,
    "pruned_rnnt_loss": _pruned_rnnt_loss,
    "forced_align": _forced_align,
    "align_lines": _align_lines,
    "rnnt_align": _rnnt_align,
    "logsumexp": _logsumexp,
    "topk": _topk,
    "beam_step": _beam_step,
    "beam_search": _beam_search,
    "wfst.Decoder": _decoder,
    "wfst.Stream": _stream,
    "wfst.Lattice": _lattice,
}
"""Each makes its input, and returns the call."""
