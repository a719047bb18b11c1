"""The README and the docs: their examples run, their links lead somewhere, and their tables are current."""

import re

import pytest

from benchmarks import tables

PAGES = [tables.ROOT / "README.md", *sorted((tables.ROOT / "docs").glob("*.md"))]


def examples_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples_of, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, monkeypatch):
    monkeypatch.chdir(tables.ROOT)
    exec("\n".join(examples_of(page)), {})


def test_every_link_leads_to_a_file():
    links = [page.parent / to for page in PAGES for to in re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8"))]
    assert links
    assert [link for link in links if not link.exists()] == []


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_the_tables_are_those_of_the_saved_results(page):
    assert page.read_text(encoding="utf-8") == tables.with_current_tables(page)
