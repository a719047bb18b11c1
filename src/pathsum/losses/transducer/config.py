"""Checking a transducer call's arguments, which gives its config and its batch of targets."""

import math
from typing import Any

from torch import Tensor

from pathsum._core import checks
from pathsum._core.checks import IntsLike, as_float
from pathsum._core.targets import TargetBatch, TargetLimits, as_padded_targets, pack_targets
from pathsum.kernels.transducer.layout import TransducerConfig

MAX_NODE_IDS = 2**31 - 2**16


def check_pair(names: tuple[str, str], by_frame: Tensor, by_position: Tensor, last: str | None) -> None:
    """Two inputs of a joiner. If their last axis has a name, they must agree in it."""
    checks.check_scores(names[0], by_frame, (3,), f"B×T×{last or 'H'}")
    checks.check_scores(names[1], by_position, (3,), f"B×(U+1)×{last or 'H'}")
    (batch, _, size), (others, nodes, other_size) = by_frame.shape, by_position.shape
    if batch != others or nodes == 0 or (last and size != other_size):
        shape = f"{batch}×(U+1)×{size if last else 'H'}"
        raise ValueError(f"{names[1]} must be {shape}, with U+1 at least 1, but has shape {tuple(by_position.shape)}")
    if by_frame.device != by_position.device:
        raise ValueError(f"{names[1]} is on {by_position.device}, but {names[0]} is on {by_frame.device}")


def make_config(
    nodes: int, columns: int, blank: int, reduction: str, *, big_blanks: tuple[int, ...] = (),
    durations: tuple[int, ...] = (), softmax: bool = True, sigma: float = 0.0, delay_penalty: float = 0.0,
    fastemit_lambda: float = 0.0, clamp: float = -1, zero_infinity: bool, **checked: Any,
) -> TransducerConfig:  # fmt: skip
    """For rows of `columns` logits. `checked` are further fields, which are taken as they are."""
    checks.check_reduction(reduction)
    if (vocabulary := columns - len(durations)) <= 0 and durations:
        raise ValueError(f"logits has {columns} columns, which leaves no tokens beside {len(durations)} durations")
    if (blank := checks.blank_index(blank, vocabulary)) < len(big_blanks):
        raise ValueError(f"blank is {blank}, which leaves no room below it for {len(big_blanks)} big blanks")
    return TransducerConfig(
        nodes, vocabulary, blank, big_blanks, durations, bool(softmax),
        as_float("sigma", sigma, -math.inf),
        as_float("delay_penalty", delay_penalty),
        as_float("fastemit_lambda", fastemit_lambda),
        float(clamp) if clamp != math.inf and as_float("clamp", clamp, -math.inf) > 0 else math.inf,
        reduction, bool(zero_infinity), **checked,
    )  # fmt: skip


def make_batch(
    by_frame: Tensor, targets: IntsLike, logit_lengths: IntsLike, target_lengths: IntsLike,
    config: TransducerConfig, validate: bool,
) -> TargetBatch:  # fmt: skip
    """`by_frame` is B×T×…: the logits, or the encoder's output."""
    (batch, frames), nodes = by_frame.shape[:2], config.nodes
    if config.source != "full" and batch * frames * nodes > MAX_NODE_IDS:
        raise ValueError(f"the batch has {batch}×{frames}×{nodes} nodes, but may have at most 2**31 − 2**16")
    limits = TargetLimits(
        batch, frames, config.vocabulary, config.blank, len(config.big_blanks), nodes - 1, "logit_lengths"
    )
    return pack_targets(as_padded_targets(targets, batch), logit_lengths, target_lengths, limits, by_frame, validate)
