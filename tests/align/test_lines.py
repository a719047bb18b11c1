import math

import numpy as np
import pytest
import torch

import pathsum
from pathsum import kernels
from pathsum.kernels.lines import layout
from tests.reference import lines as reference

OPTIONS = {"separator": 1, "word_starts": (), "gap_penalty": 3.0, "word_gap_penalty": 4.0, "skip_lines": True}


def recording(rng, count, longest, vocabulary=9):
    """Lines, and noisy scores in which some of them are not said and other things are."""
    lines = [
        rng.integers(1, vocabulary, rng.integers(4, longest + 1) * (rng.random() < 0.9)).tolist() for _ in range(count)
    ]
    said = [0]
    for line in lines:
        said += rng.integers(0, vocabulary, rng.integers(0, 4)).tolist()
        for token in line * (rng.random() < 0.6):
            said += [token] * rng.integers(1, 3) + [0] * rng.integers(0, 2)
    scores = rng.normal(size=(len(said), vocabulary)) * 1.5 + 8 * np.eye(vocabulary)[said]
    return torch.tensor(scores).log_softmax(-1), lines


def frames_of(found):
    return [[(span.start, span.end) for span in line] for line in found.spans]


def check(scores, lines, device, blank=0, **options):
    options = OPTIONS | options
    found = pathsum.align_lines(scores.to(device), lines, blank, **options)
    graph = reference.Lines(scores.double().numpy(), lines, blank % scores.shape[1], **options)
    assert [found.score, graph.best_score(frames_of(found))] == pytest.approx([graph.best_score()] * 2, rel=1e-12)
    for line, own in zip(lines, found.spans, strict=True):
        assert [span.token for span in own] in ([], line)
    return found


def check_seed(seed, device, interpreted):
    rng = np.random.default_rng(seed)
    scores, lines = recording(rng, 4 if interpreted else 14, 8 if interpreted else 14)
    options = [{}, {"separator": None, "word_starts": (2, 5)}, {"gap_penalty": 5.0, "word_gap_penalty": 0.5}][seed % 3]
    check(scores.float() if seed % 2 else scores, lines, device, **options)
    if seed % 4 == 3:
        check(scores, lines[::4], device, skip_lines=False, **options)


def test_the_path_is_the_best_one(device, interpreted):
    for seed in range(4 if interpreted else 40):
        check_seed(seed, device, interpreted)


@pytest.mark.parametrize(("border_bytes", "parts"), [(1 << 30, 16), (3000, 2), (0, 3)])
def test_tiles_and_coarse_grids_change_nothing(device, interpreted, monkeypatch, border_bytes, parts):
    for seed in range(1 if interpreted else 10):
        with monkeypatch.context() as patch:
            rng = np.random.default_rng(seed)
            scores, lines = recording(rng, 5 if interpreted else 15, 8)
            # Lines that nobody says, so that one skip crosses several tiles. Whole numbers make ties.
            lines[2:2], scores = [[7, 7] * 5] * 4, scores.round().float()
            whole = check(scores, lines, device)
            backend = kernels.load("lines", device)
            for name, value in {"TILE_FRAMES": 8, "TILE_LANES": 16, "BORDER_BYTES": border_bytes}.items():
                patch.setattr(backend, name, value)
            patch.setattr(backend, "WINDOW", (3, 2), raising=False)
            patch.setattr(layout, "PARTS", parts)
            assert pathsum.align_lines(scores.to(device), lines, **OPTIONS) == whole
            assert not any(whole.spoken[2:6])
            patch.setattr(kernels, "backend", lambda device: "cpu")
            assert pathsum.align_lines(scores, lines, **OPTIONS) == whole


def test_a_long_recording_gives_the_cpus_path(gpu):
    scores, lines = recording(np.random.default_rng(0), 1500, 60, 32)
    expected = pathsum.align_lines(scores.float(), lines, **OPTIONS)
    assert 0.5 < np.mean(expected.spoken) < 0.7
    for _ in range(3):
        assert pathsum.align_lines(scores.float().to(gpu), lines, **OPTIONS) == expected


def test_threads_share_a_long_recording():
    scores, lines = recording(np.random.default_rng(0), 200, 40, 32)
    threads, found = torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        found.append(pathsum.align_lines(scores.float(), lines, **OPTIONS))
    torch.set_num_threads(threads)
    assert found[0] == found[1]
    assert found[0].score >= pathsum.align_lines(scores.float(), lines[::2], **OPTIONS).score


def test_without_gaps_or_skips_it_is_forced_alignment(device):
    scores = torch.randn(20, 5, device=device).round()
    scores[3, 1:] = -math.inf
    found = pathsum.align_lines(scores, [[1, 2, 2], [2, 3]], gap_penalty=1e9, word_gap_penalty=1e9, skip_lines=False)
    labels, picked = pathsum.forced_align(scores[None], [[1, 2, 2, 2, 3]])
    assert [span for line in frames_of(found) for span in line] == [
        (s.start, s.end) for s in pathsum.merge_tokens(labels[0], picked[0])
    ]
    assert torch.equal(found.scores, picked[0].double())


def said(*tokens):
    return (20 * torch.eye(6)[list(tokens)]).log_softmax(-1)


@pytest.mark.parametrize(
    ("tokens", "lines", "spans", "gaps"),
    [
        ((2, 0, 3), [[2], [3]], [[(0, 1)], [(2, 3)]], ()),
        ((2, 3), [[2], [3]], [[(0, 1)], [(1, 2)]], ()),
        ((5, 0, 5, 2, 0, 4, 4, 1, 0), [[3], [2], [], [3, 3]], [[], [(3, 4)], [], []], ((0, 3), (5, 7))),
        ((2, 1, 5, 0, 1, 4, 1, 3), [[2, 1, 3]], [[(0, 1), (1, 2), (7, 8)]], ((2, 6),)),
        ((4, 0), [], [], ((0, 1),)),
        ((), [[2]], [[]], ()),
    ],
    ids=["short lines", "no frame between", "unspoken and unwritten", "inside a line", "no text", "no frames"],
)
def test_known_answers(device, tokens, lines, spans, gaps):
    found = pathsum.align_lines(said(*tokens).to(device), lines, separator=1)
    assert (frames_of(found), found.gaps, found.spoken) == (spans, gaps, tuple(map(bool, spans)))
    assert all(span.score == pytest.approx(1) for line in found.spans for span in line)


def test_types_strides_and_a_last_blank(device, dtype):
    scores, lines = recording(np.random.default_rng(1), 3, 5)
    scores = scores.roll(-1, 1).to(dtype).t().contiguous().t()
    check(scores, [[token - 1 for token in line] for line in lines], device, blank=-1, separator=0)


def test_a_text_that_no_path_can_spell_still_gets_a_valid_path(device):
    scores = torch.tensor([[0, -math.inf, -math.inf]] * 4, device=device)
    assert pathsum.align_lines(scores, [[1], [2]]).spoken == (False, False)
    forced = pathsum.align_lines(scores, [torch.tensor([1, 1]), [2]], skip_lines=False)
    assert (frames_of(forced), forced.score) == ([[(0, 1), (2, 3)], [(3, 4)]], -math.inf)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lines": [[2], [3, 6]]}, r"lines\[1\]\[1\] is 6, but the vocabulary has 6"),
        ({"lines": [[0]]}, r"lines\[0\]\[0\] is 0, which is the blank"),
        ({"lines": [[1.5]]}, r"lines\[0\]\[0\] is 1.5"),
        ({"lines": [2, 3]}, r"lines\[0\] must be a list of labels"),
        ({"lines": ["ab"]}, r"lines\[0\] must be a tensor"),
        ({"lines": [[2, 2, 3]], "skip_lines": False}, "has 3 frames, but the lines need 4"),
        ({"separator": 0}, "separator is 0, which is the blank"),
        ({"word_starts": [-1]}, r"word_starts\[0\] is -1"),
        ({"gap_penalty": math.inf}, "gap_penalty is inf"),
        ({"word_gap_penalty": -1}, "word_gap_penalty is -1"),
        ({"log_probs": said(2)[None]}, "must be T×V"),
        ({"log_probs": said(2, 3).index_fill(0, torch.tensor(1), -math.inf)}, r"log_probs\[1\] holds"),
        ({"log_probs": said(2, 3).index_fill(1, torch.tensor(5), math.nan)}, r"log_probs\[0\] holds NaN"),
        ({"log_probs": said(2).expand(2**30, 6), "lines": [[2] * 9000]}, "split the recording"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pathsum.align_lines(**{"log_probs": said(2, 0, 3), "lines": [[2]]} | change)
