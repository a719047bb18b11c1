"""Beam search for Hugging Face's `generate`. It uses transformers' private methods."""

import dataclasses
import inspect
from typing import Any

import torch
from torch import Tensor

from pathsum._core.errors import needs_extra
from pathsum.kernels.topk.layout import Successors
from pathsum.search.state import BeamState, NBest
from pathsum.search.step import beam_step

MIN_VERSION, VERSION_LIMIT = (5, 17), (6, 0)
NO_SCORE = -1e9
"""The score that transformers gives to a beam or hypothesis that does not exist."""


def _generation() -> Any:
    with needs_extra("speech"):
        import transformers
        from transformers.generation import utils
    if not MIN_VERSION <= tuple(map(int, transformers.__version__.split(".")[:2])) < VERSION_LIMIT:
        raise RuntimeError(f"hf_beam_search needs transformers from 5.17 and below 6, not {transformers.__version__}")
    return utils


def _withheld_options(generation: Any, model: Any) -> dict[str, Any]:
    """The options that `generate` gives to its own decoding methods, but drops for a hook.

    Only its frame still has them. Ignored, they would leave a streamer's reader, or the other GPUs, waiting for ever.
    """
    code, frame = inspect.unwrap(generation.GenerationMixin.generate).__code__, inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    arguments = {} if frame is None else frame.f_locals
    withheld = {name: arguments.get(name) for name in ("synced_gpus", "assistant_model", "streamer")}
    return dict(model._extract_generation_mode_kwargs(None, {}, **withheld))


class _Decoder:
    """A model with its inputs and its cache, one token at a time."""

    def __init__(self, generation: Any, model: Any, config: Any, inputs: dict[str, Any]) -> None:
        self.generation = generation
        self.model, self.config, self.inputs, self.started = model, config, inputs, False

    @property
    def cache_name(self) -> str | None:
        return next((name for name in self.generation.ALL_CACHE_NAMES if self.inputs.get(name) is not None), None)

    def run(self, rows: Tensor) -> Any:
        model = self.model
        if self.started:
            new_tokens = 1 if self.inputs["use_cache"] else None
            outputs = model(
                **model.prepare_inputs_for_generation(rows, next_sequence_length=new_tokens, **self.inputs),
                return_dict=True,
            )
        else:
            outputs = model._prefill(rows, self.config, self.inputs, is_first_iteration=not self.config.is_assistant)
        self.started = True
        self.inputs = model._update_model_kwargs_for_generation(outputs, self.inputs, model.config.is_encoder_decoder)
        return outputs

    def reorder(self, origins: Tensor) -> None:
        if name := self.cache_name:
            if hasattr(self.model, "_reorder_cache"):
                self.inputs[name] = self.model._reorder_cache(self.inputs[name], origins)
            elif hasattr(self.inputs[name], "reorder_cache"):
                self.inputs[name].reorder_cache(origins)
            else:
                raise ValueError(f"{type(self.model).__name__}'s cache cannot be reordered, which beam search needs")


def _requested_outputs(config: Any, encoder_decoder: bool) -> dict[str, list[Any]]:
    """An empty list for each field of the result that grows with every step."""
    prefix = "decoder_" if encoder_decoder else ""
    requested = {
        "scores": config.output_scores,
        "logits": config.output_logits,
        f"{prefix}attentions": config.output_attentions,
        "cross_attentions": config.output_attentions and encoder_decoder,
        f"{prefix}hidden_states": config.output_hidden_states,
    }
    return {name: [] for name, is_requested in requested.items() if is_requested and config.return_dict_in_generate}


def _successors(logits: Tensor, beams: BeamState, k: int, processors: Any, record: dict[str, list[Any]]) -> Successors:
    """Processors, and a record of the scores, need the whole log-softmax; otherwise it is never made."""
    if "logits" in record:
        record["logits"].append(logits.to(torch.float32, copy=True))
    needs_log_probs = bool(processors) or "scores" in record
    if needs_log_probs:
        logits = processors(beams.rows, logits.log_softmax(-1, dtype=torch.float32))
        record.get("scores", []).append(logits)
    elif logits.dtype == torch.float64:
        logits = logits.float()
    return beam_step(logits.unflatten(0, beams.scores.shape), beams.scores, k, normalize=not needs_log_probs)


def _sequences(nbest: NBest, prompts: Tensor, size: int, config: Any) -> dict[str, Tensor]:
    ends = config._eos_token_tensor
    pad = -1 if ends is None else int(config._pad_token_tensor or ends[0])
    longest, count = int(nbest.lengths.max()), nbest.lengths.shape[1]
    live = torch.arange(longest, device="cpu") < nbest.lengths[..., None]
    rows = nbest.steps.beams[..., :longest] + size * torch.arange(len(live), device="cpu")[:, None, None]
    tokens, origins, scores = (
        part.flatten(0, 1).to(prompts.device)
        for part in (
            nbest.steps.tokens[..., :longest].where(live, pad),
            rows.where(live, -1).int(),
            nbest.scores.where(nbest.lengths > 0, NO_SCORE),
        )
    )
    sequences = torch.cat([prompts[::size].repeat_interleave(count, 0), tokens], 1)
    return {"sequences": sequences, "beam_indices": origins} | (
        {"sequences_scores": scores} if config.output_scores else {}
    )


def _output(decoder: _Decoder, fields: dict[str, Any]) -> Any:
    config, kind = decoder.config, decoder.generation.GenerateBeamDecoderOnlyOutput
    if decoder.model.config.is_encoder_decoder:
        kind, encoded = decoder.generation.GenerateBeamEncoderDecoderOutput, decoder.inputs["encoder_outputs"]
        fields["encoder_attentions"] = encoded.get("attentions") if config.output_attentions else None
        fields["encoder_hidden_states"] = encoded.get("hidden_states") if config.output_hidden_states else None
    if name := decoder.cache_name:
        has_cache = "cache" in [field.name for field in dataclasses.fields(kind)]  # 5.17 calls it past_key_values.
        fields["cache" if has_cache else "past_key_values"] = decoder.inputs[name]
    return kind(**fields)


def hf_beam_search(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> Any:
    """Pass this as `model.generate(..., custom_generate=hf_beam_search)`. It returns what `generate` does.

    Greedy search, sampling, beam sampling and `synced_gpus` go on to transformers' own methods.
    """
    config, generation = generation_config, _generation()
    mode, options = config.get_generation_mode(), _withheld_options(generation, model)
    method = generation.GENERATION_MODES_MAPPING[mode]
    if "assistant_model" in options or method not in ("_sample", "_beam_search"):
        name = "assistant_model" if "assistant_model" in options else mode.value
        raise ValueError(f"hf_beam_search does not support {name}: leave custom_generate out")
    if "streamer" in options and config.num_beams > 1:
        raise ValueError("streamer cannot be used with beam search: set num_beams to 1")
    if not can_search(config, options.get("synced_gpus", False)):
        return getattr(model, method)(input_ids, logits_processor, stopping_criteria, config, **options, **model_kwargs)
    return search(model, input_ids, logits_processor, stopping_criteria, config, **model_kwargs)


def can_search(config: Any, synced_gpus: bool) -> bool:
    is_beam_search = config.get_generation_mode() == _generation().GenerationMode.BEAM_SEARCH
    return is_beam_search and not config.low_memory and not synced_gpus


def search(
    model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, config: Any, /, **model_kwargs: Any
) -> Any:
    """In place of transformers' `_beam_search`."""
    size, ends, device = config.num_beams, config._eos_token_tensor, input_ids.device
    scores = torch.zeros(len(input_ids) // size, size, dtype=torch.float32, device=device)
    scores[:, 1:] = NO_SCORE
    beams = BeamState(input_ids, scores, size, config.length_penalty, config.early_stopping is True)
    k = size * (1 + max(1, 0 if ends is None else len(ends)))
    decoder = _Decoder(_generation(), model, config, model_kwargs)
    record = _requested_outputs(config, model.config.is_encoder_decoder)
    assume_max_length = config.early_stopping == "never" and config.length_penalty > 0
    while not (beams.history and beams.is_done()):
        outputs = decoder.run(beams.rows)
        for name in record.keys() - {"scores", "logits"}:
            record[name].append(getattr(outputs, name))
        successors = _successors(outputs.logits[:, -1].to(device), beams, k, logits_processor, record)
        del outputs
        so_far = tuple(record["scores"]) if "scores" in record else None
        ended = stopping_criteria(beams.extended(*successors[1:])[0], so_far).view(-1, k)
        horizon = config.max_length - input_ids.shape[1] if assume_max_length else len(beams.history) + 1
        decoder.reorder(beams.advance(successors, ended, horizon))
    fields = _sequences(beams.nbest(config.num_return_sequences), input_ids, size, config)
    if not config.return_dict_in_generate:
        return fields["sequences"]
    return _output(decoder, fields | {name: tuple(steps) for name, steps in record.items()})
