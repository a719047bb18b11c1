"""From audio and text to word times. Needs the `speech` extra."""

from pathsum.extras import needs_extra

with needs_extra("speech"):
    from pathsum.speech.aligner import Aligner
    from pathsum.speech.alignment import Alignment, Word

__all__ = ["Aligner", "Alignment", "Word"]
