"""Seeded damage to bytes and to JSON."""

import copy
import struct

_NUMBERS = [0, 1, 2, 3, -1, 64, 2**24, 2**31 - 1, -(2**31)]
_BINARY = [
    *(struct.pack(kind, number) for kind in ("<i", "<q") for number in _NUMBERS),
    *(struct.pack("<q", number) for number in (2**32, 2**63 - 1, -(2**63))),
    *(struct.pack("<f", number) for number in (float("nan"), float("inf"), -float("inf"), -3e38)),
]
_TEXT = [
    *b"nan -inf 1e999 -1e38 99999999999999999999 4294967297 \\ - . e \xff \xc3\xa9".split(),
    b"\n",
    b" ",
    b"\r",
    b"\0",
]
VALUES = [None, True, 0, -1, 3, 0.5, -1e300, 1e300, 10**30, 10**400, "", "\0\n", "\ud800", [], [0], [[]], [1, 0], {}]


def mangled(data, chance, is_text):
    """With one to three changes: a byte, a telling number, a piece repeated or dropped, or an early end."""
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 3])):
        at, other, kind = chance.randint(0, len(data)), chance.randint(0, len(data)), chance.random()
        if kind < 0.3:
            data[at : at + 1] = [chance.choice(b"0123456789") if is_text else chance.randrange(256)]
        elif kind < 0.8:
            piece = chance.choice(_TEXT if is_text else _BINARY)
            at -= 0 if is_text or chance.random() < 0.5 else at % 4
            data[at : at + (chance.randrange(4) if is_text else len(piece))] = piece
        elif kind < 0.97:
            data[at : at + chance.randrange(20)] = data[other : other + chance.randrange(20)]
        else:
            del data[at:]
    return bytes(data)


def _places(content, path=()):
    if isinstance(content, dict | list):
        for key in content if isinstance(content, dict) else range(len(content)):
            yield (*path, key)
            yield from _places(content[key], (*path, key))


def altered(content, chance, count):
    """Up to so many copies of JSON content, each with one value replaced or dropped, and that change."""
    changes = [(path, value) for path in _places(content) for value in [*VALUES, ...]]
    for path, value in chance.sample(changes, min(count, len(changes))):
        holder = changed = copy.deepcopy(content)
        for key in path[:-1]:
            holder = holder[key]
        if value is ...:
            del holder[path[-1]]
        else:
            holder[path[-1]] = value
        yield changed, (path, value)
