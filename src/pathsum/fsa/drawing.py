"""An acceptor in Graphviz's language, and as a picture."""

import shutil
import subprocess
from collections.abc import Mapping

import numpy as np

from pathsum.fsa.arcs import Arcs

MAX_DRAWN = 2000
"""Of arcs and of states. Graphviz takes minutes over more."""


def _caption(name: object, weight: float) -> str:
    text = f"{name}/{weight:.4g}" if np.isfinite(weight) and weight != 0 else str(name)
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") + '"'


def _as_dot(arcs: Arcs, tokens: Mapping[int, str]) -> str:
    lines = ["digraph {", "  rankdir=LR", "  node [shape=circle]"]
    for state, weight in enumerate(arcs.finals.tolist()):
        looks = ", shape=doublecircle" * (weight != -np.inf) + ", style=bold" * (state == 0)
        lines.append(f"  {state} [label={_caption(state, weight)}{looks}]")
    for source, destination, label, weight in zip(*(field.tolist() for field in arcs[:4]), strict=True):
        looks = ", style=dotted" * (weight == -np.inf)
        lines.append(f"  {source} -> {destination} [label={_caption(tokens.get(label, label), weight)}{looks}]")
    return "\n".join([*lines, "}\n"])


def can_render(arcs: Arcs) -> bool:
    return max(len(arcs.labels), len(arcs.finals)) <= MAX_DRAWN and shutil.which("dot") is not None


def render(arcs: Arcs, tokens: Mapping[int, str], format: str) -> bytes:
    if format in ("dot", "gv"):
        return _as_dot(arcs, tokens).encode()
    if format not in ("svg", "png", "pdf"):
        raise ValueError(f"a drawing's name must end in .svg, .png, .pdf or .dot, not {'.' * bool(format) + format!r}")
    if max(len(arcs.labels), len(arcs.finals)) > MAX_DRAWN:
        raise ValueError(f"a picture may have {MAX_DRAWN:,} states and as many arcs: write a larger graph as .dot")
    if shutil.which("dot") is None:
        raise RuntimeError("a picture needs Graphviz's program dot: install graphviz, or write the graph as .dot")
    done = subprocess.run(["dot", f"-T{format}"], input=_as_dot(arcs, tokens).encode(), capture_output=True)
    if done.returncode:
        raise RuntimeError(f"Graphviz failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout
