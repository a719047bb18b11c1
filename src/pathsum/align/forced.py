"""Forced alignment: the best CTC path that spells a target."""

import torch
from torch import Tensor

from pathsum import kernels
from pathsum._core import checks, dispatch
from pathsum._core.checks import IntsLike
from pathsum._core.dispatch import operator
from pathsum._core.targets import TargetLimits, as_indices, as_padded_targets, check_targets
from pathsum.kernels.align.layout import BestPaths


@operator("best_paths")
def best_paths_operator(
    scores: Tensor, targets: Tensor, input_lengths: Tensor | None, target_lengths: Tensor | None, blank: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    packed = [None if part is None else part.contiguous() for part in (targets, input_lengths, target_lengths)]
    states, tokens, picked, failed = kernels.load("align", scores.device).best_paths(scores, *packed, blank)
    return states, tokens, picked, failed


@best_paths_operator.register_fake
def _(scores: Tensor, targets: Tensor, *_: object) -> tuple[Tensor, ...]:
    return tuple(BestPaths.allocate(scores, targets))


def forced_align(
    log_probs: Tensor,
    targets: IntsLike,
    input_lengths: IntsLike | None = None,
    target_lengths: IntsLike | None = None,
    blank: int = 0,
    *,
    validate: bool = True,
) -> tuple[Tensor, Tensor]:
    """The CTC path of highest total score that spells each target. It stands in for torchaudio's.

    Among equally good paths it returns the one that is least far through the target, comparing
    from the last frame backwards.

    Args:
        log_probs: B×T×V scores. They need not be normalised, and may hold −inf.
        targets: B×S labels with any padding.
        input_lengths: each utterance's frames; T by default.
        target_lengths: each utterance's labels; S by default.
        blank: the blank's index; a negative one counts from the end.
        validate: raise on a bad label or length, or a target that cannot fit, for one host sync.
            Otherwise that utterance gets labels of −1 and scores of NaN.

    Returns:
        `(labels, scores)`, each B×T: every frame's token, and its entry of `log_probs`. Padding has
        label −1 and score 0. Labels are int32 for int32 targets, else int64.

    >>> probs = torch.tensor([[[0.1, 0.8, 0.1], [0.6, 0.3, 0.1], [0.1, 0.1, 0.8]]])
    >>> labels, scores = forced_align(probs.log(), [[1, 2]])
    >>> labels, scores.exp()
    (tensor([[1, 0, 2]]), tensor([[0.8000, 0.6000, 0.8000]]))
    """
    checks.check_scores("log_probs", log_probs, (3,), "B×T×V")
    scores = dispatch.to_backend(log_probs.detach() if log_probs.requires_grad else log_probs)
    (batch, max_frames, vocabulary), device = scores.shape, scores.device
    blank = checks.blank_index(blank, vocabulary)
    targets = as_padded_targets(targets, batch)
    frames = None if input_lengths is None else checks.as_lengths("input_lengths", input_lengths, batch)
    labels = None if target_lengths is None else checks.as_lengths("target_lengths", target_lengths, batch)
    packed = (
        as_indices("targets", targets, device),
        None if frames is None else as_indices("input_lengths", frames, device),
        None if labels is None else as_indices("target_lengths", labels, device),
    )
    if dispatch.is_traced(scores):
        paths = BestPaths(*best_paths_operator(scores, *packed, blank))
    else:
        paths = kernels.load("align", device).best_paths(scores, *packed, blank)
        if dispatch.may_sync(scores, validate) and any(paths.failed.tolist()):
            frames = torch.full((batch,), max_frames) if frames is None else frames
            labels = torch.full((batch,), targets.shape[1]) if labels is None else labels
            check_targets(targets, frames, labels, TargetLimits(batch, max_frames, vocabulary, blank), must_fit=True)
    return dispatch.to_input_device(paths.labels, log_probs), dispatch.to_input_device(paths.scores, log_probs)
