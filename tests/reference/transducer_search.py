"""Searches of one utterance, plainly, in float64. `logits_of(tokens, frame)` gives a node's logits."""

import math
from collections import namedtuple

import numpy as np

Model = namedtuple("Model", "logits_of frames blank big_blanks durations max_symbols")
Path = namedtuple("Path", "score frame tokens frames durations confidences", defaults=[0.0, 0, (), (), (), ()])


def _log_softmax(logits):
    return logits - np.logaddexp.reduce(logits)


def _node(model, path):
    logits = np.asarray(model.logits_of(path.tokens, path.frame), np.float64)
    tokens = len(logits) - len(model.durations)
    return _log_softmax(logits[:tokens]), _log_softmax(logits[tokens:]) if model.durations else np.zeros(1)


def _is_label(model, token):
    return not 0 <= model.blank - token <= len(model.big_blanks)


def _frames_of(model, token, column):
    if model.durations:
        return model.durations[column]
    return 0 if _is_label(model, token) else (1, *model.big_blanks)[model.blank - token]


def _extended(model, path, token, frames, log_prob, weight, rounds):
    frames = max(frames, rounds + 1 >= model.max_symbols)
    after = path._replace(score=path.score + weight, frame=path.frame + frames)
    if not _is_label(model, token):
        return after
    news = token, path.frame, frames, math.exp(log_prob)
    return Path(*after[:2], *[(*old, new) for old, new in zip(after[2:], news, strict=True)])


def _successors(model, path, rounds, labels):
    tokens, durations = _node(model, path)
    likeliest = [int(token) for token in np.argsort(-tokens, kind="stable") if _is_label(model, token)][:labels]
    for token in [*range(model.blank, model.blank - len(model.big_blanks) - 1, -1), *likeliest]:
        for column, log_prob in enumerate(durations):
            if (frames := _frames_of(model, token, column)) or _is_label(model, token):
                yield _extended(model, path, token, frames, tokens[token], tokens[token] + log_prob, rounds)


def _merged(paths, key):
    """In the order of each group's best path, which also gives the group its frames."""
    groups = {}
    for path in sorted(paths, key=lambda path: -path.score):
        first = groups.get(key(path))
        groups[key(path)] = path if first is None else first._replace(score=np.logaddexp(first.score, path.score))
    return list(groups.values())


def _ranked(paths):
    return sorted(_merged(paths, lambda path: path.tokens), key=lambda path: -path.score)


def greedy(model):
    path, rounds = Path(), 0
    while path.frame < model.frames:
        tokens, durations = _node(model, path)
        token, column = int(tokens.argmax()), int(durations.argmax())
        frames = max(_frames_of(model, token, column), not _is_label(model, token))
        after = _extended(model, path, token, frames, tokens[token], tokens[token] + durations[column], rounds)
        path, rounds = after, (rounds + 1) * (after.frame == path.frame)
    return [path]


def beam(model, size, labels=8):
    paths, now, rounds = [Path()], 0, 0
    while now < model.frames:
        found = [
            new for path in paths for new in ([path] if path.frame > now else _successors(model, path, rounds, labels))
        ]
        paths = _merged(found, lambda path: (path.tokens, path.frame))[:size]
        before, now = now, min(path.frame for path in paths)
        rounds = (rounds + 1) * (now == before)
    return _ranked(paths)


def exhaustive(model):
    """Every path, one at a time."""

    def onward(path, rounds):
        if path.frame >= model.frames:
            yield path
            return
        for after in _successors(model, path, rounds, None):
            yield from onward(after, (rounds + 1) * (after.frame == path.frame))

    return _ranked(onward(Path(), 0))
