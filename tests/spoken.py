"""Small scores for the CTC search, written by hand."""

import torch


def spoken(labels, *frames, floor=0.0):
    """1×T×V log-probabilities. A frame is a label, or a dict of labels and their probabilities."""
    probs = torch.full((1, len(frames), len(labels)), floor)
    for t, frame in enumerate(frames):
        for label, prob in ({frame: 1.0} if isinstance(frame, str) else frame).items():
            probs[0, t, labels.index(label)] = prob
    return probs.log()


def log_likelihood(scores, tokens, blank=0):
    """By torch's CTC loss, in float64."""
    call = scores.double().cpu(), torch.tensor(tokens, dtype=torch.long), [len(scores)], [len(tokens)]
    return -torch.nn.functional.ctc_loss(*call, blank, reduction="sum").item()
