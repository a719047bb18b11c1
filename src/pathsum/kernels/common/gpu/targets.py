"""Reading one utterance's lengths and labels, whatever their values."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def inspect_utterance(
    row: tl.tensor, frames: tl.tensor, labels: tl.tensor,
    max_frames: tl.tensor, width: tl.tensor, vocabulary: tl.tensor, blank: tl.tensor,
    big_blanks: tl.tensor, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Return (frames, labels, repeats, bad). The counts are safe to index with: a bad one has no labels."""
    bad = (frames < 0) | (frames > max_frames) | (labels < 0) | (labels > width)
    labels = tl.where(bad, 0, labels).to(tl.int32)
    wrong = tl.zeros([BLOCK], tl.int32)
    repeats = tl.zeros([BLOCK], tl.int32)
    for first in range(0, labels, BLOCK):
        u = first + tl.arange(0, BLOCK)
        token = tl.load(row + u, u < labels, 0)
        is_blank = (token >= blank - big_blanks) & (token <= blank)
        wrong |= ((u < labels) & ((token < 0) | (token >= vocabulary) | is_blank)).to(tl.int32)
        repeats += (token == tl.load(row + u - 1, (u > 0) & (u < labels), -1)).to(tl.int32)
    bad |= tl.max(wrong) > 0
    frames = tl.minimum(tl.maximum(frames, 0), max_frames).to(tl.int32)
    return frames, tl.where(bad, 0, labels), tl.sum(repeats), bad


def alarm_address(word: Tensor | None) -> int:
    return 0 if word is None else word.data_ptr()


@triton.jit
def ring_if(bad: tl.tensor, alarm: tl.tensor) -> None:
    """Set the word of an `Alarm`, by its `alarm_address`."""
    tl.store(alarm.to(tl.int64).to(tl.pointer_type(tl.int32)), 1, bad & (alarm != 0))
