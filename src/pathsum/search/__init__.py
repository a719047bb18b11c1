"""Searches: over transducers, with n-gram models, and as a hook for Hugging Face's `generate`."""

from pathsum.search.ctc import CTCDecoder, CTCStream
from pathsum.search.huggingface import hf_beam_search
from pathsum.search.transducer.decoder import TransducerDecoder
from pathsum.search.transducer.networks import LinearJoiner, LSTMPredictor, StatelessPredictor
from pathsum.search.transducer.stream import TransducerStream
from pathsum.text.ngram import NgramLM

__all__ = [
    "CTCDecoder",
    "CTCStream",
    "LSTMPredictor",
    "LinearJoiner",
    "NgramLM",
    "StatelessPredictor",
    "TransducerDecoder",
    "TransducerStream",
    "hf_beam_search",
]
