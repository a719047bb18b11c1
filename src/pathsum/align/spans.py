"""From a path's frames to the spans of its labels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pathsum._core import checks


@dataclass
class TokenSpan:
    """A label, its frames from `start` up to but not including `end`, and their mean score."""

    token: int
    start: int
    end: int
    score: float

    def __len__(self) -> int:
        return self.end - self.start


def merge_tokens(tokens: Tensor, scores: Tensor, blank: int = 0) -> list[TokenSpan]:
    """Merge one utterance's runs of equal tokens, and drop blanks and padding (−1).

    Args:
        tokens: the path's T tokens, a row of `forced_align`'s first result.
        scores: T scores. Pass `scores.exp()` for mean probabilities.
        blank: the blank's index, counted from the start.

    >>> merge_tokens(torch.tensor([0, 7, 7, 0, 7, -1]), torch.tensor([1, 0.5, 1, 1, 0.25, 0]))
    [TokenSpan(token=7, start=1, end=3, score=0.75), TokenSpan(token=7, start=4, end=5, score=0.25)]
    """
    if not isinstance(tokens, Tensor) or not isinstance(scores, Tensor):
        raise TypeError("tokens and scores must be tensors")
    if tokens.dim() != 1 or tokens.shape != scores.shape:
        raise ValueError(
            "tokens and scores must be one utterance's, each of T entries, "
            f"but have shapes {tuple(tokens.shape)} and {tuple(scores.shape)}"
        )
    if tokens.is_floating_point():
        raise TypeError(f"tokens must hold integers, not {tokens.dtype}")
    if checks.as_int("blank", blank) < 0:
        raise ValueError(f"blank is {blank}, but tokens do not tell the vocabulary's size: count it from the start")
    labels, runs, counts = tokens.cpu().long().unique_consecutive(return_inverse=True, return_counts=True)
    sums = torch.zeros_like(labels, dtype=torch.float64).index_add_(0, runs, scores.detach().cpu().double())
    ends = counts.cumsum(0)
    kept = (labels != blank) & (labels >= 0)
    columns = (column[kept].tolist() for column in (labels, ends - counts, ends, sums / counts))
    return [TokenSpan(*span) for span in zip(*columns, strict=True)]
