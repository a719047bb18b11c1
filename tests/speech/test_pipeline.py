"""Windows, seams and batches."""

import itertools
import tracemalloc
import wave

import numpy as np
import pytest
import torch

from pathsum.search.hypotheses import TimedHypothesis
from pathsum.text.vocabulary import Vocabulary
from tests import models

speech = pytest.importorskip("pathsum.speech", exc_type=ImportError)
windows, seams, pipeline = speech.windows, speech.seams, speech.pipeline
RATE, HOP = 16_000, 320


def sound(*parts, seed=0):
    """Noise, for each pair of seconds and a level."""
    random = np.random.default_rng(seed)
    return np.concatenate([random.normal(0, level, round(seconds * RATE)) for seconds, level in parts]).astype("f4")


def bounds(samples, count=1):
    found = list(windows.at_pauses(np.array_split(samples, count), RATE, HOP))
    assert all(np.array_equal(w.samples, samples[w.first * HOP :][: len(w.samples)]) for w in found)
    return [(w.first * HOP / RATE, (w.first * HOP + len(w.samples)) / RATE) for w in found]


def test_windows_meet_in_pauses_however_the_samples_come():
    samples = sound(
        (5, 0.1), (1, 0.003), (6, 0.1), (0.7, 0.003), (3, 0.1), (0.2, 0.001), (14, 0.1), (0.6, 0.003), (9, 0.1)
    )
    assert bounds(samples) == bounds(samples, 777)
    np.testing.assert_allclose(bounds(samples), [(0, 12.35), (12.35, 30.2), (30.2, 39.5)], atol=0.15)


def test_without_a_pause_windows_overlap():
    found = bounds(sound((70, 0.1)))
    assert (found[0][0], found[-1][1], max(end - start for start, end in found) <= 22) == (0, 70, True)
    assert [end - start for (_, end), (start, _) in itertools.pairwise(found)] == pytest.approx([2] * (len(found) - 1))


@pytest.mark.parametrize("level", [0, 0.001])
def test_long_silence_is_skipped_but_faint_speech_is_not(level):
    found = bounds(sound((9, 0.2), (100, level), (5, 0.2), (100, level)))
    assert sum(end - start for start, end in found) < 50
    assert all(any(start <= a and b <= end for start, end in found) for a, b in [(0, 9.1), (108.7, 114.1)])
    faint = bounds(sound((9, 0.2), *[(0.3, 0.001), (0.3, 0.004)] * 100))
    assert all(start <= end for (_, end), (start, _) in itertools.pairwise(faint))


@pytest.mark.parametrize("count", [64_000, 64_001, 95_999, 96_000])
def test_sliding_windows_give_every_frame_once(count):
    samples = np.arange(count, dtype=np.float32)
    found = windows.sliding(np.array_split(samples, 37), RATE, HOP, 1, 2, 1)
    assert np.array_equal(np.concatenate([window.samples[::HOP][new] for window, new in found]), samples[::HOP])


LETTERS = Vocabulary(("", "|", *"abcd"), 0, 1)


def spelled(text, first=0, score=0.0):
    """A character for each frame, with a dot for the blank."""
    frames, tokens = zip(*[(t, LETTERS.names.index(c)) for t, c in enumerate(text, first) if c != "."], strict=True)
    return TimedHypothesis(list(tokens), list(frames), [1] * len(tokens), [1.0] * len(tokens), score, LETTERS)


@pytest.mark.parametrize(
    ("left", "right", "text"),
    [
        ("a|.a.b..|c.d.|.d", "b.a..b.|.c.d.|.a", "a ab cd a"),  # A token falls on either side of the middle.
        ("a|.a.b.|c.d.|..d", "b.a.b..|.c.d.|.a", "a ab cd a"),
        ("a.b.............", "..............cd", "abcd"),
    ],
)
def test_a_seam_neither_loses_nor_doubles_a_token(left, right, text):
    left, right = spelled(left), spelled(right)
    at = seams.seam(left, right, 0, 16, LETTERS.word_breaks)
    tokens = seams.between(left, 0, at).tokens + seams.between(right, at, 99).tokens
    assert "".join(LETTERS.names[token] for token in tokens).replace("|", " ") == text


def test_the_best_choices_are_the_best_of_all():
    random = np.random.default_rng(0)
    lists = [[spelled(c, score=s) for c, s in zip("abca", -np.sort(random.random(4)), strict=True)] for _ in range(4)]
    ways = sorted(itertools.product(*(each[:3] for each in lists)), key=lambda way: -sum(part.score for part in way))
    assert [parts for _, parts in seams.best_choices(lists, 7)] == list(map(list, ways[:7]))


def test_batches_hold_like_lengths():
    assert list(pipeline.batches([1, 20, 90, 20, 1.2, 19, 20, 20, 21], 80)) == [[2], [8, 1, 3], [6, 7, 5, 4], [0]]
    assert list(pipeline.batches([20, *[1] * 5], 80)) == [[0], [1, 2, 3, 4, 5]]


@pytest.fixture(scope="module", params=["wav2vec2", *models.PARAKEETS])
def transcriber(request, tmp_path_factory):
    torch.manual_seed(0)
    build = models.PARAKEETS.get(request.param, models.letter_model)
    return speech.Transcriber(models.saved(build, tmp_path_factory.mktemp("model")), dtype=torch.float32)


def timed(transcript):
    return [(word.word, word.start, word.end) for word in transcript.words]


def test_a_result_depends_neither_on_its_batch_nor_on_the_memory(transcriber, monkeypatch):
    clips = [sound((seconds, 0.1), seed=i) for i, seconds in enumerate([1, 2.5, 0.05, 26, 2, 1.7, 3])]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        alone = [timed(transcriber.transcribe(clip, sample_rate=RATE)) for clip in clips]
        assert list(map(bool, alone)) == [True, True, False, True, True, True, True]
        assert list(map(timed, transcriber.transcribe_many(clips, sample_rate=RATE))) == alone
        model, sizes = transcriber._recognizer.model, []

        def encode(features, unlimited=model.encode):
            sizes.append(len(features.lengths))
            if sizes[-1] > 2:
                raise torch.OutOfMemoryError
            return unlimited(features)

        monkeypatch.setattr(model, "encode", encode)
        assert list(map(timed, transcriber.transcribe_many(clips, sample_rate=RATE))) == alone
    assert max(sizes) > 2


def test_a_bad_recording_fails_in_its_turn(transcriber):
    clips = [sound((1, 0.1)), np.full(9000, 1e30, np.float32) * np.resize([1, -1], 9000), sound((1, 0.1))]
    for bad, message in [(np.zeros((2, 2)), "one channel"), (clips[1] * 3e8, "no finite scores")]:
        found = transcriber.transcribe_many([clips[0], bad, clips[2]], sample_rate=RATE)
        assert next(found).words
        with pytest.raises(ValueError, match=message):
            next(found)


def test_a_window_whose_speech_a_transducer_missed_is_halved(tmp_path, monkeypatch):
    transcriber = speech.Transcriber(models.saved(models.PARAKEETS["TDT"], tmp_path))
    decoder, sizes = transcriber._recognizer._greedy, []

    def deaf_to_long_windows(frames, lengths, boost, decode=decoder.decode):
        sizes.extend(lengths)
        return decode(frames, [length * (length < 100) for length in lengths])

    monkeypatch.setattr(decoder, "decode", deaf_to_long_windows)
    words = transcriber.transcribe(sound(*[(0.3, 0.1), (0.2, 0.01)] * 36), sample_rate=RATE).words
    assert (words[0].start < 2, words[-1].end > 16, sizes[0]) == (True, True, 225)
    sizes.clear()
    assert (transcriber.transcribe(sound((18, 0.1)), sample_rate=RATE).words, sizes) == ((), [225])


def test_a_long_file_is_never_held_whole(tmp_path):
    transcriber = speech.Transcriber(models.saved(models.PARAKEETS["CTC"], tmp_path), device="cpu")
    with wave.open(str(tmp_path / "long.wav"), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(speech.audio.as_pcm(sound((14, 0.1), (1, 0.001))).tobytes() * 160)
    tracemalloc.start()  # It sees NumPy's arrays.
    try:
        end, peak = transcriber.transcribe(tmp_path / "long.wav").words[-1].end, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (end > 2390, peak < 2400 * RATE * 4 / 2) == (True, True)


def test_words_keep_their_times_across_a_skipped_silence(transcriber):
    part, silence = sound((3, 0.1)), np.zeros(64 * RATE, np.float32)
    near, far = (transcriber.transcribe(np.append(s, part), sample_rate=RATE) for s in (silence[: 8 * RATE], silence))
    assert [word.start + 56 for word in near.words] == pytest.approx([word.start for word in far.words], abs=0.01)
    assert (bool(near.words), far.end) == (True, 67)
