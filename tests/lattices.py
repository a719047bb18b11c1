"""Seeded random batches for the transducers, and one way to call every variant."""

import torch

import pathsum
from tests.batches import Batch, batch_of

VARIANTS = {
    "rnnt": {},
    "multiblank": {"big_blanks": (2, 4), "sigma": 0.05},
    "tdt": {"durations": (0, 1, 3), "sigma": 0.05},
}


def lattice_of(frames, labels, vocabulary, variant=None, dtype=torch.float32, spread=1.0, blank=-1):
    """Logits of B×T×(U+1)×columns, with NaN in the padding, and labels clear of every blank."""
    big_blanks, durations = (len((variant or {}).get(key, ())) for key in ("big_blanks", "durations"))
    lowest = blank % vocabulary - big_blanks
    batch = batch_of(frames, labels, vocabulary - big_blanks, lowest)
    logits = spread * torch.randn(
        len(frames), max(frames), max(labels) + 1, vocabulary + durations, dtype=torch.float64
    )
    for b, (frame_count, label_count) in enumerate(zip(frames, labels, strict=True)):
        logits[b, frame_count:] = logits[b, :, label_count + 1 :] = torch.nan
    return Batch(logits.to(dtype), batch.targets + big_blanks * (batch.targets > lowest), *batch[2:4], blank)


def utterances(batch):
    return [(logits[:, : len(target) + 1], target) for logits, target in batch.utterances()]


def loss_of(logits, targets, frames, labels, blank=-1, *, big_blanks=None, durations=None, softmax=True, **options):
    call = (logits, targets, frames, labels)
    if durations is not None:
        return pathsum.tdt_loss(*call, durations, blank, **options)
    if big_blanks is not None:
        return pathsum.multiblank_rnnt_loss(*call, big_blanks, blank, **options)
    return pathsum.rnnt_loss(*call, blank, fused_log_softmax=softmax, **options)


def run(batch, weights=None, **options):
    """Each utterance's loss, and the gradient of their weighted sum."""
    logits = batch.scores.detach().requires_grad_()
    losses = loss_of(logits, *batch[1:], reduction="none", **options)
    weights = torch.ones_like(losses) if weights is None else weights.to(losses)
    return losses.detach().cpu(), torch.autograd.grad(losses, logits, weights)[0].cpu()
