"""Reading a recording as one channel at a model's rate."""

import contextlib
import itertools
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
import soxr
import torch
from numpy.typing import ArrayLike, NDArray

from pathsum._core import checks
from pathsum.speech.alignment import Recording

Samples = NDArray[np.float32]

MAX_HOURS = 24
SLACK_SECONDS = 0.25
"""How far the samples may fall short of the file's own clock before some count as lost."""

_PIECE_SAMPLES = 1 << 16

# Containers that hold their own samples. Playlists, which name other files and hosts, are left out.
_OPTIONS = {
    "format_whitelist": "wav,w64,flac,mp3,ogg,mov,aac,aiff,caf,matroska,asf,au,nistsphere",
    "protocol_whitelist": "",
}
# Before version 19, PyAV refuses tags that are not UTF-8 unless it is told otherwise. Later ones lack the option.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}


@contextlib.contextmanager
def open_audio(path: Path) -> Iterator[tuple[Any, float]]:
    """A file's container and the seconds that it promises. Errors within come out naming the file."""
    with path.open("rb") as file:
        head = file.peek(4096)
        if not head:
            raise ValueError(f"{path}: is empty")
        try:
            with av.open(file, "r", options=_OPTIONS, **_ANY_TAGS) as container:
                if not container.streams.audio:
                    raise ValueError("holds no audio")
                promised = _promised_seconds(container, head)
                _check_length(promised)
                yield container, promised
        except (av.FFmpegError, OSError):
            raise ValueError(f"{path}: is damaged, or is not audio (WAV, FLAC, MP3, Ogg or M4A)") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


def rough_seconds(path: Path, channel: int | None = None) -> float:
    """From the header alone, or 0."""
    with open_audio(path) as (container, promised):
        check_channel(channel, container.streams.audio[0].codec_context.layout.nb_channels)
        return promised or float((container.duration or 0) / av.time_base)


def read_recording(path: Path, rate: int | None, channel: int | None = None) -> tuple[Samples, Recording]:
    """Decode a file's first audio stream: one channel, or the mean of them all. Without a rate, keep no samples."""
    data, seconds = bytearray(), 0.0  # It grows in place, where joining pieces would hold everything twice.
    with open_audio(path) as (container, promised):
        codec = container.streams.audio[0].codec_context
        for piece, seconds in _decode(container, rate, promised, channel):  # noqa: B007
            data += piece.data if rate else b""
        shape = (codec.sample_rate, round(seconds * codec.sample_rate), codec.layout.nb_channels)
    return np.frombuffer(data, np.float32), Recording(os.path.abspath(path), *shape, channel)


def read_audio(path: Path, rate: int) -> Samples:
    return read_recording(path, rate)[0]


def pieces_of(recording: Recording, rate: int) -> Iterator[Samples]:
    """A recording's samples again, a little at a time."""
    path, seconds = Path(recording.path), 0.0
    if path.is_fifo():
        raise ValueError(f"{path}: is a pipe, which cannot be read twice")
    with open_audio(path) as (container, promised):
        for piece, seconds in _decode(container, rate, promised, recording.channel):  # noqa: B007
            yield piece
        if abs(seconds - recording.seconds) > SLACK_SECONDS:
            raise ValueError(f"lasts {seconds:.2f} s, but what was aligned lasted {recording.seconds:.2f} s")


def as_pcm(samples: Samples) -> NDArray[np.int16]:
    return (samples * 32768).round().clip(-32768, 32767).astype("<i2")


def resampled(samples: Samples, given_rate: int, rate: int) -> Samples:
    result: Samples = samples if given_rate == rate else soxr.resample(samples, given_rate, rate)
    return result


def recorded(
    audio: str | os.PathLike[str] | ArrayLike, sample_rate: int | None, rate: int, channel: int | None = None
) -> tuple[str, Samples, Recording | None]:
    """What to call a file or a caller's samples in an error, the samples at a model's rate, and their file."""
    channel = None if channel is None else checks.as_int("channel", channel)
    if isinstance(audio, str | os.PathLike):
        if sample_rate is not None:
            raise ValueError("sample_rate goes with samples only: a file states its own")
        return str(audio), *read_recording(Path(audio), rate, channel)
    if channel is not None:
        raise ValueError("channel goes with a file only: samples are one channel already")
    if sample_rate is None or checks.as_int("sample_rate", sample_rate) <= 0:
        raise ValueError(f"samples need a sample_rate above 0, not {sample_rate}")
    given = np.asarray(audio.detach().cpu().float() if isinstance(audio, torch.Tensor) else audio, np.float32)
    if given.ndim != 1 or not np.isfinite(given).all():
        raise ValueError(f"audio must be one channel of finite samples (its shape is {given.shape})")
    return "audio", resampled(given, sample_rate, rate), None


def _promised_seconds(container: Any, head: bytes) -> float:
    """The length that the header states, or 0. FFmpeg guesses some from the file's size; those do not count."""
    stream, kind = container.streams.audio[0], container.format.name.split(",")[0]
    if kind == "wav" and (at := head.find(b"data")) > 0 and len(head) >= at + 8 and stream.codec_context.bit_rate:
        (size,) = struct.unpack_from("<I", head, at + 4)
        # A program that writes to a pipe cannot know the size, and puts a huge one.
        return float(8 * size / stream.codec_context.bit_rate) if size < 0x7FFF0000 and head[:4] == b"RIFF" else 0.0
    is_stated = kind in ("flac", "mov") or (kind == "mp3" and (b"Xing" in head or b"Info" in head))
    return float(stream.duration * stream.time_base) if is_stated and stream.duration else 0.0


def _frames(container: Any) -> Iterator[av.AudioFrame]:
    """Decoded frames. Bytes that fail to decode are forgiven only as tags: at the end, or where MP3s were joined."""
    failure = None
    for packet in container.demux(container.streams.audio[0]):
        try:
            frames = packet.decode()
        except av.InvalidDataError as error:
            if not bytes(packet).startswith((b"ID3", b"TAG")):
                failure = error
            continue
        if frames and failure is not None and packet.size:
            raise failure
        yield from frames


def _decode(container: Any, rate: int | None, promised: float, channel: int | None) -> Iterator[tuple[Samples, float]]:
    """Pieces of one channel, each with the seconds read so far."""
    seconds, origin = 0.0, None
    # Joined recordings may change their rate or channels on the way.
    runs = itertools.groupby(_frames(container), lambda f: (f.sample_rate, f.layout.nb_channels, f.format.name))
    for (given_rate, channels, _), frames in runs:
        check_channel(channel, channels)
        to_float = av.AudioResampler("flt", frame_size=_PIECE_SAMPLES)
        to_rate = soxr.ResampleStream(given_rate, rate or given_rate, 1)
        for frame in itertools.chain(frames, [None]):
            if frame is not None:
                if frame.time is not None:
                    origin = frame.time if origin is None else origin
                    if frame.time - origin > seconds + SLACK_SECONDS:
                        raise ValueError(
                            f"is damaged: its audio is missing from {seconds:.2f} s to {frame.time - origin:.2f} s"
                        )
                frame.pts = None
                seconds += frame.samples / given_rate
                _check_length(seconds)
            for floats in to_float.resample(frame):
                sides = floats.to_ndarray().reshape(-1, channels).T
                mono = sides[channel].copy() if channel is not None else sum(sides[1:], sides[0]) / np.float32(channels)
                if not np.isfinite(mono).all():
                    raise ValueError("holds samples that are not finite numbers")
                yield (mono if rate in (None, given_rate) else to_rate.resample_chunk(mono)), seconds
        yield to_rate.resample_chunk(np.zeros(0, np.float32), last=True), seconds
    if seconds < promised - SLACK_SECONDS:
        raise ValueError(f"is cut short or damaged: it should last {promised:.2f} s, but holds {seconds:.2f} s")
    if seconds == 0:
        raise ValueError("holds no audio")


def check_channel(channel: int | None, channels: int) -> None:
    if channel is not None and not 0 <= channel < channels:
        raise ValueError(f"has no channel {channel}: it has {channels}, counted from 0")


def _check_length(seconds: float) -> None:
    if seconds > MAX_HOURS * 3600:
        raise ValueError(f"is longer than a recording may be ({MAX_HOURS} hours): split it")
