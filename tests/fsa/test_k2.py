"""Against k2, in this Python or the one that PATHSUM_K2_PYTHON names."""

import pytest
import torch

from benchmarks import k2_peer
from pathsum.fsa import Fsa, best_path, ctc_graphs, total_score
from tests.acceptors import random_fsa, relative_error

pytestmark = pytest.mark.skipif(k2_peer.python() is None, reason="needs k2")
LENGTHS = [20, 17, 9]


def check(scores, graphs, theirs):
    totals = total_score(scores, LENGTHS, graphs)
    totals.sum().backward()
    torch.testing.assert_close(totals, theirs["totals"])
    torch.testing.assert_close(best_path(scores, LENGTHS, graphs).scores, theirs["best"])
    assert relative_error(scores.grad, theirs["gradient"]) < 1e-5


def test_any_graph_in_k2s_text():
    scores, graph = torch.randn(3, 20, 6, requires_grad=True), random_fsa(30, 200, 6, hubs=True)
    theirs = k2_peer.run(scores, LENGTHS, text=graph.to_text("k2"))
    graph = Fsa.from_text(theirs["text"], "k2")
    graph.weights.requires_grad_()
    check(scores, graph, theirs)
    is_final = torch.tensor([line.split()[2] == "-1" for line in theirs["text"].strip().splitlines()[:-1]])
    assert relative_error(graph.weights.grad, theirs["weight_gradient"][~is_final]) < 1e-5


@pytest.mark.parametrize("topology", ["standard", "compact"])
def test_ctc_graphs(topology):
    scores, targets = torch.randn(3, 20, 4, requires_grad=True), [[1, 1, 2, 3, 3], [2, 1, 2], [3, 3]]
    theirs = k2_peer.run(scores, LENGTHS, targets=targets, modified=topology == "compact")
    check(scores, ctc_graphs(targets, topology=topology), theirs)
    assert total_score(scores[:1], [20], Fsa.from_text(theirs["text"], "k2", acceptor=False)).item() == pytest.approx(
        theirs["totals"][0]
    )
