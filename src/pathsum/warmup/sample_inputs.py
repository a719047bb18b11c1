"""A call of each public function on random input of a given size, for `pathsum warmup`, benchmarks and tests."""

import functools
import string
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pathsum import fsa, wfst
from pathsum.align.forced import forced_align
from pathsum.align.lines import align_lines
from pathsum.align.transducer import rnnt_align
from pathsum.losses.ctc import ctc_loss, ctc_occupancy
from pathsum.losses.mmi import mmi_loss
from pathsum.losses.otc import otc_loss
from pathsum.losses.transducer.full import multiblank_rnnt_loss, rnnt_loss, tdt_loss
from pathsum.losses.transducer.joint import joint_rnnt_loss
from pathsum.losses.transducer.pruned import pruned_rnnt_loss
from pathsum.losses.transducer.ranges import prune_ranges
from pathsum.losses.transducer.simple import simple_rnnt_loss
from pathsum.ops.logsumexp import logsumexp
from pathsum.ops.topk import topk
from pathsum.search import CTCDecoder, LinearJoiner, LSTMPredictor, TransducerDecoder
from pathsum.search.beam import beam_search
from pathsum.search.step import beam_step
from pathsum.text.ngram import NgramLM

Call = Callable[[], Sequence[Tensor]]
"""It returns its results and, unless gradients are off, its inputs' gradients."""

BEAMS, HIDDEN, RANGE, MAX_STATES = 4, 512, 5, 80
BIG_BLANKS, DURATIONS = (2, 4, 8), (0, 1, 2, 3, 4)
BIGRAM_STATES = 130
"""Enough for the GPU kernels of large graphs."""
MIN_VOCABULARY = 2 + len(BIG_BLANKS)


@dataclass(frozen=True)
class Inputs:
    """The CTC and alignment calls need twice as many frames as labels."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    batch: int = 2
    frames: int = 50
    labels: int = 9
    vocabulary: int = 32
    from_logits: bool = True

    def scores(self, *shape: int) -> Tensor:
        """For each utterance."""
        return torch.randn(self.batch, *shape, device=self.device, dtype=self.dtype, requires_grad=True)

    def lengths(self, maximum: int) -> Tensor:
        return torch.full((self.batch,), maximum, device=self.device)

    def target_batch(self) -> tuple[Tensor, Tensor, Tensor]:
        """No label is the first token, or one of the last few: those are blanks."""
        targets = torch.randint(1, self.vocabulary - 1 - len(BIG_BLANKS), (self.batch, self.labels), device=self.device)
        return targets, self.lengths(self.frames), self.lengths(self.labels)


def _with_gradients(function: Callable[..., Tensor], *leaves: Tensor) -> Call:
    def call() -> Sequence[Tensor]:
        result = function(*leaves)
        gradients = torch.autograd.grad(result, leaves, result.detach()) if result.requires_grad else ()
        return result.detach(), *gradients

    return call


def _ctc_loss(inputs: Inputs) -> Call:
    scores, target_batch = inputs.scores(inputs.frames, inputs.vocabulary), inputs.target_batch()
    return _with_gradients(
        lambda x: ctc_loss(x, *target_batch, from_logits=inputs.from_logits, batch_first=True), scores
    )


def _ctc_occupancy(inputs: Inputs) -> Call:
    scores, target_batch = inputs.scores(inputs.frames, inputs.vocabulary), inputs.target_batch()
    return lambda: [ctc_occupancy(scores, *target_batch, from_logits=inputs.from_logits, batch_first=True)]


def _otc_loss(inputs: Inputs) -> Call:
    scores, target_batch = inputs.scores(inputs.frames, inputs.vocabulary), inputs.target_batch()
    return _with_gradients(lambda x: otc_loss(x, *target_batch, from_logits=inputs.from_logits), scores)


def _bigram(inputs: Inputs) -> fsa.Fsa:
    """Over the first few tokens. A state is the last of them."""
    states = min(inputs.vocabulary, BIGRAM_STATES)
    sources, tokens = np.divmod(np.arange(states * (states - 1)), states - 1)
    weights = torch.randn(len(sources), device=inputs.device)
    return fsa.Fsa.from_arcs(sources, tokens + 1, tokens + 1, weights, np.zeros(states))


def _mmi_loss(inputs: Inputs) -> Call:
    scores, (targets, *lengths) = inputs.scores(inputs.frames, inputs.vocabulary), inputs.target_batch()
    targets, bigram = targets.clamp_max(BIGRAM_STATES - 1), _bigram(inputs)
    return _with_gradients(lambda x: mmi_loss(x, targets, lengths[0], lengths[1], bigram), scores)


def _total_score(inputs: Inputs) -> Call:
    scores, lengths, bigram = (
        inputs.scores(inputs.frames, inputs.vocabulary),
        inputs.lengths(inputs.frames),
        _bigram(inputs),
    )
    return _with_gradients(lambda x, _: fsa.total_score(x, lengths, bigram), scores, bigram.weights.requires_grad_())


def _best_path(inputs: Inputs) -> Call:
    scores, (targets, frames, labels) = inputs.scores(inputs.frames, inputs.vocabulary), inputs.target_batch()
    graphs = fsa.ctc_graphs(targets, labels), _bigram(inputs)
    return lambda: [field for each in graphs for field in fsa.best_path(scores, frames, each)]


def _forced_align(inputs: Inputs) -> Call:
    return functools.partial(
        forced_align, inputs.scores(inputs.frames, inputs.vocabulary).detach(), *inputs.target_batch()
    )


def _align_lines(inputs: Inputs) -> Call:
    scores = inputs.scores(inputs.frames, inputs.vocabulary).detach()[0].log_softmax(-1)
    lines = [line.tolist() for line in inputs.target_batch()[0][0].split(30)]
    return lambda: [torch.tensor(align_lines(scores, lines).score)]


def _nodes(inputs: Inputs, more_columns: int = 0) -> Tensor:
    return inputs.scores(inputs.frames, inputs.labels + 1, inputs.vocabulary + more_columns)


def _rnnt_loss(inputs: Inputs) -> Call:
    target_batch = inputs.target_batch()
    return _with_gradients(lambda x: rnnt_loss(x, *target_batch, fused_log_softmax=inputs.from_logits), _nodes(inputs))


def _multiblank_rnnt_loss(inputs: Inputs) -> Call:
    target_batch = inputs.target_batch()
    return _with_gradients(lambda x: multiblank_rnnt_loss(x, *target_batch, BIG_BLANKS), _nodes(inputs))


def _tdt_loss(inputs: Inputs) -> Call:
    target_batch = inputs.target_batch()
    return _with_gradients(lambda x: tdt_loss(x, *target_batch, DURATIONS), _nodes(inputs, len(DURATIONS)))


def _rnnt_align(inputs: Inputs) -> Call:
    logits, target_batch = _nodes(inputs).detach(), inputs.target_batch()
    return lambda: [rnnt_align(logits, *target_batch, 0)]


def _joint_rnnt_loss(inputs: Inputs) -> Call:
    sides, target_batch = (
        (inputs.scores(inputs.frames, HIDDEN), inputs.scores(inputs.labels + 1, HIDDEN)),
        inputs.target_batch(),
    )
    layer = torch.nn.Linear(HIDDEN, inputs.vocabulary, device=inputs.device, dtype=inputs.dtype)
    leaves = *sides, layer.weight, layer.bias
    return _with_gradients(lambda *_: joint_rnnt_loss(*leaves, *target_batch, 0), *leaves)


def _simple_rnnt_loss(inputs: Inputs) -> Call:
    am, lm = inputs.scores(inputs.frames, inputs.vocabulary), inputs.scores(inputs.labels + 1, inputs.vocabulary)
    target_batch = inputs.target_batch()
    return _with_gradients(lambda am, lm: simple_rnnt_loss(am, lm, *target_batch, 0, return_occupancy=True)[0], am, lm)


def _pruned_rnnt_loss(inputs: Inputs) -> Call:
    targets, frames, labels = inputs.target_batch()
    with torch.no_grad():
        _, occupancy = simple_rnnt_loss(
            inputs.scores(inputs.frames, inputs.vocabulary), inputs.scores(inputs.labels + 1, inputs.vocabulary),
            targets, frames, labels, 0, return_occupancy=True,
        )  # fmt: skip
    ranges = prune_ranges(occupancy, frames, labels, RANGE)
    logits = inputs.scores(*ranges.shape[1:], inputs.vocabulary)
    return _with_gradients(lambda x: pruned_rnnt_loss(x, targets, ranges, frames, labels, 0), logits)


def _logsumexp(inputs: Inputs) -> Call:
    return _with_gradients(logsumexp, inputs.scores(inputs.frames, inputs.vocabulary))


def _topk(inputs: Inputs) -> Call:
    scores = inputs.scores(inputs.frames, inputs.vocabulary).detach()
    return functools.partial(topk, scores, min(2 * BEAMS, inputs.vocabulary))


def _beam_step(inputs: Inputs) -> Call:
    logits, totals = inputs.scores(BEAMS, inputs.vocabulary).detach(), inputs.scores(BEAMS).detach()
    return functools.partial(beam_step, logits, totals, 2 * BEAMS, normalize=inputs.from_logits)


def _beam_search(inputs: Inputs) -> Call:
    table = inputs.scores(inputs.vocabulary).detach()

    def call() -> Sequence[Tensor]:
        found = beam_search(
            lambda rows, state: (table[rows[:, -1] % len(table)], state), None, inputs.lengths(1),
            end_tokens=0, max_length=4, min_length=2, beam_size=BEAMS,
        )  # fmt: skip
        return [torch.tensor([best.score for (best,) in found])]

    return call


def _transducer_decoder(inputs: Inputs) -> Call:
    """A TDT of 32 tokens, with a beam and a boosted word. A GPU's kernel is compiled for one model's sizes."""
    like: dict[str, Any] = {"device": inputs.device, "dtype": inputs.dtype}
    tokens, width = ["▁", *string.ascii_lowercase, *"12345"], 64
    predictor = LSTMPredictor(torch.nn.Embedding(32, width, **like), torch.nn.LSTM(width, width, **like))
    joiner = LinearJoiner(torch.nn.Linear(width, 32 + len(DURATIONS), **like))
    decoder = TransducerDecoder(predictor, joiner, blank=-1, durations=DURATIONS, tokens=tokens, beam_size=BEAMS)
    frames = inputs.scores(min(inputs.frames, 20), width)
    return lambda: [torch.tensor([best.score for best, *_ in decoder.decode(frames, boost=["a"])])]


def _bigram_model(words: list[str]) -> NgramLM:
    """It goes through a file, as a user's does."""
    unigrams = "".join(f"-1 {word} -0.5\n" for word in ["<s>", "</s>", *words])
    bigrams = "".join(f"-0.5 {word} {word}\n" for word in words)
    counts = f"ngram 1={len(words) + 2}\nngram 2={len(words)}"
    with tempfile.TemporaryDirectory(prefix="pathsum-") as folder:
        path = Path(folder, "lm.arpa")
        path.write_text(f"\\data\\\n{counts}\n\\1-grams:\n{unigrams}\\2-grams:\n{bigrams}\\end\\\n")
        return NgramLM(path)


def _ctc_decoder(inputs: Inputs) -> Call:
    """With and without a boosted word, which a GPU has different kernels for. `from_logits` adds a language model."""
    tokens = ["", *(f"▁w{i}" for i in range(1, inputs.vocabulary))]
    decoder = CTCDecoder(tokens, _bigram_model(["w1", "w2"]) if inputs.from_logits else None)
    scores, lengths = inputs.scores(inputs.frames, inputs.vocabulary), inputs.lengths(inputs.frames)
    return lambda: [
        torch.tensor([best.score for best, *_ in decoder.decode(scores, lengths, boost)]) for boost in (None, ["w1"])
    ]


def _ngram_lm(inputs: Inputs) -> Call:
    lm = _bigram_model([f"w{i}" for i in range(inputs.vocabulary)]).to(inputs.device)
    states, ids = torch.randint(inputs.vocabulary, (2, inputs.batch, inputs.labels), device=inputs.device)
    return lambda: lm.advance(states, ids)


def _decoding(inputs: Inputs, lattice_beam: float | None = None) -> tuple[wfst.Decoder, Tensor]:
    """A graph with a state for each label, and an arc between any two."""
    states = min(inputs.labels + 1, MAX_STATES)
    sources, destinations = np.divmod(np.arange(states**2), states)
    graph = wfst.Graph.from_arcs(
        sources, destinations, destinations % inputs.vocabulary + 1, destinations * (destinations < 3),
        (sources - destinations) % 7, np.zeros(states), words={1: "a", 2: "b"}, blank=0,
    )  # fmt: skip
    scores = inputs.scores(inputs.frames, inputs.vocabulary).detach()
    return wfst.Decoder(graph.to(inputs.device), lattice_beam=lattice_beam), scores


def _decoder(inputs: Inputs) -> Call:
    (decoder, scores), lengths = _decoding(inputs), inputs.lengths(inputs.frames)
    return lambda: [torch.tensor([best.cost for best in decoder.decode(scores, lengths)])]


def _stream(inputs: Inputs) -> Call:
    decoder, scores = _decoding(inputs)

    def call() -> Sequence[Tensor]:
        streams = [decoder.open() for _ in scores]
        stable = [partial.stable for half in scores.chunk(2, 1) for partial in decoder.advance(streams, half)]
        return torch.tensor(stable), torch.tensor([best.cost for best in decoder.finish(streams)])

    return call


def _lattice(inputs: Inputs) -> Call:
    decoder, scores = _decoding(inputs, 0.5)

    def call() -> Sequence[Tensor]:
        lattices = [best.lattice for best in decoder.decode(scores) if best.lattice is not None]
        return [torch.tensor([*each.confidences(), *(other.cost for other in each.nbest(2))]) for each in lattices[:1]]

    return call


SAMPLE_CALLS: dict[str, Callable[[Inputs], Call]] = {
    "ctc_loss": _ctc_loss,
    "ctc_occupancy": _ctc_occupancy,
    "rnnt_loss": _rnnt_loss,
    "multiblank_rnnt_loss": _multiblank_rnnt_loss,
    "tdt_loss": _tdt_loss,
    "joint_rnnt_loss": _joint_rnnt_loss,
    "simple_rnnt_loss": _simple_rnnt_loss,
    "pruned_rnnt_loss": _pruned_rnnt_loss,
    "mmi_loss": _mmi_loss,
    "otc_loss": _otc_loss,
    "fsa.total_score": _total_score,
    "fsa.best_path": _best_path,
    "forced_align": _forced_align,
    "align_lines": _align_lines,
    "rnnt_align": _rnnt_align,
    "logsumexp": _logsumexp,
    "topk": _topk,
    "beam_step": _beam_step,
    "beam_search": _beam_search,
    "search.CTCDecoder": _ctc_decoder,
    "search.TransducerDecoder": _transducer_decoder,
    "search.NgramLM": _ngram_lm,
    "wfst.Decoder": _decoder,
    "wfst.Stream": _stream,
    "wfst.Lattice": _lattice,
}
"""Each makes its input, and returns the call."""
