import collections
import math
import pickle
import shutil
import subprocess
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from pathsum import kernels
from pathsum.wfst import Decoder, Graph
from tests.graphs import COLUMNS, SPELLING, ctc_fst, frames, graph_of, random_fst
from tests.reference.wfst import Fst, all_paths, shortest

pytestmark = pytest.mark.usefixtures("few_lanes")


def without_epsilon_cycles(fst):
    """And without ties, which would leave the order open."""
    arcs = [arc for arc in fst.arcs if arc[2] or arc[0] < arc[1]]
    return fst._replace(arcs=[(*arc[:4], float(np.float32(arc[4] + math.sin(i * i)))) for i, arc in enumerate(arcs)])


def read_back(lattice, folder, scale=1.0):
    """Kaldi's text as a graph whose weights hold the acoustic costs."""
    lattice.save(folder / "a b.lat")
    key, *lines, blank, end = (folder / "a b.lat").read_text().split("\n")
    assert (key, blank, end) == ("a_b ", "", "")
    listed = [
        (*map(int, line.split()[:-1]), np.dot([1, scale], list(map(float, line.split()[-1].split(",")))))
        for line in lines
    ]
    return Fst([arc for arc in listed if len(arc) == 5], dict(arc for arc in listed if len(arc) == 2), listed[0][0])


def by_words(paths):
    best = {}
    for path in paths:
        best.setdefault(path[1], path)
    return list(best.values())


def distance(a, b):
    if not a or not b:
        return len(a) + len(b)
    return min(distance(a[1:], b[1:]) + (a[0] != b[0]), distance(a[1:], b) + 1, distance(a, b[1:]) + 1)


def test_small_graphs_against_brute_force(device, interpreted, tmp_path):
    for seed in range(2 if interpreted else 60):
        fst, scores, beam = without_epsilon_cycles(random_fst(seed, 6, 22)), torch.randn(1, 4, COLUMNS), 1 + seed % 3
        bonuses = {1: 0.7, 3: -0.4} if seed % 2 else {}
        decoder = Decoder(graph_of(fst, device), beam=math.inf, acoustic_scale=0.5, lattice_beam=beam)
        (found,) = decoder.decode(scores.to(device), boost=bonuses)
        expected, listed = all_paths(fst, scores[0].tolist(), beam, 0.5, bonuses), found.lattice.nbest(1000)
        assert [(each.labels, each.words) for each in listed] == [path[:2] for path in by_words(expected)], seed
        costs = [(each.graph_cost, each.acoustic_cost) for each in listed]
        np.testing.assert_allclose(costs, [path[2:] for path in by_words(expected)], atol=1e-6)
        assert found.lattice.nbest(3) == listed[:3]
        if not expected:
            continue
        assert (found.words, found.spans, found.bonus) == (
            listed[0].words,
            listed[0].spans,
            pytest.approx(listed[0].bonus),
        )
        assert found.cost == pytest.approx(listed[0].cost, abs=1e-5)
        # The file holds each of those paths once, and no arc that none of them takes.
        written, silence = read_back(found.lattice, tmp_path, 0.5), [[0.0] * COLUMNS] * 4
        near = all_paths(written, silence, beam)
        assert collections.Counter(path[:2] for path in near) == collections.Counter(path[:2] for path in expected)
        assert len(written.arcs) == found.lattice.num_arcs
        for arc in written.arcs[::5]:
            fewer = written._replace(arcs=[other for other in written.arcs if other is not arc])
            total = near[0][2] + beam
            assert (
                sum(path[2] <= total for path in all_paths(fewer, silence, beam)) < len(near)
                or not shortest(fewer, silence)[1]
            )
        texts = {path[1] for path in all_paths(written, silence, math.inf)}
        assert found.lattice.oracle_errors("2 1 3") == min(distance(text, (2, 1, 3)) for text in texts)


def test_epsilon_cycles_give_each_text_at_its_best_cost(device, interpreted):
    for seed in range(1 if interpreted else 40):
        fst, scores = random_fst(seed), torch.randn(1, 3, COLUMNS)
        (found,) = Decoder(graph_of(fst, device), beam=math.inf, word_penalty=0.2, lattice_beam=2).decode(
            scores.to(device)
        )
        listed = found.lattice.nbest(6)
        assert len({each.words for each in listed}) == len(listed) >= found.reached_final
        for each in listed if found.reached_final else []:
            assert each.cost == pytest.approx(shortest(fst, scores[0].tolist(), 1, 0.2, words=each.words)[0], abs=1e-5)
            assert found.lattice.oracle_errors(each.text) == 0


def test_small_buffers_and_the_back_end_change_no_lattice(device, interpreted, shrink_buffers, tmp_path):
    fst, scores = random_fst(5, 30, 200), torch.randn(1, 10 if interpreted else 700, COLUMNS)
    options = {"beam": 3.0, "max_active": 12, "min_active": 0, "lattice_beam": 1.5}
    with mock.patch.object(kernels, "backend", return_value="cpu"):
        expected = read_back(Decoder(graph_of(fst), **options).decode(scores)[0].lattice, tmp_path)
    shrink_buffers()
    (found,) = Decoder(graph_of(fst, device), **options).decode(scores.to(device))
    assert read_back(found.lattice, tmp_path) == expected
    assert len(expected.arcs) > 2 * scores.shape[1]


@pytest.fixture
def rivals():
    """A, by an arc and twice more by backing off; B, which sounds better and is less likely; then C."""
    arcs = [(0, 1, 1, 1, 1.0), (0, 2, 0, 0, 0.5), (2, 1, 1, 1, 0.5), (2, 3, 0, 0, 0.0), (3, 1, 1, 1, 0.75)]
    arcs += [(0, 1, 2, 2, 3.0), (1, 4, 3, 0, 0.0), (4, 5, 1, 3, 0.0)]
    graph = graph_of(Fst(arcs, {5: 0.25}), words=["", "A", "B", 'C<&"\\n'], separator=2)
    scores = torch.tensor([[[-2.0, -1, -9], [-9, -9, 0], [-0.5, -9, -9]]])
    return Decoder(graph, lattice_beam=6).decode(scores)[0].lattice


def test_a_text_counts_once_in_a_confidence(rivals):
    assert rivals.confidences() == pytest.approx((1 / (1 + math.exp(-1)), 1))


def test_other_scales_and_a_users_costs(rivals):
    def first(lattice):
        return [(each.spellings[0], each.graph_cost, each.acoustic_cost, each.cost) for each in lattice]

    assert first(rivals.nbest(5)) == [("A", 1.25, 2.5, 3.75), ("B", 3.25, 1.5, 4.75)]
    louder = rivals.rescaled(acoustic_scale=4, word_penalty=1)
    assert first(louder.nbest(5)) == [("B", 5.25, 6, 11.25), ("A", 3.25, 10, 13.25)]
    assert louder.confidences()[0] == pytest.approx(1 / (1 + math.exp(-2)))
    assert first(louder.rescaled(graph_scale=0).nbest(1)) == [("B", 2, 6, 8)]
    rescored = rivals.rescore(lambda texts: [each.acoustic_cost for each in texts])
    assert first(rescored) == [("B", 3.25, 1.5, 1.5), ("A", 1.25, 2.5, 2.5)]


def test_bad_arguments(rivals, tmp_path):
    for call, message in [
        (lambda: rivals.nbest(-1), "n is -1"),
        (lambda: rivals.rescore(lambda texts: [1.0]), "must return 2 costs"),
        (lambda: rivals.rescaled(acoustic_scale=-1), "acoustic_scale is -1"),
        (lambda: rivals.save(tmp_path / "a.png"), "must end in one of"),
        (lambda: rivals.save(tmp_path / "a.lat", key="a\nb"), "without white space"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert not list(tmp_path.iterdir())
    (found,) = Decoder(graph_of(Fst([(0, 0, 0, 1, 1.0)], {0: 0})), lattice_beam=2.5).decode(torch.zeros(1, 0, 1))
    assert [each.words for each in found.lattice.nbest(9)] == [(), (1,), (1, 1)]
    with pytest.raises(ValueError, match="cycle of epsilons negative"):
        found.lattice.rescaled(word_penalty=-2).nbest(1)


def test_an_unknown_word_is_one_text_with_its_known_twin():
    scores = frames("A B | B A", ["_", "|", "A", "B"])
    scores[0, 3, 2] = -1
    (found,) = Decoder(Graph.read(SPELLING), beam=30, lattice_beam=15).decode(scores)
    assert sorted(each.text for each in found.lattice.nbest(9)) == ["ab a", "ab ba"]
    assert [found.lattice.oracle_errors(text) for text in ("ab ba", "ab a", "ab b", "ab baa", "ba", "")] == [
        0,
        0,
        1,
        1,
        1,
        2,
    ]
    assert found.lattice.confidences()[0] == 1


def test_an_unfinished_search_has_a_lattice_and_a_failed_one_an_empty_one(device, tmp_path):
    tokens = list("_|ABCDE")
    graph = graph_of(ctc_fst([("A B |", 0), ("C D E |", 2)], tokens), device, blank=0, separator=1)
    scores = frames("A B | C D", tokens).repeat(2, 1, 1)
    scores[1, 2] = math.nan
    unfinished, failed = Decoder(graph, beam=5, min_active=0, lattice_beam=4).decode(scores.to(device))
    assert [(each.words, each.cost) for each in unfinished.lattice.nbest(5)] == [((1,), 0)]
    empty = failed.lattice
    assert (empty.nbest(3), empty.confidences(), empty.oracle_errors("a b"), empty.num_arcs) == ([], (), 2, 0)
    for name in ("a.fst", "a.dot", "a.lat"):
        empty.save(tmp_path / name)
    assert (tmp_path / "a.lat").read_text() == "a \n\n"


def test_skipped_frames_come_back_in_the_lattice(native, tmp_path):
    tokens = list("_|AL")
    graph = graph_of(ctc_fst([("A L |", 2), ("A L L |", 2)], tokens), native, blank=0, separator=1)
    scores = frames("_ _ A L _ _ _ L | _ _", tokens) - 0.001
    (found,) = Decoder(graph, skip_blanks_above=0.99, lattice_beam=3).decode(scores.to(native))
    (only,) = found.lattice.nbest(2)
    assert (only.labels, only.spans, only.cost) == (found.labels, found.spans, pytest.approx(0.011))
    assert all_paths(read_back(found.lattice, tmp_path), [[0] * 4] * 11, 0)[0][:3] == (
        found.labels,
        (2,),
        pytest.approx(0.011),
    )


def test_a_pickle_of_a_result_leaves_out_the_graph_and_its_other_words(tmp_path):
    arcs = [(0, 1, 1, 1, 0.0), (0, 1, 2, 2, 1.0), *[(2, 2, 1, word, 0.0) for word in range(3, 9000)]]
    graph = graph_of(Fst(arcs, {1: 0.0}), words=[f"w{i}" for i in range(9000)])
    decoder = Decoder(graph, lattice_beam=6)
    stream = decoder.open(boost={"w2": 0.5})
    results = decoder.advance([stream], torch.zeros(1, 1, 2))[0], stream.finish()
    data = pickle.dumps(results)
    assert len(data) < 4000
    (partial, found), lattice = pickle.loads(data), results[1].lattice
    assert (partial.text, found, found.lattice.confidences()) == ("w1", results[1], lattice.confidences())
    for other in (lattice, found.lattice, pickle.loads(pickle.dumps(found.lattice))):
        assert [(each.text, each.bonus) for each in other.rescaled(graph_scale=0).nbest(3)] == [("w2", 0.5), ("w1", 0)]
        assert (other.oracle_errors("w2"), read_back(other, tmp_path)) == (0, read_back(lattice, tmp_path))


def test_openfst_finds_the_same_best_path(rivals, tmp_path):
    kaldifst = pytest.importorskip("kaldifst")
    rivals.save(tmp_path / "a.fst")
    fst = kaldifst.StdVectorFst.read(str(tmp_path / "a.fst"))
    _, labels, words, weight = kaldifst.get_linear_symbol_sequence(kaldifst.shortest_path(fst))
    assert (fst.num_states, labels, words, weight.value) == (rivals.num_states, [1, 3, 1], [1, 3], 3.75)


def test_a_drawing_keeps_words_as_text(rivals, tmp_path):
    rivals.save(tmp_path / "a.dot")
    assert '[label="1:C&lt;&amp;&quot;\\\\n/0.5"]' in (tmp_path / "a.dot").read_text(encoding="utf-8")
    if shutil.which("dot"):
        picture = ElementTree.fromstring(subprocess.check_output(["dot", "-Tsvg", tmp_path / "a.dot"]))
        assert '1:C<&"\\n/0.5' in picture.itertext()


def test_real_speech_has_kaldis_oracle_and_less_confidence_in_wrong_words(native, real_graph, real_scores, shared):
    names, scores, lengths = real_scores
    references = dict(line.split(maxsplit=1) for line in (shared / "speech" / "text").read_text().splitlines())
    found = Decoder(real_graph.to(native), lattice_beam=6).decode(scores.to(native), lengths)
    assert found == Decoder(real_graph).decode(scores, lengths)
    # LatticeSimpleDecoder's has 61.
    assert sum(each.lattice.oracle_errors(references[name]) for name, each in zip(names, found, strict=True)) <= 63
    confidences = {True: [], False: []}
    for name, each in zip(names, found, strict=True):
        (best,) = each.lattice.nbest(1)
        assert (best.text, best.cost) == (each.text, pytest.approx(each.cost, abs=1e-3))
        for word, confidence in zip(best.spellings, each.lattice.confidences(), strict=True):
            confidences[word in references[name].split()].append(confidence)
    assert np.mean(confidences[True]) > 0.95
    assert np.mean(confidences[False]) < 0.85
