"""A transducer loss straight from the encoder's and the predictor's outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pathsum._core import checks, dispatch
from pathsum._core.checks import IntsLike
from pathsum._core.durations import as_big_blanks, as_tdt_durations
from pathsum.kernels.joiner.layout import ACTIVATIONS, JoinerConfig
from pathsum.losses.autograd import needs_grad
from pathsum.losses.transducer.config import check_pair, make_batch, make_config
from pathsum.losses.transducer.op import transducer_loss
from pathsum.losses.transducer.ranges import as_ranges, within_ranges


def joiner_config(activation: str | None, dropout: float) -> JoinerConfig:
    if (activation := "none" if activation is None else activation) not in ACTIVATIONS:
        raise ValueError(f"activation must be 'tanh', 'relu', 'sigmoid' or 'none', not {activation!r}")
    if (probability := checks.as_float("dropout", dropout)) > 1:
        raise ValueError(f"dropout is {dropout}, but must be from 0 to 1")
    return JoinerConfig(ACTIVATIONS.index(activation), probability)


def _prepare_inputs(encoder_out: Tensor, predictor_out: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    """Checked, on a device with kernels, and under autocast in its type."""
    check_pair(("encoder_out", "predictor_out"), encoder_out, predictor_out, "H")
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
        dropout: the probability that a hidden element is zeroed, drawn from torch's generator.
        ranges: B×T×R from `prune_ranges`. It makes this `prune`, the joiner and `pruned_rnnt_loss` in one.
        big_blank_durations: makes it `multiblank_rnnt_loss`.
        durations: makes it `tdt_loss`.
        skip_negligible: the backward pass leaves out an utterance's nodes whose occupancy is at most
            2**-24 / (T·(U+1)), or 2**-53 / (T·(U+1)) in float64.

    >>> joint_rnnt_loss(torch.zeros(1, 4, 8), torch.zeros(1, 3, 8), torch.ones(5, 8), None, [[1, 2]], [4], [2], 0)
    tensor(7.3540)
    """
    joiner, big_blanks = joiner_config(activation, dropout), as_big_blanks(big_blank_durations)
    durations = () if durations is None else as_tdt_durations(durations)
    if sum([bool(big_blanks), bool(durations), not fused_log_softmax]) > 1:
        raise ValueError("give at most one of big_blank_durations, durations and fused_log_softmax=False")
    inputs = _prepare_inputs(encoder_out, predictor_out, weight, bias)
    config = make_config(
        predictor_out.shape[1], weight.shape[0], blank, reduction, big_blanks=big_blanks, durations=durations,
        softmax=fused_log_softmax, sigma=sigma, clamp=clamp, fastemit_lambda=fastemit_lambda,
        delay_penalty=delay_penalty, zero_infinity=zero_infinity, needs_grad=needs_grad(inputs), source="joiner",
        activation=joiner.activation, dropout=joiner.dropout, skip_negligible=bool(skip_negligible),
        may_sync=bool(validate),
    )  # fmt: skip
    batch = make_batch(inputs[0], targets, logit_lengths, target_lengths, config, validate)
    seed = inputs[0].new_empty(2, dtype=torch.int64)  # Only dropout reads it.
    constants = [batch.targets, torch.randint_like(seed, 2**31) if joiner.dropout else seed]
    if ranges is not None:
        batch, node_ids = within_ranges(batch, as_ranges(ranges, inputs[0]), config)
        constants.append(node_ids)
    return dispatch.to_input_device(transducer_loss(inputs, constants, batch, config)[0], encoder_out)
