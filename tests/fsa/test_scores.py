"""`total_score`, `occupancy` and `best_path` against enumeration and float64."""

import math
from types import SimpleNamespace

import pytest
import torch

from pathsum import fsa, kernels
from pathsum.fsa import Fsa, FsaBatch, best_path, occupancy, total_score
from pathsum.fsa.call import prepare
from pathsum.fsa.trellis import make_trellis
from pathsum.kernels.fsa.layout import Matrix
from tests.acceptors import random_fsa, relative_error
from tests.reference import fsa as reference


def padded(scores, lengths):
    return scores.masked_fill(torch.arange(scores.shape[1])[:, None] >= torch.tensor(lengths)[:, None, None], math.nan)


def check_against_float64(scores, lengths, graphs, device, tolerance=2e-5, **options):
    members = [graphs] if isinstance(graphs, Fsa) else list(graphs)
    leaves = [each for graph in members for each in (graph.weights, graph.finals) if each.requires_grad]
    exact, ours = scores.double().requires_grad_(), padded(scores, lengths).to(device).requires_grad_()
    factors = torch.rand(len(lengths), dtype=torch.float64) + 0.5
    true = reference.totals(exact, lengths, graphs)
    found = total_score(ours, lengths, graphs, **options)
    assert found.dtype == (torch.float64 if scores.dtype == torch.float64 else torch.float32)
    torch.testing.assert_close(found.double().cpu(), true, rtol=min(tolerance, 2e-6), atol=min(tolerance, 2e-5))
    expected = torch.autograd.grad(true, [exact, *leaves], factors, materialize_grads=True)
    gradients = torch.autograd.grad(found, [ours, *leaves], factors.to(found))
    assert gradients[0].dtype == scores.dtype
    assert not gradients[0][ours.isnan()].any()
    assert relative_error(gradients[0], expected[0]) < tolerance
    for gradient, wanted in zip(gradients[1:], expected[1:], strict=True):
        assert relative_error(gradient, wanted) < max(min(tolerance, 2e-5), torch.finfo(wanted.dtype).eps)


def check_best_path(scores, lengths, graphs, device, **options):
    path = best_path(padded(scores, lengths).to(device), lengths, graphs, **options)
    for b, frames in enumerate(lengths):
        graph = graphs if isinstance(graphs, Fsa) else graphs[b]
        score, arcs = reference.best(scores[b, :frames], graph)
        padding = [-1] * (scores.shape[1] - len(arcs))
        assert path.scores[b].item() == pytest.approx(score, rel=1e-6, abs=1e-6)
        assert path.arcs[b].tolist() == arcs + padding
        assert path.labels[b].tolist() == graph.labels[arcs].tolist() + padding
        assert path.states[b].tolist() == graph.destinations[arcs].tolist() + padding


@pytest.mark.parametrize("seed", range(4))
def test_the_reference_is_the_sum_and_the_maximum_over_all_paths(seed):
    torch.manual_seed(seed)
    graph, scores = random_fsa(4, 10, 3), torch.randn(seed + 2, 3).double()
    paths = reference.path_scores(scores, graph)
    assert reference.total(scores, graph).item() == pytest.approx(math.log(sum(map(math.exp, paths.values()))))
    score, arcs = reference.best(scores, graph)
    assert (score, tuple(arcs)) == (pytest.approx(max(paths.values())), max(paths, key=paths.get))


@pytest.mark.parametrize("max_memory", [2**30, pytest.param(0, marks=pytest.mark.slow_if_interpreted)])
def test_a_shared_graph(device, regime, max_memory):
    graph, scores = random_fsa(40, 100, 7, hubs=True, learnable=True), torch.randn(3, 4, 7) * 3
    check_against_float64(scores, [4, 0, 2], graph, device, max_memory=max_memory)
    check_best_path(scores, [4, 0, 2], graph, device, max_memory=max_memory)


@pytest.mark.slow_if_interpreted
@pytest.mark.parametrize("wrap", [list, FsaBatch])
def test_a_graph_for_each_utterance(device, regime, wrap):
    sizes = [(1, 1), (30, 90), (5, 40)]
    graphs = wrap([random_fsa(*size, 6, hubs=True, learnable=True) for size in sizes])
    check_against_float64(scores := torch.randn(3, 4, 6), [2, 4, 3], graphs, device)
    check_best_path(scores, [2, 4, 3], graphs, device)


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_batches_and_lengths(native, regime, seed):
    torch.manual_seed(seed)
    batch, states = [1, 3, 17, 35, 5, 8][seed], [2, 700, 90, 17, 1500, 33][seed]
    lengths, vocabulary = torch.randint(0, 13, (batch,)).tolist(), [1, 5, 40, 3, 2000, 9][seed]
    graphs = [
        random_fsa(states + b, 4 * states + 300, vocabulary, hubs=seed % 3 > 0, learnable=True, device=native)
        for b in range(batch if seed % 2 else 1)
    ]
    graphs, scores = graphs if seed % 2 else graphs[0], torch.randn(batch, 12, vocabulary) * 4
    check_against_float64(scores, lengths, graphs, native, max_memory=2**30 * (seed < 3))
    check_best_path(scores, lengths, graphs, native, max_memory=2**30 * (seed < 3))


@pytest.mark.slow_if_interpreted
def test_every_type_and_stride(device, dtype, regime):
    scores = torch.randn(5, 3, 2).to(dtype).permute(2, 1, 0)
    tolerance = {torch.float64: 1e-12, torch.float32: 2e-5}.get(dtype, torch.finfo(dtype).eps)
    check_against_float64(scores, [3, 2], random_fsa(5, 20, 5, learnable=True), device, tolerance)


def test_long_utterances_keep_their_digits(native, regime):
    scores = (torch.randn(2, 1500, 30) * 5).log_softmax(-1)
    check_against_float64(scores, [1500, 1111], random_fsa(50, 400, 30, learnable=True), native)


@pytest.mark.slow_if_interpreted
def test_the_only_path_may_lie_far_below_the_best_states_of_both_directions(device, regime):
    """State 1 is a dead end and state 3 is never reached. Each outweighs the path through state 2 by e^3000 a frame."""
    arcs = [(0, 1, 0, 0.0), (1, 1, 0, 0.0), (0, 2, 1, 0.0), (2, 2, 1, 0.0), (2, 2, 2, 0.0), (3, 3, 0, 0.0)]
    graph = Fsa.from_arcs(*zip(*arcs, strict=True), {2: 0.0, 3: 0.0})
    scores = torch.tensor([3000.0, 0.0, -1.0]).repeat(2, 4, 1)
    check_against_float64(scores, [4, 3], graph, device)
    check_against_float64(torch.tensor([0.0, -1e30, -math.inf]).repeat(2, 4, 1), [1, 1], graph, device)


def dense_fsa(states, vocabulary, learnable=False):
    """A state has one label. Some arcs are parallel, and the last states have few that enter."""
    sources, destinations = torch.randint(states, (states**2,)), torch.randint(states - 3, (states**2,))
    cells, counts = (sources * states + destinations).unique(return_counts=True)
    cells = torch.cat([cells, cells[counts > 2], torch.arange(states - 3, states)])
    weights, labels = torch.randn(len(cells)).requires_grad_(learnable), torch.randint(vocabulary, (states,))
    return Fsa.from_arcs(cells // states, cells % states, labels[cells % states], weights, torch.randn(states))


def _is_multiplied(graph, scores):
    call = prepare(scores, [0] * len(scores), graph, False, 0)
    return make_trellis(call.scores, call.lengths, call.graphs).matrix is not None


@pytest.mark.parametrize("learnable", [False, pytest.param(True, marks=pytest.mark.slow_if_interpreted)])
def test_a_dense_graph(device, regime, learnable):
    graph, scores = dense_fsa(20, 7, learnable), torch.randn(2, 3, 7) * 3
    assert _is_multiplied(graph, scores.to(device)) == (regime == "sharing" and kernels.backend(device) == "gpu")
    check_against_float64(scores, [3, 2], graph, device, max_memory=0 if learnable else 2**30)


def test_a_dense_graph_is_summed_by_products(device, regime, monkeypatch):
    """Sums over the entries would not notice that the matrix is doubled."""
    graph, scores = (
        Fsa.from_arcs(*torch.cartesian_prod(*[torch.arange(6)] * 2).T, [0] * 36, [0.0] * 36, torch.zeros(6)),
        torch.zeros(2, 3, 1, device=device),
    )
    if not _is_multiplied(graph, scores):
        pytest.skip("this way has no matrix")
    monkeypatch.setattr("pathsum.fsa.trellis.Matrix", lambda weights, labels: Matrix(2 * weights, labels))
    assert total_score(scores, [3, 1], graph).exp().tolist() == pytest.approx([12**3, 12], rel=1e-5)


@pytest.mark.parametrize(("capability", "multiplies"), [((7, 5), False), ((8, 6), True)])
def test_a_gpu_with_too_little_shared_memory_gets_no_matrix(monkeypatch, capability, multiplies):
    backend = pytest.importorskip("pathsum.kernels.fsa.gpu", exc_type=ImportError)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert backend.takes_matrix(16, SimpleNamespace(is_cuda=True, device=None, dtype=torch.float16)) == multiplies


@pytest.mark.parametrize(("batch", "states", "spread"), [(4, 200, 1), (17, 513, 5), (33, 300, 40)])
def test_large_dense_graphs_keep_their_digits_and_bits(native, batch, states, spread):
    graph, lengths = dense_fsa(states, 50), [30, *torch.randint(0, 12, (batch - 1,)).tolist()]
    check_against_float64(scores := (torch.randn(batch, 30, 50) * spread).log_softmax(-1), lengths, graph, native)
    assert torch.equal(*(occupancy(scores.to(native), lengths, graph, max_memory=size) for size in (0, 2**30)))


@pytest.mark.slow_if_interpreted
@pytest.mark.parametrize("weight", [0.0, -200.0, 200.0])
def test_a_dense_graph_loses_no_path_to_a_shared_scale(device, regime, weight):
    """Two cliques follow state 0. The first outweighs the second by e^150 a frame, but only the second is final."""
    pairs = [(a, b) for a in range(13) for b in range(1, 13) if a == 0 or (a > 6) == (b > 6)]
    sources, destinations = torch.tensor(pairs).T
    weights, finals = torch.randn(len(pairs)) + weight * (destinations > 6), dict.fromkeys(range(7, 13), 0.0)
    graph = Fsa.from_arcs(sources, destinations, destinations, weights, finals)
    scores = torch.randn(2, 3, 13) + 150 * (torch.arange(13) < 7)
    scores[1, 1, 3] = math.nan
    found, clean = occupancy(scores.to(device), [3, 3], graph), scores.nan_to_num()
    torch.testing.assert_close(found, occupancy(clean.to(device), [3, 3], graph))
    check_against_float64(clean, [3, 2], graph, device)


def test_no_path_nan_and_infinities_stay_with_their_utterance(device, regime):
    arcs = [(0, 1, 0, 0.0), (1, 1, 1, 0.0), (0, 2, 2, 0.0), (3, 1, 2, 0.0), (0, 1, 2, -math.inf)]
    graph, scores = Fsa.from_arcs(*zip(*arcs, strict=True), {1: -1.0}), torch.zeros(6, 3, 3)
    scores[1, 1, 1], scores[2, 2, 1], scores[3, 0, 0], scores[4, :, 2] = -math.inf, math.nan, math.inf, math.nan
    scores, lengths = scores.to(device).requires_grad_(), [3, 3, 3, 3, 3, 0]
    expected = torch.tensor([-1.0, -math.inf, math.nan, math.nan, -1.0, -math.inf])
    totals, path = total_score(scores, lengths, graph), best_path(scores, lengths, graph)
    for found in totals, path.scores:
        torch.testing.assert_close(found.cpu(), expected, equal_nan=True)
    assert path.arcs.tolist() == [[0, 1, 1] if score == -1 else [-1] * 3 for score in expected]
    gradient = torch.autograd.grad(totals.sum(), scores)[0].cpu()
    torch.testing.assert_close(gradient[[0, 4]], torch.eye(3)[[0, 1, 1]].expand(2, 3, 3))
    assert gradient[2:4].isnan().all()
    assert not gradient[[1, 5]].any()


@pytest.mark.slow_if_interpreted
def test_ties_go_to_the_lower_arc_at_the_earlier_frame(device, regime):
    graph = random_fsa(6, 200, 2, hubs=True)
    graph = graph.with_weights(graph.weights.round(), graph.finals.round())
    check_best_path(torch.randint(2, (2, 4, 2)).float(), [4, 3], graph, device)


@pytest.mark.slow_if_interpreted
@pytest.mark.parametrize(("batch", "frames", "arcs"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_input(device, regime, batch, frames, arcs):
    graph, lengths = random_fsa(3, arcs, 2, learnable=True), [frames] * batch
    for graphs in graph, [graph.with_weights(graph.weights) for _ in lengths], fsa.ctc_graphs([[]] * batch):
        scores = torch.zeros(batch, frames, 2, device=device, requires_grad=True)
        totals = total_score(scores, lengths, graphs)
        expected = reference.totals(scores, lengths, graphs).float() if batch else torch.zeros(0)
        torch.testing.assert_close(totals.cpu(), expected)
        torch.testing.assert_close(best_path(scores, lengths, graphs).scores.cpu(), expected)
        assert torch.autograd.grad(totals.sum(), scores)[0].isfinite().all()


@pytest.mark.slow_if_interpreted
def test_occupancy_is_the_gradient_and_recomputing_changes_no_bit(device, regime):
    graph, scores = random_fsa(9, 30, 4), torch.randn(2, 4, 4, device=device, requires_grad=True)
    totals = total_score(scores, [4, 2], graph)
    found = occupancy(scores, [4, 2], graph, max_memory=0)
    assert not found.requires_grad
    assert torch.equal(found, torch.autograd.grad(totals.sum(), scores)[0])
    with torch.no_grad():
        assert torch.equal(total_score(scores, [4, 2], graph), totals)


def test_recomputing_bounds_what_is_kept(native):
    graph, scores, kept = random_fsa(500, 2000, 4), torch.randn(2, 400, 4, device=native, requires_grad=True), []
    for max_memory in 2**30, 2**20:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.nbytes) or x, lambda x: x):
            total_score(scores, [400, 400], graph, max_memory=max_memory)
        assert max(kept) == (401 if max_memory == 2**30 else 20) * 2 * 500 * 8
        kept.clear()


def test_spans_part_equal_labels_that_are_two_tokens():
    scores, graphs = torch.eye(3)[None, [1, 1, 1, 0, 2]], fsa.ctc_graphs([[1, 1, 2]], topology="compact")
    path = best_path(scores.repeat(2, 1, 1), [5, 2], [graphs[0], graphs[0]])
    assert [[span[:3] for span in spans] for spans in path.spans(0)] == [[(1, 0, 2), (1, 2, 3), (2, 4, 5)], []]
    assert [span.arc for span in path.spans()[0]] == path.arcs[0, [0, 2, 3, 4]].tolist()
