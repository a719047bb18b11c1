"""Scores that another model made."""

import contextlib
import dataclasses
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pathsum._core import errors
from pathsum.text.vocabulary import Vocabulary

FRAMES_OF_SLACK = 4
"""How far a model's frames may fall short of its audio, or pass its end."""
_DAMAGE = (
    EOFError, OSError, RuntimeError, SyntaxError, ValueError,
    safetensors.SafetensorError, tokenize.TokenError, zipfile.BadZipFile, zlib.error,
)  # fmt: skip
"""What the formats' readers raise for a file that is not whole."""


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise ValueError(
            f"{path}: is cut short or damaged, or holds no plain array: {errors.describe(error)}"
        ) from None


def read(path: Path, key: str | None) -> Tensor:
    """From .npy, .npz or .safetensors. Of several arrays, `key` names the one."""
    if path.is_fifo():
        raise ValueError(f"{path}: is a pipe, but must be an ordinary file")
    with path.open("rb") as file, contextlib.ExitStack() as stack:
        head, arrays = file.read(9), None
        with _reading(path):
            if head.startswith(b"\x93NUMPY"):
                arrays = {"": np.load(path, mmap_mode="r")}
            elif head.startswith(b"PK"):
                file.seek(0)
                arrays = stack.enter_context(np.load(file))
            elif head[8:] == b"{":
                arrays = safetensors.torch.load_file(path)
        if arrays is None or any(name.endswith(".pkl") for name in arrays):
            raise ValueError(
                f"{path}: is not .npy, .npz or .safetensors; a pickle such as .pt could run code, so save it anew"
            )
        if len(names := list(arrays)) != 1 and key not in names:
            raise ValueError(f"{path}: holds {len(names)} arrays, and none is named {key!r} like the audio or the text")
        with _reading(path):
            found = arrays[key if key in names else names[0]]
    return as_log_probs(str(path), found)


def _sum_to_one(chances: Tensor) -> bool:
    return bool((chances.sum(1) - 1).abs().max() < 0.02)


def as_log_probs(name: str, given: Tensor | ArrayLike) -> Tensor:
    """T×V in float32, from logits, log-probabilities or probabilities. A batch of one may be 1×T×V or T×1×V."""
    given = given if isinstance(given, Tensor) else np.asarray(given)
    if not (given.is_floating_point() if isinstance(given, Tensor) else given.dtype.kind == "f"):
        raise ValueError(f"{name}: must hold floating-point numbers, not {given.dtype}")
    scores = given.detach().float() if isinstance(given, Tensor) else torch.from_numpy(np.array(given, np.float32))
    scores = scores.flatten(0, 1) if scores.dim() == 3 and 1 in scores.shape[:2] else scores
    if scores.dim() != 2 or len(scores) == 0 or scores.shape[1] < 2:
        raise ValueError(f"{name}: must be frames × tokens, but has shape {tuple(scores.shape)}")
    if not (is_good := scores.amax(1).isfinite()).all():
        raise ValueError(f"{name}: frame {int(is_good.int().argmin())} holds NaN or +inf, or nothing but −inf")
    if scores.min() >= 0 and _sum_to_one(scores):
        return scores.clamp(min=1e-30).log()
    if scores.min() >= 0 and _sum_to_one((-scores).exp()):
        raise ValueError(f"{name}: holds costs, which are minus the log-probabilities: negate them")
    return scores.log_softmax(1)


def fitted(tokens: Vocabulary, scores: Tensor, name: str) -> Vocabulary:
    """Vocabulary for just these columns. A tokenizer may have special tokens past them."""
    columns, last = scores.shape[1], max(tokens.ordinary.values(), default=0)
    if max(last, tokens.blank, tokens.separator or 0) >= columns or len(tokens.names) + 8 < columns:
        hint = ": it must be frames × tokens, so transpose it" * (len(scores) == len(tokens.names))
        raise ValueError(f"{name}: has {columns} columns, but there are {len(tokens.names)} tokens{hint}")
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
