"""transformers' speech pipeline, with `CTCDecoder` in place of pyctcdecode."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from numpy.typing import NDArray

from pathsum._core import checks
from pathsum.kernels.prefix.layout import MAX_BEAM_SIZE
from pathsum.search.ctc import CTCDecoder
from pathsum.search.fusion import LanguageModel
from pathsum.search.phrases import Phrases, phrase_lists
from pathsum.text.vocabulary import Vocabulary

Pipeline = TypeVar("Pipeline")


class Beam(NamedTuple):
    """The first fields of pyctcdecode's result, which the pipeline reads by position."""

    text: str
    lm_state: None
    word_frames: list[tuple[str, tuple[int, int]]]


@dataclasses.dataclass(frozen=True)
class PipelineDecoder:
    """What the pipeline calls."""

    decoder: CTCDecoder
    boost: Phrases | None
    frame_scale: int
    """A frame's length, in the units that the pipeline takes for frames."""

    def decode_beams(
        self,
        logits: NDArray[Any],
        beam_width: int | None = None,
        hotwords: Iterable[str] | None = None,
        hotword_weight: float | None = None,
    ) -> list[Beam]:
        """The best hypothesis for T×V logits. The other arguments are the call's `decoder_kwargs`."""
        decoder, boost = self.decoder, self.boost if hotwords is None else hotwords
        if beam_width is not None:
            decoder = copy.copy(decoder)
            decoder.beam_size = checks.int_in_range("beam_width", beam_width, 1, MAX_BEAM_SIZE)
        if hotword_weight is not None:
            boost = {phrase: hotword_weight for each in phrase_lists(boost, 1)[0] for phrase in each.phrases}
        best = decoder.decode(torch.from_numpy(logits).log_softmax(-1)[None], boost=boost)[0][0]
        spans = [(word.text, (word.start * self.frame_scale, word.end * self.frame_scale)) for word in best.words]
        return [Beam(best.text, None, spans)]


def _frame_scale(config: Any, features: Any) -> int:
    """Parakeet's configuration does not state a frame's samples, and the pipeline then takes it for one sample."""
    if hasattr(config, "inputs_to_logits_ratio") or not config.model_type.startswith("parakeet"):
        return 1
    return int(config.encoder_config.subsampling_factor * features.hop_length)


def _vocabulary(tokenizer: Any, config: Any) -> Vocabulary:
    """A tokenizer may have more tokens than the model has columns, or fewer."""
    names = {column: name for name, column in tokenizer.get_vocab().items()}
    separator = getattr(tokenizer, "word_delimiter_token", None)
    tokens = [" " if names.get(i, "") == separator else names.get(i, "") for i in range(config.vocab_size)]
    if getattr(tokenizer, "do_lower_case", False):
        tokens = list(map(str.lower, tokens))
    return Vocabulary.from_tokens(tokens, config.pad_token_id)


def patch_pipeline(
    pipeline: Pipeline, lm: LanguageModel | None = None, *, boost: Phrases | None = None, **options: Any
) -> Pipeline:
    """Make a CTC model's "automatic-speech-recognition" pipeline decode with `CTCDecoder`, and return it.

    `lm` and `options` are `CTCDecoder`'s. A call's `decoder_kwargs` may hold pyctcdecode's `beam_width`, `hotwords`
    (in place of `boost`) and `hotword_weight`.
    """
    speech: Any = pipeline
    if (kind := getattr(speech, "type", None)) not in ("ctc", "ctc_with_lm"):
        given = f"one of {type(speech.model).__name__}" if isinstance(kind, str) else type(speech).__name__
        raise TypeError(f"pipeline must be transformers' speech pipeline of a CTC model, not {given}")
    if lm is None and kind == "ctc_with_lm" and not isinstance(speech.decoder, PipelineDecoder):
        raise ValueError("the pipeline has pyctcdecode's language model, which would be lost: give its ARPA file as lm")
    decoder = CTCDecoder(_vocabulary(speech.tokenizer, speech.model.config), lm, **options)
    boost = list(boost) if isinstance(boost, Iterator) else boost
    decoder.open(1, boost)  # A bad phrase is an error now.
    speech.decoder = PipelineDecoder(decoder, boost, _frame_scale(speech.model.config, speech.feature_extractor))
    speech.type = "ctc_with_lm"
    return pipeline
