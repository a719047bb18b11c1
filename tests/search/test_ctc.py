"""The prefix search by itself: scores, ties, times, batches, streams and arguments."""

import copy
import dataclasses
import gc
import math
import pickle
import tracemalloc

import numpy as np
import pytest
import torch

from pathsum.search import CTCDecoder, ctc, ctc_paths
from pathsum.text.vocabulary import Vocabulary
from tests.reference.prefix import prefix_search
from tests.spoken import log_likelihood, spoken

LABELS = ["", " ", "a", "b", "c"]


def random_scores(*shape, sharpness=2.0):
    return (sharpness * torch.randn(*shape)).log_softmax(-1)


def assert_like_reference(hypotheses, scores, blank, beam_size):
    expected = prefix_search(scores.double().cpu(), blank, beam_size)
    assert [each.tokens for each in hypotheses] == [tokens for tokens, _ in expected]
    np.testing.assert_allclose([each.score for each in hypotheses], [score for _, score in expected], atol=1e-5)


def test_a_wide_beam_scores_minus_the_ctc_loss(device):
    scores = random_scores(2, 4, 3, sharpness=12)
    for hypotheses, utterance in zip(CTCDecoder(["a", "", "b"]).decode(scores.to(device)), scores, strict=True):
        assert len(hypotheses) == 15
        assert sum(math.exp(each.score) for each in hypotheses) == pytest.approx(1)
        for each in hypotheses:
            assert each.score == pytest.approx(log_likelihood(utterance, each.tokens, 1), abs=1e-5)


@pytest.mark.filterwarnings("ignore:a beam_size above")
def test_a_very_wide_beam_tries_every_token(native):
    scores = random_scores(1, 2, 40, sharpness=10)
    (hypotheses,) = CTCDecoder(list(map(str, range(39))), beam_size=2000).decode(scores.to(native))
    assert len(hypotheses) == 1 + 39 + 39 * 38
    assert_like_reference(hypotheses, scores[0], 39, 2000)


@pytest.mark.slow
def test_every_type_gives_the_scores_of_its_values(device, dtype):
    scores = random_scores(1, 4, 3).to(dtype)
    for each in CTCDecoder(["", "a", "b"]).decode(scores.to(device))[0]:
        tolerance = 1e-12 if dtype == torch.float64 else 1e-5
        assert each.score == pytest.approx(log_likelihood(scores[0], each.tokens), abs=tolerance)


@pytest.mark.parametrize(("beam_size", "columns"), [(1, 5), (5, 40), (16, 5)])
def test_a_narrow_beam_is_the_textbooks(device, beam_size, columns):
    scores = random_scores(1, 9, columns)
    decoder = CTCDecoder(list(map(str, range(columns))), beam_size=beam_size, blank=-2)
    assert_like_reference(decoder.decode(scores.to(device))[0], scores[0], columns - 2, beam_size)


@pytest.mark.parametrize(
    ("beam_size", "columns"),
    [(8, 1025), pytest.param(24, 20, marks=pytest.mark.slow), pytest.param(100, 29, marks=pytest.mark.slow)],
)
def test_longer_searches_are_the_textbooks(native, beam_size, columns):
    scores = random_scores(2, 12 if columns > 100 else 60, columns, sharpness=4)
    found = CTCDecoder(list(map(str, range(columns))), beam_size=beam_size, blank=0).decode(scores.to(native))
    for hypotheses, utterance in zip(found, scores, strict=True):
        assert_like_reference(hypotheses, utterance, 0, beam_size)


def test_ties_go_to_staying_then_the_lower_token_then_the_earlier_prefix(device):
    scores = torch.full((1, 3, 5), math.log(0.2))
    decoder = CTCDecoder(LABELS, beam_size=7)
    assert [each.tokens for each in decoder.decode(scores[:, :1].to(device))[0]] == [[], [1], [2], [3], [4]]
    assert_like_reference(decoder.decode(scores.to(device))[0], scores[0], 0, 7)


def test_times_and_confidences_follow_the_likeliest_frames(device):
    scores = spoken(LABELS, "", {"a": 0.1, "": 0.9}, "a", "a", "", "a", " ", {"b": 0.6, "c": 0.4}, "b", "")
    best = CTCDecoder(LABELS).decode(scores.to(device))[0][0]
    assert (best.text, best.tokens, best.frames, best.durations) == ("aa b", [2, 2, 1, 3], [2, 5, 6, 7], [2, 1, 1, 2])
    assert best.confidences == pytest.approx([1, 1, 1, 0.6])
    assert best.words == [("aa", 2, 6, pytest.approx(1)), ("b", 7, 9, pytest.approx(0.6))]


@pytest.mark.slow_if_interpreted
def test_an_utterance_does_not_depend_on_its_batch_padding_or_strides(device):
    decoder, scores, lengths = CTCDecoder(LABELS), random_scores(5, 3, 5).to(device), [5, 0, 2]
    alone = [decoder.decode(scores[None, :length, b].contiguous())[0] for b, length in enumerate(lengths)]
    scores[:, 1] = scores[2:, 2] = math.nan
    assert decoder.decode(scores.transpose(0, 1), torch.tensor(lengths, device=device)) == alone
    assert decoder.decode(scores.permute(1, 2, 0).contiguous().mT.requires_grad_(), lengths) == alone
    assert [(each.text, each.score) for each in alone[1]] == [("", 0)]
    assert decoder.decode(scores[:0]) == []


def test_nan_and_no_path_give_one_empty_hypothesis(device):
    scores = random_scores(4, 3, 5)
    scores[0, 1, 4], scores[1, 1, 2], scores[2, 1] = math.nan, math.inf, -math.inf
    stream = CTCDecoder(LABELS).open(4)
    stream.advance(scores[:, :2].to(device))
    stream.advance(scores[:, 2:].to(device))
    *spoilt, whole = stream.finish()
    assert [(each.tokens, str(each.score)) for (each,) in spoilt] == [([], "nan"), ([], "nan"), ([], "-inf")]
    assert_like_reference(whole, scores[3], 0, 16)


def test_a_stream_gives_what_decode_gives_however_it_is_cut(device, monkeypatch):
    monkeypatch.setattr(ctc_paths, "SHORT", 2)
    scores = random_scores(2, 4, 5, sharpness=3).repeat_interleave(3, 1).to(device)
    decoder = CTCDecoder(LABELS, beam_size=6)
    expected, stream, done = decoder.decode(scores, [12, 9]), decoder.open(2), [0, 0]
    for lengths in [(1, 4), (0, 0), (4, 0), (1, 1), (6, 4)]:
        chunk = torch.nn.utils.rnn.pad_sequence([scores[b, done[b] :][: lengths[b]] for b in range(2)], True)
        so_far, done = stream.advance(chunk, lengths), np.add(done, lengths)
    assert stream.finish() == stream.finish() == so_far == expected
    with pytest.raises(ValueError, match="the stream is finished"):
        stream.advance(scores)
    monkeypatch.setattr(ctc, "CHUNK_FRAMES", 5)
    assert decoder.decode(scores, [12, 9]) == expected


def test_a_stream_holds_nothing_for_frames_without_tokens():
    stream, silence = CTCDecoder(LABELS).open(), spoken(LABELS, *[{"": 1 - 1e-9, "b": 1e-9}] * 50)
    stream.advance(random_scores(1, 500, 5))
    tracemalloc.start()
    held = []
    for _ in range(2):
        for _ in range(100):
            stream.advance(silence)
        gc.collect()
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[1] - held[0] < 50_000  # One word for each frame and slot would be 320,000.


def test_hypotheses_are_plain_values():
    best = CTCDecoder(LABELS).decode(random_scores(1, 9, 5))[0][0]
    assert pickle.loads(pickle.dumps(best)) == copy.deepcopy(best) == dataclasses.replace(best) == best
    assert best.text == " ".join(word.text for word in best.words)
    assert not hasattr(best, "token")


@pytest.mark.parametrize(
    ("tokens", "blank", "said", "text"),
    [
        (["<pad>", "<s>", "|", "A", "B"], 0, [3, 1, 4, 2, 2, 3], "AB A"),
        (["a", "b", " "], 3, [2, 0, 2, 1], "a b"),
        (["\u2581\u2047\u2581", "\u2581a", "b", "", "<pad>"], 3, [1, 2, 0, 1], "ab a"),
        (["[PAD]", "a", "##b"], 0, [1, 2, 1], "ab a"),
        (["<blk>", "\u0120a", "\u00c3", "\u00a9"], 0, [1, 2, 3, 1], "aé a"),
    ],
)
def test_tokens_are_read_as_models_write_them(tokens, blank, said, text):
    vocabulary = CTCDecoder(tokens).vocabulary
    assert (vocabulary.blank, vocabulary.text(said)) == (blank, text)
    assert CTCDecoder(vocabulary).vocabulary is vocabulary


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: CTCDecoder({"a": 1}), TypeError, "tokens must be a list with a string for each column"),
        (lambda: CTCDecoder(["a", None]), TypeError, r"tokens\[1\] must be a string"),
        (lambda: CTCDecoder([]), ValueError, "the number of tokens is 0"),
        (lambda: CTCDecoder(LABELS, blank=9), ValueError, "blank is 9"),
        (lambda: CTCDecoder(Vocabulary(("", "a"), 0, None), blank=1), ValueError, "that of the vocabulary is 0"),
        (lambda: CTCDecoder(LABELS, beam_size=0), ValueError, "beam_size is 0"),
        (lambda: CTCDecoder(LABELS, 16), TypeError, "lm must be an NgramLM or its file"),
        (lambda: CTCDecoder(LABELS, lm_weight=math.nan), ValueError, "lm_weight is nan"),
        (lambda: CTCDecoder(LABELS, beam_threshold=-1), ValueError, "beam_threshold is -1"),
        (lambda: CTCDecoder(LABELS).decode(torch.zeros(3, 5)), ValueError, "log_probs must be B×T×V"),
        (lambda: CTCDecoder(LABELS).decode(torch.zeros(1, 3, 6)), ValueError, "has 6 columns, but there are 5 tokens"),
        (lambda: CTCDecoder(LABELS).decode(torch.zeros(1, 3, 5), [4]), ValueError, r"lengths\[0\] is 4"),
        (lambda: CTCDecoder(LABELS).open(2).advance(torch.zeros(1, 3, 5)), ValueError, "but the stream has 2"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
