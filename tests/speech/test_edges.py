"""Words begin and end where their sound does, and have a tier of tokens."""

import dataclasses
import itertools
import json
import shutil
import wave

import numpy as np
import pytest
import torch

from pathsum.cli import main
from tests.clips import FRAME_SECONDS, SILLY
from tests.recordings import read_audio
from tests.utterances import LETTERS, aligned

speech = pytest.importorskip("pathsum.speech", exc_type=ImportError)

from pathsum.speech import aligner, audio  # noqa: E402
from pathsum.speech.edges import EdgeRefiner, Timing  # noqa: E402
from pathsum.speech.envelope import Envelope  # noqa: E402
from pathsum.speech.text import parse  # noqa: E402
from pathsum.speech.text.sounds import Sound, outer_sounds  # noqa: E402
from pathsum.speech.text.tokenize import UnigramTokenizer  # noqa: E402
from pathsum.text.vocabulary import Vocabulary  # noqa: E402

RATE = 16_000
SOUNDS = [("a", 0.3, 0.45), ("s", 0.45, 0.6), ("a", 0.6, 0.83), ("m", 0.83, 0.9), ("a", 0.9, 1.3), ("s", 1.9, 2.02)]
SOUNDS += [("a", 2.02, 2.2), ("s", 2.2, 2.4)]
WORDS = {"a": (0.3, 0.45), "sa": (0.45, 0.83), "ma": (0.83, 1.3), "sas": (1.9, 2.4)}
SPIKES = {"A": [18, 33, 47, 104], "S": [27, 97, 113], "M": [44], "|": [22, 38, 55]}


def sound(rate=RATE, seconds=3.0):
    """Vowels are a buzz, m is a hum and s is a hiss, over a faint noise."""
    times, random = np.arange(round(seconds * rate)) / rate, np.random.default_rng(0)
    buzz = sum(np.sin(2 * np.pi * 125 * k * times + k * k) / k for k in range(1, 25))
    hiss = np.diff(random.normal(size=len(times) + 3), 3) / 20
    kinds = {"a": buzz, "m": np.sin(2 * np.pi * 250 * times) / 3, "s": hiss}
    said = sum(kinds[name] * ((times >= start) & (times < end)) for name, start, end in SOUNDS)
    return (0.2 * said + 1e-4 * random.normal(size=len(times))).astype(np.float32)


def scores():
    path = torch.zeros(150, dtype=torch.long)
    for letter, frames in SPIKES.items():
        path[frames] = LETTERS.index(letter)
    return (12.0 * torch.eye(len(LETTERS))[path]).log_softmax(1)


def align(log_probs, text, samples, tokens=LETTERS, rate=RATE, start=0.0, **options):
    tokenizer = UnigramTokenizer(Vocabulary.of("tokens", dict(enumerate(tokens)), None, None), log_probs)
    described = audio.Audio("audio", audio.NO_SAMPLES, start, len(samples) / rate)
    task = aligner.AlignmentTask(parse.load(text), described, tokenizer, FRAME_SECONDS, aligner.AlignConfig(**options))
    return task.align(log_probs, Envelope(rate, samples))


def times(items):
    return np.array([(item.start, item.end) for item in items])


@pytest.mark.parametrize(
    ("rate", "gain", "start"), [(RATE, 1, 0), (8000, 1, 0), (22_050, 1, 0), (RATE, 1e-3, 0), (RATE, 32768, 7.5)]
)
def test_words_and_tokens_have_the_edges_of_their_sounds(rate, gain, start):
    found = align(scores(), " ".join(WORDS), gain * sound(rate), rate=rate, start=start)
    assert times(found.words) - start == pytest.approx(np.array(list(WORDS.values())), abs=0.012)
    tokens = [token for word in found.words for token in word.tokens]
    assert [token.token.lower() for token in tokens] == [name for name, *_ in SOUNDS]
    assert times(tokens) - start == pytest.approx(np.array([edges for _, *edges in SOUNDS]), abs=0.012)
    assert times(c for word in found.words for c in word.characters).tolist() == times(tokens).tolist()


def test_a_sound_that_the_recordings_end_cuts_off_lasts_until_then():
    found = align(scores()[:120], " ".join(WORDS), sound(seconds=2.4))
    assert 2.39 <= found.words[-1].end <= 2.4


def test_no_word_takes_the_sound_of_unwritten_speech_or_of_a_wildcard():
    found = align(scores(), "a sa\nnever said\nsas", sound())
    assert times([found.words[1], *found.gaps]).ravel() == pytest.approx([0.45, 0.83, 0.83, 1.3], abs=0.012)
    assert times(found.words[2:4]).tolist() == [[found.words[1].end] * 2] * 2
    words = align(scores(), "a X42 ma sas", sound()).words
    assert (words[1].kind, words[1].tokens, words[1].start, words[1].end) == (
        "wildcard",
        (),
        words[0].end,
        words[2].start,
    )


def test_without_audio_words_meet_unless_there_is_a_pause():
    frames, found = (aligned("so it. is", "So it is", refine_edges=each).words for each in (False, True))
    assert frames[0].end < found[0].end == found[1].start < frames[1].start
    assert (found[1].end - frames[1].end, frames[2].start - found[2].start) == pytest.approx((0.085, 0.02))


@pytest.mark.parametrize("seed", range(40))
def test_any_spikes_and_sound_give_edges_in_order_inside_the_recording(seed):
    random = np.random.default_rng(seed)
    frame, count = random.choice([0.001, 0.02, 0.04, 0.08, 0.5]), random.integers(1, 30)
    lengths = random.choice([0, 0, 1, 2, 40], (count, 2), p=[0.4, 0.4, 0.1, 0.08, 0.02]) + np.array([0, 1])
    spikes = frame * lengths.cumsum().reshape(-1, 2)
    samples = random.normal(size=round(spikes.max() * RATE)) * random.choice([0, 1e-30, 1, 1e30])
    envelope = Envelope(RATE, samples.astype(np.float32)) if seed % 4 else None
    refiner = EdgeRefiner(Timing.of(frame, seed % 5 == 0), 2.0, spikes.max(), envelope)
    edges = refiner.refine(2 + spikes, random.integers(len(Sound), size=(count, 2)), random.random(count) < 0.5)
    assert (np.diff([2, *edges.ravel(), round(2 + spikes.max(), 6)]) >= 0).all()
    assert (np.diff(edges) >= min(frame, 0.01) - 2e-6).all()


def test_an_envelope_does_not_depend_on_its_pieces_and_leaves_them_unchanged():
    samples, pieces = np.tile(sound(), 5), Envelope(RATE)
    for first, end in itertools.pairwise([0, 0, 1, 159, 161, 5000, 200_000, len(samples)]):
        pieces.add(samples[first:end])
    assert np.array_equal(pieces.powers, Envelope(RATE, samples).powers)
    assert (pieces.seconds, np.array_equal(samples, np.tile(sound(), 5))) == (15, True)
    assert pieces.powers[:, [35, 50]].argmax(0).tolist() == [0, 2]


@pytest.mark.parametrize(
    ("text", "is_english", "first", "last"),
    [
        ("“Knife,”", True, "NASAL", "FRICATIVE"),
        ("the", True, "FRICATIVE", "VOWEL"),
        ("judge", True, "STOP", "SIBILANT"),
        ("through", True, "FRICATIVE", "VOWEL"),
        ("Junge", False, "APPROXIMANT", "VOWEL"),
        ("шум", False, "SIBILANT", "NASAL"),
        ("AH0", False, "VOWEL", "VOWEL"),
        ("HH", False, "FRICATIVE", "FRICATIVE"),
        ("NG", False, "NASAL", "NASAL"),
        ("ð", False, "FRICATIVE", "FRICATIVE"),
        ("tʃ", False, "STOP", "SIBILANT"),
        ("42", True, "UNKNOWN", "UNKNOWN"),
        ("", True, "UNKNOWN", "UNKNOWN"),
    ],
)
def test_the_outer_sounds_of_words_and_phones(text, is_english, first, last):
    assert outer_sounds(text, is_english) == (Sound[first], Sound[last])


def test_on_real_speech_only_times_change_and_the_pauses_are_quiet(shared, emissions, texts, tokens):
    def without_times(alignment):
        words = [dataclasses.replace(w, start=0, end=0, characters=(), tokens=()) for w in alignment.words]
        return words, [line.confidence for line in alignment.lines], alignment.warnings

    outside = []
    for name, text in texts.items():
        samples = read_audio(shared / "speech" / "audio" / f"{name}.flac", RATE)
        frames, found = (align(emissions[name], text, samples, tokens, refine_edges=each) for each in (False, True))
        assert without_times(found) == without_times(frames)
        assert np.diff(times(token for word in found.words for token in word.tokens).ravel()).min() >= 0
        assert abs(times(found.words) - times(frames.words)).max() < 0.55
        energy = np.append(0, np.cumsum(samples.astype(float) ** 2))
        inside = (np.diff(energy[(times(each.words) * RATE).astype(int)]).sum() for each in (frames, found))
        outside.append([1 - each / energy[-1] for each in inside])
    before, after = np.mean(outside, 0)
    assert after < 0.01 < 0.1 < before


def test_emissions_with_their_audio_get_its_edges(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with wave.open("a.wav", "wb") as file:
        file.setparams((1, 2, 44_100, 0, "NONE", ""))
        file.writeframes(audio.as_pcm(sound(44_100)))
    np.save("a.npy", scores())
    (tmp_path / "a.txt").write_text(" ".join(WORDS))
    (tmp_path / "tokens.txt").write_text("\n".join(LETTERS))
    command = ["align", "a.wav", "a.txt", "--emissions", "a.npy", "--tokens", "tokens.txt", "-o", "a.json"]
    assert main(command) == 0
    assert times(speech.Alignment.load("a.json").words) == pytest.approx(np.array(list(WORDS.values())), abs=0.012)
    assert main([*command, "--no-refine-edges"]) == 0
    assert times(speech.Alignment.load("a.json").words)[0].tolist() == [0.36, 0.38]


def test_transcribing_finds_the_edges_that_aligning_does(shared, emissions, texts, tokens):
    samples = read_audio(shared / "speech" / "audio" / f"{SILLY}.flac", RATE)
    heard = speech.Transcriber("facebook/wav2vec2-base-960h").transcribe(samples, sample_rate=RATE).words
    assert times(heard) == pytest.approx(times(align(emissions[SILLY], texts[SILLY], samples, tokens).words), abs=0.02)


def test_tokens_are_saved_and_their_tier_is_no_speaker(tmp_path):
    textgrid = pytest.importorskip("praatio.textgrid")
    found = aligned("well to do. twenty one", "Well-to-do\nunsaid words\n21 —", refine_edges=True)
    for ending in ("json", "TextGrid"):
        found.save(tmp_path / f"a.{ending}")
    assert speech.Alignment.load(tmp_path / "a.json") == found
    assert json.loads((tmp_path / "a.json").read_text())["words"][0]["tokens"][0] == vars(found.words[0].tokens[0])
    grid = textgrid.openTextgrid(tmp_path / "a.TextGrid", includeEmptyIntervals=False)
    assert grid.tierNames == ("lines", "words", "gaps", "unspoken", "tokens")
    entries = grid.getTier("tokens").entries
    assert "".join(entry.label for entry in entries) == "WELLTODOTWENTYONE"
    assert {t for word in grid.getTier("words").entries for t in word[:2]} <= {t for e in entries for t in e[:2]}
    assert parse.load(tmp_path / "a.TextGrid").text == found.text


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("flite"), reason="needs flite")
def test_the_error_on_a_synthetic_voice_is_under_half_of_that_of_the_frames(shared):
    from benchmarks import edges, voices

    ours = speech.Aligner()._aligner
    runs = [(edges.methods(ours, each), each.edges) for each in voices.synthesized("flite awb", 4)[:5]]
    refined, recipe = (
        np.concatenate([abs(run[key] - true) for run, true in runs]) for key in ("pathsum", "torchaudio")
    )
    assert refined.mean() < recipe.mean() / 2
