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

from pathsum import arguments

Samples = NDArray[np.float32]

MOST_HOURS = 24
SLACK_SECONDS = 0.25
"""How far the samples may fall short of the file's own clock before some count as lost."""

# Containers that hold their own samples. Playlists, which name other files and hosts, are left out.
_OPTIONS = {
    "format_whitelist": "wav,w64,flac,mp3,ogg,mov,aac,aiff,caf,matroska,asf,au,nistsphere",
    "protocol_whitelist": "",
}


@contextlib.contextmanager
def open_audio(path: Path) -> Iterator[tuple[Any, float]]:
    """A file's container and the seconds that it promises. Errors within come out naming the file."""
    with path.open("rb") as file:
        head = file.peek(4096)
        if not head:
            raise ValueError(f"{path}: is empty")
        try:
            with av.open(file, "r", options=_OPTIONS, metadata_errors="ignore") as container:
                if not container.streams.audio:
                    raise ValueError("holds no audio")
                promised = _promised_seconds(container, head)
                _check_length(promised)
                yield container, promised
        except (av.FFmpegError, OSError):
            raise ValueError(f"{path}: is damaged, or is not audio (WAV, FLAC, MP3, Ogg or M4A)") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


def read_audio(path: Path, rate: int) -> Samples:
    """Decode a file's first audio stream, and average its channels."""
    with open_audio(path) as (container, promised):
        return _decode(container, rate, promised)


def resampled(samples: Samples, given_rate: int, rate: int) -> Samples:
    result: Samples = samples if given_rate == rate else soxr.resample(samples, given_rate, rate)
    return result


def samples_of(audio: str | os.PathLike[str] | ArrayLike, sample_rate: int | None, rate: int) -> tuple[str, Samples]:
    """A file or a caller's samples at a model's rate, and what to call them in an error."""
    if isinstance(audio, str | os.PathLike):
        if sample_rate is not None:
            raise ValueError("sample_rate goes with samples only: a file states its own")
        return str(audio), read_audio(Path(audio), rate)
    if sample_rate is None or arguments.whole_number("sample_rate", sample_rate) <= 0:
        raise ValueError(f"samples need a sample_rate above 0, not {sample_rate}")
    given = np.asarray(audio.detach().cpu().float() if isinstance(audio, torch.Tensor) else audio, np.float32)
    if given.ndim != 1 or not np.isfinite(given).all():
        raise ValueError(f"audio must be one channel of finite samples (its shape is {given.shape})")
    return "audio", resampled(given, sample_rate, rate)


def _promised_seconds(container: Any, head: bytes) -> float:
    """The length that the header states, or 0. FFmpeg guesses some from the file's size; those do not count."""
    stream, kind = container.streams.audio[0], container.format.name.split(",")[0]
    if kind == "wav" and (at := head.find(b"data")) > 0 and len(head) >= at + 8 and stream.bit_rate:
        (size,) = struct.unpack_from("<I", head, at + 4)
        # A program that writes to a pipe cannot know the size, and puts a huge one.
        return float(8 * size / stream.bit_rate) if size < 0x7FFF0000 and head.startswith(b"RIFF") else 0.0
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


def _decode(container: Any, rate: int, promised: float) -> Samples:
    pieces, seconds, origin = [], 0.0, None
    # Joined recordings may change their rate or channels on the way.
    runs = itertools.groupby(_frames(container), lambda f: (f.sample_rate, f.layout.nb_channels, f.format.name))
    for (given_rate, channels, _), frames in runs:
        to_float, to_rate = av.AudioResampler("flt"), soxr.ResampleStream(given_rate, rate, 1)
        for frame in frames:
            if frame.time is not None:
                origin = frame.time if origin is None else origin
                if frame.time - origin > seconds + SLACK_SECONDS:
                    raise ValueError(
                        f"is damaged: its audio is missing from {seconds:.2f} s to {frame.time - origin:.2f} s"
                    )
            frame.pts = None
            for floats in to_float.resample(frame):
                mono = floats.to_ndarray().reshape(-1, channels).mean(1, dtype=np.float32)
                pieces.append(mono if given_rate == rate else to_rate.resample_chunk(mono))
            seconds += frame.samples / given_rate
            _check_length(seconds)
        pieces.append(to_rate.resample_chunk(np.zeros(0, np.float32), last=True))
    if seconds < promised - SLACK_SECONDS:
        raise ValueError(f"is cut short or damaged: it should last {promised:.2f} s, but holds {seconds:.2f} s")
    if seconds == 0:
        raise ValueError("holds no audio")
    samples: Samples = np.concatenate(pieces)
    if not np.isfinite(samples).all():
        raise ValueError("holds samples that are not finite numbers")
    return samples


def _check_length(seconds: float) -> None:
    if seconds > MOST_HOURS * 3600:
        raise ValueError(f"is longer than a recording may be ({MOST_HOURS} hours): split it")
