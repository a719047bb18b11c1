"""Numbering the words of UTF-8 text without making a Python object for each.

The index is a hash table of rows (key, spelling's offset << 32 | id), with linear probing. A word of up to 7 bytes is
its own key. A longer one's key is a negative hash, and its spelling is compared too.
"""

import numpy as np

from pathsum.kernels.common.cpu.launch import Array, kernel, step
from pathsum.kernels.ngram.cpu import mix
from pathsum.kernels.ngram.layout import MIX_2

TAB, NEWLINE, SPACE = b"\t\n "
COUNT, USED = range(2)
Index = tuple[Array, Array, Array]
"""The rows; the spellings, each ended by a newline; and the COUNT of words and the bytes USED."""


@step
def skip_blanks(text: Array, at: int) -> int:
    while text[np.uint64(at)] == SPACE or text[np.uint64(at)] == TAB:
        at += 1
    return at


@step
def ends_field(byte: int) -> bool:
    return byte <= SPACE and (byte == SPACE or byte == TAB or byte == NEWLINE)  # noqa: SIM109


@step
def _home(rows: Array, key: int) -> int:
    return int(np.int64(mix(key) >> np.uint64(32))) & len(rows) - 1


@step
def _is_spelled(spellings: Array, offset: int, text: Array, begin: int, end: int) -> bool:
    for i in range(end - begin):
        if spellings[np.uint64(offset + i)] != text[np.uint64(begin + i)]:
            return False
    return spellings[offset + end - begin] == NEWLINE


@step
def read_word(index: Index, text: Array, begin: int, may_add: bool) -> tuple[int, int]:
    """The id of the word that begins here, or −1, and where it ends. The text ends with a newline, and has no NUL."""
    rows, spellings, sizes = index
    end, packed, mixed = begin, np.uint64(0), np.uint64(0)
    while not ends_field(text[np.uint64(end)]):
        packed = packed << np.uint64(8) | np.uint64(text[np.uint64(end)])
        mixed = (mixed ^ packed) * np.uint64(MIX_2)
        end += 1
    key = int(np.int64(packed if end - begin < 8 else mixed | np.uint64(1 << 63)))
    row = _home(rows, key)
    while rows[row, 0]:
        if rows[row, 0] == key and (key > 0 or _is_spelled(spellings, rows[row, 1] >> 32, text, begin, end)):
            return rows[row, 1] & 0xFFFFFFFF, end
        row = row + 1 & len(rows) - 1
    if not may_add:
        return -1, end
    word, offset = sizes[COUNT], sizes[USED]
    rows[row, 0], rows[row, 1] = key, offset << 32 | word
    for i in range(end - begin):
        spellings[offset + i] = text[begin + i]
    spellings[offset + end - begin] = NEWLINE
    sizes[COUNT], sizes[USED] = word + 1, offset + end - begin + 1
    return word, end


@kernel
def rehash_kernel(old: Array, rows: Array) -> None:
    for i in range(len(old)):
        if old[i, 0]:
            row = _home(rows, old[i, 0])
            while rows[row, 0]:
                row = row + 1 & len(rows) - 1
            rows[row, 0], rows[row, 1] = old[i, 0], old[i, 1]


@kernel
def number_kernel(index: Index, text: Array, may_add: bool, ids: Array) -> int:
    at = count = 0
    while at < len(text):
        at = skip_blanks(text, at)
        if text[at] == NEWLINE:
            ids[count], at = -1, at + 1
        else:
            ids[count], at = read_word(index, text, at, may_add)
        count += 1
    return count


class WordIndex:
    """Words, numbered as they first come."""

    def __init__(self) -> None:
        self.arrays: Index = np.zeros((2, 2), np.int64), np.empty(0, np.uint8), np.zeros(2, np.int64)

    def __len__(self) -> int:
        return int(self.arrays[2][COUNT])

    def spellings(self) -> bytes:
        """All the words, each ended by a newline."""
        return self.arrays[1][: self.arrays[2][USED]].tobytes()

    def reserve(self, words: int, size: int) -> None:
        """Make room for so many more words, of `size` bytes with their newlines."""
        rows, spellings, sizes = self.arrays
        if (needed := int(sizes[USED]) + size) >= 2**31:
            raise ValueError("has over 2 GB of different words")
        if needed > len(spellings):
            spellings = np.concatenate([spellings[: sizes[USED]], np.empty(needed, np.uint8)])
        if 2 * (len(self) + words) >= len(rows):
            old, rows = rows, np.zeros((2 << (len(self) + words).bit_length(), 2), np.int64)
            if len(self):
                rehash_kernel(old, rows)
        self.arrays = rows, spellings, sizes

    def add_listed(self, spellings: bytes) -> None:
        """Add words that are each ended by a newline."""
        self.reserve(sum(map(spellings.count, b"\t\n ")), len(spellings))
        number_kernel(self.arrays, np.frombuffer(spellings, np.uint8), True, np.empty(len(spellings), np.int32))

    def number(self, lines: bytes, *, add: bool) -> Array:
        """The int32 ids of whole lines' words, with −1 for each line's end, and for an unknown word."""
        if add:
            self.reserve(len(lines) // 2, len(lines))
        ids = np.empty(len(lines), np.int32)
        return ids[: number_kernel(self.arrays, np.frombuffer(lines, np.uint8), add, ids)]
