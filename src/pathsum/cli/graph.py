"""Build a decoding graph from a language model, or describe one."""

import argparse

from pathsum.cli import common, graph_build, graph_info


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in {"build": graph_build, "info": graph_info}.items():
        command.add_arguments(common.add_command(actions, name, command.__doc__, action=command.run))


def run(options: argparse.Namespace) -> None:
    options.action(options)
