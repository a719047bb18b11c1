"""Emissions that another model made."""

import contextlib
import dataclasses
import math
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
from pathsum.speech.audio import Audio
from pathsum.speech.models import hub
from pathsum.speech.text.tokenize import Tokenizer, UnigramTokenizer
from pathsum.text import symbols
from pathsum.text.vocabulary import Vocabulary

SLACK_FRAMES = 4
"""How far a model's frames may fall short of its audio, or pass its end."""
_READ_ERRORS = (
    EOFError, OSError, RuntimeError, SyntaxError, ValueError,
    safetensors.SafetensorError, tokenize.TokenError, zipfile.BadZipFile, zlib.error,
)  # fmt: skip
"""What the formats' readers raise for a file that is not whole."""


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _READ_ERRORS as error:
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


def _sum_to_one(probs: Tensor, tolerance: float = 0.02) -> bool:
    return bool((probs.sum(1) - 1).abs().max() < tolerance)


def _in_natural_logs(scores: Tensor) -> Tensor:
    """Log-probabilities show their base: in it, the other tokens make up just what each frame's best lacks."""
    for base in (10, 2) if scores.max() <= 0 else ():
        lacking = 1 - base ** float(scores.amax(1).min())
        if _sum_to_one(base**scores, min(0.02, lacking / 10)):
            return scores * math.log(base)
    return scores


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
    if scores.min() >= 0 and _sum_to_one(_in_natural_logs(-scores).exp()):
        raise ValueError(f"{name}: holds costs, which are minus the log-probabilities: negate them")
    return _in_natural_logs(scores).log_softmax(1)


def vocabulary_for(
    name: str, log_probs: Tensor, source: str, tokens: dict[int, str], blank: str | int | None, separator: str | None
) -> Vocabulary:
    """The tokens of just these columns. A tokenizer may have special tokens past them."""
    frames, columns = log_probs.shape
    given = Vocabulary.of(source, tokens, blank, separator, columns)
    if max(*given.ordinary.values(), given.blank, given.separator or 0) >= columns or len(given.names) + 8 < columns:
        hint = ": it must be frames × tokens, so transpose it" * (frames == len(given.names))
        raise ValueError(f"{name}: has {columns} columns, but there are {len(given.names)} tokens{hint}")
    vocabulary = dataclasses.replace(given, names=(given.names + ("",) * columns)[:columns])
    # A name such as <pad> is no proof: NeMo's blank follows the last token, and fairseq's is <s>.
    wins, spelled = (
        log_probs.argmax(1).bincount(minlength=columns).tolist(),
        {*given.ordinary.values(), given.separator},
    )
    likeliest = max(set(range(columns)) - spelled, key=wins.__getitem__)
    if blank is None and wins[likeliest] > wins[given.blank]:
        raise ValueError(
            f"{name}: column {likeliest} acts more like the blank than {given.names[given.blank]!r} does: "
            f"give the blank's token or column, as in --blank {likeliest} (blank={likeliest})"
        )
    return vocabulary


@dataclasses.dataclass(frozen=True)
class EmissionsFile:
    """Saved emissions. A list of `tokens`, or else a `model`, tells what their columns stand for."""

    path: Path
    tokens: Path | None
    model: str | None
    blank: str | None
    separator: str | None
    frame_seconds: float | None
    encoding: str | None

    def tokenizer_for(self, log_probs: Tensor, language: str | None) -> Tokenizer:
        if self.tokens:
            table, names = symbols.read(self.tokens, self.encoding), (str(self.path), str(self.tokens))
            vocabulary = vocabulary_for(names[0], log_probs, names[1], table, self.blank, self.separator)
            return UnigramTokenizer(vocabulary, log_probs)
        tokenizer = hub.load_tokenizer(self.model or hub.DEFAULT_CTC_MODEL, language)
        if (size := len(tokenizer.vocabulary.names)) != log_probs.shape[1]:
            raise ValueError(f"{self.path}: has {log_probs.shape[1]} columns, but the model has {size}")
        return tokenizer

    def frame_seconds_for(self, frames: int, audio: Audio | None) -> float:
        """The length that the user gave, or the roundest one that fits the audio."""
        if (given := self.frame_seconds) is not None and not 1e-4 <= given <= 1:
            raise ValueError(f"--frame-seconds is {given}, but must be from 0.0001 to 1")
        if audio is None:
            if given is None:
                raise ValueError("--emissions needs AUDIO or --frame-seconds, to tell how long a frame is")
            return given
        if audio.warnings:
            raise ValueError(f"{audio.name}: has holes, which {self.path} may or may not: leave the audio out")
        if given is None:
            exact = audio.seconds / frames
            rounded = (round(exact, digits) for digits in (2, 3, 4))
            return next((each for each in rounded if each and abs(each * frames - audio.seconds) <= 2 * each), exact)
        if abs(given * frames - audio.seconds) > SLACK_FRAMES * given + 0.02 * audio.seconds:
            raise ValueError(f"{self.path}: lasts {given * frames:.2f} s, but the audio lasts {audio.seconds:.2f} s")
        return given
