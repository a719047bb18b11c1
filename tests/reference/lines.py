"""Alignment with gaps and skipped lines, plainly, in float64: a graph with one arc for every move. Scores are T×V."""

import numpy as np


class Lines:
    def __init__(self, scores, lines, blank, separator, word_starts, gap_penalty, word_gap_penalty, skip_lines):
        pause = scores[:, [blank] if separator is None else [blank, separator]].max(1)
        speech = np.delete(scores, blank, 1).max(1)
        line_gap, word_gap = (np.maximum(pause, speech - penalty) for penalty in (gap_penalty, word_gap_penalty))
        columns, self.gaps = [line_gap], [0]
        for line in lines:
            for token, following in zip(line, [*line[1:], None], strict=False):
                inner = word_gap if token == separator or following in word_starts else scores[:, blank]
                columns += [scores[:, token], line_gap if following is None else inner]
            self.gaps.append(len(columns) - 1)
        self.scores, tokens = np.stack(columns, 1), [token for line in lines for token in line]
        self.allowed = np.eye(len(columns), dtype=bool) | np.eye(len(columns), k=1, dtype=bool)
        for u in range(1, len(tokens)):
            self.allowed[2 * u - 1, 2 * u + 1] = tokens[u - 1] != tokens[u]
        for gap in self.gaps * skip_lines:
            self.allowed[max(gap - 1, 0) : gap + 1, [later for later in self.gaps if later >= gap]] = True
        self.starts = self.gaps if skip_lines else [0]

    def best_score(self, spans=None):
        """Of any path, or of those whose labels have just these (start, end) frames, given for each line."""
        scores = self.scores.copy()
        if spans is not None:
            fixed = np.zeros(scores.shape, bool)
            for gap, line in zip(self.gaps, spans, strict=False):
                for u, (start, end) in enumerate(line):
                    fixed[start:end, gap + 2 * u + 1] = True
            fixed[~fixed.any(1), ::2] = True
            scores[~fixed] = -np.inf
        row = np.full(scores.shape[1], -np.inf)
        row[self.starts] = 0
        for frame in [*scores, 0]:
            row = np.where(self.allowed, row[:, None], -np.inf).max(0) + frame
        return row[-1]
