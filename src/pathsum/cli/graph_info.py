"""Describe a graph."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathsum.wfst import Graph


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("graph", metavar="GRAPH", type=Path, help="a graph of ours, or an OpenFst file")
    parser.add_argument("--words", metavar="FILE", type=Path, help="the words of an OpenFst file")
    parser.add_argument("--tokens", metavar="FILE", type=Path, help="its input labels, if it is text that names them")


def run(options: argparse.Namespace) -> None:
    from pathsum.wfst import Graph

    describe(Graph.read(options.graph, options.words, tokens=options.tokens))


def describe(graph: "Graph") -> None:
    import numpy as np

    from pathsum.kernels.wfst.layout import LABEL

    layout, alphabet = graph._layout, graph._alphabet
    epsilons = np.count_nonzero(layout.arcs[:-1, LABEL] == 0)
    lines = {
        "states": f"{graph.num_states:,}, of which {np.isfinite(layout.finals).sum():,} are final",
        "arcs": f"{graph.num_arcs:,}, and at most {np.diff(layout.bounds[:-1:2]).max():,} from one state",
        "epsilons": f"{epsilons:,}, {'with' if layout.cyclic else 'without'} cycles",
        "columns": f"{graph._most_column + 1:,}",
        "blank": "not known" if alphabet.blank is None else f"column {alphabet.blank}",
        "words": "not named" if graph.words is None else f"{len(graph.words.keys() - {0}):,}",
        "open": "yes: it spells unknown words" if alphabet.spells(layout.arcs[:, LABEL]) else "no",
        "memory": f"{sum(table.nbytes for table in graph._tables) / 1e6:,.1f} MB",
    }
    for name, value in lines.items():
        print(f"{name:<10}{value}")
