"""The transducers for one utterance, plainly, in float64. Logits are T×(U+1)×columns."""

import numpy as np
import torch


def _log_softmax(logits):
    """A row of −inf stays as it is."""
    return torch.tensor(logits).log_softmax(-1).nan_to_num(-np.inf, None, -np.inf).numpy()


def arcs_of(logits, target, blank, big_blanks=(), durations=(), sigma=0.0, delay_penalty=0.0, softmax=True):
    """Each arc as (source, landing, token, duration column, weight), sources in order."""
    frames, tokens = len(logits), logits.shape[2] - len(durations)
    p = _log_softmax(logits[..., :tokens]) if softmax else logits
    q = _log_softmax(logits[..., tokens:])
    blank %= tokens
    for t, u in np.ndindex(frames, len(target) + 1):
        label = target[u] if u < len(target) else None
        if durations:
            steps = [(d, 0, blank, j) for j, d in enumerate(durations) if d] + [
                (d, 1, label, j) for j, d in enumerate(durations)
            ]
        else:
            steps = [(1, 0, blank, None), (0, 1, label, None)] + [
                (d, 0, blank - 1 - i, None) for i, d in enumerate(big_blanks)
            ]
        for d, e, token, j in steps:
            if token is not None and (t + d < frames or (t + d, u, e) == (frames, len(target), 0)):
                weight = p[t, u, token] + (0 if j is None else q[t, u, j]) - sigma
                yield (t, u), (t + d, u + e), token, j, weight + e * delay_penalty * ((frames - 1) / 2 - t)


def loss_and_gradient(logits, target, blank, fastemit_lambda=0.0, clamp=-1, **model):
    arcs, end = list(arcs_of(logits, target, blank, **model)), (len(logits), len(target))
    alpha, beta = np.full((2, end[0] + 1, end[1] + 1), -np.inf)
    alpha[0, 0] = beta[end] = 0
    for source, landing, *_, weight in arcs:
        alpha[landing] = np.logaddexp(alpha[landing], alpha[source] + weight)
    for source, landing, *_, weight in reversed(arcs):
        beta[source] = np.logaddexp(beta[source], weight + beta[landing])
    gradient, tokens = np.zeros(logits.shape), logits.shape[2] - len(model.get("durations", ()))
    if alpha[end] == -np.inf:
        return np.inf, gradient
    for source, landing, token, j, weight in arcs:
        occupancy = np.exp(alpha[source] + weight + beta[landing] - alpha[end])
        gradient[source][token] -= occupancy * (1 + fastemit_lambda * (landing[1] - source[1]))
        if j is not None:
            gradient[source][tokens + j] -= occupancy
    for group in [np.s_[..., :tokens], np.s_[..., tokens:]] if model.get("softmax", True) else []:
        gradient[group] -= np.exp(_log_softmax(logits[group])) * gradient[group].sum(-1, keepdims=True)
    if clamp > 0:
        gradient[..., :tokens] = gradient[..., :tokens].clip(-clamp, clamp)
    return -(1 + fastemit_lambda) * alpha[end], gradient


def every_path(logits, target, blank, **model):
    """Each path's score, and the frames at which it emits its labels."""
    arcs, end = list(arcs_of(logits, target, blank, **model)), (len(logits), len(target))

    def onward(node):
        if node == end:
            yield 0.0, ()
        for source, landing, *_, weight in arcs:
            if source == node:
                yield from (
                    (weight + score, node[:1] * (landing[1] - node[1]) + rest) for score, rest in onward(landing)
                )

    return list(onward((0, 0)))


def best_frames(logits, target, blank):
    """RNN-T's best path, as the frames of its labels; None if there is no path."""
    best = {(0, 0): (0.0, ())}
    for source, landing, *_, weight in arcs_of(logits, target, blank):
        score, frames = best[source]
        if landing not in best or score + weight > best[landing][0]:
            best[landing] = score + weight, frames + source[:1] * (landing[1] - source[1])
    score, frames = best.get((len(logits), len(target)), (-np.inf, None))
    return list(frames) if score > -np.inf else None


def range_starts(occupancy, width):
    """For T×(U+1)×2 occupancies: where each frame's range of positions starts in the pruned recipe."""
    frames, last = len(occupancy), max(occupancy.shape[1] - width, 0)
    starts = [last] * frames
    for t in reversed(range(frames - 1)):
        held = [occupancy[t, s : s + width, 0].sum() - (occupancy[t, s - 1, 1] if s else 0) for s in range(last + 1)]
        starts[t] = min(int(np.argmax(held)), starts[t + 1])
    for t in reversed(range(frames - 1)):
        starts[t] = max(starts[t], starts[t + 1] - (width - 1))
    return [min(start, (width - 1) * t) for t, start in enumerate(starts)]
