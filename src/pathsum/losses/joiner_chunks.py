"""A joiner and a transducer loss, a chunk of nodes at a time: hidden rows, torch's product, and the loss's rows."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pathsum import kernels, transducers
from pathsum._core import checks
from pathsum._core.checks import Ready
from pathsum.kernels.common.layout import working_dtype
from pathsum.kernels.joiner.layout import HIDDEN_MULTIPLE, Joiner
from pathsum.kernels.transducer.layout import Transducer, TransducerState, as_listed
from pathsum.losses.transducer_autograd import Options

CHUNK_BYTES = {"cuda": 128 << 20, "cpu": 8 << 20}
LEAST_ROWS = 256
_ONES = 8
"""The bias's gradient is a product with so many rows of ones: torch's sum down columns takes a chunk's memory again."""


class Layer(NamedTuple):
    """The four inputs, what dropout's hash starts from, and which nodes a pruned loss keeps."""

    encoder: Tensor
    predictor: Tensor
    weight: Tensor
    bias: Tensor | None
    seed: Tensor
    inside: Tensor | None

    def nodes(self, state: TransducerState) -> Tensor:
        return state.live_nodes() if self.inside is None else state.live_nodes() & self.inside

    def lattice(self) -> Tensor:
        return transducers.lattice_like(self.encoder, self.predictor.shape[1], len(self.weight))

    def padded(self) -> "Layer":
        """With sizes that suit vectors and tensor cores. A CPU has no use for half precision."""
        dtype = self.weight.dtype if self.weight.is_cuda else working_dtype(self.weight)
        columns, width = (-size % HIDDEN_MULTIPLE for size in self.weight.shape)

        def pad(tensor: Tensor, *amounts: int) -> Tensor:
            tensor = (torch.nn.functional.pad(tensor, amounts) if any(amounts) else tensor).to(dtype).contiguous()
            return tensor.clone() if tensor.data_ptr() % 16 else tensor

        bias = None if self.bias is None else pad(self.bias, 0, columns)
        inputs = pad(self.encoder, 0, width), pad(self.predictor, 0, width)
        return Layer(*inputs, pad(self.weight, 0, width, 0, columns), bias, self.seed.contiguous(), self.inside)


class _Nodes(NamedTuple):
    listed: Tensor
    places: Tensor
    """How many listed nodes lie before each node, and last how many there are."""

    @staticmethod
    def of(chosen: Tensor, may_wait: bool, count: int | None = None) -> "_Nodes":
        """Where the host may not learn their number, the list is as long as the lattice, and ends in −1s."""
        places = torch.zeros(chosen.numel() + 1, dtype=torch.int32, device=chosen.device)
        torch.cumsum(chosen.reshape(-1), 0, dtype=torch.int32, out=places[1:])
        count = (int(places[-1]) if may_wait else chosen.numel()) if count is None else count
        rows = torch.arange(count, dtype=torch.int32, device=chosen.device)
        listed = torch.searchsorted(places[1:], rows, right=True, out_int32=True)
        return _Nodes(listed if may_wait else listed.masked_fill_(rows >= places[-1], -1), places)


def _may_wait(like: Tensor, validate: bool) -> bool:
    return not like.is_cuda or (validate and not checks.is_capturing(like.device))


class _Chunk(NamedTuple):
    start: int
    nodes: Tensor
    hidden: Tensor
    logits: Tensor
    gradient: Tensor
    """Where the logits' gradient goes: over them, if they are of the weights' type."""


def _chunks(layer: Layer, joiner: Joiner, listed: Tensor) -> Iterator[_Chunk]:
    """The next chunk reuses the memory.

    Rounding logits to bfloat16's 8 bits would be the largest error of all, so they stay in float32.
    """
    (columns, width), stages = layer.weight.shape, kernels.load("joiner", listed.device)
    is_wide = layer.weight.dtype == torch.bfloat16
    most = CHUNK_BYTES[listed.device.type] // (((1 + 2 * is_wide) * columns + width) * layer.weight.element_size())
    size = max(most // LEAST_ROWS, 1) * LEAST_ROWS
    rows = min(size, len(listed))
    all_hidden = layer.weight.new_empty(rows, width)
    all_logits = layer.weight.new_empty(rows, columns, dtype=torch.float32 if is_wide else None)
    all_gradients = layer.weight.new_zeros(rows, columns) if is_wide else all_logits
    for start in range(0, len(listed), size):
        nodes = listed[start : start + size]
        hidden, logits = all_hidden[: len(nodes)], all_logits[: len(nodes)]
        stages.hidden_rows(layer.encoder, layer.predictor, nodes, layer.seed, joiner, hidden)
        if is_wide:
            torch.mm(hidden, layer.weight.T, out_dtype=logits.dtype, out=logits)
            if layer.bias is not None:
                logits += layer.bias.float()
        elif layer.bias is None:
            torch.mm(hidden, layer.weight.T, out=logits)
        else:
            torch.addmm(layer.bias, hidden, layer.weight.T, out=logits)
        yield _Chunk(start, nodes, hidden, logits, all_gradients[: len(nodes)])


def forward(
    given: Layer, joiner: Joiner, transcripts: Ready, model: Transducer, options: Options, validate: bool
) -> tuple[Tensor, TransducerState]:
    lattice, stages = given.lattice(), kernels.load("transducer", given.weight.device)
    state = transducers.state_without_arcs(lattice, transcripts, model, options.share(len(lattice)))
    chosen, count = given.nodes(state), None
    if may_wait := _may_wait(lattice, validate):
        # One sync gives both the number of nodes and whether any utterance is bad.
        if math.isnan(total := (chosen.count_nonzero() + 0 * state.scales.double().sum()).item()):
            transducers.explain(lattice, transcripts, state.scales, model)
        count = None if math.isnan(total) else int(total)
    for chunk in _chunks(given.padded(), joiner, _Nodes.of(chosen, may_wait, count).listed):
        stages.weigh(as_listed(chunk.logits[:, : lattice.shape[3]]), transcripts.targets, state, model, chunk.nodes)
    return options.reduced_loss(state, model), state


def _needed_nodes(layer: Layer, state: TransducerState, skip: bool) -> Tensor:
    """With `skip`, those left out of an utterance have no more occupancy together than one rounding of 1."""
    scales, needed = state.scales[:, None, None], layer.nodes(state)
    if skip:
        least = torch.finfo(scales.dtype).eps / 2 / (state.sizes[:, None, :1] * (state.sizes[:, None, 1:] + 1))
        needed &= (state.arcs_by_node().sum(3) > least) | scales.isnan()
    return needed & (scales != 0)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total += torch.mm(left, right, out_dtype=total.dtype)


def gradients(
    given: Layer, joiner: Joiner, incoming: Tensor, targets: Tensor, state: TransducerState, model: Transducer,
    skip: bool, validate: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Each is summed in at least float32, and rounded once."""
    layer, (columns, width), device = given.padded(), given.weight.shape, given.weight.device
    stages, joiner_stages = kernels.load("transducer", device), kernels.load("joiner", device)
    listed, places = _Nodes.of(_needed_nodes(layer, state, skip), _may_wait(layer.weight, validate))
    shapes = (layer.encoder.shape, layer.predictor.shape, layer.weight.shape, (_ONES, len(layer.weight)))
    encoder, predictor, weight, bias = (state.scales.new_zeros(shape) for shape in shapes)
    for start, nodes, hidden, logits, gradient in _chunks(layer, joiner, listed):
        rows = as_listed(logits[:, :columns])
        result = rows if gradient.dtype == logits.dtype else as_listed(gradient[:, :columns])
        stages.gradient(rows, result, incoming.expand(len(state.scales)), targets, state, model, nodes)
        _add_product(weight, gradient.T, hidden)
        if layer.bias is not None:
            _add_product(bias, gradient.new_ones(len(nodes), _ONES).T, gradient)
        torch.mm(gradient, layer.weight, out=hidden)
        joiner_stages.add_gradients(*layer[:2], nodes, layer.seed, joiner, hidden, places, start, encoder, predictor)
    sums = encoder[..., :width], predictor[..., :width], weight[:columns, :width], bias[0, :columns]
    encoder, predictor, weight, bias = (each.to(given.weight.dtype).contiguous() for each in sums)
    return encoder, predictor, weight, bias
