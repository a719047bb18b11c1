"""The CTC search's defaults, on wav2vec 2.0's scores of real speech with a real trigram."""

import pytest

from benchmarks import ctc_clips, ctc_errors
from pathsum.search import CTCDecoder

pytestmark = pytest.mark.usefixtures("shared")


def test_the_defaults_help_on_speakers_that_they_were_not_chosen_on():
    pytest.importorskip("rapidfuzz")
    found = {search: held_out for search, (held_out, _) in ctc_errors.our_errors("wav2vec 2.0").items()}
    assert found["trigram"][0] < found["greedy"][0]
    for search in ("no model", "trigram"):
        (errors, missed), (boosted_errors, boosted_missed) = found[search], found[f"{search}, lists of 100"]
        assert boosted_missed <= missed / 2
        assert boosted_errors - boosted_missed <= errors - missed
        assert found[f"{search}, lists of 5,100"][0] <= errors


def test_a_gpu_finds_what_the_cpu_finds(gpu):
    clips = ctc_clips.clips("wav2vec 2.0")
    decoder, (scores, lengths) = CTCDecoder(clips.tokens, ctc_clips.language_model()), clips.padded(clips.scores)
    boost = [ctc_clips.boost_lists()[name]["list"] for name in clips.scores]
    for ours, expected in zip(
        decoder.decode(scores.to(gpu), lengths, boost), decoder.decode(scores, lengths, boost), strict=True
    ):
        assert (ours[0].tokens, ours[0].frames) == (expected[0].tokens, expected[0].frames)
        assert ours[0].score == pytest.approx(expected[0].score, abs=1e-3)
