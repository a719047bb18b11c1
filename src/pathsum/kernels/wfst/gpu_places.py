"""Where things lie in a stream's record and in a program's scratch, and the small steps that read them."""

import triton
import triton.language as tl

from pathsum.kernels.wfst.layout import STREAM

NAMES = STREAM.names or ()


def _field(name: str) -> tl.constexpr:
    return tl.constexpr(NAMES.index(name))


RECORD = tl.constexpr(len(NAMES))
BEAM, SCALE, PENALTY, MAX_ACTIVE, MIN_ACTIVE = map(_field, ("beam", "scale", "penalty", "max_active", "min_active"))
BLANK, SURE_ABOVE, WAS_SURE = map(_field, ("blank", "sure_above", "was_sure"))
STATUS, FRAME, OFFSET, WIDTH = map(_field, ("status", "frame", "offset", "width"))
HISTORY, ROOM, NODES, TOKENS = map(_field, ("history", "room", "nodes", "tokens"))
ROW, FIRST, END, FINISHING = map(_field, ("row", "first", "end", "finishing"))
PATH_END, PATH_ROOM, PATH_LENGTH, RELEASED = map(_field, ("path_end", "path_room", "path_length", "released"))
LOWEST, LOWEST_FINAL = map(_field, ("lowest", "lowest_final"))
KEPT, FOLLOWED, MAX_KEPT, MAX_MADE, SKIPPED = map(_field, ("kept", "followed", "most_kept", "most_made", "skipped"))
LATTICE_BEAM, LINKS, LINK_ROOM, LINK_COUNT = map(_field, ("lattice_beam", "links", "link_room", "link_count"))
LINK_FIRST, RIPE, SKIPPED_SCORE = map(_field, ("link_first", "ripe", "skipped_score"))
BOOSTS, BOOST_COUNT = map(_field, ("boosts", "boost_count"))

# The scratch is columns of `room` int32 each. A candidate has an entry in each of these:
COSTS, STATES, ARCS, SOURCES, HOLDERS, RANKS = map(tl.constexpr, range(6))
"""Until pruning fills the ranks, merging keeps there its list of the candidates that need another try."""
BESTS = tl.constexpr(6)
"""Two columns, as int64. The candidate that holds a state's slot keeps here the cost and place of its winner."""
# The frontier lists the tokens or winners whose arcs are next: where each one's arcs begin among them all, its first
# arc less that, its cost, and its own place.
FRONT_OFFSETS, FRONT_ARCS, FRONT_COSTS, FRONT_SOURCES = map(tl.constexpr, range(8, 12))
TOKEN_STATES, TOKEN_COSTS, TOKEN_NODES = map(tl.constexpr, range(12, 15))
"""The nodes take two columns: last frame's and this one's."""
SCORES = tl.constexpr(16)
"""The score that each candidate read, if there is to be a lattice."""
TABLE = tl.constexpr(17)
"""Four columns, and then a slot for each lane to idle on."""
COLUMNS = tl.constexpr(21)


@triton.jit
def whole(stream: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(stream + FIELD).to(tl.int32)


@triton.jit
def double(stream: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(stream + FIELD).to(tl.float64, bitcast=True)


@triton.jit
def put_double(stream: tl.tensor, FIELD: tl.constexpr, value: tl.tensor) -> None:
    tl.store(stream + FIELD, value.to(tl.float64).to(tl.int64, bitcast=True))


@triton.jit
def address(stream: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(stream + FIELD).to(tl.pointer_type(tl.int32))


@triton.jit
def has_finished(stream: tl.tensor) -> tl.tensor:
    return (whole(stream, FINISHING) != 0) & (whole(stream, FRAME) == whole(stream, END))


@triton.jit
def row_of(table: tl.tensor, index: tl.tensor) -> tl.tensor:
    """In the arcs or a history, whose rows are four wide."""
    return table + 4 * index.to(tl.int64)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def as_bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def packed(cost: tl.tensor, place: tl.tensor) -> tl.tensor:
    """One integer in the order of the cost, and then of the place. No cost is −0."""
    bits = as_bits(cost)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64) << 32 | place.to(tl.int64)


@triton.jit
def cost_in(pair: tl.tensor) -> tl.tensor:
    bits = (pair >> 32).to(tl.int32)
    return as_float(tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits))
