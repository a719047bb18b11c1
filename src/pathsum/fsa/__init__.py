"""Sums and best paths over any weighted acceptor whose arcs each read one frame."""

from pathsum.fsa.acceptor import Fsa
from pathsum.fsa.batch import FsaBatch
from pathsum.fsa.builders import ctc_graphs, wildcard_graphs, word_graphs
from pathsum.fsa.scores import BestPath, Span, best_path, occupancy, total_score
from pathsum.fsa.topology import compose_ctc

__all__ = [
    "BestPath",
    "Fsa",
    "FsaBatch",
    "Span",
    "best_path",
    "compose_ctc",
    "ctc_graphs",
    "occupancy",
    "total_score",
    "wildcard_graphs",
    "word_graphs",
]
