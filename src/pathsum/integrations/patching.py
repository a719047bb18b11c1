"""`patch` and `unpatch`."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from pathsum._core.errors import needs_extra
from pathsum.integrations import losses
from pathsum.integrations.subclasses import unpatched_class

Model = TypeVar("Model", bound=torch.nn.Module)

_LOSSES: dict[str, Callable[..., torch.Tensor]] = {
    "ForCTC": losses.for_ctc,
    "ParakeetForRNNT": losses.for_rnnt,
    "ParakeetForTDT": losses.for_tdt,
}
"""By transformers' `loss_type`."""


def _known_models(model: torch.nn.Module) -> Iterator[tuple[Any, str, Callable[..., torch.Tensor]]]:
    """Each with its type of loss and transformers' own function. A subclass counts if it keeps `forward`."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    with needs_extra("speech"):
        import transformers
        from transformers.loss.loss_utils import LOSS_MAPPING
        from transformers.models.auto.modeling_auto import MODEL_FOR_CTC_MAPPING_NAMES
    if "ForCTC" not in LOSS_MAPPING:
        raise ImportError(f"pathsum.patch needs transformers 5.27 or later, not {transformers.__version__}")
    kinds = dict.fromkeys(MODEL_FOR_CTC_MAPPING_NAMES.values(), "ForCTC") | {name: name for name in list(_LOSSES)[1:]}
    for module in model.modules():
        owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
        if owner.__module__.startswith("transformers.") and (kind := kinds.get(owner.__name__)):
            yield module, kind, LOSS_MAPPING[kind]


def _text_models(model: torch.nn.Module) -> list[Any]:
    """Those whose `generate` has transformers' own beam search. Models for CTC may inherit one that they never use."""
    from pathsum.integrations.generation import has_usual_beam_search

    return [
        module
        for module in model.modules()
        if has_usual_beam_search(module) and not any(cls.__name__.endswith("ForCTC") for cls in type(module).__mro__)
    ]


def patch(model: Model) -> Model:
    """Make a transformers model compute its loss and search with pathsum, and return it. No other instance changes.

    It knows every `AutoModelForCTC` family, `ParakeetForRNNT` and `ParakeetForTDT`, also in a wrapper like PEFT's.
    Given labels, the last two then never make their joiner's output, so their result has no `logits`. Their
    `generate` runs `TransducerDecoder`, and that of a model for text runs its beam search as `hf_beam_search` does.

    Raises:
        ValueError: for any other model, or one whose loss has been changed.
    """
    found, text_models = list(_known_models(model)), _text_models(model)
    if not found and not text_models:
        raise ValueError(
            f"pathsum.patch does not know {type(model).__name__}: it takes transformers' models for CTC, "
            "ParakeetForRNNT and ParakeetForTDT, each with its own forward, and those that generate with beam search"
        )
    found = [(module, kind, own) for module, kind, own in found if module.loss_function is not _LOSSES[kind]]
    for module, kind, own in found:
        if module.loss_function is not own:
            raise ValueError(f"{type(module).__name__} has a loss_function of its own, which pathsum.patch would lose")
        if kind != "ForCTC" and "forward" in vars(module):
            raise ValueError(f"{type(module).__name__}'s forward is wrapped: patch it before accelerate prepares it")
    for module, kind, _ in found:
        module.loss_function = _LOSSES[kind]
        if kind != "ForCTC":
            from pathsum.integrations.parakeet import fused_class

            module.__class__ = fused_class(module.__class__)
    for module in text_models:
        from pathsum.integrations.generation import searching_class

        module.__class__ = searching_class(unpatched_class(module))
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, and return the model. One that is not patched stays as it is."""
    for module, kind, own in list(_known_models(model)):
        if module.loss_function is _LOSSES[kind]:
            module.loss_function = own
        module.__class__ = unpatched_class(module)
    for module in _text_models(model):
        module.__class__ = unpatched_class(module)
    return model
