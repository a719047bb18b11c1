"""Omni-temporal classification: CTC for transcripts with missing and wrong text."""

import math

import torch
from torch import Tensor

from pathsum._core import checks, dispatch
from pathsum._core.checks import IntsLike
from pathsum._core.targets import as_indices
from pathsum.fsa.builders import wildcard_graphs
from pathsum.fsa.call import MAX_MEMORY, prepare
from pathsum.kernels.common.layout import working_dtype
from pathsum.losses.reduction import reduce_losses
from pathsum.ops.logsumexp import logsumexp


def _with_wildcard(scores: Tensor, lengths: Tensor, blank: int, from_logits: bool) -> Tensor:
    """Append a column for the mean probability of the tokens other than the blank."""
    _, frames, vocabulary = scores.shape
    live = torch.arange(frames, device=scores.device) < lengths[:, None]
    scores = torch.where(live[..., None], scores, 0).to(working_dtype(scores))
    if from_logits:
        norms = logsumexp(scores, keepdim=True)
        scores = scores - norms.masked_fill(norms == -math.inf, 0)
    others = scores.masked_fill(torch.arange(vocabulary, device=scores.device) == blank, -math.inf)
    return torch.cat([scores, logsumexp(others, keepdim=True) - math.log(max(vocabulary - 1, 1))], 2)


def otc_loss(
    log_probs: Tensor,
    targets: IntsLike,
    input_lengths: IntsLike,
    target_lengths: IntsLike,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    *,
    missing_weight: float = 0.0,
    wrong_weight: float = 0.0,
    from_logits: bool = False,
    validate: bool = True,
) -> Tensor:
    """The CTC loss for flawed transcripts: wildcards may come between the labels, and in place of any of them.

    A wildcard's probability is the mean over all tokens but the blank. Paths overlap, so the loss may be negative.

    Args:
        log_probs: B×T×V scores.
        targets: B×S labels with any padding.
        input_lengths, target_lengths, blank, reduction, zero_infinity, from_logits, validate: as for `ctc_loss`.
        missing_weight: the log-weight of a wildcard between labels, OTC's self-loop. −inf forbids it.
        wrong_weight: that of a wildcard in a label's place, OTC's bypass. With both at −inf this is `ctc_loss`.

    Returns:
        A scalar, or B losses for "none"; float32, or float64 for float64 scores.

    >>> heard = torch.eye(3)[None, [1, 0, 2]].log()  # certainly 1 and then 2, which the target lacks
    >>> otc_loss(heard, [[1]], [3], [1], missing_weight=-1.0, wrong_weight=-math.inf)
    tensor(1.6931)
    """
    checks.check_reduction(reduction)
    checks.check_scores("log_probs", log_probs, (3,), "B×T×V")
    scores, (batch, _, vocabulary) = dispatch.to_backend(log_probs), log_probs.shape
    blank, given = checks.blank_index(blank, vocabulary), checks.as_lengths("input_lengths", input_lengths, batch)
    graphs = wildcard_graphs(
        targets, target_lengths, blank, wildcard=vocabulary, missing_weight=missing_weight, wrong_weight=wrong_weight
    )
    scores = _with_wildcard(scores, as_indices("input_lengths", given, scores.device), blank, from_logits)
    call = prepare(scores, given, graphs, validate, MAX_MEMORY, "input_lengths", vocabulary)
    assert call.graphs.target_lengths is not None
    totals = call.totals()
    loss = reduce_losses(-totals, totals == -math.inf, call.graphs.target_lengths, reduction, zero_infinity, log_probs)
    call.raise_if_invalid()
    return loss
