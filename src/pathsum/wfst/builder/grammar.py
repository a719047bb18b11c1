"""G: an n-gram language model as a transducer."""

import numpy as np
import torch

from pathsum.text.ngram import NgramLM
from pathsum.wfst.fst import Fst, pack_arcs

MAX_NGRAMS = 200_000_000


def to_fst(lm: NgramLM, kept: list[str], extra_costs: list[float]) -> Fst:
    """Labels count the kept words from 1, then the extra words, which have only a unigram each. The input label after
    those is on the back-off arcs. Every state is final, so that a sentence's end needs no arc.
    """
    label_of = np.zeros(lm.num_words, np.int64)
    label_of[lm.word_ids(kept)] = 1 + np.arange(len(kept))
    sources, words, log_probs, destinations = (part.numpy() for part in lm.arcs())
    used = np.flatnonzero(label_of[words])
    labels, extras = label_of[words[used]], 1 + len(kept) + np.arange(len(extra_costs))
    weights, shorter = (part.numpy()[1:] for part in lm.backoffs())
    arcs = [
        pack_arcs(labels, labels, -log_probs[used], destinations[used]),
        pack_arcs(extras, extras, np.array(extra_costs), 0 * extras),
        pack_arcs(np.full_like(shorter, 1 + len(kept) + len(extras)), 0 * shorter, -weights, shorter),
    ]
    return Fst(
        np.concatenate([sources[used], 0 * extras, np.arange(1, lm.num_states)]),
        np.concatenate(arcs),
        -lm.final_log_probs(torch.arange(lm.num_states)).numpy(),
        lm.start_state,
    )
