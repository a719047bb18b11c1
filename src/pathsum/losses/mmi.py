"""Lattice-free maximum mutual information over CTC's topology, also known as CTC-CRF."""

import math
import weakref

import torch
from torch import Tensor

from pathsum._core import checks, dispatch
from pathsum._core.checks import IntsLike
from pathsum.fsa.acceptor import Fsa
from pathsum.fsa.builders import ctc_graphs
from pathsum.fsa.call import MAX_MEMORY, prepare
from pathsum.fsa.topology import compose_ctc
from pathsum.kernels.common.layout import working_dtype
from pathsum.losses.reduction import reduce_losses
from pathsum.text.ngram import NgramLM

_acceptors: dict[tuple[int, int, int, str], Fsa] = {}
"""By a living model's id, the vocabulary's size, the blank and the device."""


def _remember(key: tuple[int, int, int, str], lm: NgramLM) -> None:
    _, vocabulary, blank, device = key
    with torch.inference_mode(False):
        _acceptors[key] = Fsa.from_ngram(lm, vocabulary, blank).to(device)
    weakref.finalize(lm, _acceptors.pop, key, None)


def _acceptor_of(denominator: NgramLM | Fsa, vocabulary: int, blank: int, device: torch.device) -> Fsa:
    if isinstance(denominator, Fsa):
        return denominator.to(device)
    if not isinstance(denominator, NgramLM):
        raise TypeError(f"denominator must be an NgramLM or an Fsa, not {type(denominator).__name__}")
    if (key := (id(denominator), vocabulary, blank, str(device))) not in _acceptors:
        dispatch.untraced(_remember)(key, denominator)
    return _acceptors[key]


def _weights_of_texts(acceptor: Fsa, targets: Tensor, target_lengths: Tensor, scores: Tensor) -> Tensor:
    """Each target's total in an acceptor of tokens: its frames are the labels, and each allows one token."""
    vocabulary = scores.shape[2]
    allowed = scores.new_full((*targets.shape, vocabulary), -math.inf)
    allowed.scatter_(2, targets.long().clamp(0, vocabulary - 1)[..., None], 0.0)
    return prepare(allowed, target_lengths, acceptor, False, MAX_MEMORY).totals()


def mmi_loss(
    log_probs: Tensor,
    targets: IntsLike,
    input_lengths: IntsLike,
    target_lengths: IntsLike,
    denominator: NgramLM | Fsa,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    *,
    topology: str = "standard",
    validate: bool = True,
) -> Tensor:
    """The LF-MMI or CTC-CRF loss: −log [P(target) p(scores | target) / Σ over texts P(text) p(scores | text)].

    p sums over CTC's paths, and P is the denominator's. Nothing is pruned, so the loss is never negative.

    Args:
        log_probs: B×T×V scores. A frame's normaliser cancels, so logits give the same loss.
        targets: B×S labels with any padding.
        input_lengths, target_lengths, blank, reduction, zero_infinity, validate: as for `ctc_loss`.
        denominator: an n-gram model whose words are the tokens' numbers, or an acceptor of tokens without the blank,
            such as `Fsa.from_ngram` makes. Gradients reach an acceptor's weights.
        topology: in "standard", equal neighbours need a blank between them. In "compact" they do not.

    Returns:
        A scalar, or B losses for "none"; float32, or float64 for float64 scores.

    >>> unigram = Fsa.from_arcs([0, 0], [0, 0], [1, 2], [0.0, 0.0], {0: 0.0})
    >>> mmi_loss(torch.zeros(1, 2, 3), [[1]], [2], [1], unigram)  # three of the nine paths spell the target
    tensor(1.0986)
    """
    checks.check_reduction(reduction)
    checks.check_scores("log_probs", log_probs, (3,), "B×T×V")
    # The two gradients nearly cancel, so they are added before they are rounded to a half type.
    scores = dispatch.to_backend(log_probs).to(working_dtype(log_probs))
    blank = checks.blank_index(blank, scores.shape[2])
    graphs = ctc_graphs(targets, target_lengths, blank, topology)
    numerator = prepare(scores, input_lengths, graphs, validate, MAX_MEMORY, "input_lengths")
    acceptor, labels = _acceptor_of(denominator, scores.shape[2], blank, scores.device), numerator.graphs.target_lengths
    assert labels is not None
    every_text = prepare(scores, numerator.lengths, compose_ctc(acceptor, blank, topology), False, MAX_MEMORY)
    own = numerator.totals() + _weights_of_texts(acceptor, numerator.graphs.table, labels, scores)
    total = every_text.totals()
    loss = reduce_losses(total - own, (own == -math.inf) & ~total.isnan(), labels, reduction, zero_infinity, log_probs)
    numerator.raise_if_invalid()
    return loss
