"""Reductions and selection along a vocabulary, and the beam search built on them."""

from pathsum.search.hook import hf_beam_search

__all__ = ["hf_beam_search"]
