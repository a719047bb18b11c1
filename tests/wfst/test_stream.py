import gc
import itertools
import math
import random
import weakref

import pytest
import torch

from pathsum.wfst import Decoder, EndpointRule, Graph, search
from tests.graphs import COLUMNS, SPELLING, ctc_fst, frames, graph_of, random_fst
from tests.reference.wfst import Fst

pytestmark = pytest.mark.usefixtures("few_lanes")
TOKENS = list("_|ACNPST")


def words_decoder(lexicon, device="cpu", **options):
    """The lexicon maps each word to the place of its label."""
    fst = ctc_fst([(" ".join(word) + " |", place) for word, place in lexicon.items()], TOKENS)
    graph = graph_of(fst, device, words=["", *lexicon], blank=0, separator=1)
    return Decoder(graph, **{"beam": 5, "min_active": 0} | options)


def fed_in_random_chunks(decoder, scores, lengths, most, seed, boosts=None):
    """Any subset of the streams gets any number of frames. Returns the results, and each stream's partial ones."""
    chance, streams = random.Random(seed), [decoder.open(boost=boost) for boost in boosts or [None] * len(lengths)]
    done, partials = [0] * len(streams), [[] for _ in streams]
    while waiting := [b for b, length in enumerate(lengths) if done[b] < length]:
        some = chance.sample(waiting, chance.randint(1, len(waiting)))
        counts = [min(chance.randint(0, most), lengths[b] - done[b]) for b in some]
        chunk = scores.new_full((len(some), most, scores.shape[2]), math.nan)
        for row, b, count in zip(chunk, some, counts, strict=True):
            row[:count], done[b] = scores[b, done[b] : done[b] + count], done[b] + count
        heard = decoder.advance([streams[b] for b in some], chunk, counts)
        for place, b in enumerate(some):
            partials[b].append((heard, place))
    return [streams[0].finish(), *decoder.finish(streams[1:])], [[heard[i] for heard, i in own] for own in partials]


def check_stable_words(found, partials):
    for final, own in zip(found, partials, strict=True):
        if math.isfinite(final.cost):
            assert [each.stable for each in own] == sorted(each.stable for each in own)
            assert all(each.spellings[: each.stable] == final.spellings[: each.stable] for each in own)


def test_chunks_of_any_size_give_the_result_of_decode(device, interpreted, shrink_buffers):
    for seed in range(1 if interpreted else 25):
        length = 6 if interpreted else 40
        scores, lengths, boosts = torch.randn(3, length, COLUMNS).to(device), [length, 0, 2], [{1: -0.5}, None, {}]
        decoder = Decoder(graph_of(random_fst(seed), device), beam=3, min_active=2, word_penalty=0.1, lattice_beam=2)
        expected = decoder.decode(scores, lengths, boost=boosts)
        if seed == 12:
            shrink_buffers()
        found, partials = fed_in_random_chunks(decoder, scores, lengths, 4, seed, boosts)
        assert found == expected
        assert [each.lattice.nbest(5) for each in found] == [each.lattice.nbest(5) for each in expected]
        check_stable_words(found, partials)


@pytest.mark.parametrize("options", [{"lattice_beam": 6}, {"skip_blanks_above": 0.999}], ids=str)
def test_real_speech_in_chunks(native, real_graph, real_scores, options):
    (_, scores, lengths), decoder = real_scores, Decoder(real_graph.to(native), **options)
    expected = decoder.decode(scores.to(native), lengths)
    found, partials = fed_in_random_chunks(decoder, scores.to(native), lengths, 16, 0)
    assert found == expected
    if "lattice_beam" in options:
        assert [(h.lattice.num_arcs, h.lattice.nbest(9)) for h in found] == [
            (h.lattice.num_arcs, h.lattice.nbest(9)) for h in expected
        ]
    check_stable_words(found, partials)
    assert sum(own[-1].stable for own in partials) > 0.8 * sum(len(each.words) for each in found)


def test_every_cut_of_a_doubled_letter(native):
    decoder, scores = words_decoder({"A": 1, "AA": 1}, native), frames("A A _ A |", TOKENS).to(native)
    (expected,) = decoder.decode(scores)
    assert (expected.text, expected.spans) == ("AA", ((0, 4),))
    for cuts in itertools.combinations_with_replacement(range(6), 4):
        stream = decoder.open()
        for begin, end in itertools.pairwise([0, *cuts, 5]):
            decoder.advance([stream], scores[:, begin:end])
        assert stream.finish() == expected


def test_finishing_takes_the_final_weights_and_an_unknown_word_is_stable_once_it_ends():
    decoder = Decoder(Graph.read(SPELLING), beam=10, min_active=0)
    stream, heard = decoder.open(), []
    for row in frames("B A _ A | _ A B", ["_", "|", "A", "B"]).split(1, 1):
        (partial,) = decoder.advance([stream], row)
        heard.append((partial.text, partial.stable))
    assert heard[:6] == [("b", 0), ("ba", 0), ("ba", 0), ("baa", 0), ("baa", 1), ("baa", 1)]
    assert stream.partial() == partial
    assert stream.finish().text == "baa ab"
    decoder = Decoder(graph_of(Fst([(0, 1, 1, 0, 0.0), (1, 2, 0, 7, 1.0)], {2: 0.0})))
    stream = decoder.open()
    assert decoder.advance([stream], torch.zeros(1, 1, 1))[0].words == ()
    assert stream.finish().words == (7,)


def test_endpoints(native):
    decoder = words_decoder({"AT": 0}, native)
    texts = ["A T | " + "_ " * 300, "A " + "_ " * 302, "_ " * 303, "A T | " * 101]
    scores, streams = torch.cat([frames(text, TOKENS) for text in texts]).to(native), [decoder.open() for _ in texts]
    over = torch.tensor([decoder.advance(streams, row).endpoints(0.02) for row in scores.split(1, 1)])
    # After a whole word, 0.5 s; inside one, 2 s; before any, 5 s.
    assert (~over).sum(0).tolist() == [2 + 24, 1 + 99, 249, 303]
    rules = [EndpointRule(length=6, silence=0.02)]
    assert decoder.advance(streams, scores[:, :0]).endpoints(0.02, rules) == [True, True, False, True]


def test_a_long_stream_holds_level_memory_and_a_precise_cost(native):
    decoder = words_decoder({"CAT": 2, "CAP": 2, "A": 0}, native, beam=50)
    speech, silence = (frames(text, TOKENS).to(native) - 0.3 for text in ("C A T | _ " * 200, "_ " * 10_000))
    stream, sizes = decoder.open(), set()
    for chunk in [speech] * 20 + [frames("C A", TOKENS).to(native) - 0.3] + [silence] * 100:
        # In the silence two words are open, and never merge.
        (partial,) = decoder.advance([stream], chunk)
        sizes.add((stream._buffers.history.numel(), len(stream._steps) if chunk is silence else 0))
    assert len(sizes) <= 4
    assert max(sizes)[0] <= 4 << 18
    assert 3990 < partial.stable <= 4000
    decoder.advance([stream], frames("P |", TOKENS).to(native) - 0.3)
    found = stream.finish()
    assert (len(found.words), found.spellings[-1], found.spans[-1]) == (4001, "CAP", (20_000, 1_020_003))
    assert found.cost == pytest.approx(1_020_004 * torch.tensor(0.3).item(), abs=1e-3)


def test_skipping_blanks_keeps_a_lattice_level_in_a_silence(native):
    decoder = words_decoder({"CAT": 2, "CAP": 2}, native, beam=50, lattice_beam=6, skip_blanks_above=0.99)
    arcs = []
    for count in (10, 10_000):
        stream = decoder.open()
        for text in ("C A", "_ " * count, "_ " * count, "T |"):
            decoder.advance([stream], frames(text, TOKENS).to(native))
        arcs.append(sum(part.shape[1] for part in stream._buffers.host_links) + int(stream._record["num_links"][0]))
        assert stream.finish().lattice.nbest(1)[0].spans == ((0, 2 * count + 3),)
    assert arcs[0] == arcs[1] > 0


@pytest.mark.parametrize("noise", [0, 0.5])
def test_a_lattice_stays_level_in_a_silence_and_keeps_its_texts(native, noise):
    """Unlikely letters stay open too, and could have come at any frame. In the midst of it, A is almost heard."""
    decoder = words_decoder({"CAT": 2, "CAP": 2, "A": 0, "SAT": 0}, native, beam=25, lattice_beam=6)
    quiet = torch.where(frames("_ " * 500, TOKENS) == 0, -0.001, -20.0).expand(40, -1, -1).clone()
    quiet[..., 1:] += noise * torch.randn(40, 500, len(TOKENS) - 1)
    quiet[9, 100, TOKENS.index("A")], quiet[9, 101, TOKENS.index("|")] = -1, -2
    chunks = [frames("C A T |", TOKENS), *quiet.split(1), frames("C A", TOKENS), *quiet.split(1), frames("P |", TOKENS)]
    stream, sizes = decoder.open(), []
    for chunk in chunks:
        decoder.advance([stream], chunk.to(native))
        sizes.append(sum(part.shape[1] for part in stream._buffers.host_links))
    assert max(sizes[40] - sizes[20], sizes[81] - sizes[61]) < 500
    found, (whole,) = stream.finish().lattice, decoder.decode(torch.cat(chunks, 1).to(native))
    ours, expected = found.nbest(5), whole.lattice.nbest(5)
    assert [(each.text, each.spans) for each in ours[:2]] == [(each.text, each.spans) for each in expected[:2]]
    assert ours[1].text == "CAT A CAP"
    assert [each.cost for each in ours] == pytest.approx([each.cost for each in expected], abs=1e-3)


def test_an_ended_or_dropped_stream_frees_its_memory_at_once(native):
    decoder, scores = words_decoder({"A": 0}, native, lattice_beam=3), frames("A |", TOKENS).expand(3, -1, -1)
    streams = [decoder.open() for _ in range(3)]
    heard = decoder.advance(streams, scores.to(native))
    held = [weakref.ref(tensor) for stream in streams for tensor in (stream._buffers.history, stream._buffers.links)]
    gc.disable()
    try:
        found = streams[0].finish()
        streams[1].close()
        del streams[2]
        assert [tensor() for tensor in held] == [None] * 6
    finally:
        gc.enable()
    assert [found.text, *(each.text for each in heard)] == ["A"] * 4


def test_a_bad_stream_harms_no_other(native, monkeypatch):
    monkeypatch.setattr(search, "MAX_SCRATCH", 2**14)
    arcs = [(0, 0, 1, 1, 0.0), *((0, state, 2, 0, 0.0) for state in range(1, 20_000))]
    decoder = Decoder(graph_of(Fst(arcs, {0: 0.0}), native), min_active=0)
    streams, scores = [decoder.open() for _ in range(3)], torch.tensor([[[0, -math.inf]]] * 3, device=native)
    decoder.advance(streams, scores)
    decoder.advance(streams, torch.tensor([[[math.nan, 0]], [[0, 0]], [[0, -math.inf]]], device=native))
    assert [(each.words, each.failed) for each in decoder.advance(streams, scores)] == [((), True)] * 2 + [
        ((1, 1, 1), False)
    ]
    assert decoder._context.hints.scratch <= 2
    with pytest.raises(ValueError, match="utterance 1 makes more than 16,384 tokens in frame 1"):
        decoder.finish(streams)
    broken, sound = decoder.finish(streams[::2])
    assert (broken.words, math.isnan(broken.cost), sound.words) == ((), True, (1, 1, 1))


def test_misuse_is_an_error_that_changes_nothing(monkeypatch):
    decoder, scores = words_decoder({"A": 0}), frames("A |", TOKENS).expand(2, -1, -1)
    good, finished, closed = (decoder.open() for _ in range(3))
    assert finished.finish().words == ()
    closed.close()
    for other, message in [
        (finished, "stream 1 has finished"),
        (closed, "stream 1 has been closed"),
        (words_decoder({"A": 0}).open(), "stream 1 belongs to another decoder"),
        (good, "holds one stream twice"),
    ]:
        with pytest.raises(ValueError, match=message):
            decoder.advance([good, other], scores)
    with pytest.raises(ValueError, match="has 2 utterances, but there are 1 streams"):
        decoder.advance([good], scores)
    with pytest.raises(ValueError, match="stream 0 has finished"):
        finished.finish()
    assert (len(decoder.advance([], scores[:0])), decoder.finish([]), good.partial().words) == (0, [], ())
    monkeypatch.setattr(search.CapacityHints, "update", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        decoder.advance([good], scores[:1])
    with pytest.raises(ValueError, match="was in a call that did not complete"):
        good.finish()


@pytest.mark.parametrize("place", [0, 2, 3])
def test_a_bonus_counts_once_for_each_whole_word(device, interpreted, place):
    if interpreted and place != 2:
        pytest.skip("one place is enough for the interpreter")
    decoder = words_decoder(dict.fromkeys(["CAT", "CAP", "SAT"], place), device)
    scores = frames("C A T | S A T |", TOKENS)
    scores[0, 2, TOKENS.index("P")] = -3
    boosts = (
        [{"CAP": 4, "SAT": 0.5}] if interpreted else [{"CAP": 4, "SAT": 0.5}, None, {"CAP": 2}, {"cap": 15}, {2: 4}]
    )
    found = decoder.decode(scores.expand(len(boosts), -1, -1).to(device), boost=boosts)
    expected = [("CAP SAT", 3, 4.5), ("CAT SAT", 0, 0), ("CAT SAT", 0, 0), ("CAP SAT", 3, 15), ("CAP SAT", 3, 4)]
    assert [(each.text, each.cost, each.bonus) for each in found] == expected[: len(boosts)]


def test_a_late_label_still_gets_its_bonus(native):
    decoder, scores = words_decoder({"CAT": 3, "SAT": 3}, native), frames("C A T |", TOKENS)
    scores[0, 0, TOKENS.index("S")] = -9
    decoder.advance([stream := decoder.open(boost={"SAT": 10})], scores.to(native))
    found = stream.finish()
    assert (found.text, found.cost, found.bonus) == ("SAT", 9, 10)


@pytest.mark.parametrize(
    ("boost", "error", "message"),
    [
        ({"B": 1}, ValueError, "the word 'B', which the graph lacks: add it with `pathsum graph build --add-word`"),
        ({9: 1}, ValueError, "the word 9, which the graph lacks"),
        ({"A": math.nan}, ValueError, r"boost\['A'\] is nan"),
        ({"A": 2}, ValueError, "boost makes an epsilon cycle negative"),
        ([{}, {}], ValueError, "boost has 2 entries, but the batch has 1"),
        ("A", TypeError, "boost must map words to bonuses"),
    ],
)
def test_bad_boosts(boost, error, message):
    with pytest.raises(error, match=message):
        Decoder(graph_of(Fst([(0, 0, 0, 1, 1.0)], {0: 0}), words=["", "A"])).decode(torch.zeros(1, 1, 1), boost=boost)
