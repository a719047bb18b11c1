"""The best path through an RNN-T lattice."""

import torch
from torch import Tensor

from pathsum import kernels, transducers
from pathsum._core import dispatch
from pathsum._core.checks import IntsLike, Ready
from pathsum._core.dispatch import operator
from pathsum.kernels.transducer.layout import Transducer, TransducerState


def _emission_frames(logits: Tensor, transcripts: Ready, model: Transducer) -> Tensor:
    state = TransducerState.allocate(logits, len(model.steps), torch.float64)
    transducers.weigh(logits, transcripts, state, model, 1.0)
    frames: Tensor = kernels.load("transducer", logits.device).best_path(
        state, model.steps, transcripts.targets.shape[1]
    )
    return frames


@operator("rnnt_align")
def align_operator(logits: Tensor, targets: Tensor, frames: Tensor, labels: Tensor, blank: int) -> Tensor:
    return _emission_frames(logits, Ready.packed(targets, frames, labels), Transducer(blank))


@align_operator.register_fake
def _(logits: Tensor, targets: Tensor, frames: Tensor, labels: Tensor, blank: int) -> Tensor:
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
    scores, transcripts, model = transducers.pose(
        logits, targets, logit_lengths, target_lengths, Transducer(blank), validate
    )
    if dispatch.is_traced(scores):
        return dispatch.to_input_device(align_operator(scores.detach(), *transcripts[:3], model.blank), logits)
    return dispatch.to_input_device(_emission_frames(scores.detach(), transcripts, model), logits)
