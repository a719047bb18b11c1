"""The CTC loss and its occupancies."""

import torch
from torch import Tensor

from pathsum import kernels
from pathsum._core import checks, dispatch
from pathsum._core.checks import IntsLike
from pathsum._core.targets import TargetBatch, TargetLimits, pack_targets
from pathsum.kernels.common.layout import gradient_like
from pathsum.kernels.ctc.layout import CtcConfig
from pathsum.losses.autograd import LossOperator, Tensors


class _CtcLoss(LossOperator[CtcConfig]):
    """Its one input is the scores, and its state is one tensor."""

    def new_state(self, inputs: Tensors, config: CtcConfig) -> Tensors:
        return (config.new_state(inputs[0]),)

    def forward(
        self, inputs: Tensors, constants: Tensors, batch: TargetBatch, state: Tensors, config: CtcConfig
    ) -> Tensor:
        (scores,), (records,) = inputs, state
        backend = kernels.load("ctc", scores.device)
        with batch.validating(backend.prepare, records, config) as workspace:
            loss: Tensor = backend.forward(scores, records, workspace, config)
        return loss

    def backward(
        self, inputs: Tensors, constants: Tensors, state: Tensors, grad_output: Tensor, config: CtcConfig
    ) -> list[Tensor]:
        return [kernels.load("ctc", inputs[0].device).gradient(inputs[0], grad_output, state[0], config)]

    def empty_gradients(self, inputs: Tensors, config: CtcConfig) -> list[Tensor]:
        return [gradient_like(inputs[0])]


ctc_operator = _CtcLoss("ctc", CtcConfig)


def _prepare_inputs(
    log_probs: Tensor, targets: IntsLike, input_lengths: IntsLike, target_lengths: IntsLike, blank: int, *,
    from_logits: bool, batch_first: bool, validate: bool, reduction: str, zero_infinity: bool, needs_grad: bool,
) -> tuple[Tensor, TargetBatch, CtcConfig]:  # fmt: skip
    checks.check_scores("log_probs", log_probs, (2, 3), "B×T×V or T×V" if batch_first else "T×B×V or T×V")
    scores, targets = dispatch.to_backend(log_probs), checks.as_tensor("targets", targets)
    if scores.dim() == 2:
        scores, targets, batch_first = scores[None], targets[None] if targets.dim() == 1 else targets, True
        reduction = "sum" if reduction == "none" else reduction
    first, second, vocabulary = scores.shape
    size, frames = (first, second) if batch_first else (second, first)
    if len(shape := targets.shape) != 1 and (len(shape) != 2 or shape[0] != size):
        raise ValueError(f"targets must be {size}×S, or concatenated into one axis, but has shape {tuple(shape)}")
    blank = checks.blank_index(blank, vocabulary)
    limits, target_lengths = (
        TargetLimits(size, frames, vocabulary, blank),
        checks.as_tensor("target_lengths", target_lengths),
    )
    batch = pack_targets(targets, input_lengths, target_lengths, limits, scores, validate)
    longest = shape[-1]
    if len(shape) == 1 and target_lengths.is_cpu and scores.is_cuda and not dispatch.is_traced(scores):
        longest = max([0, *target_lengths.long().flatten().tolist()])  # A tighter bound, which costs no wait.
    max_labels = min(longest, frames + 1)
    config = CtcConfig(
        size, frames, vocabulary, max_labels, size + min(size * max_labels, targets.numel()), blank,
        bool(from_logits), bool(batch_first), reduction, bool(zero_infinity), needs_grad,
    )  # fmt: skip
    return scores, batch, config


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
        validate: raise on a bad label or length, which waits for the GPU if it holds them. Otherwise that loss is NaN.

    Returns:
        A scalar, or B losses for "none"; float32, or float64 for float64 scores.

    >>> logits = torch.zeros(2, 1, 3, requires_grad=True)
    >>> loss = ctc_loss(logits, [[1]], [2], [1], from_logits=True)
    >>> round(loss.item(), 4)  # three of the nine paths spell the target
    1.0986
    """
    checks.check_reduction(reduction)
    checks.check_float("log_probs", log_probs)
    scores, batch, config = _prepare_inputs(
        log_probs, targets, input_lengths, target_lengths, blank,
        from_logits=from_logits, batch_first=batch_first, validate=validate, reduction=reduction,
        zero_infinity=zero_infinity, needs_grad=log_probs.requires_grad and torch.is_grad_enabled(),
    )  # fmt: skip
    return dispatch.to_input_device(ctc_operator((scores,), (), batch, config)[0], log_probs)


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
    scores, batch, config = _prepare_inputs(
        log_probs, targets, input_lengths, target_lengths, blank, from_logits=from_logits, batch_first=batch_first,
        validate=validate, reduction="sum", zero_infinity=False, needs_grad=True,
    )  # fmt: skip
    inputs = (scores.detach(),)
    total, state = ctc_operator(inputs, (), batch, config)
    # The occupancy is the size of the summed loss's gradient, without its softmax.
    backward = ctc_operator.gradients if dispatch.is_traced(scores) else ctc_operator.backward
    occupancy = backward(inputs, (), state, torch.ones_like(total), config._replace(from_logits=False))[0].abs_()
    return dispatch.to_input_device(occupancy[0] if log_probs.dim() == 2 else occupancy, log_probs)
