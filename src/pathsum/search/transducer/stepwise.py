"""The search for any predictor and joiner: a loop on the host, which calls them between the kernels' rounds."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pathsum import kernels
from pathsum._core.dispatch import to_backend
from pathsum.kernels.transducer_search.layout import (
    END,
    FIRST,
    FRAME,
    LABEL,
    PARENT,
    Beams,
    SearchConfig,
    due_rows,
    tables_in,
)
from pathsum.search.transducer.networks import Joiner, Predictor


class StepwiseSearch:
    """It holds each row's predictor output and state. The predictor sees only the rows that have a new label."""

    def __init__(self, predictor: Predictor, joiner: Joiner, config: SearchConfig, device: torch.device) -> None:
        self.predictor, self.joiner, self.config, self.device = predictor, joiner, config, device
        self.rows: list[Tensor] = []
        """The outputs, and then the parts of the states."""
        self.is_bare = False
        """Whether a state is one tensor, outside a tuple."""

    def run(self, beams: Beams, encoder_out: Tensor) -> None:
        backend, size = kernels.load("transducer_search", beams.memory.device), self.config.beam_size
        window = np.arange(backend.window(self.config))
        while True:
            utterances, hypotheses = tables_in(beams.memory.numpy(force=True), beams.batch)
            if not len(due := due_rows(utterances, hypotheses)):
                return
            hypotheses = hypotheses.reshape(beams.batch * size, -1)
            self._predict(hypotheses[:, PARENT], hypotheses[:, LABEL])
            rows = backend.rows_to_join(due, len(hypotheses))
            first, end = utterances[rows // size, FIRST, None], utterances[rows // size, END, None]
            frames = (np.minimum(hypotheses[rows, FRAME, None] + window, end - 1) - first).clip(0).ravel()
            nodes = rows.repeat(len(window))
            utterance_ids, frame_ids, row_ids = self._on_device(np.stack([nodes // size, frames, nodes]))
            logits = self.joiner(encoder_out[utterance_ids, frame_ids], self.rows[0].index_select(0, row_ids))
            if not isinstance(logits, Tensor) or logits.shape != (len(nodes), self.config.columns):
                got = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
                raise ValueError(f"the joiner must return {len(nodes)}×{self.config.columns} logits, not {got}")
            logits = to_backend(logits).float()
            backend.select(beams, logits if logits.stride(1) == 1 else logits.contiguous(), rows, self.config)

    def _on_device(self, indices: NDArray[np.int64]) -> Tensor:
        return torch.from_numpy(indices).to(self.device, copy=True)

    def _predict(self, parents: NDArray[np.int64], labels: NDArray[np.int64]) -> None:
        if not self.rows:
            self.rows = [
                part.repeat_interleave(len(labels), 0) for part in self._call(self._on_device(labels[:1]), None)
            ]
            return
        if (parents != np.arange(len(parents))).any():
            order = self._on_device(parents)
            self.rows = [part.index_select(0, order) for part in self.rows]
        if len(emitted := np.flatnonzero(labels >= 0)):
            rows, tokens = self._on_device(np.stack([emitted, labels[emitted]]))
            state = tuple(part.index_select(0, rows) for part in self.rows[1:])
            parts = self._call(tokens, state[0] if self.is_bare else state)
            if (shapes := [part.shape[1:] for part in parts]) != (before := [part.shape[1:] for part in self.rows]):
                raise ValueError(f"the predictor's output and state must keep the shapes {before}, not {shapes}")
            for old, new in zip(self.rows, parts, strict=True):
                old.index_copy_(0, rows, new.to(old.dtype))

    def _call(self, tokens: Tensor, state: Any) -> list[Tensor]:
        output, state = call_predictor(self.predictor, tokens, state)
        self.is_bare = isinstance(state, Tensor)
        return [output, state] if self.is_bare else [output, *state]


def call_predictor(predictor: Predictor, tokens: Tensor, state: Any) -> tuple[Tensor, Any]:
    """Check that it keeps to the protocol. A state of None counts as an empty one."""
    result: Any = predictor(tokens, state)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"the predictor must return its output and its state, not {type(result).__name__}")
    output, state = result[0], () if result[1] is None else result[1]
    for part in [output, *state] if isinstance(state, tuple | list) else [output, state]:
        if not isinstance(part, Tensor) or part.shape[:1] != tokens.shape:
            got = f"shape {tuple(part.shape)}" if isinstance(part, Tensor) else type(part).__name__
            raise ValueError(
                f"the predictor's output and state must be tensors with a row for each token, here {len(tokens)}, "
                f"but one has {got}"
            )
    return output, state
