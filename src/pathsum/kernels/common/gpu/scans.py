"""Prefix sums over many lanes."""

import triton
import triton.language as tl

ROW = tl.constexpr(32)
TWO_LEVEL = tl.constexpr(512)


@triton.jit
def exclusive_scan(counts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of int32 lanes: the sum of those before each, and the sum of all.

    In Triton's own scan every thread adds up the totals of all warps. Here a warp shares that work.
    """
    if counts.shape[0] < TWO_LEVEL:
        earlier, total = tl.cumsum(counts) - counts, tl.sum(counts)
    else:
        rows = tl.reshape(counts, [counts.shape[0] // ROW, ROW])
        row = tl.arange(0, counts.shape[0] // ROW)
        totals = tl.broadcast_to(tl.sum(rows, 1)[None, :], [row.shape[0], row.shape[0]])
        starts = tl.sum(tl.where(row[None, :] < row[:, None], totals, 0), 1)
        earlier = tl.reshape(tl.cumsum(rows, 1) - rows + starts[:, None], counts.shape)
        total = tl.sum(tl.sum(rows, 1))
    return earlier, total
