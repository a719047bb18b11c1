"""The public names and the command line are those of surface.txt. docs/compatibility.md says how to extend it."""

import inspect
import re
from pathlib import Path

import pytest

import pathsum
from tests.public import surface

DOCS = Path(__file__).parents[2] / "docs"


def test_the_names_and_the_commands_are_those_promised():
    pytest.importorskip("pathsum.speech", exc_type=ImportError)
    promised = Path(__file__).with_name("surface.txt").read_text(encoding="utf-8").splitlines()
    assert [*surface.names(), *surface.commands()] == promised


@pytest.mark.parametrize("name", pathsum.nn.__all__)
def test_a_modules_options_are_its_attributes(name):
    kind, required = getattr(pathsum.nn, name), {"big_blank_durations": (2,), "durations": (1,)}
    parameters = inspect.signature(kind).parameters
    given = {key: required.get(key, 4) if p.default is p.empty else p.default for key, p in parameters.items()}
    options = given.keys() - {"hidden_size", "vocabulary_size", "bias", "device", "dtype"}
    module = kind(**given)
    assert {key: getattr(module, key) for key in options} == {key: given[key] for key in options}


def test_the_manual_has_every_command_and_flag():
    page = (DOCS / "commands.md").read_text(encoding="utf-8")
    parsers = list(surface.parsers())
    assert [parser.prog for parser in parsers if parser.prog not in page] == []
    flags = {flag for parser in parsers for action in parser._actions for flag in action.option_strings[-1:]}
    assert flags - set(re.findall(r"--[a-z-]+", page)) == set()
