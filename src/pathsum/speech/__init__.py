"""From audio, with or without its text, to words with times. Needs the `speech` extra."""

from pathsum._core.errors import needs_extra

with needs_extra("speech"):
    from pathsum.speech.aligner import Aligner, align_emissions
    from pathsum.speech.alignment import AlignedWord, Alignment, Character, Gap, Line, Recording
    from pathsum.speech.transcriber import Transcriber
    from pathsum.speech.transcript import HeardWord, Transcript

__all__ = [
    "AlignedWord",
    "Aligner",
    "Alignment",
    "Character",
    "Gap",
    "HeardWord",
    "Line",
    "Recording",
    "Transcriber",
    "Transcript",
    "align_emissions",
]
