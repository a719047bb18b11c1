"""The tokens that a beam may not take next, as a bias for the beam step."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pathsum._core import checks


def _as_tokens(name: str, values: Sequence[int] | Tensor) -> list[int]:
    listed = values.tolist() if isinstance(values, Tensor) else values
    if not hasattr(listed, "__iter__"):
        raise TypeError(f"{name} must be a list of tokens, not {values!r}")
    return [checks.as_int(f"{name}[{i}]", token) for i, token in enumerate(listed)]


class Bans:
    """Minimum length, repeated n-grams, and forced prefixes, which override the other two."""

    def __init__(
        self, end_tokens: int | Sequence[int] | Tensor, min_length: int, max_length: int, no_repeat_ngram: int,
        prefixes: Sequence[Sequence[int] | Tensor] | Tensor | None, batch: int, device: torch.device,
    ) -> None:  # fmt: skip
        ends = torch.atleast_1d(checks.as_tensor("end_tokens", end_tokens))
        self.listed = {"end_tokens": _as_tokens("end_tokens", ends)}
        self.ends = torch.tensor(self.listed["end_tokens"], dtype=torch.int64, device=device)
        self.min_length, self.ngram, self.batch = min_length, no_repeat_ngram, batch
        if prefixes is not None and len(prefixes) != batch:
            raise ValueError(f"prefixes has {len(prefixes)} entries, but the batch has {batch} sentences")
        forced = []
        for b, prefix in enumerate([] if prefixes is None else prefixes):
            self.listed[f"prefixes[{b}]"] = tokens = _as_tokens(f"prefixes[{b}]", prefix)
            if len(tokens) > max_length:
                raise ValueError(f"prefixes[{b}] has {len(tokens)} tokens, but max_length is {max_length}")
            if set(tokens[:-1]) & set(self.listed["end_tokens"]):
                raise ValueError(f"prefixes[{b}] goes on after an end token")
            forced.append(tokens)
        longest = max(map(len, forced), default=0)
        padded = [tokens + [-1] * (longest - len(tokens)) for tokens in forced]
        self.forced = torch.tensor(padded, dtype=torch.int64, device=device).reshape(batch, longest)

    def check(self, vocabulary: int) -> None:
        for name, tokens in self.listed.items():
            for i, token in enumerate(tokens):
                if not 0 <= token < vocabulary:
                    room = f"the vocabulary has {vocabulary} entries (0 to {vocabulary - 1})"
                    raise ValueError(f"{name}[{i}] is {token}, but {room}")

    def bias(self, generated: Tensor, vocabulary: int) -> Tensor | None:
        """For B·K rows of the tokens so far. It is only as large as the bans need."""
        length, device, bias = generated.shape[1], generated.device, None
        if length + 1 < self.min_length:
            bias = torch.zeros(vocabulary, dtype=torch.float32, device=device).index_fill_(0, self.ends, -math.inf)
        if 0 < self.ngram <= length:
            grams = generated.unfold(1, self.ngram, 1)
            repeats = (grams[..., :-1] == generated[:, None, length - self.ngram + 1 :]).all(-1)
            bans = torch.zeros(len(generated), vocabulary, dtype=torch.float32, device=device)
            bans.scatter_reduce_(1, grams[..., -1], torch.where(repeats, -math.inf, 0.0).float(), "amin")
            bias = (bans if bias is None else bans.add_(bias)).view(self.batch, -1, vocabulary)
        if length < self.forced.shape[1]:
            due = self.forced[:, length, None, None]
            only = torch.where(torch.arange(vocabulary, device=device) == due, 0.0, -math.inf)
            bias = torch.where(due >= 0, only, 0.0 if bias is None else bias)
        return bias
