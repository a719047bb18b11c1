"""The one operator behind every transducer loss. The losses differ only in where the arcs' weights come from."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from pathsum import kernels
from pathsum._core.targets import TargetBatch
from pathsum.kernels.common.layout import gradient_like
from pathsum.kernels.transducer.layout import TransducerConfig, TransducerState
from pathsum.losses.autograd import LossOperator, Tensors
from pathsum.losses.transducer import joiner_arcs, logit_arcs


class _Source(NamedTuple):
    """The first and the last stage around the recursion."""

    arc_logprobs: Callable[[Tensors, Tensors, TargetBatch, TransducerState, TransducerConfig], None]
    gradients: Callable[[Tensors, Tensors, TransducerState, Tensor, TransducerConfig], list[Tensor]]


_SOURCES = {
    "full": _Source(logit_arcs.full_logprobs, logit_arcs.full_gradients),
    "pruned": _Source(logit_arcs.pruned_logprobs, logit_arcs.pruned_gradients),
    "joiner": _Source(joiner_arcs.arc_logprobs, joiner_arcs.gradients),
}


class _TransducerLoss(LossOperator[TransducerConfig]):
    def new_state(self, inputs: Tensors, config: TransducerConfig) -> Tensors:
        return TransducerState.allocate(inputs[0], config)

    def forward(
        self, inputs: Tensors, constants: Tensors, batch: TargetBatch, state: Tensors, config: TransducerConfig
    ) -> Tensor:
        state, backend = TransducerState(*state), kernels.load("transducer", inputs[0].device)
        with batch.validating(backend.prepare, state, config):
            _SOURCES[config.source].arc_logprobs(inputs, constants, batch, state, config)
            losses: Tensor = backend.sum_paths(state, config)
            return losses if config.reduction == "none" else losses.sum()

    def backward(
        self, inputs: Tensors, constants: Tensors, state: Tensors, grad_output: Tensor, config: TransducerConfig
    ) -> list[Tensor]:
        grad_losses = grad_output.expand(inputs[0].shape[0])
        return _SOURCES[config.source].gradients(inputs, constants, TransducerState(*state), grad_losses, config)

    def empty_gradients(self, inputs: Tensors, config: TransducerConfig) -> list[Tensor]:
        return [gradient_like(each) if config.source == "full" else each.new_empty(each.shape) for each in inputs]

    def overwrites_inputs(self, config: TransducerConfig) -> bool:
        return config.inplace


transducer_loss = _TransducerLoss("transducer", TransducerConfig)
