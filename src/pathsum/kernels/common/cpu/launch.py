"""Compiling Numba kernels, handing them tensors, and running them on several threads."""

import ctypes
import mmap
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pathsum.kernels.common.cpu.cache import DiskCache

Array = NDArray[Any]

WORK_PER_THREAD = 250_000
"""Elements below which waking another thread costs more than it saves."""

_LIBC = ctypes.CDLL(None) if hasattr(mmap, "MADV_HUGEPAGE") else None
_HUGE_PAGE = 2 << 20
_HALF_STORAGE = {torch.float16: torch.uint16, torch.bfloat16: torch.int16}


def step(function: Callable[..., Any]) -> Any:
    """Decorator for a part of a kernel. It cannot allocate, and so counts no references."""
    compiled = numba.njit(
        function, forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False
    )
    # Numba would compile it again for each constant, such as a counter's first 0. Inlining folds those in any case.
    typed = compiled.get_call_template
    compiled.get_call_template = lambda kinds, named: typed(tuple(map(numba.types.unliteral, kinds)), named)
    return compiled


def kernel(function: Callable[..., Any]) -> Any:
    """Decorator for a kernel: compiled on first use, cached on disk, run without the GIL."""
    compiled = numba.njit(function, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    compiled._cache = DiskCache(function)
    return compiled


def array(tensor: Tensor) -> Array:
    """Share a tensor's memory. Numba has no half types: float16 goes as uint16, bfloat16 as int16."""
    storage = _HALF_STORAGE.get(tensor.dtype)
    return tensor.numpy(force=True) if storage is None else tensor.detach().view(storage).numpy()


def int64_array(tensor: Tensor) -> Array:
    """Targets and lengths as int64, so that their type compiles nothing."""
    return tensor.numpy().astype(np.int64, copy=False)


def flat(tensor: Tensor) -> Array:
    """The memory that a tensor spans. With strides beside it, one compiled kernel serves every layout."""
    if tensor.is_contiguous():
        return array(tensor).ravel()
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return array(tensor.as_strided((extent,), (1,)))


def use_huge_pages(fresh: Tensor) -> Tensor:
    """Ask Linux for 2 MB pages behind a large new tensor: faults on small ones cost more than filling them."""
    if _LIBC is not None and fresh.nbytes >= 4 * _HUGE_PAGE:
        skipped = -fresh.data_ptr() % _HUGE_PAGE
        length = (fresh.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        _LIBC.madvise(ctypes.c_void_p(fresh.data_ptr() + skipped), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return fresh


_pool: ThreadPoolExecutor


def _new_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(max(os.cpu_count() or 1, torch.get_num_threads()), "pathsum")


_new_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_pool)


def parallel_for(function: Callable[..., None], count: int, work: int, *arguments: Any) -> None:
    """Call `function(begin, end, *arguments)` over range(count) on up to torch's number of threads.

    `work` is about how many elements the whole range touches. Numba's own `parallel=True` is not
    used: it kills a forked child, or aborts when two Python threads call it.
    """
    if work < 2 * WORK_PER_THREAD or (threads := min(torch.get_num_threads(), count, work // WORK_PER_THREAD)) <= 1:
        function(0, count, *arguments)
    else:
        _share_out(function, count, threads, arguments)


def _share_out(function: Callable[..., None], count: int, threads: int, arguments: tuple[Any, ...]) -> None:
    size = max(count // (8 * threads), 1)
    begins, lock = iter(range(0, count, size)), threading.Lock()

    def drain() -> None:
        while True:
            with lock:
                begin = next(begins, None)
            if begin is None:
                return
            function(begin, min(begin + size, count), *arguments)

    helpers = [_pool.submit(drain) for _ in range(threads - 1)]
    try:
        drain()
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()
