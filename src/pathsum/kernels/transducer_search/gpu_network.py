"""The usual predictors and joiner, a tile of rows by columns at a time.

Each output is summed in one order, whatever the other rows are. Rows past the end repeat the last.
A state has two copies: a step reads each row's parent in one, and writes the row in the other. NET is a `Shapes`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pathsum.kernels.joiner.gpu import RELU, SIGMOID, TANH, activate
from pathsum.kernels.transducer_search import gpu_layout as at

PROJECTION_TILE = tl.constexpr(32)
"""Its rows and its columns. That phase has few of both, and writes a tile for each frame of the window."""


class Shapes(NamedTuple):
    """Of the network and its tiles."""

    embedding: int
    hidden: int
    joint: int
    columns: int
    layers: int
    context: int
    rectifies: int
    activation: int
    align: int
    """Every row of a weight or a state is a multiple of so many elements."""
    split_floats: int
    """Whether a float32 product is three products of TensorFloat-32."""
    tile_rows: int
    tile_columns: int
    joiner_rows: int
    joiner_columns: int
    tile_depth: int
    stages: int
    joiner_stages: int


@triton.jit
def _multiply(
    total: tl.tensor, rows: tl.tensor, exists: "Any", columns: tl.tensor, first: tl.tensor, depth: "Any",
    NET: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add a piece of the products of the vectors at `rows`, or of zeros where none exist, with those at `columns`."""
    BYTES: tl.constexpr = NET.align * rows.dtype.element_ty.primitive_bitwidth // 8
    PRECISION: tl.constexpr = "tf32x3" if NET.split_floats else "ieee"
    k = first + tl.arange(0, NET.tile_depth)
    is_inside = k < depth // NET.align * NET.align
    x = tl.load(tl.multiple_of(rows[:, None] + k[None, :], [BYTES, BYTES]), exists & is_inside[None, :], 0.0)
    weight = tl.load(tl.multiple_of(columns[None, :] + k[:, None], [BYTES, BYTES]), is_inside[:, None], 0.0)
    return tl.dot(x, weight, total, input_precision=PRECISION)


@triton.jit
def _product(
    total: tl.tensor, rows: tl.tensor, exists: "Any", columns: tl.tensor, DEPTH: tl.constexpr, STAGES: tl.constexpr,
    NET: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    for piece in tl.range(0, (DEPTH + NET.tile_depth - 1) // NET.tile_depth, num_stages=STAGES):
        total = _multiply(total, rows, exists, columns, piece * NET.tile_depth, DEPTH, NET)
    return total


@triton.jit
def _tile_of(task: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> "Any":
    """A task's rows, its columns, and which of their pairs exist."""
    TILES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row, column = task // TILES * ROWS + tl.arange(0, ROWS), task % TILES * COLUMNS + tl.arange(0, COLUMNS)
    return tl.minimum(row, rows - 1).to(tl.int64), column, (row < rows)[:, None] & (column < WIDTH)[None, :]


@triton.jit
def _block(starts: tl.tensor, column: tl.tensor, NET: tl.constexpr) -> tl.tensor:
    """Pointers to a tile's columns in some rows, which are read and written as vectors."""
    BYTES: tl.constexpr = NET.align * starts.dtype.element_ty.primitive_bitwidth // 8
    return tl.multiple_of(starts[:, None] + column[None, :], [BYTES, BYTES])


@triton.jit
def _parents_and_labels(hypotheses: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    hypothesis = hypotheses + row * at.HYPOTHESIS_FIELDS
    return tl.load(hypothesis + at.PARENT), tl.load(hypothesis + at.LABEL)


@triton.jit
def lstm_tile(
    task: tl.tensor, layer: tl.tensor, copy: tl.tensor, rows: tl.tensor, hypotheses: tl.tensor, embedding: tl.tensor,
    addresses: tl.tensor, hidden: tl.tensor, cells: tl.tensor, NET: tl.constexpr,
) -> None:  # fmt: skip
    """A tile's columns are all four gates of a few units. A row without a label takes its parent's state as it is."""
    UNITS: tl.constexpr = NET.tile_columns // 4
    row, unit, exists = _tile_of(task, rows, NET.hidden, NET.tile_rows, UNITS)
    column = tl.arange(0, NET.tile_columns)
    gate = column % 4 * NET.hidden + tl.minimum(task % tl.cdiv(NET.hidden, UNITS) * UNITS + column // 4, NET.hidden - 1)
    weight_ih, bias_ih = tl.load(addresses + 4 * layer), tl.load(addresses + 4 * layer + 1)
    weight_hh, bias_hh = tl.load(addresses + 4 * layer + 2), tl.load(addresses + 4 * layer + 3)
    parent, label = _parents_and_labels(hypotheses, row)
    old = (((1 - copy) * NET.layers + layer) * rows + parent) * NET.hidden
    new = ((copy * NET.layers + layer) * rows + row) * NET.hidden
    old_hidden = tl.load(_block(hidden + old, unit, NET), exists)
    old_cell = tl.load(_block(cells + old, unit, NET), exists)
    bias = tl.load(bias_ih.to(hidden.dtype) + gate).to(tl.float32) + tl.load(bias_hh.to(hidden.dtype) + gate)

    width, emits = tl.where(layer == 0, NET.embedding, NET.hidden), (label >= 0)[:, None]
    x = tl.where(layer == 0, embedding + label * NET.embedding, hidden + new - rows * NET.hidden)
    total = tl.zeros([NET.tile_rows, NET.tile_columns], tl.float32)
    on_input = weight_ih.to(hidden.dtype) + gate.to(tl.int64) * width
    on_state, input_pieces = weight_hh.to(hidden.dtype) + gate.to(tl.int64) * NET.hidden, tl.cdiv(width, NET.tile_depth)
    # One loop for both products, so that the loads never pause.
    for piece in tl.range(0, input_pieces + tl.cdiv(NET.hidden, NET.tile_depth), num_stages=NET.stages):
        is_input = piece < input_pieces
        first = tl.where(is_input, piece, piece - input_pieces) * NET.tile_depth
        left, right = tl.where(is_input, x, hidden + old), tl.where(is_input, on_input, on_state)
        total = _multiply(total, left, emits, right, first, tl.where(is_input, width, NET.hidden), NET)
    even, odd = tl.split(tl.reshape(total + bias[None, :], [NET.tile_rows, UNITS, 2, 2]))
    admit, update = tl.split(even)
    keep, show = tl.split(odd)
    cell = activate(keep, SIGMOID)[0] * old_cell + activate(admit, SIGMOID)[0] * activate(update, TANH)[0]
    output = (activate(show, SIGMOID)[0] * activate(cell, TANH)[0]).to(old_hidden.dtype)
    tl.store(_block(cells + new, unit, NET), tl.where(emits, cell, old_cell), exists)
    tl.store(_block(hidden + new, unit, NET), tl.where(emits, output, old_hidden), exists)


@triton.jit
def stateless_tile(
    task: tl.tensor, copy: tl.tensor, rows: tl.tensor, hypotheses: tl.tensor, embedding: tl.tensor,
    addresses: tl.tensor, hidden: tl.tensor, contexts: tl.tensor, NET: tl.constexpr,
) -> None:  # fmt: skip
    """A context holds its tokens plus one, and 0 before the first."""
    row, column, exists = _tile_of(task, rows, NET.hidden, NET.tile_rows, NET.tile_columns)
    unit, weight = tl.minimum(column, NET.hidden - 1), tl.load(addresses).to(hidden.dtype)
    bias = tl.load(tl.load(addresses + 1).to(hidden.dtype) + unit)
    parent, label = _parents_and_labels(hypotheses, row)
    old, total = contexts + ((1 - copy) * rows + parent) * NET.context, tl.zeros(exists.shape, tl.float32)
    for i in range(NET.context):
        source = i + (label >= 0).to(tl.int32)
        token = tl.where(source < NET.context, tl.load(old + source, source < NET.context, 0), label + 1)
        tl.store(contexts + (copy * rows + row) * NET.context + i, token)
        x, taps = embedding + (token - 1) * NET.embedding, weight + (unit * NET.context + i) * NET.embedding
        total = _product(total, x, (token > 0)[:, None], taps, NET.embedding, NET.stages, NET)
    total += bias[None, :]
    if NET.rectifies:
        total = activate(total, RELU)[0]
    tl.store(_block(hidden + (copy * rows + row) * NET.hidden, column, NET), total, exists)


@triton.jit
def hidden_tile(
    task: tl.tensor, copy: tl.tensor, rows: tl.tensor, utterances: tl.tensor, hypotheses: tl.tensor, hidden: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, encoder: tl.tensor, batch_stride: tl.tensor, frame_stride: tl.tensor,
    joint: tl.tensor, BEAM: tl.constexpr, WINDOW: tl.constexpr, NET: tl.constexpr,
) -> None:  # fmt: skip
    """Project the predictor's output, and write the joiner's hidden row for each frame of the window."""
    row, column, exists = _tile_of(task, rows, NET.joint, PROJECTION_TILE, PROJECTION_TILE)
    utterance = utterances + row // BEAM * at.UTTERANCE_FIELDS
    first, end = tl.load(utterance + at.FIRST), tl.load(utterance + at.END)
    frame, frames = tl.load(hypotheses + row * at.HYPOTHESIS_FIELDS + at.FRAME), ()  # type: Any, Any
    for i in tl.static_range(WINDOW):
        start = row // BEAM * batch_stride + tl.maximum(tl.minimum(frame + i, end - 1) - first, 0) * frame_stride
        frames = frames + (tl.load(_block(encoder + start, column, NET), exists),)
    unit, x = tl.minimum(column, NET.joint - 1), hidden + (((copy + 1) * NET.layers - 1) * rows + row) * NET.hidden
    offsets, total = tl.load(bias + unit), tl.zeros(exists.shape, tl.float32)
    total = _product(total, x, True, weight + unit * NET.hidden, NET.hidden, NET.stages, NET)
    total += offsets[None, :]
    for i in tl.static_range(WINDOW):
        value = activate(total + frames[i].to(tl.float32), NET.activation)[0]
        tl.store(_block(joint + (row * WINDOW + i) * NET.joint, column, NET), value, exists)


@triton.jit
def logits_tile(
    task: tl.tensor, nodes: tl.tensor, joint: tl.tensor, weight: tl.tensor, bias: tl.tensor, logits: tl.tensor,
    NET: tl.constexpr,
) -> None:  # fmt: skip
    """A row of logits is padded to whole tiles."""
    TILES: tl.constexpr = (NET.columns + NET.joiner_columns - 1) // NET.joiner_columns
    node = task // TILES * NET.joiner_rows + tl.arange(0, NET.joiner_rows).to(tl.int64)
    place = task % TILES * NET.joiner_columns + tl.arange(0, NET.joiner_columns)
    column, exists = tl.minimum(place, NET.columns - 1).to(tl.int64), (node < nodes)[:, None]
    offsets, total = tl.load(bias + column), tl.zeros([NET.joiner_rows, NET.joiner_columns], tl.float32)
    total = _product(
        total, joint + node * NET.joint, exists, weight + column * NET.joint, NET.joint, NET.joiner_stages, NET
    )
    target = tl.multiple_of(logits + node[:, None] * (TILES * NET.joiner_columns) + place[None, :], [16, 16])
    tl.store(target, total + offsets[None, :], exists)
