"""The edit distance between a reference and the nearest path of a lattice."""

import itertools
from typing import NamedTuple

import numpy as np

from pathsum.wfst.fst import Array
from pathsum.wfst.labels import WordTable
from pathsum.wfst.lattice.raw import RawLattice


class _Errors(NamedTuple):
    """The fewest errors of the paths to a node. Nodes share these until one changes."""

    after: Array
    """Against the reference's first j words, for each j. An unknown word that is being spelled counts as wrong."""
    spelling: dict[tuple[int, str], int]
    """Before such a word, for each word j of the reference that it begins, and its text so far."""

    def ended(self, reference: list[str]) -> Array:
        """As `after`, once the unknown word is known to be over."""
        after = self.after.copy()
        for (j, text), errors in self.spelling.items():
            if text == reference[j]:
                after[j + 1 :] = np.minimum(after[j + 1 :], errors + np.arange(len(reference) - j))
        return after

    def lowered_by(self, other: "_Errors") -> "_Errors":
        better = {key: errors for key, errors in other.spelling.items() if errors < self.spelling.get(key, errors + 1)}
        if not better and (other.after is self.after or (self.after <= other.after).all()):
            return self
        return _Errors(np.minimum(self.after, other.after), self.spelling | better)


def fewest_errors(raw: RawLattice, word_table: WordTable, reference: list[str]) -> int:
    if not raw.nodes:
        return len(reference)
    places, said = np.arange(len(reference) + 1), np.array(reference, object)
    pairs, pair_of = raw.pieces(word_table)

    def through(errors: _Errors, word: int, piece: str | None) -> _Errors:
        if word == 0 and piece is None:
            return errors
        spelling, after = errors.spelling, errors.after
        if word:
            before = errors.ended(reference)
            after = before + 1
            after[1:] = np.minimum(
                after[1:], before[:-1] + (said != (word_table.name(word) if piece is None else None))
            )
            after = np.minimum.accumulate(after - places) + places
            spelling = {} if piece is None else {(j, ""): count for j, count in enumerate(before[:-1].tolist())}
        longer = (((j, text + (piece or "")), count) for (j, text), count in spelling.items())
        return _Errors(after, {(j, text): count for (j, text), count in longer if reference[j].startswith(text)})

    reached = {0: _Errors(places, {})}
    links = zip(raw.groups.tolist(), raw.sources.tolist(), raw.targets.tolist(), pair_of.tolist(), strict=True)
    for group, members in itertools.groupby(links, lambda link: link[0]):
        own, has_changed, earlier = list(members), True, reached
        reached = earlier if group & 1 else {}
        while has_changed:
            has_changed = False
            for _, source, target, pair in own:
                if source in earlier:
                    old, new = reached.get(target), through(earlier[source], *pairs[pair])
                    reached[target] = new if old is None else old.lowered_by(new)
                    has_changed |= group & 1 and reached[target] is not old
    return int(reached[raw.nodes - 1].ended(reference)[-1])
