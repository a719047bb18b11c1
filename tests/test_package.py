import ast
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import pathsum
from pathsum._core import dispatch


def printed(script):
    return subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()


def test_importing_loads_no_torch_and_every_program_gets_every_name():
    script = """
import sys
sys.argv = ["/usr/bin/pathsum"]
import pathsum
before = dir(pathsum)
print(sorted({"torch", "numpy"} & set(sys.modules)), hasattr(pathsum, "ctc"))
print(pathsum.nn.CTCLoss.__name__, pathsum.search.hf_beam_search.__name__, pathsum.wfst.Graph.__name__)
names = {}
exec("from pathsum import *", names)
print(sorted({"numba", "triton", "transformers", "torch._dynamo"} & set(sys.modules)))
print(dir(pathsum) == before, sorted(set(before) ^ set(names)))
"""
    assert printed(script) == ["[] False", "CTCLoss hf_beam_search Graph", "[]", "True ['__builtins__', '__version__']"]


def test_type_checkers_see_the_same_names():
    tree = ast.parse(Path(pathsum.__file__).read_text(encoding="utf-8"))
    (branch,) = (node for node in tree.body if isinstance(node, ast.If))
    imported = {}
    exec(ast.unparse(branch.body), imported)
    del imported["__builtins__"]
    assert imported == {name: getattr(pathsum, name) for name in pathsum.__all__}


def test_a_names_first_use_may_be_in_a_compiled_function():
    script = """
import torch, pathsum

@torch.compile(fullgraph=True, backend="aot_eager")
def loss(x):
    from pathsum import topk
    return pathsum.logsumexp(topk(x, 2).values).sum()

x = torch.tensor([[0.0, -1.0, 0.0]], requires_grad=True)
loss(x).backward()
with torch.compiler.set_stance("fail_on_recompile"):
    print(x.grad.tolist(), round(loss(x).item(), 3))
"""
    assert printed(script) == ["[[0.5, 0.0, 0.5]] 0.693"]


def test_the_cpu_needs_no_triton():
    script = """
import sys
sys.modules["triton"] = None
import torch, pathsum
print(pathsum.ctc_loss(torch.zeros(1, 2), [1], 1, 1).item())
try:
    pathsum.kernels.load("ctc", torch.device("cuda"))
except RuntimeError as error:
    print(error)
"""
    loss, message = printed(script)
    assert loss == "0.0"
    assert "need Triton" in message


def test_the_commands_help_loads_neither_torch_nor_numpy():
    script = """
import atexit, sys
atexit.register(lambda: print(sorted({"torch", "numpy"} & set(sys.modules))))
from pathsum.cli import main
main(["--help"])
"""
    *usage, loaded = printed(script)
    assert (usage[0].startswith("usage: pathsum"), loaded) == (True, "[]")


def test_another_device_goes_through_the_cpu_with_one_warning():
    scores = mock.Mock(is_cuda=False, is_cpu=False, is_meta=False, device=torch.device("xpu"))
    with pytest.warns(UserWarning, match="no kernels for xpu") as caught:
        moved = [dispatch.to_backend(scores) for _ in range(2)]
    assert (moved, len(caught)) == ([scores.cpu()] * 2, 1)


def test_traced_code_gives_isinstance_no_union():
    """torch 2.9 cannot compile `isinstance(x, A | B)`, and later versions hide that."""
    root = Path(pathsum.__file__).parent
    traced = [path for name in ("_core", "align", "fsa", "losses", "ops") for path in (root / name).rglob("*.py")]
    checks = [
        (f"{path.name}:{node.lineno}", node.args[1])
        for path in traced
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance"
    ]
    assert checks
    assert [place for place, kinds in checks if isinstance(kinds, ast.BinOp)] == []
