"""Listing the nodes that a joiner's pass visits, without telling the host how many they are."""

import triton.language as tl
from torch import Tensor

from pathsum.kernels.common.gpu.launch import Kernel, ceil_div
from pathsum.kernels.joiner.layout import NodeList
from pathsum.kernels.transducer.gpu_recursion import SKEW, arcs_of, offset_of
from pathsum.kernels.transducer.layout import TransducerState

SLOTS, FRAMES, POSITIONS, LANES = map(tl.constexpr, (2048, 16, 64, 512))


@Kernel
def live_kernel(
    sizes: tl.tensor, node_ids: tl.tensor, listed: tl.tensor, batch: tl.int32, max_frames: tl.int32, nodes: tl.int32
) -> None:
    """An utterance has T·(U+1) slots: one for each live node, and the rest for −1s. A program fills SLOTS of them."""
    blocks = tl.cdiv(max_frames * nodes, SLOTS)
    b, slot = tl.program_id(0) // blocks, tl.program_id(0) % blocks * SLOTS + tl.arange(0, SLOTS)
    before, total = batch * 0, batch * 0
    for at in range(0, batch, LANES):
        other = at + tl.arange(0, LANES)
        counts = tl.load(sizes + 2 * other, other < batch, 0) * (tl.load(sizes + 2 * other + 1, other < batch, 0) + 1)
        before, total = before + tl.sum(tl.where(other < b, counts, 0)), total + tl.sum(counts)
    positions = tl.load(sizes + 2 * b + 1) + 1
    own = tl.load(sizes + 2 * b) * positions
    node = tl.where(slot < own, (b * max_frames + slot // positions) * nodes + slot % positions, -1)
    row = tl.where(slot < own, before, total - before - own + b * max_frames * nodes) + slot
    tl.store(node_ids + row, node, slot < max_frames * nodes)
    tl.store(listed, total, tl.program_id(0) == 0)


@Kernel
def spans_kernel(
    sizes: tl.tensor, scales: tl.tensor, arcs: tl.tensor, spans: tl.tensor, counts: tl.tensor,
    all_frames: tl.int32, max_frames: tl.int32, nodes: tl.int32, width: tl.int32, skipped: tl.float64,
    STEPS: tl.constexpr,
) -> None:  # fmt: skip
    """A program finds the spans of FRAMES of the B·T frames, and counts their nodes."""
    frame = tl.program_id(0) * FRAMES + tl.arange(0, FRAMES)
    b, t, exists = (frame // max_frames).to(tl.int64), frame % max_frames, frame < all_frames
    frames, scale = tl.load(sizes + 2 * b, exists, 0), tl.load(scales + b, exists, 0.0)
    positions = tl.where((t < frames) & (scale != 0), tl.load(sizes + 2 * b + 1, exists, 0) + 1, 0)
    least = (skipped / tl.maximum(frames * positions, 1).to(tl.float64)).to(scale.dtype)
    starts = arcs_of(arcs, b, max_frames, nodes, STEPS)
    firsts, ends = tl.zeros([FRAMES, POSITIONS], tl.int32) + nodes, tl.zeros([FRAMES, POSITIONS], tl.int32)
    for at in range(0, tl.max(positions), POSITIONS):
        u = at + tl.arange(0, POSITIONS)[None, :]
        own, live = starts[:, None] + offset_of(t[:, None], u, max_frames, STEPS), u < positions[:, None]
        occupancy = tl.load(own, live, 0.0)
        for k in tl.static_range(1, STEPS):
            occupancy += tl.load(own + k * SKEW, live, 0.0)
        is_needed = live & ((occupancy > least[:, None]) | (scale != scale)[:, None])
        firsts, ends = tl.minimum(firsts, tl.where(is_needed, u, nodes)), tl.where(is_needed, u + 1, ends)
    first = tl.min(firsts, 1)
    count = tl.minimum(tl.maximum(tl.max(ends, 1) - first, 0), width)
    tl.store(spans + frame.to(tl.int64) * 3, first, exists)
    tl.store(spans + frame.to(tl.int64) * 3 + 1, first + count, exists)
    tl.store(counts + tl.program_id(0), tl.sum(count))


@Kernel
def needed_kernel(
    spans: tl.tensor, counts: tl.tensor, node_ids: tl.tensor, listed: tl.tensor,
    all_frames: tl.int32, nodes: tl.int32, width: tl.int32,
) -> None:  # fmt: skip
    """A frame has `width` slots: one for each node of its span, and the rest for −1s. A program owns FRAMES frames."""
    before, total = nodes * 0, nodes * 0
    for at in range(0, tl.num_programs(0), LANES):
        other = at + tl.arange(0, LANES)
        theirs = tl.load(counts + other, other < tl.num_programs(0), 0)
        before, total = before + tl.sum(tl.where(other < tl.program_id(0), theirs, 0)), total + tl.sum(theirs)
    frame = tl.program_id(0) * FRAMES + tl.arange(0, FRAMES)
    span, exists = spans + frame.to(tl.int64) * 3, frame < all_frames
    first = tl.load(span, exists, 0)
    count = tl.load(span + 1, exists, 0) - first
    row = before + tl.cumsum(count) - count
    tl.store(span + 2, row, exists)
    for at in range(0, width, POSITIONS):
        slot = at + tl.arange(0, POSITIONS)[None, :]
        is_node = slot < count[:, None]
        rows = tl.where(is_node, row[:, None], (total - row - count + frame * width)[:, None]) + slot
        node = tl.where(is_node, (frame * nodes + first)[:, None] + slot, -1)
        tl.store(node_ids + rows, node, exists[:, None] & (slot < width))
    tl.store(listed, total, tl.program_id(0) == 0)


def live_nodes(state: TransducerState) -> NodeList:
    """All that are not padding."""
    batch, max_frames, nodes, _ = state.norms.shape
    node_ids, count = state.sizes.new_empty(batch * max_frames * nodes), state.sizes.new_empty(1)
    programs = batch * ceil_div(max_frames * nodes, SLOTS.value)
    live_kernel(programs, 4, state.sizes, node_ids, count, batch, max_frames, nodes)
    return NodeList(node_ids, count)


def nodes_among(node_ids: Tensor) -> NodeList:
    """From ids of any shape, with −1s anywhere. Those stay: to take them out would cost more than it saves."""
    return NodeList(node_ids.view(-1))


def needed_nodes(state: TransducerState, width: int, skipped: float) -> NodeList:
    """Each frame's nodes from the first to the last whose occupancy is above `skipped` / (T·(U+1)), at most `width`.

    An utterance whose loss is NaN lists the first `width` of every frame.
    """
    (batch, max_frames, nodes, _), (sizes, scales, _, arcs) = state.norms.shape, state
    frames = batch * max_frames
    programs = ceil_div(frames, FRAMES.value)
    parts = [frames * width, 1, 3 * frames, programs]
    node_ids, count, spans, counts = sizes.new_empty(sum(parts)).split_with_sizes(parts)
    spans_kernel(
        programs, 4, sizes, scales, arcs, spans, counts, frames, max_frames, nodes, width, skipped, arcs.shape[3]
    )
    needed_kernel(programs, 4, spans, counts, node_ids, count, frames, nodes, width)
    return NodeList(node_ids, count, spans)
