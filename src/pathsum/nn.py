"""The losses as `torch.nn.Module`s."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pathsum._core import checks
from pathsum._core.checks import IntsLike
from pathsum.fsa.acceptor import Fsa
from pathsum.losses.ctc import ctc_loss
from pathsum.losses.mmi import mmi_loss
from pathsum.losses.otc import otc_loss
from pathsum.losses.transducer.full import multiblank_rnnt_loss, rnnt_loss, tdt_loss
from pathsum.losses.transducer.joint import joiner_config, joint_rnnt_loss
from pathsum.text.ngram import NgramLM

__all__ = ["CTCLoss", "JointRNNTLoss", "MMILoss", "MultiblankRNNTLoss", "OTCLoss", "RNNTLoss", "TDTLoss"]


class CTCLoss(torch.nn.Module):
    """`pathsum.ctc_loss` with its options fixed. It stands in for `torch.nn.CTCLoss`.

    >>> CTCLoss(from_logits=True)(torch.zeros(2, 1, 3), [[1]], [2], [1])
    tensor(1.0986)
    """

    def __init__(
        self,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
        *,
        from_logits: bool = False,
        batch_first: bool = False,
        validate: bool = True,
    ) -> None:
        super().__init__()
        checks.check_reduction(reduction)
        self.blank, self.reduction, self.zero_infinity = blank, reduction, zero_infinity
        self.from_logits, self.batch_first, self.validate = from_logits, batch_first, validate

    def forward(
        self, log_probs: Tensor, targets: IntsLike, input_lengths: IntsLike, target_lengths: IntsLike
    ) -> Tensor:
        return ctc_loss(
            log_probs, targets, input_lengths, target_lengths, self.blank, self.reduction, self.zero_infinity,
            from_logits=self.from_logits, batch_first=self.batch_first, validate=self.validate,
        )  # fmt: skip


class _WithOptions(torch.nn.Module):
    """Holds a loss's options as attributes, which a schedule may change between calls."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        checks.check_reduction(options["reduction"])
        self._option_names = tuple(options)
        for name, value in options.items():
            setattr(self, name, value)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}


class MMILoss(_WithOptions):
    """`pathsum.mmi_loss` with its denominator and options fixed.

    An `Fsa`'s weights move with the module. Those that are `torch.nn.Parameter`s are the module's parameters.

    >>> unigram = Fsa.from_arcs([0, 0], [0, 0], [1, 2], [0.0, 0.0], {0: 0.0})
    >>> MMILoss(unigram)(torch.zeros(1, 2, 3), [[1]], [2], [1])
    tensor(1.0986)
    """

    weights: Tensor
    finals: Tensor

    def __init__(
        self,
        denominator: NgramLM | Fsa,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
        *,
        topology: str = "standard",
        validate: bool = True,
    ) -> None:
        super().__init__(
            blank=blank, reduction=reduction, zero_infinity=zero_infinity, topology=topology, validate=validate
        )
        self.denominator = denominator
        for name in ("weights", "finals") if isinstance(denominator, Fsa) else ():
            if isinstance(values := getattr(denominator, name), torch.nn.Parameter):
                self.register_parameter(name, values)
            else:
                self.register_buffer(name, values, persistent=False)

    def forward(
        self, log_probs: Tensor, targets: IntsLike, input_lengths: IntsLike, target_lengths: IntsLike
    ) -> Tensor:
        given = self.denominator
        denominator = given.with_weights(self.weights, self.finals) if isinstance(given, Fsa) else given
        return mmi_loss(log_probs, targets, input_lengths, target_lengths, denominator, **self._options())


class OTCLoss(_WithOptions):
    """`pathsum.otc_loss` with its options fixed. A schedule may change its two weights between calls.

    >>> OTCLoss(missing_weight=-1.0, wrong_weight=0.0)(torch.zeros(1, 1, 3), [[1]], [1], [1])
    tensor(-0.6931)
    """

    def __init__(
        self,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
        *,
        missing_weight: float = 0.0,
        wrong_weight: float = 0.0,
        from_logits: bool = False,
        validate: bool = True,
    ) -> None:
        super().__init__(
            blank=blank, reduction=reduction, zero_infinity=zero_infinity, missing_weight=missing_weight,
            wrong_weight=wrong_weight, from_logits=from_logits, validate=validate,
        )  # fmt: skip

    def forward(
        self, log_probs: Tensor, targets: IntsLike, input_lengths: IntsLike, target_lengths: IntsLike
    ) -> Tensor:
        return otc_loss(log_probs, targets, input_lengths, target_lengths, **self._options())


class _TransducerLoss(_WithOptions):
    def __init__(self, function: Callable[..., Tensor], **options: Any) -> None:
        super().__init__(**options)
        self._function = function

    def forward(
        self,
        logits: Tensor | tuple[Tensor, Tensor],
        targets: IntsLike,
        logit_lengths: IntsLike,
        target_lengths: IntsLike,
    ) -> Tensor:
        return self._function(logits, targets, logit_lengths, target_lengths, **self._options())


class RNNTLoss(_TransducerLoss):
    """`pathsum.rnnt_loss` with its options fixed. It stands in for `torchaudio.transforms.RNNTLoss`.

    >>> RNNTLoss(blank=0)(torch.zeros(1, 4, 3, 5), [[1, 2]], [4], [2])
    tensor(7.3540)
    """

    def __init__(
        self,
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
    ) -> None:
        super().__init__(
            rnnt_loss, blank=blank, clamp=clamp, reduction=reduction, fused_log_softmax=fused_log_softmax,
            fastemit_lambda=fastemit_lambda, delay_penalty=delay_penalty, zero_infinity=zero_infinity,
            inplace=inplace, validate=validate,
        )  # fmt: skip


class MultiblankRNNTLoss(_TransducerLoss):
    """`pathsum.multiblank_rnnt_loss` with its options fixed."""

    def __init__(
        self,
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
    ) -> None:
        super().__init__(
            multiblank_rnnt_loss, big_blank_durations=big_blank_durations,
            blank=blank, sigma=sigma, reduction=reduction, clamp=clamp,
            fastemit_lambda=fastemit_lambda, delay_penalty=delay_penalty, zero_infinity=zero_infinity,
            inplace=inplace, validate=validate,
        )  # fmt: skip


class TDTLoss(_TransducerLoss):
    """`pathsum.tdt_loss` with its options fixed."""

    def __init__(
        self,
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
    ) -> None:
        super().__init__(
            tdt_loss, durations=durations,
            blank=blank, sigma=sigma, reduction=reduction, clamp=clamp,
            fastemit_lambda=fastemit_lambda, delay_penalty=delay_penalty, zero_infinity=zero_infinity,
            inplace=inplace, validate=validate,
        )  # fmt: skip


class JointRNNTLoss(_WithOptions):
    """A joiner's linear layer with `pathsum.joint_rnnt_loss`, whose keyword options it takes.

    Args:
        hidden_size: H, the width of the encoder's and the predictor's outputs.
        vocabulary_size: the tokens with every blank. Any `durations` get their columns beside these.
        dropout: applies while the module is training.

    >>> joiner = JointRNNTLoss(8, 5, blank=0)
    >>> joiner(torch.zeros(1, 4, 8), torch.zeros(1, 3, 8), [[1, 2]], [4], [2]).shape
    torch.Size([])
    >>> joiner.logits(torch.zeros(8), torch.zeros(8)).shape
    torch.Size([5])
    """

    linear: torch.nn.Linear

    def __init__(
        self,
        hidden_size: int,
        vocabulary_size: int,
        blank: int,
        reduction: str = "mean",
        *,
        bias: bool = True,
        activation: str | None = "tanh",
        dropout: float = 0.0,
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
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            blank=blank, reduction=reduction, big_blank_durations=big_blank_durations, durations=durations,
            sigma=sigma, clamp=clamp, fused_log_softmax=fused_log_softmax, fastemit_lambda=fastemit_lambda,
            delay_penalty=delay_penalty, zero_infinity=zero_infinity, skip_negligible=skip_negligible,
            validate=validate,
        )  # fmt: skip
        joiner_config(activation, dropout)
        self.activation, self.dropout = activation, dropout
        columns = vocabulary_size + (0 if durations is None else len(durations))
        self.linear = torch.nn.Linear(hidden_size, columns, bias, device, dtype)

    def forward(
        self,
        encoder_out: Tensor,
        predictor_out: Tensor,
        targets: IntsLike,
        logit_lengths: IntsLike,
        target_lengths: IntsLike,
        *,
        ranges: Tensor | None = None,
    ) -> Tensor:
        return joint_rnnt_loss(
            encoder_out, predictor_out, self.linear.weight, self.linear.bias, targets, logit_lengths, target_lengths,
            activation=self.activation, dropout=self.dropout * self.training, ranges=ranges, **self._options(),
        )  # fmt: skip

    def logits(self, encoder_out: Tensor, predictor_out: Tensor) -> Tensor:
        """The plain joiner, for decoding: …×V from two inputs of …×H that broadcast."""
        hidden = encoder_out + predictor_out
        if self.activation not in (None, "none"):
            hidden = getattr(torch, str(self.activation))(hidden)
        logits: Tensor = self.linear(torch.nn.functional.dropout(hidden, self.dropout, self.training))
        return logits
