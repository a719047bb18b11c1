"""The simple loss's operator: the transducers' recursion between the kernels of a joiner that is a plain sum."""

from torch import Tensor

from pathsum import kernels
from pathsum._core import dispatch
from pathsum._core.targets import TargetBatch
from pathsum.kernels.simple.layout import Sides
from pathsum.kernels.transducer.layout import TransducerConfig, TransducerState
from pathsum.losses.autograd import LossOperator, Tensors


def _unpack(inputs: Tensors, state: Tensors) -> tuple[Sides, TransducerState]:
    return Sides(inputs[0].contiguous(), inputs[1].contiguous(), state[0]), TransducerState(*state[1:])


class _SimpleLoss(LossOperator[TransducerConfig]):
    """Its inputs are `am`, `lm`, and with `am_only_scale` the offsets of that term."""

    def new_state(self, inputs: Tensors, config: TransducerConfig) -> Tensors:
        state, (batch, frames, _) = TransducerState.allocate(inputs[0], config), inputs[0].shape
        return state.scales.new_empty((batch, frames + config.nodes, 2)), *state

    def forward(
        self, inputs: Tensors, constants: Tensors, batch: TargetBatch, state: Tensors, config: TransducerConfig
    ) -> Tensor:
        (sides, state), device = _unpack(inputs, state), inputs[0].device
        backend, offsets = kernels.load("transducer", device), inputs[2].contiguous() if len(inputs) > 2 else None
        with batch.validating(backend.prepare, state, config):
            kernels.load("simple", device).arc_logprobs(sides, offsets, constants[0], state, config)
            losses: Tensor = backend.sum_paths(state, config)
            return losses if config.reduction == "none" else losses.sum()

    def backward(
        self, inputs: Tensors, constants: Tensors, state: Tensors, grad_output: Tensor, config: TransducerConfig
    ) -> list[Tensor]:
        (sides, state), backend = _unpack(inputs, state), kernels.load("simple", inputs[0].device)
        grad_losses = grad_output.expand(inputs[0].shape[0])
        results: list[Tensor] = backend.gradients(sides, grad_losses, constants[0], state, config)
        if len(inputs) > 2:
            factor = (-config.am_only_scale * state.scales * grad_losses)[:, None, None, None]
            results.append(backend.occupancy(state).mul_(factor))
        return results

    def empty_gradients(self, inputs: Tensors, config: TransducerConfig) -> list[Tensor]:
        return [each.new_empty(each.shape) for each in inputs]


simple_loss = _SimpleLoss("simple", TransducerConfig)


@dispatch.operator("simple_occupancy")
def occupancy_of(sizes: Tensor, scales: Tensor, norms: Tensor, arcs: Tensor) -> Tensor:
    """B×T×(U+1)×2, from the state that `simple_loss` left."""
    state = TransducerState(sizes.contiguous(), scales.contiguous(), norms, arcs.contiguous())
    result: Tensor = kernels.load("simple", sizes.device).occupancy(state)
    return result


@occupancy_of.register_fake
def _(sizes: Tensor, scales: Tensor, norms: Tensor, arcs: Tensor) -> Tensor:
    return norms.new_empty(norms.shape)
