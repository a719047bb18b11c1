"""A joiner of tanh and a linear layer with the RNN-T loss, forward and backward: fused, pruned, and torch's own."""

import torch
from torch.nn.functional import linear

import pathsum
from benchmarks import peers
from benchmarks.measure import ragged, relative_error, require

SHAPE = "B, T, U, V, H"
CASES = {"exact": (30, 400, 90, 500, 512), "pruned": (30, 400, 90, 500, 512), "315 GB": (64, 1000, 300, 8192, 640)}
ON_THE_CPU = (4, 200, 49, 500, 512)
RANGE = 5


def _joined(encoder, predictor, weight, bias):
    return linear((encoder + predictor).tanh(), weight, bias)


def _unfused(loss_of, encoder, predictor, weight, bias, *transcripts):
    return loss_of(_joined(encoder[:, :, None], predictor[:, None], weight, bias), *transcripts, reduction="none")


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


def run(meter, case):
    if case == "315 GB" and not meter.on_gpu:
        return None
    batch, max_frames, width, vocabulary, hidden = shape = CASES[case] if meter.on_gpu else ON_THE_CPU
    like = {"device": meter.device, "dtype": torch.float16 if meter.on_gpu else torch.float32}
    sides = [torch.randn(batch, size, hidden, **like).requires_grad_() for size in (max_frames, width + 1)]
    layer, *projections = (torch.nn.Linear(hidden, vocabulary, **like) for _ in range(3))
    leaves, projections = [*sides, layer.weight, layer.bias], [each.weight for each in projections]
    targets = torch.randint(vocabulary - 1, (batch, width), device=meter.device)
    transcripts = [
        each.int() for each in (targets, ragged(batch, max_frames, meter.device), ragged(batch, width, meter.device))
    ]

    def fused(**options):
        return _step(pathsum.joint_rnnt_loss(*leaves, *transcripts, -1, "none", **options), leaves)

    calls = {"pathsum": fused, "pathsum, no skipping": lambda: fused(skip_negligible=False)}
    if case == "exact" and meter.on_gpu:
        coarse = [each.detach().bfloat16().requires_grad_() for each in leaves]
        calls["pathsum, bfloat16"] = lambda: _step(pathsum.joint_rnnt_loss(*coarse, *transcripts, -1, "none"), coarse)
    if case != "315 GB":
        calls["pathsum's loss, torch's joiner"] = lambda: _step(
            _unfused(pathsum.rnnt_loss, *leaves, *transcripts), leaves
        )
        if torchaudio := peers.torchaudio_functional():
            calls["torchaudio"] = lambda: _step(_unfused(torchaudio.rnnt_loss, *leaves, *transcripts), leaves)
    # The longest utterance, unfused in float64, gives its loss and its share of the encoder's gradient.
    exact = [each.detach().double().requires_grad_() for each in (sides[0][:1], sides[1][:1], *leaves[2:])]
    loss, gradient = _step(_unfused(pathsum.rnnt_loss, *exact, *(each[:1] for each in transcripts)), exact[0])
    errors = {}
    for name, call in calls.items():
        losses, of_encoder, *_ = call()
        errors[name] = relative_error(batch * of_encoder[:1].double(), gradient)
        require(relative_error(losses[:1], loss) < 1e-3 and errors[name] < 0.05, f"{name} on {case}")
    if case == "pruned":
        with torch.no_grad():
            narrow, whole = (_pruned(*leaves, *projections, *transcripts, width=w)[1] for w in (RANGE, width + 1))
        require(relative_error(whole, fused()[0]) < 1e-4, "the pruned loss at full width")
        require(((narrow >= whole) & narrow.isfinite()).all(), "the pruned loss")
        recipes = {
            name: lambda fused=fused: _step(
                _pruned(*leaves, *projections, *transcripts, fused=fused), leaves + projections
            )
            for name, fused in [("pathsum", False), ("pathsum, fused", True)]
        }
        pairs = zip(*(recipe() for recipe in recipes.values()), strict=True)
        require(all(relative_error(a, b.double()) < 0.01 for a, b in pairs), "the two forms of the pruned loss")
        del calls["pathsum"], calls["pathsum, no skipping"], errors["pathsum"]
        calls = recipes | calls
    return meter.row(case, shape, None, calls, errors)
