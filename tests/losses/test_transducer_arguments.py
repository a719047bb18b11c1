"""What the transducers do with bad input."""

import math

import pytest
import torch

import pathsum
from tests.lattices import loss_of

GOOD = {"targets": [[1, 2, 0], [1, 3, 0]], "frames": [3, 3], "labels": [2, 2]}
ZEROS = torch.zeros(2, 3, 3, 6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": [[1, 2], [1, 6]]}, r"targets\[1, 1\] is 6, but the vocabulary has 6 entries"),
        ({"targets": [[1, 2], [-1, 1]]}, r"targets\[1, 0\] is -1,"),
        ({"targets": [[1, 2], [1, 5]]}, r"targets\[1, 1\] is 5, which is a blank"),
        ({"big_blanks": (2, 3)}, r"targets\[1, 1\] is 3, which is a blank"),
        ({"durations": (0, 1, 2), "blank": 0}, r"targets\[1, 1\] is 3, but the vocabulary has 3 entries"),
        ({"frames": [3, 4]}, r"logit_lengths\[1\] is 4, but the scores have 3 frames"),
        ({"frames": [3, -(2**32)]}, r"logit_lengths\[1\]"),
        ({"labels": [2, 3]}, r"target_lengths\[1\] is 3, but the third axis of logits \(U\+1 = 3\)"),
        ({"targets": [[1], [1]], "labels": [1, 2]}, "targets has room for 1 labels"),
    ],
)
def test_a_bad_value_is_named_or_gives_nan(device, change, message):
    logits = torch.randn(2, 3, 3, 6, device=device, requires_grad=True)
    with pytest.raises(ValueError, match=message):
        loss_of(logits, **GOOD | change)
    losses = loss_of(logits, **GOOD | change, reduction="none", validate=False)
    losses.sum().backward()
    assert losses.isnan().tolist() == [False, True]
    assert logits.grad[0].isfinite().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logits": torch.zeros(2, 3, 6)}, r"logits must be B×T×\(U\+1\)×V"),
        ({"logits": torch.zeros(2, 3, 0, 6)}, r"U\+1 at least 1"),
        ({"targets": [1, 2, 1, 3]}, "targets must be 2×S"),
        ({"frames": [3]}, "logit_lengths has 1 entries"),
        ({"blank": 6}, "blank is 6"),
        ({"blank": 4, "durations": (0, 1)}, "blank is 4, but the vocabulary has 4"),
        ({"blank": 1, "big_blanks": (2, 4)}, "no room below it"),
        ({"big_blanks": (2, 1)}, r"big_blank_durations\[1\] is 1, but must be from 2 to 64"),
        ({"big_blanks": (65,)}, "from 2 to 64"),
        ({"big_blanks": 2}, "must be a list"),
        ({"durations": (0, -1)}, r"durations\[1\] is -1"),
        ({"durations": (0, 1.5)}, r"durations\[1\] must be a whole number"),
        ({"durations": (1, 1)}, "holds 1 twice"),
        ({"durations": (0,)}, "one must be above 0"),
        ({"durations": ()}, "one must be above 0"),
        ({"durations": range(6)}, "leaves no tokens"),
        ({"durations": range(17)}, "at most 16"),
        ({"durations": (1,), "logits": (ZEROS,)}, r"a tensor or \(token_logits, duration_logits\), but has 1"),
        ({"durations": (1,), "logits": (ZEROS[0], ZEROS)}, "token_logits must be B×T"),
        ({"durations": (1,), "logits": (ZEROS, None)}, "duration_logits must be a tensor"),
        ({"durations": (1,), "logits": (ZEROS, ZEROS)}, "duration_logits must be 2×3×3×1, with a column for each"),
        ({"durations": (1,), "logits": (ZEROS, ZEROS[..., :1].half())}, "duration_logits is torch.float16 on cpu, but"),
        ({"logits": (ZEROS, ZEROS)}, "logits must be a tensor, not tuple"),
        ({"durations": (1,), "sigma": math.nan}, "sigma is nan"),
        ({"delay_penalty": -0.1}, "delay_penalty is -0.1, but must be finite, and 0 or more"),
        ({"fastemit_lambda": math.inf}, "fastemit_lambda is inf"),
        ({"clamp": None}, "clamp must be a number"),
        ({"reduction": "mean_batch"}, "reduction must be"),
    ],
)
def test_a_bad_shape_or_option_is_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        loss_of(**{"logits": ZEROS} | GOOD | change)


def test_alignment_checks_its_targets_too(device):
    call = (torch.zeros(2, 3, 3, 3, device=device), [[0, 1], [0, 2]], [3, 3], [2, 2], -1)
    with pytest.raises(ValueError, match="which is a blank"):
        pathsum.rnnt_align(*call)
    assert pathsum.rnnt_align(*call, validate=False).tolist() == [[0, 0], [-1, -1]]


def test_the_blank_is_asked_for_where_no_peer_fixes_it():
    zeros, call = torch.zeros(1, 2, 4), ([[1]], [2], [1])
    for without_blank in [
        lambda: pathsum.simple_rnnt_loss(zeros, zeros, *call),
        lambda: pathsum.pruned_rnnt_loss(torch.zeros(1, 2, 2, 4), [[1]], [[[0, 1]] * 2], *call[1:]),
        lambda: pathsum.joint_rnnt_loss(zeros, zeros, torch.zeros(3, 4), None, *call),
        lambda: pathsum.rnnt_align(torch.zeros(1, 2, 2, 4), *call),
        lambda: pathsum.nn.JointRNNTLoss(4, 3),
    ]:
        with pytest.raises(TypeError, match="'blank'"):
            without_blank()
    with pytest.raises(ValueError, match=r"targets\[0, 0\] is 1, which is a blank"):
        pathsum.simple_rnnt_loss(zeros, zeros, *call, blank=1)
