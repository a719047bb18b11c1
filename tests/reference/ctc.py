"""CTC for one utterance, plainly, in float64. Scores are T×V."""

import itertools

import numpy as np


def _states(target, blank):
    tokens = np.full(2 * len(target) + 1, blank)
    tokens[1::2] = target
    may_skip = np.zeros(len(tokens), bool)
    may_skip[2:] = tokens[2:] != tokens[:-2]
    return tokens, may_skip


def _arrivals(row, may_skip):
    """What each state gets from two states back, from one state back, and from itself."""
    padded = np.concatenate([[-np.inf, -np.inf], row])
    return np.stack([np.where(may_skip, padded[:-2], -np.inf), padded[1:-1], row])


def _start(count):
    return np.where(np.arange(count) == 0, 0.0, -np.inf)


def arrived(scores, target, blank):
    """T×(2U+1): the log-sum of the paths that reach each state, before that frame's score."""
    tokens, may_skip = _states(target, blank)
    result, row = np.empty((len(scores), len(tokens))), _start(len(tokens))
    for t, frame in enumerate(scores):
        result[t] = np.logaddexp.reduce(_arrivals(row, may_skip))
        row = result[t] + frame[tokens]
    return result


def loss_and_occupancy(scores, target, blank):
    occupancy = np.zeros(scores.shape)
    if len(scores) == 0:
        return (np.inf if len(target) else 0.0), occupancy
    tokens, _ = _states(target, blank)
    alpha = arrived(scores, target, blank) + scores[:, tokens]
    beta = arrived(scores[::-1], target[::-1], blank)[::-1, ::-1]
    total = np.logaddexp.reduce(alpha[-1, -2:])
    if total > -np.inf:
        np.add.at(occupancy.T, tokens, np.exp(alpha + beta - total).T)
    return -total, occupancy


def best_path(scores, target, blank):
    """The best path's score and tokens. A tie goes to the earlier state, from the last frame back."""
    tokens, may_skip = _states(target, blank)
    row, moves = _start(len(tokens)), np.empty((len(scores), len(tokens)), np.int8)
    farthest = np.where(may_skip, 2, np.minimum(np.arange(len(tokens)), 1))
    for t, frame in enumerate(scores):
        options = _arrivals(row, may_skip)
        moves[t] = np.minimum(2 - options.argmax(0), farthest)
        row = options.max(0) + frame[tokens]
    state = max(len(tokens) - 2, 0) + int(row[-2:].argmax())
    score, path = row[state], []
    for t in reversed(range(len(scores))):
        path.append(int(tokens[state]))
        state -= int(moves[t, state])
    return score, path[::-1]


def collapse(path, blank):
    return [token for token, _ in itertools.groupby(path) if token != blank]


def every_path(scores, target, blank):
    """The score of each sequence of tokens that spells the target."""
    frames, vocabulary = scores.shape
    paths = itertools.product(range(vocabulary), repeat=frames)
    return [scores[range(frames), path].sum() for path in paths if collapse(path, blank) == list(target)]
