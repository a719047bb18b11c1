"""Small random transducers for the search, and their comparison with the reference."""

import copy
import functools
from collections import namedtuple

import pytest
import torch
from torch import nn

from pathsum.search import LinearJoiner, LSTMPredictor, StatelessPredictor, TransducerDecoder
from tests.reference import transducer_search as reference

WIDTH = 16
VARIANTS = {"rnnt": {}, "multiblank": {"big_blank_durations": (2, 3)}, "tdt": {"durations": (1, 0, 3)}}


def predictor_of(kind, tokens):
    """Their sizes fit no tile."""
    if kind == "lstm":
        return LSTMPredictor(nn.Embedding(tokens, 24), nn.LSTM(24, 8, 2), nn.Linear(8, WIDTH))
    if kind == "bare lstm":
        return LSTMPredictor(nn.Embedding(tokens, 5), nn.LSTM(5, WIDTH, bias=False, batch_first=True))
    if kind == "stateless":
        return StatelessPredictor(nn.Embedding(tokens, 6), nn.Conv1d(6, 9, 3, groups=3), nn.Linear(9, WIDTH))
    return StatelessPredictor(nn.Embedding(tokens, WIDTH))


class Transducer(namedtuple("Transducer", "predictor joiner blank options")):
    def decoder(self, is_fused=True, **options):
        joiner = self.joiner if is_fused else lambda *sides: self.joiner(*sides)
        decoder = TransducerDecoder(self.predictor, joiner, blank=self.blank, **self.options | options)
        assert decoder.is_fused == is_fused
        return decoder

    def reference(self, frames):
        predictor, joiner = (copy.deepcopy(module).cpu().double().requires_grad_(False) for module in self[:2])
        frames = frames.cpu().double()

        @functools.cache
        def predicted(tokens):
            return predictor(torch.tensor([self.blank, *tokens][-1:]), predicted(tokens[:-1])[1] if tokens else None)

        return reference.Model(
            lambda tokens, frame: joiner(frames[frame], predicted(tokens)[0][0]).numpy(), len(frames), self.blank,
            *(self.options.get(name, ()) for name in ("big_blank_durations", "durations")),
            self.options["max_symbols_per_frame"],
        )  # fmt: skip


def small(
    device, variant="rnnt", predictor="lstm", tokens=21, blank=None, activation="tanh", blank_bias=3.0, **options
):
    """About half of its steps are blanks, and its predictor matters."""
    options, blank = {"max_symbols_per_frame": 2} | VARIANTS[variant] | options, tokens - 1 if blank is None else blank
    modules = (
        predictor_of(predictor, tokens),
        LinearJoiner(nn.Linear(WIDTH, tokens + len(options.get("durations", ()))), activation),
    )
    with torch.no_grad():
        for parameter in nn.ModuleList(modules).parameters():
            parameter.normal_(0, 0.5)
        modules[1].linear.bias[blank] += blank_bias
    return Transducer(*(module.to(device) for module in modules), blank, options)


def frames_for(lengths, device):
    """Their padding is NaN."""
    rows = [torch.randn(length, WIDTH) for length in lengths]
    return nn.utils.rnn.pad_sequence(rows, True, torch.nan).to(device)


def assert_same(found, expected):
    assert [each.tokens for each in found] == [list(path.tokens) for path in expected]
    for each, path in zip(found, expected, strict=True):
        assert (each.frames, each.durations) == (list(path.frames), list(path.durations))
        assert each.confidences == pytest.approx(list(path.confidences), rel=1e-4)
        assert each.score == pytest.approx(path.score, rel=1e-5, abs=1e-4)
