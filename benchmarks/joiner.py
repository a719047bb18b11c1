"""A joiner of tanh and a linear layer with the RNN-T loss, forward and backward: fused, pruned, and torch's own."""

from contextlib import nullcontext

import torch
from torch.nn.functional import linear

import pathsum
from benchmarks import peers
from benchmarks.measure import ragged, relative_error, require

SHAPE = "B, T, U, V, H"
ROUND = {"1,024": (32, 188, 67, 1024, 640), "8,192": (16, 188, 67, 8192, 640)}
PRECISIONS = {"bfloat16": torch.bfloat16, "float16": torch.float16, "autocast": torch.float32}
"""Of the layer. Autocast is to bfloat16."""
CASES = {"exact": (30, 400, 90, 500, 512), "pruned": (30, 400, 90, 500, 512), "315 GB": (64, 1000, 300, 8192, 640)}
CASES |= {f"{size} tokens, {precision}": shape for size, shape in ROUND.items() for precision in PRECISIONS}
UNFUSED = "pathsum's loss, torch's joiner"
ON_THE_CPU = (4, 200, 49, 500, 512)
RANGE = 5


def _joined(encoder, predictor, weight, bias):
    return linear((encoder + predictor).tanh(), weight, bias)


def unfused(loss_of, encoder, predictor, weight, bias, *transcripts, **options):
    return loss_of(_joined(encoder[:, :, None], predictor[:, None], weight, bias), *transcripts, **options)


def _pruned(encoder, predictor, weight, bias, to_am, to_lm, targets, *lengths, width=RANGE, fused=False):
    """Every step of icefall's recipe, from the projections on. Returns the two losses."""
    simple, occupancy = pathsum.simple_rnnt_loss(
        linear(encoder, to_am), linear(predictor, to_lm), targets, *lengths,
        blank=-1, reduction="none", lm_only_scale=0.25, return_occupancy=True,
    )  # fmt: skip
    ranges = pathsum.prune_ranges(occupancy, *lengths, width)
    if fused:
        pruned = pathsum.joint_rnnt_loss(encoder, predictor, weight, bias, targets, *lengths, -1, "none", ranges=ranges)
    else:
        logits = _joined(*pathsum.prune(encoder, predictor, ranges), weight, bias)
        pruned = pathsum.pruned_rnnt_loss(logits, targets, ranges, *lengths, -1, "none")
    return torch.stack([0.5 * simple, pruned])


def _step(losses, leaves):
    """The losses, and the gradients of their mean."""
    return losses.detach().float(), *torch.autograd.grad(losses.float().mean(), leaves)


def _problem(device, shape, dtype):
    """The joiner's four inputs, the simple loss's two projections, and the transcripts."""
    (batch, max_frames, width, vocabulary, hidden), like = shape, {"device": device, "dtype": dtype}
    sides = [torch.randn(batch, size, hidden, **like).requires_grad_() for size in (max_frames, width + 1)]
    layer, *projections = (torch.nn.Linear(hidden, vocabulary, **like) for _ in range(3))
    targets = torch.randint(vocabulary - 1, (batch, width), device=device)
    transcripts = [each.int() for each in (targets, ragged(batch, max_frames, device), ragged(batch, width, device))]
    return [*sides, layer.weight, layer.bias], [each.weight for each in projections], transcripts


def _exact_calls(case, leaves, transcripts):
    """Under autocast the encoder's and the predictor's outputs come in its type, as from a model."""
    autocasts = case.endswith("autocast")
    inputs = [each.detach().bfloat16().requires_grad_() for each in leaves[:2]] + leaves[2:] if autocasts else leaves

    def call_of(function, *arguments, **options):
        def call():
            with torch.autocast("cuda", torch.bfloat16) if autocasts else nullcontext():
                losses = function(*arguments, *inputs, *transcripts, blank=-1, reduction="none", **options)
            return _step(losses, inputs)

        return call

    calls = {"pathsum": call_of(pathsum.joint_rnnt_loss)}
    if case == "exact":
        calls["pathsum, no skipping"] = call_of(pathsum.joint_rnnt_loss, skip_negligible=False)
    if case != "315 GB":
        calls[UNFUSED] = call_of(unfused, pathsum.rnnt_loss)
    if case in ("exact", "pruned") and (torchaudio := peers.torchaudio_functional()):
        calls["torchaudio"] = call_of(unfused, torchaudio.rnnt_loss)
    return calls


def _errors(case, calls, leaves, transcripts):
    """The longest utterance, unfused in float64, gives its loss and its share of the encoder's gradient."""
    exact = [each.detach().double().requires_grad_() for each in (leaves[0][:1], leaves[1][:1], *leaves[2:])]
    loss, gradient = _step(unfused(pathsum.rnnt_loss, *exact, *(each[:1] for each in transcripts)), exact[0])
    errors = {}
    for name, call in calls.items():
        losses, of_encoder, *_ = call()
        errors[name] = relative_error(len(losses) * of_encoder[:1].double(), gradient)
        require(relative_error(losses[:1], loss) < 1e-3 and errors[name] < 0.05, f"{name} on {case}")
    if UNFUSED in calls:
        pairs = zip(calls["pathsum"](), calls[UNFUSED](), strict=True)
        require(all(relative_error(a, b.double()) < 0.05 for a, b in pairs), f"the other gradients on {case}")
    return errors


def _recipes(leaves, projections, transcripts, exact_losses):
    with torch.no_grad():
        widths = RANGE, leaves[1].shape[1]
        narrow, whole = (_pruned(*leaves, *projections, *transcripts, width=width)[1] for width in widths)
    require(relative_error(whole, exact_losses) < 1e-4, "the pruned loss at full width")
    require(((narrow >= whole) & narrow.isfinite()).all(), "the pruned loss")
    recipes = {
        name: lambda fused=fused: _step(_pruned(*leaves, *projections, *transcripts, fused=fused), leaves + projections)
        for name, fused in [("pathsum", False), ("pathsum, fused", True)]
    }
    pairs = zip(*(recipe() for recipe in recipes.values()), strict=True)
    require(all(relative_error(a, b.double()) < 0.01 for a, b in pairs), "the two forms of the pruned loss")
    return recipes


def run(meter, case):
    if not meter.on_gpu and case not in ("exact", "pruned"):
        return None
    dtype = PRECISIONS.get(case.split()[-1], torch.float16) if meter.on_gpu else torch.float32
    shape = CASES[case] if meter.on_gpu else ON_THE_CPU
    leaves, projections, transcripts = _problem(meter.device, shape, dtype)
    calls = _exact_calls(case, leaves, transcripts)
    errors = _errors(case, calls, leaves, transcripts)
    if case == "pruned":
        calls = _recipes(leaves, projections, transcripts, calls.pop("pathsum")()[0]) | calls
        del errors["pathsum"]
    return meter.row(case, shape, None, calls, errors)
