"""Time against size, on shapes and layouts that the other jobs lack. A jump in a line is a cliff."""

import time

import torch
import torch.nn.functional as F

import pathsum
from benchmarks import peers
from benchmarks.measure import relative_error, require

SIZES = {
    "vocabulary": [5, 29, 128, 500, 1025, 4096, 10_001, 32_000, 50_257, 128_256, 256_000],
    "labels": [1, 3, 10, 27, 61, 113, 230, 449, 513, 1001, 1025, 2000],
}
WITH_LENGTHS = ["ctc_loss", "rnnt_loss", "forced_align"]
CASES = [f"{name}, vocabulary" for name in [*WITH_LENGTHS, "logsumexp", "topk", "beam_step"]]
CASES += [f"{name}, labels" for name in WITH_LENGTHS]
PLAIN, ALONE, SKEWED, TRANSPOSED = LAYOUTS = ["batch", "batch 1", "one long among short", "transposed"]
BATCH = {"cuda": 16, "cpu": 4}
ROWS, BEAMS, K = 100, 4, 5
REPEATS, HEAD_START = 4, 6_000_000
"""The head start is in the GPU's cycles."""
LONG_SECONDS = {"cuda": 0.1, "cpu": 2.0}
"""A longer call is timed once. On the CPU, faults on fresh memory can add half a second to any one call."""


class Problem:
    def __init__(self, device, layout, vocabulary=32, labels=None):
        self.device, self.layout, self.vocabulary, self.labels = device, layout, vocabulary, labels
        self.batch = 1 if layout == ALONE else BATCH[device.type]

    def scores(self, *shape):
        if self.layout == TRANSPOSED:
            return torch.randn(*shape[:-1], self.vocabulary, shape[-1], device=self.device).mT
        return torch.randn(*shape, self.vocabulary, device=self.device)

    def transcripts(self, frames, labels):
        """Beside the long utterance, the others have a tenth of its lengths."""
        share = torch.tensor([1] + [10 if self.layout == SKEWED else 1] * (self.batch - 1), device=self.device)
        targets = torch.randint(1, self.vocabulary - 1, (self.batch, labels), device=self.device)
        return targets, -(-frames // share), -(-labels // share)

    def rows(self, each):
        return 1 if self.layout == ALONE else self.batch * each


def _trained(loss_of, logits):
    return lambda: torch.autograd.grad(loss_of(logits), logits)[0]


def ctc_loss(problem):
    labels = problem.labels or 30
    frames = 3 * labels + 10
    logits, given = problem.scores(problem.batch, frames).requires_grad_(), problem.transcripts(frames, labels)
    lengths = [each.cpu() for each in given[1:]]
    return (
        _trained(lambda x: pathsum.ctc_loss(x, *given, from_logits=True, batch_first=True, validate=False), logits),
        _trained(lambda x: F.ctc_loss(x.log_softmax(-1).transpose(0, 1), given[0], *lengths), logits),
    )


def rnnt_loss(problem):
    frames, labels = (100, problem.labels) if problem.labels else (20, 4)
    logits, given = (
        problem.scores(problem.batch, frames, labels + 1).requires_grad_(),
        problem.transcripts(frames, labels),
    )
    narrow, peer = [each.int() for each in given], peers.torchaudio_functional()
    return (
        _trained(lambda x: pathsum.rnnt_loss(x, *given, validate=False), logits),
        _trained(lambda x: peer.rnnt_loss(x.contiguous(), *narrow), logits),
    )


def forced_align(problem):
    labels = problem.labels or 30
    frames = 3 * labels + 10
    scores, given = problem.scores(problem.batch, frames), problem.transcripts(frames, labels)
    peer, targets, lengths = peers.torchaudio_functional(), given[0], torch.stack(given[1:], 1).tolist()

    def one_by_one():
        parts = [(scores[b, None, :t].contiguous(), targets[b, None, :u]) for b, (t, u) in enumerate(lengths)]
        return torch.stack([peer.forced_align(x, y)[1].sum() for x, y in parts])

    return lambda: pathsum.forced_align(scores, *given, validate=False)[1].sum(1), one_by_one


def logsumexp(problem):
    x = problem.scores(problem.rows(ROWS))
    return lambda: pathsum.logsumexp(x, -1), lambda: torch.logsumexp(x, -1)


def topk(problem):
    x = problem.scores(problem.rows(ROWS))
    return lambda: pathsum.topk(x, K)[0], lambda: torch.topk(x, K)[0]


def beam_step(problem):
    logits = problem.scores(problem.rows(ROWS // BEAMS), BEAMS)
    totals = torch.randn(logits.shape[:2], device=problem.device)
    return (
        lambda: pathsum.beam_step(logits, totals, 2 * BEAMS)[0],
        lambda: (logits.log_softmax(-1) + totals[..., None]).flatten(1).topk(2 * BEAMS)[0],
    )


def _once(call, device):
    """On a GPU the launches queue behind a sleep, so the host's time does not count unless the call waits."""
    if device.type == "cpu":
        start = time.perf_counter()
        call()
        return time.perf_counter() - start
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(HEAD_START)
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def _seconds(call, device):
    first = _once(call, device)
    if first > LONG_SECONDS[device.type]:
        return first
    return min(first, *(_once(call, device) for _ in range(REPEATS)))


def rows(device, cases):
    found = []
    for case in cases:
        name, axis = case.split(", ")
        if name in ("rnnt_loss", "forced_align") and not peers.torchaudio_functional():
            continue
        for layout in (each for each in LAYOUTS if each != SKEWED or name in WITH_LENGTHS):
            times = []
            for size in SIZES[axis]:
                ours, peer = globals()[name](Problem(device, layout, **{axis: size}))
                # The peers' float32 recursions lose digits with length.
                require(
                    relative_error(ours(), peer()) < (0.05 if axis == "labels" else 1e-3), f"{case} {size}, {layout}"
                )
                times.append([float(f"{_seconds(side, device):.3g}") for side in (ours, peer)])
            seconds, peer_seconds = zip(*times, strict=True)
            found.append(
                {"case": case, "layout": layout, "sizes": SIZES[axis], "seconds": seconds, "peer_seconds": peer_seconds}
            )
    return found
