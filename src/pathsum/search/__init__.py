"""Beam search: the fused step, a complete search, and the hook for Hugging Face's `generate`."""

from pathsum.search.huggingface import hf_beam_search
from pathsum.text.ngram import NgramLM

__all__ = ["NgramLM", "hf_beam_search"]
