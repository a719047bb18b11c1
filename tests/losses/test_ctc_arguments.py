"""What CTC does with bad input."""

import pytest
import torch

import pathsum
from tests.tracing import compiled

GOOD = {"targets": [[1, 2], [1, 3]], "input_lengths": [3, 3], "target_lengths": [2, 2]}
BAD_VALUES = [
    ({"targets": [[1, 2], [1, 4]]}, r"targets\[1, 1\] is 4, but the vocabulary has 4 entries \(0 to 3\)"),
    ({"targets": [[1, 2], [1, -1]]}, r"targets\[1, 1\] is -1,"),
    ({"targets": [[1, 2], [2**32 + 1, 1]]}, r"targets\[1, 0\] is 4294967297,"),
    ({"targets": [[1, 2], [1.5, 1]]}, r"targets\[1, 0\] is 1.5,"),
    ({"targets": [[1, 2], [0, 1]]}, r"targets\[1, 0\] is 0, which is a blank"),
    ({"targets": [1, 2, 9, 1]}, r"targets\[2\] \(in utterance 1\) is 9,"),
    ({"input_lengths": [3, -2]}, r"input_lengths\[1\] is -2, but a length must be"),
    ({"input_lengths": [3, 2.5]}, r"input_lengths\[1\] is 2.5, but a length must be"),
    ({"input_lengths": [3, 2**32 + 3]}, r"input_lengths\[1\] is 4294967299, but the scores have 3 frames"),
    ({"target_lengths": [2, 3]}, r"target_lengths\[1\] is 3, but targets has room for 2 labels"),
    ({"target_lengths": [2, -(2**32)]}, r"target_lengths\[1\] is -4294967296,"),
]


@pytest.mark.parametrize(("change", "message"), BAD_VALUES)
def test_a_bad_value_is_named_or_gives_nan(device, change, message):
    scores = torch.randn(3, 2, 4, device=device, requires_grad=True)
    call = {name: torch.tensor(value, device=device) for name, value in (GOOD | change).items()}
    for function in (pathsum.ctc_loss, pathsum.ctc_occupancy):
        with pytest.raises(ValueError, match=message):
            function(scores, **call)
    losses = pathsum.ctc_loss(scores, **call, reduction="none", zero_infinity=True, validate=False)
    losses.sum().backward()
    assert losses.isnan().tolist() == [False, True]
    assert scores.grad[:, 0].isfinite().all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"log_probs": [[0.0]]}, TypeError, "log_probs must be a tensor"),
        ({"log_probs": torch.zeros(3, 2, 4, dtype=torch.long)}, TypeError, "log_probs must be float16"),
        ({"log_probs": torch.zeros(3)}, ValueError, "log_probs must be T×B×V or T×V"),
        ({"log_probs": torch.zeros(1).expand(2**30 + 1, 2, 4)}, ValueError, r"at most 2\*\*30"),
        ({"targets": [[1, 2]]}, ValueError, "targets must be 2×S"),
        ({"targets": [[1, 2], [1]]}, TypeError, "targets must be a tensor, or a regular list"),
        ({"targets": torch.ones(2, 2, dtype=torch.bool)}, TypeError, "targets must hold whole numbers"),
        ({"input_lengths": [3]}, ValueError, "input_lengths has 1 entries, but the batch has 2"),
        ({"target_lengths": None}, TypeError, "target_lengths must be a tensor"),
        ({"blank": 4}, ValueError, "blank is 4, but the vocabulary has 4"),
        ({"blank": -5}, ValueError, "blank is -5"),
        ({"blank": 0.5}, TypeError, "blank must be a whole number"),
        ({"reduction": "avg"}, ValueError, "reduction must be"),
    ],
)
def test_a_bad_shape_or_type_is_named(change, error, message):
    with pytest.raises(error, match=message):
        pathsum.ctc_loss(**{"log_probs": torch.zeros(3, 2, 4)} | GOOD | change)


@pytest.mark.parametrize("whole", [torch.uint8, torch.int16, torch.int32, torch.float16])
def test_whole_numbers_of_any_type(device, whole):
    scores = torch.randn(3, 2, 4, device=device)
    call = {name: torch.tensor(value).to(whole) for name, value in GOOD.items()}
    assert pathsum.ctc_loss(scores, **call) == pathsum.ctc_loss(scores, **GOOD)


@pytest.mark.parametrize("validate", [False, True])
def test_a_concatenated_target_far_longer_than_the_frames_has_no_path(device, validate):
    scores = torch.zeros(2, 2, 3, device=device)
    losses = pathsum.ctc_loss(scores, [1, 2] * 4 + [1], [2, 2], [8, 1], 0, "none", validate=validate)
    assert losses.exp().tolist() == pytest.approx([torch.inf, 1 / 3])


@pytest.mark.parametrize("mode", ["unvalidated", "compiled"])
def test_concatenated_targets_whose_lengths_do_not_add_up_make_every_loss_nan(device, mode):
    def losses(*call):
        return pathsum.ctc_loss(*call, reduction="none", zero_infinity=True, validate=mode == "compiled")

    call = torch.zeros(5, 2, 4, device=device), torch.tensor([1, 2, 3, 1], device=device), [5, 5]
    with pytest.raises(ValueError, match="target_lengths add up to 3, but targets holds 4 labels"):
        pathsum.ctc_loss(*call, [1, 2])
    function = compiled(losses, device, builds=False) if mode == "compiled" else losses
    for lengths in ([1, 2], [2, 3], [-1, 4], [5, -1], [5, 0], [2**63 - 1] * 2):
        assert function(*call, torch.tensor(lengths, device=device)).isnan().all()
    assert function(*call, torch.tensor([1, 3], device=device)).isfinite().all()
