"""From hypotheses to results, which is done on the host whatever the device."""

import numpy as np

from pathsum.kernels.common.cpu.launch import Array, kernel
from pathsum.kernels.fusion import cpu as fusion
from pathsum.kernels.fusion.layout import FusionTables
from pathsum.kernels.transducer_search.layout import ENTRY_FIELDS, FUSION_STATE, PREVIOUS, TOKEN


@kernel
def trace(history: Array, utterances: Array, last_entries: Array, blank: int, blanks: int) -> tuple[Array, Array]:
    """The entries of all the paths, without their links, and where each path begins. So many blanks are left out."""
    offsets = np.zeros(len(utterances) + 1, np.int64)
    for i in range(len(utterances)):
        entries, entry, offsets[i + 1] = history[utterances[i]], last_entries[i], offsets[i]
        while entry >= 0:
            offsets[i + 1] += not blank - blanks < entries[entry, TOKEN] <= blank
            entry = entries[entry, PREVIOUS]
    paths = np.empty((offsets[-1], ENTRY_FIELDS - TOKEN), np.int32)
    for i in range(len(utterances)):
        entries, entry, place = history[utterances[i]], last_entries[i], offsets[i + 1]
        while entry >= 0:
            if not blank - blanks < entries[entry, TOKEN] <= blank:
                place -= 1
                for field in range(TOKEN, ENTRY_FIELDS):
                    paths[place, field - TOKEN] = entries[entry, field]
            entry = entries[entry, PREVIOUS]
    return paths, offsets


@kernel
def _ends_kernel(hypotheses: Array, tables: fusion.Tables, scores: Array) -> None:
    for b in range(len(scores)):
        for k in range(scores.shape[1]):
            state = hypotheses[b, k, FUSION_STATE:]
            scores[b, k] = fusion.finish(tables, state[0], state[1], state[2])


def end_scores(hypotheses: Array, tables: FusionTables) -> Array:
    """What shallow fusion adds to each where its utterance ends."""
    _ends_kernel(hypotheses, fusion.open_tables(tables), scores := np.empty(hypotheses.shape[:2]))
    return scores
