"""Graphs and scores for tests."""

from pathlib import Path

import numpy as np
import torch

from pathsum.wfst import Graph
from tests.reference.wfst import Fst

COLUMNS = 4
SPELLING = Path(__file__).parent / "formats" / "samples" / "graph-1.graph"
"""A built graph over the tokens _ | A B. It knows the word `ab`, and spells others."""


def random_fst(seed, states=8, arcs=30, whole=False):
    """With epsilon chains and cycles, negative weights, several final states and dead ends.

    An epsilon's weight is a rise in height plus a toll, so no cycle is negative, and many weigh 0 but for rounding.
    """
    random = np.random.default_rng(seed)
    draw = (lambda: float(random.integers(-1, 2))) if whole else lambda: float(np.float32(random.normal()))
    heights, listed = [draw() for _ in range(states)], []
    for _ in range(arcs):
        source, destination = int(random.integers(states - 1)), int(random.integers(states))
        destination = source if random.random() < 0.15 else destination
        label = 0 if random.random() < 0.3 else int(random.integers(1, COLUMNS + 1))
        toll = abs(draw()) * (random.random() < 0.6)
        weight = draw() if label else float(np.float32(heights[destination] - heights[source] + toll))
        listed.append((source, destination, label, int(random.integers(1, 4)) * (random.random() < 0.4), weight))
    finals = {int(state): draw() for state in random.choice(states, 2, replace=False)}
    return Fst(listed, finals, listed[0][0])


def graph_of(fst, device="cpu", **options):
    columns = zip(*fst.arcs, strict=True) if fst.arcs else [[]] * 5
    return Graph.from_arcs(*columns, fst.finals, start=fst.start, **options).to(device)


def frames(text, tokens):
    """1×T×V scores of 0 for each token named in the text, and −20 for the others."""
    named = torch.tensor([tokens.index(token) for token in text.split()], dtype=torch.long)
    return torch.nn.functional.one_hot(named, len(tokens)).float()[None] * 20 - 20


def ctc_fst(lexicon, tokens):
    """A loop over words, each a list of columns and the place of its label. The blank is column 0."""
    arcs, ends, count = [(0, 0, 1, 0, 0.0)], {0: 0.0}, 1
    for word, (spelling, place) in enumerate(lexicon, 1):
        sources, last = [0], None
        for i, token in enumerate(tokens.index(name) + 1 for name in spelling.split()):
            on, after, count = count, count + 1, count + 2
            arcs += [(s, on, token, word * (i == place), 0.0) for s in sources[: 1 if token == last else 2]]
            arcs += [(on, on, token, 0, 0.0), (on, after, 1, 0, 0.0), (after, after, 1, 0, 0.0)]
            sources, last = [after, on], token
        arcs += [(source, 0, 0, 0, 0.0) for source in sources]
    return Fst(arcs, ends)


BIGRAMS = """\\data\\
ngram 1=7
ngram 2=3

\\1-grams:
-99\t<s>\t-0.5
-1.0\t</s>
-2.0\t<unk>
-0.5\ta\t-0.25
-0.75\tan\t-0.125
-1.5\tall
-1.25\tcafé\t-0.1

\\2-grams:
-0.1\t<s> a
-0.2\ta an
-0.3\tan </s>

\\end\\
"""

SAVED_AS = {
    "marked": lambda text: text.encode("utf-8-sig"),
    "wide": lambda text: text.encode("utf-16"),
    "windows": lambda text: text.replace("\n", "\r\n").encode(),
    "airy": lambda text: ("\n" + text.replace("\t", " ").replace(" ", " \t ").replace("\n", " \n\n")).encode(),
    "unended": lambda text: text.rstrip().encode(),
}
"""Ways in which people save a text."""
