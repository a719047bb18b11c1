"""Decoding with a weighted finite-state transducer: a lexicon and a language model in one graph."""

from pathsum.wfst.decoder import Decoder
from pathsum.wfst.graph import Graph
from pathsum.wfst.hypothesis import Hypothesis, Statistics
from pathsum.wfst.lattice import Alternative, Lattice
from pathsum.wfst.partials import EndpointRule, Partial, Partials
from pathsum.wfst.stream import Stream

__all__ = [
    "Alternative",
    "Decoder",
    "EndpointRule",
    "Graph",
    "Hypothesis",
    "Lattice",
    "Partial",
    "Partials",
    "Statistics",
    "Stream",
]
