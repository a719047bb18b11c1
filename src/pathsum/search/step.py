"""One step of a beam search, fused."""

import math

import torch
from torch import Tensor

from pathsum import kernels
from pathsum._core import checks, dispatch
from pathsum._core.dispatch import operator
from pathsum.kernels import with_contiguous_rows
from pathsum.kernels.common.layout import working_dtype
from pathsum.kernels.topk.layout import Successors, sort_by_keys

MAX_CANDIDATES = 2**29


def _allocate(
    logits: Tensor, beam_scores: Tensor, bias: Tensor | None, k: int, *_: float
) -> tuple[Tensor, Tensor, Tensor]:
    shape = logits.shape[0], k
    beams, tokens = logits.new_empty(shape, dtype=torch.int64), logits.new_empty(shape, dtype=torch.int64)
    return logits.new_empty(shape, dtype=working_dtype(logits)), beams, tokens


@operator("beam_step")
def _step(
    logits: Tensor, beam_scores: Tensor, bias: Tensor | None, k: int, scale: float, normalize: bool
) -> tuple[Tensor, Tensor, Tensor]:
    scores, beams, tokens = result = Successors(*_allocate(logits, beam_scores, bias, k))
    if tokens.numel():
        if bias is not None:
            # On the CPU a vector has one type, so a bias is wide exactly where the logits are.
            bias = bias if (bias.dtype == torch.float64) == (scores.dtype == torch.float64) else bias.to(scores.dtype)
            bias = (with_contiguous_rows(bias) if bias.dim() and bias.stride(-1) else bias).expand(logits.shape)
        backend = kernels.load("beam", logits.device)
        keys = backend.successors(with_contiguous_rows(logits), beam_scores, bias, scale, normalize, result)
        if keys is not None:
            scores, beams, tokens = sort_by_keys(keys, *result)
    return scores, beams, tokens


_step.register_fake(_allocate)


def _check_on_device(name: str, tensor: Tensor, logits: Tensor) -> Tensor:
    checks.check_float(name, tensor)
    if tensor.device != logits.device:
        raise ValueError(f"{name} is on {tensor.device}, but logits is on {logits.device}")
    return dispatch.to_backend(tensor.detach() if tensor.requires_grad else tensor)


def beam_step(
    logits: Tensor,
    beam_scores: Tensor,
    k: int,
    *,
    temperature: float = 1.0,
    normalize: bool = True,
    bias: Tensor | None = None,
) -> Successors:
    """Each sentence's k best of log_softmax(logits / temperature) + bias + beam_scores, over all its beams.

    The logits are read once, nothing of their size is made, and the host does not wait.

    Args:
        logits: B×K×V.
        beam_scores: B×K; −inf for a beam that is not in use.
        k: from 0 to K·V.
        temperature: divides the logits; above 0.
        normalize: apply the log-softmax. A beam of nothing but −inf stays −inf.
        bias: broadcasts to B×K×V; −inf bans a token.

    Returns:
        (scores, beams, tokens), each B×k, best first and without a gradient. On a tie the lower beam
        wins, then the lower token; NaN ranks highest. Scores are float32, or float64 for float64 logits.

    >>> logits = torch.tensor([[[0.1, 0.9], [0.6, 0.4]]]).log()
    >>> scores, beams, tokens = beam_step(logits, torch.zeros(1, 2), 2)
    >>> scores.exp(), beams, tokens
    (tensor([[0.9000, 0.6000]]), tensor([[0, 1]]), tensor([[1, 0]]))
    """
    checks.check_scores("logits", logits, (3,), "B×K×V")
    batch, beams, vocabulary = logits.shape
    totals, k = _check_on_device("beam_scores", beam_scores, logits), checks.as_int("k", k)
    if totals.shape != (batch, beams):
        raise ValueError(f"beam_scores must be {batch}×{beams}, but has shape {tuple(totals.shape)}")
    if not 0 <= k <= beams * vocabulary:
        raise ValueError(f"k is {k}, but must be from 0 to {beams * vocabulary}: {beams} beams of {vocabulary} tokens")
    if beams * vocabulary > MAX_CANDIDATES:
        raise ValueError(f"logits has {beams} beams of {vocabulary} tokens, but K·V may be at most 2**29")
    if not 1e-30 <= checks.as_float("temperature", temperature, -math.inf) <= 1e30:
        raise ValueError(f"temperature is {temperature}, but must be above 0: from 1e-30 to 1e30")
    if bias is not None:
        bias = _check_on_device("bias", bias, logits)
        if bias.dim() > 3 or any(bias.shape[i] not in (1, logits.shape[i]) for i in range(-bias.dim(), 0)):
            raise ValueError(f"bias has shape {tuple(bias.shape)}, which does not broadcast to {tuple(logits.shape)}")
    scores = _check_on_device("logits", logits, logits)
    found = _step(scores, totals, bias, k, 1 / float(temperature), bool(normalize))
    return Successors(*found if scores is logits else [dispatch.to_input_device(part, logits) for part in found])
