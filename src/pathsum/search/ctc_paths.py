"""The tokens of a beam's paths, kept on the host. Paths share what they have in common, and dead ones are freed."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int32]
"""A row for each token: its id, frame, duration, and the bits of its float32 probability."""

DURATION = 2
SHORT = 128
"""A piece of fewer tokens is copied into the next, so that a long stream is not a chain of tiny ones."""


class Path(NamedTuple):
    """A linked list of pieces, which are never changed."""

    earlier: "Path | None"
    piece: Rows
    carried: int
    """Frames to add to the last token's duration."""

    def own_rows(self) -> Rows:
        if not self.carried:
            return self.piece
        rows = self.piece.copy()
        rows[-1, DURATION] += self.carried
        return rows

    def rows(self) -> Rows:
        pieces, path = [self.own_rows()], self.earlier
        while path is not None:
            pieces.append(path.own_rows())
            path = path.earlier
        return np.concatenate(pieces[::-1]) if len(pieces) > 1 else pieces[0]

    def extended(self, carried: int, rows: Rows) -> "Path":
        """Hold the last token for `carried` more frames, and then add a copy of `rows`."""
        held = Path(self.earlier, self.piece, self.carried + carried) if carried else self
        if not len(rows):
            return held
        if self is EMPTY:
            return Path(None, rows.copy(), 0)
        if len(self.piece) < SHORT:
            return Path(self.earlier, np.concatenate([held.own_rows(), rows]), 0)
        return Path(held, rows.copy(), 0)


EMPTY = Path(None, np.zeros((0, 4), np.int32), 0)
