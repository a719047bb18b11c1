"""Fast, exact sums and maxima over paths, for PyTorch.

Each name is imported on first use, because torch takes seconds to load and the command's help should not wait for it.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.2.0"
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
    "fsa",
    "joint_rnnt_loss",
    "logsumexp",
    "merge_tokens",
    "mmi_loss",
    "multiblank_rnnt_loss",
    "nn",
    "otc_loss",
    "patch",
    "patch_pipeline",
    "prune",
    "prune_ranges",
    "pruned_rnnt_loss",
    "rnnt_align",
    "rnnt_loss",
    "search",
    "simple_rnnt_loss",
    "tdt_loss",
    "topk",
    "unpatch",
    "wfst",
]
_MODULES = {
    "pathsum.align.forced": ["forced_align"],
    "pathsum.align.lines": ["LineAlignment", "align_lines"],
    "pathsum.align.spans": ["TokenSpan", "merge_tokens"],
    "pathsum.align.transducer": ["rnnt_align"],
    "pathsum.integrations.patching": ["patch", "unpatch"],
    "pathsum.integrations.pipelines": ["patch_pipeline"],
    "pathsum.losses.ctc": ["ctc_loss", "ctc_occupancy"],
    "pathsum.losses.mmi": ["mmi_loss"],
    "pathsum.losses.otc": ["otc_loss"],
    "pathsum.losses.transducer.full": ["multiblank_rnnt_loss", "rnnt_loss", "tdt_loss"],
    "pathsum.losses.transducer.joint": ["joint_rnnt_loss"],
    "pathsum.losses.transducer.pruned": ["prune", "pruned_rnnt_loss"],
    "pathsum.losses.transducer.ranges": ["prune_ranges"],
    "pathsum.losses.transducer.simple": ["simple_rnnt_loss"],
    "pathsum.ops.logsumexp": ["logsumexp"],
    "pathsum.ops.topk": ["topk"],
    "pathsum.search.beam": ["Hypothesis", "beam_search"],
    "pathsum.search.step": ["beam_step"],
}
"""Where each name is defined. The other names are subpackages."""

if TYPE_CHECKING:
    from pathsum import fsa, nn, search, wfst
    from pathsum.align.forced import forced_align
    from pathsum.align.lines import LineAlignment, align_lines
    from pathsum.align.spans import TokenSpan, merge_tokens
    from pathsum.align.transducer import rnnt_align
    from pathsum.integrations.patching import patch, unpatch
    from pathsum.integrations.pipelines import patch_pipeline
    from pathsum.losses.ctc import ctc_loss, ctc_occupancy
    from pathsum.losses.mmi import mmi_loss
    from pathsum.losses.otc import otc_loss
    from pathsum.losses.transducer.full import multiblank_rnnt_loss, rnnt_loss, tdt_loss
    from pathsum.losses.transducer.joint import joint_rnnt_loss
    from pathsum.losses.transducer.pruned import prune, pruned_rnnt_loss
    from pathsum.losses.transducer.ranges import prune_ranges
    from pathsum.losses.transducer.simple import simple_rnnt_loss
    from pathsum.ops.logsumexp import logsumexp
    from pathsum.ops.topk import topk
    from pathsum.search.beam import Hypothesis, beam_search
    from pathsum.search.step import beam_step
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        for module, names in _MODULES.items():
            if name in names:
                return globals().setdefault(name, getattr(importlib.import_module(module), name))
        return importlib.import_module(f"{__name__}.{name}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
