"""Alignment of a real model's scores."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import pathsum
from tests.clips import SILLY, read_clips, read_tokens
from tests.reference import ctc as reference


@pytest.fixture
def speech(shared, interpreted):
    """Each clip with its scores and target."""
    emissions, tokens = np.load(shared / "speech" / "emissions.npz"), read_tokens(shared)
    return [
        (clip, torch.tensor(emissions[name]), torch.tensor([tokens[c] for c in clip.text.replace(" ", "|")]))
        for name, clip in read_clips(shared).items()
        if name == SILLY or not interpreted
    ]


def align(scores, targets, device):
    padded = pad_sequence(scores, True).to(device), pad_sequence(targets, True)
    labels, picked = pathsum.forced_align(*padded, [len(x) for x in scores], [len(y) for y in targets])
    return labels.cpu(), picked.cpu()


def word_spans(labels, scores):
    words = itertools.groupby(pathsum.merge_tokens(labels, scores), lambda span: span.token == 4)
    letters = [list(spans) for is_separator, spans in words if not is_separator]
    return [(spans[0].start, spans[-1].end) for spans in letters]


def test_scores_and_word_times_are_the_expected_ones(device, speech):
    clips, scores, targets = zip(*speech, strict=True)
    for clip, labels, picked in zip(clips, *align(scores, targets, device), strict=True):
        assert picked.double().sum().item() == pytest.approx(clip.score, abs=1e-6)
        assert word_spans(labels, picked) == clip.spans


def test_scores_rounded_to_whole_numbers_still_give_a_best_path(device, speech):
    _, scores, targets = zip(*speech, strict=True)
    scores = [x.round() for x in scores]
    best = [reference.best_path(x.double().numpy(), y.numpy(), 0)[0] for x, y in zip(scores, targets, strict=True)]
    assert align(scores, targets, device)[1].sum(1).tolist() == best


@pytest.mark.slow
def test_two_hours_keep_each_clips_times(native, speech):
    separator, laps = torch.tensor([4]), 26
    scores = torch.cat([x for _, x, _ in speech] * laps)
    target = torch.cat([part for _, _, y in speech for part in (y, separator)] * laps)[:-1]
    labels, picked = align([scores], [target], native)
    offsets = np.cumsum([0] + [len(x) for _, x, _ in speech])
    alone = [offset + start for offset, (clip, _, _) in zip(offsets, speech, strict=False) for start, _ in clip.spans]
    starts = np.array(word_spans(labels[0], picked[0]))[:, 0].reshape(laps, -1) - offsets[-1] * np.arange(laps)[:, None]
    assert (starts == starts[0]).all()
    # One word moves to make room for the separator that joins two clips.
    assert (starts[0] != alone).sum() == 1
