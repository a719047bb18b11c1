"""The CTC loss and its occupancies."""

import torch
from torch import Tensor

from pathsum._core import checks, dispatch
from pathsum._core.checks import IntsLike, Ready, Transcripts
from pathsum.kernels.ctc.layout import Ctc
from pathsum.losses import ctc_autograd


def _pad(ready: Ready, width: int, max_frames: int) -> Ready:
    """Concatenated targets as B×width. A target of more than T labels has no path, however it is cut.

    Unless the lengths add up, nobody knows where any target begins, and so every utterance is bad.
    """
    (targets, frames, labels, _), total = ready, ready.targets.shape[0]
    counts = labels.clamp(0, total)
    ends = counts.cumsum(0)
    places = (ends - counts)[:, None] + torch.arange(width, device=labels.device)
    padded = torch.cat([targets, targets.new_full((1,), -1)])[places.clamp(max=total)]
    if ready.unchecked is None:
        labels = torch.where((counts == labels).all() & (ends[-1:] == total), labels, -1)
    return Ready(padded, frames, labels.clamp(max=max_frames + 1))


def _pose(
    log_probs: Tensor, targets: IntsLike, input_lengths: IntsLike, target_lengths: IntsLike,
    blank: int, from_logits: bool, batch_first: bool, validate: bool, ending: tuple[str, bool, bool],
) -> tuple[Tensor, Ready, Ctc]:  # fmt: skip
    """A call in the kernels' terms. `ending` is the problem's last three fields."""
    checks.check_scores("log_probs", log_probs, (2, 3), "B×T×V or T×V" if batch_first else "T×B×V or T×V")
    scores = dispatch.to_backend(log_probs)
    if is_single := scores.dim() == 2:
        scores, batch_first = scores[None], True
    first, second, vocabulary = scores.shape
    batch, max_frames = (first, second) if batch_first else (second, first)
    blank = checks.blank_index(blank, vocabulary)
    given = Transcripts(
        checks.as_tensor("targets", targets),
        checks.as_lengths("input_lengths", input_lengths, batch),
        checks.as_lengths("target_lengths", target_lengths, batch),
    )
    if is_single and given.targets.dim() == 1:
        given = given._replace(targets=given.targets[None])
    shape = given.targets.shape
    if len(shape) != 1 and (len(shape) != 2 or shape[0] != batch):
        raise ValueError(f"targets must be {batch}×S, or concatenated into one axis, but has shape {tuple(shape)}")
    validate = checks.may_sync(scores, validate)
    ready = given.on(scores.device, validate)
    if len(shape) == 1:
        longest = shape[0]
        if validate:
            # The longest target sizes the scratch, so here the one sync comes first.
            longest = given.check(max_frames, vocabulary, [blank])
        elif given.labels.is_cpu and batch > 0 and not dispatch.is_traced(scores):
            longest = min(max(int(given.labels.nan_to_num(0, 0, 0).max()), 0), longest)
        ready = _pad(ready, min(longest, max_frames + 1), max_frames)
        shape = ready.targets.shape
    sizes = batch, max_frames, vocabulary, shape[1] + 1
    return scores, ready, Ctc._make((*sizes, blank, bool(from_logits), bool(batch_first), *ending))


def ctc_loss(
    log_probs: Tensor,
    targets: IntsLike,
    input_lengths: IntsLike,
    target_lengths: IntsLike,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    *,
    from_logits: bool = False,
    batch_first: bool = False,
    validate: bool = True,
) -> Tensor:
    """The CTC loss, −log Σ over paths Π over frames p(token). It stands in for torch's `ctc_loss`.

    Args:
        log_probs: T×B×V scores, or T×V for one utterance. They need not be normalised.
        targets: B×S labels with any padding, or all the targets concatenated.
        input_lengths: each utterance's frames.
        target_lengths: each utterance's labels.
        blank: the blank's index; a negative one counts from the end.
        reduction: "none", "sum", or "mean", which first divides each loss by its labels (at least 1).
        zero_infinity: give 0 rather than +inf where there is no path. The gradient is zero either way.
        from_logits: apply a log-softmax over V, without storing it.
        batch_first: the scores are B×T×V.
        validate: raise on a bad label or length, for one host sync. Otherwise that loss is NaN.

    Returns:
        A scalar, or B losses for "none"; float32, or float64 for float64 scores.

    >>> logits = torch.zeros(2, 1, 3, requires_grad=True)
    >>> loss = ctc_loss(logits, [[1]], [2], [1], from_logits=True)
    >>> round(loss.item(), 4)  # three of the nine paths spell the target
    1.0986
    """
    checks.check_reduction(reduction)
    checks.check_float("log_probs", log_probs)
    reduction = "sum" if reduction == "none" and log_probs.dim() == 2 else reduction
    ending = reduction, bool(zero_infinity), log_probs.requires_grad and torch.is_grad_enabled()
    call = _pose(log_probs, targets, input_lengths, target_lengths, blank, from_logits, batch_first, validate, ending)
    return dispatch.to_input_device(ctc_autograd.loss(*call), log_probs)


def ctc_occupancy(
    log_probs: Tensor,
    targets: IntsLike,
    input_lengths: IntsLike,
    target_lengths: IntsLike,
    blank: int = 0,
    *,
    from_logits: bool = False,
    batch_first: bool = False,
    validate: bool = True,
) -> Tensor:
    """Each frame's posterior over tokens, given the target. The arguments are those of `ctc_loss`.

    Returns:
        A tensor with the scores' shape and type, and no gradient. A frame sums to 1; padding, and
        an utterance with no path, are 0.

    >>> ctc_occupancy(torch.zeros(2, 3), [1], 2, 1)
    tensor([[0.3333, 0.6667, 0.0000],
            [0.3333, 0.6667, 0.0000]])
    """
    ending = "sum", False, True
    call = _pose(log_probs, targets, input_lengths, target_lengths, blank, from_logits, batch_first, validate, ending)
    occupancy = ctc_autograd.occupancy(*call)
    return dispatch.to_input_device(occupancy[0] if log_probs.dim() == 2 else occupancy, log_probs)
