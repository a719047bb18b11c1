"""The README and the docs: their examples run, their links lead somewhere, and their tables are current."""

import functools
import io
import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import tables
from pathsum.cli import main
from tests.utterances import LETTERS, hearing

PAGES = [tables.ROOT / "README.md", tables.ROOT / "benchmarks/README.md", *sorted(tables.ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
OTHER_COMMANDS = ("make ", "pip install ", "python -m ")
"""These install, test or measure the project, so the tests cannot run them."""


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks_of(page, language):
    return [block for kind, block in FENCE.findall(text_of(page)) if kind == language]


def commands_of(page):
    lines = "".join(blocks_of(page, "sh")).replace("\\\n", "").splitlines()
    return [words for line in lines if not line.startswith(OTHER_COMMANDS) and (words := shlex.split(line, True))]


@pytest.fixture(scope="module")
def load_model():
    """The examples share one real model, which hears the same samples once."""
    from pathsum.speech.models.families import load
    from tests.models import remembering

    return functools.cache(lambda *arguments: remembering(load(*arguments)))


@pytest.fixture
def _in_a_clone(tmp_path, monkeypatch, load_model, _small_default_model):
    shutil.copytree(tables.ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pathsum.speech.models.families.load", load_model)


@pytest.mark.usefixtures("_in_a_clone")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page, "python")], ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page):
    Path("example.py").write_text("\n".join(blocks_of(page, "python")), encoding="utf-8")
    runpy.run_path("example.py", run_name="__main__")


@pytest.mark.usefixtures("_in_a_clone")
@pytest.mark.parametrize("page", list(filter(commands_of, PAGES)), ids=lambda page: page.name)
def test_a_pages_commands_run_in_order(page, monkeypatch, capsys):
    """Workers, which have their own test, give way to one process, and ffmpeg to the sample's first two seconds."""
    from pathsum.speech import audio
    from pathsum.speech.corpus import parallel, worker

    monkeypatch.setattr(parallel, "in_processes", lambda batches, config, **_: worker.in_one_process(batches, config))
    np.save("scores.npy", hearing(re.sub(r"[^A-Z ]", "", text_of(Path("examples/sample.txt")).upper())))
    Path("tokens.txt").write_text("\n".join(LETTERS))
    for words in commands_of(page):
        if words[0] == "ffmpeg":
            samples = audio.as_pcm(audio.read(Path(words[words.index("-i") + 1]), 16_000).samples[:32_000])
            monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BufferedReader(io.BytesIO(samples))))
            words = words[words.index("|") + 1 :]
        assert words[0] == "pathsum"
        status = main(words[1 : words.index(">") if ">" in words else None])
        out, err = capsys.readouterr()
        assert (status, bool(out.strip()), "pathsum: " in err) == (0, True, False), f"{shlex.join(words)}\n{err}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_example_escapes_those_tests(page):
    assert not re.search(r"```|~~~|^ {4,}(import|from|pathsum) ", FENCE.sub("", text_of(page)), re.MULTILINE)
    assert {kind for kind, _ in FENCE.findall(text_of(page))} <= {"python", "sh", "json"}
    assert all(json.loads(block)["version"] == 1 for block in blocks_of(page, "json"))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    links = [
        (page.parent / to if to else page, anchor)
        for page in PAGES
        for to, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", FENCE.sub("", text_of(page)))
    ]
    assert links
    assert [(to, anchor) for to, anchor in links if not to.exists() or (anchor and anchor not in anchors_of(to))] == []


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_the_tables_are_those_of_the_saved_results(page):
    assert text_of(page) == tables.with_current_tables(page)


def test_the_chart_is_that_of_the_saved_results():
    labels = [label for bars in tables.speedups().values() for _, label in bars if label]
    assert re.findall(r">([\d.,]+× \w[^<]*)</text>", text_of(tables.CHARTS / "speedups.svg")) == labels
