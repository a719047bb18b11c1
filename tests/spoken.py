"""Small scores and language models for the CTC search."""

import torch


def spoken(labels, *frames, floor=0.0):
    """1×T×V log-probabilities. A frame is a label, or a dict of labels and their probabilities."""
    probs = torch.full((1, len(frames), len(labels)), floor)
    for t, frame in enumerate(frames):
        for label, prob in ({frame: 1.0} if isinstance(frame, str) else frame).items():
            probs[0, t, labels.index(label)] = prob
    return probs.log()


def write_arpa(path, unigrams, bigrams):
    lines = ["\\data\\", f"ngram 1={len(unigrams)}", f"ngram 2={len(bigrams)}", "", "\\1-grams:"]
    lines += [*(f"{score}\t{word}\t-0.25" for word, score in unigrams.items()), "", "\\2-grams:"]
    lines += [*(f"{score}\t{words}" for words, score in bigrams.items()), "", "\\end\\", ""]
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


def log_likelihood(scores, tokens, blank=0):
    """By torch's CTC loss, in float64."""
    call = scores.double().cpu(), torch.tensor(tokens, dtype=torch.long), [len(scores)], [len(tokens)]
    return -torch.nn.functional.ctc_loss(*call, blank, reduction="sum").item()
