"""What the search asks of a predictor and a joiner, and the usual ones, which its kernels run themselves."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from pathsum.kernels.joiner.layout import ACTIVATIONS
from pathsum.kernels.transducer_search.layout import Linear, Network


class Predictor(Protocol):
    def __call__(self, tokens: Tensor, state: Any, /) -> tuple[Tensor, Any]:
        """From N tokens and their states to N×H outputs and the new states.

        A state is a tensor or a tuple of tensors, with N first in shapes that never change. At the start it is None.
        """


class Joiner(Protocol):
    def __call__(self, encoder_out: Tensor, predictor_out: Tensor, /) -> Tensor:
        """From N frames and N of the predictor's outputs to N×V logits, followed by those of any durations."""


def _check_module(name: str, given: Any) -> Any:
    if not isinstance(given, nn.Module):
        raise TypeError(f"{name} must be a torch.nn.Module, not {type(given).__name__}")
    return given


class LSTMPredictor(nn.Module):
    """`projection(lstm(embedding(token)))`, as a predictor. It shares the layers that it is given.

    >>> predictor = LSTMPredictor(nn.Embedding(5, 8), nn.LSTM(8, 6, num_layers=2), nn.Linear(6, 4))
    >>> output, state = predictor(torch.tensor([0, 3, 3]), None)
    >>> output.shape
    torch.Size([3, 4])
    """

    def __init__(self, embedding: nn.Module, lstm: nn.LSTM, projection: nn.Module | None = None) -> None:
        super().__init__()
        if not isinstance(lstm, nn.LSTM) or lstm.bidirectional:
            raise TypeError(f"lstm must be a torch.nn.LSTM that runs in one direction, not {lstm}")
        self.embedding, self.lstm = _check_module("embedding", embedding), lstm
        self.projection = nn.Identity() if projection is None else _check_module("projection", projection)

    def forward(self, tokens: Tensor, state: tuple[Tensor, ...] | None) -> tuple[Tensor, tuple[Tensor, ...]]:
        time = int(self.lstm.batch_first)
        by_layer = state and tuple(part.transpose(0, 1).contiguous() for part in state)
        output, after = self.lstm(self.embedding(tokens).unsqueeze(time), by_layer)
        return self.projection(output.squeeze(time)), tuple(part.transpose(0, 1) for part in after)


class StatelessPredictor(nn.Module):
    """`projection(relu(convolution(embeddings of the last tokens)))`, as a predictor. It shares its layers.

    The convolution's width is the context, and zeros come before the first token. Without one there is no ReLU either.

    >>> predictor = StatelessPredictor(nn.Embedding(5, 8), nn.Conv1d(8, 8, 2, groups=2), nn.Linear(8, 4))
    >>> output, state = predictor(torch.tensor([0, 3, 3]), None)
    >>> output.shape
    torch.Size([3, 4])
    """

    def __init__(
        self, embedding: nn.Module, convolution: nn.Conv1d | None = None, projection: nn.Module | None = None
    ) -> None:
        super().__init__()
        if convolution is not None and not (
            isinstance(convolution, nn.Conv1d)
            and convolution.padding in ((0,), "valid")
            and convolution.dilation == (1,)
        ):
            raise TypeError(f"convolution must be a torch.nn.Conv1d without padding or dilation, not {convolution}")
        self.embedding, self.convolution = _check_module("embedding", embedding), convolution
        self.projection = nn.Identity() if projection is None else _check_module("projection", projection)

    def forward(self, tokens: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | tuple[()]]:
        x = self.embedding(tokens)
        if self.convolution is None:
            return self.projection(x), ()
        earlier = x.new_zeros((*x.shape, self.convolution.kernel_size[0] - 1)) if state is None else state
        context = torch.cat([earlier, x[..., None]], -1)
        return self.projection(self.convolution(context)[..., 0].relu()), context[..., 1:]


class LinearJoiner(nn.Module):
    """`linear(activation(encoder_out + predictor_out))`, as a joiner. It shares the layer that it is given.

    >>> LinearJoiner(nn.Linear(4, 5), "relu")(torch.zeros(3, 4), torch.zeros(3, 4)).shape
    torch.Size([3, 5])
    """

    def __init__(self, linear: nn.Module, activation: str | None = "tanh") -> None:
        super().__init__()
        self.linear, self.activation = _check_module("linear", linear), "none" if activation is None else activation
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"activation must be 'tanh', 'relu', 'sigmoid' or 'none', not {activation!r}")

    def forward(self, encoder_out: Tensor, predictor_out: Tensor) -> Tensor:
        hidden = encoder_out + predictor_out
        logits: Tensor = self.linear(hidden if self.activation == "none" else getattr(torch, self.activation)(hidden))
        return logits


def _is_plain(module: Any, *kinds: type) -> bool:
    """Whether its weights say all that it does: no subclass, hook or wrapper, as adapters and pruning bring."""
    return type(module) in kinds and not (
        module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    )


def can_fuse(predictor: Any, joiner: Any) -> bool:
    if not (_is_plain(predictor, LSTMPredictor, StatelessPredictor) and _is_plain(joiner, LinearJoiner)):
        return False
    if isinstance(predictor, LSTMPredictor):
        has_usual_core = _is_plain(predictor.lstm, nn.LSTM) and not predictor.lstm.proj_size
    else:
        has_usual_core = predictor.convolution is None or _is_plain(predictor.convolution, nn.Conv1d)
    return (
        has_usual_core
        and _is_plain(predictor.embedding, nn.Embedding)
        and predictor.embedding.max_norm is None
        and _is_plain(predictor.projection, nn.Linear, nn.Identity)
        and _is_plain(joiner.linear, nn.Linear)
        and joiner.linear.weight.dtype != torch.float64
    )


def _dense(convolution: nn.Conv1d) -> Tensor:
    """Its weight as a matrix on the context's embeddings, oldest first, with zeros between the groups."""
    weight, groups = convolution.weight, convolution.groups
    same_group = torch.eye(groups, dtype=weight.dtype, device=weight.device)[:, None, None, :, None]
    return (weight.reshape(groups, -1, *weight.shape[1:]).mT[..., None, :] * same_group).reshape(len(weight), -1)


def network_of(predictor: Any, joiner: Any) -> Network:
    """The present weights of a pair that `can_fuse`, in the type of the joiner's."""
    like = joiner.linear.weight

    def converted(tensor: Tensor) -> Tensor:
        if tensor.device != like.device:
            raise ValueError(f"the predictor is on {tensor.device}, but the joiner is on {like.device}")
        return tensor if tensor.dtype == like.dtype else tensor.to(like.dtype)

    def linear(weight: Tensor, bias: Tensor | None, inputs: int, name: str) -> Linear:
        if weight.shape[1] != inputs:
            raise ValueError(f"{name} takes {weight.shape[1]} features, but the layer before it gives {inputs}")
        return Linear(converted(weight), like.new_zeros(weight.shape[0]) if bias is None else converted(bias))

    def identity(size: int) -> Linear:
        return Linear(torch.eye(size, dtype=like.dtype, device=like.device), like.new_zeros(size))

    embedding = converted(predictor.embedding.weight)
    size, layers, context, rectifies = embedding.shape[1], list[Linear](), 0, False
    if isinstance(predictor, LSTMPredictor):
        for weight_ih, weight_hh, *biases in predictor.lstm.all_weights:
            bias_ih, bias_hh = biases or (None, None)
            layers.append(linear(weight_ih, bias_ih, size, "lstm"))
            size = predictor.lstm.hidden_size
            layers.append(linear(weight_hh, bias_hh, size, "lstm"))
    elif (convolution := predictor.convolution) is not None:
        context, rectifies = convolution.kernel_size[0], True
        layers, size = (
            [linear(_dense(convolution), convolution.bias, context * size, "convolution")],
            convolution.out_channels,
        )
    else:
        layers, context = [identity(size)], 1
    last = predictor.projection
    projection = identity(size) if isinstance(last, nn.Identity) else linear(last.weight, last.bias, size, "projection")
    output = linear(like, joiner.linear.bias, projection.weight.shape[0], "the joiner")
    return Network(
        embedding, tuple(layers), context, rectifies, projection, ACTIVATIONS.index(joiner.activation), output
    )
