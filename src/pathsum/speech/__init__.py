"""From audio, with or without its text, to words with times. Needs the `speech` extra."""

from pathsum.extras import needs_extra

with needs_extra("speech"):
    from pathsum.speech.aligner import Aligner
    from pathsum.speech.alignment import Alignment, Word
    from pathsum.speech.transcriber import Transcriber
    from pathsum.speech.transcript import HeardWord, Transcript

__all__ = ["Aligner", "Alignment", "HeardWord", "Transcriber", "Transcript", "Word"]
