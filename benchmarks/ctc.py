"""CTC forward and backward from float32 logits, beside torch and cuDNN."""

import torch
import torch.nn.functional as F

import pathsum
from benchmarks.measure import ragged, relative_error, require

SHAPE = "B, T, V, L"
CASES = {
    "char": (32, 750, 32, 200),
    "bpe": (64, 400, 1024, 80),
    "wide": (32, 400, 8192, 60),
    "long": (8, 4000, 512, 1000),
}


def _ours(logits, *transcripts):
    loss = pathsum.ctc_loss(logits, *transcripts, from_logits=True)
    return loss.detach(), torch.autograd.grad(loss, logits)[0]


def _torch(logits, *transcripts):
    loss = F.ctc_loss(logits.log_softmax(-1), *transcripts)
    return loss.detach(), torch.autograd.grad(loss, logits)[0]


def run(meter, case):
    batch, max_frames, vocabulary, width = CASES[case]
    device = meter.device
    logits = torch.randn(max_frames, batch, vocabulary, device=device, requires_grad=True)
    targets = torch.randint(1, vocabulary, (batch, width), device=device)
    frames, labels = ragged(batch, max_frames, device), ragged(batch, width, device)
    # Each side gets its lengths where it wants them: torch reads them on the host.
    sides = {"pathsum": (_ours, targets, frames, labels), "torch": (_torch, targets, frames.cpu(), labels.cpu())}
    if meter.on_gpu and width < 256:
        # torch picks cuDNN only for full-length inputs and concatenated int32 targets on the host.
        joined = targets[torch.arange(width, device=device) < labels[:, None]].int().cpu()
        full = [max_frames] * batch
        require(torch._use_cudnn_ctc_loss(logits, joined, full, labels.tolist(), 0), "cuDNN refuses this input")
        sides["cuDNN"] = (_torch, joined, full, labels.tolist())
    errors = {}
    for name, (function, *transcripts) in sides.items():
        true_loss, true_gradient = _torch(logits.detach().double().requires_grad_(), targets, *transcripts[1:])
        loss, gradient = function(logits, *transcripts)
        errors[name] = relative_error(gradient, true_gradient)
        require(relative_error(loss, true_loss) < 1e-5, f"{name}'s loss on {case}")
        require(errors[name] < (2e-5 if name == "pathsum" else 5e-2), f"{name}'s gradient on {case}")
    calls = {name: lambda side=side: side[0](logits, *side[1:]) for name, side in sides.items()}
    return meter.row(case, CASES[case], 2 * 4 * vocabulary * frames.sum().item() + logits.nbytes, calls, errors)
