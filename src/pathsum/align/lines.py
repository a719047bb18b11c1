"""Alignment with a text that may lack some of the speech, and may hold lines that were never spoken."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pathsum import kernels
from pathsum._core import checks, dispatch
from pathsum.align.spans import TokenSpan
from pathsum.kernels.lines.layout import JUMP, KIND, LINE_GAP, MAY_SKIP, TOKEN, WORD_GAP, Trellis, best_states

MAX_CELLS = 2**43
"""Frames times labels: a day of speech, in letters, has two thirds of this."""

IntArray = NDArray[np.int64]


@dataclasses.dataclass(frozen=True)
class LineAlignment:
    """The best path through a recording's lines."""

    spans: tuple[tuple[TokenSpan, ...], ...]
    """For each line, a span for each of its labels, whose score is their mean probability. A skipped line has none."""
    gaps: tuple[tuple[int, int], ...]
    """Speech that the text lacks: in each gap, its first frame and the frame after its last."""
    score: float
    """The sum of `scores`."""
    scores: Tensor = dataclasses.field(compare=False, repr=False)
    """T, in float64: what the path scores at each frame, penalties included."""

    @property
    def spoken(self) -> tuple[bool, ...]:
        return tuple(map(bool, self.spans))


def _check_label(name: str, label: float, vocabulary: int, blank: int) -> None:
    if label == blank:
        raise ValueError(f"{name} is {blank}, which is the blank")
    if not 0 <= label < vocabulary or label % 1:
        raise ValueError(f"{name} is {label:.15g}, but the vocabulary has {vocabulary} entries (0 to {vocabulary - 1})")


def _labels(name: str, values: checks.IntsLike, vocabulary: int, blank: int) -> IntArray:
    given = checks.as_tensor(name, values).detach().cpu().double().numpy()
    if given.ndim != 1:
        raise ValueError(f"{name} must be a list of labels, but has shape {given.shape}")
    for u in np.flatnonzero((given < 0) | (given >= vocabulary) | (given != given.round()) | (given == blank)):
        _check_label(f"{name}[{u}]", given[u], vocabulary, blank)
    return given.astype(np.int64)


def _lanes(
    labels: IntArray, bounds: IntArray, follows_gap: NDArray[np.bool_], skip_lines: bool, width: int
) -> NDArray[np.int32]:
    count, gaps = len(labels), np.unique(bounds)
    lanes = np.zeros((4, (count // width + 1) * width), np.int32)
    lanes[TOKEN, :count], lanes[MAY_SKIP, 1:count] = labels, labels[1:] != labels[:-1]
    lanes[KIND, :count], lanes[JUMP] = WORD_GAP * follows_gap, -1
    lanes[KIND, gaps] = LINE_GAP
    if skip_lines:
        lanes[JUMP, gaps] = np.append(0, gaps[:-1])
    return lanes


def _fillers(
    scores: Tensor, blank: int, separator: int | None, penalties: tuple[float, float]
) -> tuple[Tensor, Tensor]:
    """What a blank, a gap between words and a gap between lines score at each frame, and what a pause does."""
    best = scores.amax(1)
    if not (is_good := best.isfinite()).all():
        frame = int(is_good.int().argmin())
        raise ValueError(f"log_probs[{frame}] holds NaN or +inf, or nothing but −inf")
    pause = (scores[:, blank] if separator is None else torch.maximum(scores[:, blank], scores[:, separator])).double()
    # Where the best token is the blank or the separator, the pause is at least as good, so neither needs leaving out.
    columns = [scores[:, blank].double(), *(torch.maximum(pause, best.double() - penalty) for penalty in penalties)]
    return torch.nn.functional.pad(torch.stack(columns, 1), (0, 0, 0, 1)), pause


def _result(
    states: IntArray, path_scores: Tensor, is_speech: NDArray[np.bool_], labels: IntArray, bounds: IntArray
) -> LineAlignment:
    scores = path_scores.cpu().numpy()
    starts = np.flatnonzero(np.diff(states, prepend=-1))
    ends, is_label = np.append(starts[1:], len(states)), states[starts] % 2 == 1
    with np.errstate(over="ignore"):
        means = np.add.reduceat(np.exp(scores), starts) / (ends - starts)
    lanes = states[starts[is_label]] // 2
    columns = (labels[lanes], starts[is_label], ends[is_label], means[is_label])
    spans = tuple(itertools.starmap(TokenSpan, zip(*(column.tolist() for column in columns), strict=True)))
    # Gaps that only skipped lines separate are one gap.
    speech = np.flatnonzero(is_speech)
    stretch = np.searchsorted(starts[is_label], speech)
    firsts, lasts = speech[np.diff(stretch, prepend=-1) > 0], speech[np.diff(stretch, append=len(spans) + 1) > 0]
    return LineAlignment(
        tuple(spans[a:b] for a, b in itertools.pairwise(np.searchsorted(lanes, bounds).tolist())),
        tuple(zip(firsts.tolist(), (lasts + 1).tolist(), strict=True)),
        math.fsum(scores.tolist()),
        path_scores,
    )


def align_lines(
    log_probs: Tensor,
    lines: Sequence[Tensor | Sequence[int]],
    blank: int = 0,
    *,
    separator: int | None = None,
    word_starts: Sequence[int] = (),
    gap_penalty: float = 3.0,
    word_gap_penalty: float = 4.0,
    skip_lines: bool = True,
) -> LineAlignment:
    """The best CTC path through one recording's lines, where gaps take the speech that the text lacks.

    A gap stands in place of the blank before and after each line, and of the blank between words. At each frame it
    scores max(blank, separator, best token − penalty). The search is exact, in time that grows with frames × labels.

    Args:
        log_probs: T×V scores. They may hold −inf, but not for a whole frame.
        lines: each line's labels, with the separator between its words if the model has one.
        blank: the blank's index; a negative one counts from the end.
        separator: the token between words. A gap follows each one.
        word_starts: the tokens that begin a word, for a model without a separator. A gap precedes each one.
        gap_penalty: what a frame of speech costs between lines. Lower values skip more lines.
        word_gap_penalty: what it costs between words.
        skip_lines: let the path leave out any lines, for nothing but a frame in a gap.

    >>> probs = torch.tensor([[0.01, 0.98, 0.01, 0.0], [1.0, 0.0, 0.0, 0.0], [0.0, 0.0, 0.0, 1.0]])
    >>> found = align_lines(probs.log(), [[1], [2, 1]])
    >>> found.spoken, found.spans[0][0].start, found.gaps
    ((True, False), 0, ((2, 3),))
    """
    checks.check_scores("log_probs", log_probs, (2,), "T×V")
    frames, vocabulary = log_probs.shape
    blank = checks.blank_index(blank, vocabulary)
    if separator is not None:
        _check_label("separator", separator := checks.as_int("separator", separator), vocabulary, blank)
    penalties = (
        checks.as_float("word_gap_penalty", word_gap_penalty),
        checks.as_float("gap_penalty", gap_penalty),
    )
    parts = [_labels(f"lines[{k}]", line, vocabulary, blank) for k, line in enumerate(lines)]
    labels, bounds = np.concatenate([np.zeros(0, np.int64), *parts]), np.cumsum([0, *map(len, parts)])
    follows_gap = np.isin(labels, _labels("word_starts", word_starts, vocabulary, blank))
    follows_gap[1:] |= labels[:-1] == separator
    if not skip_lines and (needed := len(labels) + int((labels[1:] == labels[:-1]).sum())) > frames:
        raise ValueError(f"log_probs has {frames} frames, but the lines need {needed} if none is skipped")
    if frames * len(labels) > MAX_CELLS:
        raise ValueError(f"{frames:,} frames by {len(labels):,} labels is more than 2**43: split the recording")
    if frames == 0:
        return LineAlignment(((),) * len(parts), (), 0.0, log_probs.new_zeros(0, dtype=torch.float64))

    scores = dispatch.to_backend(log_probs.detach())
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32)).contiguous()
    backend = kernels.load("lines", scores.device)
    fillers, pause = _fillers(scores, blank, separator, penalties)
    lanes = torch.from_numpy(_lanes(labels, bounds, follows_gap, skip_lines, backend.TILE_LANES)).to(scores.device)
    states = best_states(backend, Trellis(scores, fillers, lanes), len(labels)).long()
    tokens, kinds, is_label = lanes[TOKEN][states // 2].long(), lanes[KIND][states // 2].long(), states % 2 == 1
    path_scores = torch.where(
        is_label, scores.gather(1, tokens[:, None])[:, 0], fillers.gather(1, kinds[:, None])[:, 0]
    )
    is_speech = (states % 2 == 0) & (path_scores > pause)
    return _result(states.cpu().numpy(), path_scores, is_speech.cpu().numpy(), labels, bounds)
