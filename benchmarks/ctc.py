"""CTC forward and backward from float32 logits, beside torch and cuDNN."""

from functools import partial

import torch
import torch.nn.functional as F

import pathsum
from benchmarks.measure import ragged, relative_error, require

SHAPE = "B, T, V, L"
CHAR = (32, 750, 32, 200)
CASES = {
    "char": (CHAR, "padded"),
    "char, concatenated": (CHAR, "concatenated"),
    "char, concatenated, lengths on the host": (CHAR, "host lengths"),
    "char, as transformers calls it": (CHAR, "transformers"),
    "one utterance, as transformers calls it": ((1, *CHAR[1:]), "transformers"),
    "bpe": ((64, 400, 1024, 80), "padded"),
    "wide": ((32, 400, 8192, 60), "padded"),
    "long": ((8, 4000, 512, 1000), "padded"),
}


def _ours(logits, *transcripts):
    return pathsum.ctc_loss(logits, *transcripts, from_logits=True)


def _torch(logits, *transcripts):
    return F.ctc_loss(logits.log_softmax(-1), *transcripts)


def _as_transformers(ctc_loss, logits, labels, frames):
    """As `Wav2Vec2ForCTC` does: B×T×V logits, and labels padded with −100."""
    is_label = labels >= 0
    log_probs = F.log_softmax(logits, -1, dtype=torch.promote_types(logits.dtype, torch.float32)).transpose(0, 1)
    with torch.backends.cudnn.flags(enabled=False):
        return ctc_loss(log_probs, labels.masked_select(is_label), frames, is_label.sum(-1))


def _step(logits, loss_of, *transcripts):
    loss = loss_of(logits, *transcripts)
    return loss.detach(), torch.autograd.grad(loss, logits)[0]


def _sides(form, logits, targets, frames, labels):
    """Each side's loss, and its arguments after the logits."""
    is_label = torch.arange(targets.shape[1], device=targets.device) < labels[:, None]
    if form == "transformers":
        call = targets.masked_fill(~is_label, -100), frames
        losses = {"pathsum": pathsum.ctc_loss, "torch": F.ctc_loss}
        return {name: (partial(_as_transformers, loss), *call) for name, loss in losses.items()}
    given, on_host = targets if form == "padded" else targets[is_label], (frames.cpu(), labels.cpu())
    # torch always gets its lengths where it reads them: on the host.
    sides = {
        "pathsum": (_ours, given, *(on_host if form == "host lengths" else (frames, labels))),
        "torch": (_torch, given, *on_host),
    }
    if logits.is_cuda and form == "padded" and targets.shape[1] < 256:
        # torch picks cuDNN only for full-length inputs and concatenated int32 targets on the host.
        call = targets[is_label].int().cpu(), [len(logits)] * len(labels), labels.tolist()
        require(torch._use_cudnn_ctc_loss(logits, *call, 0), "cuDNN refuses this input")
        sides["cuDNN"] = (_torch, *call)
    return sides


def run(meter, case):
    (shape, form), device = CASES[case], meter.device
    if form == "host lengths" and not meter.on_gpu:
        return None
    batch, max_frames, vocabulary, width = shape
    axes = (batch, max_frames) if form == "transformers" else (max_frames, batch)
    logits = torch.randn(*axes, vocabulary, device=device, requires_grad=True)
    targets = torch.randint(1, vocabulary, (batch, width), device=device)
    frames, labels = ragged(batch, max_frames, device), ragged(batch, width, device)
    sides, errors = _sides(form, logits, targets, frames, labels), {}
    for name, side in sides.items():
        exact = (_torch, targets, *side[2:]) if name == "cuDNN" else sides["torch"]
        true_loss, true_gradient = _step(logits.detach().double().requires_grad_(), *exact)
        loss, gradient = _step(logits, *side)
        errors[name] = relative_error(gradient, true_gradient)
        require(relative_error(loss, true_loss) < 1e-5, f"{name}'s loss on {case}")
        require(errors[name] < (2e-5 if name == "pathsum" else 5e-2), f"{name}'s gradient on {case}")
    calls = {name: partial(_step, logits, *side) for name, side in sides.items()}
    return meter.row(case, shape, 2 * 4 * vocabulary * frames.sum().item() + logits.nbytes, calls, errors)
