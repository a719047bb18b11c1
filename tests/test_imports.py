"""The rules for imports that import-linter's contracts cannot express."""

import ast
from pathlib import Path

import grimp
import pytest

import pathsum

ALLOWED_PRIVATE = ("pathsum._core", "torch.utils._pytree")
"""The second has no public name in the oldest torch."""


def is_private(name):
    for allowed in ALLOWED_PRIVATE:
        name = name.removeprefix(allowed)
    return any(part.startswith("_") and not part.endswith("__") for part in name.split("."))


def test_no_private_name_is_imported():
    names = [
        (path.name, f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name)
        for path in Path(pathsum.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    ]
    assert names
    assert [(file, name) for file, name in names if is_private(name)] == []


@pytest.mark.parametrize(("backend", "compilers"), [("gpu", {"triton"}), ("cpu", {"numba", "llvmlite"})])
def test_only_a_back_end_imports_its_modules_and_its_compiler(backend, compilers):
    """Everything else goes through `kernels.load`, so each compiler is imported only when it is needed."""
    graph = grimp.build_graph("pathsum", include_external_packages=True, cache_dir=None)
    own = {name for name in graph.find_descendants("pathsum.kernels") if f".{backend}" in name}
    importers = set().union(*map(graph.find_modules_that_directly_import, own | compilers))
    assert importers
    assert importers - own == set()
