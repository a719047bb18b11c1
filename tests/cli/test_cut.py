import json
import shutil
import wave
from pathlib import Path

import numpy as np
import pytest

from pathsum.cli import main
from tests.clips import read_clips
from tests.recordings import read_audio, write_audio
from tests.utterances import LETTERS, hearing

speech = pytest.importorskip("pathsum.speech", exc_type=ImportError)


def manifest(folder):
    return [json.loads(row) for row in (folder / "manifest.jsonl").read_text().splitlines()]


@pytest.fixture
def call(tmp_path, monkeypatch):
    """Two channels, and another model's scores for them."""
    monkeypatch.chdir(tmp_path)
    np.save("scores.npy", (scores := hearing("GOOD DAY . NOT WRITTEN . TO YOU ALL OF YOU THERE . FINE")).numpy())
    samples = np.random.default_rng(0).integers(-9000, 9000, (len(scores) * 441, 2))
    write_audio(tmp_path / "call.wav", samples / 32768, 22050, "pcm_s16le", "stereo")
    (tmp_path / "tokens.txt").write_text("".join(f"{token} {i}\n" for i, token in enumerate(LETTERS)))
    (tmp_path / "a.txt").write_text("Good day!\nNever said at all.\nTo you, of you there.\nFine.")
    return samples, ["call.wav", "a.txt", "--emissions", "scores.npy", "--tokens", "tokens.txt", "--no-refine-edges"]


def test_clips_are_one_channels_samples_around_the_confident_lines(call, tmp_path, capsys):
    samples, words = call
    assert main(["cut", *words, "-o", "clips", "--channel", "right", "--min-confidence", "0.9"]) == 0
    assert "1 doubtful, 1 not spoken" in capsys.readouterr().out
    entries = manifest(tmp_path / "clips")
    assert [(e["audio_filepath"], e["text"]) for e in entries] == [
        ("call-1-0001.wav", "Good day!"),
        ("call-1-0004.wav", "Fine."),
    ]
    assert (entries[0]["source_offset"], entries[0]["duration"]) == pytest.approx((0, 0.64 + 0.3))
    for entry in entries:
        with wave.open(f"clips/{entry['audio_filepath']}") as clip:
            first, count = (round(entry[key] * 22050) for key in ("source_offset", "duration"))
            assert np.array_equal(np.frombuffer(clip.readframes(-1), np.int16), samples[first : first + count, 1])


def test_a_saved_alignment_is_cut_and_the_manifest_keeps_other_recordings(call, tmp_path, capsys):
    assert main(["align", call[1][0], "-o", "a.json", *call[1][1:], "-o", "a.vtt"]) == 0
    assert capsys.readouterr().err.splitlines()[:2] == [
        "pathsum: never spoken: Never said at all.",
        "pathsum: not in the text, 1.80 to 2.42 s: NOT WRITTEN",
    ]
    for channel in "010":
        assert main(["cut", "call.wav", "a.json", "-o", "clips", "--channel", channel, "--min-confidence", "0"]) == 0
    assert [entry["source_channel"] for entry in manifest(tmp_path / "clips")] == [1, 1, 1, 0, 0, 0]
    write_audio(tmp_path / "short.wav", np.zeros(8000), 8000, "pcm_s16le")
    (tmp_path / "manifest.jsonl").write_text('{"audio_filepath": "mine.wav"}')
    assert [main(["cut", audio, "a.json", "-o", to]) for audio, to in (("short.wav", "clips"), ("call.wav", "."))] == [
        1,
        1,
    ]
    first, second = capsys.readouterr().err.splitlines()[-2:]
    assert "short.wav: lasts 1.00 s, but a.json is of" in first
    assert "manifest.jsonl: exists, and is not pathsum's own" in second


def test_cutting_again_removes_our_stale_clips_and_nothing_else(call):
    assert main(["cut", *call[1], "-o", "first", "--min-confidence", "0"]) == 0
    shutil.copytree("first", "clips", copy_function=shutil.copy)
    Path("clips/call-0099.wav").write_text("mine")
    assert main(["cut", *call[1], "-o", "clips", "--min-confidence", "0.9"]) == 0
    assert sorted(path.stem for path in Path("clips").glob("*.wav")) == ["call-0001", "call-0004", "call-0099"]
    assert [entry["source"] for entry in manifest(Path("clips"))] == ["../call.wav"] * 2


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("call-0001.wav", b"WAVE", b"wave"), ("manifest.jsonl", b"Good", b"Fine"), ("call-0003.wav", b"", b"mine")],
)
def test_what_the_user_edited_or_put_there_is_not_cut_over(call, capsys, name, old, new):
    assert main(["cut", *call[1], "-o", "clips", "--min-confidence", "0.9"]) == 0
    path, again = Path("clips", name), ["cut", *call[1], "-o", "clips", "--min-confidence", "0"]
    path.write_bytes(path.read_bytes().replace(old, new) if old else new)
    before = {each: each.read_bytes() for each in Path("clips").iterdir()}
    assert main(again) == 1
    assert name in capsys.readouterr().err
    assert {each: each.read_bytes() for each in Path("clips").iterdir()} == before
    assert (main([*again, "--overwrite"]), path.read_bytes() != before[path]) == (0, True)


@pytest.mark.slow
def test_no_line_of_a_true_text_is_left_out(shared, tmp_path):
    clips = read_clips(shared)
    parts = [read_audio(shared / "speech" / "audio" / f"{name}.flac") for name in clips]
    write_audio(tmp_path / "all.flac", np.concatenate(parts), 16000, "flac")
    (tmp_path / "all.txt").write_text("\n".join(clip.text for clip in clips.values()))
    assert main(["cut", f"{tmp_path}/all.flac", f"{tmp_path}/all.txt", "-o", f"{tmp_path}/clips"]) == 0
    assert [entry["text"] for entry in manifest(tmp_path / "clips")] == [clip.text for clip in clips.values()]


def test_emissions_need_no_audio_and_must_fit_what_is_given(call, capsys):
    assert main(["align", *call[1][1:], "--frame-seconds", "0.04"]) == 0
    assert capsys.readouterr().out.splitlines()[1].split() == ["0.40", "0.80", "1.00", "Good"]
    assert main(["align", *call[1], "--frame-seconds", "0.04"]) == 1
    assert "but the audio lasts" in capsys.readouterr().err


def test_clips_of_real_speech_align_again_with_all_their_letters(shared, tmp_path):
    clips = sorted(read_clips(shared).items(), key=lambda clip: clip[1].spans[-1])[:4]
    parts = [read_audio(shared / "speech" / "audio" / f"{name}.flac", 16000) for name, _ in clips]
    write_audio(tmp_path / "all.flac", np.concatenate(parts), 16000, "flac")
    (tmp_path / "all.txt").write_text("\n".join(clip.text for _, clip in clips))
    assert (
        main(["cut", f"{tmp_path}/all.flac", f"{tmp_path}/all.txt", "-o", f"{tmp_path}/clips", "--min-confidence", "0"])
        == 0
    )
    assert main(["align-corpus", f"{tmp_path}/clips/manifest.jsonl", "-o", f"{tmp_path}/again"]) == 0
    for number, (_, clip) in enumerate(clips, 1):
        again = speech.Alignment.load(tmp_path / "again" / f"all-{number:04}.json")
        letters = [letter for word in again.words for letter in word.characters]
        assert "".join(letter.character for letter in letters) == clip.text.replace(" ", "")
        (line,) = again.lines
        assert (line.spoken, [gap for gap in again.gaps if not line.start < gap.start < line.end]) == (True, [])
        assert min(letters[0].score, letters[-1].score) > 0.5
