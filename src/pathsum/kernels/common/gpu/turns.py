"""Waiting for other programs of one launch."""

import triton
import triton.language as tl

COUNTER = tl.constexpr(32)
"""The words between two counters, which keeps each in a cache line of its own."""


@triton.jit
def wait_for(counter: tl.tensor, least: tl.tensor, SHARES_CACHE: tl.constexpr) -> None:
    """An acquire empties the processor's cache. If other programs use that, only the last look is one.

    Triton would drop the acquire outside a loop.
    """
    if SHARES_CACHE:
        while tl.atomic_add(counter, 0, sem="relaxed") < least:
            pass
    while tl.atomic_add(counter, 0, sem="acquire") < least:
        pass
    tl.debug_barrier()


@triton.jit
def announce(counter: tl.tensor) -> None:
    """Count this program's turn as done, once all that it wrote can be seen."""
    tl.debug_barrier()
    tl.atomic_add(counter, 1, sem="release")
