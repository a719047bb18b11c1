import gzip
from pathlib import Path

import pytest

from pathsum.cli import main
from pathsum.search import NgramLM
from pathsum.text.ngram_tokens import TokenWriter
from pathsum.text.vocabulary import Vocabulary
from tests.graphs import SAVED_AS

TEXT = "the cat sat\nthe café\tshut\nthe cat\n"
LETTERS = ["<pad>", "|", "'", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ"]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text(TEXT, encoding="utf-8")
    Path("tokens").write_text("".join(f"{name} {i}\n" for i, name in enumerate(LETTERS)))


def build(*words, output="lm.arpa"):
    assert main(["lm", "build", *words, "-o", output]) == 0
    return Path(output).read_bytes()


def test_the_outputs_name_chooses_its_format(capsys):
    arpa = build("text")
    assert capsys.readouterr().out.startswith("order     3\nwords     8\nn-grams   23\nnote      the text has too few")
    assert gzip.decompress(build("text", output="lm.arpa.gz")) == arpa
    assert build("text", output="lm.ngram").startswith(b"\x89pathsum ngram")
    assert NgramLM("lm.ngram").score("the cat shut") == pytest.approx(NgramLM("lm.arpa").score("the cat shut"))
    assert main(["lm", "convert", "lm.ngram", "-o", "back.arpa"]) == 0
    assert sorted(Path("back.arpa").read_bytes().splitlines()) == sorted(arpa.splitlines())
    capsys.readouterr()
    assert main(["lm", "info", "lm.ngram"]) == 0
    assert capsys.readouterr().out.startswith("order     3\nwords     8\nn-grams   23\nmemory")


@pytest.mark.parametrize("how", sorted(set(SAVED_AS) - {"airy"}))
def test_several_texts_are_one_however_they_were_saved(how):
    first, rest = TEXT.split("\n", 1)
    Path("a").write_bytes(SAVED_AS[how](first + "\n"))
    Path("b").write_bytes(gzip.compress(SAVED_AS[how](rest)))
    assert build("a", "b") == build("text")


def test_characters_take_the_models_case_and_separator(capsys):
    Path("text").write_text("It’s a cat-flap, <unk> 42 -- 'OK'?\n", encoding="utf-8")
    Path("spelled").write_text("I T ' S | A | C A T | F L A P | O K\n")
    assert build("text", "--tokens", "tokens") == build("spelled", "--order", "6")
    assert capsys.readouterr().err == "pathsum: left out 1 word with no spelling: 42\n"


@pytest.mark.parametrize(
    ("names", "text", "expected"),
    [
        (["_", " ", "a", "b", ",", "-"], "Ab, a-b! b\u00a0a", "a b , <space> a - b <space> b <space> a"),
        (["_", "▁", "a", "b", "¿", "?"], "¿ab? a-b", "▁ ¿ a b ? ▁ a ▁ b"),
        (["_", "你", "好"], "你好。 好", "你 好 好"),
    ],
)
def test_punctuation_is_kept_where_it_is_a_token(names, text, expected):
    writer = TokenWriter(Vocabulary.of("tokens", dict(enumerate(names)), None, None))
    assert writer.rewrite(text.encode()).decode() == expected + "\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "text"), [("nvidia/parakeet-ctc-0.6b", "well isn't it known"), ("nvidia/parakeet-tdt-0.6b-v3", None)]
)
def test_subwords_are_the_tokenizers(model, text):
    transformers = pytest.importorskip("transformers")
    Path("text").write_text(written := "Well, isn't it KNOWN?")
    Path("spelled").write_text(" ".join(transformers.AutoTokenizer.from_pretrained(model).tokenize(text or written)))
    assert build("text", "--model", model) == build("spelled", "--order", "6")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing"], "missing: No such file"),
        (["empty"], "the text has no words"),
        (["latin"], "latin, line 2: the byte 0xE9 is not text in UTF-8"),
        (["text", "--order", "0"], "order is 0"),
        (["text", "--prune", "2", "1"], "no count may be lower"),
        (["text", "--blank", "_"], "--blank needs --tokens"),
        (["text", "--tokens", "subwords"], "subwords: its tokens are not characters"),
        (["text", "-o", "text"], "text: is an input"),
        (["text", "-o", "latin"], "latin: exists"),
    ],
)
def test_bad_input_gives_one_line_and_no_file(capsys, words, message):
    Path("empty").write_text("\n")
    Path("latin").write_text(TEXT, encoding="cp1252")
    Path("subwords").write_text("<blk> 0\nth 1\n")
    assert main(["lm", "build", "-o", "out", *words]) == 1
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines()), Path("out").exists()) == ("", 1, False)
    assert message in err
