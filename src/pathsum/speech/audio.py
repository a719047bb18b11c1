"""Reading a recording as one channel at a model's rate, on the clock that a player shows."""

import contextlib
import dataclasses
import io
import itertools
import os
import struct
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np
import soxr
import torch
from numpy.typing import ArrayLike, NDArray

from pathsum._core import checks
from pathsum.speech import languages
from pathsum.speech.results import Recording

Samples = NDArray[np.float32]

NO_SAMPLES: Samples = np.zeros(0, np.float32)
MAX_HOURS = 24
SLACK_SECONDS = 0.25
"""How far the samples may fall short of the length that a file states."""
DRIFT_SECONDS, MAX_OVERLAP_SECONDS = 0.05, 1.0
"""How far a video's timestamps may stray from its samples before they are followed, and how far they may go back."""

_PIECE_SAMPLES = 1 << 19
_PLAIN_PCM = {"pcm_s16le": ("<i2", 2.0**-15), "pcm_f32le": ("<f4", 1.0)}
"""In a WAV file these are read as they lie, thirty times faster than in FFmpeg's small packets."""
_VIDEO_FORMATS = ("matroska", "mov", "asf")
"""In these, timestamps may skip. In the others, that means that data is lost."""
# Containers that hold their own samples. Playlists, which name other files and hosts, are left out.
_OPEN: dict[str, Any] = {
    "options": {
        "format_whitelist": ",".join(("wav,w64,flac,mp3,ogg,aac,aiff,caf,au,nistsphere", *_VIDEO_FORMATS)),
        "protocol_whitelist": "",
    }
}
if int(av.__version__.split(".")[0]) < 19:  # The newest for Python 3.10 and 3.11 refuse tags that are not UTF-8.
    _OPEN["metadata_errors"] = "ignore"


@dataclasses.dataclass(frozen=True)
class Audio:
    """One channel, from the moment at which its sound starts."""

    name: str
    """What to call it in an error."""
    samples: Samples
    start: float
    seconds: float
    recording: Recording | None = None
    warnings: tuple[str, ...] = ()
    other_tracks: str = ""
    """Ends a message that says that a text does not match."""


def _describe(tracks: list[Any], but: int | None = None) -> str:
    return ", ".join(f"{i}{f' ({t.language})' * bool(t.language)}" for i, t in enumerate(tracks) if i != but)


def _choose_track(tracks: list[Any], wanted: int | str | None) -> int:
    """Of several that would do, the first that the file marks as a default."""
    if not tracks:
        raise ValueError("holds no audio")
    if wanted is None:
        found = list(range(len(tracks)))
    elif isinstance(wanted, str) and not wanted.isdecimal():
        found = [i for i, track in enumerate(tracks) if languages.matching(wanted, [track.language or ""])]
    else:
        found = [i for i in range(len(tracks)) if i == int(wanted)]
    if not found:
        raise ValueError(f"has no audio track {wanted!r}: it has {_describe(tracks)}")
    return next((i for i in found if tracks[i].disposition & av.stream.Disposition.default), found[0])


def _wav_data(head: bytes) -> tuple[int, int]:
    """Its offset and its size, by a walk through the RIFF chunks.

    A program that writes to a pipe cannot know the size, and puts a huge one.
    """
    at = 12
    while head.startswith(b"RIFF") and at + 8 <= len(head):
        name, size = struct.unpack_from("<4sI", head, at)
        if name == b"data":
            return at + 8, int(size) if size < 0x7FFF0000 else 0
        at += 8 + size + size % 2
    return 0, 0


def _has_frame_count(head: bytes) -> bool:
    """An MP3's Xing or Info header stands at a fixed place in its first frame, after any ID3 tag."""
    at = 10 + sum(byte << 7 * i for i, byte in enumerate(head[9:5:-1])) if head.startswith(b"ID3") else 0
    return any(head.startswith((b"Xing", b"Info"), at + offset) for offset in (13, 21, 36))


def _check_length(seconds: float) -> None:
    if seconds > MAX_HOURS * 3600:
        raise ValueError(f"is longer than a recording may be ({MAX_HOURS} hours): split it")


class _Reader:
    """One channel of one track of an open file."""

    def __init__(
        self, container: Any, file: BinaryIO, head: bytes, channel: int | None, track: int | str | None
    ) -> None:
        self._file, self._data = file, _wav_data(head)
        self.container, self.tracks, self.channel = container, list(container.streams.audio), channel
        self.track = _choose_track(self.tracks, track)
        self.stream, self.format = self.tracks[self.track], container.format.name.split(",")[0]
        if self.stream.codec_context is None:
            raise ValueError("its audio is in a codec that FFmpeg cannot decode")
        self.seconds, self.holes = 0.0, list[tuple[float, float]]()
        # FFmpeg guesses some lengths from the file's size; those do not count.
        self.stated_seconds = 0.0
        if self.format == "wav" and (bit_rate := self.stream.codec_context.bit_rate):
            self.stated_seconds = 8 * self._data[1] / bit_rate
        elif self.format in ("flac", "mov") or (self.format == "mp3" and _has_frame_count(head)):
            self.stated_seconds = float((self.stream.duration or 0) * self.stream.time_base)
        _check_length(self.stated_seconds)
        self._check_channel(self.stream.codec_context.layout.nb_channels)

    @property
    def container_seconds(self) -> float:
        return float((self.container.duration or 0) / av.time_base)

    @property
    def other_tracks(self) -> str:
        others = _describe(self.tracks, but=self.track)
        return f"; this is audio track {self.track}, and --track chooses another: {others}" * bool(others)

    def recording(self, path: Path) -> Recording:
        """As far as it has been read."""
        codec, track = self.stream.codec_context, self.track if len(self.tracks) > 1 else None
        shape = codec.sample_rate, round(self.seconds * codec.sample_rate), codec.layout.nb_channels
        return Recording(str(path), *shape, self.channel, track, tuple(self.holes))

    def _check_channel(self, channels: int) -> None:
        if self.channel is not None and not 0 <= self.channel < channels:
            raise ValueError(f"has no channel {self.channel}: it has {channels}, counted from 0")

    def _frames(self) -> Iterator[av.AudioFrame]:
        """Bytes that fail to decode are forgiven only as tags: at the end, or where MP3s were joined."""
        failure = None
        for packet in self.container.demux(self.stream):
            try:
                frames = packet.decode()
            except av.InvalidDataError as error:
                if not bytes(packet).startswith((b"ID3", b"TAG")):
                    failure = error
                continue
            if frames and failure is not None and packet.size:
                raise failure
            yield from frames

    def _follow_clock(self) -> Iterator[tuple[av.AudioFrame, int]]:
        """Each frame, with the samples of silence that come before it. A negative count is an overlap."""
        origin, is_video = None, self.format in _VIDEO_FORMATS
        for frame in self._frames():
            late, tolerance = 0.0, DRIFT_SECONDS
            if frame.time is not None:
                if origin is None:  # A player's clock starts with the earliest stream.
                    start, has_others = self.container.start_time, len(self.container.streams) > 1
                    is_shared = has_others and start is not None and (is_video or self.format == "ogg")
                    origin = max(start / av.time_base, 0) if is_shared else frame.time
                    tolerance = 0.001
                late = frame.time - origin - self.seconds
            if self.seconds and not is_video:
                if late > SLACK_SECONDS:
                    raise ValueError(f"is damaged: {late:.2f} s of its audio are missing at {self.seconds:.2f} s")
                late = 0.0
            if late < -MAX_OVERLAP_SECONDS:
                raise ValueError(f"is damaged: its timestamps go back by {-late:.2f} s at {self.seconds:.2f} s")
            if silence := round(late * frame.sample_rate) if abs(late) > tolerance else 0:
                self.holes.append((round(self.seconds, 6), round(silence / frame.sample_rate, 6)))
            self.seconds += (silence + frame.samples) / frame.sample_rate
            _check_length(self.seconds)
            frame.pts = None
            yield frame, silence

    def _one_channel(self, sides: Samples) -> Samples:
        """Of channels × samples."""
        if self.channel is None and len(sides) > 1:
            mono: Samples = sum(sides[1:], sides[0]) / np.float32(len(sides))
        else:
            mono = np.ascontiguousarray(sides[self.channel or 0])
        if not np.isfinite(mono).all():
            raise ValueError("holds samples that are not finite numbers")
        return mono

    def _mono(self, frames: Iterator[tuple[av.AudioFrame, int]], channels: int) -> Iterator[Samples]:
        """For frames of one format. They are gathered first, because a frame costs more to convert than to decode."""
        self._check_channel(channels)
        gathered, to_float, overlap = av.AudioFifo(), av.AudioResampler("flt"), 0

        def convert() -> Iterator[Samples]:
            nonlocal overlap
            for floats in to_float.resample(gathered.read()) if gathered.samples else ():
                yield self._one_channel(np.asarray(floats.to_ndarray(), np.float32).reshape(-1, channels).T)[overlap:]
                overlap = max(overlap - floats.samples, 0)

        for frame, silence in frames:
            if silence or gathered.samples >= _PIECE_SAMPLES:
                yield from convert()
                overlap += max(-silence, 0)
                for done in range(0, silence, _PIECE_SAMPLES):
                    yield np.zeros(min(silence - done, _PIECE_SAMPLES), np.float32)
            gathered.write(frame)
        yield from convert()

    def _plain_pcm(self) -> Iterator[Samples]:
        codec, (offset, left) = self.stream.codec_context, self._data
        (kind, scale), channels = _PLAIN_PCM[codec.name], codec.layout.nb_channels
        width = np.dtype(kind).itemsize * channels
        self._file.seek(offset)
        while count := len(data := self._file.read(min(left, _PIECE_SAMPLES * width))) // width:
            left, self.seconds = left - len(data), self.seconds + count / codec.sample_rate
            floats = np.multiply(np.frombuffer(data, kind, count * channels), scale, dtype=np.float32)
            yield self._one_channel(floats.reshape(-1, channels).T)

    def _stretches(self) -> Iterator[tuple[int, Iterator[Samples]]]:
        """Each with its rate. Joined recordings may change their rate or channels on the way."""

        def kind(pair: tuple[av.AudioFrame, int]) -> tuple[int, int, str]:
            return pair[0].sample_rate, pair[0].layout.nb_channels, pair[0].format.name

        codec = self.stream.codec_context
        if self.stated_seconds and self.format == "wav" and codec.name in _PLAIN_PCM and self._file.seekable():
            yield codec.sample_rate, self._plain_pcm()
            return
        for (rate, channels, _), frames in itertools.groupby(self._follow_clock(), kind):
            yield rate, self._mono(frames, channels)

    def pieces(self, rate: int | None) -> Iterator[Samples]:
        for given_rate, pieces in self._stretches():
            if rate in (None, given_rate):
                yield from pieces
            else:
                resampler = soxr.ResampleStream(given_rate, rate, 1)
                yield from map(resampler.resample_chunk, pieces)
                yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
        if self.seconds < (stated := self.stated_seconds) - SLACK_SECONDS:
            raise ValueError(f"is cut short or damaged: it should last {stated:.2f} s, but holds {self.seconds:.2f} s")
        if self.seconds == 0:
            raise ValueError("holds no audio")


@contextlib.contextmanager
def _open(path: Path, channel: int | None, track: int | str | None) -> Iterator[_Reader]:
    """Errors within come out naming the file."""
    with io.BufferedReader(io.FileIO(path), 1 << 16) as file:
        if not (head := file.peek()):
            raise ValueError(f"{path}: is empty")
        # FFmpeg spends milliseconds on whether a WAV file's samples are really DTS, which one channel never is.
        is_mono_wav = head.startswith(b"WAVEfmt ", 8) and head.startswith(b"\1\0", 22)
        options = _OPEN["options"] | ({"max_probe_packets": "1"} if is_mono_wav else {})
        try:
            with av.open(file, "r", **_OPEN | {"options": options}) as container:
                yield _Reader(container, file, head, channel, track)
        except (av.FFmpegError, OSError):
            raise ValueError(f"{path}: is damaged, or is not audio (WAV, FLAC, MP3, Ogg, MP4 or MKV)") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


def probe(path: Path, channel: int | None = None, track: int | str | None = None) -> float:
    """Find what is plainly wrong from the header alone, and about how many seconds there are, or 0."""
    if path.is_fifo():  # A pipe can be read only once.
        return 0.0
    with _open(path, channel, track) as reader:
        return reader.stated_seconds or reader.container_seconds


def real_path(path: Path) -> str:
    """Without links among its folders, so that a relative path to it holds. The file keeps its own name."""
    return str(path.absolute().parent.resolve() / path.name)


class Source(NamedTuple):
    """Audio that is decoded as it is used, so that a long recording is never held whole."""

    expected: Audio
    """What is known beforehand. Its seconds are 0 unless the file states them, and then may be a little high."""
    pieces: Generator[Samples, None, Audio]
    """From the moment at which the sound starts. It returns what the audio turned out to be, without the samples."""


def _decode(
    path: Path, rate: int | None, channel: int | None, track: int | str | None
) -> Generator[Samples, None, Audio]:
    count, delay = 0, None
    with _open(path, channel, track) as reader:
        for piece in reader.pieces(rate):
            delay = reader.recording(path).delay if delay is None else delay
            yield piece[max(round(delay * (rate or 0)) - count, 0) :]
            count += len(piece)
        recording, other_tracks = reader.recording(Path(real_path(path))), reader.other_tracks
    seconds = (count - round(recording.delay * rate)) / rate if rate else recording.seconds - recording.delay
    holes = [f"{at:.2f} to {at + length:.2f} s" for at, length in reader.holes if at and length > SLACK_SECONDS]
    listed = ", ".join(holes[:10]) + f" and in {len(holes) - 10} more places" * (len(holes) > 10)
    warnings = (f"the audio is missing from {listed}, which counts as silence",) * bool(holes)
    return Audio(str(path), NO_SAMPLES, recording.delay, seconds, recording, warnings, other_tracks)


def from_file(path: Path, rate: int | None, channel: int | None = None, track: int | str | None = None) -> Source:
    """One channel, or the mean of them all. The file is not opened until its first piece is wanted."""
    return Source(Audio(str(path), NO_SAMPLES, 0.0, 0.0), _decode(path, rate, channel, track))


def from_memory(audio: Audio) -> Source:
    def pieces(samples: Samples) -> Generator[Samples, None, Audio]:
        yield samples
        return described

    return Source(described := dataclasses.replace(audio, samples=NO_SAMPLES), pieces(audio.samples))


def skim(pieces: Generator[Samples, None, Audio]) -> Audio:
    """Go through the pieces, and keep none."""
    try:
        while True:
            next(pieces)
    except StopIteration as end:
        described: Audio = end.value
    return described


def read(path: Path, rate: int | None, channel: int | None = None, track: int | str | None = None) -> Audio:
    """All of a file at once. Without a rate, keep no samples."""
    pieces = _decode(path, rate, channel, track)
    data = bytearray()  # It grows in place, where joining pieces would hold everything twice.
    try:
        while True:
            piece = next(pieces)
            data += piece.data if rate else b""
    except StopIteration as end:
        described: Audio = end.value
    return dataclasses.replace(described, samples=np.frombuffer(data, np.float32))


def _as_choice(channel: int | None, track: int | str | None) -> tuple[int | None, int | str | None]:
    channel = None if channel is None else checks.as_int("channel", channel)
    return channel, track if isinstance(track, str | None) else checks.as_int("track", track)


def source(
    audio: str | os.PathLike[str] | ArrayLike,
    sample_rate: int | None,
    rate: int,
    channel: int | None = None,
    track: int | str | None = None,
) -> Source:
    """A file, or a caller's samples, at a model's rate. A file's header is read at once."""
    channel, track = _as_choice(channel, track)
    if isinstance(audio, str | os.PathLike):
        if sample_rate is not None:
            raise ValueError("sample_rate goes with samples only: a file states its own")
        expected, pieces = from_file(path := Path(audio), rate, channel, track)
        if not path.is_fifo():
            with _open(path, channel, track) as reader:
                seconds = reader.stated_seconds and max(reader.stated_seconds, reader.container_seconds)
                expected = dataclasses.replace(expected, seconds=seconds, other_tracks=reader.other_tracks)
        return Source(expected, pieces)
    if channel is not None or track is not None:
        raise ValueError("channel and track go with a file only: samples are one channel already")
    if sample_rate is None or checks.as_int("sample_rate", sample_rate) <= 0:
        raise ValueError(f"samples need a sample_rate above 0, not {sample_rate}")
    samples = np.asarray(audio.detach().cpu().float() if isinstance(audio, torch.Tensor) else audio, np.float32)
    if samples.ndim != 1 or not np.isfinite(samples).all():
        raise ValueError(f"audio must be one channel of finite samples (its shape is {samples.shape})")
    samples = samples if sample_rate == rate else soxr.resample(samples, sample_rate, rate)
    return from_memory(Audio("audio", samples, 0.0, len(samples) / rate))


def read_audio(
    path: str | os.PathLike[str], sample_rate: int, *, channel: int | None = None, track: int | str | None = None
) -> Samples:
    """A file's sound as one channel of float32 samples at this rate. The other arguments are `Aligner.align`'s."""
    rate = checks.int_in_range("sample_rate", sample_rate, 1000, 10**6)
    return read(Path(path), rate, *_as_choice(channel, track)).samples


def pieces_of(recording: Recording, rate: int) -> Iterator[Samples]:
    """A recording's samples again, from the player's start, a little at a time."""
    path = Path(recording.path)
    if path.is_fifo():
        raise ValueError(f"{path}: is a pipe, which cannot be read twice")
    with _open(path, recording.channel, recording.track or 0) as reader:
        yield from reader.pieces(rate)
        if abs(reader.seconds - recording.seconds) > SLACK_SECONDS:
            raise ValueError(f"lasts {reader.seconds:.2f} s, but what was aligned lasted {recording.seconds:.2f} s")


def as_pcm(samples: Samples) -> NDArray[np.int16]:
    return (samples * 32768).round().clip(-32768, 32767).astype("<i2")
