"""Making, reading, writing and drawing acceptors."""

import copy
import gzip
import itertools
import math
import pickle
import shutil

import pytest
import torch

from pathsum import wfst
from pathsum.fsa import Fsa, FsaBatch, total_score
from pathsum.search import NgramLM
from tests.acceptors import random_fsa
from tests.reference import fsa as reference

OPENFST = "2 0 1 1 0.5\n2 1 0 0 1.5\n1 0 2 2\n0 0 3 3 0.25\n1 2.0\n0\n"
"""It starts in state 2, whose epsilon leads to a final state."""


def texts(graph, vocabulary=3):
    """The weight of each text of up to three labels."""
    every = [text for n in range(4) for text in itertools.product(range(vocabulary), repeat=n)]
    weights = {text: reference.total(torch.eye(vocabulary)[list(text)].log(), graph).item() for text in every}
    return {text: weight for text, weight in weights.items() if weight > -math.inf}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sources": [0, -1]}, r"arc 1: sources\[1\] is -1"),
        ({"destinations": [0, 2], "finals": [0.0, 0.0]}, r"arc 1: destinations\[1\] is 2, but must be .* 0 to 1"),
        ({"destinations": [2**24, 0]}, r"arc 0: destinations\[0\] is 16777216"),
        ({"labels": [0, -1]}, r"arc 1: labels\[1\] is -1"),
        ({"labels": [0.5, 1]}, r"arc 0: labels\[0\] is 0.5"),
        ({"labels": [0]}, "labels has 1 entries, but sources has 2"),
        ({"aux_labels": [0]}, "aux_labels has 1 entries"),
        ({"weights": [0.0, math.nan]}, "arc 1 has the weight nan"),
        ({"weights": torch.tensor([math.inf, 0.0])}, "arc 0 has the weight inf"),
        ({"weights": "ab"}, "weights must be a list of numbers"),
        ({"finals": {1: math.nan}}, "final state 1 has the weight nan"),
        ({"finals": {-1: 0.0}}, r"the states of finals\[0\] is -1"),
        ({"finals": {1}}, "finals must be a list of numbers"),
        ({"finals": []}, "finals lists 0 states"),
    ],
)
def test_a_malformed_graph_is_named(change, message):
    good = {"sources": [0, 1], "destinations": [1, 1], "labels": [0, 1], "weights": [0, 0], "finals": {1: 0}}
    with pytest.raises((ValueError, TypeError), match=message):
        Fsa.from_arcs(**good | change)


def test_a_call_names_the_arc_or_argument_that_does_not_fit(device):
    good, bad = (Fsa.from_arcs([0, 0], [0, 0], [0, label], [0, 0], {0: 0}) for label in (1, 2))
    scores = torch.zeros(2, 3, 2, device=device)
    for lengths, graphs, message in [
        ([3, 3], bad, r"arc 1 of the graph has the label 2, but the vocabulary has 2 entries \(0 to 1\)"),
        ([3, 3], [good, bad], r"arc 1 of graphs\[1\] has the label 2"),
        ([3, 3], [good], "there are 1 graphs or targets, but the batch has 2"),
        ([3, 3], [good, None], r"graphs\[1\] must be an Fsa, not NoneType"),
        ([3, 3], "0 1 2", "graphs must be an Fsa"),
        (torch.tensor([3, 4], device=device), good, r"lengths\[1\] is 4, but the scores have 3 frames"),
        ([3], good, "lengths has 1 entries"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            total_score(scores, lengths, graphs)
    assert total_score(scores, [-1, 2], good, validate=False).isnan().tolist() == [True, False]
    with pytest.raises(ValueError, match=r"weights has shape \(3,\), but this Fsa needs \(2,\)"):
        good.with_weights(torch.zeros(3))


def test_an_optimisers_steps_reach_the_graph_and_copies_work():
    weights, final = torch.nn.Parameter(torch.zeros(2)), torch.tensor(-1.0, requires_grad=True)
    graph = Fsa.from_arcs([0, 0], [1, 1], [0, 1], weights, {1: final})
    batch, scores = FsaBatch([graph, random_fsa(2, 3, 2)]), torch.zeros(2, 1, 2)
    total_score(scores, [1, 1], batch)[0].backward()
    assert (weights.grad.tolist(), final.grad.item()) == ([0.5, 0.5], 1.0)
    torch.optim.SGD([weights], lr=2.0).step()
    assert total_score(scores, [1, 1], batch)[0].item() == pytest.approx(math.log(2) - 2)
    for other in pickle.loads(pickle.dumps(batch[1:])), copy.deepcopy(batch[1:]):
        assert total_score(scores[:1], [1], other) == total_score(scores, [1, 1], batch)[1]


def test_openfsts_text_in_all_its_forms(tmp_path):
    expected = {(): -3.5} | {(first, *[2] * n): w - n / 4 for first, w in [(0, -0.5), (1, -1.5)] for n in range(3)}
    graph = Fsa.from_text(OPENFST)
    assert (texts(graph), graph.num_states) == (expected, 2)
    assert torch.equal(graph.aux_labels, graph.labels + 1)
    named = "2 0 a 0.5\n2 1 <eps> 1.5\n1 0 b\n0 0 c 0.25\n1 2.0\n0"
    assert texts(Fsa.from_text(named, acceptor=True, tokens=["<eps>", "a", "b", "c"])) == expected
    assert Fsa.from_text(OPENFST, columns=[-1, 7, 8, 9]).labels.tolist() == (graph.labels + 7).tolist()
    path = tmp_path / "graph.txt"
    for data in OPENFST.replace("\n", "\r\n").encode("utf-16"), gzip.compress(OPENFST.encode("utf-8-sig")):
        path.write_bytes(data)
        assert texts(Fsa.read(path)) == expected
    assert texts(Fsa.from_graph(wfst.Graph.read(path))) == expected
    assert Fsa.from_text("0 1 0 5\n1 1 1 6\n1").aux_labels is None


@pytest.mark.parametrize("format", ["openfst", "k2"])
@pytest.mark.parametrize("aux_labels", [None, range(12)])
def test_text_comes_back_as_it_went(format, aux_labels):
    graph = random_fsa(4, 12, 3)
    graph.weights[5] = -math.inf
    graph = Fsa.from_arcs(*graph.table, graph.weights, graph.finals, aux_labels=aux_labels)
    again = Fsa.from_text(graph.to_text(format), format, acceptor=aux_labels is None)
    assert texts(again) == pytest.approx(texts(graph))
    assert aux_labels is None or torch.equal(graph.labels[again.aux_labels], again.labels)
    lone = Fsa.from_arcs([1], [1], [0], [0.0], {1: 0.0})
    assert texts(Fsa.from_text(lone.to_text(format), format, acceptor=True)) == {}


@pytest.mark.parametrize("seed", range(5))
def test_removing_epsilons_keeps_each_texts_weight(seed):
    """With E the matrix of the epsilons' probabilities, they weigh (I − E)⁻¹ between any two labels."""
    torch.manual_seed(seed)
    (sources, destinations), labels, costs = torch.randint(6, (2, 30)), torch.randint(3, (30,)), torch.rand(30).double()
    labels[(sources < destinations) & (torch.rand(30) < 0.6)] = -1
    sources[0], labels[0], matrices = 0, 0, torch.zeros(4, 6, 6).double()
    matrices.index_put_((labels, sources, destinations), (-costs).exp(), accumulate=True)
    closure, arcs = (torch.eye(6) - matrices[-1]).inverse(), (sources, destinations, labels + 1, costs)
    lines = [" ".join(map(str, arc)) for arc in zip(*(field.tolist() for field in arcs), strict=True)]
    found = texts(Fsa.from_text("\n".join([*lines, "5", "3"]), acceptor=True))
    for text in (text for n in range(4) for text in itertools.product(range(3), repeat=n)):
        row = closure[0]
        for label in text:
            row = row @ matrices[label] @ closure
        assert math.exp(found.get(text, -math.inf)) == pytest.approx((row[3] + row[5]).item())


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "is empty"),
        ("0 1 2\n1", {}, "line 1: has 3 fields, but in OpenFst's text an arc has 4 or 5"),
        ("0 1 2 2 0.5\n1", {"acceptor": True}, "line 1: has 5 fields, but in OpenFst's text of an acceptor"),
        ("0 1 2 0.5\n1", {}, "line 1: '0.5' is no label"),
        ("0 1 1 1\n1 2 1 1 nan\n2", {}, "line 2: 'nan' is not a weight"),
        ("0 1 0 0\n1 0 0 0 9\n1", {}, "state 0 is on a cycle of epsilon arcs"),
        ("0 1 1 1\n1 1 3 3\n1", {"columns": [0, 1]}, "line 2: has the label 3, but columns has 2 entries"),
        ("0 1 2000000000 1\n1", {}, "line 1: has the label 2000000000"),
        ("0 1 1 0\n1 2 1 0\n2", {"format": "k2"}, "line 2: is an arc from state 1 to 2"),
        ("0 1 1 0\n1 2 -1 0", {"format": "k2"}, "line 2: is an arc from state 1 to 2"),
        ("0 1 1 inf\n1 2 -1 0\n2", {"format": "k2"}, "line 1: 'inf' is not a weight"),
        ("0 1 1 0\n1 2 -1 0\n2", {}, "line 2: '-1' is no label"),
        ("0 1 1 0\n", {"format": "k2"}, "is cut short"),
        ("0 1 -1 -1 0\n1", {"format": "k2"}, "line 1: has 5 fields, but in k2's text of an acceptor"),
        ("0", {"format": "kaldi"}, "format must be 'openfst' or 'k2'"),
    ],
)
def test_bad_text_is_named(text, options, message):
    with pytest.raises(ValueError, match=message):
        Fsa.from_text(text, **options)


def test_a_graph_that_would_grow_too_large_is_refused_before_it_does(monkeypatch):
    monkeypatch.setattr("pathsum.fsa.arcs.MAX_ARCS", 100)
    chain = "".join(f"{i} {i + 1} 0\n{i} {i + 1} 1\n" for i in range(30))
    with pytest.raises(ValueError, match="without its epsilons the graph would have"):
        Fsa.from_text(chain + "30", acceptor=True)


@pytest.mark.filterwarnings("ignore:.*discounts")
@pytest.mark.parametrize("order", [1, 2, 4])
def test_an_ngrams_acceptor_gives_each_text_one_path_with_the_models_score(order):
    lm = NgramLM.from_text(["1 2 1 2 2", "2 1 1", "1 2", "9 1"], order=order)
    graph = Fsa.from_ngram(lm, 4)
    expected = {t: lm.score(list(map(str, t))) for n in range(4) for t in itertools.product([1, 2, 3], repeat=n)}
    assert texts(graph, 4) == pytest.approx(expected, abs=1e-5)
    assert len(reference.paths(graph, 3)) == 27
    assert texts(Fsa.from_ngram(lm, ["2", "</s>", "_"], blank=-1))[0, 0] == pytest.approx(lm.score("2 2"), abs=1e-5)
    with pytest.raises(ValueError, match="has none of the tokens, such as 'a', 'b'"):
        Fsa.from_ngram(lm, ["_", "a", "b"])


def test_drawing(tmp_path, monkeypatch):
    graph = Fsa.from_arcs([0, 1], [1, 1], [0, 1], [-0.5, 0.0], {1: -2.0})
    graph.draw(tmp_path / "graph.dot", ['"'])
    lines = (tmp_path / "graph.dot").read_text().splitlines()
    assert {'  0 -> 1 [label="\\"/-0.5"]', '  1 -> 1 [label="1"]', '  1 [label="1/-2", shape=doublecircle]'} < set(
        lines
    )
    (tmp_path / "mine.dot").write_text("mine")
    with pytest.raises(FileExistsError):
        graph.draw(tmp_path / "mine.dot")
    with pytest.raises(ValueError, match=r"must end in \.svg, \.png, \.pdf or \.dot, not '\.txt'"):
        graph.draw(tmp_path / "graph.txt")
    monkeypatch.setenv("PATH", "")
    assert graph._repr_svg_() is None
    with pytest.raises(RuntimeError, match="needs Graphviz"):
        graph.draw(tmp_path / "graph.svg")


@pytest.mark.skipif(shutil.which("dot") is None, reason="needs Graphviz")
def test_graphviz_makes_a_picture(tmp_path):
    graph = Fsa.from_arcs([0], [1], [0], [-0.5], {1: 0.0})
    graph.draw(tmp_path / "graph.svg", ["▁a\\"])
    assert ">▁a\\/&#45;0.5<" in (tmp_path / "graph.svg").read_text(encoding="utf-8")
    assert "<svg" in graph._repr_svg_()
