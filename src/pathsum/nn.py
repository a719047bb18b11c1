"""The losses as `torch.nn.Module`s."""

import torch
from torch import Tensor

from pathsum import arguments
from pathsum.arguments import WholeNumbers
from pathsum.losses.ctc import ctc_loss

__all__ = ["CTCLoss"]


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
        arguments.check_reduction(reduction)
        self.blank, self.reduction, self.zero_infinity = blank, reduction, zero_infinity
        self.from_logits, self.batch_first, self.validate = from_logits, batch_first, validate

    def forward(
        self, log_probs: Tensor, targets: WholeNumbers, input_lengths: WholeNumbers, target_lengths: WholeNumbers
    ) -> Tensor:
        return ctc_loss(
            log_probs, targets, input_lengths, target_lengths, self.blank, self.reduction, self.zero_infinity,
            from_logits=self.from_logits, batch_first=self.batch_first, validate=self.validate,
        )  # fmt: skip
