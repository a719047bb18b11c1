"""The best path through an RNN-T lattice."""

import torch
from torch import Tensor

from pathsum import kernels
from pathsum._core import checks, dispatch
from pathsum._core.checks import IntsLike
from pathsum._core.dispatch import operator
from pathsum._core.targets import TargetBatch, TargetLimits, as_padded_targets, pack_targets
from pathsum.kernels.transducer.layout import TransducerConfig, TransducerState


def _emission_frames(logits: Tensor, batch: TargetBatch, blank: int) -> Tensor:
    backend, config = (
        kernels.load("transducer", logits.device),
        TransducerConfig(logits.shape[2], logits.shape[3], blank),
    )
    state = TransducerState.allocate(logits, config, torch.float64)
    with batch.validating(backend.prepare, state, config):
        backend.arc_logprobs(logits, batch.targets, state, config)
        frames: Tensor = backend.best_path(state, config, batch.targets.shape[1])
    return frames


@operator("rnnt_align")
def align_operator(
    logits: Tensor, targets: Tensor, logit_lengths: Tensor, target_lengths: Tensor, blank: int
) -> Tensor:
    batch = TargetBatch(targets.contiguous(), logit_lengths.contiguous(), target_lengths.contiguous())
    return _emission_frames(logits, batch, blank)


@align_operator.register_fake
def _(logits: Tensor, targets: Tensor, *_: object) -> Tensor:
    return targets.new_empty(targets.shape, dtype=torch.int64)


def rnnt_align(
    logits: Tensor,
    targets: IntsLike,
    logit_lengths: IntsLike,
    target_lengths: IntsLike,
    blank: int,
    *,
    validate: bool = True,
) -> Tensor:
    """The frame at which the best RNN-T path emits each label; the earliest on a tie.

    The arguments are those of `rnnt_loss`, but the blank has no default.

    Returns:
        int64, shaped like `targets`. Padding is −1, and so is an utterance with no path or with NaN logits.

    >>> logits = torch.zeros(1, 4, 3, 3)
    >>> logits[0, 1, 0, 0] = logits[0, 3, 1, 1] = 5
    >>> rnnt_align(logits, [[0, 1]], [4], [2], blank=2)
    tensor([[1, 3]])
    """
    checks.check_transducer_logits(logits)
    scores, (size, frames, nodes, vocabulary) = dispatch.to_backend(logits.detach()), logits.shape
    blank = checks.blank_index(blank, vocabulary)
    limits = TargetLimits(size, frames, vocabulary, blank, max_labels=nodes - 1, lengths_name="logit_lengths")
    batch = pack_targets(as_padded_targets(targets, size), logit_lengths, target_lengths, limits, scores, validate)
    if dispatch.is_traced(scores):
        return dispatch.to_input_device(align_operator(scores, *batch.tensors(), blank), logits)
    return dispatch.to_input_device(_emission_frames(scores, batch, blank), logits)
