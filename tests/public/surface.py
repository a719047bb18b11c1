"""Prints what pathsum promises. Annotations are left out, because their text depends on Python and torch."""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import re
from unittest import mock

import torch

from pathsum import cli

MODULES = [
    "pathsum",
    "pathsum.fsa",
    "pathsum.nn",
    "pathsum.search",
    "pathsum.wfst",
    "pathsum.speech",
    "pathsum.integrations.parakeet",
]
MADE_BY_USERS = {"Aligner", "Decoder", "EndpointRule", "FsaBatch", "TokenSpan", "Transcriber"}
"""With the torch modules. Only pathsum makes the other classes, so their constructors are not promised."""
PROTOCOLS = {"__getitem__", "__iter__", "__len__"}


def signature_of(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def members_of(kind):
    """Fields in their order, and then the rest by name."""
    own = [base for base in reversed(kind.__mro__) if base.__module__.startswith("pathsum")]
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    fields = list(dict.fromkeys([*fields, *(name for base in own for name in inspect.get_annotations(base))]))
    yield from (name for name in fields if not name.startswith("_"))
    for name in sorted({name for base in own for name in vars(base)} - set(fields)):
        if name in PROTOCOLS or not name.startswith("_"):
            member = getattr(kind, name)
            yield name + (signature_of(member) if callable(member) else "")


def names():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.ismodule(thing):
                yield f"module {path}"
            elif inspect.isclass(thing):
                is_made = name in MADE_BY_USERS or issubclass(thing, torch.nn.Module)
                yield f"class {path}{signature_of(thing) if is_made else ''}"
                yield from (f"    {name}.{member}" for member in members_of(thing))
            else:
                yield path + signature_of(thing)


def parsers(parser=None):
    """The command, and every one below it."""
    if parser is None:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True) as parse:
            parse.side_effect = SystemExit
            with contextlib.suppress(SystemExit):
                cli.main(["--help"])
        parser = parse.call_args.args[0]
    yield parser
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name in sorted(action.choices):
                yield from parsers(action.choices[name])


def argument_of(action):
    """Where the parser has no default, as it must tell whether a flag was given, the help states the number."""
    value = "|".join(action.choices) if action.choices else action.metavar or action.dest.upper()
    value = {None: value, 0: "", "?": f"[{value}]", "+": f"{value} ...", "*": f"[{value} ...]"}[action.nargs]
    stated = re.search(r"\(default[^:)]*: (\d+)", action.help or "")
    default = stated[1] if stated and action.default is None else action.default
    notes = {
        "required": action.required,
        "repeatable": isinstance(action, argparse._AppendAction),
        f"default {default}": action.nargs != 0 and default not in (None, []),
        f"alone {action.const}": action.nargs == "?",
    }
    return "; ".join([f"{', '.join(action.option_strings)} {value}".strip(), *filter(notes.get, notes)])


def commands():
    for parser in parsers():
        yield f"$ {parser.prog}"
        own = [a for a in parser._actions if not isinstance(a, argparse._HelpAction | argparse._SubParsersAction)]
        for action in sorted(own, key=lambda action: action.option_strings[-1:]):
            yield f"    {argument_of(action)}"


if __name__ == "__main__":
    print(*names(), *commands(), sep="\n")
