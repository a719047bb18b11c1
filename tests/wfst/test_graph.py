import gzip
import io
import lzma
import math
import pickle
import random
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

from pathsum.text import fst_text, symbols
from pathsum.text.vocabulary import Vocabulary
from pathsum.wfst import Decoder, Graph
from pathsum.wfst.graph import read_for_model
from pathsum.wfst.io import openfst
from tests.graphs import COLUMNS, SAVED_AS, SPELLING, ctc_fst, frames, graph_of, random_fst
from tests.reference.wfst import Fst

SCORES = torch.tensor([[[-2, -0.5, -3], [-2, -1, -0.25], [-0.25, -2, -2]]])
TOKENS = ["<eps>", "<blk>", "a", "b"]
BINARY = ["vector.fst", "const.fst", "vector_symbols.fst", "const_symbols.fst"]


@pytest.fixture
def tiny(shared):
    return shared / "graph" / "tiny"


def answer(graph):
    (found,) = Decoder(graph).decode(SCORES)
    return graph.num_states, graph.num_arcs, found.text, found.labels, found.cost


RIGHT = (6, 12, "ONE", (2, 3, 1), 2.5)


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lzma.compress])
@pytest.mark.parametrize("name", [*BINARY, "tiny.txt", "tiny_symbols.txt"])
def test_every_form_reads_alike(tiny, tmp_path, name, pack):
    (tmp_path / "g").write_bytes(pack((tiny / name).read_bytes()))
    words = None if name.endswith("_symbols.fst") else tiny / "words.txt"
    assert answer(Graph.read(tmp_path / "g", words, tokens=TOKENS)) == RIGHT


@pytest.mark.parametrize("how", SAVED_AS)
def test_text_as_people_save_it(tiny, tmp_path, how):
    for name in ("tiny_symbols.txt", "words.txt"):
        (tmp_path / name).write_bytes(SAVED_AS[how]((tiny / name).read_text()))
    assert answer(Graph.read(tmp_path / "tiny_symbols.txt", tmp_path / "words.txt", tokens=TOKENS)) == RIGHT


def test_an_aligned_const_file_and_a_vector_file_from_a_pipe(tiny, tmp_path):
    data = (tiny / "const.fst").read_bytes()
    head, states, arcs = data[:65], data[65:185], data[185:]
    (tmp_path / "a").write_bytes(
        head[:25] + struct.pack("<ii", 1, 4) + head[33:] + bytes(15) + states + bytes(8) + arcs
    )
    data = (tiny / "vector.fst").read_bytes()
    (tmp_path / "b").write_bytes(data[:50] + struct.pack("<q", -1) + data[58:])
    assert [answer(Graph.read(tmp_path / name, tiny / "words.txt")) for name in "ab"] == [RIGHT] * 2


def test_openfst_reads_what_we_write(tiny, tmp_path):
    kaldifst = pytest.importorskip("kaldifst")
    with (tmp_path / "a").open("wb") as file:
        openfst.write(file, openfst.read(io.BytesIO((tiny / "const.fst").read_bytes())))
    ours, theirs = (kaldifst.StdVectorFst.read(str(path)).to_str() for path in (tmp_path / "a", tiny / "vector.fst"))
    assert ours == theirs


def test_the_fast_reading_of_plain_numbers_agrees_with_the_general_one():
    chance, taken = random.Random(0), 0
    whole = ["0", "7", "12", "999999999"] * 6 + ["1000000000", "007", "-1", "1.0", "1e+1", "a"]
    reals = [
        "0.5",
        "-12.25",
        "3.",
        "1.5e-07",
        "-2e+3",
        "0.000123456791",
        "-0",
        "1e",
        "1e-",
        "-",
        ".5",
        "1e+40",
        "1" * 20,
    ]
    for _ in range(600):
        count = chance.randint(1, 6)
        fields = [chance.choice(reals if (i, count) in [(1, 2), (4, 5)] else whole) for i in range(count)]
        fast, general = ([fst_text._Labels("", None) for _ in "io"] for _ in range(2))
        if found := fst_text._parse_numeric(1, block := b"\n" + " \t".join(fields).encode(), *fast):
            np.testing.assert_equal(found, fst_text._parse_general(1, block, *general))
            assert [labels.seen for labels in fast] == [labels.seen for labels in general]
            taken += 1
    assert 100 < taken < 300


def test_far_state_numbers_cost_no_memory(tmp_path):
    (tmp_path / "g").write_text("900000000 7 1 5 1e-1\n7 Infinity\n7 3 0 0\n3\n")
    graph = Graph.read(tmp_path / "g")
    (found,) = Decoder(graph).decode(torch.zeros(1, 1, 1))
    assert (graph.num_states, found.text, found.cost, found.reached_final) == (3, "5", pytest.approx(0.1), True)


def test_a_saved_graph_keeps_its_words_and_options_and_is_mapped(tmp_path):
    graph = graph_of(random_fst(3), words=["", "é", "two words", '"'], columns=[0, 3, 2, 1, 1], blank=1, separator=2)
    graph.save(tmp_path / "g")
    (tmp_path / "g.gz").write_bytes(gzip.compress((tmp_path / "g").read_bytes()))
    mapped, scores = Graph.read(tmp_path / "g"), torch.randn(4, 9, COLUMNS)
    assert str(tmp_path / "g") in Path("/proc/self/maps").read_text()
    graph_of(random_fst(4)).save(tmp_path / "g")
    for opened in (mapped, Graph.read(tmp_path / "g.gz")):
        assert Decoder(opened).decode(scores) == Decoder(graph).decode(scores)
    with pytest.raises(ValueError, match="holds its own words and options"):
        Graph.read(tmp_path / "g", blank=0)


def patched(at, layout, value):
    return lambda data: data[:at] + struct.pack(layout, value) + data[at + struct.calcsize(layout) :]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("log_arcs.fst", bytes, "has arcs of the type 'log'"),
        ("vector.fst", lambda data: data[:-3], "is cut short or damaged at state 5"),
        ("vector.fst", lambda data: data[:30], "is cut short"),
        ("vector.fst", lambda data: data + data, "damaged at state 6"),
        ("vector.fst", lambda data: gzip.compress(data)[:-20], "compressed data is cut short"),
        ("vector.fst", lambda data: b"", "is empty"),
        ("vector.fst", lambda data: b"PK\3\4" + data, "is not a graph"),
        ("vector.fst", lambda data: data.replace(b"vector", b"ngram1"), "an FST of the type 'ngram1'"),
        ("vector.fst", patched(42, "<q", 6), "the start state is 6, but the graph has 6 states"),
        ("vector.fst", patched(50, "<q", 10**9), "its header claims 1,000,000,000 states"),
        ("vector.fst", patched(50, "<q", 2**60), "a graph may have"),
        ("vector.fst", patched(70, "<q", 2**40), "damaged at state 0"),
        ("vector.fst", patched(90, "<i", 6), "arc 0 leads to state 6, but the graph has 6 states"),
        ("vector.fst", patched(86, "<f", math.nan), "arc 0 has the weight nan"),
        ("vector.fst", patched(78, "<i", -1), "arc 0 has the input label -1"),
        ("vector_symbols.fst", patched(88, "<q", 2**40), "is damaged: it claims a name of"),
        ("const.fst", patched(57, "<q", 10**9), "its header claims 6 states and 1,000,000,000 arcs"),
        ("const.fst", patched(69, "<I", 1), "its states do not match its arcs"),
        ("tiny.txt", lambda data: data + b"0 2 0 0 -0.75\n", "is on a cycle of epsilon arcs whose weight is negative"),
        ("tiny.txt", lambda data: data + b"1 2 3\n", "line 15: has 3 fields"),
        ("tiny.txt", lambda data: data + b"1 -2 3 0\n", "line 15: '-2' is not a state"),
        ("tiny.txt", lambda data: data.replace(b"0.75", b"0,75"), "line 4: '0,75' is not a weight"),
        ("tiny.txt", lambda data: data.replace(b"0.75", b"\xff"), "line 4: the byte 0xFF is not text in UTF-8"),
        ("tiny_symbols.txt", bytes, "line 1: '<eps>' is no label, and no table of tokens was given"),
    ],
)
def test_a_bad_file_is_named(tiny, tmp_path, name, change, message):
    (tmp_path / "bad").write_bytes(change((tiny / name).read_bytes()))
    with pytest.raises(ValueError, match=f"^{tmp_path / 'bad'}.*({message})"):
        Graph.read(tmp_path / "bad")


def test_a_saved_graph_that_is_damaged_or_too_new(tmp_path):
    data = SPELLING.read_bytes()
    for bad, message in [(data[:-1], "checksum"), (data[:20], "cut short"), (patched(16, "<I", 2)(data), "version 2")]:
        (tmp_path / "bad").write_bytes(bad)
        with pytest.raises(ValueError, match=message):
            Graph.read(tmp_path / "bad")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a 0\n\nb\t2\n", {0: "a", 2: "b"}),
        ("<blk>\n \na\n", {0: "<blk>", 1: " ", 2: "a"}),
        ("_ 0\n  1\nno\u00a0break 2", {0: "_", 1: " ", 2: "no\u00a0break"}),
        ('{"<pad>": 0, "é": 1}', {0: "<pad>", 1: "é"}),
        ("a\n\v\n\n", {0: "a", 1: "\v"}),
        ("a\n\nb\n", "line 2: is empty, but in a list without ids"),
        ("a 0\nb\n", "line 2: 'b' is not a name and then its id"),
        ("a 0\nb 0\n", "line 2: gives the id 0 to 'b'"),
        ('{"a": 0,', "is not well-formed JSON"),
        ("\n", "is empty"),
    ],
)
def test_symbol_files(tmp_path, text, expected):
    (tmp_path / "s").write_bytes(text.encode())
    if isinstance(expected, dict):
        assert symbols.read(tmp_path / "s") == expected
    else:
        with pytest.raises(ValueError, match=expected):
            symbols.read(tmp_path / "s")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"destinations": [2]}, r"destinations\[0\] is 2, but must be an integer from 0 to 1"),
        ({"labels": [1.5]}, r"labels\[0\] is 1.5"),
        ({"outputs": [1, 2]}, "outputs has 2 entries, but sources has 1"),
        ({"weights": [-math.inf]}, "arc 0 has the weight -inf"),
        ({"finals": {1: math.nan}}, "final state 1 has the weight nan"),
        ({"start": -1}, "the start state is -1"),
        ({"words": {2: "b"}}, "has the word 1, which its table of words lacks"),
        ({"columns": [0]}, "columns has 1 entries, but the graph has the label 1"),
        ({"columns": [0, -1]}, r"columns\[1\] is -1"),
        ({"blank": -1}, "blank is -1"),
        ({"acoustic_scale": 0}, "acoustic_scale is 0"),
    ],
)
def test_bad_arcs(changes, message):
    good = {"sources": [0], "destinations": [1], "labels": [1], "outputs": [1], "weights": [0], "finals": [0, 0]}
    with pytest.raises(ValueError, match=message):
        Graph.from_arcs(**good | changes)


@pytest.mark.parametrize("step", [-1.0, 1.0])
def test_a_long_cycle_is_judged_in_a_few_passes(step):
    up = np.arange(200_000)
    arcs = np.append(up, up + 1), np.append(up + 1, up), np.zeros(400_000), np.zeros(400_000)
    weights = np.repeat([step, -step], 200_000)
    assert Graph.from_arcs(*arcs, weights, {0: 0}).num_arcs == 400_000
    weights[123_456] -= 0.01
    with pytest.raises(ValueError, match=r"state 12345[67] is on a cycle"):
        Graph.from_arcs(*arcs, weights, {0: 0})


@pytest.mark.parametrize("place", range(4))
def test_a_word_lasts_as_long_as_its_own_tokens_wherever_its_label_is(place):
    tokens = ["_", "|", "C", "A", "T", "R"]
    fst = ctc_fst([("C A T |", place), ("C A R |", 2), ("A |", 1)], tokens)
    graph = graph_of(fst, words=["", "CAT", "CAR", "A"], blank=0, separator=1)
    scores = frames("_ C A _ T | _ A A | C C A T T _ |", tokens).expand(3, -1, -1)
    found = Decoder(graph).decode(scores, [7, 0, 17])
    assert [(each.text, each.spans) for each in found] == [
        ("CAT", ((1, 5),)),
        ("", ()),
        ("CAT A CAT", ((1, 5), (7, 9), (10, 15))),
    ]


def test_word_times_by_their_first_tokens_or_by_their_labels_alone():
    tokens = ["_", "^a", "^b", "c"]
    fst, scores = ctc_fst([("^a c", 1), ("^b c c", 1)], tokens), frames("_ ^a ^a c _ ^b c _ c _", tokens)
    assert Decoder(graph_of(fst, blank=0, word_starts=[1, 2])).decode(scores)[0].spans == ((1, 4), (5, 9))
    initial = ctc_fst([("^a c", 0), ("^b c c", 0)], tokens)
    assert Decoder(graph_of(initial, blank=0)).decode(scores)[0].spans == ((1, 4), (5, 9))


@pytest.mark.parametrize(("place", "options"), [(0, {}), (0, {"word_starts": [1, 2]}), (1, {"blank": 0})])
def test_no_spans_without_the_blank_or_where_labels_come_late_and_no_edges_are_known(place, options):
    tokens = ["_", "^a", "^b", "c"]
    graph = graph_of(ctc_fst([("^a c", place), ("^b c c", place)], tokens), words=["", "ac", "bcc"], **options)
    decoder, scores = Decoder(graph, lattice_beam=3), frames("_ ^a ^a c _ ^b c _ c _", tokens)
    decoder.advance([stream := decoder.open()], scores)
    (found,) = decoder.decode(scores)
    for each in (found, stream.finish(), *found.lattice.nbest(1), *pickle.loads(pickle.dumps(found.lattice)).nbest(1)):
        assert (each.text, each.spans) == ("ac bcc", None)
    assert found.lattice.confidences() == (1, 1)
    fitted = read_for_model(graph, None, Vocabulary(("_", "\u2581a", "\u2581b", "c"), 0, None))
    assert Decoder(fitted).decode(scores)[0].spans == ((1, 4), (5, 9))
    assert Decoder(graph).decode(scores)[0].spans is None


def test_a_graph_carries_its_acoustic_scale(tmp_path):
    loop, scores = Fst([(0, 0, 1, 0, 0.0)], {0: 0.0}), -torch.ones(1, 1, 1)
    graph_of(loop, acoustic_scale=0.25).save(tmp_path / "g")
    saved = Graph.read(tmp_path / "g")
    decoders = Decoder(graph_of(loop)), Decoder(saved), Decoder(saved, acoustic_scale=3)
    assert [decoder.decode(scores)[0].cost for decoder in decoders] == [1, 0.25, 3]


def test_save_replaces_only_our_own_files(tmp_path):
    graph, path = graph_of(random_fst(1)), tmp_path / "g"
    lattice = Decoder(graph, lattice_beam=1).decode(torch.zeros(1, 2, COLUMNS))[0].lattice
    for data in (b"notes", SPELLING.read_bytes() + b"\n"):
        for saved, name in [(graph, path), (lattice, tmp_path / "notes.txt")]:
            name.write_bytes(data)
            with pytest.raises(FileExistsError, match="overwrite=True"):
                saved.save(name)
            assert name.read_bytes() == data
            saved.save(name, overwrite=True)
            saved.save(name)
            assert name.read_bytes() != data
    path.write_bytes(SPELLING.read_bytes())
    graph.save(path)
    assert Graph.read(path).num_arcs == graph.num_arcs


@pytest.mark.parametrize(("word", "encoding"), [("\v", None), ("a\fb", None), ("usiąść", "cp1250")])
def test_a_word_survives_the_text_files(tmp_path, word, encoding):
    (tmp_path / "g").write_text(f"0 1 1 {word} 0.5\n1\n", encoding or "utf-8")
    (tmp_path / "words").write_text(f"<eps> 0\n{word} 1\n", encoding or "utf-8")
    graph = Graph.read(tmp_path / "g", tmp_path / "words", encoding=encoding)
    (found,) = Decoder(graph, lattice_beam=1).decode(torch.zeros(1, 1, 1))
    assert (found.text, found.cost, found.lattice.oracle_errors(word)) == (word, 0.5, 0)


def test_words_that_are_numbers_are_not_taken_for_ids(tmp_path):
    (tmp_path / "g").write_text("0 1 1 7\n1\n")
    assert Decoder(Graph.read(tmp_path / "g", ["<eps>", "7"])).decode(torch.zeros(1, 1, 1))[0].words == (1,)
    with pytest.raises(ValueError, match="could be either names or ids of words"):
        Graph.read(tmp_path / "g", ["<eps>", *"0123456789"])


def test_a_word_on_a_loop_is_said_at_each_frame():
    (found,) = Decoder(graph_of(Fst([(0, 0, 1, 7, 0.0)], {0: 0.0}), blank=1)).decode(torch.zeros(1, 3, 2))
    assert (found.text, found.spans) == ("7 7 7", ((0, 1), (1, 2), (2, 3)))
