"""The files of `transcribe --lattice-dir`."""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING

from pathsum._core import writing

if TYPE_CHECKING:
    from pathsum.wfst import Graph

ENDINGS = {"kaldi": ".lat", "openfst": ".fst", "graphviz": ".dot"}


def path_of(options: argparse.Namespace, name: str, ending: str | None = None) -> Path:
    folder: Path = options.lattice_dir
    return folder / (re.sub(r"[/\\:]", "_", name) + (ending or ENDINGS[options.lattice_format or "kaldi"]))


def earlier(options: argparse.Namespace, names: list[str]) -> list[Path]:
    """Our own of these recordings, in any format. Anybody else's file in a new one's place is refused."""
    if options.stream:
        names = [path.stem for path in options.lattice_dir.glob("stream-*") if path.stem[7:].isdecimal()]
    for path in filter(Path.exists, (path_of(options, name) for name in names)):
        writing.check_output(path, options.graph, options.words, options.reference, overwrite=options.overwrite)
    paths = {path_of(options, name, ending) for name in names for ending in ENDINGS.values()}
    return [path for path in paths if writing.is_ours(path) and not path.samefile(options.graph)]


def save_words(options: argparse.Namespace, graph: "Graph") -> None:
    """Beside the lattices. Replacing another graph's would leave its lattices with the wrong words."""
    names, path = {0: "<eps>"} | dict(graph.words or {}), options.lattice_dir / "words.txt"
    text = "".join(f"{name.replace(' ', '_')} {key}\n" for key, name in names.items()).encode()
    if path.exists() and path.read_bytes() == text:
        return
    if path.exists() and not options.overwrite:
        raise ValueError(f"{path}: holds other words than this graph's: choose another --lattice-dir, or --overwrite")
    writing.write_bytes(path, text, overwrite=options.overwrite)
