"""The pruned recipe after its simple loss: each frame's range of positions, the joiner's inputs there, and the loss."""

import torch
from torch import Tensor

from pathsum import transducers
from pathsum._core import checks, dispatch
from pathsum._core.checks import IntsLike
from pathsum.kernels.transducer.layout import Transducer
from pathsum.losses import pruned_autograd
from pathsum.losses.ranges import Ranges, as_ranges
from pathsum.losses.transducer import with_options
from pathsum.losses.transducer_autograd import Options


def _from_the_end(values: Tensor, accumulate: str) -> Tensor:
    result: Tensor = getattr(values.flip(1), accumulate)(1).values.flip(1)
    return result


def prune_ranges(
    occupancy: Tensor, logit_lengths: IntsLike, target_lengths: IntsLike, width: int, *, validate: bool = True
) -> Tensor:
    """For each frame, `width` neighbouring positions that hold most of `simple_rnnt_loss`'s occupancy.

    The ranges start at 0, never fall, overlap from frame to frame, and end on the last label, if the frames allow.

    Returns:
        B×T×R int64 positions, where R is `width`, or U + 1 if that is less.

    >>> prune_ranges(torch.zeros(1, 2, 3, 2), [2], [2], 2).tolist()
    [[[0, 1], [1, 2]]]
    """
    checks.check_scores("occupancy", occupancy, (4,), "B×T×(U+1)×2")
    (batch, max_frames, nodes, kinds), device = occupancy.shape, occupancy.device
    if kinds != 2 or nodes == 0:
        raise ValueError(f"occupancy must be B×T×(U+1)×2, but has shape {tuple(occupancy.shape)}")
    if (width := checks.as_int("width", width)) < 2:
        raise ValueError(f"width is {width}, but must be 2 or more, or no label could be emitted")
    given = {"logit_lengths": (logit_lengths, max_frames), "target_lengths": (target_lengths, nodes - 1)}
    lengths = {name: checks.as_lengths(name, values, batch) for name, (values, _) in given.items()}
    if checks.may_sync(occupancy, validate):
        checks.check_within(*((name, lengths[name], most, "occupancy") for name, (_, most) in given.items()))
    frames, labels = (checks.for_kernels(name, values, device).long()[:, None] for name, values in lengths.items())
    width, t = min(width, nodes), torch.arange(max_frames, device=device)
    last, (blanks, emissions) = (labels - width + 1).clamp(0, nodes - width), occupancy.detach().unbind(3)
    inside = blanks.unfold(2, width, 1).sum(3) - torch.nn.functional.pad(emissions[:, :, : nodes - width], (1, 0))
    allowed = torch.arange(nodes - width + 1, device=device) <= last[:, None]
    starts = torch.where(t >= frames - 1, last, torch.where(allowed, inside, -torch.inf).argmax(2))
    reach = (width - 1) * t
    starts = (_from_the_end(_from_the_end(starts, "cummin") - reach, "cummax") + reach).minimum(reach)
    return starts[..., None] + torch.arange(width, device=device)


def prune(
    encoder_out: Tensor, predictor_out: Tensor, ranges: Tensor, *, validate: bool = True
) -> tuple[Tensor, Tensor]:
    """The joiner's two inputs at the nodes of `ranges`, each B×T×R×H. The first is a view that copies nothing.

    Without `validate`, a position that `predictor_out` lacks takes the nearest that it has.

    >>> [each.shape for each in prune(torch.zeros(1, 2, 8), torch.zeros(1, 3, 8), torch.tensor([[[0, 1], [1, 2]]]))]
    [torch.Size([1, 2, 2, 8]), torch.Size([1, 2, 2, 8])]
    """
    transducers.check_pair(("encoder_out", "predictor_out"), encoder_out, predictor_out, None)
    ranges, (batch, nodes, size) = as_ranges(ranges, encoder_out), predictor_out.shape
    positions = ranges.clamp(0, nodes - 1)
    if checks.may_sync(encoder_out, validate) and not torch.equal(positions, ranges):
        b, t, r = (positions != ranges).nonzero()[0].tolist()
        raise ValueError(f"ranges[{b}, {t}, {r}] is {ranges[b, t, r]}, but predictor_out has {nodes} positions")
    rows = positions + nodes * torch.arange(batch, device=ranges.device)[:, None, None]
    # An embedding's gradient has the same bits each time, and that of `gather` does not.
    gathered = torch.nn.functional.embedding(rows, predictor_out.reshape(batch * nodes, size))
    return encoder_out[:, :, None].expand(-1, -1, ranges.shape[2], -1), gathered


def pruned_rnnt_loss(
    logits: Tensor,
    targets: IntsLike,
    ranges: Tensor,
    logit_lengths: IntsLike,
    target_lengths: IntsLike,
    blank: int = -1,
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
        validate: also warns of an utterance with more than (R − 1)·T labels, which has no path.

    >>> pruned_rnnt_loss(torch.zeros(1, 2, 2, 5), [[1, 2]], torch.tensor([[[0, 1], [1, 2]]]), [2], [2])  # 4 ln 5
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
    kept = Ranges.of(ranges, lattice, ready, width)
    positions = kept.positions[..., :1].clamp(0, nodes) + torch.arange(width, device=scores.device)
    listed = torch.where(positions < nodes, frames[..., None] * nodes + positions, -1).int().flatten()
    options = Options(reduction, bool(zero_infinity), torch.is_grad_enabled() and logits.requires_grad)
    loss, _, scales, *_ = pruned_autograd.forward_operator(
        scores, listed, ready.targets, ready.frames, kept.labels(ready),
        model.blank, model.softmax, model.delay_penalty, model.fastemit, model.clamp, *options,
    )  # fmt: skip
    kept.explain(lattice, ready, scales, model)
    return dispatch.to_input_device(loss, logits)
