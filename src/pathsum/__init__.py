"""Fast, exact sums and maxima over paths, for PyTorch."""

import os.path as _path
import sys as _sys

# These names bring torch, which takes seconds. The `pathsum` command uses none of them, and its help should not wait.
if _path.basename("".join(_sys.argv[:1])) not in ("pathsum", "pathsum.exe"):
    from pathsum import nn, search, wfst
    from pathsum.align.forced import forced_align
    from pathsum.align.lines import LineAlignment, align_lines
    from pathsum.align.spans import TokenSpan, merge_tokens
    from pathsum.align.transducer import rnnt_align
    from pathsum.losses.ctc import ctc_loss, ctc_occupancy
    from pathsum.losses.transducer.full import multiblank_rnnt_loss, rnnt_loss, tdt_loss
    from pathsum.losses.transducer.joint import joint_rnnt_loss
    from pathsum.losses.transducer.pruned import prune, prune_ranges, pruned_rnnt_loss
    from pathsum.losses.transducer.simple import simple_rnnt_loss
    from pathsum.ops.logsumexp import logsumexp
    from pathsum.ops.topk import topk
    from pathsum.search.beam import Hypothesis, beam_search
    from pathsum.search.step import beam_step

__version__ = "0.1.0"
__all__ = [
    "Hypothesis",
    "LineAlignment",
    "TokenSpan",
    "align_lines",
    "beam_search",
    "beam_step",
    "ctc_loss",
    "ctc_occupancy",
    "forced_align",
    "joint_rnnt_loss",
    "logsumexp",
    "merge_tokens",
    "multiblank_rnnt_loss",
    "nn",
    "prune",
    "prune_ranges",
    "pruned_rnnt_loss",
    "rnnt_align",
    "rnnt_loss",
    "search",
    "simple_rnnt_loss",
    "tdt_loss",
    "topk",
    "wfst",
]
