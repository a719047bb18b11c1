import numpy as np
import pytest

from tests.recordings import read_audio, write_audio, write_video

audio = pytest.importorskip("pathsum.speech.audio", exc_type=ImportError)

FORMATS = [
    ("a.wav", "pcm_s16le", 16000, "mono", 1),
    ("a.wav", "pcm_u8", 8000, "mono", 1),
    ("a.wav", "pcm_mulaw", 8000, "stereo", 2),
    ("a.wav", "pcm_s24le", 96000, "7.1", 8),
    ("a.wav", "pcm_f32le", 11025, "5.1", 6),
    ("a.flac", "flac", 44100, "stereo", 2),
    ("a.mp3", "libmp3lame", 44100, "stereo", 2),
    ("a.ogg", "libopus", 48000, "mono", 1),
    ("a.m4a", "aac", 22050, "stereo", 2),
]


def chirp(rate, seconds=3):
    time = np.arange(rate * seconds) / rate
    return 0.4 * np.sin(2 * np.pi * (200 + 100 * time) * time)


def written(folder, name, codec, rate, layout, channels):
    """The first channel is silent when there are several."""
    gains = np.ones(1) if channels == 1 else np.arange(channels).clip(0, 1) * channels / (channels - 1)
    return write_audio(folder / name, chirp(rate)[:, None] * gains, rate, codec, layout)


@pytest.mark.parametrize("kind", FORMATS, ids=lambda kind: kind[1])
def test_every_format_gives_the_same_samples_at_the_same_times(tmp_path, kind):
    samples, true = read_audio(written(tmp_path, *kind), 16000), chirp(16000)
    assert 0 <= len(samples) - len(true) < 800
    assert np.linalg.norm(samples[: len(true)] - true) < 0.1 * np.linalg.norm(true)


@pytest.mark.parametrize("kind", [FORMATS[0], *FORMATS[5:7], FORMATS[8]], ids=lambda kind: kind[1])
def test_half_a_file_is_refused(tmp_path, kind):
    path = written(tmp_path, *kind)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(ValueError, match=rf"{path.name}: .*damaged"):
        read_audio(path, 16000)


@pytest.mark.parametrize("kind", FORMATS[5:8], ids=lambda kind: kind[1])
def test_a_hole_in_the_middle_is_refused(tmp_path, kind):
    """Skipping it would make every later time too early."""
    path = write_audio(tmp_path / kind[0], chirp(kind[2], 10), kind[2], kind[1])
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) * 6 // 10] = bytes(len(data) * 6 // 10 - len(data) // 2)
    path.write_bytes(data)
    with pytest.raises(ValueError, match="damaged"):
        read_audio(path, 16000)


def test_what_is_odd_but_whole_is_read(tmp_path):
    wav, mp3 = written(tmp_path, *FORMATS[0]), written(tmp_path, *FORMATS[6])
    data = wav.read_bytes()
    at = data.index(b"data") + 4
    odd = {
        "piped.wav": data[:at] + b"\xff" * 4 + data[at + 4 :],
        "tags in Latin-1.wav": data.replace(b"Lavf", b"L\xe9vf"),
        "really a wav.mp3": data,
        "http: 100%d.wav": data,
        "commented.wav": data[:12] + b"LIST\x1c\0\0\0INFOICMT\x10\0\0\0field data 2019\0" + data[12:],
        "tagged.mp3": mp3.read_bytes() + b"TAG" + b"title".ljust(125, b"\0"),
    }
    for name, content in odd.items():
        (tmp_path / name).write_bytes(content)
        assert len(read_audio(tmp_path / name, 16000)) == 48000


def test_two_mp3_files_joined_are_read_whole(tmp_path):
    path = written(tmp_path, *FORMATS[6])
    path.write_bytes(path.read_bytes() * 2)
    assert len(read_audio(path, 16000)) / 16000 == pytest.approx(6, abs=0.15)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"these are words", "is not audio"),
        (b"RIFF\0\0\0\0WAVE", "is not audio"),
        (b"ffconcat version 1.0\nfile a.wav\n", "is not audio"),
    ],
)
def test_what_is_not_audio_is_named(tmp_path, content, message):
    written(tmp_path, *FORMATS[0])
    (tmp_path / "b.wav").write_bytes(content)
    with pytest.raises(ValueError, match=rf"b\.wav: .*{message}"):
        read_audio(tmp_path / "b.wav", 16000)


def test_limits(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="not finite"):
        read_audio(write_audio(tmp_path / "nan.wav", np.full(900, np.nan), 16000, "pcm_f32le"), 16000)
    monkeypatch.setattr(audio, "MAX_HOURS", 2 / 3600)
    for kind in (FORMATS[0], FORMATS[7]):
        with pytest.raises(ValueError, match="longer than a recording may be"):
            read_audio(written(tmp_path, *kind), 16000)


@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "pcm_s16le"), ("a.mkv", "libopus"), ("a.mp4", "aac")])
@pytest.mark.parametrize("start", [0, 10])
def test_a_videos_sound_is_on_the_players_clock(tmp_path, name, codec, start):
    sound = chirp(16000)[: 20 * 1024]
    found = audio.read(write_video(tmp_path / name, [(start + 4, sound)], codec=codec, start=start), 16000)
    assert found.start + np.argmax(abs(found.samples) > 0.1) / 16000 == pytest.approx(4, abs=0.01)
    whole = np.concatenate(list(audio.pieces_of(found.recording, 16000)))
    assert np.array_equal(whole[round(found.start * 16000) :], found.samples)
    assert found.warnings == ()


@pytest.mark.parametrize("hole", [2, 0.1])
def test_a_hole_in_a_videos_sound_is_silence(tmp_path, hole):
    sound = chirp(16000, 1)
    found = audio.read(write_video(tmp_path / "a.mkv", [(0, sound), (1 + hole, sound)]), 16000)
    np.testing.assert_allclose(found.samples, np.concatenate([sound, np.zeros(round(hole * 16000)), sound]), atol=1e-4)
    assert found.warnings == ("the audio is missing from 1.00 to 3.00 s, which counts as silence",) * (hole == 2)


def test_sound_that_overlaps_itself_does_not_make_the_rest_late(tmp_path):
    sound = chirp(16000, 1)[: 15 * 1024]
    found = audio.read(write_video(tmp_path / "a.mkv", [(0, sound), (0.9, sound)]), 16000)
    np.testing.assert_allclose(found.samples, np.concatenate([sound, sound[960:]]), atol=1e-4)


@pytest.mark.parametrize(
    ("default", "track", "chosen"), [(None, None, 0), (1, None, 1), (1, 0, 0), (1, "2", 2), (0, "de", 1), (0, "fra", 2)]
)
def test_a_track_is_the_files_default_or_chosen_by_number_or_language(tmp_path, default, track, chosen):
    tracks = [[(0, np.full(4000, i / 4))] for i in range(3)]
    path = write_video(tmp_path / "a.mkv", *tracks, languages=["eng", "ger", "fre"], default=default)
    found = audio.read(path, 16000, track=track)
    assert (found.recording.track, found.samples.mean()) == (chosen, chosen / 4)
    assert np.array_equal(np.concatenate(list(audio.pieces_of(found.recording, 16000))), found.samples)
    with pytest.raises(ValueError, match=r"no audio track 'pl': it has 0 \(eng\), 1 \(ger\), 2 \(fre\)"):
        audio.probe(path, track="pl")
