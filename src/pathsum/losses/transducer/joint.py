"""A transducer loss straight from the encoder's and the predictor's outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pathsum import transducers
from pathsum._core import checks, dispatch
from pathsum._core.checks import IntsLike
from pathsum.kernels.joiner.layout import ACTIVATIONS, Joiner
from pathsum.kernels.transducer.layout import Transducer
from pathsum.losses import joiner_autograd
from pathsum.losses.ranges import Ranges
from pathsum.losses.transducer.full import tdt_durations, with_options
from pathsum.losses.transducer_autograd import Options


def as_joiner(activation: str | None, dropout: float) -> Joiner:
    if (activation := "none" if activation is None else activation) not in ACTIVATIONS:
        raise ValueError(f"activation must be 'tanh', 'relu', 'sigmoid' or 'none', not {activation!r}")
    if (chance := checks.as_float("dropout", dropout)) > 1:
        raise ValueError(f"dropout is {dropout}, but must be from 0 to 1")
    return Joiner(ACTIVATIONS.index(activation), chance)


def _layer(encoder_out: Tensor, predictor_out: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    """Checked, within reach, and under autocast in its type."""
    transducers.check_pair(("encoder_out", "predictor_out"), encoder_out, predictor_out, "H")
    checks.check_scores("weight", weight, (2,), "V×H")
    if weight.shape[1] != encoder_out.shape[2] or 0 in weight.shape:
        raise ValueError(f"weight must be V×{encoder_out.shape[2]} and not empty, but has shape {tuple(weight.shape)}")
    given = {"encoder_out": encoder_out, "predictor_out": predictor_out, "weight": weight}
    if bias is not None:
        checks.check_float("bias", bias)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"bias must have {len(weight)} entries, but has shape {tuple(bias.shape)}")
        given["bias"] = bias
    kind = weight.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
        given = {name: each if each.dtype == torch.float64 else each.to(dtype) for name, each in given.items()}
    for name, each in given.items():
        if (each.dtype, each.device) != (given["weight"].dtype, weight.device):
            raise TypeError(f"{name} is {each.dtype} on {each.device}, but weight is {weight.dtype} on {weight.device}")
    return [dispatch.to_backend(each) for each in given.values()]


def joint_rnnt_loss(
    encoder_out: Tensor,
    predictor_out: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: IntsLike,
    logit_lengths: IntsLike,
    target_lengths: IntsLike,
    blank: int,
    reduction: str = "mean",
    *,
    activation: str | None = "tanh",
    dropout: float = 0.0,
    ranges: Tensor | None = None,
    big_blank_durations: Sequence[int] = (),
    durations: Sequence[int] | None = None,
    sigma: float = 0.0,
    clamp: float = -1,
    fused_log_softmax: bool = True,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    zero_infinity: bool = False,
    skip_negligible: bool = True,
    validate: bool = True,
) -> Tensor:
    """`rnnt_loss(linear(dropout(activation(encoder_out[:, :, None] + predictor_out[:, None])), weight, bias), ...)`.

    Neither the logits nor the hidden layer ever exists whole. Other arguments are `rnnt_loss`'s.

    Args:
        encoder_out: B×T×H.
        predictor_out: B×(U+1)×H.
        weight: V×H. With `durations` it has V + D rows.
        bias: V, or None.
        blank: the blank's index; a negative one counts from the end.
        activation: "tanh", "relu", "sigmoid" or "none".
        dropout: the chance that a hidden element is zeroed, drawn from torch's generator.
        ranges: B×T×R from `prune_ranges`. It makes this `prune`, the joiner and `pruned_rnnt_loss` in one.
        big_blank_durations: makes it `multiblank_rnnt_loss`.
        durations: makes it `tdt_loss`.
        skip_negligible: the backward pass leaves out an utterance's nodes whose occupancy is at most
            2**-24 / (T·(U+1)), or 2**-53 / (T·(U+1)) in float64.

    >>> joint_rnnt_loss(torch.zeros(1, 4, 8), torch.zeros(1, 3, 8), torch.ones(5, 8), None, [[1, 2]], [4], [2], 0)
    tensor(7.3540)
    """
    checks.check_reduction(reduction)
    joiner = as_joiner(activation, dropout)
    big_blanks = transducers.as_durations("big_blank_durations", big_blank_durations, 2)
    variant = Transducer(
        blank, big_blanks, () if durations is None else tdt_durations(durations), bool(fused_log_softmax), sigma
    )
    if sum([bool(big_blanks), bool(variant.durations), not variant.softmax]) > 1:
        raise ValueError("give at most one of big_blank_durations, durations and fused_log_softmax=False")
    encoder, predictor, matrix, *offsets = inputs = _layer(encoder_out, predictor_out, weight, bias)
    lattice = transducers.lattice_like(encoder, predictor.shape[1], len(matrix))
    model = with_options(variant, clamp, fastemit_lambda, delay_penalty)
    _, ready, model = transducers.pose(lattice, targets, logit_lengths, target_lengths, model, validate)
    seed = matrix.new_zeros(2, dtype=torch.int64)
    if joiner.dropout:
        seed = torch.randint_like(seed, 2**31)
    needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
    options = Options(reduction, bool(zero_infinity), needs_gradient)
    kept, inside = None if ranges is None else Ranges.of(ranges, lattice, ready, options.zero_infinity), None
    if kept is not None:
        positions = torch.arange(lattice.shape[2], device=lattice.device)
        inside = (positions >= kept.positions[..., :1]) & (positions <= kept.positions[..., -1:])
    loss, _, scales, *_ = joiner_autograd.forward_operator(
        encoder, predictor, matrix, offsets[0] if offsets else None, seed, inside,
        ready.targets, ready.frames, ready.labels if kept is None else kept.labels(ready),
        *joiner, bool(skip_negligible), bool(validate), *model, *options, ready.unchecked is not None and kept is None,
    )  # fmt: skip
    if kept is not None:
        kept.explain(lattice, ready, scales, model)
    return dispatch.to_input_device(loss, encoder_out)
