"""L: the words' spellings, and the transducer from tokens to words.

A token's label is 1 + its column + a multiple of the vocabulary's size that tells its role.
"""

import collections
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from pathsum._core import errors, reading
from pathsum.kernels.wfst.layout import BEGINS_WORD, ENDS_WORD, SILENT, SPELLS
from pathsum.text.vocabulary import Vocabulary, folded, is_marker
from pathsum.wfst.fst import Fst, pack_arcs
from pathsum.wfst.labels import Alphabet

Spelling = tuple[int, ...]
Spell = Callable[[str], list[Spelling]]
"""A word's spellings as columns: none, if it cannot be spelled."""

PLAIN, FIRST, UNKNOWN, FIRST_OF_UNKNOWN = range(4)
_ROLES = (0, BEGINS_WORD, SPELLS, BEGINS_WORD | SPELLS)


def label_of(vocabulary: Vocabulary, column: int, role: int) -> int:
    return 1 + column + role * len(vocabulary.names)


def unknown_label(vocabulary: Vocabulary) -> int:
    """It stands for a whole unknown word until the graph is determinised. Labels above it become epsilons then."""
    return label_of(vocabulary, 0, len(_ROLES))


def alphabet(vocabulary: Vocabulary, pieces: tuple[str, ...]) -> Alphabet:
    size = len(vocabulary.names)
    columns, roles = np.append(-1, np.tile(np.arange(size), len(_ROLES))), np.append(SILENT, np.repeat(_ROLES, size))
    roles[(columns == vocabulary.blank) | (columns == vocabulary.separator)] = SILENT
    if vocabulary.separator is not None:
        roles[label_of(vocabulary, vocabulary.separator, FIRST)] |= ENDS_WORD
    tables = (table.astype(np.int32) for table in (columns, roles, columns + 1))
    return Alphabet._make((*tables, vocabulary.blank, vocabulary.names, pieces))


def read(path: Path, vocabulary: Vocabulary, encoding: str | None = None) -> Spell:
    """Lines of a word and its tokens. A word is looked for as written, and then in any letter case."""
    known = {name.encode(): column for column, name in enumerate(vocabulary.names) if column != vocabulary.blank}
    exact: dict[str, list[Spelling]] = collections.defaultdict(list)
    alike: dict[str, list[Spelling]] = collections.defaultdict(list)
    with reading.open_compressed(path) as file:
        fault = "is empty"
        for number, (word, *names) in reading.fields_by_line(file, encoding):
            if not names:
                raise ValueError(f"line {number}: {errors.quote(word)} has no tokens after it")
            if all(name in known for name in names):
                exact[word.decode()].append(spelling := tuple(known[name] for name in names))
                alike[folded(word.decode())].append(spelling)
            elif fault == "is empty":
                lacking = next(name for name in names if name not in known)
                fault = f"line {number}: {errors.quote(lacking)} is not a token, and no other line is usable either"
        if not exact:
            raise ValueError(fault)
    return lambda word: exact.get(word) or alike.get(folded(word), [])


def speller(
    vocabulary: Vocabulary,
    by_tokenizer: Callable[[str], list[int] | None] | None,
    path: Path | None,
    *,
    added: Sequence[str],
    encoding: str | None,
) -> Spell:
    """By the lexicon at `path`. Without one, or for an added word that it lacks: by characters, or the tokenizer."""

    def spell(word: str) -> list[Spelling]:
        found = vocabulary.by_character(word) if vocabulary.are_characters else None
        found = found or (by_tokenizer(word) if by_tokenizer else None)
        return [tuple(found)] if found and not is_marker(word) else []

    if path is None:
        return spell
    listed = read(path, vocabulary, encoding)
    return lambda word: listed(word) or (spell(word) if word in added else [])


def trimmed(spellings: list[Spelling], separator: int | None) -> list[Spelling]:
    """The distinct spellings, without separators at their ends: the transducer has its own."""
    inner = ([i for i, column in enumerate(spelling) if column != separator] for spelling in spellings)
    return list(dict.fromkeys(s[at[0] : at[-1] + 1] for s, at in zip(spellings, inner, strict=True) if at))


def to_fst(entries: list[tuple[int, Spelling]], vocabulary: Vocabulary, unknown: int | None, backoff: int) -> Fst:
    """From pairs of a word and a spelling. Separators are due between words, and allowed around them."""
    mark, between = unknown_label(vocabulary) + 1, 0 if vocabulary.separator is None else 1
    arcs, states = [(0, 0, mark, backoff)], between + 1
    if vocabulary.separator is not None:
        arcs += [(source, 0, label_of(vocabulary, vocabulary.separator, FIRST), 0) for source in (0, 1)]
    if unknown is not None:
        arcs.append((0, between, unknown_label(vocabulary), unknown))
    # Determinising needs a mark after a spelling that several words have, or that may go on into a longer one.
    sharing, marked = collections.Counter(spelling for _, spelling in entries), collections.Counter[Spelling]()
    prefixes = set() if between else {spelling[:n] for spelling in sharing for n in range(1, len(spelling))}
    for word, spelling in entries:
        labels = [label_of(vocabulary, column, PLAIN if i else FIRST) for i, column in enumerate(spelling)]
        if sharing[spelling] > 1 or spelling in prefixes:
            marked[spelling] += 1
            labels.append(mark + marked[spelling])
        path = [0, *range(states, states + len(labels) - 1), between]
        arcs += [(path[i], path[i + 1], label, 0 if i else word) for i, label in enumerate(labels)]
        states += len(labels) - 1
    sources, destinations, inputs, outputs = np.array(arcs).T
    finals = np.where(np.arange(states) <= between, 0, np.inf)
    return Fst(sources, pack_arcs(inputs, outputs, np.zeros(len(arcs)), destinations), finals, 0)
