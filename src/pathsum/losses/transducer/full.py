"""The transducer losses: RNN-T, multi-blank and TDT."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pathsum import transducers
from pathsum._core import checks, dispatch
from pathsum._core.checks import IntsLike, as_float
from pathsum.kernels.transducer.layout import Transducer
from pathsum.losses import transducer_autograd
from pathsum.losses.transducer_autograd import Options
from pathsum.transducers import as_durations


def with_options(variant: Transducer, clamp: float, fastemit_lambda: float, delay_penalty: float) -> Transducer:
    return Transducer(
        *variant[:4],
        as_float("sigma", variant.sigma, -math.inf),
        as_float("delay_penalty", delay_penalty),
        as_float("fastemit_lambda", fastemit_lambda),
        float(clamp) if clamp != math.inf and as_float("clamp", clamp, -math.inf) > 0 else math.inf,
    )


def tdt_durations(durations: Sequence[int]) -> tuple[int, ...]:
    if not any(found := as_durations("durations", durations, 0)):
        raise ValueError(f"durations is {list(found)}, but one must be above 0, or no path could end")
    return found


def _loss(
    logits: Tensor, transcripts: tuple[IntsLike, IntsLike, IntsLike], variant: Transducer, reduction: str,
    clamp: float, fastemit_lambda: float, delay_penalty: float, zero_infinity: bool, inplace: bool, validate: bool,
) -> Tensor:  # fmt: skip
    checks.check_reduction(reduction)
    model = with_options(variant, clamp, fastemit_lambda, delay_penalty)
    scores, ready, model = transducers.pose(logits, *transcripts, model, validate)
    options = Options(reduction, bool(zero_infinity), torch.is_grad_enabled() and logits.requires_grad)
    return dispatch.to_input_device(transducer_autograd.loss(scores, ready, model, options, inplace), logits)


def rnnt_loss(
    logits: Tensor,
    targets: IntsLike,
    logit_lengths: IntsLike,
    target_lengths: IntsLike,
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
    *,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    zero_infinity: bool = False,
    inplace: bool = False,
    validate: bool = True,
) -> Tensor:
    """The RNN-T loss, −log Σ over paths Π over arcs p(token). It stands in for torchaudio's `rnnt_loss`.

    Args:
        logits: B×T×(U+1)×V, the joiner's output. Padding is never read.
        targets: B×S labels with any padding.
        logit_lengths: each utterance's frames.
        target_lengths: each utterance's labels.
        blank: the blank's index; a negative one counts from the end.
        clamp: if above 0, clip each utterance's gradient to ±clamp, before the incoming gradient.
        reduction: "none", "sum", or "mean" over the batch.
        fused_log_softmax: apply a log-softmax over V. Otherwise the logits are the arcs' weights.
        fastemit_lambda: FastEmit: label arcs count 1 + λ times in the gradient; the value is (1 + λ) × the loss.
        delay_penalty: a label emitted at frame t gains δ·((T − 1)/2 − t).
        zero_infinity: give 0 rather than +inf where there is no path. The gradient is zero either way.
        inplace: the backward pass writes the gradient over the logits, or raises if that is unsafe.
        validate: raise on a bad label or length, for one host sync. Otherwise that loss is NaN.

    Returns:
        A scalar, or B losses for "none"; float32, or float64 for float64 logits.

    >>> rnnt_loss(torch.zeros(1, 4, 3, 5), [[1, 2]], [4], [2])  # 6 ln 5 − ln 10
    tensor(7.3540)
    """
    return _loss(
        logits, (targets, logit_lengths, target_lengths), Transducer(blank, softmax=bool(fused_log_softmax)),
        reduction, clamp, fastemit_lambda, delay_penalty, zero_infinity, inplace, validate,
    )  # fmt: skip


def multiblank_rnnt_loss(
    logits: Tensor,
    targets: IntsLike,
    logit_lengths: IntsLike,
    target_lengths: IntsLike,
    big_blank_durations: Sequence[int],
    blank: int = -1,
    sigma: float = 0.0,
    reduction: str = "mean",
    *,
    clamp: float = -1,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    zero_infinity: bool = False,
    inplace: bool = False,
    validate: bool = True,
) -> Tensor:
    """RNN-T with big blanks, each of which passes several frames. Other arguments are `rnnt_loss`'s.

    Args:
        big_blank_durations: distinct numbers of frames, 2 or more. Big blank i is column `blank − 1 − i`,
            as in NeMo: (2, 4) and the last blank give `[labels…, 4, 2, blank]`.
        sigma: taken off every arc's log-probability, which favours paths of few arcs.

    >>> multiblank_rnnt_loss(torch.zeros(1, 2, 1, 2), [[]], [2], [0], [2]).exp()  # 1 / (1/4 + 1/2)
    tensor(1.3333)
    """
    variant = Transducer(blank, as_durations("big_blank_durations", big_blank_durations, 2), sigma=sigma)
    return _loss(
        logits, (targets, logit_lengths, target_lengths), variant,
        reduction, clamp, fastemit_lambda, delay_penalty, zero_infinity, inplace, validate,
    )  # fmt: skip


def tdt_loss(
    logits: Tensor,
    targets: IntsLike,
    logit_lengths: IntsLike,
    target_lengths: IntsLike,
    durations: Sequence[int],
    blank: int = -1,
    sigma: float = 0.0,
    reduction: str = "mean",
    *,
    clamp: float = -1,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    zero_infinity: bool = False,
    inplace: bool = False,
    validate: bool = True,
) -> Tensor:
    """The token-and-duration transducer: every arc also chooses its frames. Other arguments are `rnnt_loss`'s.

    Args:
        logits: B×T×(U+1)×(V+D): V tokens, then one column for each duration, with a softmax over each group.
        durations: distinct numbers of frames, in any order, one at least above 0. A blank never takes 0.
        blank: counts among the tokens alone, so −1 is column V − 1.
        sigma: taken off every arc's log-probability, which favours paths of few arcs.
        clamp: applies to the tokens' columns only.

    >>> tdt_loss(torch.zeros(1, 1, 2, 4), [[0]], [1], [1], [0, 1]).exp()  # two arcs of 1/4 each
    tensor(16.)
    """
    variant = Transducer(blank, (), tdt_durations(durations), sigma=sigma)
    return _loss(
        logits, (targets, logit_lengths, target_lengths), variant,
        reduction, clamp, fastemit_lambda, delay_penalty, zero_infinity, inplace, validate,
    )  # fmt: skip
