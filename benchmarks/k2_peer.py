"""k2's sums over graphs, for benchmarks and tests.

k2 loads only beside the torch that it was built for, so this file also runs as a script, without pathsum, in the Python
that PATHSUM_K2_PYTHON names.
"""

import functools
import importlib.util
import os
import pickle
import subprocess
import sys
import time

import torch


@functools.cache
def python():
    """A Python that has k2, or None."""
    return os.environ.get("PATHSUM_K2_PYTHON") or (sys.executable if importlib.util.find_spec("k2") else None)


def run(scores, lengths, *, text=None, targets=None, modified=False, timed=False):
    """For one graph in k2's text, or CTC's graphs of some targets. Lengths must not rise.

    Returns k2's totals, their gradient and the least time of both passes. Unless `timed`, also the weights' gradient,
    the best scores and the first graph's text.
    """
    request = scores.tolist(), list(lengths), text, targets, modified, timed, torch.get_num_threads()
    done = subprocess.run([python(), "-I", __file__], input=pickle.dumps(request, 4), capture_output=True)
    if done.returncode:
        raise RuntimeError(f"k2 failed: {done.stderr.decode()[-2000:]}")
    return {name: torch.tensor(x) if isinstance(x, list) else x for name, x in pickle.loads(done.stdout).items()}


def _answer(scores, lengths, text, targets, modified, timed, threads):
    import k2

    torch.set_num_threads(threads)
    scores, times = torch.tensor(scores, requires_grad=True), []
    segments = torch.tensor([[b, 0, frames] for b, frames in enumerate(lengths)], dtype=torch.int32)
    if text:
        shared = k2.arc_sort(k2.Fsa.from_str(text)).requires_grad_(not timed)
        to_graph = torch.zeros(len(lengths), dtype=torch.int32)
    while not times or (timed and sum(times) < 2):
        scores.grad, start = None, time.perf_counter()
        graphs = k2.index_fsa(k2.create_fsa_vec([shared]), to_graph) if text else k2.ctc_graph(targets, modified)
        lattice = k2.intersect_dense(graphs, k2.DenseFsaVec(scores, segments), 1e9)
        totals = lattice.get_tot_scores(use_double_scores=True, log_semiring=True)
        totals.sum().backward()
        times.append(time.perf_counter() - start)
    return {
        "totals": totals.tolist(),
        "gradient": scores.grad.tolist(),
        "weight_gradient": shared.grad.tolist() if text and not timed else None,
        "best": None if timed else lattice.get_tot_scores(use_double_scores=True, log_semiring=False).tolist(),
        "text": None if timed else k2.to_str_simple(shared if text else graphs[0]),
        "seconds": min(times),
    }


if __name__ == "__main__":
    sys.stdout.buffer.write(pickle.dumps(_answer(*pickle.load(sys.stdin.buffer)), 4))
