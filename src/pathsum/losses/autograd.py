"""A loss's two passes as a differentiable function: called directly in eager mode, and as operators when traced."""

import abc
from collections.abc import Iterable, Sequence
from typing import Any, Generic, NoReturn, Protocol, TypeVar, get_type_hints

import torch
from torch import Tensor

from pathsum._core import dispatch
from pathsum._core.targets import TargetBatch

Tensors = Sequence[Tensor]

_SCHEMA_TYPES = {int: "SymInt", float: "float", bool: "bool", str: "str", tuple[int, ...]: "SymInt[]"}


class _Config(Protocol):
    """A named tuple of plain values."""

    @property
    def reduction(self) -> str: ...
    @property
    def needs_grad(self) -> bool: ...
    def __iter__(self) -> Any: ...


Config = TypeVar("Config", bound=_Config)


def refuse_second_derivative(ctx: Any, *grad_outputs: Any) -> NoReturn:
    """The backward pass of a gradient operator."""
    raise RuntimeError("pathsum's losses have no second derivative: their gradients cannot be differentiated")


def needs_grad(inputs: Tensors) -> bool:
    return torch.is_grad_enabled() and (inputs[0].requires_grad or any(each.requires_grad for each in inputs))


def _contiguous(tensors: Iterable[Tensor]) -> list[Tensor]:
    """A compiler may change the strides of an operator's inputs."""
    return [tensor.contiguous() for tensor in tensors]


def _save(ctx: Any, inputs: Tensors, constants: Tensors, state: Tensors) -> None:
    ctx.ends = len(inputs), len(inputs) + len(constants)
    ctx.save_for_backward(*inputs, *constants, *state)


def _saved(ctx: Any) -> tuple[Tensors, Tensors, Tensors]:
    saved, (inputs_end, constants_end) = ctx.saved_tensors, ctx.ends
    return saved[:inputs_end], saved[inputs_end:constants_end], saved[constants_end:]


class LossOperator(abc.ABC, Generic[Config]):
    """A subclass gives the passes. They become `pathsum::NAME_forward` and `pathsum::NAME_backward`.

    `inputs` get gradients, and `constants` do not. `state` is what the forward pass leaves for the backward one. The
    operators take the config's fields as keywords. Eager calls avoid them: the dispatcher costs more than a small
    batch does, and an operator must define all of its results, padding included.
    """

    def __init__(self, name: str, config_type: type[Config]) -> None:
        types = get_type_hints(config_type)
        self.config_type, self.fields = config_type, tuple(types)
        keywords = ", ".join(f"{_SCHEMA_TYPES[kind]} {field}" for field, kind in types.items())

        def define(suffix: str, tensors: str, function: Any, fake: Any) -> Any:
            schema = f"(Tensor[] inputs, Tensor[] constants, {tensors}, *, {keywords}) -> Tensor[]"
            defined = torch.library.custom_op(f"pathsum::{name}_{suffix}", function, mutates_args=(), schema=schema)
            defined.register_fake(fake)
            return defined

        self.forward_op = define("forward", "Tensor[] target_batch", self._run_forward, self._fake_forward)
        self.backward_op = define(
            "backward", "Tensor[] state, Tensor grad_output", self._run_backward, self._fake_backward
        )
        self.forward_op.register_autograd(self._traced_backward, setup_context=self._setup_context)
        self.backward_op.register_autograd(refuse_second_derivative)

    @abc.abstractmethod
    def new_state(self, inputs: Tensors, config: Config) -> Tensors:
        """Allocate the state. The loss has the type of its last tensor."""

    @abc.abstractmethod
    def forward(
        self, inputs: Tensors, constants: Tensors, batch: TargetBatch, state: Tensors, config: Config
    ) -> Tensor:
        """Fill the state, and return the reduced loss."""

    @abc.abstractmethod
    def backward(
        self, inputs: Tensors, constants: Tensors, state: Tensors, grad_output: Tensor, config: Config
    ) -> list[Tensor]:
        """A gradient for each input."""

    @abc.abstractmethod
    def empty_gradients(self, inputs: Tensors, config: Config) -> list[Tensor]:
        """With the strides that `backward` gives them."""

    def overwrites_inputs(self, config: Config) -> bool:
        return False

    def __call__(
        self, inputs: Tensors, constants: Tensors, batch: TargetBatch, config: Config
    ) -> tuple[Tensor, Tensors]:
        """The reduced loss, and the state."""
        if dispatch.is_traced(inputs[0]):
            loss, *results = self.forward_op(
                list(inputs), list(constants), list(batch.tensors()), **self.keywords(config)
            )
            return loss, results
        state = self.new_state(inputs, config)
        if config.needs_grad and needs_grad(inputs):
            return _Eager.apply((self, constants, batch, state, config), *inputs), state
        return self.forward(inputs, constants, batch, state, config), state

    def gradients(
        self, inputs: Tensors, constants: Tensors, state: Tensors, grad_output: Tensor, config: Config
    ) -> list[Tensor]:
        """`backward`, through its operator: that can be traced, and refuses to be differentiated."""
        found: list[Tensor] = self.backward_op(
            list(inputs), list(constants), list(state), grad_output, **self.keywords(config)
        )
        return found

    def keywords(self, config: Config) -> dict[str, Any]:
        return dict(zip(self.fields, config, strict=True))

    def _config(self, keywords: dict[str, Any]) -> Config:
        return self.config_type(**{name: tuple(x) if isinstance(x, list) else x for name, x in keywords.items()})

    def _run_forward(self, inputs: Tensors, constants: Tensors, target_batch: Tensors, **keywords: Any) -> list[Tensor]:
        config = self._config(keywords)
        state = [part.zero_() for part in self.new_state(inputs, config)]
        targets, input_lengths, target_lengths = _contiguous(target_batch)
        unchecked = TargetBatch(targets, input_lengths, target_lengths)
        return [self.forward(inputs, _contiguous(constants), unchecked, state, config), *state]

    def _fake_forward(
        self, inputs: Tensors, constants: Tensors, target_batch: Tensors, **keywords: Any
    ) -> list[Tensor]:
        config = self._config(keywords)
        state = self.new_state(inputs, config)
        return [state[-1].new_empty(target_batch[1].shape if config.reduction == "none" else ()), *state]

    def _run_backward(
        self, inputs: Tensors, constants: Tensors, state: Tensors, grad_output: Tensor, **keywords: Any
    ) -> list[Tensor]:
        return self.backward(inputs, _contiguous(constants), _contiguous(state), grad_output, self._config(keywords))

    def _fake_backward(self, inputs: Tensors, *_: Any, **keywords: Any) -> list[Tensor]:
        return self.empty_gradients(inputs, self._config(keywords))

    def _setup_context(self, ctx: Any, inputs: Any, keyword_only_inputs: dict[str, Any], output: Tensors) -> None:
        (differentiable, constants, _), (_, *state) = inputs, output
        ctx.config = self._config(keyword_only_inputs)
        _save(ctx, differentiable, constants, state)
        ctx.mark_non_differentiable(*state)
        ctx.set_materialize_grads(False)

    def _traced_backward(self, ctx: Any, grad_outputs: Sequence[Tensor | None]) -> tuple[Sequence[Tensor | None], ...]:
        (inputs, constants, state), grad_output = _saved(ctx), grad_outputs[0]
        others = [None] * len(constants), [None] * 3
        if grad_output is None:
            return [None] * len(inputs), *others
        if not ctx.config.needs_grad:
            raise RuntimeError("this loss was traced without gradients: trace it with scores that require them")
        return self.gradients(inputs, constants, state, grad_output, ctx.config), *others


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: tuple[LossOperator[Any], Tensors, TargetBatch, Tensors, Any], *inputs: Tensor
    ) -> Tensor:
        operator, constants, batch, state, config = call
        ctx.operator, ctx.config, ctx.is_spent = operator, config, False
        _save(ctx, inputs, constants, state)
        return operator.forward(inputs, constants, batch, state, config)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        operator, config, creates_graph = ctx.operator, ctx.config, torch.is_grad_enabled()
        if operator.overwrites_inputs(config):
            if ctx.is_spent or creates_graph:
                raise RuntimeError(
                    "inplace=True destroys the logits, so it allows one backward pass, without create_graph"
                )
            ctx.is_spent = True
        return None, *(operator.gradients if creates_graph else operator.backward)(*_saved(ctx), grad_output, config)
