"""Reading one utterance's lengths and labels, whatever their values."""

import math

from torch import Tensor

from pathsum.kernels.common.cpu.launch import Array, array, step


@step
def inspect_utterance(
    targets: Array, b: int, frames: int, labels: int, max_frames: int, vocabulary: int, blank: int, big_blanks: int
) -> tuple[int, int, int, bool]:
    """Return (frames, labels, repeats, bad). The counts are safe to index with: a bad one has no labels."""
    bad = frames < 0 or frames > max_frames or labels < 0 or labels > targets.shape[1]
    repeats = 0
    for u in range(0 if bad else labels):
        token = targets[b, u]
        bad |= token < 0 or token >= vocabulary or blank - big_blanks <= token <= blank
        repeats += u > 0 and token == targets[b, u - 1]
    return min(max(frames, 0), max_frames), 0 if bad else labels, repeats, bad


def set_alarm_if_bad(alarm: Tensor | None, scales: Array) -> None:
    """A bad utterance has a NaN scale."""
    if alarm is not None and math.isnan(sum(scales.tolist())):
        array(alarm)[0] = 1
