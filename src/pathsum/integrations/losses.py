"""Stand-ins for transformers' losses, with the arguments that a model gives to its `loss_function`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pathsum.losses.ctc import ctc_loss
from pathsum.losses.transducer.full import rnnt_loss, tdt_loss


def for_ctc(
    logits: Tensor,
    labels: Tensor,
    logit_lengths: Tensor,
    blank_token_id: int,
    reduction: str = "mean",
    zero_infinity: bool = False,
    ignore_index: int = -100,
    **_: Any,
) -> Tensor:
    """Padding may stand anywhere in a row. Sorting it to the end, unlike `masked_select`, does not wait for the GPU."""
    is_label, order = ((labels != ignore_index) & (labels != blank_token_id)).sort(stable=True, descending=True)
    targets = labels.gather(-1, order), logit_lengths, is_label.sum(-1)
    return ctc_loss(logits, *targets, blank_token_id, reduction, zero_infinity, from_logits=True, batch_first=True)


def reduce(losses: Tensor, target_lengths: Tensor, reduction: str) -> Tensor:
    """By NeMo's names, which transformers follows."""
    match reduction:
        case "mean_volume":
            return losses.sum() / target_lengths.to(losses.device).sum()
        case "mean":
            return (losses / target_lengths.to(losses.device)).mean()
        case "mean_batch":
            return losses.mean()
        case "sum":
            return losses.sum()
        case "none":
            return losses
    raise ValueError(f"reduction must be 'mean_volume', 'mean_batch', 'mean', 'sum' or 'none', not {reduction!r}")


def for_rnnt(
    logits: Tensor,
    labels: Tensor,
    logit_lengths: Tensor,
    label_lengths: Tensor,
    blank_token_id: int,
    reduction: str = "mean_volume",
    **_: Any,
) -> Tensor:
    losses = rnnt_loss(logits, labels, logit_lengths, label_lengths, blank_token_id, reduction="none")
    return reduce(losses, label_lengths, reduction)


def for_tdt(
    token_logits: Tensor,
    duration_logits: Tensor,
    labels: Tensor,
    logit_lengths: Tensor,
    label_lengths: Tensor,
    blank_token_id: int,
    durations: Sequence[int],
    sigma: float = 0.0,
    reduction: str = "mean",
    **_: Any,
) -> Tensor:
    logits, targets = (token_logits, duration_logits), (labels, logit_lengths, label_lengths)
    losses = tdt_loss(logits, *targets, durations=durations, blank=blank_token_id, sigma=sigma, reduction="none")
    return reduce(losses, label_lengths, reduction)
