"""Graphs with the rest of torch: compilation, CUDA graphs, waits, and repeats at full size."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pathsum
from pathsum import fsa
from tests.acceptors import random_fsa
from tests.fsa.test_scores import check_against_float64
from tests.tracing import captured, compiled, launches_and_waits


def calls(device):
    """Functions of 2×T×4 scores, lengths and an acceptor's weights."""
    graph, other = (random_fsa(*size, 4, device=device) for size in [(5, 20), (3, 9)])
    targets, labels = torch.tensor([[1, 2], [3, 0]], device=device), torch.tensor([2, 1], device=device)
    tokens = fsa.Fsa.from_arcs(
        graph.sources, graph.destinations, graph.labels.clamp_min(1), graph.weights, graph.finals
    )
    lm = pathsum.search.NgramLM.from_text(["1 2 3", "3 2"], order=2)
    return {
        "shared": lambda x, n, w: fsa.total_score(x, n, graph.with_weights(w)),
        "listed": lambda x, n, w: fsa.total_score(x, n, [graph.with_weights(w), other], max_memory=0),
        "built": lambda x, n, w: fsa.total_score(x, n, fsa.ctc_graphs(targets, labels)),
        "occupancy": lambda x, n, w: (fsa.occupancy(x, n, graph) * x).sum((1, 2)),
        "best_path": lambda x, n, w: (fsa.best_path(x, n, fsa.ctc_graphs(targets, labels)).arcs * x[..., 0]).sum(1),
        "mmi": lambda x, n, w: pathsum.mmi_loss(x, targets, n, labels, tokens.with_weights(w)),
        "mmi of an n-gram": lambda x, n, w: pathsum.mmi_loss(x, targets, n, labels, lm),
        "otc": lambda x, n, w: pathsum.otc_loss(x, targets, n, labels, from_logits=True),
    }


def step(function, scores, lengths, weights):
    result = function(scores, lengths, weights)
    return result.detach(), *torch.autograd.grad(result.sum(), (scores, weights), materialize_grads=True)


def inputs(frames, device):
    scores, weights = (torch.randn(shape, device=device, requires_grad=True) for shape in [(2, frames, 4), (20,)])
    return scores, torch.tensor([frames, 3], device=device), weights


pytestmark = pytest.mark.filterwarnings("ignore:.*discounts")
NAMES = ["shared", "listed", "built", "occupancy", "best_path", "mmi", "mmi of an n-gram", "otc"]


@pytest.mark.parametrize(
    "name", [name if name in ("shared", "built") else pytest.param(name, marks=pytest.mark.slow) for name in NAMES]
)
def test_a_compiled_call_is_one_graph_at_changing_sizes(native, name):
    function = calls(native)[name]
    function(*inputs(4, native))  # MMI makes its denominator in its first call.
    fast = compiled(function, native, builds=False)
    for frames in 5, 7:
        arguments = inputs(frames, native)
        torch.testing.assert_close(step(fast, *arguments), step(function, *arguments))


@pytest.mark.slow
def test_a_first_compiled_call_makes_the_denominator_outside_the_graph():
    function, arguments = calls("cpu")["mmi of an n-gram"], inputs(5, "cpu")
    torch.testing.assert_close(
        step(torch.compile(function, backend="aot_eager"), *arguments), step(function, *arguments)
    )


@pytest.mark.parametrize("name", [name for name in NAMES if name != "listed"])
def test_a_cuda_graph_replays_on_new_values(gpu, name):
    function, (scores, lengths, weights) = calls(gpu)[name], inputs(6, gpu)
    replay = captured(lambda: step(function, scores, lengths, weights))
    for tensor in scores, weights:
        tensor.detach().normal_()
    lengths -= 1
    torch.testing.assert_close(replay(), step(function, scores, lengths, weights))


@pytest.mark.parametrize("name", ["shared", "built", "mmi", "otc"])
def test_a_call_queues_its_kernels_and_then_waits_once(gpu, name):
    function, arguments = calls(gpu)[name], inputs(6, gpu)
    function(*arguments)
    with launches_and_waits() as steps:
        function(*arguments)
    assert steps.index("wait") == len(steps) - 1


def test_there_is_no_second_derivative_but_a_second_pass():
    scores, lengths, weights = inputs(4, "cpu")
    total = calls("cpu")["listed"](scores, lengths, weights).sum()
    first, second = (torch.autograd.grad(total, scores, create_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    with pytest.raises(RuntimeError, match="no second derivative"):
        first.sum().backward()


def test_what_inference_mode_laid_out_serves_training():
    function, arguments = calls("cpu")["mmi"], inputs(4, "cpu")
    with torch.inference_mode():
        expected = function(*arguments)
    assert step(function, *arguments)[0] == expected


def test_a_threads_first_call_in_inference_mode_does_not_spoil_later_errors(device):
    scores = torch.zeros(1, 3, 4, device=device)

    def validate_and_then_train():
        with torch.inference_mode():
            fsa.total_score(scores, [3], fsa.ctc_graphs(torch.tensor([[1]], device=device)))
        fsa.total_score(scores, [3], fsa.ctc_graphs(torch.tensor([[9]], device=device)))

    with ThreadPoolExecutor(1) as thread, pytest.raises(ValueError, match=r"targets\[0, 0\] is 9"):
        thread.submit(validate_and_then_train).result()


@pytest.mark.parametrize(("batch", "count"), [(37, 1), (2, 1), (3, 3)])
def test_many_programs_on_a_large_graph_are_right_and_give_the_same_bits(gpu, batch, count):
    graphs = [random_fsa(6000, 60_000, 300, hubs=True, learnable=True, device=gpu) for _ in range(count)]
    scores, lengths = torch.randn(batch, 200, 300), torch.randint(100, 201, (batch,))
    given = graphs[0] if count == 1 else fsa.FsaBatch(graphs)
    check_against_float64(scores[:, :6], (lengths // 30).tolist(), given, gpu)
    scores, results = scores.to(gpu).requires_grad_(), []
    for max_memory in [2**32, 0] * 5:
        totals = fsa.total_score(scores, lengths, given, max_memory=max_memory)
        path = fsa.best_path(scores, lengths, given, max_memory=max_memory)
        results.append([totals, *torch.autograd.grad(totals.sum(), (scores, graphs[0].weights)), *path])
        assert all(map(torch.equal, results[0], results[-1]))
