import pytest
import torch

from pathsum import TokenSpan, merge_tokens


def test_runs_become_spans():
    spans = merge_tokens(torch.tensor([0, 0, 3, 0, 1, 1, 1, -1]), torch.arange(8.0), blank=3)
    assert spans == [TokenSpan(0, 0, 2, 0.5), TokenSpan(0, 3, 4, 3.0), TokenSpan(1, 4, 7, 5.0)]
    assert [len(span) for span in spans] == [2, 1, 3]


def test_a_score_of_minus_infinity_stays_in_its_span():
    spans = merge_tokens(torch.tensor([1, 2]), torch.tensor([-torch.inf, -1.0]).half())
    assert [span.score for span in spans] == [-torch.inf, -1.0]


def test_torchaudios_keywords_and_assigning_to_a_span():
    (span,) = merge_tokens(tokens=torch.tensor([0, 2, 2]), scores=torch.ones(3), blank=0)
    span.start, span.end = span.start + 10, span.end + 20
    assert span == TokenSpan(token=2, start=11, end=23, score=1.0)


def test_no_frames():
    assert merge_tokens(torch.zeros(0, dtype=torch.long), torch.zeros(0)) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ((torch.ones(1, 2).long(), torch.ones(1, 2)), "one utterance's"),
        ((torch.ones(2).long(), torch.ones(3)), "one utterance's"),
        ((torch.ones(2), torch.ones(2)), "integers"),
        (([1], [1.0]), "must be tensors"),
        ((torch.ones(2).long(), torch.ones(2), -1), "count it from the start"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        merge_tokens(*call)
