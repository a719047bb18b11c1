"""The transducer losses, forward and backward from logits, beside torchaudio and NeMo."""

from functools import partial

import torch

import pathsum
from benchmarks import peers
from benchmarks.measure import Destructive, ragged, relative_error, require
from tests.reference.transducer import loss_and_gradient

SHAPE = "B, T, U, V"
SHAPES = {
    "char": (32, 400, 150, 32),
    "bpe": (30, 400, 90, 500),
    "wide": (16, 250, 60, 4096),
    "odd char": (9, 611, 257, 129),
    "odd bpe": (24, 188, 67, 1025),
}
CPU_BATCH = 4
CPU_BPE = (CPU_BATCH, 200, 49, 500)
CASES = {
    "char": ("char", torch.float32, {}),
    "bpe": ("bpe", torch.float32, {}),
    "bpe, float16": ("bpe", torch.float16, {}),
    "wide": ("wide", torch.float32, {}),
    "wide, float16": ("wide", torch.float16, {}),
    "odd char": ("odd char", torch.float32, {}),
    "odd char, float16": ("odd char", torch.float16, {}),
    "odd bpe": ("odd bpe", torch.float32, {}),
    "odd bpe, float16": ("odd bpe", torch.float16, {}),
    "multi-blank bpe": ("bpe", torch.float32, {"big_blanks": (2, 4, 8)}),
    "TDT bpe": ("bpe", torch.float32, {"durations": (0, 1, 2, 3, 4)}),
}


def _ours(big_blanks=(), durations=(), **options):
    if durations:
        return pathsum.nn.TDTLoss(durations, reduction="sum", **options)
    if big_blanks:
        return pathsum.nn.MultiblankRNNTLoss(big_blanks, reduction="sum", **options)
    return pathsum.nn.RNNTLoss(reduction="sum", **options)


def _nemo(nemo, blank, big_blanks=(), durations=()):
    if durations:
        return nemo.TDTLossNumba(blank, list(durations), reduction="sum")
    if big_blanks:
        return nemo.MultiblankRNNTLossNumba(blank, list(big_blanks), reduction="sum")
    return nemo.RNNTLossNumba(blank, reduction="sum")


def _step(loss_of, logits, *transcripts):
    loss = loss_of(logits, *transcripts).sum()
    return loss.detach(), torch.autograd.grad(loss, logits)[0]


def _step_of_two(loss_of, pair, *transcripts):
    loss = loss_of(pair, *transcripts)
    return loss.detach(), torch.autograd.grad(loss, pair)


def run(meter, case):
    size, dtype, variant = CASES[case]
    shape, device = SHAPES[size], meter.device
    if not meter.on_gpu:
        if size not in ("char", "bpe") or dtype != torch.float32:
            return None
        shape = CPU_BPE if size == "bpe" else (CPU_BATCH, *shape[1:])
    batch, max_frames, width, vocabulary = shape
    columns = vocabulary + len(variant.get("durations", ()))
    logits = torch.randn(batch, max_frames, width + 1, columns, device=device, dtype=dtype, requires_grad=True)
    targets = torch.randint(vocabulary - 4, (batch, width), device=device)
    frames, labels = ragged(batch, max_frames, device), ragged(batch, width, device)
    wide = targets, frames, labels
    sides = {"pathsum": (_ours(**variant), logits, *wide)}
    if not variant and (torchaudio := peers.torchaudio_functional()):
        narrow = [part.int() for part in wide]
        sides["torchaudio"] = (lambda *call: torchaudio.rnnt_loss(*call, reduction="none").float(), logits, *narrow)
    if meter.on_gpu and dtype == torch.float32 and (nemo := peers.nemo_transducers()):
        sides["NeMo"] = (_nemo(nemo, vocabulary - 1, **variant), logits, *wide)

    b = int((frames * labels).argmin())  # The reference is slow.
    checked = (b, slice(int(frames[b])), slice(int(labels[b]) + 1))
    utterance = logits.detach()[checked].cpu().double().numpy(), targets[b, : labels[b]].tolist()
    true_gradient = torch.from_numpy(loss_and_gradient(*utterance, -1, **variant)[1])
    our_loss, our_gradient = _step(*sides["pathsum"])
    errors = {}
    for name, side in sides.items():
        loss, gradient = _step(*side)
        errors[name] = relative_error(gradient[checked].cpu(), true_gradient)
        rounding = torch.finfo(dtype).eps
        require(relative_error(loss, our_loss) < 1e-5 + rounding, f"{name}'s loss on {case}")
        require(errors[name] < (2e-5 + rounding if name == "pathsum" else 5e-2), f"{name}'s gradient on {case}")
    calls = {name: lambda side=side: _step(*side) for name, side in sides.items()}
    if case == "bpe":
        spare, in_place = logits * 1, _ours(inplace=True)
        call = Destructive(lambda: _step(in_place, spare, *wide), lambda: spare.data.copy_(logits.data))
        require(torch.equal(call()[1], our_gradient), f"the gradient in place on {case}")
        errors["pathsum in place"] = errors["pathsum"]
        calls = {"pathsum": calls.pop("pathsum"), "pathsum in place": call, **calls}
    if "durations" in variant:
        pair = [part.contiguous().requires_grad_() for part in logits.detach().split(vocabulary, -1)]
        call = partial(_step_of_two, _ours(**variant), pair, *wide)
        gradient = torch.cat([part[checked] for part in call()[1]], -1)
        errors["pathsum, two tensors"] = relative_error(gradient.cpu(), true_gradient)
        require(errors["pathsum, two tensors"] < 2e-5, f"the gradient of two tensors on {case}")
        calls = {"pathsum": calls.pop("pathsum"), "pathsum, two tensors": call, **calls}
    live = (frames * (labels + 1)).sum().item() * columns * logits.element_size()
    return meter.row(case, shape, 2 * live + logits.nbytes, calls, errors)
