"""The last steps of the pruned recipe: the joiner's inputs within the ranges, and the loss there."""

import torch
from torch import Tensor

from pathsum._core import checks, dispatch
from pathsum._core.checks import IntsLike
from pathsum._core.targets import as_padded_targets
from pathsum.losses.autograd import needs_grad
from pathsum.losses.transducer.config import check_pair, make_batch, make_config
from pathsum.losses.transducer.op import transducer_loss
from pathsum.losses.transducer.ranges import as_ranges, within_ranges


def prune(
    encoder_out: Tensor, predictor_out: Tensor, ranges: Tensor, *, validate: bool = True
) -> tuple[Tensor, Tensor]:
    """The joiner's two inputs at the nodes of `ranges`, each B×T×R×H. The first is a view that copies nothing.

    Without `validate`, a position that `predictor_out` lacks gets a row of NaN.

    >>> [each.shape for each in prune(torch.zeros(1, 2, 8), torch.zeros(1, 3, 8), torch.tensor([[[0, 1], [1, 2]]]))]
    [torch.Size([1, 2, 2, 8]), torch.Size([1, 2, 2, 8])]
    """
    check_pair(("encoder_out", "predictor_out"), encoder_out, predictor_out, None)
    ranges, (batch, nodes, size) = as_ranges(ranges, encoder_out), predictor_out.shape
    positions, checks_now = ranges.clamp(0, nodes - 1), dispatch.may_sync(encoder_out, validate)
    rows = positions + torch.arange(0, batch * nodes, nodes, device=ranges.device).view(batch, 1, 1)
    table = predictor_out.reshape(batch * nodes, size)
    if not checks_now:
        rows = rows.masked_fill(positions != ranges, batch * nodes)
        table = torch.nn.functional.pad(table, (0, 0, 0, 1), value=torch.nan)
    # An embedding's gradient has the same bits each time, and that of `gather` does not.
    gathered = torch.nn.functional.embedding(rows, table)
    if checks_now and not torch.equal(positions, ranges):
        b, t, r = (positions != ranges).nonzero()[0].tolist()
        raise ValueError(f"ranges[{b}, {t}, {r}] is {ranges[b, t, r]}, but predictor_out has {nodes} positions")
    return encoder_out[:, :, None].expand(-1, -1, ranges.shape[2], -1), gathered


def pruned_rnnt_loss(
    logits: Tensor,
    targets: IntsLike,
    ranges: Tensor,
    logit_lengths: IntsLike,
    target_lengths: IntsLike,
    blank: int,
    reduction: str = "mean",
    *,
    clamp: float = -1,
    fused_log_softmax: bool = True,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    zero_infinity: bool = False,
    validate: bool = True,
) -> Tensor:
    """The RNN-T loss over the paths that stay within `ranges`. Other arguments are `rnnt_loss`'s.

    Args:
        logits: B×T×R×V, the joiner's output on what `prune` gave. Rows past an utterance's labels are padding.
        ranges: B×T×R, each frame's neighbouring positions.
        blank: the blank's index, which is 0 in icefall; a negative one counts from the end.
        zero_infinity: also gives 0 to an utterance with more than (R − 1)·T labels, which is otherwise bad input.

    >>> pruned_rnnt_loss(torch.zeros(1, 2, 2, 5), [[1, 2]], torch.tensor([[[0, 1], [1, 2]]]), [2], [2], 0)  # 4 ln 5
    tensor(6.4378)
    """
    checks.check_scores("logits", logits, (4,), "B×T×R×V")
    scores, (size, _, width, columns) = dispatch.to_backend(logits), logits.shape
    targets = as_padded_targets(targets, size)
    config = make_config(
        targets.shape[1] + 1, columns, blank, reduction, softmax=fused_log_softmax, clamp=clamp,
        fastemit_lambda=fastemit_lambda, delay_penalty=delay_penalty, zero_infinity=zero_infinity,
        needs_grad=needs_grad([scores]), source="pruned",
    )  # fmt: skip
    batch = make_batch(scores, targets, logit_lengths, target_lengths, config, validate)
    batch, node_ids = within_ranges(batch, as_ranges(ranges, scores, width), config)
    loss, _ = transducer_loss((scores,), (batch.targets, node_ids.flatten()), batch, config)
    return dispatch.to_input_device(loss, logits)
