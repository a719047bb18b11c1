"""Compiled kernels on disk: one file for each kernel and signature, which is written whole and never changed.

Numba's own cache does not serve. It misses changes to a kernel's helpers, it ignores a folder that it cannot write to,
and processes that compile at once can leave its index pointing at another signature's code.
"""

import contextlib
import hashlib
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, compiler, serialize
from numba.core.runtime import rtsys

from pathsum._core.writing import atomic_write

_KERNELS = Path(__file__).parents[2]
SOURCES = sorted(
    path
    for path in [*_KERNELS.rglob("*.py"), _KERNELS.parent / "_core" / "indexing.py"]
    if not any(part.startswith("gpu") for part in path.relative_to(_KERNELS.parent).parts)
)
"""Every file whose functions or constants can be compiled into a CPU kernel. A change to one compiles all anew."""
_SOURCES_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in SOURCES)).hexdigest()
_VERSIONS = _SOURCES_DIGEST, numba.__version__, llvmlite.__version__, sys.version_info[:2]
_DIGEST_BYTES = 32


def folders() -> list[Path]:
    """Each is read, and the first that allows it is written to."""
    if chosen := numba.config.CACHE_DIR:
        return [Path(chosen, "pathsum")]
    return [
        _KERNELS / "__pycache__",
        Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pathsum"),
    ]


class DiskCache(caching.NullCache):
    unsaved: list[str] = []  # noqa: RUF012
    """The kernels that no folder took. They work, but each process compiles them again."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = f"{function.__module__.removeprefix('pathsum.kernels.')}.{function.__name__}"
        self.source = hashlib.sha256(Path(function.__code__.co_filename).read_bytes()).hexdigest()

    def _paths(self, signature: Any, codegen: Any) -> list[Path]:
        key = _VERSIONS, self.source, codegen.magic_tuple(), numba.config.BOUNDSCHECK, [str(kind) for kind in signature]
        name = f"{self.name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}.kernel"
        return [folder / name for folder in folders()]

    def load_overload(self, signature: Any, context: Any) -> Any:
        for path in self._paths(signature, context.codegen()):
            with contextlib.suppress(OSError):
                contents = path.read_bytes()
                digest, payload = contents[:_DIGEST_BYTES], contents[_DIGEST_BYTES:]
                if hashlib.sha256(payload).digest() == digest:
                    # Finished code needs Numba's allocator, but not the library of functions that is slow to import.
                    rtsys.initialize(context)
                    return compiler.CompileResult._rebuild(context, *pickle.loads(payload))
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        payload = serialize.dumps(compiled._reduce())
        for path in self._paths(signature, compiled.codegen):
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                with atomic_write(path, overwrite=True) as file:
                    file.write(hashlib.sha256(payload).digest() + payload)
                return
        self.unsaved.append(self.name)
