"""The transducer losses: RNN-T, multi-blank and TDT."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pathsum._core import checks, dispatch
from pathsum._core.checks import IntsLike
from pathsum._core.durations import as_big_blanks, as_tdt_durations
from pathsum.losses.autograd import needs_grad
from pathsum.losses.transducer.config import make_batch, make_config
from pathsum.losses.transducer.logit_arcs import check_overwritable
from pathsum.losses.transducer.op import transducer_loss


def _loss(
    logits: Sequence[Tensor], targets: IntsLike, logit_lengths: IntsLike, target_lengths: IntsLike, blank: int,
    reduction: str, *, inplace: bool, validate: bool, **options: Any,
) -> Tensor:  # fmt: skip
    """`logits` holds one tensor, or TDT's two."""
    checks.check_transducer_logits(logits[0])
    inputs = [dispatch.to_backend(each) for each in logits]
    nodes, columns, is_trained = inputs[0].shape[2], sum([each.shape[3] for each in inputs]), needs_grad(inputs)
    if inplace := bool(inplace) and is_trained and not dispatch.is_traced(inputs[0]):
        for i, each in enumerate(inputs):
            check_overwritable(each, *inputs[:i])
    config = make_config(nodes, columns, blank, reduction, needs_grad=is_trained, inplace=inplace, **options)
    batch = make_batch(inputs[0], targets, logit_lengths, target_lengths, config, validate)
    return dispatch.to_input_device(transducer_loss(inputs, (batch.targets,), batch, config)[0], logits[0])


def _as_pair(logits: Sequence[Tensor], durations: int) -> tuple[Tensor, Tensor]:
    """TDT's token logits and duration logits, checked against each other."""
    if len(logits) != 2:
        raise ValueError(f"logits must be a tensor or (token_logits, duration_logits), but has {len(logits)} entries")
    tokens, lengths = logits
    checks.check_scores("token_logits", tokens, (4,), "B×T×(U+1)×V")
    checks.check_float("duration_logits", lengths)
    if lengths.shape != (shape := (*tokens.shape[:3], durations)):
        raise ValueError(
            f"duration_logits must be {'×'.join(map(str, shape))}, with a column for each duration, "
            f"but has shape {tuple(lengths.shape)}"
        )
    if (lengths.dtype, lengths.device) != (tokens.dtype, tokens.device):
        raise TypeError(
            f"duration_logits is {lengths.dtype} on {lengths.device}, "
            f"but token_logits is {tokens.dtype} on {tokens.device}"
        )
    return tokens, lengths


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
        validate: raise on a bad label or length, which waits for the GPU if it holds them. Otherwise that loss is NaN.

    Returns:
        A scalar, or B losses for "none"; float32, or float64 for float64 logits.

    >>> import torch
    >>> rnnt_loss(torch.zeros(1, 4, 3, 5), [[1, 2]], [4], [2])  # 6 ln 5 − ln 10
    tensor(7.3540)
    """
    return _loss(
        (logits,), targets, logit_lengths, target_lengths, blank, reduction,
        softmax=fused_log_softmax, clamp=clamp, fastemit_lambda=fastemit_lambda,
        delay_penalty=delay_penalty, zero_infinity=zero_infinity, inplace=inplace, validate=validate,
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

    >>> import torch
    >>> multiblank_rnnt_loss(torch.zeros(1, 2, 1, 2), [[]], [2], [0], [2]).exp()  # 1 / (1/4 + 1/2)
    tensor(1.3333)
    """
    return _loss(
        (logits,), targets, logit_lengths, target_lengths, blank, reduction,
        big_blanks=as_big_blanks(big_blank_durations), sigma=sigma, clamp=clamp, fastemit_lambda=fastemit_lambda,
        delay_penalty=delay_penalty, zero_infinity=zero_infinity, inplace=inplace, validate=validate,
    )  # fmt: skip


def tdt_loss(
    logits: Tensor | tuple[Tensor, Tensor],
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
            Or the two groups as `(token_logits, duration_logits)`, of one type, which are read where they lie.
        durations: distinct numbers of frames, in any order, one at least above 0. A blank never takes 0.
        blank: counts among the tokens alone, so −1 is column V − 1.
        sigma: taken off every arc's log-probability, which favours paths of few arcs.
        clamp: applies to the tokens' columns only.

    >>> import torch
    >>> tdt_loss(torch.zeros(1, 1, 2, 4), [[0]], [1], [1], [0, 1]).exp()  # two arcs of 1/4 each
    tensor(16.)
    """
    durations = as_tdt_durations(durations)
    inputs = _as_pair(logits, len(durations)) if isinstance(logits, (tuple, list)) else (logits,)
    return _loss(
        inputs, targets, logit_lengths, target_lengths, blank, reduction,
        durations=durations, sigma=sigma, clamp=clamp, fastemit_lambda=fastemit_lambda,
        delay_penalty=delay_penalty, zero_infinity=zero_infinity, inplace=inplace, validate=validate,
    )  # fmt: skip
