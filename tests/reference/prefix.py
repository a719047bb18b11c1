"""CTC prefix beam search for one utterance, plainly, in float64. Scores are T×V."""

import numpy as np


def prefix_search(scores, blank, beam_size):
    """Prefixes and their scores, best first. Candidates are listed in the order that settles ties."""
    beam = {(): (0.0, -np.inf)}
    for frame in np.asarray(scores, np.float64):
        found = {
            prefix: (np.logaddexp(*ends) + frame[blank], ends[1] + frame[prefix[-1]] if prefix else -np.inf)
            for prefix, ends in beam.items()
        }
        for token in np.argsort(-frame, kind="stable").tolist():
            for prefix, ends in beam.items() if token != blank else ():
                source = ends[0] if prefix[-1:] == (token,) else np.logaddexp(*ends)
                in_blank, in_token = found.get(longer := (*prefix, token), (-np.inf, -np.inf))
                found[longer] = in_blank, np.logaddexp(in_token, source + frame[token])
        best = sorted(found, key=lambda prefix: -np.float32(np.logaddexp(*found[prefix])))[:beam_size]
        beam = {prefix: found[prefix] for prefix in best if max(found[prefix]) > -np.inf}
    return [(list(prefix), np.logaddexp(*ends)) for prefix, ends in beam.items()]
