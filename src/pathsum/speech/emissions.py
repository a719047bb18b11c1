"""Scores that another model made."""

import dataclasses
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pathsum.wfst.tokens import Tokens

FRAMES_OF_SLACK = 4
"""How far a model's frames may fall short of its audio, or pass its end."""


def _chosen(arrays: Any, key: str | None) -> Any:
    names = list(arrays.keys())
    if len(names) != 1 and key not in names:
        raise ValueError(f"holds {len(names)} arrays, and none is named {key!r} like the audio or the text")
    return arrays[names[0] if len(names) == 1 else key]


def read(path: Path, key: str | None) -> Tensor:
    """From .npy, .npz or .safetensors. Of several arrays, `key` names the one."""
    with path.open("rb") as file:
        head = file.read(9)
    try:
        if head.startswith(b"\x93NUMPY"):
            found = np.load(path, mmap_mode="r")
        elif head.startswith(b"PK"):
            with np.load(path) as arrays:
                found = _chosen(arrays, key) if not any(name.endswith(".pkl") for name in arrays) else None
        else:
            found = _chosen(safetensors.torch.load_file(path), key) if head[8:] == b"{" else None
        if found is None:
            raise ValueError("is not .npy, .npz or .safetensors; a pickle such as .pt could run code, so save it anew")
    except (EOFError, zipfile.BadZipFile, zlib.error, safetensors.SafetensorError, SyntaxError, tokenize.TokenError):
        raise ValueError(f"{path}: is cut short or damaged") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return as_log_probs(str(path), found)


def as_log_probs(name: str, given: Tensor | ArrayLike) -> Tensor:
    """T×V in float32, from logits, log-probabilities or probabilities."""
    if not isinstance(given, Tensor) and np.asarray(given).dtype.kind != "f":
        raise ValueError(f"{name}: must hold floating-point numbers, not {np.asarray(given).dtype}")
    scores = given.detach().float() if isinstance(given, Tensor) else torch.from_numpy(np.array(given, np.float32))
    scores = scores[0] if scores.dim() == 3 and len(scores) == 1 else scores
    if scores.dim() != 2 or len(scores) == 0 or scores.shape[1] < 2:
        raise ValueError(f"{name}: must be frames × tokens, but has shape {tuple(scores.shape)}")
    if not (is_good := scores.amax(1).isfinite()).all():
        raise ValueError(f"{name}: frame {int(is_good.int().argmin())} holds NaN or +inf, or nothing but −inf")
    are_probabilities = scores.min() >= 0 and (scores.sum(1) - 1).abs().max() < 0.02
    return scores.clamp(min=1e-30).log() if are_probabilities else scores.log_softmax(1)


def fitted(tokens: Tokens, scores: Tensor, name: str) -> Tokens:
    """Tokens for just these columns. A tokenizer may have special tokens past them."""
    columns, last = scores.shape[1], max(tokens.ordinary.values(), default=0)
    if max(last, tokens.blank, tokens.separator or 0) >= columns or len(tokens.names) + 8 < columns:
        raise ValueError(f"{name}: has {columns} columns, but there are {len(tokens.names)} tokens")
    return dataclasses.replace(tokens, names=(tokens.names + ("",) * columns)[:columns])


def frame_seconds(given: float | None, frames: int, seconds: float | None, name: str) -> float:
    """The length that the user gave, or the roundest one that fits the audio."""
    if given is None and seconds is None:
        raise ValueError("--emissions needs AUDIO or --frame-seconds, to tell how long a frame is")
    if given is not None and not 1e-4 <= given <= 1:
        raise ValueError(f"--frame-seconds is {given}, but must be from 0.0001 to 1")
    if seconds is None:
        return given or 0.0
    if given is not None:
        if abs(given * frames - seconds) > FRAMES_OF_SLACK * given + 0.02 * seconds:
            raise ValueError(f"{name}: lasts {given * frames:.2f} s, but the audio lasts {seconds:.2f} s")
        return given
    exact = seconds / frames
    rounded = (round(exact, digits) for digits in (2, 3, 4))
    return next((length for length in rounded if length and abs(length * frames - seconds) <= 2 * length), exact)
