"""Decoding with a weighted finite-state transducer: a lexicon and a language model in one graph."""

from pathsum.wfst.decoder import Decoder
from pathsum.wfst.graph import Graph
from pathsum.wfst.hypothesis import Hypothesis, Statistics

__all__ = ["Decoder", "Graph", "Hypothesis", "Statistics"]
