"""Parakeet's RNN-T and TDT: their search, and training them without their joiner's output.

transformers makes that output before it calls `loss_function`, so `forward` itself must change.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.parakeet.modeling_parakeet import ParakeetForRNNT, ParakeetRNNTOutput

from pathsum.integrations import losses
from pathsum.integrations.generation import transducer_sample
from pathsum.integrations.subclasses import subclass_with
from pathsum.losses.transducer.joint import joint_rnnt_loss
from pathsum.search import LinearJoiner, LSTMPredictor, TransducerDecoder

__all__ = ["decoder_for"]

ACTIVATIONS = {"relu": "relu", "tanh": "tanh", "sigmoid": "sigmoid", "linear": "none"}
"""transformers' names for those that the fused joiner has."""
_PROBE_SCALE = 256.0


def decoder_for(model: Any, **options: Any) -> TransducerDecoder:
    """The search for a `ParakeetForRNNT` or `ParakeetForTDT`, with any options of `TransducerDecoder`.

    It shares the model's weights, and takes `model.get_audio_features(...).pooler_output`.
    """
    found = (
        [each for each in model.modules() if isinstance(each, ParakeetForRNNT)] if isinstance(model, nn.Module) else []
    )
    if len(found) != 1:
        raise TypeError(f"model must be a ParakeetForRNNT or a ParakeetForTDT, not {type(model).__name__}")
    config, layers, joint = found[0].config, found[0].decoder, found[0].joint
    start = found[0].generation_config.decoder_start_token_id
    return TransducerDecoder(
        LSTMPredictor(layers.embedding, layers.lstm, layers.decoder_projector),
        LinearJoiner(joint.head, ACTIVATIONS[config.hidden_act]) if config.hidden_act in ACTIVATIONS else joint,
        blank=config.blank_token_id,
        durations=getattr(config, "durations", None),
        **{"max_symbols_per_frame": found[0].max_symbols_per_step, "start_token": start} | options,
    )


def _weight_and_bias(head: Any, like: Tensor) -> tuple[Tensor, Tensor | None]:
    """A layer with an adapter, such as LoRA's, is still affine, so its response to a basis gives its weight."""
    if type(head) is torch.nn.Linear:
        return head.weight, head.bias
    size, dtype = like.shape[-1], next(each.dtype for each in head.parameters() if each.is_floating_point())
    with torch.autocast(like.device.type, enabled=False):
        # The last row is zero. The scale keeps the bias from costing the weight any digits.
        response = head(_PROBE_SCALE * torch.eye(size + 1, size, dtype=dtype, device=like.device))
    return (response[:-1] - response[-1]).T / _PROBE_SCALE, response[-1]


def _forward_with_labels(
    model: Any,
    labels: Tensor,
    decoder_input_ids: Tensor | None = None,
    input_features: Tensor | None = None,
    attention_mask: Tensor | None = None,
    encoder_outputs: Any = None,
    return_dict: bool | None = None,
    **kwargs: Any,
) -> Any:
    if decoder_input_ids is None:
        raise ValueError("labels need decoder_input_ids: the blank, and then the labels")
    config, is_tdt = model.config, model.loss_function is losses.for_tdt
    encoded = encoder_outputs or model.get_audio_features(input_features, attention_mask, return_dict=True, **kwargs)
    encoder_out, predictor_out = encoded.pooler_output, model.decoder(decoder_input_ids)
    batch, frames, _ = encoder_out.shape
    lengths = [frames] * batch if encoded.attention_mask is None else encoded.attention_mask.sum(-1)
    label_lengths = (labels != (config.pad_token_id if is_tdt else config.blank_token_id)).sum(-1)
    each = joint_rnnt_loss(
        encoder_out,
        predictor_out,
        *_weight_and_bias(model.joint.head, encoder_out),
        labels,
        lengths,
        label_lengths,
        config.blank_token_id,
        "none",
        activation=ACTIVATIONS[config.hidden_act],
        durations=config.durations if is_tdt else None,
        sigma=kwargs.get("sigma", 0.0) if is_tdt else 0.0,
    )
    output = ParakeetRNNTOutput(
        loss=losses.reduce(each, label_lengths, kwargs.get("reduction", "mean" if is_tdt else "mean_volume")),
        last_hidden_state=encoded.last_hidden_state,
        pooler_output=encoder_out,
        hidden_states=encoded.hidden_states,
        attentions=encoded.attentions,
    )
    return output if (config.return_dict if return_dict is None else return_dict) else output.to_tuple()


def _new_fused(base: type) -> object:
    return object.__new__(fused_class(base))


@functools.cache
def fused_class(base: Any) -> type:
    """It keeps the signature of `forward`, which `Trainer` reads."""
    positional = list(inspect.signature(base.forward).parameters)[1:-1]

    @functools.wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(positional, args)) | kwargs  # noqa: B905 (torch 2.9 cannot compile `strict=False`)
        has_cache = bool(given.pop("decoder_cache", None)) | bool(given.pop("use_decoder_cache", None))
        # accelerate may still hold this function after `unpatch`.
        is_patched = self.loss_function is losses.for_rnnt or self.loss_function is losses.for_tdt
        if given.get("labels") is None or has_cache or not is_patched or self.config.hidden_act not in ACTIVATIONS:
            return base.forward(self, *args, **kwargs)
        return _forward_with_labels(self, **given)

    return subclass_with(base, {"forward": forward, "_sample": transducer_sample(base, decoder_for)}, _new_fused)
