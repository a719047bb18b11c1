"""The builders against `ctc_loss`, and against the lists of texts that their graphs stand for."""

import itertools
import math

import pytest
import torch

import pathsum
from pathsum.fsa import Fsa, best_path, compose_ctc, ctc_graphs, occupancy, total_score, wildcard_graphs, word_graphs
from tests.acceptors import random_fsa, relative_error
from tests.fsa.test_scores import check_against_float64, check_best_path
from tests.reference import fsa as reference

TOPOLOGIES = pytest.mark.parametrize("topology", ["standard", "compact"])


def ctc_total(scores, text, topology):
    """Over every way to give each token a run of frames, and the blank, column 0, the rest."""
    total = 0.0
    for cuts in itertools.combinations_with_replacement(range(len(scores) + 1), 2 * len(text)):
        runs, path = list(zip(text, cuts[::2], cuts[1::2], strict=True)), [0] * len(scores)
        touch = any(a[0] == b[0] and a[2] == b[1] for a, b in itertools.pairwise(runs))
        if all(start < end for _, start, end in runs) and not (touch and topology == "standard"):
            for token, start, end in runs:
                path[start:end] = [token] * (end - start)
            total += math.exp(sum(scores[t][token] for t, token in enumerate(path)))
    return total


def log_sum_over(texts, scores, topology):
    rows = scores.tolist()
    return math.log(sum(math.exp(w) * ctc_total(rows, text, topology) for text, w in texts if len(text) <= len(rows)))


def texts_of(words, wildcard=None, missing=0.0, wrong=0.0):
    """Each choice of spellings, and of up to four wildcards in each gap, with its weight."""
    gap = [((wildcard,) * n, n * missing) for n in range(5 if wildcard else 1)]
    choices = [gap]
    for word in words:
        choices += [[*word.items(), *[((wildcard,), wrong)] * bool(wildcard)], gap]
    return [(sum((part for part, _ in each), ()), sum(w for _, w in each)) for each in itertools.product(*choices)]


@pytest.mark.slow_if_interpreted
def test_ctc_as_a_graph_is_ctc_loss(device, interpreted):
    frames, width = (6, 3) if interpreted else (700, 300)
    scores = (torch.randn(4, frames, 5, device=device) * 3).log_softmax(-1).requires_grad_()
    targets, lengths = (
        torch.randint(4, (4, width), device=device),
        torch.tensor([frames, frames - 1, 2, 1], device=device),
    )
    labels = torch.tensor([width, width // 2, 0, 3], device=device)
    targets[1, width // 2 :] = -100
    found = total_score(scores, lengths, graphs := ctc_graphs(targets, labels, blank=4))
    expected = -pathsum.ctc_loss(scores, targets, lengths, labels, 4, "none", batch_first=True)
    torch.testing.assert_close(found, expected)
    posteriors = pathsum.ctc_occupancy(scores, targets, lengths, labels, 4, batch_first=True)
    assert relative_error(torch.autograd.grad(found.sum(), scores)[0], posteriors) < 1e-5
    assert relative_error(occupancy(scores, lengths, list(graphs)), posteriors) < 1e-5
    forced = pathsum.forced_align(scores[:3].detach(), targets[:3], lengths[:3], labels[:3], blank=4)[1]
    torch.testing.assert_close(best_path(scores, lengths, graphs).scores[:3], forced.sum(1))


@pytest.mark.parametrize(
    ("topology", "wildcard"),
    [("standard", None), ("compact", 3)]
    + [pytest.param(*each, marks=pytest.mark.slow_if_interpreted) for each in [("standard", 3), ("compact", None)]],
)
def test_graphs_from_targets_sum_over_their_texts(device, topology, wildcard):
    targets, scores, options = [[1, 1], [2], []], torch.randn(3, 4, 4), {"missing_weight": -0.7, "wrong_weight": -1.9}
    if wildcard:
        graphs = wildcard_graphs(targets, topology=topology, wildcard=wildcard, **options)
    else:
        graphs = ctc_graphs(targets, topology=topology)
    for x, target, graph in zip(scores, targets, graphs, strict=True):
        texts = texts_of([{(token,): 0.0} for token in target], wildcard, *options.values())
        assert reference.total(x, graph).item() == pytest.approx(log_sum_over(texts, x, topology))
    check_against_float64(scores, [4, 3, 2], graphs, device)
    check_best_path(scores, [4, 3, 2], graphs, device)


@pytest.mark.slow_if_interpreted
def test_a_target_of_several_tiles(device, regime):
    check_against_float64(torch.randn(1, 22, 40), [22], ctc_graphs([list(range(1, 21))]), device)


@pytest.mark.parametrize(("labels", "wildcard"), [(300, None), (520, None), (300, 4)])
def test_targets_of_more_states_than_a_program_has_threads(native, labels, wildcard):
    given, frames = (torch.randint(1, 4, (2, labels)), [labels, 3]), 3 * labels // 2
    graphs = wildcard_graphs(*given, wildcard=wildcard) if wildcard else ctc_graphs(*given)
    check_against_float64(torch.randn(2, frames, 5), [frames, 9], graphs, native, max_memory=2**30 * (labels > 300))


@pytest.mark.slow
def test_long_targets_with_wildcards(native, regime):
    graphs = wildcard_graphs(torch.randint(1, 4, (2, 1000)), [1000, 3], wildcard=4, wrong_weight=-1.0)
    check_against_float64(torch.randn(2, 1200, 5), [1200, 9], graphs, native, max_memory=0)


@TOPOLOGIES
@pytest.mark.parametrize("wildcard", [None, 4])
def test_word_graphs_sum_over_their_texts(topology, wildcard):
    transcripts = [
        [{(1, 2): -0.5, (2,): -1.0, (3, 1, 2): -0.1}, {(2,): 0.0, (): -2.0}],
        [],
        [{(): -0.3, (1,): -0.2}, {(): -0.4, (1, 1): 0.0}],
    ]
    scores = torch.randn(3, 4, 5).double()
    graphs = word_graphs(transcripts, topology=topology, wildcard=wildcard, missing_weight=-0.7, wrong_weight=-1.9)
    for x, words, found in zip(scores, transcripts, total_score(scores, [4] * 3, graphs), strict=True):
        assert found.item() == pytest.approx(log_sum_over(texts_of(words, wildcard, -0.7, -1.9), x, topology))


def test_the_best_path_tells_each_words_spelling_and_frames():
    graphs = word_graphs([[[1, 2], [[3], []], [[2, 4], [1, 4]]]])
    spans = best_path(torch.eye(5)[None, [0, 1, 2, 2, 1, 0, 4]], [7], graphs).spans(blank=0)[0]
    words = [graphs[0].aux_labels[span.arc].item() for span in spans]
    assert (words, [span[:3] for span in spans]) == ([0, 0, 2, 2], [(1, 1, 2), (2, 2, 4), (1, 4, 5), (4, 6, 7)])


@TOPOLOGIES
def test_compose_ctc_sums_over_the_acceptors_texts_and_passes_gradients_on(topology):
    graph, scores = random_fsa(3, 7, 2), torch.randn(1, 3, 3).double()
    graph = Fsa.from_arcs(
        graph.sources, graph.destinations, graph.labels + 1, graph.weights.double(), graph.finals.double()
    )
    texts = [
        (graph.labels[list(path)].tolist(), weight)
        for n in range(4)
        for path, weight in reference.path_scores(torch.zeros(n, 3), graph).items()
    ]

    def score(weights, finals):
        return total_score(scores, [3], compose_ctc(graph.with_weights(weights, finals), topology=topology))

    assert score(graph.weights, graph.finals).item() == pytest.approx(log_sum_over(texts, scores[0], topology))
    assert torch.autograd.gradcheck(score, (graph.weights.requires_grad_(), torch.randn(3).double().requires_grad_()))


@pytest.mark.parametrize(
    ("targets", "labels", "lengths", "message"),
    [
        ([[1, 2], [1, 5]], [2, 2], [3, 3], r"targets\[1, 1\] is 5, but the vocabulary has 5 entries"),
        ([[1, 2], [0, 1]], [2, 2], [3, 3], r"targets\[1, 0\] is 0, which is a blank"),
        ([[1, 2], [1, 4]], [2, 2], [3, 3], r"targets\[1, 1\] is 4, the wildcard"),
        ([[1, 2], [1, 2]], [2, 3], [3, 3], r"target_lengths\[1\] is 3, but targets has room for 2"),
        ([[1, 2], [1, 2]], [2, 2], [3, 4], r"^lengths\[1\] is 4, but the scores have 3 frames"),
    ],
)
@pytest.mark.slow_if_interpreted
def test_a_bad_target_is_named_or_else_gives_nan(device, targets, labels, lengths, message):
    scores, targets, lengths = (
        torch.zeros(2, 3, 5, device=device),
        torch.tensor(targets, device=device),
        torch.tensor(lengths, device=device),
    )
    graphs = wildcard_graphs(targets, labels, wildcard=4)
    with pytest.raises(ValueError, match=message):
        total_score(scores, lengths, graphs)
    assert total_score(scores, lengths, graphs, validate=False).isnan().tolist() == [False, True]
    assert best_path(scores, lengths, graphs, validate=False).labels[1].tolist() == [-1] * 3


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ctc_graphs([[1]], topology="minimal"), "topology must be 'standard' or 'compact'"),
        (lambda: ctc_graphs([[1]], blank=-1), "blank is -1, but must be from 0"),
        (lambda: ctc_graphs(torch.ones(3)), "targets must be B×S"),
        (lambda: ctc_graphs([[1, 0]])[0], r"targets\[0, 1\] is 0, which is a blank"),
        (lambda: ctc_graphs([[1, 2], [1]], [2, 2])[0], r"targets\[1, 1\] is -1"),
        (lambda: wildcard_graphs([[1]], wildcard=0), "blank and wildcard are both 0"),
        (lambda: wildcard_graphs([[1]], wildcard=2, wrong_weight=math.nan), "wrong_weight is nan"),
        (lambda: total_score(torch.zeros(1, 1, 2), [1], wildcard_graphs([[1]], wildcard=2)), "wildcard is 2, but"),
        (lambda: word_graphs([[[1], [[2], [0]]]]), r"transcripts\[0\]\[1\] holds 0, but"),
        (lambda: word_graphs([[[1]], [[-1]]]), r"transcripts\[1\]\[0\] holds -1, but"),
        (lambda: word_graphs([[[1.5]]]), r"transcripts\[0\]\[0\] holds 1.5, but"),
        (lambda: word_graphs([[[1, [2]]]]), r"transcripts\[0\]\[0\] holds \[2\], but"),
        (lambda: word_graphs([[1, 2]]), r"transcripts\[0\]\[0\] must be a list of tokens"),
        (lambda: word_graphs([[[]]]), r"transcripts\[0\]\[0\] must be a list of tokens"),
        (lambda: compose_ctc(Fsa.from_arcs([0, 0], [0, 0], [1, 0], [0, 0], {0: 0})), "arc 1 has the label 0, which"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
