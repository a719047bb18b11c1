"""Arc weights from a joiner, a chunk of nodes at a time: hidden rows, torch's product, and the loss's kernels."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pathsum import kernels
from pathsum._core import dispatch
from pathsum._core.targets import TargetBatch
from pathsum.kernels.common.layout import working_dtype
from pathsum.kernels.joiner.layout import HIDDEN_MULTIPLE, JoinerConfig
from pathsum.kernels.transducer.layout import TransducerConfig, TransducerState, as_node_rows
from pathsum.losses.autograd import Tensors

CHUNK_BYTES = {"cuda": 128 << 20, "cpu": 8 << 20}
MIN_ROWS = 256
_ONES = 8
"""The bias's gradient is a product with so many rows of ones: torch's sum down columns takes a chunk's memory again."""


class _Constants(NamedTuple):
    targets: Tensor
    seed: Tensor
    """What dropout's hash starts from."""
    in_ranges: Tensor | None = None
    """B×T×(U+1): the nodes that a pruned loss keeps."""

    def kept_nodes(self, state: TransducerState) -> Tensor:
        return state.live_nodes() if self.in_ranges is None else state.live_nodes() & self.in_ranges


class _Joiner(NamedTuple):
    encoder: Tensor
    predictor: Tensor
    weight: Tensor
    bias: Tensor | None = None

    def padded(self) -> "_Joiner":
        """With sizes that suit vectors and tensor cores. A CPU has no use for half precision."""
        dtype = self.weight.dtype if self.weight.is_cuda else working_dtype(self.weight)
        columns, width = (-size % HIDDEN_MULTIPLE for size in self.weight.shape)

        def pad(tensor: Tensor, *amounts: int) -> Tensor:
            tensor = (torch.nn.functional.pad(tensor, amounts) if any(amounts) else tensor).to(dtype).contiguous()
            return tensor.clone() if tensor.data_ptr() % 16 else tensor

        bias = None if self.bias is None else pad(self.bias, 0, columns)
        inputs = pad(self.encoder, 0, width), pad(self.predictor, 0, width)
        return _Joiner(*inputs, pad(self.weight, 0, width, 0, columns), bias)


def _node_ids(chosen: Tensor, may_sync: bool, count: int | None = None) -> tuple[Tensor, Tensor]:
    """The chosen nodes; then how many of them lie before each node, and last how many there are.

    Where the host may not learn their number, the list is as long as the lattice, and ends in −1s.
    """
    offsets = torch.zeros(chosen.numel() + 1, dtype=torch.int32, device=chosen.device)
    torch.cumsum(chosen.reshape(-1), 0, dtype=torch.int32, out=offsets[1:])
    count = (int(offsets[-1]) if may_sync else chosen.numel()) if count is None else count
    rows = torch.arange(count, dtype=torch.int32, device=chosen.device)
    node_ids = torch.searchsorted(offsets[1:], rows, right=True, out_int32=True)
    return node_ids if may_sync else node_ids.masked_fill_(rows >= offsets[-1], -1), offsets


def _may_sync(like: Tensor, config: TransducerConfig) -> bool:
    return not like.is_cuda or (config.may_sync and not dispatch.is_capturing(like.device))


class _Chunk(NamedTuple):
    start: int
    node_ids: Tensor
    hidden: Tensor
    logits: Tensor
    gradient: Tensor
    """Where the logits' gradient goes: over them, if they are of the weights' type."""


def _chunks(joiner: _Joiner, hidden_layer: JoinerConfig, seed: Tensor, all_ids: Tensor) -> Iterator[_Chunk]:
    """The next chunk reuses the memory.

    Rounding logits to bfloat16's 8 bits would be the largest error of all, so they stay in float32.
    """
    (columns, width), backend = joiner.weight.shape, kernels.load("joiner", all_ids.device)
    is_bfloat16 = joiner.weight.dtype == torch.bfloat16
    most = CHUNK_BYTES[all_ids.device.type] // (
        ((1 + 2 * is_bfloat16) * columns + width) * joiner.weight.element_size()
    )
    size = max(most // MIN_ROWS, 1) * MIN_ROWS
    rows = min(size, len(all_ids))
    all_hidden = joiner.weight.new_empty(rows, width)
    all_logits = joiner.weight.new_empty(rows, columns, dtype=torch.float32 if is_bfloat16 else None)
    all_gradients = joiner.weight.new_zeros(rows, columns) if is_bfloat16 else all_logits
    for start in range(0, len(all_ids), size):
        node_ids = all_ids[start : start + size]
        hidden, logits = all_hidden[: len(node_ids)], all_logits[: len(node_ids)]
        backend.hidden_rows(joiner.encoder, joiner.predictor, node_ids, seed, hidden_layer, hidden)
        if is_bfloat16:
            torch.mm(hidden, joiner.weight.T, out_dtype=logits.dtype, out=logits)
            if joiner.bias is not None:
                logits += joiner.bias.float()
        elif joiner.bias is None:
            torch.mm(hidden, joiner.weight.T, out=logits)
        else:
            torch.addmm(joiner.bias, hidden, joiner.weight.T, out=logits)
        yield _Chunk(start, node_ids, hidden, logits, all_gradients[: len(node_ids)])


def arc_logprobs(
    inputs: Tensors, constants: Tensors, batch: TargetBatch, state: TransducerState, config: TransducerConfig
) -> None:
    joiner, given = _Joiner(*inputs), _Constants(*constants)
    backend, columns = kernels.load("transducer", joiner.weight.device), len(joiner.weight)
    state.clear_arcs()
    chosen, count = given.kept_nodes(state), None
    if may_sync := _may_sync(chosen, config):
        # One sync gives both the number of nodes and whether any utterance is bad.
        if math.isnan(total := (chosen.count_nonzero() + 0 * state.scales.double().sum()).item()):
            batch.raise_if_invalid(state.scales)
        count = None if math.isnan(total) else int(total)
    joiner, hidden_layer = joiner.padded(), JoinerConfig(config.activation, config.dropout)
    for chunk in _chunks(joiner, hidden_layer, given.seed, _node_ids(chosen, may_sync, count)[0]):
        backend.arc_logprobs(as_node_rows(chunk.logits[:, :columns]), given.targets, state, config, chunk.node_ids)


def _needed_nodes(needed: Tensor, state: TransducerState, skip: bool) -> Tensor:
    """With `skip`, those left out of an utterance have no more occupancy together than one rounding of 1."""
    scales = state.scales[:, None, None]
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
    inputs: Tensors, constants: Tensors, state: TransducerState, grad_losses: Tensor, config: TransducerConfig
) -> list[Tensor]:
    """Each is summed in at least float32, and rounded once."""
    unpadded, given = _Joiner(*inputs), _Constants(*constants)
    joiner, (columns, width), device = unpadded.padded(), unpadded.weight.shape, unpadded.weight.device
    backend, joiner_backend = kernels.load("transducer", device), kernels.load("joiner", device)
    hidden_layer = JoinerConfig(config.activation, config.dropout)
    needed = _needed_nodes(given.kept_nodes(state), state, config.skip_negligible)
    all_ids, offsets = _node_ids(needed, _may_sync(needed, config))
    shapes = (joiner.encoder.shape, joiner.predictor.shape, joiner.weight.shape, (_ONES, len(joiner.weight)))
    encoder, predictor, weight, bias = (state.scales.new_zeros(shape) for shape in shapes)
    with torch.autocast(device.type, enabled=False):
        for start, node_ids, hidden, logits, gradient in _chunks(joiner, hidden_layer, given.seed, all_ids):
            rows = as_node_rows(logits[:, :columns])
            result = rows if gradient.dtype == logits.dtype else as_node_rows(gradient[:, :columns])
            backend.gradient(rows, result, grad_losses, given.targets, state, config, node_ids)
            _add_product(weight, gradient.T, hidden)
            if joiner.bias is not None:
                _add_product(bias, gradient.new_ones(len(node_ids), _ONES).T, gradient)
            torch.mm(gradient, joiner.weight, out=hidden)
            joiner_backend.add_gradients(
                joiner.encoder, joiner.predictor, node_ids, given.seed, hidden_layer, hidden,
                offsets, start, encoder, predictor,
            )  # fmt: skip
    sums = encoder[..., :width], predictor[..., :width], weight[:columns, :width], bias[0, :columns]
    return [total.to(like.dtype).contiguous() for total, like in zip(sums, inputs, strict=False)]
