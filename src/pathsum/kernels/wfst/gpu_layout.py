"""Where things lie in a stream's record and in a program's scratch, and the small steps that read them."""

import triton
import triton.language as tl

from pathsum.kernels.wfst.layout import STREAM

NAMES = STREAM.names or ()


def _fields(names: str) -> list[tl.constexpr]:
    return [tl.constexpr(NAMES.index(name)) for name in names.split()]


RECORD = tl.constexpr(len(NAMES))
BEAM, MAX_ACTIVE, MIN_ACTIVE, LATTICE_BEAM = _fields("beam max_active min_active lattice_beam")
ACOUSTIC_SCALE, WORD_PENALTY, BLANK, BLANK_THRESHOLD = _fields("acoustic_scale word_penalty blank blank_threshold")
STATUS, FRAME, COST_OFFSET, ADAPTIVE_BEAM = _fields("status frame cost_offset adaptive_beam")
WAS_BLANK, SKIPPED_SCORE, BEST_COST, BEST_FINAL_COST = _fields("was_blank skipped_score best_cost best_final_cost")
BOOSTS, NUM_BOOSTS = _fields("boosts num_boosts")
HISTORY, HISTORY_CAPACITY, NUM_NODES, NUM_TOKENS = _fields("history history_capacity num_nodes num_tokens")
LINKS, LINK_CAPACITY, NUM_LINKS = _fields("links link_capacity num_links")
FIRST_LINK, FINALIZED_LINKS = _fields("first_link finalized_links")
BATCH_INDEX, FIRST_FRAME, END_FRAME, FINALIZE = _fields("batch_index first_frame end_frame finalize")
PATH_END, PATH_CAPACITY, PATH_LENGTH, RELEASED = _fields("path_end path_capacity path_length released")
TOTAL_TOKENS, TOTAL_ARCS, SKIPPED_FRAMES = _fields("total_tokens total_arcs skipped_frames")
PEAK_TOKENS, PEAK_CANDIDATES = _fields("peak_tokens peak_candidates")

# The scratch is columns of `capacity` int32 each. A candidate has an entry in each of these:
COSTS, STATES, ARCS, SOURCES, HOLDERS, RANKS = map(tl.constexpr, range(6))
"""Until pruning fills the ranks, recombining keeps there its list of the candidates that need another try."""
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
def load_int(stream: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(stream + FIELD).to(tl.int32)


@triton.jit
def load_double(stream: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(stream + FIELD).to(tl.float64, bitcast=True)


@triton.jit
def store_double(stream: tl.tensor, FIELD: tl.constexpr, value: tl.tensor) -> None:
    tl.store(stream + FIELD, value.to(tl.float64).to(tl.int64, bitcast=True))


@triton.jit
def load_pointer(stream: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(stream + FIELD).to(tl.pointer_type(tl.int32))


@triton.jit
def has_finished(stream: tl.tensor) -> tl.tensor:
    return (load_int(stream, FINALIZE) != 0) & (load_int(stream, FRAME) == load_int(stream, END_FRAME))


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
