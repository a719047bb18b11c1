"""The best path through a band of a transducer's lattice, for any table of steps.

Position u has the nodes from `offsets[u]` to `offsets[u + 1]`, one for each frame from `firsts[u]` on. So time and
memory follow the band, where the whole lattice of an hour would have 10⁹ nodes.
"""

import numpy as np

from pathsum.kernels.common.cpu.launch import Array, kernel


@kernel
def best_path(weights: Array, steps: Array, offsets: Array, firsts: Array, emitted: Array) -> bool:
    """`weights` is nodes × steps, and a step is its frames and its labels, 0 or 1. Returns whether there is a path.

    The path begins at node 0, and ends with the last label. An arc that comes before a position's first frame waits
    for it, at no cost. Row u of `emitted` gets the node and the step that emit label u; on a tie, the earliest.
    """
    count, labels = len(weights), len(firsts)
    scores, sources = np.full(count + 1, -np.inf), np.zeros((count + 1, 2), np.int64)
    scores[0] = 0
    for u in range(labels):
        for node in range(offsets[u], offsets[u + 1]):
            for k in range(len(steps)):
                to, frame, target = u + steps[k, 1], firsts[u] + node - offsets[u] + steps[k, 0], count
                if to < labels:
                    target = offsets[to] + max(frame - firsts[to], 0)
                    if target >= offsets[to + 1]:
                        continue
                if scores[node] + weights[node, k] > scores[target]:
                    scores[target], sources[target, 0], sources[target, 1] = scores[node] + weights[node, k], node, k
    if not scores[count] > -np.inf:
        return False
    node = count
    while labels:
        node, k = sources[node, 0], sources[node, 1]
        if steps[k, 1]:
            labels -= 1
            emitted[labels, 0], emitted[labels, 1] = node, k
    return True
