"""Counting the n-grams of a text, an order at a time, in memory that grows only with the different ones.

An n-gram is a row of its CONTEXT and its SUFFIX, which are rows of the order below (or words), and its COUNT. A hash
table of row numbers finds it, with linear probing.
"""

import numpy as np

from pathsum.kernels.common.cpu.launch import Array, kernel, step
from pathsum.kernels.common.cpu.memory import prefetch
from pathsum.kernels.ngram.cpu import AHEAD, mix
from pathsum.kernels.ngram.layout import CONTEXT, COUNT, SUFFIX


@step
def _home(slots: Array, context: int, suffix: int) -> int:
    return int(np.int64(mix(np.int64(context) << 32 | suffix) >> np.uint64(32))) & len(slots) - 1


@kernel
def count_kernel(slots: Array, rows: Array, used: int, shorter: Array, longer: Array) -> int:
    """`shorter` has the row of the (n−1)-gram that ends at each place of a text, or −1; `longer` gets the n-gram's.

    A slot is fetched two steps ahead, and the row that it names one step ahead. Returns the rows now used.
    """
    longer[:] = -1
    for i in range(1, len(shorter)):
        if i + 2 * AHEAD < len(shorter):
            prefetch(slots, _home(slots, shorter[i + 2 * AHEAD - 1], shorter[i + 2 * AHEAD]))
            prefetch(rows, 3 * (slots[_home(slots, shorter[i + AHEAD - 1], shorter[i + AHEAD])] - 1))
        context, suffix = shorter[i - 1], shorter[i]
        if context < 0 or suffix < 0:
            continue
        slot = _home(slots, context, suffix)
        while slots[slot] and (rows[slots[slot] - 1, CONTEXT] != context or rows[slots[slot] - 1, SUFFIX] != suffix):
            slot = slot + 1 & len(slots) - 1
        if not slots[slot]:
            rows[used, CONTEXT], rows[used, SUFFIX] = context, suffix
            slots[slot] = used = used + 1
        longer[i] = slots[slot] - 1
        rows[longer[i], COUNT] += 1
    return used


@kernel
def rehash_kernel(slots: Array, rows: Array) -> None:
    for i in range(len(rows)):
        if i + 2 * AHEAD < len(rows):
            prefetch(slots, _home(slots, rows[i + 2 * AHEAD, CONTEXT], rows[i + 2 * AHEAD, SUFFIX]))
        slot = _home(slots, rows[i, CONTEXT], rows[i, SUFFIX])
        while slots[slot]:
            slot = slot + 1 & len(slots) - 1
        slots[slot] = i + 1


class NgramCounter:
    """The n-grams of one order above 1, numbered as they first come."""

    def __init__(self) -> None:
        self._slots, self._rows, self.used = np.zeros(1, np.int32), np.zeros((0, 3), np.int32), 0

    def add(self, shorter: Array) -> Array:
        """See `count_kernel`."""
        needed = self.used + len(shorter)
        if needed > len(self._rows):
            self._rows.resize((needed * 9 // 8, 3), refcheck=False)  # In place: the system remaps, and copies nothing.
        if needed > 0.6 * len(self._slots):
            del self._slots
            self._slots = np.zeros(1 << int(needed / 0.6).bit_length(), np.int32)
            rehash_kernel(self._slots, self._rows[: self.used])
        longer = np.empty_like(shorter)
        self.used = count_kernel(self._slots, self._rows, self.used, shorter, longer)
        return longer

    def finish(self) -> Array:
        """The rows. Nothing can be added afterwards."""
        del self._slots
        self._rows.resize((self.used, 3), refcheck=False)
        return self._rows
