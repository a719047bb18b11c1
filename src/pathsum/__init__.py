"""Fast, exact sums and maxima over paths, for PyTorch."""

from pathsum import nn
from pathsum.align.forced import forced_align
from pathsum.align.spans import TokenSpan, merge_tokens
from pathsum.align.transducer import rnnt_align
from pathsum.losses.ctc import ctc_loss, ctc_occupancy
from pathsum.losses.transducer import multiblank_rnnt_loss, rnnt_loss, tdt_loss
from pathsum.search.logsumexp import logsumexp

__version__ = "0.1.0"
__all__ = [
    "TokenSpan",
    "ctc_loss",
    "ctc_occupancy",
    "forced_align",
    "logsumexp",
    "merge_tokens",
    "multiblank_rnnt_loss",
    "nn",
    "rnnt_align",
    "rnnt_loss",
    "tdt_loss",
]
