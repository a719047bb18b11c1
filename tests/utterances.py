"""Scores of a model that hears a given text perfectly."""

import torch

LETTERS = ["<blk>", "|", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ'"]
FRAME_SECONDS = 0.02


def hearing(tokens, names=LETTERS, space="|"):
    """Each token takes a frame and is followed by two of blank. A full stop is a second of blank."""
    path = [0] * 10
    for token in tokens:
        path += [0] * 50 if token == "." else [names.index(space if token == " " else token), 0, 0]
    return (12.0 * torch.eye(len(names))[path + [0] * 10]).log_softmax(1)


def aligned(said, written, refine_edges=False, **options):
    from pathsum import speech

    scores = hearing(said.upper())
    return speech.align_emissions(scores, written, LETTERS, FRAME_SECONDS, refine_edges=refine_edges, **options)
