"""Fast, exact sums and maxima over paths, for PyTorch."""

from pathsum import nn
from pathsum.align.forced import forced_align
from pathsum.align.spans import TokenSpan, merge_tokens
from pathsum.losses.ctc import ctc_loss, ctc_occupancy

__version__ = "0.1.0"
__all__ = ["TokenSpan", "ctc_loss", "ctc_occupancy", "forced_align", "merge_tokens", "nn"]
