"""Picking the k best of some keys. They stay in the order of position, which settles ties.

Lists have SPARE entries beyond their keys, for whole vectors and for ranks.
"""

from numba import int64
from numba.cpython.unsafe.numbers import trailing_zeros

from pathsum.kernels.common.cpu.launch import Array, step
from pathsum.kernels.common.cpu.memory import load, store
from pathsum.kernels.common.cpu.simd import (
    WIDTH,
    Lanes,
    lane_ids,
    maximum,
    minimum,
    movemask,
    reduce_max,
    reduce_sum,
    splat,
    where,
)
from pathsum.kernels.topk.layout import RANKED

FEW = 16
SPARE = RANKED + FEW + WIDTH


@step
def _pad(keys: Array, count: int, key: int) -> None:
    store(keys, count, splat(key, keys))


@step
def _threshold(keys: Array, count: int, k: int) -> tuple[int, int]:
    """Bisect for a key that k reach. Return it, and how many that equal it may be taken."""
    _pad(keys, count, keys[0])
    lows = highs = load(keys, 0)
    for i in range(WIDTH, count, WIDTH):
        lows, highs = minimum(load(keys, i), lows), maximum(load(keys, i), highs)
    low, high, above = -1 - reduce_max(-1 - lows), reduce_max(highs) + 0, 0
    _pad(keys, count, low)
    while low < high:
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
        counts = splat(0, keys)
        for i in range(0, count, WIDTH):
            counts = where(load(keys, i) >= middle, counts + 1, counts)
        found = reduce_sum(counts)
        low, above = middle if found >= k else low, found if found < k else above
        high = high if found > k else middle - (found < k)
    return low, k - above


@step
def keep_best(keys: Array, places: Array, count: int, k: int) -> int:
    """Pack the k best together, in place; return a key that they all reach."""
    floor, allowed = _threshold(keys, count, k)
    kept = 0
    for i in range(count):
        key = keys[i]
        keys[kept], places[kept] = key, places[i]
        allowed -= key == floor
        kept += (key > floor) | ((key == floor) & (allowed >= 0))
    return floor


@step
def append(keys: Array, places: Array, count: int, lanes: Lanes, first: int, some: int, floor: int) -> int:
    """List those of a vector's first `some` keys that reach the floor; return the list's new length."""
    wanted = int64(movemask((lanes >= floor) & (lane_ids() < some)))
    store(keys, count, lanes)
    at = count
    while wanted:
        lane = trailing_zeros(wanted)
        keys[count], places[count] = keys[at + lane], first + lane
        count, wanted = count + 1, wanted & (wanted - 1)
    return count


@step
def write_selection(keys: Array, places: Array, count: int, k: int, winners: Array, unsorted: Array) -> None:
    """Give the winners' places: up to RANKED in order; more by position, with their keys in `unsorted`."""
    if k > RANKED or count > k + FEW:
        keep_best(keys, places, count, k)
        count = k
    if k > RANKED:
        for i in range(k):
            winners[i], unsorted[i] = places[i], keys[i]
        return
    for first in range(0, count, WIDTH):
        mine, rank = load(keys, first), splat(0, places)
        for j in range(count):
            rank += where((mine < keys[j]) | ((mine == keys[j]) & (lane_ids() > j - first)), splat(1, places), 0)
        store(places, count + first, rank)
    for i in range(count):
        keys[places[count + i]] = places[i]
    for i in range(k):
        winners[i] = keys[i]
