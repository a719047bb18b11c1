"""The host's share: eager calls on input so small that the kernels take next to no time, beside torch's own."""

import statistics
import time

import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

import pathsum
from benchmarks import peers
from benchmarks.measure import require

CASES = ["ctc_loss", "ctc_loss and backward", "rnnt_loss", "forced_align", "logsumexp", "topk", "beam_step"]
TURNS, CALLS_A_TURN = 15, 100


def _sides(case, device):
    """Ours, and torch's or torchaudio's."""
    scores = torch.randn(20, 2, 16, device=device).log_softmax(-1).requires_grad_("backward" in case)
    targets, *lengths = (torch.tensor(each, device=device) for each in ([[1, 2, 3]] * 2, [20, 20], [3, 3]))
    narrow, on_host = [each.int() for each in (targets, *lengths)], [each.cpu() for each in lengths]
    nodes, totals = torch.randn(2, 20, 4, 16, device=device), torch.randn(20, 2, device=device)
    one, target, audio = scores[None, :, 0].contiguous(), targets[:1], peers.torchaudio_functional()
    ctc = (
        lambda: pathsum.ctc_loss(scores, targets, *lengths, from_logits=scores.requires_grad),
        lambda: F.ctc_loss(scores, targets, *on_host),
    )
    return {
        "ctc_loss": ctc,
        "ctc_loss and backward": [lambda loss=loss: torch.autograd.grad(loss(), scores)[0] for loss in ctc],
        "rnnt_loss": (
            lambda: pathsum.rnnt_loss(nodes, targets, *lengths),
            audio and (lambda: audio.rnnt_loss(nodes, *narrow)),
        ),
        "forced_align": (
            lambda: pathsum.forced_align(one, target)[1],
            audio and (lambda: audio.forced_align(one, target)[1]),
        ),
        "logsumexp": (lambda: pathsum.logsumexp(scores, -1), lambda: torch.logsumexp(scores, -1)),
        "topk": (lambda: pathsum.topk(scores, 4)[0], lambda: torch.topk(scores, 4)[0]),
        "beam_step": (
            lambda: pathsum.beam_step(scores, totals, 4)[0],
            lambda: (scores.log_softmax(-1) + totals[..., None]).flatten(1).topk(4)[0],
        ),
    }[case]


def _turn(call, device):
    start = time.perf_counter()
    for _ in range(CALLS_A_TURN):
        call()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / CALLS_A_TURN


def _launches(call):
    """Kernels and copies. None if the profiler is refused."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        _turn(call, torch.device("cuda"))
    return round(sum(e.device_type == torch.autograd.DeviceType.CUDA for e in trace.events()) / CALLS_A_TURN) or None


def rows(device, cases):
    found = []
    for case in cases:
        ours, peer = _sides(case, device)
        if peer is None:
            continue
        require(torch.allclose(ours(), peer(), atol=1e-4), case)
        turns = [[_turn(side, device) for side in (ours, peer)] for _ in range(TURNS)]
        medians = map(statistics.median, zip(*turns, strict=True))
        found.append({"case": case, **dict(zip(("seconds", "peer_seconds"), medians, strict=True))})
    for row in found if device.type == "cuda" else []:  # Once the profiler has run, launches stay slower.
        row["launches"] = _launches(_sides(row["case"], device)[0])
    return found
