"""Beam search in a graph."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pathsum import kernels
from pathsum._core import checks, dispatch
from pathsum.kernels.wfst.layout import STREAM
from pathsum.wfst import search, stream
from pathsum.wfst.boosts import Bonuses, Boost, check_cycles
from pathsum.wfst.fst import Array
from pathsum.wfst.graph import Graph, as_acoustic_scale
from pathsum.wfst.hypothesis import Hypothesis, check_width, hypotheses
from pathsum.wfst.partials import Partials

_LARGEST = 1e30
_MAX_LOG_TOTAL = 0.02
"""Rounding, even to bfloat16, leaves a frame of log-probabilities below this."""
_LATTICE_MARGIN = 0.01
"""The search prunes links in float32, so it keeps this much more. The host then cuts exactly."""


def _bounded(name: str, value: float, low: float, high: float = _LARGEST) -> float:
    if not low <= (amount := checks.as_float(name, value, -math.inf)) <= high:
        raise ValueError(f"{name} is {value}, but must be from {low:g} to {high:g}")
    return amount


def _beam(name: str, value: float) -> float:
    return value if value == math.inf else min(checks.as_float(name, value), _LARGEST)


class Decoder:
    """Finds the cheapest path through a graph for each utterance, by token passing.

    A path costs its weights, plus `word_penalty` for each word, minus `acoustic_scale` times its scores.

    Args:
        graph: the search runs on its device.
        beam: a token survives a frame if it is no further than this behind the best. It may be inf.
        max_active: at most so many tokens survive a frame, the best ones.
        min_active: at least so many do, if there are as many.
        acoustic_scale: the weight of the scores; by default the graph's own.
        lattice_beam: if given, each hypothesis has a lattice of the paths that are no further than this behind it.
        skip_blanks_above: a frame whose blank is more probable than this is read as a blank, and a run of such
            frames costs the work of one. It needs log-probabilities, and a graph that knows its blank.
            At 1, nothing is skipped.

    >>> arcs = [(0, 0, 1, 0, 0.0), (0, 1, 2, 1, 0.5), (1, 1, 2, 0, 0.0), (1, 0, 1, 0, 0.0)]
    >>> graph = Graph.from_arcs(*zip(*arcs), {0: 0.0, 1: 0.0}, words={1: "ha"}, blank=0)
    >>> (best,) = Decoder(graph).decode(torch.tensor([[[-9.0, 0], [-9, 0], [0, -9], [-9, 0]]]))
    >>> best.text, best.cost, best.spans
    ('ha ha', 1.0, ((0, 2), (3, 4)))
    """

    def __init__(
        self,
        graph: Graph,
        *,
        beam: float = 17.0,
        max_active: int = 10000,
        min_active: int = 20,
        acoustic_scale: float | None = None,
        word_penalty: float = 0.0,
        lattice_beam: float | None = None,
        skip_blanks_above: float = 1.0,
    ) -> None:
        if not isinstance(graph, Graph):
            raise TypeError(f"graph must be a Graph, such as Graph.read gives, not {type(graph).__name__}")
        record = np.zeros(1, STREAM)
        record["frame"], record["adaptive_beam"], record["blank"] = -1, math.inf, -1
        record["beam"] = _beam("beam", beam)
        record["max_active"] = min(checks.int_in_range("max_active", max_active, 1), 2**30)
        record["min_active"] = min(checks.int_in_range("min_active", min_active, 0), record["max_active"].item())
        acoustic_scale = graph.acoustic_scale if acoustic_scale is None else acoustic_scale
        record["acoustic_scale"] = as_acoustic_scale(acoustic_scale)
        record["word_penalty"] = word_penalty = _bounded("word_penalty", word_penalty, -_LARGEST)
        if _bounded("skip_blanks_above", skip_blanks_above, 0.5, 1) < 1:
            if graph.word_table.alphabet.blank is None:
                raise ValueError("skip_blanks_above needs a graph that knows its blank: give blank= when making it")
            record["blank"], record["blank_threshold"] = graph.word_table.alphabet.blank, math.log(skip_blanks_above)
        check_cycles(graph, f"word_penalty={word_penalty}", word_penalty)
        lattice_beam = None if lattice_beam is None else _beam("lattice_beam", lattice_beam)
        record["lattice_beam"] = -1 if lattice_beam is None else min(lattice_beam + _LATTICE_MARGIN, _LARGEST)
        self._context = search.Context(graph, record, lattice_beam)

    @property
    def graph(self) -> Graph:
        return self._context.graph

    def decode(
        self,
        log_probs: Tensor,
        lengths: checks.IntsLike | None = None,
        *,
        boost: Bonuses | Sequence[Bonuses | None] | None = None,
    ) -> list[Hypothesis]:
        """A hypothesis for each utterance of B×T×V scores, which are on the graph's device.

        If no final state survives, it is the best unfinished path. If no token does, it is empty and costs inf.
        A score of NaN or +inf that the search reads makes it empty, with a cost of NaN.

        `boost` maps words, by name or id, to bonuses. A list has such a mapping, or None, for each utterance.
        """
        scores, frames = self._checked(log_probs, lengths)
        boosts = self._boosts(boost, len(frames))
        found: list[Hypothesis] = []
        batch_size = kernels.load("wfst", scores.device).MAX_BATCH
        while len(found) < len(frames):
            part = slice(len(found), len(found) + batch_size)
            try:
                found += self._decode_batch(scores[part], frames[part], boosts[part], len(found))
            except torch.OutOfMemoryError:
                if (batch_size := len(frames[part]) // 2) == 0:
                    raise
        return found

    def open(self, *, boost: Bonuses | None = None) -> stream.Stream:
        """Begin an utterance whose frames will come a few at a time."""
        boosts = self._boosts([boost], 1)
        return stream.Stream(search.SearchBatch.start(self._context, np.zeros(1, np.int64), boosts))

    def advance(
        self, streams: Sequence[stream.Stream], log_probs: Tensor, lengths: checks.IntsLike | None = None
    ) -> Partials:
        """Feed some open streams their next frames, a row of B×T×V scores each. Returns their words so far."""
        scores, frames = self._checked(log_probs, lengths)
        if len(streams := list(streams)) != len(frames):
            raise ValueError(f"log_probs has {len(frames)} utterances, but there are {len(streams)} streams")
        return stream.advance(self._context, streams, scores.float(), frames)

    def finish(self, streams: Sequence[stream.Stream]) -> list[Hypothesis]:
        """`Stream.finish` for many streams at once."""
        return stream.finish(self._context, list(streams))

    def _checked(self, log_probs: Tensor, lengths: checks.IntsLike | None) -> tuple[Tensor, Array]:
        checks.check_scores("log_probs", log_probs, (3,), "B×T×V")
        scores, (batch, frames, columns), graph = dispatch.to_backend(log_probs.detach()), log_probs.shape, self.graph
        if scores.device != graph.device:
            raise ValueError(
                f"log_probs is on {scores.device}, but the graph is on {graph.device}: "
                f"make the decoder with graph.to('{scores.device}'), or move the scores"
            )
        skipped_blank = int(self._context.template["blank"][0])
        if (column := max(graph.num_columns - 1, skipped_blank)) >= columns:
            raise ValueError(f"log_probs has {columns} columns, but a label of the graph reads column {column}")
        tokens, blank = graph.word_table.alphabet.tokens, graph.word_table.alphabet.blank
        if tokens and blank is not None and blank < len(tokens) == columns - 1 and "pad" in tokens[blank].lower():
            raise ValueError(
                f"log_probs has {columns} columns, but the graph has {len(tokens)} tokens, with {tokens[blank]} as "
                "its blank. If the last column is the blank, list it and build with --blank; if not, slice it off"
            )
        counts = (
            np.full(batch, frames) if lengths is None else checks.lengths_on_host("lengths", lengths, batch, frames)
        )
        if skipped_blank >= 0 and scores.numel():
            self._check_normalized(scores, counts)
        return scores, counts

    def _check_normalized(self, scores: Tensor, lengths: Array) -> None:
        """Skipping takes the blank's score for a log-probability. Logits show in the frame where that is highest."""
        blank, threshold = self._context.template[["blank", "blank_threshold"]][0].tolist()
        on_blank = scores[:, :, blank].float().cpu().numpy()
        is_skipped = (on_blank > threshold) & (on_blank < np.inf) & (np.arange(scores.shape[1]) < lengths[:, None])
        if is_skipped.any():
            index, frame = divmod(int(np.where(is_skipped, on_blank, -np.inf).argmax()), scores.shape[1])
            if _MAX_LOG_TOTAL < (total := np.logaddexp.reduce(scores[index, frame].float().cpu().numpy())) < np.inf:
                raise ValueError(
                    f"skip_blanks_above needs natural log-probabilities, but the log-sum-exp of log_probs[{index}, "
                    f"{frame}] is {total:.3g}, not 0: apply log_softmax"
                )

    def _boosts(self, given: Bonuses | Sequence[Bonuses | None] | None, count: int) -> list[Boost | None]:
        penalty = float(self._context.template["word_penalty"][0])
        if not isinstance(given, Sequence) or isinstance(given, str):
            return [Boost.of(self.graph, given, penalty)] * count
        if len(given) != count:
            raise ValueError(f"boost has {len(given)} entries, but the batch has {count} utterances")
        return [Boost.of(self.graph, each, penalty) for each in given]

    def _decode_batch(self, scores: Tensor, frames: Array, boosts: list[Boost | None], first: int) -> list[Hypothesis]:
        search_batch = search.SearchBatch.start(self._context, frames * self._context.hints.breadth, boosts)
        best, _ = search_batch.advance(scores[:, : frames.max()].float(), frames, finish=True)
        check_width(search_batch.streams, first)
        return hypotheses(search_batch, best)
