"""The pruned recipe after its simple loss: each frame's range of positions, the joiner's inputs there, and the loss."""

import math
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from pathsum import transducers
from pathsum._core import checks, dispatch
from pathsum._core.checks import IntsLike
from pathsum.kernels.transducer.layout import Transducer
from pathsum.losses import pruned_autograd
from pathsum.losses.ranges import Ranges, as_ranges
from pathsum.losses.transducer.full import with_options
from pathsum.losses.transducer_autograd import Options

_COMPILES_DYNAMIC_SIZES = torch.__version__ >= "2.10"
"""Whether `fullgraph=True` takes an operator whose result's size depends on values."""


def _from_the_end(values: Tensor, accumulate: str) -> Tensor:
    result: Tensor = getattr(values.flip(1), accumulate)(1).values.flip(1)
    return result


def _best_ranges(occupancy: Tensor, logit_lengths: Tensor, target_lengths: Tensor, width: int) -> Tensor:
    (_, max_frames, nodes, _), device = occupancy.shape, occupancy.device
    frames, labels = logit_lengths.long()[:, None], target_lengths.long()[:, None]
    t = torch.arange(max_frames, device=device)
    last, (blanks, emissions) = (labels - width + 1).clamp(0, nodes - width), occupancy.unbind(3)
    inside = blanks.unfold(2, width, 1).sum(3) - torch.nn.functional.pad(emissions[:, :, : nodes - width], (1, 0))
    allowed = torch.arange(nodes - width + 1, device=device) <= last[:, None]
    starts = torch.where(t >= frames - 1, last, torch.where(allowed, inside, -torch.inf).argmax(2))
    reach = (width - 1) * t
    starts = (_from_the_end(_from_the_end(starts, "cummin") - reach, "cummax") + reach).minimum(reach)
    return starts[..., None] + torch.arange(width, device=device)


def _widened(width: int, nodes: int, logit_lengths: NDArray[Any], target_lengths: NDArray[Any]) -> int:
    """A range of R lets a frame emit R − 1 labels."""
    pairs = zip(logit_lengths.tolist(), target_lengths.tolist(), strict=True)
    needs = [math.ceil(labels / frames) + 1 for frames, labels in pairs if frames >= 1 and 0 <= labels < nodes]
    return max([width, *needs])


@dispatch.operator("prune_ranges")
def ranges_operator(occupancy: Tensor, logit_lengths: Tensor, target_lengths: Tensor, width: int) -> Tensor:
    """For compiled code, which learns the width only as it runs."""
    if not checks.is_capturing(occupancy.device):
        width = _widened(width, occupancy.shape[2], *checks.fetch(logit_lengths, target_lengths))
    return _best_ranges(occupancy, logit_lengths, target_lengths, width)


@ranges_operator.register_fake
def _(occupancy: Tensor, logit_lengths: Tensor, target_lengths: Tensor, width: int) -> Tensor:
    widened = torch.library.get_ctx().new_dynamic_size(min=2, max=checks.MAX_AXIS)
    return occupancy.new_empty((*occupancy.shape[:2], widened), dtype=torch.int64)


def prune_ranges(
    occupancy: Tensor, logit_lengths: IntsLike, target_lengths: IntsLike, width: int, *, validate: bool = True
) -> Tensor:
    """For each frame, `width` neighbouring positions that hold most of `simple_rnnt_loss`'s occupancy.

    The ranges start at 0, never fall, overlap from frame to frame, and end on the last label.

    Args:
        width: grows, for the whole batch, to what its densest utterance needs: ⌈U / T⌉ + 1.
        validate: raise on a bad length, for one host sync. Without it, lengths on a GPU are not read, and the width
            cannot grow: an utterance that needs more gets a pruned loss of NaN.

    Returns:
        B×T×R int64 positions, where R is that width, or U + 1 if that is less.

    >>> prune_ranges(torch.zeros(1, 2, 3, 2), [2], [2], 2).tolist()
    [[[0, 1], [1, 2]]]
    """
    checks.check_scores("occupancy", occupancy, (4,), "B×T×(U+1)×2")
    (batch, max_frames, nodes, kinds), device = occupancy.shape, occupancy.device
    if kinds != 2 or nodes == 0:
        raise ValueError(f"occupancy must be B×T×(U+1)×2, but has shape {tuple(occupancy.shape)}")
    if (width := checks.as_int("width", width)) < 2:
        raise ValueError(f"width is {width}, but must be 2 or more, or no label could be emitted")
    frames = checks.as_lengths("logit_lengths", logit_lengths, batch)
    labels = checks.as_lengths("target_lengths", target_lengths, batch)
    may_read = validate or (frames.is_cpu and labels.is_cpu)
    if checks.may_sync(occupancy, may_read):
        on_host = checks.fetch(frames, labels)
        if validate:
            checks.check_lengths("logit_lengths", on_host[0], max_frames, f"occupancy has room for {max_frames}")
            checks.check_lengths("target_lengths", on_host[1], nodes - 1, f"occupancy has room for {nodes - 1}")
        width = _widened(width, nodes, *on_host)
    lengths = checks.for_kernels("logit_lengths", frames, device), checks.for_kernels("target_lengths", labels, device)
    if may_read and torch.compiler.is_compiling() and _COMPILES_DYNAMIC_SIZES and width < nodes:
        return ranges_operator(occupancy.detach(), *lengths, width)
    return _best_ranges(occupancy.detach(), *lengths, min(width, nodes))


def prune(
    encoder_out: Tensor, predictor_out: Tensor, ranges: Tensor, *, validate: bool = True
) -> tuple[Tensor, Tensor]:
    """The joiner's two inputs at the nodes of `ranges`, each B×T×R×H. The first is a view that copies nothing.

    Without `validate`, a position that `predictor_out` lacks gets a row of NaN.

    >>> [each.shape for each in prune(torch.zeros(1, 2, 8), torch.zeros(1, 3, 8), torch.tensor([[[0, 1], [1, 2]]]))]
    [torch.Size([1, 2, 2, 8]), torch.Size([1, 2, 2, 8])]
    """
    transducers.check_pair(("encoder_out", "predictor_out"), encoder_out, predictor_out, None)
    ranges, (batch, nodes, size) = as_ranges(ranges, encoder_out), predictor_out.shape
    positions = ranges.clamp(0, nodes - 1)
    rows = positions + torch.arange(0, batch * nodes, nodes, device=ranges.device).view(batch, 1, 1)
    table = predictor_out.reshape(batch * nodes, size)
    if not checks.may_sync(encoder_out, validate):
        rows = rows.masked_fill(positions != ranges, batch * nodes)
        table = torch.nn.functional.pad(table, (0, 0, 0, 1), value=torch.nan)
    elif not torch.equal(positions, ranges):
        b, t, r = (positions != ranges).nonzero()[0].tolist()
        raise ValueError(f"ranges[{b}, {t}, {r}] is {ranges[b, t, r]}, but predictor_out has {nodes} positions")
    # An embedding's gradient has the same bits each time, and that of `gather` does not.
    gathered = torch.nn.functional.embedding(rows, table)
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
    checks.check_reduction(reduction)
    checks.check_scores("logits", logits, (4,), "B×T×R×V")
    scores, (batch, max_frames, width, _) = dispatch.to_backend(logits), logits.shape
    targets = checks.as_padded_targets(targets, batch)
    lattice = pruned_autograd.lattice_of(scores, targets)
    model = with_options(Transducer(blank, softmax=bool(fused_log_softmax)), clamp, fastemit_lambda, delay_penalty)
    _, ready, model = transducers.pose(lattice, targets, logit_lengths, target_lengths, model, validate)
    nodes, frames = lattice.shape[2], torch.arange(batch * max_frames, device=scores.device).view(batch, max_frames)
    kept = Ranges.of(ranges, lattice, ready, zero_infinity, width)
    positions = kept.positions[..., :1].clamp(0, nodes) + torch.arange(width, device=scores.device)
    listed = torch.where(positions < nodes, frames[..., None] * nodes + positions, -1).int().flatten()
    options = Options(reduction, bool(zero_infinity), torch.is_grad_enabled() and logits.requires_grad)
    loss, _, scales, *_ = pruned_autograd.forward_operator(
        scores, listed, ready.targets, ready.frames, kept.labels(ready),
        model.blank, model.softmax, model.delay_penalty, model.fastemit, model.clamp, *options,
    )  # fmt: skip
    kept.explain(lattice, ready, scales, model)
    return dispatch.to_input_device(loss, logits)
