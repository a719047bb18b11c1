import math
from unittest import mock

import numpy as np
import pytest
import torch

from pathsum import kernels
from pathsum.wfst import Decoder, Graph, search
from tests.graphs import COLUMNS, ctc_fst, frames, graph_of, random_fst
from tests.reference.wfst import Fst, shortest

pytestmark = pytest.mark.usefixtures("few_lanes")
TOKENS = ["_", "|", "A", "B", "C", "D", "E", "L", "T", "R"]


def on_the_cpu(fst, scores, lengths=None, **options):
    with mock.patch.object(kernels, "backend", return_value="cpu"):
        return Decoder(graph_of(fst), **options).decode(scores.cpu(), lengths)


@pytest.mark.parametrize("beam", [math.inf, 1.5])
def test_random_graphs_give_the_shortest_path(device, interpreted, beam):
    for seed in range(3 if interpreted else 150):
        fst, scores, lengths = random_fst(seed), torch.randn(3, 5, COLUMNS), [5, seed % 3, 1]
        scores[torch.rand_like(scores) < 0.1] = -math.inf
        scale, penalty = (1.0, 0.0) if seed % 2 else (0.7, 0.3)
        decoder = Decoder(graph_of(fst, device), beam=beam, min_active=0, acoustic_scale=scale, word_penalty=penalty)
        for found, rows, length in zip(
            decoder.decode(scores.to(device), lengths), scores.tolist(), lengths, strict=True
        ):
            cost, is_final = shortest(fst, rows[:length], scale, penalty, beam)
            assert (found.cost, found.reached_final) == (pytest.approx(cost, abs=2e-5), is_final), seed
            assert len(found.labels) == (length if cost < math.inf else 0)
            if cost < math.inf and beam == math.inf:
                own, _ = shortest(fst, rows[:length], scale, penalty, labels=found.labels, words=found.words)
                assert own == pytest.approx(cost, abs=2e-5), seed


@pytest.mark.parametrize("whole", [False, True], ids=["apart", "tied"])
@pytest.mark.parametrize(("beam", "least", "most"), [(9.0, 0, 7), (0.0, 9, 40), (math.inf, 3, 18)])
def test_pruning_keeps_its_bounds_and_the_back_ends_agree_to_the_bit(device, interpreted, whole, beam, least, most):
    for seed in range(1 if interpreted else 20):
        fst, scores = random_fst(seed, 40, 400, whole), torch.randn(1, 3 if interpreted else 12, COLUMNS)
        scores, options = scores.round() if whole else scores, {"beam": beam, "min_active": least, "max_active": most}
        (found,) = Decoder(graph_of(fst, device), **options).decode(scores.to(device))
        assert [found] == on_the_cpu(fst, scores, **options)
        assert least <= found.statistics.most_tokens <= most
        assert found.statistics.tokens >= least * found.statistics.frames


def fan(count, weights):
    """One state with an arc to each of many others, and a word on each."""
    ends = np.arange(1, count + 1)
    return Graph.from_arcs(0 * ends, ends, 1 + 0 * ends, ends, weights, np.append(math.inf, 0.0 * ends))


@pytest.mark.parametrize(("least", "most", "kept"), [(0, 8, 8), (0, 1, 1), (3, 50, 3)])
def test_max_active_and_min_active_keep_the_best(device, least, most, kept):
    weights = torch.randperm(60).float() * (20 if least else 0.1)
    finals = torch.cat([torch.tensor([math.inf]), -2 * weights])
    ends = np.arange(1, 61)
    graph = Graph.from_arcs(0 * ends, ends, 1 + 0 * ends, ends, weights, finals).to(device)
    (found,) = Decoder(graph, min_active=least, max_active=most).decode(torch.zeros(1, 1, 1, device=device))
    # The final weights favour the worst survivor.
    assert found.words == (weights.argsort()[kept - 1].item() + 1,)


def test_of_equal_paths_the_first_wins_every_time(device, interpreted):
    count = 150 if interpreted else 5000
    decoder = Decoder(fan(count, np.zeros(count)).to(device), max_active=100)
    found = decoder.decode(torch.zeros(2 if interpreted else 100, 1, 1, device=device))
    assert {(each.words, each.cost, each.statistics.most_tokens) for each in found} == {((1,), 0, 100)}


def test_a_state_with_100000_arcs_outgrows_the_buffers_and_loses_nothing(native):
    weights = np.zeros(100_000)
    weights[76_543] = -1e-3
    (found,) = Decoder(fan(100_000, weights).to(native)).decode(torch.zeros(1, 1, 1, device=native))
    assert (found.words, found.statistics.arcs) == ((76_544,), 100_000)
    assert found.statistics.repeated_frames > 0


def test_small_buffers_change_nothing(device, interpreted, shrink_buffers):
    fst, scores = random_fst(5, 30, 200), torch.randn(2, 14 if interpreted else 300, COLUMNS)
    lengths = [scores.shape[1], 3]
    expected = on_the_cpu(fst, scores, lengths, beam=3.0, min_active=0)
    shrink_buffers()
    found = Decoder(graph_of(fst, device), beam=3.0, min_active=0).decode(scores.to(device), lengths)
    assert found == expected
    assert found[0].statistics.repeated_frames >= 2


def test_streams_that_outnumber_the_programs_take_turns(device, interpreted, monkeypatch):
    if interpreted:
        monkeypatch.setattr(kernels.load("wfst", device), "ROUND_FRAMES", 2)
        monkeypatch.setattr(kernels.load("wfst", device), "MAX_ROUNDS", 3)
    count, longest = (3, 7) if interpreted else (700, 450)
    fst, scores = random_fst(5, 30, 200), torch.randn(count, longest, COLUMNS)
    lengths, options = [longest, *torch.randint(longest, (count - 1,)).tolist()], {"beam": 3.0, "min_active": 0}
    found = Decoder(graph_of(fst, device), **options).decode(scores.to(device), lengths)
    assert found == on_the_cpu(fst, scores, lengths, **options)


def test_so_do_wide_ones_with_lattices(gpu, real_graph, real_scores):
    decoder = Decoder(real_graph.to(gpu), acoustic_scale=0.25, lattice_beam=2.0)
    scores, lengths = real_scores[1][:, :100].to(gpu), [min(length, 100) for length in real_scores[2]]
    few, many = decoder.decode(scores, lengths), decoder.decode(scores.repeat(5, 1, 1), lengths * 5)
    assert many == few * 5
    assert [each.lattice.nbest(3) for each in many] == [each.lattice.nbest(3) for each in few] * 5


@pytest.mark.parametrize("beam", [1e-3, 10.0], ids=["few survive", "all survive"])
def test_a_second_search_starts_with_room_for_the_tokens_of_the_first(native, beam):
    """However many arcs it followed."""
    ends = np.arange(1, 3001)
    sources, targets, weights = np.append(0 * ends, ends), np.append(ends, 0 * ends), np.append(ends, 0 * ends) / 1e3
    graph = Graph.from_arcs(sources, targets, 1 + 0 * sources, 0 * sources, weights, np.zeros(3001))
    decoder, scores = Decoder(graph.to(native), beam=beam, min_active=0), torch.zeros(1, 40, 1, device=native)
    first, second = (decoder.decode(scores)[0] for _ in range(2))
    assert first == second
    assert (first.statistics.repeated_frames > 0, second.statistics.repeated_frames) == (beam > 1, 0)
    assert (decoder._context.hints.breadth > 1) == (beam > 1)


def test_a_path_of_many_epsilons_is_read_whole(device):
    arcs = [(state, state + 1, 0, state + 1, -0.5) for state in range(14)]
    (found,) = Decoder(graph_of(Fst(arcs, {14: 0.0}), device)).decode(torch.zeros(1, 0, 1, device=device))
    assert (found.words, found.cost, found.spans) == (tuple(range(1, 15)), -7, None)


def test_past_the_widest_search_is_an_error(native, monkeypatch):
    monkeypatch.setattr(search, "MAX_SCRATCH", 2**14)
    with pytest.raises(ValueError, match="utterance 1 makes more than 16,384 tokens in frame 0"):
        Decoder(fan(20_000, np.zeros(20_000)).to(native)).decode(torch.zeros(2, 1, 1, device=native), [0, 1])


def test_a_batch_too_large_for_memory_runs_in_turns(native, monkeypatch):
    decoder, scores = Decoder(graph_of(random_fst(1), native)), torch.randn(9, 6, COLUMNS, device=native)
    expected, start = decoder.decode(scores), search.SearchBatch.start

    def start_at_most(most):
        def refusing(context, lengths, boosts):
            if len(lengths) > most:
                raise torch.OutOfMemoryError
            return start(context, lengths, boosts)

        monkeypatch.setattr(search.SearchBatch, "start", refusing)

    start_at_most(2)
    assert decoder.decode(scores) == expected
    start_at_most(0)
    with pytest.raises(torch.OutOfMemoryError):
        decoder.decode(scores)


def test_a_cycle_that_is_negative_only_by_rounding_ends(device):
    arcs = [(0, 1, 0, 0, 0.1), (1, 2, 0, 0, 0.2), (2, 0, 0, 0, -0.3), (2, 2, 1, 1, 0.7)]
    (found,) = Decoder(graph_of(Fst(arcs, {0: 0.0}), device)).decode(torch.full((1, 3, 1), -1.3, device=device))
    assert (found.words, found.cost) == ((1, 1, 1), pytest.approx(6.0))


def test_known_answers_in_a_batch_with_an_empty_utterance(device, shared):
    graph = Graph.read(shared / "graph" / "tiny" / "vector_symbols.fst").to(device)
    scores = torch.full((4, 3, 3), math.nan)
    scores[0] = torch.tensor([[-2, -0.5, -3], [-2, -1, -0.25], [-0.25, -2, -2]])
    scores[2, 0], scores[3, 0] = torch.tensor([-3, -3, -0.25]), torch.tensor([-0.25, -3, -3])
    found = Decoder(graph).decode(scores.to(device), torch.tensor([3, 0, 1, 1], device=device))
    assert [(each.text, each.labels, each.cost, each.reached_final) for each in found] == [
        ("ONE", (2, 3, 1), 2.5, True),
        ("", (), 0, False),
        ("TWO", (3,), 3, True),
        ("THREE", (1,), 1.75, True),
    ]


def test_a_bad_score_or_no_path_harms_no_other_utterance(device):
    graph, scores = graph_of(Fst([(0, 0, 1, 1, 1.0)], {0: 0.0}), device), torch.zeros(5, 3, 2)
    scores[0, 1, 0], scores[1, 1, 0], scores[2, 1, 0], scores[3, 1, 1] = math.nan, math.inf, -math.inf, math.nan
    found = Decoder(graph).decode(scores.to(device))
    np.testing.assert_equal([each.cost for each in found], [math.nan, math.nan, math.inf, 3, 3])
    assert [(each.words, each.labels, each.reached_final) for each in found[:3]] == [((), (), False)] * 3
    assert [each.words for each in found[3:]] == [(1, 1, 1)] * 2


def test_types_and_strides(native, dtype):
    decoder, scores = Decoder(graph_of(random_fst(2), native)), torch.randn(COLUMNS, 6, 2).to(native, dtype)
    strided = scores.permute(2, 1, 0).requires_grad_()
    assert decoder.decode(strided) == decoder.decode(strided.float().contiguous())
    assert decoder.decode(strided[:0]) == []


def test_a_table_maps_labels_to_columns(device):
    fst = Fst([(0, 1, 5, 1, 0.0), (0, 1, 3, 2, 0.0), (1, 1, 4, 0, 0.0)], {1: 0.0})
    graph = graph_of(fst, device, columns=[-1, 0, 0, 1, 0, 0])
    (found,) = Decoder(graph).decode(torch.tensor([[[-2.0, -1], [-3, 0]]], device=device))
    assert (found.words, found.labels, found.cost) == ((2,), (3, 4), 4)


def test_without_a_final_state_the_best_unfinished_path_is_kept(device):
    graph = graph_of(
        ctc_fst([("A B |", 0), ("C D E |", 2)], TOKENS), device, words=["", "AB", "CDE"], blank=0, separator=1
    )
    (found,) = Decoder(graph, beam=5, min_active=0).decode(frames("A B | C D", TOKENS).to(device))
    assert (found.text, found.spans, found.cost, found.reached_final) == ("AB", ((0, 2),), 0, False)


@pytest.mark.parametrize(("threshold", "skipped"), [(1.0, 0), (0.99, 5)])
def test_a_skipped_blank_still_parts_equal_tokens(device, threshold, skipped):
    graph = graph_of(ctc_fst([("A L |", 2), ("A L L |", 2)], TOKENS), device, blank=0, separator=1)
    scores = frames("_ _ A L _ _ _ L | _ _ _ A L |", TOKENS) - 0.001
    (found,) = Decoder(graph, beam=5, min_active=0, skip_blanks_above=threshold).decode(scores.to(device))
    assert (found.words, found.spans, found.labels) == (
        (2, 1),
        ((2, 8), (12, 14)),
        (1, 1, 3, 8, 1, 1, 1, 8, 2, 1, 1, 1, 3, 8, 2),
    )
    assert (found.cost, found.statistics.skipped_frames) == (pytest.approx(0.015), skipped)


def test_skipping_blanks_refuses_logits_but_not_padding(native):
    graph = graph_of(ctc_fst([("A |", 0)], TOKENS), native, blank=0, separator=1)
    decoder, scores = Decoder(graph, skip_blanks_above=0.99), frames("_ A | _", TOKENS).to(native)
    scores[0, 3] += 5
    assert decoder.decode(scores, [3])[0].words == (1,)
    for call in (lambda: decoder.decode(scores), lambda: decoder.advance([decoder.open()], scores)):
        with pytest.raises(ValueError, match=r"log_probs\[0, 3\] is 5, not 0: apply log_softmax"):
            call()


@pytest.mark.parametrize(
    ("search_name", "scale"), [("narrow", 1.0), pytest.param("wide", 0.25, marks=pytest.mark.slow)]
)
def test_real_speech_costs_no_more_than_kaldis(native, real_graph, real_scores, kaldi, search_name, scale):
    names, scores, lengths = real_scores
    found = Decoder(real_graph.to(native), acoustic_scale=scale).decode(scores.to(native), lengths)
    for name, each in zip(names, found, strict=True):
        expected = kaldi[search_name][name]
        assert each.reached_final
        assert each.cost <= expected["cost"] + 0.01
        assert each.text == expected["words"] or each.cost < expected["cost"] - 0.01
    assert Decoder(real_graph, acoustic_scale=scale).decode(scores[2:4], lengths[2:4]) == found[2:4]


def test_a_large_graph_takes_no_more_memory_to_search_than_a_small_one(gpu):
    peaks = []
    for states in (100_000, 25_000_000):
        sources = np.repeat(np.arange(states, dtype=np.int32), 4)
        random = np.random.default_rng(0)
        destinations = random.integers(states, size=len(sources), dtype=np.int32)
        labels = np.tile(np.arange(1, 5, dtype=np.int32), states)
        graph = Graph.from_arcs(sources, destinations, labels, 0 * labels, 0.0 * labels, np.zeros(states)).to(gpu)
        scores = torch.randn(256, 200, 4, device=gpu)
        torch.cuda.reset_peak_memory_stats()
        before, found = torch.cuda.memory_allocated(), Decoder(graph).decode(scores)
        peaks.append(torch.cuda.max_memory_allocated() - before)
        assert [each.cost for each in found] == pytest.approx((-scores.amax(2).sum(1)).tolist(), rel=1e-5)
    assert peaks[1] < min(1.5 * peaks[0], 12 << 30)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"beam": -1}, ValueError, "beam is -1"),
        ({"beam": math.nan}, ValueError, "beam is nan"),
        ({"max_active": 0}, ValueError, "max_active is 0"),
        ({"min_active": 2.5}, TypeError, "min_active must be a whole number"),
        ({"acoustic_scale": 0}, ValueError, "acoustic_scale is 0"),
        ({"word_penalty": math.inf}, ValueError, "word_penalty is inf"),
        ({"word_penalty": -2}, ValueError, "makes an epsilon cycle negative"),
        ({"skip_blanks_above": 0.9}, ValueError, "needs a graph that knows its blank"),
        ({"skip_blanks_above": 95}, ValueError, "must be from 0.5 to 1"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        Decoder(graph_of(Fst([(0, 0, 0, 1, 1.0)], {0: 0.0})), **options)


@pytest.mark.parametrize(
    ("scores", "lengths", "message"),
    [
        (torch.zeros(1, 2, 32), None, "has 32 columns, but a label of the graph reads column 39"),
        (torch.zeros(2, 2, 40), [1, 3], r"lengths\[1\] is 3, but the scores have 2 frames"),
        (torch.zeros(2, 2, 40), [1], "lengths has 1 entries"),
        (torch.zeros(2, 40), None, "must be B×T×V"),
        (torch.zeros(1, 2, 40, device="meta"), None, "is on meta, but the graph is on cpu"),
    ],
)
def test_bad_scores(scores, lengths, message):
    with pytest.raises(ValueError, match=message):
        Decoder(graph_of(Fst([(0, 0, 40, 0, 0.0)], {0: 0.0}))).decode(scores, lengths)
