"""The searches that `generate` calls in a patched model. What ours cannot do goes on to transformers' own."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import EosTokenCriteria, GenerationMixin, MaxLengthCriteria, SuppressTokensLogitsProcessor
from transformers.generation import GenerationMode
from transformers.models.parakeet.generation_parakeet import EncoderExhaustedCriteria

from pathsum.integrations.subclasses import subclass_with, unpatched_class
from pathsum.search import TransducerDecoder, huggingface


def has_usual_beam_search(model: object) -> bool:
    modes = getattr(model, "_supported_generation_modes", None) or [GenerationMode.BEAM_SEARCH]
    own = getattr(unpatched_class(model), "_beam_search", None)
    return own is GenerationMixin._beam_search and GenerationMode.BEAM_SEARCH in modes


def _new_searching(base: type) -> object:
    return object.__new__(searching_class(base))


@functools.cache
def searching_class(base: Any) -> type:
    @functools.wraps(base._beam_search)
    def beam_search(
        self: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any,
        synced_gpus: bool = False, **model_kwargs: Any,
    ) -> Any:  # fmt: skip
        call = self, input_ids, logits_processor, stopping_criteria, generation_config
        if huggingface.can_search(generation_config, synced_gpus):
            return huggingface.search(*call, **model_kwargs)
        return base._beam_search(*call, synced_gpus, **model_kwargs)

    return subclass_with(base, {"_beam_search": beam_search}, _new_searching)


def _is_plain_greedy(model: Any, input_ids: Tensor, processors: Any, criteria: Any, config: Any) -> bool:
    """TDT's generation config suppresses the durations' columns, which our search never takes for tokens."""
    usual_criteria = MaxLengthCriteria, EosTokenCriteria, EncoderExhaustedCriteria
    return (
        not config.do_sample
        and input_ids.shape[1] == 1
        and all(type(criterion) in usual_criteria for criterion in criteria)
        and all(
            type(each) is SuppressTokensLogitsProcessor
            and bool((each.suppress_tokens >= model.config.vocab_size).all())
            for each in processors
        )
        and len(set(input_ids[:, 0].tolist())) == 1
    )


def _as_generated(steps: list[list[tuple[int, int]]], criteria: Any, pad: int) -> Tensor:
    """B×steps×2. A row ends with an end token, or at the greatest length, and is then padded."""
    ends = {token for each in criteria if isinstance(each, EosTokenCriteria) for token in each.eos_token_id.tolist()}
    most = None if criteria.max_length is None else criteria.max_length - 1
    rows = [row[: next((i + 1 for i, (token, _) in enumerate(row) if token in ends), None)][:most] for row in steps]
    longest = max(1, *map(len, rows))
    return torch.from_numpy(np.array([row + [(pad, 0)] * (longest - len(row)) for row in rows], np.int64))


def transducer_sample(base: Any, decoder_for: Callable[..., TransducerDecoder]) -> Callable[..., Any]:
    """Parakeet's `_sample`, the loop of its greedy search."""

    @functools.wraps(base._sample)
    def sample(
        self: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any,
        synced_gpus: bool = False, streamer: Any = None, **model_kwargs: Any,
    ) -> Any:  # fmt: skip
        call = self, input_ids, logits_processor, stopping_criteria, generation_config
        if synced_gpus or streamer is not None or not _is_plain_greedy(*call):
            return base._sample(*call, synced_gpus, streamer, **model_kwargs)
        decoder = decoder_for(self, start_token=int(input_ids[0, 0]))
        stream = decoder.open(len(input_ids))
        stream.feed(model_kwargs["encoder_outputs"].pooler_output, model_kwargs["encoder_valid_lengths"])
        pad = generation_config._pad_token_tensor
        generated = _as_generated(stream.steps(), stopping_criteria, decoder.blank if pad is None else int(pad))
        tokens, durations = generated.to(input_ids.device).unbind(2)
        self._step_durations = list(durations.unbind(1))
        return torch.cat([input_ids, tokens], 1)

    return sample
