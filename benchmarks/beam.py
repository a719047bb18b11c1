"""The beam step on float16 logits, with k = 2K, beside torch's log-softmax, add and top-k, eager and compiled."""

import torch

import pathsum
from benchmarks.measure import relative_error, require
from benchmarks.peers import eager_and_compiled

SHAPE = "B, K, V"
CASES = {"small": (64, 4, 32_128), "large": (128, 5, 256_000)}


def _torch(logits, totals, k):
    scores, places = (logits.log_softmax(-1, dtype=totals.dtype) + totals[..., None]).flatten(1).topk(k)
    return scores, places // logits.shape[2], places % logits.shape[2]


def run(meter, case):
    batch, beams, _ = shape = CASES[case]
    logits, totals = torch.randn(shape, device=meter.device).half(), torch.randn(batch, beams, device=meter.device)
    true = _torch(logits, totals.double(), 2 * beams)[0]
    sides = {"pathsum": pathsum.beam_step} | eager_and_compiled(_torch)
    calls = {name: lambda side=side: side(logits, totals, 2 * beams) for name, side in sides.items()}
    errors = {name: relative_error(call()[0], true) for name, call in calls.items()}
    require(max(errors.values()) < 1e-5, f"the scores on {case}")
    picks = [logits[(torch.arange(batch)[:, None], *calls[name]()[1:])].sort().values for name in ("pathsum", "torch")]
    require((picks[0] == picks[1]).float().mean() > 0.99, f"the picks on {case}")
    return meter.row(case, shape, logits.nbytes, calls, errors)
