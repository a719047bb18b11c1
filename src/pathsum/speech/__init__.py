"""From audio, with or without its text, to words with times. Needs the `speech` extra."""

from pathsum._core.errors import needs_extra

with needs_extra("speech"):
    from pathsum.speech.aligner import Aligner, Alignment, align_emissions
    from pathsum.speech.audio import read_audio
    from pathsum.speech.results import AlignedWord, Character, Gap, HeardWord, Line, Recording, Token
    from pathsum.speech.transcriber import Transcriber
    from pathsum.speech.transcripts import Alternative, Transcript

__all__ = [
    "AlignedWord",
    "Aligner",
    "Alignment",
    "Alternative",
    "Character",
    "Gap",
    "HeardWord",
    "Line",
    "Recording",
    "Token",
    "Transcriber",
    "Transcript",
    "align_emissions",
    "read_audio",
]
