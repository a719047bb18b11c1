"""The usual predictors and joiner, for the few rows of a search's step.

torch's products would repack the weights at each call, and their last digits depend on the number of rows. Here the
weights are packed once, and each output is one chain of multiply-adds, whatever the other rows are.
"""

import numpy as np
import torch
from torch import Tensor

from pathsum.kernels.common.cpu.launch import Array, array, kernel, parallel_for, step, use_huge_pages
from pathsum.kernels.common.cpu.memory import load, load_masked, prefetch, store, store_masked
from pathsum.kernels.common.cpu.simd import WIDTH, fma, splat
from pathsum.kernels.joiner.cpu import activate
from pathsum.kernels.joiner.layout import SIGMOID, TANH
from pathsum.kernels.transducer_search.cpu import select
from pathsum.kernels.transducer_search.layout import (
    FIRST,
    FRAME,
    HYPOTHESIS_FIELDS,
    LABEL,
    PARENT,
    Beams,
    Linear,
    Network,
    SearchConfig,
    due_rows,
    tables_in,
)

ROWS, FEW_ROWS = 6, 4
"""Six rows of sums fill AVX2's registers. Four take no longer than one, whose chain is bound by latency."""


@step
def _multiply(x: Array, first: int, panels: Array, bias: Array, panel: int, out: Array, is_full: bool) -> None:
    """One panel for ROWS or FEW_ROWS rows. Those past the end repeat the last."""
    last, depth, width, column = len(x) - 1, np.uint64(x.shape[1]), out.shape[1], panel * WIDTH
    r1, r2, r3 = min(first + 1, last), min(first + 2, last), min(first + 3, last)
    r4, r5 = min(first + 4, last), min(first + 5, last)
    x0, x1, x2, x3, x4, x5 = x[first], x[r1], x[r2], x[r3], x[r4], x[r5]
    s0 = s1 = s2 = s3 = s4 = s5 = load(bias, column)
    at, size = column * x.shape[1], WIDTH * x.shape[1]
    for k in range(depth):
        prefetch(panels, at + size)
        weights, at = load(panels, at), at + WIDTH
        s0, s1, s2, s3 = (
            fma(weights, x0[k], s0),
            fma(weights, x1[k], s1),
            fma(weights, x2[k], s2),
            fma(weights, x3[k], s3),
        )
        if is_full:
            s4, s5 = fma(weights, x4[k], s4), fma(weights, x5[k], s5)
    if is_full:
        store(out, r5 * width + column, s5)
        store(out, r4 * width + column, s4)
    store(out, r3 * width + column, s3)
    store(out, r2 * width + column, s2)
    store(out, r1 * width + column, s1)
    store(out, first * width + column, s0)


@kernel
def _product_kernel(begin: int, end: int, x: Array, panels: Array, bias: Array, out: Array) -> None:
    """A panel is WIDTH columns, which stay in the cache while all the rows pass."""
    for panel in range(begin, end):
        first = 0
        while first < len(x):
            if len(x) - first > FEW_ROWS and not ROWS < len(x) - first <= 2 * FEW_ROWS:
                _multiply(x, first, panels, bias, panel, out, True)
                first += ROWS
            else:
                _multiply(x, first, panels, bias, panel, out, False)
                first += FEW_ROWS


@kernel
def _activation_kernel(values: Array, activation: int) -> None:
    for at in range(0, values.size, WIDTH):
        count = min(values.size - at, WIDTH)
        store_masked(
            values, at, count, activate(load_masked(values, at, count, 0.0), activation, splat(1.0, values))[0]
        )


@kernel
def _cell_kernel(gates: Array, hidden: Array, cell: Array, layer: int) -> None:
    """The gates are in torch's order. The states are N×layers×H."""
    size, ones = cell.shape[2], splat(1.0, gates)
    for row in range(len(gates)):
        for unit in range(0, size, WIDTH):
            at, place, count = (
                row * gates.shape[1] + unit,
                (row * cell.shape[1] + layer) * size + unit,
                min(size - unit, WIDTH),
            )
            admit = activate(load_masked(gates, at, count, 0.0), SIGMOID, ones)[0]
            keep = activate(load_masked(gates, at + size, count, 0.0), SIGMOID, ones)[0]
            update = activate(load_masked(gates, at + 2 * size, count, 0.0), TANH, ones)[0]
            show = activate(load_masked(gates, at + 3 * size, count, 0.0), SIGMOID, ones)[0]
            memory = keep * load_masked(cell, place, count, 0.0) + admit * update
            store_masked(cell, place, count, memory)
            store_masked(hidden, place, count, show * activate(memory, TANH, ones)[0])


@kernel
def _checksum_kernel(words: Array) -> int:
    total = np.uint64(0)
    for i in range(len(words)):
        total += np.uint64(words[i]) * np.uint64(np.uint32(i * 0x9E3779B2 + 1))
    return total  # type: ignore[return-value]


def fingerprint(network: Network) -> list[object]:
    """It tells whether packed weights are stale. A tensor's version would miss a change through `data`."""
    fields: list[object] = [network.context, network.rectifies, network.activation]
    for tensor in network.tensors:
        values = array(tensor.contiguous()).ravel()
        values = values if values.nbytes % 4 == 0 else np.append(values, values[:1])
        fields.append((tensor.dtype, tensor.shape, _checksum_kernel(values.view(np.uint32))))
    return fields


class _PackedLinear:
    """The sum of some layers, on their inputs side by side."""

    def __init__(self, *layers: Linear) -> None:
        weight = torch.cat([layer.weight for layer in layers], 1)
        self.columns, padding = len(weight), -len(weight) % WIDTH
        panels = torch.nn.functional.pad(weight, (0, 0, 0, padding)).unflatten(0, (-1, WIDTH)).mT
        self.panels = array(use_huge_pages(panels.new_empty(panels.shape, dtype=torch.float32)).copy_(panels))
        self.bias = np.pad(sum(array(layer.bias.float()) for layer in layers), (0, padding))

    def __call__(self, x: Array) -> Array:
        """The result's rows are padded to whole panels."""
        out = np.empty((len(x), len(self.bias)), np.float32)
        work = self.panels.size * max(len(x), FEW_ROWS) // (4 * WIDTH)
        parallel_for(_product_kernel, len(self.panels), work, np.ascontiguousarray(x), self.panels, self.bias, out)
        return out


class _EmbeddedLinear:
    """A layer on tokens' embeddings. A token's result is worked out when it first comes, and is then kept."""

    def __init__(self, embedding: Array, layer: Linear) -> None:
        self.embedding, self.layer = embedding, _PackedLinear(layer)
        self.results = np.empty((len(embedding), len(self.layer.bias)), np.float32)
        self.is_known = np.zeros(len(embedding), np.bool_)

    def __call__(self, tokens: Array) -> Array:
        if len(new := tokens[~self.is_known[tokens]]):
            self.results[new] = self.layer(self.embedding[new])
            self.is_known[new] = True
        return self.results[tokens]


class PackedNetwork:
    """A copy of the weights in float32."""

    def __init__(self, network: Network) -> None:
        self.embedding, (first, *others) = array(network.embedding.to(torch.float32, copy=True)), network.layers
        self.context, self.rectifies, self.activation = network.context, network.rectifies, network.activation
        if network.context:
            self.layers = [_PackedLinear(first)]
        else:
            self.input_gates = _EmbeddedLinear(self.embedding, first)
            self.layers = [_PackedLinear(others[0]), *map(_PackedLinear, others[1::2], others[2::2])]
        self.hidden_size, self.projection = network.hidden_size, _PackedLinear(network.projection)
        self.output = _PackedLinear(network.output)

    def new_states(self, rows: int) -> list[Array]:
        """The outputs; then an LSTM's hidden states and cells, or the embeddings of a context's earlier tokens."""
        if self.context:
            shapes = [((self.context - 1) * self.embedding.shape[1],)]
        else:
            shapes = [(len(self.layers), self.hidden_size)] * 2
        return [np.zeros((rows, *shape), np.float32) for shape in [(self.projection.columns,), *shapes]]

    def predict(self, tokens: Array, *state: Array) -> list[Array]:
        """The outputs and the new state. It may overwrite the old."""
        x, *after = self._stateless(tokens, *state) if self.context else self._lstm(tokens, *state)
        return [self.projection(x)[:, : self.projection.columns], *after]

    def _lstm(self, tokens: Array, hidden: Array, cell: Array) -> tuple[Array, ...]:
        _cell_kernel(self.input_gates(tokens) + self.layers[0](hidden[:, 0]), hidden, cell, 0)
        for i in range(1, len(self.layers)):
            _cell_kernel(self.layers[i](hidden[:, i - 1 : i + 1].reshape(len(tokens), -1)), hidden, cell, i)
        return hidden[:, -1], hidden, cell

    def _stateless(self, tokens: Array, earlier: Array) -> tuple[Array, ...]:
        embeddings = np.concatenate([earlier, self.embedding[tokens]], 1)
        out = self.layers[0](embeddings)[:, : self.hidden_size]
        return np.maximum(out, 0) if self.rectifies else out, embeddings[:, self.embedding.shape[1] :]

    def join(self, frames: Array, predicted: Array) -> Array:
        hidden = np.add(frames, predicted, order="C")
        _activation_kernel(hidden.ravel(), self.activation)
        return self.output(hidden)[:, : self.output.columns]


class FusedSearch:
    """It holds the predictor's states. Only rows with a new label are predicted, and only due rows are joined."""

    def __init__(self, network: PackedNetwork, config: SearchConfig, rows: int) -> None:
        self.network, self.config, self.states = network, config, network.new_states(rows)

    def run(self, beams: Beams, encoder_out: Tensor) -> None:
        (utterances, hypotheses), frames = tables_in(beams.memory.numpy(), beams.batch), array(encoder_out.float())
        parents, labels, reached = (
            hypotheses.reshape(-1, HYPOTHESIS_FIELDS)[:, field] for field in (PARENT, LABEL, FRAME)
        )
        while len(due := due_rows(utterances, hypotheses)):
            if self.config.beam_size > 1:
                self.states = [part[parents] for part in self.states]
            if len(emitted := np.flatnonzero(labels >= 0)):
                following = self.network.predict(labels[emitted], *(part[emitted] for part in self.states[1:]))
                for part, new in zip(self.states, following, strict=True):
                    part[emitted] = new
            b = due // self.config.beam_size
            logits = self.network.join(frames[b, reached[due] - utterances[b, FIRST]], self.states[0][due])
            select(beams, torch.from_numpy(logits), due, self.config)
