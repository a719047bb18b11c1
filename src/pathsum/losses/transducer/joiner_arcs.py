"""Arc weights from a joiner, and its gradients, a chunk of nodes at a time.

On a GPU in half precision, a kernel takes the product and uses each logit where it is made. Otherwise torch takes it,
and the full loss's kernels read a chunk's logits.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pathsum import kernels
from pathsum._core import dispatch
from pathsum._core.targets import TargetBatch
from pathsum.kernels.common.layout import working_dtype
from pathsum.kernels.joiner.layout import COLUMN_MULTIPLE, HIDDEN_MULTIPLE, TILE, Chunk, Joiner, JoinerConfig, NodeList
from pathsum.kernels.transducer.layout import TransducerConfig, TransducerState, as_node_rows
from pathsum.losses.autograd import Tensors

CHUNK_BYTES = {"cuda": (168 << 20, 1 << 30), "cpu": (8 << 20, 8 << 20)}
"""The least and the most. Between them a chunk grows with the layer, because each one adds to the layer's gradient."""
BYTES_PER_WEIGHT = 64
MIN_ROWS = 256
_ONES = 8
"""The bias's gradient is a product with so many rows of ones: torch's sum down columns takes a chunk's memory again."""


class _Constants(NamedTuple):
    targets: Tensor
    seed: Tensor
    """What dropout's hash starts from."""
    in_ranges: Tensor | None = None
    """B×T×R: the ids of the nodes that a pruned loss keeps, or −1."""


def _is_fused(weight: Tensor) -> bool:
    return weight.element_size() == 2 and kernels.backend(weight.device) == "gpu"


def _padded(inputs: Tensors, for_torch: bool) -> Joiner:
    """With sizes that suit vectors and, if torch takes a product, tensor cores. A CPU has no use for half precision."""
    encoder, predictor, weight, bias = Joiner(*inputs)
    (columns, width), is_fused = weight.shape, _is_fused(weight)
    columns = -columns % HIDDEN_MULTIPLE if for_torch and (columns % COLUMN_MULTIPLE or not is_fused) else 0
    dtype, width = weight.dtype if is_fused else working_dtype(weight), -width % HIDDEN_MULTIPLE

    def pad(tensor: Tensor, *amounts: int) -> Tensor:
        tensor = torch.nn.functional.pad(tensor, amounts) if any(amounts) else tensor
        tensor = (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()
        return tensor.clone() if tensor.data_ptr() % 16 else tensor

    bias = None if bias is None else pad(bias, 0, 0 if is_fused else columns)
    return Joiner(pad(encoder, 0, width), pad(predictor, 0, width), pad(weight, 0, width, 0, columns), bias)


def _new_hidden(weight: Tensor, nodes: NodeList, others: int) -> Tensor:
    """A chunk's hidden rows, if each of its nodes takes `others` more elements of their type."""
    (least, most), width = CHUNK_BYTES["cuda" if weight.is_cuda else "cpu"], weight.shape[1]
    rows = min(max(BYTES_PER_WEIGHT * weight.numel(), least), most) // ((width + others) * weight.element_size())
    return weight.new_empty((min(max(rows // MIN_ROWS, 1) * MIN_ROWS, nodes.node_ids.shape[0]), width))


def _chunks(nodes: NodeList, hidden: Tensor, may_wait: bool) -> Iterator[Chunk]:
    """Every chunk reuses `hidden`.

    The host learns where the list's −1s begin while the GPU works on the first chunk. If it may not wait for that, it
    goes through the whole list.
    """
    rows, end, count, copied = hidden.shape[0], nodes.node_ids.shape[0], nodes.size, None
    if end == 0:
        return
    if not may_wait or end == rows or dispatch.is_capturing(hidden.device):
        count = None
    elif count is not None and count.is_cuda:
        count, copied = count.to("cpu", non_blocking=True), torch.cuda.current_stream(hidden.device).record_event()
    yield Chunk(nodes, 0, hidden)
    if copied is not None:
        copied.synchronize()
    end = end if count is None else int(count)
    for start in range(rows, end, rows):
        yield Chunk(nodes, start, hidden if start + rows <= end else hidden[: end - start])


def _store_logits(joiner: Joiner, hidden: Tensor, logits: Tensor, config: TransducerConfig) -> Tensor:
    """Fill `logits`, and return them as the full loss's kernels take them."""
    if joiner.bias is None:
        torch.mm(hidden, joiner.weight.T, out=logits)
    else:
        torch.addmm(joiner.bias, hidden, joiner.weight.T, out=logits)
    return as_node_rows(logits[:, : config.vocabulary + len(config.durations)])


def arc_logprobs(
    inputs: Tensors, constants: Tensors, batch: TargetBatch, state: TransducerState, config: TransducerConfig
) -> None:
    (targets, seed, in_ranges), device, is_fused = _Constants(*constants), inputs[0].device, _is_fused(inputs[2])
    backend, hidden_layer = kernels.load("joiner", device), JoinerConfig(config.activation, config.dropout)
    if in_ranges is None:
        nodes = backend.live_nodes(state)
    else:
        state.clear_arcs()
        nodes = backend.nodes_among(in_ranges)
    joiner = _padded(inputs, for_torch=not is_fused)
    columns = joiner.weight.shape[0]
    if is_fused:  # It keeps a float32 for each tile. Its kernels pass over −1s at no cost, and so need no count.
        for chunk in _chunks(nodes, _new_hidden(joiner.weight, nodes, 2 * columns // TILE), may_wait=False):
            backend.hidden_rows(joiner, chunk, seed, hidden_layer, fills=False)
            backend.arc_logprobs(joiner, chunk, targets, state, config)
        return
    hidden = _new_hidden(joiner.weight, nodes, columns)
    buffer = hidden.new_empty((len(hidden), columns))
    for chunk in _chunks(nodes, hidden, config.may_sync):
        backend.hidden_rows(joiner, chunk, seed, hidden_layer, fills=True)
        logits = _store_logits(joiner, chunk.hidden, buffer[: len(chunk.hidden)], config)
        kernels.load("transducer", device).arc_logprobs(logits, targets, state, config, chunk.node_ids)


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """An `out` keeps autocast away. In torch 2.9, `addmm` cannot add a product of halves to float32."""
    if total is not None and left.dtype == dtype:
        return total.addmm_(left, right)
    product = left.new_empty((left.shape[0], right.shape[1]), dtype=dtype)
    if left.dtype == dtype:
        return torch.mm(left, right, out=product)
    torch.mm(left, right, out_dtype=dtype, out=product)
    return product if total is None else total.add_(product)


def _summed_gradients(
    joiner: Joiner, nodes: NodeList, given: _Constants, state: TransducerState, grad_losses: Tensor,
    config: TransducerConfig,
) -> list[Tensor]:  # fmt: skip
    """Of a padded joiner, over a list that is not empty. A list of one chunk needs no running sums."""
    device, columns, is_fused = joiner.weight.device, joiner.weight.shape[0], _is_fused(joiner.weight)
    backend, hidden_layer = kernels.load("joiner", device), JoinerConfig(config.activation, config.dropout)
    hidden = _new_hidden(joiner.weight, nodes, columns)
    rows, real = hidden.shape[0], state.scales.dtype
    gradient, adds, sides = hidden.new_empty((rows, columns)), rows < nodes.node_ids.shape[0], joiner[:2]
    encoder, predictor = (state.scales.new_zeros(each.shape) if adds else torch.empty_like(each) for each in sides)
    # torch may cut a long sum into parts, and round each of them to the result's type.
    weight, weight_dtype, bias = None, real if adds or rows > columns else hidden.dtype, None
    for chunk in _chunks(nodes, hidden, config.may_sync):
        gradient = gradient if chunk.hidden is hidden else gradient[: chunk.hidden.shape[0]]
        backend.hidden_rows(joiner, chunk, given.seed, hidden_layer, fills=True)
        if is_fused:
            bias = backend.logit_gradient(joiner, chunk, grad_losses, given.targets, state, config, gradient, bias)
        else:
            logits, loss_backend = (
                _store_logits(joiner, chunk.hidden, gradient, config),
                kernels.load("transducer", device),
            )
            loss_backend.gradient(logits, logits, grad_losses, given.targets, state, config, chunk.node_ids)
            if joiner.bias is not None:
                bias = _add_product(bias, gradient.new_ones((len(gradient), _ONES)).T, gradient, real)
        weight = _add_product(weight, gradient.T, chunk.hidden, weight_dtype)
        torch.mm(gradient, joiner.weight, out=chunk.hidden)
        backend.add_gradients(joiner, chunk, given.seed, hidden_layer, encoder, predictor, adds)
    assert weight is not None
    if joiner.bias is None or bias is None:
        return [encoder, predictor, weight]
    return [encoder, predictor, weight, bias.sum(0) if is_fused else bias[0]]


def gradients(
    inputs: Tensors, constants: Tensors, state: TransducerState, grad_losses: Tensor, config: TransducerConfig
) -> list[Tensor]:
    """Each is summed in at least float32, and rounded once.

    The nodes that are skipped in an utterance have no more occupancy together than one rounding of 1.
    """
    given, backend = _Constants(*constants), kernels.load("joiner", inputs[0].device)
    width = config.nodes if given.in_ranges is None else min(given.in_ranges.shape[2], config.nodes)
    nodes = backend.needed_nodes(state, width, torch.finfo(state.scales.dtype).eps / 2 * config.skip_negligible)
    if nodes.node_ids.shape[0] == 0:
        return [each.new_zeros(each.shape) for each in inputs]
    sums = _summed_gradients(_padded(inputs, for_torch=True), nodes, given, state, grad_losses, config)
    return [_unpadded(total, like) for total, like in zip(sums, inputs, strict=True)]


def _unpadded(total: Tensor, like: Tensor) -> Tensor:
    if total.shape != like.shape:
        total = total[tuple(map(slice, like.shape))]
    return (total if total.dtype == like.dtype else total.to(like.dtype)).contiguous()
