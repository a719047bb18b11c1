import itertools
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from pathsum.cli import main
from pathsum.text.vocabulary import Vocabulary
from pathsum.wfst import Decoder, Graph
from pathsum.wfst.builder import lexicon as lexicons
from pathsum.wfst.builder import topology
from pathsum.wfst.fst import Fst, pack_arcs
from tests.graphs import BIGRAMS, SAVED_AS, SPELLING, frames
from tests.reference import wfst as reference

pytest.importorskip("kaldifst", reason="needs the graph extra")

LETTERS = ["<pad>", "|", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ"]


def unigrams(words):
    listed = "".join(f"-1 {word}\n" for word in ["<s>", "</s>", *words])
    return f"\\data\\\nngram 1={len(words) + 2}\n\\1-grams:\n{listed}\\end\\\n"


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*options, lm=BIGRAMS, tokens=LETTERS, lexicon=None, saved=str.encode):
        texts = {"lm": lm, "tokens": "".join(f"{name} {i}\n" for i, name in enumerate(tokens)), "lexicon": lexicon}
        for name in filter(texts.get, texts):
            (tmp_path / name).write_bytes(saved(texts[name]))
            options += (f"--{name}", name)
        return Graph.read("out") if main(["graph", "build", "-o", "out", *options]) == 0 else None

    return run


def best(graph, text, tokens=LETTERS):
    return Decoder(graph).decode(frames(text, ["_", *tokens[1:]]))[0]


def test_costs_are_the_language_models_whatever_its_case(build, capsys):
    graph = build("--unknown-cost", "inf", "--left-out", "missing")
    out, err = capsys.readouterr()
    assert err == "pathsum: left out 1 word with no spelling: café\n"
    assert Path("missing").read_bytes() == "café\n".encode()
    assert main(["graph", "info", "out"]) == 0
    assert capsys.readouterr().out == out
    assert dict(line.split(maxsplit=1) for line in out.splitlines())["words"] == "3"
    for text, words, spans, logarithm in [
        ("A | A N", "a an", ((0, 1), (2, 4)), 0.1 + 0.2 + 0.3),
        ("| _ A A | _ | A N | _", "a an", ((2, 4), (7, 9)), 0.1 + 0.2 + 0.3),
        ("A", "a", ((0, 1),), 0.1 + 0.25 + 1),
        ("A L _ L | A", "all a", ((0, 4), (5, 6)), 0.5 + 1.5 + 0.5 + 0.25 + 1),
        ("_", "", (), 0.5 + 1),
    ]:
        found = best(graph, text)
        assert (found.text, found.spans, found.reached_final) == (words, spans, True)
        assert found.cost == pytest.approx(logarithm * math.log(10), abs=2e-3)
    assert best(graph, "A L L").cost > 19


def test_an_unknown_word_is_spelled_at_its_cost(build):
    cheap, dear = (best(build("--unknown-cost", cost), "A | Z O O _ O M | A N") for cost in ("1", "3.5"))
    assert (cheap.text, cheap.spans) == ("a zoom an", ((0, 1), (2, 8), (9, 11)))
    assert dear.cost - cheap.cost == pytest.approx(2.5, abs=2e-3)


def test_a_built_graph_has_a_scale_of_two(build):
    scores = frames("A", ["_", *LETTERS[1:]])
    (exact, lower) = Decoder(build()).decode(torch.cat([scores, scores - 1]))
    assert lower.cost - exact.cost == pytest.approx(2)


def test_a_spare_last_column_is_not_ignored_where_the_blank_is_padding(build):
    with pytest.raises(ValueError, match="has 29 columns, but the graph has 28 tokens, with <pad> as its blank"):
        Decoder(build()).decode(torch.zeros(1, 1, len(LETTERS) + 1))


@pytest.mark.parametrize("name", ["out", "missing"])
def test_only_our_own_files_are_replaced(build, capsys, name):
    Path(name).write_text("notes")
    assert build("--left-out", "missing") is None
    assert f"{name}: exists" in capsys.readouterr().err
    assert Path(name).read_text() == "notes"
    assert build("--left-out", "missing", "--overwrite")
    Path("out").write_bytes(SPELLING.read_bytes())
    assert best(build("--left-out", "missing", lm=unigrams(["zoo"])), "Z O _ O").words == (1,)
    assert Path("missing").read_text() == ""


@pytest.mark.parametrize("lexicon", [None, "\v \v\ną ą\n"])
def test_an_encoding_and_a_word_that_is_a_vertical_tab(build, lexicon):
    lm, tokens = unigrams(["\v\t-0.5", "ą"]), ["<blk>", "|", "\v", "ą"]
    graph = build("--encoding", "cp1250", lm=lm, tokens=tokens, lexicon=lexicon, saved=lambda t: t.encode("cp1250"))
    (found,) = Decoder(graph).decode(frames("1 | 2", ["_", "|", "1", "2"]))
    assert (found.spellings, found.words) == (("\v", "ą"), (1, 2))


def test_an_added_word_can_be_boosted(build):
    graph = build("--add-word", "Ann", "--add-word", "ALL", "--unknown-cost", "inf", lexicon="a A\nan A N\nall A L L")
    assert list(graph.words.values()) == ["<eps>", "a", "an", "all", "Ann"]
    scores = frames("A N _ N", ["_", *LETTERS[1:]])
    scores[0, 3, 0] = -1
    assert [each.text for each in Decoder(graph).decode(scores.expand(2, -1, -1), boost=[None, {"ann": 12}])] == [
        "an",
        "Ann",
    ]


@pytest.mark.parametrize("how", SAVED_AS)
def test_a_lexicon_names_its_words_however_the_files_were_saved(build, how):
    entries = "DR D O C T O R |\nDR D R |\nTWO T U\nTOO T U\nNY N U | Y\nODD 1 2\nunused A\ne\u0301 E\n"
    graph = build(lm=unigrams(["dr", "TWO", "TOO", "NY", "ODD", "É"]), lexicon=entries, saved=SAVED_AS[how])
    found = best(graph, "D O C T O R | T U | N U | Y | D R | E")
    assert (found.text, found.spans) == ("dr TWO NY dr É", ((0, 6), (7, 9), (10, 14), (15, 17), (18, 19)))


def test_thousands_of_tokens_make_a_small_graph_in_which_equal_frames_are_one_token(build):
    tokens = ["<blk>", *(f"\u2581t{i}" for i in range(2500)), *(f"s{i}" for i in range(2500))]
    spellings = {f"w{i}": f"\u2581t{i} s{i}" for i in range(98)} | {"one": "\u2581t7", "two": "\u2581t7 \u2581t7"}
    graph = build(lm=unigrams(spellings), tokens=tokens, lexicon="".join(f"{w} {s}\n" for w, s in spellings.items()))
    assert graph.num_arcs < 40 * len(tokens)
    for text, words, spans in [
        ("^t7 ^t7", "one", ((0, 2),)),
        ("^t7 _ ^t7", "two", ((0, 3),)),
        ("^t7 ^t7 s7 ^t7 ^t9 s9", "w7 one w9", ((0, 3), (3, 4), (4, 6))),
        ("^t2000 s5 s5 _ s5 ^t7", "t2000s5s5 one", ((0, 5), (5, 6))),
    ]:
        found = best(graph, text.replace("^", "\u2581"), tokens)
        assert (found.text, found.spans) == (words, spans)


@pytest.mark.parametrize("most_copied", [64, 1])
def test_the_topology_reads_every_labelling_by_ctcs_rule(monkeypatch, most_copied):
    monkeypatch.setattr(topology, "MAX_COPIED", most_copied)
    labellings = torch.tensor(list(itertools.product(range(4), repeat=4)))
    for seed in range(6):
        chance = random.Random(seed)
        arcs = [(chance.randrange(3), chance.randrange(3), chance.randint(2, 4), 0, chance.random()) for _ in range(14)]
        plain = reference.Fst([*arcs, (0, 1, 0, 0, 0.1), (1, 2, 0, 0, -0.1)], {2: 0.5})
        sources, destinations, labels, words, weights = map(np.array, zip(*plain.arcs, strict=True))
        fst = Fst(sources, pack_arcs(labels, words, weights, destinations), np.array([math.inf, math.inf, 0.5]), 0)
        graph = Graph._from_fst(
            topology.with_ctc(fst, np.arange(5) - 1, 0), None, None, blank=0, separator=None, word_starts=()
        )
        scores = torch.nn.functional.one_hot(labellings).float().log()
        for labelling, found in zip(labellings, Decoder(graph, beam=math.inf).decode(scores), strict=True):
            said = [token for token in labelling.unique_consecutive().tolist() if token]
            cost, is_final = reference.shortest(plain, [[0] * 4] * len(said), labels=[token + 1 for token in said])
            assert found.reached_final == is_final
            assert found.cost == pytest.approx(cost, abs=1e-5) or not is_final


@pytest.mark.parametrize(
    ("options", "files", "message"),
    [
        ([], {"lm": unigrams(["é", "ß1"])}, "lm: none of its words, such as 'é', can be spelled"),
        ([], {"lm": "hello\n"}, "lm: is not an ARPA file"),
        ([], {"lm": BIGRAMS[:-8]}, "lm: is cut short"),
        ([], {"lm": BIGRAMS.replace("2=3", "2=4")}, "line 19: the header claims 4 2-grams, and there are only 3"),
        ([], {"lm": BIGRAMS.replace("1=7", "1=6")}, "line 12: the header claims 6 1-grams, and there are more"),
        ([], {"lm": BIGRAMS.replace("1=7", "1=999999999999")}, "claims 1,000,000,000,002 n-grams"),
        ([], {"lm": BIGRAMS.replace("a an", "a the")}, "line 16: the word 'the' is not among the 1-grams"),
        ([], {"lm": BIGRAMS.replace("-0.2\t", "nan ")}, "line 16: 'nan' is not the logarithm"),
        ([], {"lm": BIGRAMS.replace("\tall", "\ta")}, "line 11: the word 'a' is listed twice"),
        ([], {"lm": BIGRAMS.replace("<s>", "s")}, "has no 1-gram for <s>"),
        ([], {"saved": lambda text: text.encode("cp1252")}, "lm, line 12: the byte 0xE9 is not text in UTF-8"),
        ([], {"lexicon": "a A\nan\n"}, "lexicon, line 2: 'an' has no tokens"),
        ([], {"lexicon": "a 1.0 A\n"}, "lexicon, line 1: '1.0' is not a token"),
        ([], {"tokens": ["A", "B"]}, "has none of the usual blanks"),
        ([], {"tokens": ["<blk>", "AN"]}, "needs --lexicon or --model"),
        (["--add-word", "R2D2"], {}, "the word to add, 'R2D2', must be one word that"),
        (["--blank", "x"], {}, "tokens: has no token 'x'"),
        (["--unknown-cost", "nan"], {}, "--unknown-cost is nan"),
        (["-o", "lm"], {}, "lm: is an input"),
        (["-o", "nowhere/out"], {}, "does not exist"),
    ],
)
def test_bad_input_gives_one_line_and_no_file(build, capfd, tmp_path, options, files, message):
    assert build(*options, **files) is None
    out, err = capfd.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert message in err
    assert {path.name for path in tmp_path.iterdir()} <= {"lm", "tokens", "lexicon"}


def test_a_mangled_model_is_refused_or_builds(build, capfd):
    chance, built = random.Random(0), 0
    for _ in range(60):
        at = chance.randrange(len(BIGRAMS))
        graph = build(lm=BIGRAMS[:at] + chance.choice(["", "\n", " ", "7", "\\", "a"]) + BIGRAMS[at + 1 :])
        err = capfd.readouterr().err
        assert graph is not None or err.startswith("pathsum: lm")
        built += graph is not None
    assert 0 < built < 60


def test_mangled_tokens_and_lexicons_are_refused_or_give_columns(tmp_path):
    texts = {"tokens": "<blk> 0\n| 1\nA 2\né 3\n#0 4\n".encode(), "lexicon": "a A |\naé A é\n".encode()}
    chance, refusals = random.Random(0), []
    for _ in range(500):
        name = chance.choice(list(texts))
        at, bytes_in = chance.randrange(len(texts[name])), chance.choices(b'\0\n \t\xff{"9#A', k=chance.randrange(3))
        for each, text in (texts | {name: texts[name][:at] + bytes(bytes_in) + texts[name][at + 1 :]}).items():
            (tmp_path / each).write_bytes(text)
        try:
            tokens = Vocabulary.read(tmp_path / "tokens")
            spellings = lexicons.read(tmp_path / "lexicon", tokens)("a")
        except ValueError as error:
            refusals.append(str(error).startswith(str(tmp_path)))
        else:
            assert all(column != tokens.blank and tokens.names[column] for each in spellings for column in each)
    assert all(refusals)
    assert 50 < len(refusals) < 450


@pytest.mark.slow
def test_the_shared_model_beats_greedy_decoding(shared, tmp_path):
    wer = pytest.importorskip("pathsum.speech.wer")
    assert main(["graph", "build", "--lm", str(shared / "graph" / "lm.arpa.gz"), "-o", str(tmp_path / "g")]) == 0
    clips = np.load(shared / "speech" / "emissions.npz")
    decoder, errors = Decoder(Graph.read(tmp_path / "g")), 0
    for name, words in zip(clips, wer.read_references(shared / "speech" / "text", list(clips)), strict=True):
        (found,) = decoder.decode(torch.tensor(clips[name])[None])
        errors += wer.word_errors(words, wer.plain_words(found.text))
    assert errors < 56


def test_an_ngram_counts_although_its_context_is_not_listed(build):
    trigram = BIGRAMS.replace("2=3", "2=3\nngram 3=1").replace("\\end", "\\3-grams:\n-0.01\tall a an\n\\end")
    cost = best(build(lm=trigram), "A L _ L | A | A N").cost
    assert cost == pytest.approx((0.5 + 1.5 + 0.5 + 0.01 + 0.3) * math.log(10), abs=2e-3)


def test_our_own_model_file_builds_the_same_graph(build):
    build()
    assert main(["lm", "convert", "lm", "-o", "lm.ngram"]) == 0
    assert main(["graph", "build", "--lm", "lm.ngram", "--tokens", "tokens", "-o", "again"]) == 0
    assert Path("again").read_bytes() == Path("out").read_bytes()


def test_sentence_boundaries_may_be_in_upper_case(build):
    graph = build(lm=BIGRAMS.replace("s>", "S>"))
    assert best(graph, "A | A N").cost == pytest.approx(0.6 * math.log(10), abs=2e-3)
