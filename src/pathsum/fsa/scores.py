"""The sum over a graph's paths, their posteriors, and the best of them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pathsum._core import dispatch
from pathsum._core.checks import IntsLike
from pathsum.fsa import op
from pathsum.fsa.call import MAX_MEMORY, GraphsLike, prepare
from pathsum.kernels.common.layout import working_dtype
from pathsum.kernels.fsa.layout import ARC, LABEL, NEIGHBOUR


class Span(NamedTuple):
    """A label, its frames from `start` up to but not including `end`, and the arc of its first frame."""

    label: int
    start: int
    end: int
    arc: int


class BestPath(NamedTuple):
    """Each utterance's score, and for each of its frames the arc taken, that arc's label and the state that it enters.

    The last three are B×T int64, with −1 in the padding and where there is no path.
    """

    scores: Tensor
    arcs: Tensor
    labels: Tensor
    states: Tensor

    def spans(self, blank: int | None = None) -> list[list[Span]]:
        """Each utterance's labels with their times, without `blank`. A label lasts while loops repeat it."""
        found = []
        for arcs, labels, states in torch.stack(self[1:], 1).cpu().numpy():
            starts = np.flatnonzero((np.diff(labels, prepend=-2) != 0) | (np.diff(states, prepend=-2) != 0))
            fields = labels[starts], starts, np.append(starts, len(labels))[1:], arcs[starts]
            found.append([Span(*span) for span in np.transpose(fields).tolist() if span[0] not in (-1, blank)])
        return found


def total_score(
    log_probs: Tensor, lengths: IntsLike, graphs: GraphsLike, *, validate: bool = True, max_memory: int = MAX_MEMORY
) -> Tensor:
    """log Σ over paths exp(arc weights + the scores that the arcs read + final weight), for each utterance.

    It is differentiable in the scores, and in the graphs' `weights` and `finals`.

    Args:
        log_probs: B×T×V scores. They need not be normalised.
        lengths: each utterance's frames. A path has that many arcs.
        graphs: one `Fsa` for all utterances, or one for each: a list, or a builder's result.
        validate: raise on a bad length or target, which waits for the GPU if it holds them. Otherwise it gives NaN.
        max_memory: the most bytes to keep for the gradient. Past that, one frame in √T is kept and the rest recomputed.

    Returns:
        B scores in float32, or float64 for float64 scores. With no path, a score is −inf and its gradient zero.

    >>> from pathsum.fsa import Fsa
    >>> either = Fsa.from_arcs([0, 0], [0, 0], [0, 1], [0.0, 0.0], {0: 0.0})
    >>> total_score(torch.zeros(2, 3, 2), [3, 1], either).exp()
    tensor([8., 2.])
    """
    call = prepare(log_probs, lengths, graphs, validate, max_memory)
    totals = call.totals().to(working_dtype(log_probs))
    call.raise_if_invalid()
    return dispatch.to_input_device(totals, log_probs)


def occupancy(
    log_probs: Tensor, lengths: IntsLike, graphs: GraphsLike, *, validate: bool = True, max_memory: int = MAX_MEMORY
) -> Tensor:
    """Each frame's posterior over labels: the gradient of `total_score`, whose arguments it takes.

    Returns:
        A tensor with the scores' shape and type, and no gradient. A frame sums to 1; padding, and an utterance with no
        path, are 0.

    >>> from pathsum.fsa import ctc_graphs
    >>> occupancy(torch.zeros(1, 2, 3), [2], ctc_graphs([[1]]))
    tensor([[[0.3333, 0.6667, 0.0000],
             [0.3333, 0.6667, 0.0000]]])
    """
    with torch.no_grad():
        call = prepare(log_probs, lengths, graphs, validate, max_memory)
        totals, kept = op.total(*call.arguments(), call.sets_alarm, True)
        posteriors, _ = op.gradient(*call.arguments(), totals, kept, torch.ones_like(totals), False)
    call.raise_if_invalid()
    return dispatch.to_input_device(posteriors, log_probs)


def best_path(
    log_probs: Tensor, lengths: IntsLike, graphs: GraphsLike, *, validate: bool = True, max_memory: int = MAX_MEMORY
) -> BestPath:
    """Each utterance's path of the highest score, without pruning. The arguments are those of `total_score`.

    Of equal paths it takes the one with the lower arc at the first frame where they differ. Nothing has a gradient.

    >>> from pathsum.fsa import ctc_graphs
    >>> path = best_path(torch.eye(3)[None, [1, 1, 0, 2]], [4], ctc_graphs([[1, 2]]))
    >>> path.scores, path.labels
    (tensor([4.]), tensor([[1, 1, 0, 2]]))
    >>> [(span.label, span.start, span.end) for span in path.spans(blank=0)[0]]
    [(1, 0, 2), (2, 3, 4)]
    """
    with torch.no_grad():
        call = prepare(log_probs, lengths, graphs, validate, max_memory)
        totals, path = op.viterbi(*call.arguments(), call.sets_alarm)
    call.raise_if_invalid()
    fields = totals.to(working_dtype(log_probs)), path[ARC], path[LABEL], path[NEIGHBOUR]
    return BestPath(*[dispatch.to_input_device(field, log_probs) for field in fields])
