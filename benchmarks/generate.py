"""Hugging Face's `generate` with the hook and without. The models have real sizes and random weights."""

import time

import torch

from benchmarks.measure import require
from benchmarks.peers import transformers
from pathsum.search import hf_beam_search

SHAPE = "sentences, beams, tokens"
CASES = ["t5-small", "distilgpt2"]


def _model(case):
    library = transformers()
    if case == "t5-small":
        return library.T5ForConditionalGeneration(library.T5Config(decoder_start_token_id=0))
    return library.GPT2LMHeadModel(library.GPT2Config(n_layer=6, initializer_range=0.05))


def _search_share(model, call, on_gpu):
    """The share of a call that is spent after and between the decoder's forward passes."""

    def now():
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    marks = []
    with (
        model.register_forward_pre_hook(lambda *_: marks.append(now())),
        model.register_forward_hook(lambda *_: marks.append(now())),
    ):
        start = now()
        call()
        marks.append(now())
    return (sum(marks[2::2]) - sum(marks[1::2])) / (marks[-1] - start)


def run(meter, case):
    if not transformers():
        return None
    batch, beams, length = shape = (32, 5, 32) if meter.on_gpu else (2, 5, 16)
    with meter.device:
        model, prompts = _model(case).eval(), torch.randint(2, 30_000, (batch, 16))
    options = {"num_beams": beams, "max_new_tokens": length, "eos_token_id": 1, "pad_token_id": 0}
    calls = {
        "pathsum": lambda: model.generate(prompts, custom_generate=hf_beam_search, **options),
        "transformers": lambda: model.generate(prompts, **options),
    }
    require(torch.equal(*(call() for call in calls.values())), f"the sequences of {case}")
    row = meter.row(case, shape, None, calls)
    for name, call in calls.items():
        row["results"][name]["search_share"] = sorted(_search_share(model, call, meter.on_gpu) for _ in range(3))[1]
    return row
